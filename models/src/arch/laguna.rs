//! Laguna: three sliding layers after each full one, a gate on attention's result, and sigmoid routing beside a
//! shared expert. Only the full layers have YaRN.

use candor_kernels::{Activation, GateActivation, RopeStyle, Scoring};

use super::{Architecture, Sliding};
use crate::error::{Result, refuse};
use crate::keys::Keys;
use crate::rope::Rules;
use crate::spec::{ANY, AttentionKind, Block, GqaLayout, Layer};

const ROPE: Rules = Rules {
    scale_sliding_layers: false,
    unit_attn_factor_is_neutral: true,
    attn_factor_is_final: is_ollamas,
    ..Rules::paired(RopeStyle::Neox)
};

pub(super) const LAGUNA: Architecture =
    Architecture { sliding: Sliding::AfterFirstOf(4), ..Architecture::new("laguna", ROPE, layer) };

/// Migration gives a blob llama.cpp's names for the sliding base and dimensions, and leaves these other keys.
fn is_ollamas(keys: Keys) -> bool {
    let marks = ["rope.swa.", "rope.scaling.beta_", "rope.partial_rotary_factor"];
    keys.names().any(|name| marks.iter().any(|mark| name.starts_with(mark)))
}

fn layer(block: &mut Block) -> Result<Layer> {
    let mut self_attn = block.normalized_attention(GqaLayout::Plain)?;
    let (heads, outputs) = (self_attn.attention.heads, self_attn.output.weight.cols());
    let linear = block.linear("attn_gate", ANY, block.width)?;
    if ![heads, outputs].contains(&linear.weight.rows()) {
        refuse!(
            "tensor blk.{}.attn_gate.weight must have a row for each of {heads} heads or {outputs} outputs; the file \
             needs converting again",
            block.index
        );
    }
    if let AttentionKind::Gqa(gqa) = &mut self_attn.kind {
        gqa.gate = Some((linear, GateActivation::Softplus));
    }
    let feed_forward = block.experts(Activation::Silu, Scoring::Sigmoid, true)?;
    block.layer(self_attn, feed_forward)
}
