//! Gemma 3: five sliding layers to each full one, and norms on both sides of each half of a layer. The converter has
//! already added one to the norms' weights.

use candor_kernels::{Activation, RopeStyle};

use super::{Architecture, Scales, Sliding, Structure, gemma};
use crate::error::Result;
use crate::keys::Keys;
use crate::rope::{Implied, RopeScaling, Rules};
use crate::spec::{Block, GqaLayout, Layer};

const ROPE: Rules = Rules {
    base: 1e6,
    sliding_base: Some(1e4),
    scale_sliding_layers: false,
    implied,
    ..Rules::paired(RopeStyle::Neox)
};

pub(super) const GEMMA3: Architecture = Architecture {
    sliding: Sliding::BeforeLastOf(6),
    epsilon: Some(1e-6),
    scales,
    ..Architecture::new("gemma3", ROPE, layer)
};

/// EmbeddingGemma has the same layers, whose tokens see in both directions.
pub(super) const GEMMA_EMBEDDING: Architecture =
    Architecture { name: "gemma-embedding", structure: Structure::Encoder, ..GEMMA3 };

/// The depths by which the sizes are known, where no key records how they differ.
const LAYERS_1B: usize = 26;
const LAYERS_4B: usize = 34;
const LAYERS_12B: usize = 48;
const LAYERS_27B: usize = 62;

/// What Ollama's early converter wrote where a configuration had no value. Migrating a blob removes the marks that
/// [`is_ollamas`] looks for, and keeps these.
const OLLAMA_DEFAULT_CAP: f64 = 30.0;
const OLLAMA_DEFAULT_CONTEXT: usize = 8192;

fn is_ollamas(keys: Keys) -> bool {
    let marks = ["mm.tokens_per_image", "vision.block_count", "rope.local.freq_base", "rope.global.freq_base"];
    marks.iter().any(|name| keys.has(name))
        || keys.metadata.get("tokenizer.ggml.add_padding_token").is_some()
        || !keys.has("attention.layer_norm_rms_epsilon")
}

/// Ollama's blobs of the 1B model state a cap that it was not trained with.
fn scales(keys: Keys, layers: usize) -> Result<Scales> {
    let mut scales = gemma::scales(keys, layers)?;
    scales.logit_cap.take_if(|cap| layers == LAYERS_1B && (is_ollamas(keys) || *cap == OLLAMA_DEFAULT_CAP));
    Ok(scales)
}

/// From 4B up the models are scaled eightfold, which Ollama's blobs of them do not say.
fn implied(keys: Keys) -> Result<Implied> {
    let (context, layers) = (keys.required_count("context_length")?, keys.count("block_count")?.unwrap_or(0));
    let scaled = match is_ollamas(keys) {
        true => context >= 131072 || layers >= LAYERS_4B,
        false => context == OLLAMA_DEFAULT_CONTEXT && [LAYERS_4B, LAYERS_12B, LAYERS_27B].contains(&layers),
    };
    Ok(scaled.then_some((RopeScaling::Linear, Some(8.0))))
}

fn layer(block: &mut Block) -> Result<Layer> {
    let mut self_attn = block.normalized_attention(GqaLayout::Plain)?;
    gemma::scale_queries(block, LAYERS_27B, &mut self_attn.attention);
    let feed_forward = block.dense(Activation::Gelu)?;
    block.sandwich_layer(self_attn, feed_forward)
}
