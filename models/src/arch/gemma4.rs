//! Gemma 4: Gemma 3's layers, with wider heads in the full ones, and normalized values. The small models have
//! per-layer embeddings, and their last layers share caches. The large ones take a full layer's keys as its values, and
//! may have experts beside the dense MLP.

use candor_kernels::{Activation, KvCache, RmsNorm, RopeStyle, Scoring};

use super::{Architecture, Sliding, gemma};
use crate::error::{Result, refuse};
use crate::rope::Rules;
use crate::spec::{Block, Combination, FeedForward, GqaLayout, Layer};

const ROPE: Rules = Rules {
    base: 1e6,
    sliding_base: Some(1e4),
    scale_sliding_layers: false,
    proportional: true,
    ..Rules::paired(RopeStyle::Neox)
};

pub(super) const GEMMA4: Architecture = Architecture {
    sliding: Sliding::BeforeLastOf(6),
    scales: gemma::scales,
    ..Architecture::new("gemma4", ROPE, layer)
};

/// In one of the last layers: the cache of the last layer that has one, and slides as this one does.
fn shared_cache(block: &Block) -> Result<Option<KvCache>> {
    const SHARED: &str = "attention.shared_kv_layers";
    let shared = block.keys.count(SHARED)?.unwrap_or(0);
    if block.index + shared < block.layers {
        return Ok(None);
    }
    for (index, layer) in block.earlier.iter().enumerate().rev() {
        if GEMMA4.sliding_window(block.keys, index)? == block.sliding_window {
            return Ok(layer.self_attn().map(|self_attn| self_attn.cache.clone()));
        }
    }
    refuse!(
        "{} is {shared}, which leaves layer {} no cache of its kind to read; the file needs converting again",
        block.keys.key(SHARED),
        block.index
    )
}

fn feed_forward(block: &mut Block) -> Result<FeedForward> {
    if !block.has("ffn_gate_inp") {
        return block.dense(Activation::Gelu);
    }
    // This is a norm's weight, and must not be taken for the router's own scale.
    let (width, weight) = (block.width, block.tensors.vector(&block.name("ffn_gate_inp.scale"), 1, block.width)?);
    let mut feed_forward = block.experts(Activation::Gelu, Scoring::Softmax, true)?;
    let Some(moe) = &mut feed_forward.moe else { return Ok(feed_forward) };
    moe.router.routing.logit_scale = (width as f32).powf(-0.5);
    moe.combination = Combination::Normalized {
        router_input: RmsNorm { weight, epsilon: block.epsilon },
        experts_input: block.norm("pre_ffw_norm_2", width)?,
        dense_output: block.norm("post_ffw_norm_1", width)?,
        experts_output: block.norm("post_ffw_norm_2", width)?,
    };
    Ok(FeedForward { moe: feed_forward.moe, ..block.dense(Activation::Gelu)? })
}

fn layer(block: &mut Block) -> Result<Layer> {
    let mut self_attn = match shared_cache(block)? {
        Some(cache) => block.sharing_attention(cache)?,
        None => block.normalized_attention(GqaLayout::KeysAsValues)?,
    };
    self_attn.attention.scale = 1.0;
    let ones = block.tensors.ones(self_attn.cache.value_dim);
    self_attn.cache.value_norm = Some(RmsNorm { weight: ones, epsilon: block.epsilon });
    let feed_forward = feed_forward(block)?;
    Ok(Layer {
        per_layer_input: block.per_layer_input()?,
        output_scale: block.has("layer_output_scale").then(|| block.vector("layer_output_scale", 1)).transpose()?,
        ..block.sandwich_layer(self_attn, feed_forward)?
    })
}
