//! What one step of the decoder works on: runs of tokens, and the cache pages behind them.

use std::ops::Range;

/// The tokens in one page of the cache.
pub const PAGE_TOKENS: usize = 32;

/// A page in the pool of one cache group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageId(pub u32);

/// The most that one step may hold. It sizes a back end's scratch memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub batch_tokens: usize,
    /// Rows of logits, or of hidden states, that are read at once.
    pub logit_rows: usize,
    pub sequences: usize,
    /// The copies of recurrent state that are kept beside the sequences' own: some if the model has any, else none.
    pub snapshots: usize,
    /// The drafts of all its chunks together.
    pub draft_tokens: usize,
}

impl Limits {
    pub fn has_state(self) -> bool {
        self.snapshots > 0
    }

    pub fn state_slots(self) -> usize {
        self.sequences + self.snapshots
    }
}

/// Consecutive tokens of one sequence. A batch is a list of these, and its rows are their tokens in order.
#[derive(Clone, Copy, Debug)]
pub struct Chunk<'a> {
    /// The sequence's slot, below [`Limits::sequences`]. It stays the same for as long as the sequence runs.
    pub sequence: usize,
    pub tokens: &'a [u32],
    /// The position of the first token.
    pub start: usize,
    /// For each cache group, the page of each [`PAGE_TOKENS`] positions. Entries that lie wholly before a group's
    /// window are never read.
    pub block_tables: &'a [Vec<PageId>],
    /// How many of the last tokens are output rows, whose logits or hidden states may be read.
    pub outputs: usize,
    /// How many of the last tokens are drafts, which a state that cannot be rewound does not take in.
    pub drafts: usize,
}

impl Chunk<'_> {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.tokens.len()
    }
}
