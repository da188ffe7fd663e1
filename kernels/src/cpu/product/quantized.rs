//! Products with quantized weights.
//!
//! Each lane of a vector works on its own row, and a token's activations are broadcast four at a time, so nothing is
//! ever summed across lanes. For a few tokens, weights go from the unpacker straight into the sums. For more, they are
//! unpacked once into a panel that stays in cache. Both ways do the same arithmetic in the same order, so a token's
//! result does not depend on what else is in the batch.

use std::marker::PhantomData;
use std::mem::offset_of;

use super::staged::{Bytes, Words};
use super::unpack::{Block, Codes, Sink, Unpack};
use super::{Product, TILE_ROWS};
use crate::cpu::simd::{Simd, with_const};

/// The most tokens in a tile that unpacks as it goes: with more, its sums would not stay in registers.
const DIRECT_TOKENS: usize = 4;
/// The columns in a panel. With these, a tile's activations stay in the first-level cache and the panel in the second.
const PANEL_COLS: usize = 1024;
/// The vectors of rows in a panel's tile. Two by six sums, two of weights, one broadcast and one product fill AVX2's
/// sixteen registers.
const TILE_VECTORS: usize = 2;
/// At most 16 vectors of codes and one scale for each group.
pub(crate) const PANEL_BYTES: usize = TILE_ROWS * PANEL_COLS / 32 * 17 * 4;

const LINE: usize = 64;

/// The shape of one group's work, for a tier and a kind of codes.
struct Group<S, C>(PhantomData<(S, C)>);

impl<S: Simd, C: Codes> Group<S, C> {
    const WORDS: bool = C::SIGNED && !S::WIDE_BYTE_SUMS;
    const ACTIVATION_BYTES: usize = if Self::WORDS { size_of::<Words>() } else { size_of::<Bytes>() };
    /// The vectors of codes, and of factors, that a panel keeps for each vector of rows.
    const CODES: usize = if Self::WORDS { 16 } else { 8 };
    const FACTORS: usize = if Self::WORDS {
        1
    } else if C::HALVES {
        4
    } else {
        2
    };
    const VECTORS: usize = Self::CODES + Self::FACTORS;
    /// After how many of its eight steps a sum is scaled, and after how many it is widened.
    const SCALED_EVERY: usize = if C::HALVES { 4 } else { 8 };
    const WIDENED_EVERY: usize = if S::WIDE_BYTE_SUMS { Self::SCALED_EVERY } else { C::CHAIN };

    /// Vector `index` of the codes that are multiplied, from the unpacker's.
    #[inline(always)]
    fn operand(s: S, codes: &impl Fn(usize) -> S::I, index: usize) -> S::I {
        if const { Self::WORDS } {
            let bytes = codes(index / 2);
            if index.is_multiple_of(2) { s.raise_low_bytes(bytes) } else { s.and(bytes, s.splat_int(0xff00_ff00)) }
        } else {
            codes(index)
        }
    }

    /// Adds one group's products, for `R` vectors of rows and `T` tokens, to `sums`.
    ///
    /// # Safety
    /// Each token's row holds a group of activations at `offset`.
    #[inline(always)]
    unsafe fn add<const R: usize, const T: usize>(
        s: S,
        sums: &mut [[S::F; R]; T],
        operand: impl Fn(usize, usize) -> S::I,
        factor: impl Fn(usize, usize) -> S::F,
        (tokens, offset): ([*const u8; T], usize),
    ) {
        // SAFETY: `at` is always inside the group.
        let read = inlined!(|t: usize, at: usize| unsafe { tokens[t].add(offset + at).cast::<u32>().read() });
        let zero = s.splat_int(0);
        let (mut narrow, mut wide) = ([[zero; R]; T], [[zero; R]; T]);
        let multiply = inlined!(|narrow: &mut [[S::I; R]; T], index: usize, first: bool| {
            let mut weights = [zero; R];
            for (r, weights) in weights.iter_mut().enumerate() {
                *weights = operand(r, index);
            }
            for (t, narrow) in narrow.iter_mut().enumerate() {
                let four = s.splat_int(read(t, 4 * index));
                for (sum, weights) in narrow.iter_mut().zip(weights) {
                    let so_far = if first { None } else { Some(*sum) };
                    *sum = if Self::WORDS {
                        s.dot_words(so_far, weights, four)
                    } else {
                        s.dot_bytes(so_far, weights, four)
                    };
                }
            }
        });
        unrolled!(STEP in [0, 1, 2, 3, 4, 5, 6, 7] {
            if const { Self::WORDS } {
                multiply(&mut narrow, 2 * STEP, STEP == 0);
                multiply(&mut narrow, 2 * STEP + 1, false);
            } else {
                multiply(&mut narrow, STEP, STEP.is_multiple_of(Self::WIDENED_EVERY));
            }
            if const { (STEP + 1).is_multiple_of(Self::WIDENED_EVERY) } {
                for t in 0..T {
                    for r in 0..R {
                        let sum = if Self::WORDS { narrow[t][r] } else { s.widen(narrow[t][r]) };
                        let first = STEP % Self::SCALED_EVERY < Self::WIDENED_EVERY;
                        wide[t][r] = if first { sum } else { s.add_int(wide[t][r], sum) };
                        if const { (STEP + 1).is_multiple_of(Self::SCALED_EVERY) } {
                            let number = inlined!(|at: usize| s.splat(f32::from_bits(read(t, at))));
                            let half = STEP / Self::SCALED_EVERY;
                            if const { !Self::WORDS } {
                                let total = number(offset_of!(Bytes, sums) + 4 * if C::HALVES { half } else { 2 });
                                sums[t][r] = s.mul_sub_from(factor(r, 2 * half + 1), total, sums[t][r]);
                            }
                            let unit = number(if Self::WORDS { offset_of!(Words, step) } else { offset_of!(Bytes, step) });
                            sums[t][r] = s.mul_add(s.int_to_float(wide[t][r]), s.mul(factor(r, 2 * half), unit), sums[t][r]);
                        }
                    }
                }
            }
        });
    }
}

/// Multiplies groups with `T` tokens as they are unpacked.
struct Direct<S: Simd, C, const T: usize> {
    s: S,
    tokens: [*const u8; T],
    offset: usize,
    sums: [[S::F; 1]; T],
    codes: PhantomData<C>,
}

impl<S: Simd, C: Codes, const T: usize> Sink<S> for Direct<S, C, T> {
    #[inline(always)]
    fn group(&mut self, factors: [[S::F; 2]; 2], codes: impl Fn(usize) -> S::I) {
        let s = self.s;
        let operand = inlined!(|_, index| Group::<S, C>::operand(s, &codes, index));
        let factor = inlined!(|_, index: usize| factors[index / 2][index % 2]);
        // SAFETY: the tokens' rows are as long as the weights', and `offset` follows the unpacker along them.
        unsafe { Group::<S, C>::add(s, &mut self.sums, operand, factor, (self.tokens, self.offset)) };
        self.offset += Group::<S, C>::ACTIVATION_BYTES;
    }
}

/// Writes groups to one vector's place in a panel's tile.
struct Packer<S: Simd, C> {
    s: S,
    next: *mut S::I,
    codes: PhantomData<C>,
}

impl<S: Simd, C: Codes> Sink<S> for Packer<S, C> {
    #[inline(always)]
    fn group(&mut self, factors: [[S::F; 2]; 2], codes: impl Fn(usize) -> S::I) {
        let s = self.s;
        // SAFETY: the panel has room for every group of `PANEL_COLS` columns, and is aligned.
        let write = inlined!(|index: usize, vector: S::I| unsafe { self.next.add(index).write(vector) });
        unrolled!(INDEX in [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] {
            if const { INDEX < Group::<S, C>::CODES } {
                write(INDEX, Group::<S, C>::operand(s, &codes, INDEX));
            }
        });
        for index in 0..Group::<S, C>::FACTORS {
            write(Group::<S, C>::CODES + index, s.float_to_bits(factors[index / 2][index % 2]));
        }
        self.next = self.next.wrapping_add(TILE_VECTORS * Group::<S, C>::VECTORS);
    }
}

pub(super) fn multiply<S: Simd, U: Unpack>(s: S, product: Product, out: &mut [f32], panel: &mut [u8]) {
    let tile = TILE_VECTORS * S::LANES;
    let most = const { if S::TILE_TOKENS < DIRECT_TOKENS { S::TILE_TOKENS } else { DIRECT_TOKENS } };
    let paneled = if product.tokens.len() > most { product.rows / tile * tile } else { 0 };
    if paneled > 0 {
        through_panel::<S, U>(s, product, paneled, out, panel);
    }
    if paneled < product.rows {
        for (tokens, out) in product.tokens.chunks(most).zip(out.chunks_mut(most * TILE_ROWS)) {
            with_const!(T = tokens.len(), in [1, 2, 3, 4] up to S::TILE_TOKENS => {
                direct::<S, U, T>(s, Product { tokens, ..product }, paneled, out)
            });
        }
    }
}

/// Computes the rows from `row` on.
#[inline(never)]
fn direct<S: Simd, U: Unpack, const T: usize>(s: S, product: Product, mut row: usize, out: &mut [f32]) {
    let (tokens, block_bytes) = (product.activations::<T>(), U::FORMAT.block_bytes());
    vectorized!(s, {
        while row < product.rows {
            // Rows that do not fill a vector are done one at a time, with the same row in every lane.
            let (stride, rows) = if row + S::LANES <= product.rows { (product.row_bytes, S::LANES) } else { (0, 1) };
            let start = product.weights[row * product.row_bytes..].as_ptr();
            let mut ahead = start.wrapping_add(S::LANES * stride + PREFETCH_MARGIN);
            let mut sink =
                Direct::<S, U::Codes, T> { s, tokens, offset: 0, sums: [[s.splat(0.0)]; T], codes: PhantomData };
            for block in 0..product.row_bytes / block_bytes {
                for line in 0..(S::LANES * block_bytes).div_ceil(LINE) {
                    s.prefetch(ahead.wrapping_add(line * LINE));
                }
                ahead = ahead.wrapping_add(S::LANES * block_bytes);
                // SAFETY: every lane's row is among the product's, and the block is inside it.
                U::unpack(unsafe { Block::new(s, start.add(block * block_bytes), stride, block_bytes) }, &mut sink);
            }
            for (t, [sum]) in sink.sums.into_iter().enumerate() {
                let mut lanes = [0.0; 16];
                s.set(&mut lanes, sum);
                if rows == 1 {
                    out[t * TILE_ROWS + row] = lanes[0];
                } else {
                    s.set(&mut out[t * TILE_ROWS + row..], sum);
                }
            }
            row += rows;
        }
    })
}

const PREFETCH_MARGIN: usize = 1024;

/// Computes the first `rows` rows, which are whole tiles.
fn through_panel<S: Simd, U: Unpack>(s: S, product: Product, rows: usize, out: &mut [f32], panel: &mut [u8]) {
    assert!(panel.len() >= PANEL_BYTES && panel.as_ptr().cast::<S::I>().is_aligned());
    let (panel, format) = (panel.as_mut_ptr().cast::<S::I>(), U::FORMAT);
    // While this product computes, the weights that follow it are fetched: they are this thread's next task.
    let following = product.weights.as_ptr_range().end;
    let mut ahead = following..following.wrapping_add(product.weights.len());
    for first_col in (0..product.x.cols).step_by(PANEL_COLS) {
        let cols = PANEL_COLS.min(product.x.cols - first_col);
        let panel = Panel::<S> { start: panel, rows, groups: cols / 32, first_group: first_col / 32 };
        vectorized!(s, {
            for vector in 0..rows / S::LANES {
                let start =
                    product.weights[vector * S::LANES * product.row_bytes + format.bytes_for(first_col)..].as_ptr();
                let next = panel.tile::<U::Codes>(vector / TILE_VECTORS);
                let next = next.wrapping_add(vector % TILE_VECTORS * Group::<S, U::Codes>::VECTORS);
                let mut sink = Packer::<S, U::Codes> { s, next, codes: PhantomData };
                for at in (0..format.bytes_for(cols)).step_by(format.block_bytes()) {
                    // SAFETY: every lane's row is among the product's, and the block is inside it.
                    U::unpack(
                        unsafe { Block::new(s, start.add(at), product.row_bytes, format.block_bytes()) },
                        &mut sink,
                    );
                }
            }
        });
        // Tiles are made equal, as a last one with very few tokens would be slow.
        let (count, tiles) = (product.tokens.len(), product.tokens.len().div_ceil(S::TILE_TOKENS));
        for tile in 0..tiles {
            let (first, end) = (count * tile / tiles, count * (tile + 1) / tiles);
            let (product, out) =
                (Product { tokens: &product.tokens[first..end], ..product }, &mut out[first * TILE_ROWS..]);
            with_const!(T = end - first, in [1, 2, 3, 4, 5, 6] up to S::TILE_TOKENS => {
                panel.multiply::<U::Codes, T>(s, product.activations(), out, &mut ahead)
            });
        }
    }
}

/// Unpacked weights: for each tile of rows, for each group, for each vector of rows, codes and then factors.
struct Panel<S: Simd> {
    start: *mut S::I,
    rows: usize,
    groups: usize,
    first_group: usize,
}

impl<S: Simd> Panel<S> {
    #[inline(always)]
    fn tile<C: Codes>(&self, tile: usize) -> *mut S::I {
        self.start.wrapping_add(tile * self.groups * TILE_VECTORS * Group::<S, C>::VECTORS)
    }

    /// Continues the sums in `out`, or starts them if the panel has the first columns.
    #[inline(never)]
    fn multiply<C: Codes, const T: usize>(
        &self,
        s: S,
        tokens: [*const u8; T],
        out: &mut [f32],
        ahead: &mut std::ops::Range<*const u8>,
    ) {
        let vectors = Group::<S, C>::VECTORS;
        vectorized!(s, {
            for tile in 0..self.rows / (TILE_VECTORS * S::LANES) {
                let place = inlined!(|t: usize, r: usize| t * TILE_ROWS + (tile * TILE_VECTORS + r) * S::LANES);
                let mut sums = [[s.splat(0.0); TILE_VECTORS]; T];
                if self.first_group > 0 {
                    for (t, sums) in sums.iter_mut().enumerate() {
                        for (r, sum) in sums.iter_mut().enumerate() {
                            *sum = s.get(&out[place(t, r)..]);
                        }
                    }
                }
                let (mut group, mut line) = (self.tile::<C>(tile).cast_const(), ahead.start);
                let line_step = if line < ahead.end { LINE } else { 0 };
                for index in self.first_group..self.first_group + self.groups {
                    s.prefetch(line);
                    line = line.wrapping_add(line_step);
                    // SAFETY: the packer wrote these vectors.
                    let operand = inlined!(|r: usize, index: usize| unsafe { group.add(r * vectors + index).read() });
                    let factor = inlined!(|r, index| s.bits_to_float(operand(r, Group::<S, C>::CODES + index)));
                    let offset = index * Group::<S, C>::ACTIVATION_BYTES;
                    // SAFETY: the tokens' rows are as long as the weights'.
                    unsafe { Group::<S, C>::add(s, &mut sums, operand, factor, (tokens, offset)) };
                    group = group.wrapping_add(TILE_VECTORS * vectors);
                }
                ahead.start = line;
                for (t, sums) in sums.iter().enumerate() {
                    for (r, sum) in sums.iter().enumerate() {
                        s.set(&mut out[place(t, r)..], *sum);
                    }
                }
            }
        })
    }
}
