//! Paged attention: storing keys and values, and attending to them.

use super::driver::{DevicePtr, LaunchConfig};
use super::modules::Module;
use super::queue::{arguments, int, parameters};
use super::state::CudaState;
use super::weights::NormParams;
use crate::error::Result;
use crate::{Attention, Buffer, KvCache, Output};

/// The most blocks that share one query's context. Merging more would cost more than it saves.
const MOST_SPLITS: usize = 64;

parameters! {
    struct HeadsParams {
        values: DevicePtr,
        norm: NormParams,
        count: i32,
        dim: i32,
    }

    struct AttentionOutputs {
        out: DevicePtr,
        sinks: DevicePtr,
        gate: DevicePtr,
        heads: i32,
        dim: i32,
        gates_outputs: i64,
    }
}

impl CudaState {
    /// Normalizes and rotates rows of keys, and writes them and the values to their pages.
    pub(super) fn store_kv(&mut self, spec: &KvCache, keys: DevicePtr, values: DevicePtr) -> Result<()> {
        let (cache, count, rows) = (self.caches.get(spec)?, int(spec.kv_heads), self.batch.rows());
        let norm = self.weights.norm(spec.key_norm.as_ref())?;
        let keys = HeadsParams { values: keys, norm, count, dim: int(spec.key_dim) };
        let values = HeadsParams { values, norm: NormParams::default(), count, dim: int(spec.value_dim) };
        let (batch, width, q8) = (self.table.view(spec.group), cache.tiling.width(), i32::from(cache.tiling.q8));
        self.queue.launch(
            Module::Heads,
            "store_kv",
            LaunchConfig::flat(rows * spec.kv_heads * width, 128),
            arguments![batch, int(rows), keys, values, cache.rope, cache.params, int(width), q8],
        )
    }

    /// Normalizes, rotates and scales queries for a cache, and gives them as halves.
    pub(super) fn prepare_queries(&mut self, attention: &Attention, spec: &KvCache, x: Buffer) -> Result<DevicePtr> {
        let (cache, norm) = (self.caches.get(spec)?, self.weights.norm(attention.query_norm.as_ref())?);
        let queries =
            HeadsParams { values: self.source(x).0, norm, count: int(attention.heads), dim: int(spec.key_dim) };
        let (batch, rows) = (self.table.view(0), self.batch.rows());
        let count = rows * attention.heads * cache.tiling.key;
        let halves = self.scratch.input.room::<u16>(count)?;
        let (beta, length) = attention.temperature.map_or((0.0, i32::MAX), |t| (t.beta, int(t.length)));
        self.queue.launch(
            Module::Heads,
            "prepare_queries",
            LaunchConfig::flat(count, 128),
            arguments![batch, int(rows), queries, cache.rope, attention.scale, beta, length, halves],
        )?;
        Ok(halves)
    }

    pub(super) fn attend(
        &mut self,
        attention: &Attention,
        spec: &KvCache,
        queries: Buffer,
        gate: Option<Buffer>,
        out: Buffer,
    ) -> Result<()> {
        let (heads, &KvCache { kv_heads, value_dim, .. }) = (attention.heads, spec);
        let (cache, halves) = (self.caches.get(spec)?, self.prepare_queries(attention, spec, queries)?);
        let (batch, count, tiling) = (self.table.view(spec.group), self.batch.rows() * heads, cache.tiling);
        let (gate, gates) = gate.map_or((DevicePtr::NULL, heads), |gate| self.source(gate));
        let outputs = AttentionOutputs {
            out: self.destination(Output::Set(out), heads * value_dim)?.start,
            sinks: self.weights.vector(attention.sinks.as_ref())?,
            gate,
            heads: int(heads),
            dim: int(value_dim),
            gates_outputs: (gates != heads).into(),
        };
        let queries = self.batch.chunks().iter().map(|chunk| chunk.rows.len() * heads / kv_heads);
        let tiles: usize = queries.map(|queries| queries.div_ceil(tiling.queries())).sum();
        let splits = (self.busy_blocks / (tiles * kv_heads).max(1)).clamp(1, MOST_SPLITS);
        let sums = self.scratch.panel.room::<f32>(if splits > 1 { count * splits * (tiling.value + 3) } else { 0 })?;
        let parts = [0, tiling.value, tiling.value + 2].map(|before| sums.after::<f32>(count * splits * before));

        let (module, window) = (Module::Attention(tiling), int(spec.window.unwrap_or(usize::MAX)));
        let config = LaunchConfig::new([tiles, kv_heads, splits], 128).sharing(tiling.shared_bytes());
        self.queue.launch(module, "attend", config, arguments![batch, cache.params, halves, window, outputs, parts])?;
        let config = LaunchConfig::new([if splits > 1 { count } else { 0 }, 1, 1], tiling.value.min(128));
        self.queue.launch(module, "merge", config, arguments![parts, int(splits), outputs])
    }
}
