//! The device memory that a back end works in. One list sizes it and allocates it, so the plan cannot drift from it.

use std::sync::Arc;

use super::driver::{Context, Memory};
use super::modules::Tiling;
use super::{FEW_ROWS, Result, padded};
use crate::{KvType, Layout, Limits};

/// The driver hands out memory in pages of this size.
const GRANULE: usize = 2 << 20;
/// The largest panel of decoded weights. It holds any one matrix of an 8B model, and cuBLAS gains little from more.
const PANEL_BYTES: usize = 128 << 20;
/// The most blocks in a launch of attention that is split over the context: four for each multiprocessor of an H100.
pub(super) const SPLIT_BLOCKS: usize = 528;
/// The blocks that an indexer's work is split among, when there are fewer tokens than this.
pub(super) const SCORING_BLOCKS: usize = 32;
/// The slots in one tile of a product on the tensor cores.
pub(super) const TILE_SLOTS: usize = 64;

pub(super) struct Scratch<T> {
    /// The layout's buffers.
    pub buffers: Vec<T>,
    pub logits: T,
    /// A product's input, and that of a gated network's second half, staged.
    pub input: T,
    pub hidden: T,
    pub gates: T,
    pub ups: T,
    /// The experts' results by slot, or cuBLAS's on their way to being added.
    pub results: T,
    /// Decoded weights, the parts of split attention, pooled entries, or an indexer's choices.
    pub panel: T,
    pub router_logits: T,
    /// For each slot its expert, weight and place in the sorted order, and then the tiles.
    pub routes: T,
}

/// The tiles that this many slots can come to, however they are shared among the experts.
pub(super) fn most_tiles(slots: usize, experts: usize) -> usize {
    slots / TILE_SLOTS + experts.min(slots)
}

impl Scratch<usize> {
    /// In bytes. The first buffer is taken to be as wide as anything that is embedded, added to or put out by experts.
    pub fn sizes(layout: &Layout, limits: Limits) -> Scratch<usize> {
        let (tokens, used, floats) = (limits.batch_tokens, layout.experts_used.max(1), size_of::<f32>());
        let (stream, widest) = (layout.buffers[0], layout.buffers.iter().copied().max().unwrap_or(0));
        let most = |size: fn(&crate::Attention) -> usize| layout.attention.iter().map(size).max().unwrap_or(0);
        // A token has `rows` staged rows, each of which may be padded and has a factor.
        let staged =
            |width: usize, rows: usize| (width + 32 * rows) * (2 * tokens).max(6 * FEW_ROWS) + rows * tokens * floats;
        let parts = SPLIT_BLOCKS * Tiling::MOST_QUERIES * most(|layer| padded(layer.value_dim) + 3) * floats;
        let pooled =
            tokens * most(|layer| layer.poolings().map(|each| each.attention.key_dim).max().unwrap_or(0)) * floats;
        let choices =
            (tokens + tokens.max(SCORING_BLOCKS)) * most(|layer| layer.indexer().map_or(0, |indexer| indexer.top)) * 8;
        let panel = PANEL_BYTES.min(2 * padded(stream) * padded(widest.max(layout.hidden)));
        Scratch {
            buffers: layout.buffers.iter().map(|width| tokens * width * floats).collect(),
            logits: limits.logit_rows * layout.vocab * floats,
            input: staged(widest, most(|layer| layer.heads).max(1)),
            hidden: staged(layout.hidden, used),
            gates: tokens * layout.hidden * floats,
            ups: tokens * layout.hidden * floats,
            results: tokens * used * stream * floats,
            // A batch's embeddings pass through it too.
            panel: panel.max(parts).max(pooled).max(choices).max(tokens * padded(stream) * floats + 256),
            router_logits: tokens * layout.experts * floats,
            routes: 3 * (tokens * used + most_tiles(tokens * used, layout.experts)) * floats,
        }
    }

    pub fn allocate(&self, context: &Arc<Context>) -> Result<Scratch<Memory>> {
        self.map(|bytes| Memory::new(context, bytes))
    }

    fn map<T>(&self, mut make: impl FnMut(usize) -> Result<T>) -> Result<Scratch<T>> {
        Ok(Scratch {
            buffers: self.buffers.iter().map(|bytes| make(*bytes)).collect::<Result<_>>()?,
            logits: make(self.logits)?,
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

/// The most device memory that the back end takes besides weights, cache and page tables.
pub fn scratch_bytes(layout: &Layout, limits: Limits) -> usize {
    // The batch's own table and the rotary rates take far less than a granule each.
    let mut total = 2 * GRANULE;
    // A pool of entries is rounded up to whole packed pages.
    let poolings = layout.attention.iter().flat_map(|layer| layer.poolings());
    total += poolings.map(|pooling| pooling.attention.page_bytes(KvType::F16)).sum::<usize>();
    _ = Scratch::sizes(layout, limits).map(|bytes| {
        total += bytes.max(1).next_multiple_of(GRANULE);
        Ok(())
    });
    total
}

/// What the batch's page tables take for each page of a pool: every sequence may list it.
pub fn table_bytes_per_page(limits: Limits) -> usize {
    limits.sequences * size_of::<u32>()
}
