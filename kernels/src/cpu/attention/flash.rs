//! Flash attention for a set of queries that share their keys, with an online softmax: scores exist only for a few
//! queries and a few pages at a time.
//!
//! A query's result does not depend on the queries beside it. Blocks start at absolute positions, each sum has a lane
//! to itself, and a token that the query does not see has a weight of exactly zero.

use std::ops::Range;

use super::scratch::BLOCK_PAGES;
use crate::cpu::kv_cache::{CpuKvCache, TILE, load_line, scales_at};
use crate::cpu::rowwise::{add_scaled, scale, soft_cap};
use crate::cpu::simd::{Simd, with_const};
use crate::{KvFormat, PageId};

const BLOCK_TOKENS: usize = BLOCK_PAGES * TILE;
const MOST_QUERIES: usize = 8;

/// The queries in a tile. Six by two sums, two lines and a broadcast fit in AVX2's registers.
const fn tile_queries<S: Simd>() -> usize {
    if S::LANES == 16 { MOST_QUERIES } else { 6 }
}

/// A query's softmax so far, in powers of two: its weights are `2^(score - peak)`, and add up to `total`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct OnlineSoftmax {
    pub peak: f32,
    pub total: f32,
}

impl OnlineSoftmax {
    pub const EMPTY: OnlineSoftmax = OnlineSoftmax { peak: -1e30, total: 0.0 };

    /// Makes room for scores up to `peak`, and rescales the weighted sum of values to match.
    #[inline(always)]
    fn raise(&mut self, peak: f32, sum: &mut [f32]) {
        if peak > self.peak {
            if self.total != 0.0 {
                let factor = (self.peak - peak).exp2();
                scale(sum, factor);
                self.total *= factor;
            }
            self.peak = peak;
        }
    }
}

/// Takes each query's softmax over some more tokens, with its weighted sum of values, into those so far.
#[inline(never)]
pub(super) fn merge<S: Simd>(s: S, so_far: (&mut [OnlineSoftmax], &mut [f32]), more: (&[OnlineSoftmax], &[f32])) {
    let width = more.1.len() / more.0.len();
    vectorized!(s, {
        for (query, (softmax, other)) in so_far.0.iter_mut().zip(more.0).enumerate() {
            let sum = &mut so_far.1[query * width..][..width];
            softmax.raise(other.peak, sum);
            let factor = if other.peak == softmax.peak { 1.0 } else { (other.peak - softmax.peak).exp2() };
            softmax.total += factor * other.total;
            add_scaled(sum, factor, &more.1[query * width..][..width]);
        }
    })
}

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

/// Tiles to multiply by, each with one to fetch meanwhile.
#[derive(Clone, Copy)]
struct KvTiles<'a> {
    starts: &'a [(*const u8, *const u8)],
    /// From each start, this many tiles follow one another.
    run: usize,
    /// Added to both pointers.
    offset: usize,
}

impl FlashAttention<'_> {
    /// Gives each query's softmax over some entries of the block table, and its weighted sum of values padded to whole
    /// tiles. `transposed` has room for a block of latent pages.
    #[inline(never)]
    pub fn run<S: Simd>(
        &self,
        s: S,
        pages: Range<usize>,
        softmax: &mut [OnlineSoftmax],
        sums: &mut [f32],
        transposed: &mut [u8],
    ) {
        let (cache, spec, table, count) = (self.cache, &self.cache.spec, self.block_table, self.positions.len());
        let (key_width, value_width) = (self.queries.len() / count, sums.len() / count);
        let (key_bytes, value_format) = (cache.key_bytes(), cache.value_format());
        softmax.fill(OnlineSoftmax::EMPTY);
        sums.fill(0.0);
        let mut scores = [0.0; MOST_QUERIES * BLOCK_TOKENS];
        let (mut keys, mut values) =
            ([(std::ptr::null(), std::ptr::null()); BLOCK_PAGES], [(std::ptr::null(), std::ptr::null()); BLOCK_PAGES]);
        for block in pages.start / BLOCK_PAGES..pages.end.div_ceil(BLOCK_PAGES) {
            let block = pages.start.max(block * BLOCK_PAGES)..pages.end.min((block + 1) * BLOCK_PAGES);
            // A page's values are fetched while its keys are read, and the next block's keys while its values are.
            for (index, page) in block.clone().enumerate() {
                let here = cache.head(table[page], self.kv_head).cast_const();
                let next = cache.head(table[(page + BLOCK_PAGES).min(table.len() - 1)], self.kv_head).cast_const();
                (keys[index], values[index]) = if spec.latent {
                    let out = &mut transposed[index * key_bytes..][..key_bytes];
                    vectorized!(s, cache.transpose(table[page], out));
                    ((out.as_ptr(), next), (here, here))
                } else {
                    ((here, here.wrapping_add(key_bytes)), (here.wrapping_add(key_bytes), next))
                };
            }
            let tiles = count.div_ceil(tile_queries::<S>());
            for rows in (0..tiles).map(|tile| count * tile / tiles..count * (tile + 1) / tiles) {
                let positions = &self.positions[rows.clone()];
                let first = block.start.max(spec.first_visible(positions[0]) / TILE);
                let end = block.end.min(spec.visible_end(positions[rows.len() - 1], self.chunk_end).div_ceil(TILE));
                if first >= end {
                    continue;
                }
                let seen = first - block.start..end - block.start;
                let sums = &mut sums[rows.start * value_width..rows.end * value_width];
                for (index, keys) in keys[seen.clone()].chunks(1).enumerate() {
                    let queries = &self.queries[rows.start * key_width..rows.end * key_width];
                    let tiles = KvTiles { starts: keys, run: key_width / TILE, offset: 0 };
                    matmul::<S, true>(
                        s,
                        cache.kv.keys,
                        queries,
                        key_width,
                        tiles,
                        &mut scores[index * TILE..],
                        BLOCK_TOKENS,
                    );
                }
                vectorized!(s, {
                    for (row, &position) in positions.iter().enumerate() {
                        let scores = &mut scores[row * BLOCK_TOKENS..][..seen.len() * TILE];
                        if let Some(cap) = self.cap {
                            for scores in scores.chunks_exact_mut(S::LANES) {
                                s.set(scores, soft_cap(s, s.get(scores), cap));
                            }
                        }
                        let index = |position: usize| position.saturating_sub(first * TILE).min(seen.len() * TILE);
                        let visible =
                            index(spec.first_visible(position))..index(spec.visible_end(position, self.chunk_end));
                        weigh(
                            s,
                            scores,
                            visible,
                            &mut softmax[rows.start + row],
                            &mut sums[row * value_width..][..value_width],
                        );
                    }
                });
                for tile in 0..value_width / TILE {
                    let tiles =
                        KvTiles { starts: &values[seen.clone()], run: 1, offset: tile * value_format.tile_bytes() };
                    let weights = &scores[..rows.len() * BLOCK_TOKENS];
                    matmul::<S, false>(
                        s,
                        value_format,
                        weights,
                        BLOCK_TOKENS,
                        tiles,
                        &mut sums[tile * TILE..],
                        value_width,
                    );
                }
            }
        }
    }
}

/// Turns one query's scores into weights, which are zero outside `visible`.
#[inline(always)]
fn weigh<S: Simd>(s: S, scores: &mut [f32], visible: Range<usize>, softmax: &mut OnlineSoftmax, sum: &mut [f32]) {
    let masked = visible.len() < scores.len();
    if masked {
        scores[..visible.start].fill(f32::NEG_INFINITY);
        scores[visible.end..].fill(f32::NEG_INFINITY);
    }
    let mut peaks = s.splat(f32::NEG_INFINITY);
    for scores in scores.chunks_exact(S::LANES) {
        peaks = s.max(s.get(scores), peaks);
    }
    softmax.raise(s.greatest(peaks), sum);
    let (peak, mut totals) = (s.splat(softmax.peak), s.splat(0.0));
    for scores in scores.chunks_exact_mut(S::LANES) {
        let weights = s.exp2(s.sub(s.get(scores), peak));
        totals = s.add(totals, weights);
        s.set(scores, weights);
    }
    if masked {
        // `exp2` stops at 2^-60, which would let what else is in a page into the last bit.
        scores[..visible.start].fill(0.0);
        scores[visible.end..].fill(0.0);
        totals = s.splat(0.0);
        for weights in scores.chunks_exact(S::LANES) {
            totals = s.add(totals, s.get(weights));
        }
    }
    softmax.total += s.sum(totals);
}

/// Multiplies each row of `a` by the tiles' lines, into 32 values of each row of `out`. Products with `KEYS` replace
/// what is there; products with values are added to it.
#[inline(always)]
fn matmul<S: Simd, const KEYS: bool>(
    s: S,
    format: KvFormat,
    a: &[f32],
    a_width: usize,
    tiles: KvTiles,
    out: &mut [f32],
    out_width: usize,
) {
    assert!(tiles.starts.len() * tiles.run * TILE <= a_width);
    macro_rules! with_rows {
        ($rows:expr) => {
            match format {
                KvFormat::F16 => matmul_rows::<S, 0, KEYS, { $rows }>(s, a, a_width, tiles, out, out_width),
                KvFormat::Bf16 => matmul_rows::<S, 1, KEYS, { $rows }>(s, a, a_width, tiles, out, out_width),
                KvFormat::Q8_0 => matmul_rows::<S, 2, KEYS, { $rows }>(s, a, a_width, tiles, out, out_width),
                KvFormat::Q4_0 => matmul_rows::<S, 3, KEYS, { $rows }>(s, a, a_width, tiles, out, out_width),
            }
        };
    }
    if const { S::TILES_IN_REGISTERS } {
        with_const!(M = a.len() / a_width, in [1, 2, 3, 4, 5, 6, 7, 8] up to tile_queries::<S>() => with_rows!(M))
    } else {
        with_rows!(MOST_QUERIES)
    }
}

/// `a` has `M` rows or, on a tier whose tiles are not in registers, up to so many.
#[inline(never)]
fn matmul_rows<S: Simd, const FORMAT: usize, const KEYS: bool, const M: usize>(
    s: S,
    a: &[f32],
    a_width: usize,
    tiles: KvTiles,
    out: &mut [f32],
    out_width: usize,
) {
    vectorized!(s, {
        let (format, tile_bytes) = const { (KvFormat::ALL[FORMAT], KvFormat::ALL[FORMAT].tile_bytes()) };
        let is_scaled = const { KvFormat::ALL[FORMAT].bits() < 16 };
        // Few queries take a whole line at once, to have enough independent sums.
        let vectors = if M <= 2 { TILE / S::LANES } else { 2 };
        for first in (0..TILE).step_by(vectors * S::LANES) {
            let mut sums = [[s.splat(0.0); 4]; M];
            let sums = &mut sums[..if S::TILES_IN_REGISTERS { M } else { a.len() / a_width }];
            if !KEYS {
                for (m, sums) in sums.iter_mut().enumerate() {
                    for (v, sum) in sums[..vectors].iter_mut().enumerate() {
                        *sum = s.get(&out[m * out_width + first + v * S::LANES..]);
                    }
                }
            }
            let mut a = a.as_ptr();
            for &(start, ahead) in tiles.starts {
                for offset in (0..tiles.run).map(|tile| tiles.offset + tile * tile_bytes) {
                    // SAFETY: the caller's tiles are a head's, and `a` has 32 numbers in each row for each of them.
                    unsafe {
                        let (tile, mut scales) = (start.add(offset), [0.0; TILE]);
                        if is_scaled {
                            for lane in (0..TILE).step_by(S::LANES) {
                                s.set(
                                    &mut scales[lane..],
                                    s.load_f16(tile.add(scales_at(format)).cast::<u16>().add(lane)),
                                );
                            }
                        }
                        for line in 0..TILE {
                            s.prefetch(ahead.wrapping_add(offset + line * (tile_bytes / TILE)));
                            let mut elements = [s.splat(0.0); 4];
                            for (v, elements) in elements[..vectors].iter_mut().enumerate() {
                                let lane = first + v * S::LANES;
                                *elements = load_line(s, format, tile, KEYS, line, lane);
                                if is_scaled {
                                    let scale =
                                        if KEYS { s.load(scales.as_ptr().add(lane)) } else { s.splat(scales[line]) };
                                    *elements = s.mul(*elements, scale);
                                }
                            }
                            for (m, sums) in sums.iter_mut().enumerate() {
                                let factor = s.splat(a.add(m * a_width + line).read());
                                for (sum, elements) in sums[..vectors].iter_mut().zip(elements) {
                                    *sum = s.mul_add(factor, elements, *sum);
                                }
                            }
                        }
                    }
                    a = a.wrapping_add(TILE);
                }
            }
            for (m, sums) in sums.iter().enumerate() {
                for (v, sum) in sums[..vectors].iter().enumerate() {
                    s.set(&mut out[m * out_width + first + v * S::LANES..], *sum);
                }
            }
        }
    })
}
