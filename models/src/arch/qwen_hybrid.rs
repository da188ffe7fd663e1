//! Qwen3-Next and Qwen3.5: three layers of Gated DeltaNet before each one of gated attention, with a dense MLP, or
//! experts beside a gated shared one. The converter has already added one to the norms' weights.

use candor_kernels::{Activation, RopeStyle, Scoring};

use super::Architecture;
use crate::error::Result;
use crate::rope::Rules;
use crate::spec::{Block, Combination, FeedForward, GqaLayout, Layer};

const ROPE: Rules = Rules { multimodal: true, ..Rules::paired(RopeStyle::Neox) };
const USUAL_INTERVAL: usize = 4;

pub(super) const QWEN3_NEXT: Architecture =
    Architecture { predicts: true, ..Architecture::new("qwen3next", ROPE, |block| layer(block, false)) };
/// Its converters reorder the value heads, so that they take the key heads in turn.
pub(super) const QWEN35: Architecture =
    Architecture { name: "qwen35", layer: |block| layer(block, true), ..QWEN3_NEXT };
pub(super) const QWEN35_MOE: Architecture = Architecture { name: "qwen35moe", ..QWEN35 };

fn is_recurrent(&Block { keys, index, layers, .. }: &Block) -> Result<bool> {
    // A prediction layer always attends.
    if index >= layers {
        return Ok(false);
    }
    if let Some(listed) = keys.layer_entry("attention.recurrent_layers", index)? {
        return Ok(listed != 0);
    }
    // Ollama's blobs give such layers no heads.
    let has_no_heads = keys.layer_entry("attention.head_count_kv", index)?.map(|heads| heads == 0);
    Ok(match (keys.count("full_attention_interval")?, has_no_heads) {
        (_, Some(true)) => true,
        (None, Some(false)) => false,
        (interval, _) => !(index + 1).is_multiple_of(interval.unwrap_or(USUAL_INTERVAL)),
    })
}

fn layer(block: &mut Block, usually_tiled: bool) -> Result<Layer> {
    let mixer = match is_recurrent(block)? {
        true => block.delta_net(block.keys.flag("ssm.v_head_reordered")?.unwrap_or(usually_tiled))?,
        false => block.normalized_attention(GqaLayout::GatedQueries)?.into(),
    };
    let mut feed_forward = block.experts(Activation::Silu, Scoring::Softmax, true)?;
    if let FeedForward { dense: Some(_), moe: Some(moe) } = &mut feed_forward {
        moe.combination = Combination::GatedDense(block.linear("ffn_gate_inp_shexp", 1, block.width)?);
    }
    block.layer(mixer, feed_forward)
}
