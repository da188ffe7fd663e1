//! The first Gemma has Llama's layers, with GeGLU. Gemma 2 has sliding and full layers in turn, norms on both sides of
//! each half of a layer, and soft caps on all its logits. The converter has already added one to the norms' weights.

use candor_kernels::{Activation, Attention, RopeStyle};

use super::{Architecture, Scales, Sliding};
use crate::error::Result;
use crate::keys::Keys;
use crate::rope::Rules;
use crate::spec::{Block, GqaLayout, Layer};

const ROPE: Rules = Rules::paired(RopeStyle::Neox);

/// Gemma 2's first files state none of these.
const WINDOW: usize = 4096;
const ATTENTION_CAP: f64 = 50.0;
const FINAL_CAP: f64 = 30.0;
const LAYERS_27B: usize = 46;

pub(super) const GEMMA: Architecture = Architecture { scales, ..Architecture::new("gemma", ROPE, gemma) };
pub(super) const GEMMA2: Architecture = Architecture {
    sliding: Sliding::BeforeLastOf(2),
    window: Some(WINDOW),
    scales: |keys, layers| {
        Ok(Scales { logit_cap: cap(keys, "final_logit_softcapping", FINAL_CAP)?, ..scales(keys, layers)? })
    },
    ..Architecture::new("gemma2", ROPE, gemma2)
};

/// Every Gemma multiplies its embeddings by the square root of their width.
pub(super) fn scales(keys: Keys, _layers: usize) -> Result<Scales> {
    Ok(Scales { embedding: (keys.required_count("embedding_length")? as f64).sqrt(), ..Scales::plain(keys)? })
}

/// The 27B models, which only their depth tells, scale queries by another size than their heads have.
pub(super) fn scale_queries(block: &Block, layers_27b: usize, attention: &mut Attention) {
    if block.layers == layers_27b {
        attention.scale = (attention.heads as f32 / block.width as f32).sqrt();
    }
}

fn cap(keys: Keys, name: &str, usual: f64) -> Result<Option<f64>> {
    Ok(Some(keys.number(name)?.unwrap_or(usual)).filter(|cap| *cap > 0.0))
}

fn gemma(block: &mut Block) -> Result<Layer> {
    let self_attn = block.grouped_attention(GqaLayout::Plain)?;
    let feed_forward = block.dense(Activation::Gelu)?;
    block.layer(self_attn, feed_forward)
}

fn gemma2(block: &mut Block) -> Result<Layer> {
    let mut self_attn = block.grouped_attention(GqaLayout::Plain)?;
    self_attn.attention.logit_cap = cap(block.keys, "attn_logit_softcapping", ATTENTION_CAP)?.map(|cap| cap as f32);
    scale_queries(block, LAYERS_27B, &mut self_attn.attention);
    let feed_forward = block.dense(Activation::Gelu)?;
    block.sandwich_layer(self_attn, feed_forward)
}
