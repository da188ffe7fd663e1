//! DeepSeek-V4's compressed attention: the compressor, the indexer's top-k, and attending to a token's entries.

use super::batch::BatchView;
use super::driver::{DevicePtr, LaunchConfig};
use super::kv_cache::CacheParams;
use super::modules::Module;
use super::queue::{arguments, int, parameters};
use super::scratch::SCORING_BLOCKS;
use super::state::CudaState;
use crate::error::{Result, fail};
use crate::{Attention, Buffer, CompressedKv, Indexer, KvCache, Output};

const THREADS: usize = 128;

parameters! {
    struct CompressorParams {
        values: DevicePtr,
        gates: DevicePtr,
        bias: DevicePtr,
        states: DevicePtr,
        dim: i32,
        width: i32,
    }

    struct CacheView {
        batch: BatchView,
        cache: CacheParams,
    }

    struct TopK {
        ranks: DevicePtr,
        top: i32,
        window: i32,
    }
}

impl CudaState {
    fn cache_view(&self, spec: &KvCache) -> Result<CacheView> {
        Ok(CacheView { batch: self.table.view(spec.group), cache: self.caches.get(spec)?.params })
    }

    pub(super) fn compress(&mut self, spec: &KvCache, x: [Buffer; 2]) -> Result<()> {
        let Some(compressor) = &spec.compressor else { fail!("cache {} has no compressor", spec.id.0) };
        let ([values, gates], dim) = (x.map(|buffer| self.source(buffer).0), spec.key_dim);
        let (bias, states) = (self.weights.vector(Some(&compressor.bias))?, self.caches.get(spec)?.states);
        let inputs =
            CompressorParams { values, gates, bias, states, dim: int(dim), width: int(spec.compressor_width()) };
        let (batch, ratio) = (self.table.view(compressor.state_group), int(compressor.ratio));
        let entries = self.scratch.panel.room::<f32>(self.batch.rows() * dim)?;
        let config = LaunchConfig::new([self.batch.chunks().len(), dim.div_ceil(THREADS), 1], THREADS);
        self.queue.launch(Module::Compressed, "compress", config, arguments![batch, inputs, ratio, entries])?;
        self.store_kv(self.kv_store(spec, entries, DevicePtr::NULL)?)
    }

    /// Gives the ranks of each row's best entries.
    fn index(&mut self, indexer: &Indexer, [queries, weights]: [Buffer; 2]) -> Result<DevicePtr> {
        let (rows, top, heads) = (self.batch.rows(), indexer.top_k, int(indexer.queries.heads));
        let queries = self.prepare_queries(&indexer.queries, &indexer.keys, queries)?;
        let (keys, weights) = (self.cache_view(&indexer.keys)?, self.source(weights).0);
        let parts = (SCORING_BLOCKS / rows.max(1)).max(1);
        let ranks = self.scratch.panel.room::<u64>(rows * (parts + 1) * top)?;
        let shared = (2 * top + THREADS) * size_of::<u64>();
        let config = |parts| LaunchConfig::new([rows, parts, 1], THREADS).sharing(shared);
        self.queue.launch(
            Module::Compressed,
            "score_entries",
            config(parts),
            arguments![keys, queries, weights, heads, int(top), ranks],
        )?;
        if parts == 1 {
            return Ok(ranks);
        }
        let merged = ranks.after::<u64>(rows * parts * top);
        self.queue.launch(
            Module::Compressed,
            "merge_top_k",
            config(1),
            arguments![ranks, int(parts), int(top), merged],
        )?;
        Ok(merged)
    }

    pub(super) fn attend_compressed(
        &mut self,
        attention: &Attention,
        window: &KvCache,
        compressed: Option<&CompressedKv>,
        [queries, index @ ..]: [Buffer; 3],
        out: Buffer,
    ) -> Result<()> {
        let (ranks, top) = match compressed.map(|compressed| &compressed.indexer) {
            None => (DevicePtr::NULL, 0),
            Some(None) => (DevicePtr::NULL, usize::MAX),
            Some(Some(indexer)) => (self.index(indexer, index)?, indexer.top_k),
        };
        let top_k = TopK { ranks, top: int(top), window: int(window.window.unwrap_or(usize::MAX)) };
        let out = self.destination(Output::Set(out), self.source(queries).1)?.start;
        let (queries, rope) = (self.prepare_queries(attention, window, queries)?, self.caches.get(window)?.rope);
        let entries = compressed.map_or(Ok(CacheView::default()), |compressed| self.cache_view(&compressed.entries))?;
        let (tokens, sinks) = (self.cache_view(window)?, self.weights.vector(attention.sinks.as_ref())?);
        let shared = THREADS * 2 * size_of::<DevicePtr>() + (2 * THREADS + window.key_dim) * size_of::<f32>();
        self.queue.launch(
            Module::Compressed,
            "attend_compressed",
            LaunchConfig::new([self.batch.rows(), attention.heads, 1], THREADS).sharing(shared),
            arguments![tokens, entries, top_k, queries, sinks, rope, out],
        )
    }
}
