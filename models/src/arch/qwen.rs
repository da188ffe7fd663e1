//! Qwen2 has biases on its attention projections. Qwen3 normalizes queries and keys instead, and may have experts.
//! For text, Qwen2-VL and 2.5-VL are Qwen2, and Qwen3-VL is Qwen3.

use candor_kernels::{Activation, RopeStyle, Scoring};

use super::Architecture;
use crate::error::Result;
use crate::rope::Rules;
use crate::spec::{Block, GqaLayout, Layer};

const ROPE: Rules = Rules::paired(RopeStyle::Neox);

pub(super) const QWEN2: Architecture = Architecture::new("qwen2", ROPE, qwen2);
pub(super) const QWEN2_VL: Architecture = Architecture {
    other_name: Some("qwen25vl"),
    ..Architecture::new("qwen2vl", Rules { multimodal: true, ..ROPE }, qwen2)
};
pub(super) const QWEN3: Architecture = Architecture::new("qwen3", ROPE, qwen3);
pub(super) const QWEN3_MOE: Architecture = Architecture { name: "qwen3moe", ..QWEN3 };
pub(super) const QWEN3_VL: Architecture = Architecture::new("qwen3vl", Rules { multimodal: true, ..ROPE }, qwen3);
pub(super) const QWEN3_VL_MOE: Architecture = Architecture { name: "qwen3vlmoe", ..QWEN3_VL };

fn qwen2(block: &mut Block) -> Result<Layer> {
    let self_attn = block.grouped_attention(GqaLayout::Plain)?;
    let feed_forward = block.dense(Activation::Silu)?;
    block.layer(self_attn, feed_forward)
}

fn qwen3(block: &mut Block) -> Result<Layer> {
    let self_attn = block.normalized_attention(GqaLayout::Plain)?;
    let feed_forward = block.experts(Activation::Silu, Scoring::Softmax, true)?;
    block.layer(self_attn, feed_forward)
}
