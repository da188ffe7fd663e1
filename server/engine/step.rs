//! What the scheduler plans for one forward pass.

use std::ops::Range;

use candor_models::Token;

use super::cache::CacheCopy;

/// Copies, and then one forward pass if there are any chunks.
#[derive(Debug)]
pub(super) struct Step {
    pub copies: Vec<CacheCopy>,
    pub chunks: Vec<ScheduledChunk>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    /// The sequence has yet to compute the tokens that it started with, or resumed with.
    Prefill,
    /// It computes the tokens that its last step accepted.
    Decode,
}

/// One sequence's part of a step.
#[derive(Debug)]
pub(super) struct ScheduledChunk {
    /// Its [`candor_kernels::Chunk::sequence`].
    pub id: usize,
    pub phase: Phase,
    /// Whether the sequence starts, or resumes, with it.
    pub is_first: bool,
    /// How many tokens the sequence has. Positions from there on are drafts.
    pub known: usize,
    /// The positions to compute, and their tokens.
    pub positions: Range<usize>,
    pub tokens: Vec<Token>,
    /// The trailing ones whose logits are needed.
    pub outputs: Range<usize>,
}

impl ScheduledChunk {
    pub fn drafts(&self) -> &[Token] {
        self.tokens.get(self.known - self.positions.start..).unwrap_or_default()
    }

    /// They must have been reserved.
    pub fn add_drafts(&mut self, drafts: impl Iterator<Item = Token>) {
        self.tokens.extend(drafts);
        self.positions.end = self.positions.start + self.tokens.len();
        self.outputs.end = self.positions.end;
    }
}
