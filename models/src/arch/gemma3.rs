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
    // Ollama's blobs of the 1B model state a cap that it was not trained with.
    trusts_logit_cap: |keys, layers| !(is_ollamas(keys) && layers == LAYERS_1B),
    ..Architecture::new("gemma3", ROPE, layer)
};

/// The depths by which the sizes are known, where no key records how they differ.
const LAYERS_1B: usize = 26;
const LAYERS_4B: usize = 34;
const LAYERS_27B: usize = 62;

fn is_ollamas(keys: Keys) -> bool {
    let marks = ["mm.tokens_per_image", "vision.block_count", "rope.local.freq_base", "rope.global.freq_base"];
    marks.iter().any(|name| keys.has(name))
        || keys.metadata.get("tokenizer.ggml.add_padding_token").is_some()
        || !keys.has("attention.layer_norm_rms_epsilon")
}

/// From 4B up the models are scaled eightfold, which Ollama's blobs of them do not say.
fn implied(keys: Keys) -> Result<Implied> {
    let scaled = keys.required_count("context_length")? >= 131072 || keys.count("block_count")? >= Some(LAYERS_4B);
    Ok((is_ollamas(keys) && scaled).then_some((RopeScaling::Linear, Some(8.0))))
}

fn layer(block: &mut Block) -> Result<Layer> {
    let mut mixing = block.normalized_attention()?;
    // The 27B model scales queries by another size than its heads have.
    if block.layers == LAYERS_27B {
        mixing.attention.scale = (mixing.attention.heads as f32 / block.width as f32).sqrt();
    }
    Ok(Layer {
        gates: None,
        mixing,
        after_mixing: Some(block.norm("post_attention_norm", block.width)?),
        feed_forward_norm: block.norm("ffn_norm", block.width)?,
        feed_forward: block.dense(Activation::Gelu)?,
        after_feed_forward: Some(block.norm("post_ffw_norm", block.width)?),
    })
}
