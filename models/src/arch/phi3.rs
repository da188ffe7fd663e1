//! Phi-3 and Phi-4: Llama's layers with fused projections, and LongRoPE in the models with long windows.

use candor_kernels::{Activation, RopeStyle};

use super::{Architecture, Sliding};
use crate::error::Result;
use crate::rope::Rules;
use crate::spec::{Block, GqaLayout, Layer};

const ROPE: Rules = Rules { long_rope: true, ..Rules::paired(RopeStyle::Neox) };

pub(super) const PHI3: Architecture =
    Architecture { sliding: Sliding::EveryLayer, ..Architecture::new("phi3", ROPE, layer) };

fn layer(block: &mut Block) -> Result<Layer> {
    let self_attn = block.grouped_attention(GqaLayout::Plain)?;
    let feed_forward = block.fused_dense(Activation::Silu)?;
    block.layer(self_attn, feed_forward)
}
