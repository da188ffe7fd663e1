//! Laguna: three sliding layers after each full one, a gate on attention's result, and sigmoid routing beside a
//! shared expert. Only the full layers have YaRN.

use candor_kernels::{Activation, Pairing, Scoring};

use super::{Architecture, Sliding};
use crate::error::{Result, refuse};
use crate::rope::Rules;
use crate::spec::{ANY, Block, Layer, Mixer};

const ROPE: Rules =
    Rules { scale_sliding_layers: false, unit_attn_factor_is_neutral: true, ..Rules::paired(Pairing::Halves) };

pub(super) const LAGUNA: Architecture =
    Architecture { sliding: Sliding::AfterFirstOf(4), ..Architecture::new("laguna", ROPE, layer) };

fn layer(block: &mut Block) -> Result<Layer> {
    let mut mixing = block.normalized_attention()?;
    let (heads, outputs) = (mixing.attention.heads, mixing.output.weight.cols());
    let linear = block.linear("attn_gate", ANY, block.width)?;
    if ![heads, outputs].contains(&linear.weight.rows()) {
        refuse!(
            "tensor blk.{}.attn_gate.weight must have a row for each of {heads} heads or {outputs} outputs; the file \
             needs converting again",
            block.index
        );
    }
    if let Mixer::Grouped { gate, .. } = &mut mixing.mixer {
        *gate = Some(linear);
    }
    let feed_forward = block.experts(Activation::Silu, Scoring::Sigmoid, true)?;
    block.layer(mixing, feed_forward)
}
