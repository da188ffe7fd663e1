//! Llama, with Mistral and Mixtral. Mistral 3 has the same layers; its query scaling comes with the RoPE keys.
//! So has SmolLM3, of which every fourth is without RoPE.

use candor_kernels::{Activation, RopeStyle, Scoring};

use super::{Architecture, Sliding};
use crate::error::Result;
use crate::rope::{Nope, Rules};
use crate::spec::{Block, GqaLayout, Layer};

const ROPE: Rules = Rules::paired(RopeStyle::Interleaved);

pub(super) const LLAMA: Architecture =
    Architecture { sliding: Sliding::EveryLayer, ..Architecture::new("llama", ROPE, layer) };
pub(super) const MISTRAL3: Architecture = Architecture { name: "mistral3", ..LLAMA };
pub(super) const SMOLLM3: Architecture = Architecture::new("smollm3", Rules { nope: Nope::LastOf(4), ..ROPE }, layer);

fn layer(block: &mut Block) -> Result<Layer> {
    let self_attn = block.grouped_attention(GqaLayout::Plain)?;
    let feed_forward = block.experts(Activation::Silu, Scoring::Softmax, true)?;
    block.layer(self_attn, feed_forward)
}
