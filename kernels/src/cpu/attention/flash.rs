//! Attention for a set of queries that share their keys, with a running softmax: scores exist only for a few queries
//! and a few pages at a time.

use std::ops::Range;

use super::cache::{Cache, SCALES, TILE};
use crate::cpu::rowwise::scale;
use crate::cpu::simd::{Simd, with_const};
use crate::{KvType, PageId};

/// The pages between two updates of the running softmax.
pub(super) const BLOCK_PAGES: usize = 4;
const BLOCK_TOKENS: usize = BLOCK_PAGES * TILE;
const MOST_QUERIES: usize = 8;

/// The queries in a tile. Six by two sums, two lines and a broadcast fit in AVX2's registers.
const fn tile_queries<S: Simd>() -> usize {
    if S::LANES == 16 { MOST_QUERIES } else { 6 }
}

/// A query's softmax so far, in powers of two: its weights are `2^(score - peak)`, and add up to `total`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Softmax {
    pub peak: f32,
    pub total: f32,
}

impl Softmax {
    pub const EMPTY: Softmax = Softmax { peak: -1e30, total: 0.0 };

    /// Makes room for scores up to `peak`, and rescales the weighted sum of values to match.
    #[inline(always)]
    pub fn raise(&mut self, peak: f32, sum: &mut [f32]) {
        if peak > self.peak {
            let factor = (self.peak - peak).exp2();
            scale(sum, factor);
            *self = Softmax { peak, total: self.total * factor };
        }
    }
}

pub(super) struct Flash<'a> {
    pub cache: &'a Cache,
    pub head: usize,
    pub table: &'a [PageId],
    /// The entries of the table to attend to.
    pub pages: Range<usize>,
    /// The position of each query. They do not decrease.
    pub positions: &'a [usize],
    /// Rotated, scaled to powers of two, and padded with zeros to whole tiles.
    pub queries: &'a [f32],
}

/// Tiles to multiply by, each with one to fetch meanwhile.
#[derive(Clone, Copy)]
struct Tiles<'a> {
    starts: &'a [(*const u8, *const u8)],
    /// From each start, this many tiles follow one another.
    run: usize,
    /// Added to both pointers.
    offset: usize,
}

impl Flash<'_> {
    /// Gives each query's softmax, and its weighted sum of values padded to whole tiles. `transposed` has room for a
    /// block of latent pages.
    pub fn run<S: Simd>(&self, s: S, softmax: &mut [Softmax], sums: &mut [f32], transposed: &mut [u8]) {
        match self.cache.kv {
            KvType::F16 => self.run_typed::<S, false>(s, softmax, sums, transposed),
            KvType::Q8_0 => self.run_typed::<S, true>(s, softmax, sums, transposed),
        }
    }

    fn run_typed<S: Simd, const BYTES: bool>(
        &self,
        s: S,
        softmax: &mut [Softmax],
        sums: &mut [f32],
        transposed: &mut [u8],
    ) {
        let (cache, attention, count) = (self.cache, &self.cache.attention, self.positions.len());
        let (key_width, value_width) = (self.queries.len() / count, sums.len() / count);
        let key_bytes = key_width / TILE * cache.kv.tile_bytes();
        softmax.fill(Softmax::EMPTY);
        sums.fill(0.0);
        let mut scores = [0.0; MOST_QUERIES * BLOCK_TOKENS];
        let (mut keys, mut values) =
            ([(std::ptr::null(), std::ptr::null()); BLOCK_PAGES], [(std::ptr::null(), std::ptr::null()); BLOCK_PAGES]);
        for block in self.pages.clone().step_by(BLOCK_PAGES) {
            let block = block..self.pages.end.min(block + BLOCK_PAGES);
            // A page's values are fetched while its keys are read, and the next block's keys while its values are.
            for (index, page) in block.clone().enumerate() {
                let here = cache.head(self.table[page], self.head).cast_const();
                let next = cache.head(self.table[(page + BLOCK_PAGES).min(self.pages.end - 1)], self.head).cast_const();
                (keys[index], values[index]) = if attention.latent {
                    let out = &mut transposed[index * key_bytes..][..key_bytes];
                    vectorized!(s, cache.transpose(self.table[page], out));
                    ((out.as_ptr(), next), (here, here))
                } else {
                    ((here, here.wrapping_add(key_bytes)), (here.wrapping_add(key_bytes), next))
                };
            }
            let tiles = count.div_ceil(tile_queries::<S>());
            for rows in (0..tiles).map(|tile| count * tile / tiles..count * (tile + 1) / tiles) {
                let positions = &self.positions[rows.clone()];
                let first = block.start.max(attention.first_visible(positions[0]) / TILE);
                let end = block.end.min(positions[rows.len() - 1] / TILE + 1);
                if first >= end {
                    continue;
                }
                let seen = first - block.start..end - block.start;
                let sums = &mut sums[rows.start * value_width..rows.end * value_width];
                for (index, keys) in keys[seen.clone()].chunks(1).enumerate() {
                    let queries = &self.queries[rows.start * key_width..rows.end * key_width];
                    let tiles = Tiles { starts: keys, run: key_width / TILE, offset: 0 };
                    product::<S, BYTES, true>(s, queries, key_width, tiles, &mut scores[index * TILE..], BLOCK_TOKENS);
                }
                vectorized!(s, {
                    for (row, &position) in positions.iter().enumerate() {
                        let scores = &mut scores[row * BLOCK_TOKENS..][..seen.len() * TILE];
                        let index = |position: usize| position.saturating_sub(first * TILE).min(seen.len() * TILE);
                        scores[..index(attention.first_visible(position))].fill(f32::NEG_INFINITY);
                        scores[index(position + 1)..].fill(f32::NEG_INFINITY);
                        weigh(s, scores, &mut softmax[rows.start + row], &mut sums[row * value_width..][..value_width]);
                    }
                });
                for tile in 0..value_width / TILE {
                    let tiles = Tiles { starts: &values[seen.clone()], run: 1, offset: tile * cache.kv.tile_bytes() };
                    let weights = &scores[..rows.len() * BLOCK_TOKENS];
                    product::<S, BYTES, false>(s, weights, BLOCK_TOKENS, tiles, &mut sums[tile * TILE..], value_width);
                }
            }
        }
    }
}

/// Turns one query's scores into weights.
#[inline(always)]
fn weigh<S: Simd>(s: S, scores: &mut [f32], softmax: &mut Softmax, sum: &mut [f32]) {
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
    softmax.total += s.sum(totals);
}

/// Multiplies each row of `a` by the tiles' lines, into 32 values of each row of `out`. Products with `KEYS` replace
/// what is there; products with values are added to it.
#[inline(always)]
fn product<S: Simd, const BYTES: bool, const KEYS: bool>(
    s: S,
    a: &[f32],
    a_width: usize,
    tiles: Tiles,
    out: &mut [f32],
    out_width: usize,
) {
    assert!(tiles.starts.len() * tiles.run * TILE <= a_width);
    with_const!(M = a.len() / a_width, in [1, 2, 3, 4, 5, 6, 7, 8] up to tile_queries::<S>() => {
        product_of::<S, BYTES, KEYS, M>(s, a, a_width, tiles, out, out_width)
    })
}

#[inline(never)]
fn product_of<S: Simd, const BYTES: bool, const KEYS: bool, const M: usize>(
    s: S,
    a: &[f32],
    a_width: usize,
    tiles: Tiles,
    out: &mut [f32],
    out_width: usize,
) {
    vectorized!(s, {
        let tile_bytes = if BYTES { KvType::Q8_0 } else { KvType::F16 }.tile_bytes();
        // Few queries take a whole line at once, to have enough independent sums.
        let vectors = if M <= 2 { TILE / S::LANES } else { 2 };
        for first in (0..TILE).step_by(vectors * S::LANES) {
            let mut sums = [[s.splat(0.0); 4]; M];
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
                        if BYTES {
                            for lane in (0..TILE).step_by(S::LANES) {
                                s.set(&mut scales[lane..], s.load_f16(tile.add(SCALES).cast::<u16>().add(lane)));
                            }
                        }
                        for line in 0..TILE {
                            s.prefetch(ahead.wrapping_add(offset + line * (tile_bytes / TILE)));
                            let mut elements = [s.splat(0.0); 4];
                            for (v, elements) in elements[..vectors].iter_mut().enumerate() {
                                let lane = first + v * S::LANES;
                                *elements = if BYTES {
                                    let scale =
                                        if KEYS { s.load(scales.as_ptr().add(lane)) } else { s.splat(scales[line]) };
                                    s.mul(s.load_i8(tile.add(line * TILE + lane).cast()), scale)
                                } else {
                                    s.load_f16(tile.cast::<u16>().add(line * TILE + lane))
                                };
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
