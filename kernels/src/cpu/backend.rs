//! The seam's operations on the CPU, and the memory that they take.

use std::ops::Range;

use super::attention::split::SplitKv;
use super::compressed::TopEntries;
use super::feed_forward::FeedForwardState;
use super::kv_cache::CpuKvCache;
use super::recurrent::CpuSlots;
use super::region::{PAGE_BYTES, Region};
use super::rope::RopeTables;
use super::simd::Simd;
use super::state::{CpuState, StateSizes};
use super::thread_pool::ThreadPool;
use super::tier::{Tier, WithSimd};
use crate::drafts::DraftLayout;
use crate::error::{Result, fail};
use crate::flat_batch::FlatBatch;
use crate::kv_cache::ByCacheId;
use crate::{
    Allocation, Attention, Backend, BackendLayout, Buffer, CacheId, CausalConv, Chunk, CompressedKv, ExpertPick,
    Factor, GateActivation, HcWeights, Input, KvCache, LayerNorm, Limits, Linear, Matrix, Mlp, Output, PageId, RmsNorm,
    Router, Scan, StateSlot,
};

/// Any number of back ends may share a pool. Their operations then take turns.
pub fn backend(tier: Tier, pool: &ThreadPool, allocation: Allocation) -> Result<Box<dyn Backend>> {
    let (Allocation { layout, limits, .. }, threads) = (allocation, pool.threads());
    let sizes = StateSizes::new(layout, limits);
    let state = CpuState::new(pool, allocation, &sizes)?;
    let parts = CpuBackend {
        s: (),
        caches: ByCacheId::new(&layout.caches, |cache| CpuKvCache::new(cache, state.rope.index(cache), allocation))?,
        slots: CpuSlots::new(allocation)?,
        drafts: (DraftLayout::new(layout, limits), Region::new(DraftLayout::floats(layout, limits))?),
        split: SplitKv::new(layout, limits, threads)?,
        top_entries: TopEntries::new(layout, limits, threads)?,
        feed_forward: FeedForwardState::new(layout, limits.batch_tokens)?,
        state,
    };
    match tier.dispatch(parts) {
        Some(backend) => Ok(backend),
        None => fail!("this CPU lacks the {tier} tier"),
    }
}

/// The most memory that the back end takes besides weights, cache and recurrent state.
pub fn scratch_bytes(layout: &BackendLayout, limits: Limits, threads: usize) -> usize {
    let parts = [
        StateSizes::new(layout, limits).bytes(threads),
        FlatBatch::bytes(layout, limits),
        RopeTables::bytes(layout, limits.batch_tokens),
        SplitKv::bytes(layout, limits, threads),
        TopEntries::bytes(layout, limits, threads),
        FeedForwardState::bytes(layout, limits.batch_tokens),
        DraftLayout::floats(layout, limits) * size_of::<f32>(),
        layout.packing_bytes(),
    ];
    // Each allocation is rounded up to whole pages, and each thread has a stack.
    parts.iter().sum::<usize>() + (34 + 31 * threads) * PAGE_BYTES
}

/// `S` is the tier, or `()` while there is none.
struct CpuBackend<S> {
    s: S,
    state: CpuState,
    caches: ByCacheId<CpuKvCache>,
    slots: CpuSlots,
    drafts: (DraftLayout, Region<f32>),
    split: SplitKv,
    top_entries: TopEntries,
    feed_forward: FeedForwardState,
}

impl WithSimd for CpuBackend<()> {
    type Output = Box<dyn Backend>;

    fn with<S: Simd>(self, s: S) -> Box<dyn Backend> {
        let CpuBackend { state, caches, slots, drafts, split, top_entries, feed_forward, .. } = self;
        Box::new(CpuBackend { s, state, caches, slots, drafts, split, top_entries, feed_forward })
    }
}

impl<S: Simd> Backend for CpuBackend<S> {
    fn begin(&mut self, chunks: &[Chunk]) -> Result<()> {
        self.feed_forward.forget_picks();
        self.state.batch.set(chunks).map(|()| self.state.rope.set(&self.state.batch))
    }

    fn embed(&mut self, table: &Matrix, scale: f32, out: Buffer) {
        self.state.embed(table, scale, out);
    }

    fn rms_norm(&mut self, x: Buffer, norm: &RmsNorm, out: Output) {
        self.state.rms_norm(self.s.floats(), x, 0..self.state.batch.rows(), (norm, 1), out);
    }

    fn layer_norm(&mut self, x: Buffer, norm: &LayerNorm) {
        self.state.layer_norm(self.s.floats(), x, norm);
    }

    fn multiply(&mut self, x: Buffer, columns: Range<usize>, factor: Factor, out: Output) {
        self.state.multiply(self.s.floats(), x, columns, factor, out);
    }

    fn matmul(&mut self, x: Input, targets: &[(&Linear, Output)]) {
        self.state.matmul(self.s, x, 0..self.state.batch.rows(), targets);
    }

    fn matmul_heads(&mut self, x: Buffer, stack: &Matrix, out: Buffer) {
        self.state.matmul_heads(self.s, x, stack, out);
    }

    fn store_kv(&mut self, cache: &KvCache, keys: Buffer, values: Buffer) {
        self.state.store_kv(self.s.floats(), &self.caches[cache], keys, values);
    }

    fn attend(
        &mut self,
        chunks: &[Chunk],
        attention: &Attention,
        cache: &KvCache,
        queries: Buffer,
        gate: Option<(Buffer, GateActivation)>,
        out: Buffer,
    ) {
        let layer = (attention, &self.caches[cache]);
        self.state.attend(self.s, &mut self.split, chunks, layer, (queries, gate), out);
    }

    fn compress(&mut self, cache: &KvCache, values_and_gates: [Buffer; 2]) {
        self.state.compress(self.s.floats(), &self.caches[cache], values_and_gates);
    }

    fn attend_compressed(
        &mut self,
        chunks: &[Chunk],
        attention: &Attention,
        window: &KvCache,
        compressed: Option<&CompressedKv>,
        [queries, index @ ..]: [Buffer; 3],
        out: Buffer,
    ) {
        let (s, indexer) = (self.s.floats(), compressed.and_then(|compressed| compressed.indexer.as_ref()));
        if let Some(indexer) = indexer {
            self.state.index(s, &mut self.top_entries, chunks, (indexer, &self.caches[&indexer.keys]), index);
        }
        let top = indexer.map(|_| &self.top_entries);
        let entries = compressed.map(|compressed| (&self.caches[&compressed.entries], top));
        self.state.attend_compressed(s, chunks, (attention, &self.caches[window]), entries, queries, out);
    }

    fn causal_conv(&mut self, conv: &CausalConv, x: Buffer) {
        self.state.causal_conv(self.s.floats(), &self.slots, conv, x);
    }

    fn scan(&mut self, scan: &Scan, inputs: [Buffer; 4], out: Buffer) {
        self.state.scan(self.s.floats(), &self.slots, scan, inputs, out);
    }

    fn save_drafts(&mut self, id: CacheId, buffers: &[Buffer]) {
        for &buffer in buffers {
            let saved = self.drafts.0.find(id, buffer).expect("the layout has every input that is saved");
            for (floats, at) in saved.of_drafts(&self.state.batch) {
                self.drafts.1[at..][..floats.len()].copy_from_slice(&self.state.buffers[buffer.0].values[floats]);
            }
        }
    }

    fn restore_drafts(&mut self, id: CacheId, buffers: &[Buffer]) {
        for &buffer in buffers {
            let saved = self.drafts.0.find(id, buffer).expect("the layout has every input that is saved");
            let x = &mut self.state.buffers[buffer.0];
            x.width = saved.width;
            for (floats, at) in saved.of_accepted(&self.state.batch) {
                x.values[floats.clone()].copy_from_slice(&self.drafts.1[at..][..floats.len()]);
            }
        }
    }

    fn hc_pre(&mut self, residual: Buffer, mixes: Buffer, weights: &HcWeights, out: Buffer) {
        self.state.hc_pre(self.s.floats(), residual, mixes, weights, out);
    }

    fn hc_post(&mut self, x: Buffer, mixes: Option<Buffer>, hc_mult: usize, residual: Buffer) {
        self.state.hc_post(self.s.floats(), x, mixes, hc_mult, residual);
    }

    fn route(&mut self, x: Input, router: &Router) {
        self.matmul(x, &[(&router.logits, Output::Set(self.state.router_logits))]);
        self.feed_forward.pick_experts(&mut self.state, &router.routing);
    }

    fn feed_forward(&mut self, x: Input, dense: Option<&Mlp>, experts: Option<&Mlp>, out: Output) {
        self.feed_forward.run(self.s, &mut self.state, x, [dense, experts], out);
    }

    fn keep_outputs(&mut self, _: &[Chunk], buffers: &[Buffer]) {
        self.feed_forward.forget_picks();
        self.state.keep_outputs(buffers);
    }

    fn logits(&mut self, x: Input, rows: Range<usize>, head: &Linear, cap: Option<f32>) -> Result<&mut [f32]> {
        self.state.batch.check_readable(&rows)?;
        let out = self.state.read_back;
        self.state.matmul(self.s, x, rows.clone(), &[(head, Output::Set(out))]);
        if let Some(cap) = cap {
            self.state.soft_cap(self.s.floats(), rows.len() * head.weight.rows(), cap);
        }
        Ok(self.state.buffers[out.0].first_rows(rows.len()))
    }

    fn hidden_states(&mut self, Input(x, norm): Input, rows: Range<usize>) -> Result<&mut [f32]> {
        self.state.batch.check_readable(&rows)?;
        let Some(norm) = norm else {
            let x = &mut self.state.buffers[x.0];
            return Ok(&mut x.values[rows.start * x.width..rows.end * x.width]);
        };
        let out = self.state.read_back;
        self.state.rms_norm(self.s.floats(), x, rows.clone(), (norm, 1), Output::Set(out));
        Ok(self.state.buffers[out.0].first_rows(rows.len()))
    }

    fn copy_page(&mut self, group: usize, from: PageId, to: PageId) {
        let caches =
            self.caches.iter_mut().filter(|cache| cache.spec.group == group && cache.spec.compressor.is_none());
        caches.for_each(|cache| cache.copy_page(from, to));
    }

    fn copy_state(&mut self, from: StateSlot, to: StateSlot) -> Result<()> {
        self.state.copy_state(&self.slots, from, to)
    }

    fn read(&mut self, x: Buffer) -> Result<&[f32]> {
        Ok(self.state.buffers[x.0].first_rows(self.state.batch.rows()))
    }

    fn write(&mut self, x: Buffer, width: usize, rows: &[f32]) {
        self.state.buffers[x.0].width = width;
        self.state.buffers[x.0].values[..rows.len()].copy_from_slice(rows);
    }

    fn read_picks(&mut self) -> Result<&[ExpertPick]> {
        Ok(self.feed_forward.picks(self.state.batch.rows()))
    }

    fn write_picks(&mut self, picks: &[ExpertPick], experts: usize) -> Result<()> {
        self.feed_forward.set_picks(&self.state.batch, picks, experts)
    }
}
