//! Turns a decoder's layers into an encoder's.
//!
//! An encoder keeps nothing from one pass to the next, and a layer's keys and values are read only by that layer. So
//! layers that are alike take turns in one cache.

use candor_kernels::KvCache;

use super::layer::{AttentionKind, Gqa, Layer, SelfAttention};
use crate::error::{Result, refuse};

pub(crate) fn make_bidirectional(layers: &mut [Layer]) -> Result<()> {
    let mut shared: Vec<KvCache> = Vec::new();
    for (index, layer) in layers.iter_mut().enumerate() {
        let Some(SelfAttention { kind: AttentionKind::Gqa(gqa @ Gqa { key: Some(_), .. }), attention, cache, .. }) =
            layer.self_attn_mut()
        else {
            refuse!("the file says that its attention is not causal, but layer {index} can only look back");
        };
        cache.bidirectional = true;
        // A cache's norm would make it one layer's own.
        if gqa.gate.is_none() && gqa.value.is_some() && attention.query_norm.is_some() && cache.key_norm.is_some() {
            gqa.row_norms = attention.query_norm.take().zip(cache.key_norm.take()).map(Into::into);
        }
        if cache.key_norm.is_none() && cache.value_norm.is_none() {
            let shape = |cache: &KvCache| (cache.kv_heads, cache.key_dim, cache.value_dim, cache.window);
            match shared.iter().find(|known| shape(known) == shape(cache) && known.rope == cache.rope) {
                Some(known) => cache.id = known.id,
                None => shared.push(cache.clone()),
            }
        }
    }
    Ok(())
}
