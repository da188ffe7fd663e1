//! Attention's two matmuls in 16-bit integers, which x86 multiplies up to twice as fast as floats, for a full block of an
//! `f16` cache.
//!
//! Each dimension of the block has a step of its own, so a large channel does not coarsen the others. Its largest value
//! is 4096 to 8192 steps, where an `f16` has 1024 to 2048; values under a quarter of that have fewer bits than an `f16`.
//! The keys' steps are multiplied into the queries, and the values' into the results. Queries and weights are rounded as
//! finely as 32-bit sums allow, which is at best to a 32767th of the largest.
//!
//! A lane holds a pair of words, from lines `i` and `i + 16` of a tile.

use super::scratch::{BLOCK_PAGES, BLOCK_TOKENS, MOST_QUERIES, tile_queries};
use crate::KvFormat;
use crate::cpu::kv_cache::TILE;
use crate::cpu::simd::{LINE, SHIFTER, Simd, with_const};

const PAIRS: usize = TILE / 2;
const TILE_BYTES: usize = KvFormat::F16.tile_bytes();
/// The most steps in a key or a value.
const MOST_STEPS: f32 = 8192.0;

/// A block's keys, or else its values.
pub(super) struct WordTiles<'a, const KEYS: bool> {
    /// The first tile in each page, and in each of the pages to fetch meanwhile.
    pages: [[*const u8; BLOCK_PAGES]; 2],
    /// For each dimension, its step times [`SHIFTER`]. Adding that to a value leaves its steps in the low bits.
    shifters: &'a mut [f32],
    /// The block's pairs, in the order of their use, if several tiles of queries share them.
    staged: Option<*const f32>,
    /// The pairs of the rows that are being multiplied, by tile and then by row.
    rows: &'a mut [[[f32; PAIRS]; MOST_QUERIES]],
    /// The step of each of those rows, over the [`SHIFTER`] that comes into a product with `shifters`.
    row_steps: [f32; MOST_QUERIES],
}

impl<'a, const KEYS: bool> WordTiles<'a, KEYS> {
    /// The floats of scratch for a head of this width, which is whole tiles.
    pub const fn room(width: usize) -> usize {
        width + (BLOCK_TOKENS * width + MOST_QUERIES * if KEYS { width } else { BLOCK_TOKENS }) / 2
    }

    /// # Safety
    /// While this is used, each of `pages[0]` is valid for `width / TILE` tiles of `f16`.
    #[inline(never)]
    pub unsafe fn new<S: Simd>(
        s: S,
        pages: [[*const u8; BLOCK_PAGES]; 2],
        width: usize,
        queries: usize,
        room: &'a mut [f32],
    ) -> Self {
        let (shifters, room) = room[..Self::room(width)].split_at_mut(width);
        let (staged, rows) = room.split_at_mut(BLOCK_TOKENS * width / 2);
        let mut tiles =
            WordTiles { pages, shifters, staged: None, rows: bytemuck::cast_slice_mut(rows), row_steps: [0.0; _] };
        let is_shared = queries > tile_queries::<S>();
        // With few queries, this pass is too much of the time to leave memory idle in. Both passes fetch every line, as
        // the CPU may drop a prefetch.
        vectorized!(s, tiles.find_steps(s, pages[usize::from(!is_shared)]));
        if is_shared {
            vectorized!(s, tiles.stage(s, staged));
            tiles.staged = Some(staged.as_ptr());
        }
        tiles
    }

    /// How many tiles a result is wide, and how many each of its sums runs through.
    #[inline(always)]
    fn shape(&self) -> (usize, usize) {
        let tiles = self.shifters.len() / TILE;
        if KEYS { (BLOCK_PAGES, tiles) } else { (tiles, BLOCK_PAGES) }
    }

    /// A tile by its place in that shape, the one to fetch with it, and its dimensions' shifters.
    #[inline(always)]
    fn tile(&self, across: usize, along: usize) -> (*const u8, *const u8, &[f32]) {
        let (page, tile) = if KEYS { (across, along) } else { (along, across) };
        let at = |pages: usize| self.pages[pages][page].wrapping_add(tile * TILE_BYTES);
        (at(0), at(1), &self.shifters[tile * TILE..][..TILE])
    }

    /// The bits of finite `f16`s without their signs are in the order of their sizes, so none need be converted.
    #[inline(always)]
    fn find_steps<S: Simd>(&mut self, s: S, ahead: [*const u8; BLOCK_PAGES]) {
        let pages = self.pages[0];
        for (tile, shifters) in self.shifters.as_chunks_mut::<TILE>().0.iter_mut().enumerate() {
            let (mut largest, mut halves) = ([s.splat_int(0); 2], [0u16; TILE]);
            for (line, half) in halves.iter_mut().enumerate() {
                let at = tile * TILE_BYTES + line * LINE;
                count!(page in BLOCK_PAGES => {
                    s.prefetch(ahead[page].wrapping_add(at));
                    count!(v in PAIRS / S::LANES => {
                        // SAFETY: the line is in one of `new`'s tiles.
                        let words = s.float_to_bits(unsafe { s.load(pages[page].add(at).cast::<f32>().add(v * S::LANES)) });
                        largest[v] = s.max_words(largest[v], s.and(words, s.splat_int(0x7fff_7fff)));
                    });
                });
                if KEYS {
                    // A line is one dimension. Read as floats, the lanes are in the order of their high words.
                    let pairs = s.max_words(largest[0], largest[PAIRS / S::LANES - 1]);
                    *half = (s.greatest(s.bits_to_float(s.max_words(pairs, s.shl(pairs, 16)))).to_bits() >> 16) as u16;
                    largest = [s.splat_int(0); 2];
                }
            }
            count!(v in if KEYS { 0 } else { PAIRS / S::LANES } => {
                // SAFETY: so many vectors fill the array.
                unsafe { s.store(halves.as_mut_ptr().cast::<f32>().add(v * S::LANES), s.bits_to_float(largest[v])) };
            });
            for lane in (0..TILE).step_by(S::LANES) {
                // SAFETY: the lanes are in the array.
                let largest = s.float_to_bits(unsafe { s.load_f16(halves.as_ptr().add(lane)) });
                let power = s.bits_to_float(s.and(largest, s.splat_int(f32::INFINITY.to_bits())));
                s.set(&mut shifters[lane..], s.mul(power, s.splat(2.0 / MOST_STEPS * SHIFTER)));
            }
        }
    }

    /// Some lanes of one of a tile's pairs of lines.
    #[inline(always)]
    fn rounded<S: Simd>(s: S, tile: *const u8, shifters: &[f32], pair: usize, lane: usize) -> S::I {
        let steps = inlined!(|line: usize| {
            let shifter = if KEYS { s.splat(shifters[line]) } else { s.get(&shifters[lane..]) };
            // SAFETY: the tile is one of `new`'s, and the lanes are in it.
            s.float_to_bits(s.add(unsafe { s.load_f16(tile.cast::<u16>().add(line * TILE + lane)) }, shifter))
        });
        s.join_words(steps(pair), steps(pair + PAIRS))
    }

    #[inline(always)]
    fn stage<S: Simd>(&self, s: S, out: &mut [f32]) {
        let length = self.shape().1;
        for (nth, out) in out.as_chunks_mut::<{ PAIRS * TILE }>().0.iter_mut().enumerate() {
            let (tile, _, shifters) = self.tile(nth / length, nth % length);
            count!(pair in PAIRS => {
                count!(v in TILE / S::LANES => {
                    let words = Self::rounded(s, tile, shifters, pair, v * S::LANES);
                    s.set(&mut out[pair * TILE + v * S::LANES..], s.bits_to_float(words));
                });
            });
        }
    }

    /// Keys take queries, and replace their scores. Values take weights, and add to their sums. Rows have no gaps between them.
    pub fn multiply<S: Simd>(&mut self, s: S, rows: &[f32], out: &mut [f32]) {
        let count = rows.len() / (self.shape().1 * TILE);
        vectorized!(s, self.round_rows(s, rows));
        with_const!(M = count, in [1, 2, 3, 4, 5, 6, 7, 8] up to tile_queries::<S>() => match self.staged {
            // The tiles of many queries are at least half full.
            Some(_) if const { 2 * M >= tile_queries::<S>() } => self.multiply_rows::<S, M, true>(s, out),
            _ => self.multiply_rows::<S, M, false>(s, out),
        })
    }

    #[inline(always)]
    fn round_rows<S: Simd>(&mut self, s: S, rows: &[f32]) {
        let length = self.shape().1;
        let width = length * TILE;
        let shifters = self.shifters.as_chunks::<TILE>().0;
        let value = inlined!(|row: &[f32; TILE], tile: usize, at: usize| {
            if KEYS { s.mul(s.get(&row[at..]), s.get(&shifters[tile][at..])) } else { s.get(&row[at..]) }
        });
        // No sum can overflow if a row's steps add up to this, before each is rounded.
        let all_steps = i32::MAX as f32 / MOST_STEPS - width as f32;
        for (row, step) in rows.chunks_exact(width).zip(&mut self.row_steps) {
            let (mut largest, mut total) = (s.splat(0.0), s.splat(0.0));
            for (tile, row) in row.as_chunks().0.iter().enumerate() {
                count!(v in TILE / S::LANES => {
                    let value = value(row, tile, v * S::LANES);
                    let size = if KEYS { s.bits_to_float(s.and(s.float_to_bits(value), s.splat_int(!0 >> 1))) } else { value };
                    (largest, total) = (s.max(size, largest), s.add(size, total));
                });
            }
            // A NaN reaches the step through the total.
            let least = s.mul_add(largest, s.splat(1.0 / f32::from(i16::MAX)), s.splat(f32::MIN_POSITIVE));
            *step = s.greatest(s.max(least, s.splat(s.sum(total) * all_steps.recip())));
        }
        for (nth, (row, step)) in rows.chunks_exact(width).zip(&mut self.row_steps).enumerate() {
            let per_step = s.splat(step.recip());
            *step *= SHIFTER.recip();
            for (tile, (row, out)) in row.as_chunks().0.iter().zip(&mut *self.rows).enumerate() {
                let steps = inlined!(|at| s.float_to_bits(s.mul_add(value(row, tile, at), per_step, s.splat(SHIFTER))));
                count!(v in PAIRS / S::LANES => {
                    let at = v * S::LANES;
                    s.set(&mut out[nth][at..], s.bits_to_float(s.join_words(steps(at), steps(at + PAIRS))));
                });
            }
        }
    }

    #[inline(never)]
    fn multiply_rows<S: Simd, const M: usize, const STAGED: bool>(&self, s: S, out: &mut [f32]) {
        vectorized!(s, {
            let ((width, length), staged) = (self.shape(), self.staged.unwrap_or_default());
            let out = out[..M * width * TILE].as_mut_ptr();
            // Few queries take a whole line at once, to have enough independent sums.
            let vectors = if M <= 2 { TILE / S::LANES } else { 2 };
            for first in (0..width * TILE).step_by(vectors * S::LANES) {
                let (across, lane, mut sums) = (first / TILE, first % TILE, [[s.splat_int(0); 4]; M]);
                for (along, rows) in self.rows[..length].iter().enumerate() {
                    let (tile, next, shifters) = self.tile(across, along);
                    let staged = staged.wrapping_add((across * length + along) * PAIRS * TILE + lane);
                    count!(pair in PAIRS => {
                        s.prefetch(next.wrapping_add(2 * pair * LINE));
                        s.prefetch(next.wrapping_add((2 * pair + 1) * LINE));
                        let mut words = [s.splat_int(0); 4];
                        count!(v in vectors => {
                            words[v] = if STAGED {
                                // SAFETY: `stage` has written every pair of every tile.
                                s.float_to_bits(unsafe { s.load(staged.add(pair * TILE + v * S::LANES)) })
                            } else {
                                Self::rounded(s, tile, shifters, pair, lane + v * S::LANES)
                            };
                        });
                        count!(m in M => {
                            let two = s.splat_int(rows[m][pair].to_bits());
                            count!(v in vectors => {
                                sums[m][v] = s.dot_words(Some(sums[m][v]), words[v], two);
                            });
                        });
                    });
                }
                count!(v in vectors => {
                    let at = first + v * S::LANES;
                    let shifters = if KEYS { s.splat(1.0) } else { s.get(&self.shifters[at..]) };
                    count!(m in M => {
                        let sum = s.mul(s.int_to_float(sums[m][v]), s.splat(self.row_steps[m]));
                        // SAFETY: `out` has `M` rows of this width.
                        unsafe {
                            let out = out.add(m * width * TILE + at);
                            s.store(out, if KEYS { sum } else { s.mul_add(sum, shifters, s.load(out)) });
                        }
                    });
                });
            }
        })
    }
}
