//! MiniMax-M2: queries and keys normalized over all their heads, RoPE on half of each head, and sigmoid routing.

use candor_kernels::{Activation, RopeStyle, Scoring};

use super::Architecture;
use crate::error::Result;
use crate::rope::Rules;
use crate::spec::{Block, Layer};

pub(super) const MINIMAX_M2: Architecture = Architecture::new("minimax-m2", Rules::paired(RopeStyle::Neox), layer);

fn layer(block: &mut Block) -> Result<Layer> {
    let self_attn = block.jointly_normalized_attention()?;
    let feed_forward = block.experts(Activation::Silu, Scoring::Sigmoid, true)?;
    block.layer(self_attn, feed_forward)
}
