//! DeepSeek-V2 and V3, and Mistral 4: latent attention, and experts beside a shared one.

use candor_kernels::{Activation, RopeStyle, Scoring};

use super::Architecture;
use crate::error::Result;
use crate::rope::Rules;
use crate::spec::{Block, Layer};

const ROPE: Rules = Rules { latent: true, rotates_end: true, ..Rules::paired(RopeStyle::Interleaved) };

pub(super) const DEEPSEEK2: Architecture = Architecture::new("deepseek2", ROPE, layer);
/// Its files leave out the query scaling that it was trained with.
pub(super) const MISTRAL4: Architecture =
    Architecture { name: "mistral4", rope: Rules { temperature: 0.1, ..ROPE }, ..DEEPSEEK2 };

fn layer(block: &mut Block) -> Result<Layer> {
    let self_attn = block.latent_attention()?;
    let feed_forward = block.experts(Activation::Silu, Scoring::Softmax, false)?;
    block.layer(self_attn, feed_forward)
}
