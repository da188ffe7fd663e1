//! Paged attention: storing keys and values, and attending to them.

use std::f32::consts::LOG2_E;

use super::batch::BatchView;
use super::blocks::padded;
use super::driver::{DevicePtr, LaunchConfig};
use super::kv_cache::{CacheParams, CudaKvCache};
use super::modules::{HeadWidths, Module};
use super::queue::{arguments, int, parameters};
use super::state::CudaState;
use super::weights::NormParams;
use crate::error::Result;
use crate::{Attention, Buffer, CacheId, GateActivation, KvCache, Output};

/// The queries in a block of `attend_few`.
const FEW_QUERIES: usize = 16;
/// The most partial results that the last block of a tile merges, over all its queries, and for one of them.
const MOST_MERGED: usize = 1024;
const MOST_SPLITS: usize = 64;

parameters! {
    struct HeadsParams {
        values: DevicePtr,
        norm: NormParams,
        count: i32,
        dim: i32,
    }

    struct QueryParams {
        heads: HeadsParams,
        scale: f32,
        beta: f32,
        length: i32,
        spreads: i32,
    }

    struct AttentionOutputs {
        out: DevicePtr,
        sinks: DevicePtr,
        gate: DevicePtr,
        heads: i32,
        dim: i32,
        gates_outputs: i32,
        activation: i32,
    }

    struct AttentionParams {
        batch: BatchView,
        cache: CacheParams,
        result: AttentionOutputs,
        /// The splits' sums, their peaks and totals, and their counters.
        parts: [DevicePtr; 3],
        key_dim: i32,
        window: i32,
        cap: f32,
        lookahead: i32,
    }
}

/// Keys and values on their way to a cache.
#[derive(Clone, Copy)]
pub(super) struct KvStore {
    id: CacheId,
    cache: CudaKvCache,
    batch: BatchView,
    rows: usize,
    tokens: [HeadsParams; 2],
}

impl CudaState {
    pub(super) fn kv_store(&self, spec: &KvCache, keys: DevicePtr, values: DevicePtr) -> Result<KvStore> {
        let (count, norm) = (int(spec.kv_heads), self.weights.norm(spec.key_norm.as_ref())?);
        let keys = HeadsParams { values: keys, norm, count, dim: int(spec.key_dim) };
        let norm = self.weights.norm(spec.value_norm.as_ref())?;
        let values = HeadsParams { values, norm, count, dim: int(spec.value_dim) };
        let (cache, batch) = (self.caches.get(spec)?, self.table.view(spec.group));
        Ok(KvStore { id: spec.id, cache, batch, rows: self.batch.rows(), tokens: [keys, values] })
    }

    /// Normalizes and rotates rows of keys, and writes them and the values to their pages.
    pub(super) fn store_kv(&mut self, KvStore { cache, batch, rows, tokens, .. }: KvStore) -> Result<()> {
        let config = LaunchConfig::flat(rows * (tokens[0].count * cache.params.width) as usize, 128);
        self.queue.launch(
            Module::Heads,
            "store_kv",
            config,
            arguments![batch, int(rows), tokens, cache.rope, cache.params],
        )
    }

    fn query_params(&self, attention: &Attention, spec: &KvCache, x: Buffer) -> Result<QueryParams> {
        let (values, norm) = (self.source(x).0, self.weights.norm(attention.query_norm.as_ref())?);
        let heads = HeadsParams { values, norm, count: int(attention.heads), dim: int(spec.key_dim) };
        let (beta, length) = attention.temperature.map_or((0.0, i32::MAX), |t| (t.beta, int(t.length)));
        Ok(QueryParams { heads, scale: attention.scale, beta, length, spreads: self.caches.get(spec)?.spreads_keys })
    }

    /// Normalizes, rotates and scales queries for a cache, and gives them as halves.
    pub(super) fn prepare_queries(&mut self, attention: &Attention, spec: &KvCache, x: Buffer) -> Result<DevicePtr> {
        let (queries, rope) = (self.query_params(attention, spec, x)?, self.caches.get(spec)?.rope);
        let (batch, rows) = (self.table.view(0), self.batch.rows());
        let count = rows * attention.heads * padded(spec.key_dim);
        let (halves, config) = (self.scratch.input.room::<u16>(count)?, LaunchConfig::flat(count, 128));
        self.queue.launch(
            Module::Heads,
            "prepare_queries",
            config,
            arguments![batch, int(rows), queries, rope, halves],
        )?;
        Ok(halves)
    }

    /// `unstored` is what the operation before left to do. In a decode, that joins this launch.
    pub(super) fn attend(
        &mut self,
        unstored: Option<KvStore>,
        (attention, spec): (&Attention, &KvCache),
        queries: Buffer,
        gate: Option<(Buffer, GateActivation)>,
        out: Buffer,
    ) -> Result<()> {
        let (heads, &KvCache { kv_heads, value_dim, .. }) = (attention.heads, spec);
        let (cache, widths, group) = (self.caches.get(spec)?, HeadWidths::holding(spec)?, heads / kv_heads);
        let activation = gate.map_or(0, |(_, activation)| activation as i32);
        let (gate, gates) = gate.map_or((DevicePtr::NULL, heads), |(gate, _)| self.source(gate));
        let result = AttentionOutputs {
            out: self.destination(Output::Set(out), heads * value_dim)?.start,
            sinks: self.weights.vector(attention.sinks.as_ref())?,
            gate,
            heads: int(heads),
            dim: int(value_dim),
            gates_outputs: (gates != heads).into(),
            activation,
        };
        let lengths = || self.batch.chunks().iter().map(|chunk| chunk.rows.len());
        let longest = lengths().max().unwrap_or(0);
        let few = longest == 1 || longest * group <= FEW_QUERIES;
        let size = if few { FEW_QUERIES } else { widths.queries() };
        let tiles: usize = lengths().map(|length| (length * group).div_ceil(size)).sum();
        let splits = (self.busy_blocks / (tiles * kv_heads).max(1)).clamp(1, MOST_SPLITS.min(MOST_MERGED / size));
        let parts = if splits > 1 { self.batch.rows() * heads * splits } else { 0 };
        let sums = self.scratch.panel.room::<f32>(parts * (padded(value_dim) + 2))?;
        let params = AttentionParams {
            batch: self.table.view(spec.group),
            cache: cache.params,
            result,
            parts: [sums, sums.after::<f32>(parts * padded(value_dim)), self.scratch.counters.start],
            key_dim: int(spec.key_dim),
            window: int(spec.window.unwrap_or(usize::MAX)),
            cap: attention.logit_cap.unwrap_or(0.0) * LOG2_E,
            lookahead: int(spec.lookahead()),
        };

        // One block must be the only reader of each new token, and no result may land on a token that is yet to be stored.
        let apart = |store: &KvStore| store.tokens.iter().all(|heads| heads.values != result.out);
        let fresh =
            unstored.filter(|store| store.id == spec.id && longest == 1 && group <= FEW_QUERIES && apart(store));
        if let (Some(store), None) = (unstored, fresh) {
            self.store_kv(store)?;
        }
        let (module, config) = (Module::Attention(widths), LaunchConfig::new([tiles, kv_heads, splits], 128));
        if few {
            let fresh = fresh.map(|store| store.tokens).unwrap_or_default();
            let queries = self.query_params(attention, spec, queries)?;
            return self.queue.launch(module, "attend_few", config, arguments![params, queries, fresh, cache.rope]);
        }
        let halves = self.prepare_queries(attention, spec, queries)?;
        self.queue.launch(module, "attend", config, arguments![params, halves])
    }
}
