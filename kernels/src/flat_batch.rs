//! A back end's own record of the current batch, made only from chunks that have passed every check.
//!
//! Operations write to caches from many threads at once, at the places recorded here and never at those that a caller
//! names later. That no two rows have the same place is what makes those writes sound.

use std::ops::Range;

use crate::error::{Result, fail};
use crate::{Allocation, BackendLayout, Chunk, ExpertPick, Limits, PAGE_TOKENS, PageId};

/// The kernels of a GPU count positions in an `i32`.
const MAX_POSITION: usize = i32::MAX as usize - 1;

/// The rows that one chunk takes.
pub(crate) struct ChunkRows {
    /// Its index among the chunks that the batch began with.
    pub chunk: usize,
    /// No other chunk of the batch has it.
    pub sequence: usize,
    pub rows: Range<usize>,
    /// The position of the first row.
    pub start: usize,
    outputs: usize,
    pub drafts: usize,
    /// The first block-table entry that is recorded, and where it is in each group's `recorded`.
    first_entry: usize,
    recorded_at: usize,
}

impl ChunkRows {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.rows.len()
    }

    /// Those before its drafts.
    pub fn certain_rows(&self) -> Range<usize> {
        self.rows.start..self.rows.end - self.drafts
    }

    pub fn output_rows(&self) -> Range<usize> {
        self.rows.end - self.outputs..self.rows.end
    }
}

/// How this back end's caches use one group's block tables.
pub(crate) struct GroupUse {
    pool: usize,
    stride: usize,
    window: Option<usize>,
    /// Whether a compressor goes on from a state in the page of the token before a chunk.
    has_state: bool,
    /// Each chunk's entries, from that of the token before it to that of its last.
    recorded: Vec<PageId>,
}

impl GroupUse {
    /// The most pages that one chunk can list.
    pub fn pool(&self) -> usize {
        self.pool
    }

    /// The first block-table entry that tokens at `positions` reach, and the pages from there on.
    pub fn visible<'a>(
        &self,
        table: &'a [PageId],
        positions: Range<usize>,
    ) -> Result<(usize, impl Iterator<Item = &'a PageId> + use<'a>)> {
        let first = self.window.map_or(0, |window| (positions.start + 1).saturating_sub(window)) / PAGE_TOKENS;
        let Some(entries) = table.get(first..positions.end.div_ceil(PAGE_TOKENS)) else {
            fail!("a block table of {} entries does not reach position {}", table.len(), positions.end - 1)
        };
        let pages = entries.iter().skip(self.stride - 1 - first % self.stride).step_by(self.stride);
        if pages.clone().any(|page| page.0 as usize >= self.pool) {
            fail!("a block table points outside its pool of {} pages", self.pool);
        }
        Ok((first, pages))
    }
}

/// A page that a chunk writes to, or reads a compressor's state from.
type PageClaim = (PageId, bool);

pub(crate) struct FlatBatch {
    limits: Limits,
    /// None for a group that has no cache here.
    groups: Vec<Option<GroupUse>>,
    chunks: Vec<ChunkRows>,
    /// For each row, its index in `chunks` and its position.
    places: Vec<(usize, usize)>,
    tokens: Vec<u32>,
    claims: Vec<PageClaim>,
    /// For each sequence, the places of its last drafts among those of their batch.
    draft_rows: Vec<Range<usize>>,
}

/// The most chunks in a batch, and the most block-table entries that are recorded for a group.
fn capacities(limits: Limits) -> (usize, usize) {
    let chunks = limits.sequences.min(limits.batch_tokens);
    (chunks, limits.batch_tokens / PAGE_TOKENS + 2 * chunks)
}

impl FlatBatch {
    pub fn bytes(layout: &BackendLayout, limits: Limits) -> usize {
        let (chunks, entries) = capacities(limits);
        let groups = layout.caches.iter().map(|cache| cache.group + 1).max().unwrap_or(0);
        limits.batch_tokens * size_of::<((usize, usize), u32)>()
            + chunks * size_of::<ChunkRows>()
            + limits.sequences * size_of::<Range<usize>>()
            + entries * (size_of::<PageClaim>() + groups * size_of::<PageId>())
    }

    pub fn new(Allocation { layout, limits, pages, .. }: Allocation) -> Result<FlatBatch> {
        let (chunks, entries) = capacities(limits);
        let mut groups: Vec<Option<GroupUse>> = pages.iter().map(|_| None).collect();
        let mut add = |group: usize, stride: usize, window: Option<usize>, has_state: bool| {
            let Some(known) = groups.get_mut(group) else { fail!("cache group {group} has no pool") };
            let (pool, recorded) = (pages[group], Vec::with_capacity(entries));
            let known = known.get_or_insert(GroupUse { pool, stride, window, has_state, recorded });
            if known.stride != stride {
                fail!("the caches of group {group} do not spend pages alike");
            }
            known.window = known.window.zip(window).map(|(a, b)| a.max(b));
            known.has_state |= has_state;
            Ok(())
        };
        for cache in &layout.caches {
            cache.check()?;
            add(cache.group, cache.stride(), cache.window, false)?;
            if let Some(compressor) = &cache.compressor {
                add(compressor.state_group, 1, Some(2), true)?;
            }
        }
        Ok(FlatBatch {
            limits,
            groups,
            chunks: Vec::with_capacity(chunks),
            places: Vec::with_capacity(limits.batch_tokens),
            tokens: Vec::with_capacity(limits.batch_tokens),
            claims: Vec::with_capacity(entries),
            draft_rows: vec![0..0; limits.sequences],
        })
    }

    /// Leaves no rows if the chunks are refused.
    pub fn set(&mut self, chunks: &[Chunk]) -> Result<()> {
        self.chunks.clear();
        self.places.clear();
        self.tokens.clear();
        check_limits(chunks, self.limits)?;
        for (index, group) in self.groups.iter_mut().enumerate() {
            if let Some(group) = group {
                record_pages(chunks, index, group, &mut self.claims)?;
            }
        }
        let (mut recorded_at, mut drafted) = (0, 0);
        for (index, chunk @ &Chunk { sequence, start, outputs, drafts, .. }) in chunks.iter().enumerate() {
            let (first_row, entries) = (self.places.len(), recorded_entries(chunk));
            self.places.extend(chunk.positions().map(|position| (index, position)));
            self.tokens.extend(chunk.tokens);
            let (rows, first_entry) = (first_row..self.places.len(), entries.start);
            self.chunks.push(ChunkRows {
                chunk: index,
                sequence,
                rows,
                start,
                outputs,
                drafts,
                first_entry,
                recorded_at,
            });
            recorded_at += entries.len();
            if drafts > 0 {
                self.draft_rows[sequence] = drafted..drafted + drafts;
                drafted += drafts;
            }
        }
        Ok(())
    }

    /// Drops every row that is not an output.
    pub fn keep_outputs(&mut self) {
        self.chunks.retain(|chunk| chunk.outputs > 0);
        self.places.clear();
        for (index, chunk) in self.chunks.iter_mut().enumerate() {
            let first_row = self.places.len();
            self.tokens.copy_within(chunk.output_rows(), first_row);
            chunk.start += chunk.rows.len() - chunk.outputs;
            (chunk.rows, chunk.drafts) = (first_row..first_row + chunk.outputs, chunk.drafts.min(chunk.outputs));
            self.places.extend(chunk.positions().map(|position| (index, position)));
        }
        self.tokens.truncate(self.places.len());
    }

    pub fn rows(&self) -> usize {
        self.places.len()
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn chunks(&self) -> &[ChunkRows] {
        &self.chunks
    }

    pub fn groups(&self) -> &[Option<GroupUse>] {
        &self.groups
    }

    pub fn draft_rows(&self, chunk: &ChunkRows) -> Range<usize> {
        self.draft_rows[chunk.sequence].clone()
    }

    /// A row's chunk and position.
    pub fn place(&self, row: usize) -> (&ChunkRows, usize) {
        let (chunk, position) = self.places[row];
        (&self.chunks[chunk], position)
    }

    /// The page of one of a chunk's positions, or of the one before them. It is vLLM's slot mapping.
    pub fn page(&self, group: usize, chunk: &ChunkRows, position: usize) -> PageId {
        let group = self.groups[group].as_ref().expect("the group has a cache in this back end");
        group.recorded[chunk.recorded_at + position / PAGE_TOKENS - chunk.first_entry]
    }

    /// Whether the logits or hidden states of these rows can be read at once.
    pub fn check_readable(&self, rows: &Range<usize>) -> Result<()> {
        let (all, most) = (self.rows(), self.limits.logit_rows);
        if rows.is_empty() || rows.end > all || rows.len() > most {
            fail!("rows {rows:?} cannot be read: the batch has {all}, of which 1 to {most} are read at once");
        }
        Ok(())
    }

    /// Gives the picks in a row, if each row has at most `most` and they are distinct experts.
    pub fn check_picks(&self, picks: &[ExpertPick], experts: usize, most: usize) -> Result<usize> {
        let used = picks.len() / self.rows().max(1);
        if !(1..=most).contains(&used) || picks.len() != used * self.rows() {
            fail!("{} picks are not 1 to {most} for each of {} rows", picks.len(), self.rows());
        }
        let sound = |row: &[ExpertPick], nth: usize| {
            (row[nth].expert as usize) < experts && row[..nth].iter().all(|pick| pick.expert != row[nth].expert)
        };
        match picks.chunks(used).position(|row| !(0..used).all(|nth| sound(row, nth))) {
            Some(row) => fail!("the picks of row {row} are not distinct experts below {experts}"),
            None => Ok(used),
        }
    }
}

fn check_limits(chunks: &[Chunk], Limits { batch_tokens, sequences, draft_tokens, .. }: Limits) -> Result<()> {
    let rows: usize = chunks.iter().map(|chunk| chunk.tokens.len()).sum();
    if !(1..=batch_tokens).contains(&rows) {
        fail!("a batch has {rows} tokens, where 1 to {batch_tokens} were planned for");
    }
    for (index, &Chunk { sequence, tokens, start, outputs, drafts, .. }) in chunks.iter().enumerate() {
        if sequence >= sequences {
            fail!("a batch has sequence {sequence}, where {sequences} were planned for");
        }
        if chunks[..index].iter().any(|earlier| earlier.sequence == sequence) {
            fail!("a batch holds sequence {sequence} twice");
        }
        if tokens.is_empty() || outputs > tokens.len() {
            fail!("a chunk has {} tokens and {outputs} outputs", tokens.len());
        }
        if drafts > tokens.len() {
            fail!("a chunk has {} tokens and {drafts} drafts", tokens.len());
        }
        if start.saturating_add(tokens.len()) > MAX_POSITION {
            fail!("a chunk at position {start} goes beyond what the kernels count to");
        }
    }
    match chunks.iter().map(|chunk| chunk.drafts).sum::<usize>() {
        drafts if drafts > draft_tokens => fail!("a batch has {drafts} drafts, where {draft_tokens} were planned for"),
        _ => Ok(()),
    }
}

fn recorded_entries(chunk: &Chunk) -> Range<usize> {
    chunk.start.saturating_sub(1) / PAGE_TOKENS..chunk.positions().end.div_ceil(PAGE_TOKENS)
}

/// Records the pages that the chunks write to in one group, unless one of them has a second user.
fn record_pages(chunks: &[Chunk], index: usize, group: &mut GroupUse, claims: &mut Vec<PageClaim>) -> Result<()> {
    group.recorded.clear();
    claims.clear();
    for chunk in chunks {
        let Some(table) = chunk.block_tables.get(index) else { fail!("a chunk has no block table for group {index}") };
        _ = group.visible(table, chunk.positions())?;
        for entry in recorded_entries(chunk) {
            group.recorded.push(table[entry]);
            let written = entry >= chunk.start / PAGE_TOKENS;
            if (entry + 1).is_multiple_of(group.stride) && (written || group.has_state) {
                claims.push((table[entry], written));
            }
        }
    }
    claims.sort_unstable();
    match claims.windows(2).find(|pair| pair[0].0 == pair[1].0 && pair[1].1) {
        Some(pair) => fail!("a batch writes to page {} of group {index}, and uses it a second time", pair[0].0.0),
        None => Ok(()),
    }
}
