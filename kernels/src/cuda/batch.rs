//! The table that tells kernels about the current batch. `cache.cuh` reads it.

use std::ops::Range;
use std::sync::Arc;

use super::driver::{Address, Context, Memory};
use super::queue::{Queue, int, parameters};
use super::{Result, fail};
use crate::batch::rows_of;
use crate::{Allocation, Attention, Chunk, PAGE_TOKENS};

parameters! {
    /// The table as one cache group's layers see it.
    pub(super) struct View {
        pub rows: Address,
        chunks: Address,
        tables: Address,
        pages: Address,
    }
}

pub(super) struct Batch {
    pub rows: usize,
    chunks: usize,
    /// For each cache group that has a layer here: such a layer, the group's stride, and the pages in the pool.
    groups: Vec<Option<(Attention, usize, usize)>>,
    words: Vec<i32>,
    table: Memory,
}

impl Batch {
    pub fn new(context: &Arc<Context>, Allocation { layout, limits, pages, .. }: Allocation) -> Result<Batch> {
        let pooled = || {
            layout.attention.iter().flat_map(Attention::poolings).map(|pooling| (&pooling.attention, pooling.stride()))
        };
        let all = || layout.attention.iter().map(|layer| (layer, 1)).chain(pooled());
        let group = |(group, pages): (usize, &usize)| {
            all().find(|(layer, _)| layer.group == group).map(|(layer, stride)| (layer.clone(), stride, *pages))
        };
        let groups: Vec<_> = pages.iter().enumerate().map(group).collect();
        let per_chunk = 3 + groups.len() + groups.iter().flatten().map(|(.., pages)| pages).sum::<usize>();
        let table = Memory::new(context, (3 * limits.batch_tokens + limits.sequences * per_chunk) * size_of::<i32>())?;
        Ok(Batch { rows: 0, chunks: 0, groups, words: Vec::new(), table })
    }

    pub fn set(&mut self, queue: &mut Queue, chunks: &[Chunk]) -> Result<()> {
        (self.rows, self.chunks) = (chunks.iter().map(|chunk| chunk.tokens.len()).sum(), chunks.len());
        let words = &mut self.words;
        words.clear();
        for (index, chunk) in chunks.iter().enumerate() {
            if chunk.positions().end >= i32::MAX as usize {
                fail!("position {} is beyond what the kernels count to", chunk.positions().end);
            }
            words.extend(
                chunk.positions().zip(chunk.tokens).flat_map(|(at, token)| [at, index, *token as usize].map(int)),
            );
        }
        words.extend(rows_of(chunks).flat_map(|(chunk, rows)| [rows.start, rows.len(), chunk.start].map(int)));
        let tables = words.len();
        words.resize(tables + self.groups.len() * chunks.len(), 0);
        for (group, known) in self.groups.iter().enumerate() {
            let Some((layer, stride, pool)) = known else { continue };
            for (index, chunk) in chunks.iter().enumerate() {
                let Range { start, end } = chunk.positions();
                let first = layer.first_visible(start) / PAGE_TOKENS;
                let pages =
                    chunk.pages[group][first..end.div_ceil(PAGE_TOKENS)].iter().skip(stride - 1).step_by(*stride);
                if pages.clone().any(|page| page.0 as usize >= *pool) {
                    fail!("a page table points outside its pool of {pool} pages");
                }
                words[tables + group * chunks.len() + index] = int(words.len()) - int(first);
                words.extend(pages.map(|page| page.0 as i32));
            }
        }
        queue.upload(self.table.room::<i32>(words.len())?, words)
    }

    pub fn view(&self, group: usize) -> View {
        let rows = self.table.start;
        let chunks = rows.after::<i32>(3 * self.rows);
        View { rows, chunks, tables: chunks.after::<i32>((3 + group) * self.chunks), pages: rows }
    }
}
