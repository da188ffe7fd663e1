//! Gemma 3: five sliding layers to each full one, and norms on both sides of each half of a layer. The converter has
//! already added one to the norms' weights.

use candor_kernels::{Activation, Pairing};

use super::{Architecture, Sliding};
use crate::error::Result;
use crate::keys::Keys;
use crate::rope::{Implied, RopeScaling, Rules};
use crate::spec::{Block, Layer};

const ROPE: Rules = Rules {
    base: 1e6,
    sliding_base: Some(1e4),
    scale_sliding_layers: false,
    implied,
    ..Rules::paired(Pairing::Halves)
};

pub(super) const GEMMA3: Architecture = Architecture {
    sliding: Sliding::BeforeLastOf(6),
    scales_embedding: true,
    epsilon: Some(1e-6),
    ..Architecture::new("gemma3", ROPE, layer)
};

/// The models with a long window are scaled eightfold, which Ollama's blobs of them do not say.
fn implied(keys: Keys) -> Result<Implied> {
    let marks = ["mm.tokens_per_image", "vision.block_count", "rope.local.freq_base", "rope.global.freq_base"];
    let from_ollama = marks.iter().any(|name| keys.has(name)) || !keys.has("attention.layer_norm_rms_epsilon");
    Ok((from_ollama && keys.required_count("context_length")? >= 131072).then_some((RopeScaling::Linear, Some(8.0))))
}

fn layer(block: &mut Block) -> Result<Layer> {
    let mut mixing = block.normalized_attention()?;
    // The 27B model, known by its depth, scales queries by another size than its heads have. No key records that.
    if block.layers == 62 {
        mixing.attention.scale = (mixing.attention.heads as f32 / block.width as f32).sqrt();
    }
    Ok(Layer {
        mixing,
        after_mixing: Some(block.norm("post_attention_norm", block.width)?),
        feed_forward_norm: block.norm("ffn_norm", block.width)?,
        feed_forward: block.dense(Activation::Gelu)?,
        after_feed_forward: Some(block.norm("post_ffw_norm", block.width)?),
    })
}
