//! BERT, and RoBERTa, whose files have the same name: an encoder with learned positions, and a layer norm after each half
//! of a layer. nomic-bert has RoPE in place of those positions, and SwiGLU.

use candor_kernels::{Activation, RopeStyle};

use super::{Architecture, Structure};
use crate::error::Result;
use crate::rope::{Nope, Rules};
use crate::spec::{Block, GqaLayout, Layer};

const ROPE: Rules = Rules::paired(RopeStyle::Neox);

pub(super) const BERT: Architecture = Architecture {
    structure: Structure::Bert,
    ..Architecture::new("bert", Rules { nope: Nope::Learned, ..ROPE }, |block| layer(block, Activation::ErfGelu))
};
pub(super) const NOMIC_BERT: Architecture = Architecture {
    structure: Structure::Bert,
    ..Architecture::new("nomic-bert", ROPE, |block| layer(block, Activation::Silu))
};

fn layer(block: &mut Block, activation: Activation) -> Result<Layer> {
    let self_attn = block.grouped_attention(GqaLayout::WithoutNorm)?;
    let feed_forward = block.dense(activation)?;
    block.post_norm_layer(self_attn, feed_forward)
}
