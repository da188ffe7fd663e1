//! The table that tells kernels about the current batch. `cache.cuh` reads it.

use std::sync::Arc;

use super::driver::{CudaContext, DeviceBuffer, DevicePtr};
use super::queue::{Queue, int, parameters};
use crate::error::{Result, fail};
use crate::flat_batch::FlatBatch;
use crate::{Chunk, Limits};

/// A chunk's first row, its rows, its first position, its sequence and its rows before the drafts.
const CHUNK_WORDS: usize = 5;

parameters! {
    /// The table as one cache group's layers see it.
    pub(super) struct BatchView {
        pub rows: DevicePtr,
        pub chunks: DevicePtr,
        block_tables: DevicePtr,
        pages: DevicePtr,
    }
}

pub(super) struct BatchTable {
    rows: usize,
    chunks: usize,
    words: Vec<i32>,
    table: DeviceBuffer,
}

impl BatchTable {
    pub fn new(context: &Arc<CudaContext>, batch: &FlatBatch, limits: Limits) -> Result<BatchTable> {
        let groups = batch.groups();
        let per_chunk = CHUNK_WORDS + groups.len() + groups.iter().flatten().map(|group| group.pool()).sum::<usize>();
        let words = 3 * limits.batch_tokens + limits.sequences * per_chunk;
        let table = DeviceBuffer::new(context, words * size_of::<i32>())?;
        Ok(BatchTable { rows: 0, chunks: 0, words: Vec::with_capacity(words), table })
    }

    /// `chunks` give the block tables of the batch's rows.
    pub fn set(&mut self, queue: &mut Queue, batch: &FlatBatch, chunks: &[Chunk]) -> Result<()> {
        (self.rows, self.chunks) = (batch.rows(), batch.chunks().len());
        let words = &mut self.words;
        words.clear();
        for (index, chunk) in batch.chunks().iter().enumerate() {
            for (position, token) in chunk.positions().zip(&batch.tokens()[chunk.rows.clone()]) {
                words.extend([position, index, *token as usize].map(int));
            }
        }
        for chunk in batch.chunks() {
            let certain = chunk.certain_rows().len();
            words.extend([chunk.rows.start, chunk.rows.len(), chunk.start, chunk.sequence, certain].map(int));
        }
        let tables = words.len();
        words.resize(tables + batch.groups().len() * self.chunks, 0);
        for (group, used) in batch.groups().iter().enumerate() {
            let Some(used) = used else { continue };
            for (index, chunk) in batch.chunks().iter().enumerate() {
                let Some(table) = chunks.get(chunk.chunk).and_then(|given| given.block_tables.get(group)) else {
                    fail!("the chunks are not those that the batch began with")
                };
                let (first, pages) = used.visible(table, chunk.positions())?;
                words[tables + group * self.chunks + index] = int(words.len()) - int(first);
                words.extend(pages.map(|page| page.0 as i32));
            }
        }
        queue.upload(self.table.room::<i32>(words.len())?, words)
    }

    pub fn view(&self, group: usize) -> BatchView {
        let rows = self.table.start;
        let chunks = rows.after::<i32>(3 * self.rows);
        BatchView { rows, chunks, block_tables: chunks.after::<i32>((CHUNK_WORDS + group) * self.chunks), pages: rows }
    }
}
