//! Flash attention for a set of queries that share their keys, with an online softmax: scores exist only for a few
//! queries and a few pages at a time.
//!
//! A query's result does not depend on the queries beside it. Blocks start at absolute positions, each sum has a lane
//! to itself, and a token that the query does not see has a weight of exactly zero.

use std::ops::Range;

use super::floats::{self, KvTiles};
use super::scratch::{BLOCK_PAGES, BLOCK_TOKENS, BlockScratch, query_tiles};
use super::softmax::{OnlineSoftmax, weigh};
use super::words::WordTiles;
use crate::cpu::kv_cache::{CpuKvCache, TILE};
use crate::cpu::rowwise::soft_cap;
use crate::cpu::simd::Simd;
use crate::{KvFormat, PageId};

pub(super) struct FlashAttention<'a> {
    pub cache: &'a CpuKvCache,
    pub kv_head: usize,
    /// Up to the last page that any of the queries sees.
    pub block_table: &'a [PageId],
    /// The position of each query. They do not decrease.
    pub positions: &'a [usize],
    /// Where their chunk ends.
    pub chunk_end: usize,
    /// Rotated, scaled to powers of two, and padded with zeros to whole tiles.
    pub queries: &'a [f32],
    /// The soft cap of scores, in powers of two.
    pub cap: Option<f32>,
}

/// Some entries of the block table, and the first tile of the keys and of the values in each and in those that follow.
struct KvBlock {
    pages: Range<usize>,
    keys: [*const u8; BLOCK_PAGES],
    values: [*const u8; BLOCK_PAGES],
    next_keys: [*const u8; BLOCK_PAGES],
    next_values: [*const u8; BLOCK_PAGES],
}

/// What the queries have summed so far, and the scores of one tile of them.
struct RunningSums<'a> {
    softmax: &'a mut [OnlineSoftmax],
    sums: &'a mut [f32],
    scores: &'a mut [f32],
    key_width: usize,
    value_width: usize,
}

impl FlashAttention<'_> {
    /// Gives each query's softmax over some entries of the block table, and its weighted sum of values padded to whole
    /// tiles.
    #[inline(never)]
    pub fn run<S: Simd>(
        &self,
        s: S,
        pages: Range<usize>,
        softmax: &mut [OnlineSoftmax],
        sums: &mut [f32],
        BlockScratch { transposed, scores, words }: &mut BlockScratch,
    ) {
        let count = self.positions.len();
        let (key_width, value_width) = (self.queries.len() / count, sums.len() / count);
        softmax.fill(OnlineSoftmax::EMPTY);
        sums.fill(0.0);
        let so_far = &mut RunningSums { softmax, sums, scores, key_width, value_width };
        for block in pages.start / BLOCK_PAGES..pages.end.div_ceil(BLOCK_PAGES) {
            let pages = pages.start.max(block * BLOCK_PAGES)..pages.end.min((block + 1) * BLOCK_PAGES);
            let (block, mut whole) = (&self.block(s.floats(), pages, transposed), 0..0);
            if const { S::FAST_WORDS } && [self.cache.kv.keys, self.cache.value_format()] == [KvFormat::F16; 2] {
                whole = self.seeing_all_of(&block.pages);
                self.add_in_words(s, block, whole.clone(), so_far, words);
            }
            for queries in [0..whole.start, whole.end..count] {
                self.add_in_floats(s.floats(), block, queries, so_far);
            }
        }
    }

    /// `transposed` has room for a block of latent pages.
    fn block<S: Simd>(&self, s: S, pages: Range<usize>, transposed: &mut [u8]) -> KvBlock {
        let (cache, table, key_bytes, none) =
            (self.cache, self.block_table, self.cache.key_bytes(), [std::ptr::null(); _]);
        let values_at = if cache.spec.latent { 0 } else { key_bytes };
        let mut block = KvBlock { pages: pages.clone(), keys: none, values: none, next_keys: none, next_values: none };
        for (index, page) in pages.enumerate() {
            let here = cache.head(table[page], self.kv_head).cast_const();
            let next = cache.head(table[(page + BLOCK_PAGES).min(table.len() - 1)], self.kv_head).cast_const();
            (block.keys[index], block.values[index]) = (here, here.wrapping_add(values_at));
            (block.next_keys[index], block.next_values[index]) = (next, next.wrapping_add(values_at));
            if cache.spec.latent {
                let out = &mut transposed[index * key_bytes..][..key_bytes];
                vectorized!(s, cache.transpose(table[page], out));
                block.keys[index] = out.as_ptr();
            }
        }
        block
    }

    /// The queries that see every token of a full block. Only they may use scales that all its tokens have a say in.
    /// None does in the first block: its first token is an attention sink, whose weight would dwarf the others'.
    fn seeing_all_of(&self, pages: &Range<usize>) -> Range<usize> {
        let (spec, positions) = (&self.cache.spec, self.positions);
        let first = positions.partition_point(|at| spec.visible_end(*at, self.chunk_end) < pages.end * TILE);
        let end = positions.partition_point(|at| spec.first_visible(*at) <= pages.start * TILE);
        if pages.len() == BLOCK_PAGES && pages.start > 0 && first < end { first..end } else { 0..0 }
    }

    fn add_in_words<S: Simd>(
        &self,
        s: S,
        block: &KvBlock,
        queries: Range<usize>,
        so_far: &mut RunningSums,
        room: &mut [f32],
    ) {
        if queries.is_empty() {
            return;
        }
        let (key_width, value_width) = (so_far.key_width, so_far.value_width);
        let (key_room, value_room) = room.split_at_mut(WordTiles::<true>::room(key_width));
        // SAFETY: the block is full, and its pages have f16 tiles of these widths.
        let (mut keys, mut values) = unsafe {
            (
                WordTiles::<true>::new(s, [block.keys, block.next_keys], key_width, queries.len(), key_room),
                WordTiles::<false>::new(s, [block.values, block.next_values], value_width, queries.len(), value_room),
            )
        };
        for rows in query_tiles::<S>(queries) {
            keys.multiply(s, &self.queries[rows.start * key_width..rows.end * key_width], so_far.scores);
            self.weigh_scores::<_, true>(s.floats(), rows.clone(), block.pages.clone(), so_far);
            let sums = &mut so_far.sums[rows.start * value_width..rows.end * value_width];
            values.multiply(s, &so_far.scores[..rows.len() * BLOCK_TOKENS], sums);
        }
    }

    fn add_in_floats<S: Simd>(&self, s: S, block: &KvBlock, queries: Range<usize>, so_far: &mut RunningSums) {
        let (spec, value_format) = (&self.cache.spec, self.cache.value_format());
        let (key_width, value_width) = (so_far.key_width, so_far.value_width);
        // A page's values are fetched while its keys are read, and the next block's keys while its values are.
        let keys: [_; BLOCK_PAGES] = std::array::from_fn(|index| (block.keys[index], block.values[index]));
        let values: [_; BLOCK_PAGES] = std::array::from_fn(|index| (block.values[index], block.next_keys[index]));
        for rows in query_tiles::<S>(queries) {
            let first = block.pages.start.max(spec.first_visible(self.positions[rows.start]) / TILE);
            let end =
                block.pages.end.min(spec.visible_end(self.positions[rows.end - 1], self.chunk_end).div_ceil(TILE));
            if first >= end {
                continue;
            }
            let seen = first - block.pages.start..end - block.pages.start;
            for (index, starts) in keys[seen.clone()].chunks(1).enumerate() {
                let queries = &self.queries[rows.start * key_width..rows.end * key_width];
                let (tiles, scores) =
                    (KvTiles { starts, run: key_width / TILE, offset: 0 }, &mut so_far.scores[index * TILE..]);
                floats::matmul::<S, true>(s, self.cache.kv.keys, queries, key_width, tiles, scores, BLOCK_TOKENS);
            }
            self.weigh_scores::<_, false>(s, rows.clone(), first..end, so_far);
            for tile in 0..value_width / TILE {
                let tiles = KvTiles { starts: &values[seen.clone()], run: 1, offset: tile * value_format.tile_bytes() };
                let weights = &so_far.scores[..rows.len() * BLOCK_TOKENS];
                let sums = &mut so_far.sums[rows.start * value_width + tile * TILE..];
                floats::matmul::<S, false>(s, value_format, weights, BLOCK_TOKENS, tiles, sums, value_width);
            }
        }
    }

    /// Turns some queries' scores for some pages into weights. `WHOLE` says that those are a block which they see all of.
    #[inline(never)]
    fn weigh_scores<S: Simd, const WHOLE: bool>(
        &self,
        s: S,
        queries: Range<usize>,
        pages: Range<usize>,
        so_far: &mut RunningSums,
    ) {
        vectorized!(s, {
            let (spec, width) = (&self.cache.spec, so_far.value_width);
            let tokens = if WHOLE { BLOCK_TOKENS } else { pages.len() * TILE };
            for (row, query) in queries.enumerate() {
                let (scores, position) = (&mut so_far.scores[row * BLOCK_TOKENS..][..tokens], self.positions[query]);
                if let Some(cap) = self.cap {
                    for scores in scores.chunks_exact_mut(S::LANES) {
                        s.set(scores, soft_cap(s, s.get(scores), cap));
                    }
                }
                let index = |position: usize| position.saturating_sub(pages.start * TILE).min(tokens);
                let visible = if WHOLE {
                    0..tokens
                } else {
                    index(spec.first_visible(position))..index(spec.visible_end(position, self.chunk_end))
                };
                weigh(s, scores, visible, &mut so_far.softmax[query], &mut so_far.sums[query * width..][..width]);
            }
        })
    }
}
