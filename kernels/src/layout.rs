//! What a back end sets aside when it is made, so that no operation has to.

use crate::recurrent::SlotLayout;
use crate::{Buffer, DraftInput, KvCache, KvType, Limits, RecurrentState};

/// The largest things that a back end will be asked to hold for one token. A [`crate::Recorder`] finds them.
#[derive(Clone, Default)]
pub struct BackendLayout {
    /// The greatest width of each buffer. The first is as wide as any feed-forward result.
    pub buffers: Vec<usize>,
    /// Of a row that is looked up in a table of embeddings.
    pub embedded: usize,
    /// The values between an MLP's two halves, over all of a token's experts.
    pub intermediate: usize,
    pub experts: usize,
    pub experts_used: usize,
    /// Of a row of logits or a hidden state.
    pub output_width: usize,
    /// Of attention, or of a batched matmul.
    pub heads: usize,
    pub indexer_heads: usize,
    pub indexer_dim: usize,
    pub indexer_top_k: usize,
    /// Of a key or a value in a recurrent mixer's head.
    pub recurrent_dim: usize,
    /// Those that are written to, each once.
    pub caches: Vec<KvCache>,
    pub states: Vec<RecurrentState>,
    pub draft_inputs: Vec<DraftInput>,
}

impl BackendLayout {
    /// What the recurrent states take for one sequence, or in one snapshot.
    pub fn slot_bytes(&self) -> usize {
        self.states.iter().map(SlotLayout::room).sum::<usize>() * size_of::<f32>()
    }

    pub(crate) fn allow_width(&mut self, buffer: Buffer, width: usize) {
        self.buffers.resize(self.buffers.len().max(buffer.0 + 1), 0);
        self.buffers[buffer.0] = self.buffers[buffer.0].max(width);
    }

    pub(crate) fn allow_cache(&mut self, cache: &KvCache) {
        if self.caches.iter().all(|known| known.id != cache.id) {
            self.caches.push(cache.clone());
        }
    }

    pub(crate) fn allow_state(&mut self, state: RecurrentState) {
        if self.states.iter().all(|known| known.id != state.id) {
            self.states.push(state);
        }
    }

    pub(crate) fn allow_draft_input(&mut self, input: DraftInput) {
        if !self.draft_inputs.contains(&input) {
            self.draft_inputs.push(input);
        }
    }

    /// Makes room for all that `other` has room for.
    pub(crate) fn allow(&mut self, other: &BackendLayout) {
        other.buffers.iter().enumerate().for_each(|(buffer, width)| self.allow_width(Buffer(buffer), *width));
        other.caches.iter().for_each(|cache| self.allow_cache(cache));
        other.states.iter().for_each(|state| self.allow_state(*state));
        other.draft_inputs.iter().for_each(|input| self.allow_draft_input(*input));
        *self = BackendLayout {
            buffers: std::mem::take(&mut self.buffers),
            embedded: self.embedded.max(other.embedded),
            intermediate: self.intermediate.max(other.intermediate),
            experts: self.experts.max(other.experts),
            experts_used: self.experts_used.max(other.experts_used),
            output_width: self.output_width.max(other.output_width),
            heads: self.heads.max(other.heads),
            indexer_heads: self.indexer_heads.max(other.indexer_heads),
            indexer_dim: self.indexer_dim.max(other.indexer_dim),
            indexer_top_k: self.indexer_top_k.max(other.indexer_top_k),
            recurrent_dim: self.recurrent_dim.max(other.recurrent_dim),
            caches: std::mem::take(&mut self.caches),
            states: std::mem::take(&mut self.states),
            draft_inputs: std::mem::take(&mut self.draft_inputs),
        };
    }

    pub(crate) fn widest(&self) -> usize {
        self.buffers.iter().copied().max().unwrap_or(0)
    }

    /// The greatest `size` of any cache.
    pub(crate) fn most(&self, size: impl Fn(&KvCache) -> usize) -> usize {
        self.caches.iter().map(size).max().unwrap_or(0)
    }

    /// What rounding the pools of compressed entries up to packed pages may add.
    pub(crate) fn packing_bytes(&self) -> usize {
        let compressed = self.caches.iter().filter(|cache| cache.compressor.is_some());
        compressed.map(|cache| cache.packed_page_bytes(KvType::F16)).sum()
    }
}

/// Everything that a back end allocates when it is made.
#[derive(Clone, Copy)]
pub struct Allocation<'a> {
    pub layout: &'a BackendLayout,
    pub limits: Limits,
    pub kv: KvType,
    /// The pages of each cache group. On the CPU, memory is committed as pages are first written.
    pub pages: &'a [usize],
}
