//! Granite: Llama's layers with four constant scales. In the hybrids most layers have Mamba-2, and none has RoPE.

use candor_kernels::{Activation, RopeStyle, Scoring};

use super::{Architecture, Scales};
use crate::error::Result;
use crate::keys::Keys;
use crate::rope::{Nope, Rules};
use crate::spec::{Block, GqaLayout, Layer};

const ROPE: Rules = Rules { nope: Nope::UnlessFinetuned, ..Rules::paired(RopeStyle::Interleaved) };

pub(super) const GRANITE: Architecture = Architecture { scales, ..Architecture::new("granite", ROPE, layer) };
pub(super) const GRANITE_MOE: Architecture = Architecture { name: "granitemoe", ..GRANITE };
pub(super) const GRANITE_HYBRID: Architecture = Architecture { name: "granitehybrid", ..GRANITE };

fn scales(keys: Keys, _layers: usize) -> Result<Scales> {
    let scale = |name| keys.positive(name).map(|scale| scale.unwrap_or(1.0));
    Ok(Scales { embedding: scale("embedding_scale")?, logits: 1.0 / scale("logit_scale")?, ..Scales::plain(keys)? })
}

fn layer(block: &mut Block) -> Result<Layer> {
    let mut mixer = if block.has("ssm_in") {
        block.mamba2()?
    } else {
        let mut self_attn = block.grouped_attention(GqaLayout::Plain)?;
        if let Some(scale) = block.keys.positive("attention.scale")? {
            self_attn.attention.scale = scale as f32;
        }
        self_attn.into()
    };
    let mut feed_forward = block.experts(Activation::Silu, Scoring::Softmax, true)?;
    let residual = block.keys.positive("residual_scale")?.unwrap_or(1.0) as f32;
    mixer.output_mut().rescale(residual);
    feed_forward.dense.iter_mut().for_each(|mlp| mlp.down.rescale(residual));
    feed_forward.moe.iter_mut().for_each(|moe| moe.router.routing.scale *= residual);
    block.layer(mixer, feed_forward)
}
