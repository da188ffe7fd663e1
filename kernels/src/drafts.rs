//! Taking back draft tokens where a state cannot be rewound.
//!
//! A convolution, a scan and a compressor give results for a chunk's drafts, but leave their state as it was before
//! them. A back end saves what the drafts brought to such an operation. Those that are accepted are then run through
//! that operation alone, in a batch of their own.

use std::ops::Range;

use crate::error::{Result, fail};
use crate::flat_batch::{ChunkRows, FlatBatch};
use crate::{BackendLayout, Buffer, CacheId, Limits};

/// One of the buffers that the operation with the state `id` reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DraftInput {
    pub id: CacheId,
    pub buffer: Buffer,
    pub width: usize,
}

/// Where each input is among the floats that a back end has for them all. Each has a row for every draft of a batch.
pub(crate) struct DraftLayout(Vec<(DraftInput, usize)>);

impl DraftLayout {
    pub fn floats(layout: &BackendLayout, limits: Limits) -> usize {
        limits.draft_tokens * layout.draft_inputs.iter().map(|input| input.width).sum::<usize>()
    }

    pub fn new(layout: &BackendLayout, limits: Limits) -> DraftLayout {
        let place = |next: &mut usize, input: &DraftInput| {
            Some((*input, std::mem::replace(next, *next + limits.draft_tokens * input.width)))
        };
        DraftLayout(layout.draft_inputs.iter().scan(0, place).collect())
    }

    pub fn find(&self, id: CacheId, buffer: Buffer) -> Result<SavedRows> {
        match self.0.iter().find(|(input, _)| (input.id, input.buffer) == (id, buffer)) {
            Some(&(DraftInput { width, .. }, start)) => Ok(SavedRows { width, start }),
            None => fail!("the drafts of state {} are not saved on this device", id.0),
        }
    }
}

/// One input's rows.
#[derive(Clone, Copy)]
pub(crate) struct SavedRows {
    pub width: usize,
    start: usize,
}

impl SavedRows {
    /// For each chunk: the floats of its drafts in the buffer, and where they are saved.
    pub fn of_drafts(self, batch: &FlatBatch) -> impl Iterator<Item = (Range<usize>, usize)> {
        let chunks = batch.chunks().iter().filter(|chunk| chunk.drafts > 0);
        chunks.map(move |chunk| self.place(batch, chunk, chunk.certain_rows().end..chunk.rows.end))
    }

    /// The same for a batch of accepted drafts.
    pub fn of_accepted(self, batch: &FlatBatch) -> impl Iterator<Item = (Range<usize>, usize)> {
        batch.chunks().iter().map(move |chunk| {
            let count = chunk.rows.len().min(batch.draft_rows(chunk).len());
            self.place(batch, chunk, chunk.rows.start..chunk.rows.start + count)
        })
    }

    fn place(self, batch: &FlatBatch, chunk: &ChunkRows, rows: Range<usize>) -> (Range<usize>, usize) {
        (rows.start * self.width..rows.end * self.width, self.start + batch.draft_rows(chunk).start * self.width)
    }
}
