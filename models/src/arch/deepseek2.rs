//! DeepSeek-V2 and V3, Kimi K2, GLM-4.7-Flash and Mistral 4: latent attention, and experts beside a shared one.

use candor_kernels::{Activation, RopeStyle, Scoring};

use super::Architecture;
use crate::error::Result;
use crate::rope::Rules;
use crate::spec::{Block, Layer};

const ROPE: Rules = Rules { latent: true, rotates_end: true, ..Rules::paired(RopeStyle::Interleaved) };

const OLLAMA_GLM: &str = "glm4moelite";

pub(super) const DEEPSEEK2: Architecture =
    Architecture { other_name: Some(OLLAMA_GLM), predicts: true, ..Architecture::new("deepseek2", ROPE, layer) };
/// Its files leave out the query scaling that it was trained with.
pub(super) const MISTRAL4: Architecture = Architecture::new("mistral4", Rules { temperature: 0.1, ..ROPE }, layer);

fn layer(block: &mut Block) -> Result<Layer> {
    // In Ollama's blobs of GLM, the keys with the suffix and those without have changed places.
    let self_attn = block.latent_attention(if block.keys.architecture == OLLAMA_GLM { "" } else { "_mla" })?;
    let feed_forward = block.experts(Activation::Silu, Scoring::Softmax, false)?;
    block.layer(self_attn, feed_forward)
}
