//! DeepSeek-V4: a short window beside compressed entries, hyper-connections, and experts that the first layers choose
//! by token id.

use candor_kernels::{Activation, RopeStyle, Scoring};

use super::{Architecture, Sliding};
use crate::error::Result;
use crate::rope::Rules;
use crate::spec::{Block, Layer};

/// Layers that compress take the place of full layers: they alone are scaled, and they have a base of their own.
const ROPE: Rules = Rules {
    base: 1.6e5,
    sliding_base: Some(1e4),
    base_keys: ["attention.compress_rope_freq_base", "rope.freq_base"],
    scale_sliding_layers: false,
    rotates_end: true,
    yarn_grows: false,
    ..Rules::paired(RopeStyle::Interleaved)
};

pub(super) const DEEPSEEK4: Architecture = Architecture {
    sliding: Sliding::EveryLayer,
    hyper_connections: true,
    ..Architecture::new("deepseek4", ROPE, layer)
};

fn layer(block: &mut Block) -> Result<Layer> {
    let self_attn = block.compressed_attention()?;
    let limit = |name| block.keys.layer_positive(name, block.index);
    let (routed, shared) = (limit("swiglu_clamp_exp")?, limit("swiglu_clamp_shexp")?);
    let activation = |limit: Option<f64>| limit.map_or(Activation::Silu, |limit| Activation::BoundedSilu(limit as f32));
    let mut feed_forward = block.experts(activation(routed), Scoring::RootSoftplus, true)?;
    if let Some(dense) = &mut feed_forward.dense {
        dense.activation = activation(shared.or(routed));
    }
    let hyper_connections = Some([block.hyper_connection("hc_attn")?, block.hyper_connection("hc_ffn")?]);
    Ok(Layer { hyper_connections, ..block.layer(self_attn, feed_forward)? })
}
