//! Nemotron-H and Nemotron 3. A layer is only one of Mamba-2, attention without RoPE, and MLPs that have no gates.

use candor_kernels::{Activation, RopeStyle, Scoring};

use super::Architecture;
use crate::error::Result;
use crate::rope::{Nope, Rules};
use crate::spec::{Block, GqaLayout, Layer};

const ROPE: Rules = Rules { nope: Nope::EveryLayer, ..Rules::paired(RopeStyle::Neox) };

pub(super) const NEMOTRON_H: Architecture = Architecture::new("nemotron_h", ROPE, layer);
pub(super) const NEMOTRON_H_MOE: Architecture =
    Architecture { name: "nemotron_h_moe", other_name: Some("nemotron_h_omni"), ..NEMOTRON_H };

fn layer(block: &mut Block) -> Result<Layer> {
    let mut layer = Layer::default();
    if block.has("ssm_in") {
        layer.mixer = Some(block.mamba2()?);
    } else if block.has("attn_output") {
        layer.mixer = Some(block.grouped_attention(GqaLayout::Plain)?.into());
    } else {
        let feed_forward = block.experts(Activation::SquaredRelu, Scoring::Sigmoid, false)?;
        layer.feed_forward = Some((Some(block.norm("attn_norm", block.width)?), feed_forward));
    }
    Ok(layer)
}
