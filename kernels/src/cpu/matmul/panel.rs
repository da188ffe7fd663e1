//! Quantized weights with many tokens. They are unpacked once, into a panel that stays in cache.

use std::marker::PhantomData;
use std::ops::Range;

use super::block_rows::BlockRows;
use super::direct::DIRECT_TOKENS;
use super::sums::{Cells, Sums, as_words, operand};
use super::tile::{MatmulTile, TILE_ROWS};
use super::unpack::{CodeKind, GroupSink, Unpack};
use crate::cpu::simd::{LINE, Simd, with_const};

/// The columns in a panel. With these, a tile's activations stay in the first-level cache and the panel in the second.
const PANEL_COLS: usize = 1024;
/// The vectors of rows in a panel's tile. Two by six sums, two of weights, one broadcast and one product fill AVX2's
/// sixteen registers.
pub(super) const TILE_VECTORS: usize = 2;
const MOST_TILE_TOKENS: usize = 6;
/// The activations of up to so many tokens stay in the second-level cache from one task to the next.
const CACHED_TOKENS: usize = 64;
/// The room in a panel for each vector of rows: at most 16 operands and a scale for each 32 columns.
const STRIP_VECTORS: usize = PANEL_COLS / 32 * 17;
pub(crate) const PANEL_BYTES: usize = TILE_ROWS * STRIP_VECTORS * 4;

/// Appends what it is given to a strip of a panel, for [`multiply_panel`] to read in the same order.
struct Packer<S: Simd, C> {
    s: S,
    next: *mut S::I,
    codes: PhantomData<C>,
}

impl<S: Simd, C: CodeKind> Packer<S, C> {
    const OPERANDS: usize = if as_words::<S, C>() { 16 } else { 8 };
    /// How many scales, or scales and mins, follow the operands.
    const FACTORS: usize = if C::HALVES || !(C::LONG || as_words::<S, C>()) { 2 } else { 1 };

    /// Appends the first `count` of the vectors.
    #[inline(always)]
    fn push(&mut self, count: usize, vectors: impl Fn(usize) -> S::I) {
        unrolled!(INDEX in [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] {
            if const { INDEX < Self::OPERANDS } && INDEX < count {
                // SAFETY: a strip is aligned, and has room for `PANEL_COLS` columns of any format.
                unsafe { self.next.add(INDEX).write(vectors(INDEX)) };
            }
        });
        self.next = self.next.wrapping_add(count);
    }
}

impl<S: Simd, C: CodeKind> GroupSink<S> for Packer<S, C> {
    #[inline(always)]
    fn short(&mut self, factors: [S::F; 2], codes: impl Fn(usize) -> S::I) {
        let s = self.s;
        self.group([s.float_to_bits(factors[0]), s.float_to_bits(factors[1])], codes);
    }

    #[inline(always)]
    fn group(&mut self, scales: [S::I; 2], codes: impl Fn(usize) -> S::I) {
        let s = self.s;
        if const { S::PAIRS_TOKENS } {
            self.push(8, inlined!(|index: usize| s.pair_codes([codes(index & !1), codes(index | 1)])[index % 2]));
        } else {
            self.push(Self::OPERANDS, inlined!(|index| operand::<S, C>(s, &codes, index)));
        }
        self.push(Self::FACTORS, inlined!(|index: usize| scales[index]));
    }

    #[inline(always)]
    fn end(&mut self, units: [S::F; 2], mins: impl Fn(usize) -> S::I) {
        let s = self.s;
        self.push(C::MIN_PAIRS, mins);
        self.push(2, inlined!(|index: usize| s.float_to_bits(units[index])));
    }
}

/// Unpacked weights: a strip for each vector of rows.
struct Panel<S: Simd> {
    start: *mut S::I,
    rows: usize,
    cols: Range<usize>,
}

/// What is still to be fetched.
struct Ahead {
    /// Weights, so many lines for each 32 columns of each tile.
    bytes: Range<*const u8>,
    lines: usize,
    /// The next tile's activations, from its panel's first column.
    tokens: Option<[*const u8; MOST_TILE_TOKENS]>,
}

/// Computes the first `rows` rows, which are whole tiles.
pub(super) fn through_panel<S: Simd, U: Unpack>(
    s: S,
    matmul: MatmulTile,
    rows: usize,
    out: &mut [f32],
    panel: &mut [u8],
) {
    assert!(panel.len() >= PANEL_BYTES && panel.as_ptr().cast::<S::I>().is_aligned());
    out.fill(0.0);
    let groups = matmul.tokens.len().div_ceil(S::TILE_TOKENS) * rows / (TILE_VECTORS * S::LANES) * matmul.x.cols / 32;
    let lines = matmul.weights.len().div_ceil(LINE * groups);
    let mut ahead = Ahead { bytes: matmul.following.as_ptr_range(), lines, tokens: None };
    for first in (0..matmul.x.cols).step_by(PANEL_COLS) {
        let panel =
            Panel::<S> { start: panel.as_mut_ptr().cast(), rows, cols: first..matmul.x.cols.min(first + PANEL_COLS) };
        vectorized!(s, {
            let (block_bytes, bytes) =
                (U::FORMAT.block_bytes(), U::FORMAT.bytes_for(first)..U::FORMAT.bytes_for(panel.cols.end));
            for strip in 0..rows / S::LANES {
                let start = matmul.weights[strip * S::LANES * matmul.row_bytes..].as_ptr();
                let mut sink = Packer::<S, U::CodeKind> {
                    s,
                    next: panel.start.wrapping_add(strip * STRIP_VECTORS),
                    codes: PhantomData,
                };
                for at in bytes.clone().step_by(block_bytes) {
                    // SAFETY: every lane's row is among the matmul's, and the block is inside it.
                    U::unpack(unsafe { BlockRows::new(s, start.add(at), matmul.row_bytes, block_bytes) }, &mut sink);
                }
            }
        });
        if const { S::WIDE_BYTE_SUMS } {
            multiply_tiles::<S, <U::CodeKind as CodeKind>::Wide>(s, &panel, matmul, out, &mut ahead);
        } else {
            multiply_tiles::<S, <U::CodeKind as CodeKind>::Narrow>(s, &panel, matmul, out, &mut ahead);
        }
    }
}

/// Takes the tokens through a panel in tiles. They are made equal, as a last one with very few tokens would be slow.
#[inline(never)]
fn multiply_tiles<S: Simd, C: CodeKind>(
    s: S,
    panel: &Panel<S>,
    matmul: MatmulTile,
    out: &mut [f32],
    ahead: &mut Ahead,
) {
    let (count, tiles) = (matmul.tokens.len(), matmul.tokens.len().div_ceil(S::TILE_TOKENS));
    for tile in 0..tiles {
        let (first, end) = (count * tile / tiles, count * (tile + 1) / tiles);
        if count > CACHED_TOKENS {
            let (next, col) = if end < count { (end, panel.cols.start) } else { (0, panel.cols.end % matmul.x.cols) };
            let rows = MatmulTile { tokens: &matmul.tokens[next..], ..matmul }.activations();
            ahead.tokens = Some(rows.map(|row| row.wrapping_add(col / 256 * Sums::<S, C, 1, 1>::BYTES_OF_256)));
        }
        let (matmul, out) =
            (MatmulTile { tokens: &matmul.tokens[first..end], ..matmul }, &mut out[first * TILE_ROWS..]);
        if const { S::TILE_TOKENS == 1 } {
            multiply_panel::<S, C, 1>(s, panel, matmul.activations(), out, ahead);
        } else {
            // A panel has so many tokens that no tile is more than one short.
            const { assert!(DIRECT_TOKENS >= S::TILE_TOKENS.saturating_sub(1) * S::TILE_TOKENS.saturating_sub(2)) };
            with_const!(T = end - first, in [3, 4, 5, 6] up to S::TILE_TOKENS => if const { T + 1 >= S::TILE_TOKENS } {
                multiply_panel::<S, C, T>(s, panel, matmul.activations(), out, ahead)
            });
        }
    }
}

/// Adds the panel's columns to `out`.
#[inline(never)]
fn multiply_panel<S: Simd, C: CodeKind, const T: usize>(
    s: S,
    panel: &Panel<S>,
    tokens: [*const u8; T],
    out: &mut [f32],
    ahead: &mut Ahead,
) {
    let out = out[..T * TILE_ROWS].as_mut_ptr().cast::<S::F>();
    assert!(out.is_aligned());
    vectorized!(s, {
        let (operands, factors) = (Packer::<S, C>::OPERANDS, Packer::<S, C>::FACTORS);
        let mut totals = [[s.splat_int(0); TILE_VECTORS]; T];
        for strip in (0..panel.rows / S::LANES).step_by(TILE_VECTORS) {
            // In a copy of their own, which nothing else can point to, the results may stay in registers.
            let place = |t: usize| out.wrapping_add(t * TILE_ROWS / S::LANES + strip).cast::<[S::F; TILE_VECTORS]>();
            let mut held = [[s.splat(0.0); TILE_VECTORS]; T];
            for (t, held) in held.iter_mut().enumerate() {
                // SAFETY: `out` is aligned, and has whole tiles for each token.
                *held = unsafe { place(t).read() };
            }
            let results = Cells { start: held.as_flattened_mut().as_mut_ptr(), stride: TILE_VECTORS };
            let totals = Cells { start: totals.as_flattened_mut().as_mut_ptr(), stride: TILE_VECTORS };
            // SAFETY: the cells are in `held` and `totals`, and the tokens' rows are as long as the weights'.
            let mut sums = unsafe { Sums::<S, C, TILE_VECTORS, T>::new(s, tokens, panel.cols.start, results, totals) };
            let vector = inlined!(|at: *const S::I, r: usize, index: usize| {
                // SAFETY: the packer wrote these vectors, in the order in which they are read below.
                unsafe { Sums::<S, C, TILE_VECTORS, T>::read(at.add(r * STRIP_VECTORS + index)) }
            });
            let (mut at, mut line) = (panel.start.wrapping_add(strip * STRIP_VECTORS).cast_const(), ahead.bytes.start);
            let (lines, groups) = (if line < ahead.bytes.end { ahead.lines } else { 0 }, if C::LONG { 8 } else { 1 });
            for block in 0..panel.cols.len() / (32 * groups) {
                if let Some(next) = &ahead.tokens
                    && block * groups % 8 == 0
                {
                    // Each pair of strips fetches these 256 columns of its share of the tokens.
                    let (bytes, mut t) = (Sums::<S, C, 1, 1>::BYTES_OF_256, strip / TILE_VECTORS);
                    while t < S::TILE_TOKENS {
                        count!(nth in bytes.div_ceil(LINE) => {
                            s.prefetch(next[t].wrapping_add(block * groups / 8 * bytes + nth * LINE));
                        });
                        t += panel.rows / S::LANES / TILE_VECTORS;
                    }
                }
                for _ in 0..groups {
                    count!(_nth in lines => {
                        s.prefetch(line);
                        line = line.wrapping_add(LINE);
                    });
                    let codes = inlined!(|r, index| vector(at, r, index));
                    if const { C::LONG } {
                        sums.add_group(codes, inlined!(|r, half| vector(at, r, operands + half)));
                    } else {
                        sums.add_short(codes, inlined!(|r, index| s.bits_to_float(vector(at, r, operands + index))));
                    }
                    at = at.wrapping_add(operands + factors);
                }
                if const { C::LONG } {
                    let units = inlined!(|r, index| s.bits_to_float(vector(at, r, C::MIN_PAIRS + index)));
                    sums.end_block(units, inlined!(|r, pair| vector(at, r, pair)));
                    at = at.wrapping_add(C::MIN_PAIRS + 2);
                }
            }
            ahead.bytes.start = line;
            for (t, held) in held.into_iter().enumerate() {
                // SAFETY: as above.
                unsafe { place(t).write(held) };
            }
        }
    })
}
