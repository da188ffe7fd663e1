//! LFM2: gated short convolutions, with attention in a few layers, and a dense MLP or sigmoid routing.

use candor_kernels::{Activation, RopeStyle, Scoring};

use super::{Architecture, Sliding};
use crate::error::Result;
use crate::rope::Rules;
use crate::spec::{Block, GqaLayout, Layer};

pub(super) const LFM2: Architecture =
    Architecture { sliding: Sliding::EveryLayer, ..Architecture::new("lfm2", Rules::paired(RopeStyle::Neox), layer) };
pub(super) const LFM2_MOE: Architecture = Architecture { name: "lfm2moe", ..LFM2 };

fn layer(block: &mut Block) -> Result<Layer> {
    let mixer = match block.has("shortconv.in_proj") {
        true => block.short_conv()?,
        false => block.normalized_attention(GqaLayout::Plain)?.into(),
    };
    let feed_forward = block.experts(Activation::Silu, Scoring::Sigmoid, true)?;
    block.layer(mixer, feed_forward)
}
