//! The device memory that a back end works in. One list sizes it and allocates it, so the plan cannot drift from it.

use std::sync::Arc;

use super::blocks::padded;
use super::driver::{CudaContext, DeviceBuffer};
use crate::drafts::DraftLayout;
use crate::error::Result;
use crate::{BackendLayout, Limits};

/// Batches of up to this many rows are bound by reading the weights. Their experts use the matrix-vector kernels, and
/// their decodes become graphs.
pub const FEW_ROWS: usize = 8;

/// The driver hands out memory in pages of this size.
pub(super) const GRANULE: usize = 2 << 20;
/// The largest panel of decoded weights. It has 8192 rows of an 8B model's, which fill any card.
const PANEL_BYTES: usize = 64 << 20;
/// The most blocks in a launch that is split over a context or over columns: four for each multiprocessor of an H100.
pub(super) const SPLIT_BLOCKS: usize = 528;
/// The most floats that one of those leaves: 64 queries or slots of 128 sums, and each query's peak and total.
const SPLIT_FLOATS: usize = 64 * (128 + 2);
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
    /// What the matrix-vector kernels leave between the halves of a dense MLP, and of the experts.
    pub activated: T,
    /// The experts' results by slot, or cuBLAS's on their way to being added.
    pub results: T,
    /// Decoded weights, the parts of a split launch, compressed entries, or an indexer's top-k.
    pub panel: T,
    pub router_logits: T,
    /// For each slot its expert, weight and place in the sorted order, and then the tiles.
    pub routes: T,
    /// How many blocks of each split have finished. They are zero between launches.
    pub counters: T,
    /// What drafts brought to the operations with a state.
    pub drafts: T,
}

/// The tiles that this many slots can come to, however they are shared among the experts.
pub(super) fn most_tiles(slots: usize, experts: usize) -> usize {
    slots / TILE_SLOTS + experts.min(slots)
}

impl CudaScratch<usize> {
    /// In bytes. The first buffer is taken to be as wide as anything that is added to or put out by experts.
    pub fn sizes(layout: &BackendLayout, limits: Limits) -> CudaScratch<usize> {
        let (tokens, used, floats) = (limits.batch_tokens, layout.experts_used.max(1), size_of::<f32>());
        let (residual, widest) = (layout.buffers.first().copied().unwrap_or(0), layout.widest());
        // A token has `rows` staged rows, each of which may be padded and has a factor. 32 values take 104 bytes.
        let staged = |width: usize, rows: usize| tokens * ((width + 32 * rows).div_ceil(32) * 104 + rows * floats);
        let parts = SPLIT_BLOCKS * SPLIT_FLOATS * floats;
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
            activated: 2 * FEW_ROWS * layout.intermediate * floats,
            // A batch's embeddings pass through these two.
            results: tokens * (used * residual).max(layout.embedded) * floats,
            panel: panel.max(parts).max(entries).max(top_k).max(tokens * padded(layout.embedded) * floats + 256),
            router_logits: tokens * layout.experts * floats,
            routes: 3 * (tokens * used + most_tiles(tokens * used, layout.experts)) * floats,
            counters: SPLIT_BLOCKS * size_of::<u32>(),
            drafts: DraftLayout::floats(layout, limits) * floats,
        }
    }

    pub fn allocate(&self, context: &Arc<CudaContext>) -> Result<CudaScratch<DeviceBuffer>> {
        let scratch = self.map(|bytes| DeviceBuffer::new(context, bytes))?;
        context.upload(scratch.counters.start, &vec![0; self.counters]).map(|()| scratch)
    }

    fn map<T>(&self, mut make: impl FnMut(usize) -> Result<T>) -> Result<CudaScratch<T>> {
        Ok(CudaScratch {
            buffers: self.buffers.iter().map(|bytes| make(*bytes)).collect::<Result<_>>()?,
            read_back: make(self.read_back)?,
            input: make(self.input)?,
            hidden: make(self.hidden)?,
            gates: make(self.gates)?,
            ups: make(self.ups)?,
            activated: make(self.activated)?,
            results: make(self.results)?,
            panel: make(self.panel)?,
            router_logits: make(self.router_logits)?,
            routes: make(self.routes)?,
            counters: make(self.counters)?,
            drafts: make(self.drafts)?,
        })
    }
}

/// The most device memory that the back end takes besides weights, cache, recurrent state and block tables.
pub fn scratch_bytes(layout: &BackendLayout, limits: Limits) -> usize {
    // The batch's own table and the rotary rates take far less than a granule each. The states are rounded up to one.
    let mut total = (2 + usize::from(!layout.states.is_empty())) * GRANULE + layout.packing_bytes();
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
