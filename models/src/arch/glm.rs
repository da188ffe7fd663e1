//! GLM-4.5 to 4.7: RoPE on half of each head, and sigmoid routing beside a shared expert. Only the large models
//! normalize queries and keys.

use candor_kernels::{Activation, RopeStyle, Scoring};

use super::Architecture;
use crate::error::Result;
use crate::rope::Rules;
use crate::spec::{Block, GqaLayout, Layer};

const ROPE: Rules = Rules { multimodal: true, ..Rules::paired(RopeStyle::Neox) };

pub(super) const GLM4_MOE: Architecture = Architecture { predicts: true, ..Architecture::new("glm4moe", ROPE, layer) };

fn layer(block: &mut Block) -> Result<Layer> {
    let self_attn = match block.has("attn_q_norm") {
        true => block.normalized_attention(GqaLayout::Plain)?,
        false => block.grouped_attention(GqaLayout::Plain)?,
    };
    let feed_forward = block.experts(Activation::Silu, Scoring::Sigmoid, false)?;
    block.layer(self_attn, feed_forward)
}
