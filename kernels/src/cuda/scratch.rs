//! The device memory that a back end works in. One list sizes it and allocates it, so the plan cannot drift from it.

use std::sync::Arc;

use super::blocks::padded;
use super::driver::{CudaContext, DeviceBuffer};
use super::modules::Tiling;
use crate::error::Result;
use crate::{BackendLayout, Limits};

/// Batches of up to this many rows are bound by reading the weights. They use the matrix-vector kernels, and graphs.
pub const FEW_ROWS: usize = 8;

/// The driver hands out memory in pages of this size.
const GRANULE: usize = 2 << 20;
/// The largest panel of decoded weights. It holds any one matrix of an 8B model, and cuBLAS gains little from more.
const PANEL_BYTES: usize = 128 << 20;
/// The most blocks in a launch of attention that is split over the context: four for each multiprocessor of an H100.
pub(super) const SPLIT_BLOCKS: usize = 528;
/// The blocks that an indexer's work is split among, when there are fewer tokens than this.
pub(super) const SCORING_BLOCKS: usize = 32;
/// The slots in one tile of a matmul on the tensor cores.
pub(super) const TILE_SLOTS: usize = 64;

pub(super) struct CudaScratch<T> {
    /// The layout's buffers.
    pub buffers: Vec<T>,
    /// Logits or hidden states.
    pub read_back: T,
    /// A matmul's input, and that of a gated MLP's second half, staged.
    pub input: T,
    pub hidden: T,
    pub gates: T,
    pub ups: T,
    /// The experts' results by slot, or cuBLAS's on their way to being added.
    pub results: T,
    /// Decoded weights, the parts of split attention, compressed entries, or an indexer's top-k.
    pub panel: T,
    pub router_logits: T,
    /// For each slot its expert, weight and place in the sorted order, and then the tiles.
    pub routes: T,
}

/// The tiles that this many slots can come to, however they are shared among the experts.
pub(super) fn most_tiles(slots: usize, experts: usize) -> usize {
    slots / TILE_SLOTS + experts.min(slots)
}

impl CudaScratch<usize> {
    /// In bytes. The first buffer is taken to be as wide as anything that is embedded, added to or put out by experts.
    pub fn sizes(layout: &BackendLayout, limits: Limits) -> CudaScratch<usize> {
        let (tokens, used, floats) = (limits.batch_tokens, layout.experts_used.max(1), size_of::<f32>());
        let (residual, widest) = (layout.buffers.first().copied().unwrap_or(0), layout.widest());
        // A token has `rows` staged rows, each of which may be padded and has a factor.
        let staged =
            |width: usize, rows: usize| (width + 32 * rows) * (2 * tokens).max(6 * FEW_ROWS) + rows * tokens * floats;
        let value = layout.most(|cache| if cache.compressor.is_none() { padded(cache.value_dim) + 3 } else { 0 });
        let parts = SPLIT_BLOCKS * Tiling::MOST_QUERIES * value * floats;
        let entries = tokens * layout.most(|cache| if cache.compressor.is_some() { cache.key_dim } else { 0 }) * floats;
        let top_k = (tokens + tokens.max(SCORING_BLOCKS)) * layout.indexer_top_k * size_of::<u64>();
        let panel = PANEL_BYTES.min(2 * padded(residual) * padded(widest.max(layout.intermediate)));
        CudaScratch {
            buffers: layout.buffers.iter().map(|width| tokens * width * floats).collect(),
            read_back: limits.logit_rows * layout.output_width * floats,
            input: staged(widest, layout.heads.max(1)),
            hidden: staged(layout.intermediate, used),
            gates: tokens * layout.intermediate * floats,
            ups: tokens * layout.intermediate * floats,
            results: tokens * used * residual * floats,
            // A batch's embeddings pass through it too.
            panel: panel.max(parts).max(entries).max(top_k).max(tokens * padded(residual) * floats + 256),
            router_logits: tokens * layout.experts * floats,
            routes: 3 * (tokens * used + most_tiles(tokens * used, layout.experts)) * floats,
        }
    }

    pub fn allocate(&self, context: &Arc<CudaContext>) -> Result<CudaScratch<DeviceBuffer>> {
        self.map(|bytes| DeviceBuffer::new(context, bytes))
    }

    fn map<T>(&self, mut make: impl FnMut(usize) -> Result<T>) -> Result<CudaScratch<T>> {
        Ok(CudaScratch {
            buffers: self.buffers.iter().map(|bytes| make(*bytes)).collect::<Result<_>>()?,
            read_back: make(self.read_back)?,
            input: make(self.input)?,
            hidden: make(self.hidden)?,
            gates: make(self.gates)?,
            ups: make(self.ups)?,
            results: make(self.results)?,
            panel: make(self.panel)?,
            router_logits: make(self.router_logits)?,
            routes: make(self.routes)?,
        })
    }
}

/// The most device memory that the back end takes besides weights, cache and block tables.
pub fn scratch_bytes(layout: &BackendLayout, limits: Limits) -> usize {
    // The batch's own table and the rotary rates take far less than a granule each.
    let mut total = 2 * GRANULE + layout.packing_bytes();
    _ = CudaScratch::sizes(layout, limits).map(|bytes| {
        total += bytes.max(1).next_multiple_of(GRANULE);
        Ok(())
    });
    total
}

/// What the batch's block tables take for each page of a pool: every sequence may list it.
pub fn table_bytes_per_page(limits: Limits) -> usize {
    limits.sequences * size_of::<u32>()
}
