//! A second pass for Q8_0 weights, over what rounding to bytes took from the few blocks of an input that have outliers.
//!
//! Rounding is off by up to half a step, and a block's step is set by its largest value. In trained models a few values
//! are tens of times the others, so their blocks cause most of a product's error. That is as large as 8-bit weights' own.

use super::block_rows::BlockRows;
use super::staged::{BlockQ8, Remainders};
use super::sums::{Cells, Sums};
use super::tile::{MatmulTile, TILE_ROWS};
use super::unpack::{GroupSink, Q8_0, Unpack};
use crate::cpu::simd::Simd;

/// A block of weights is unpacked once for so many tokens.
const WINDOW: usize = 256;

/// Adds one block's products with some tokens' remainders to their results.
struct Refiner<'a, S: Simd> {
    s: S,
    /// Each token's remainder, and its place in the window.
    tokens: &'a [(*const BlockQ8, usize)],
    /// From the first row's result on. With `is_whole`, each lane has a row of its own.
    out: &'a mut [f32],
    is_whole: bool,
}

impl<S: Simd> GroupSink<S> for Refiner<'_, S> {
    #[inline(always)]
    fn short(&mut self, factors: [S::F; 2], codes: impl Fn(usize) -> S::I) {
        let (s, codes) = (self.s, [codes(0), codes(1), codes(2), codes(3), codes(4), codes(5), codes(6), codes(7)]);
        for &(remainder, token) in self.tokens {
            let (mut result, mut total) = (s.splat(0.0), s.splat_int(0));
            let cells = (Cells { start: &raw mut result, stride: 1 }, Cells { start: &raw mut total, stride: 1 });
            // SAFETY: the cells are the values above, and a remainder is one block.
            let mut sums =
                unsafe { Sums::<S, <Q8_0 as Unpack>::CodeKind, 1, 1>::new(s, [remainder.cast()], 0, cells.0, cells.1) };
            sums.add_short(inlined!(|_, index: usize| codes[index]), inlined!(|_, index: usize| factors[index]));
            let out = &mut self.out[token * TILE_ROWS..];
            if self.is_whole {
                s.set(out, s.add(s.get(out), result));
            } else {
                out[0] += s.greatest(result);
            }
        }
    }

    fn group(&mut self, _: [S::I; 2], _: impl Fn(usize) -> S::I) {
        unreachable!("Q8_0 has short blocks")
    }

    fn end(&mut self, _: [S::F; 2], _: impl Fn(usize) -> S::I) {
        unreachable!("Q8_0 has short blocks")
    }
}

/// Each token's blocks are added in their order, so its result does not depend on the others.
#[inline(never)]
pub(super) fn add<S: Simd>(s: S, matmul: MatmulTile, out: &mut [f32]) {
    let (remainders, block_bytes) = (Remainders::of(matmul.x.cols), Q8_0::FORMAT.block_bytes());
    for (tokens, out) in matmul.tokens.chunks(WINDOW).zip(out.chunks_mut(WINDOW * TILE_ROWS)) {
        for word in 0..remainders.words() {
            // SAFETY: the input has the form with remainders.
            let marks = |token: &u32| unsafe { remainders.marks(matmul.x.row(*token), word) };
            let mut left = tokens.iter().fold(0, |any, token| any | marks(token));
            while left != 0 {
                let (bit, mut having) = (left.trailing_zeros(), [const { std::mem::MaybeUninit::uninit() }; WINDOW]);
                let (block, mut count) = (word * Remainders::WORD_BLOCKS + bit as usize, 0);
                left &= left - 1;
                for (nth, token) in tokens.iter().enumerate() {
                    having[count].write((remainders.block(matmul.x.row(*token), block), nth));
                    count += (marks(token) >> bit & 1) as usize;
                }
                // SAFETY: so many have been written.
                let tokens = unsafe { having[..count].assume_init_ref() };
                vectorized!(s, {
                    let mut row = 0;
                    while row < matmul.rows {
                        let is_whole = row + S::LANES <= matmul.rows;
                        let start = matmul.weights[row * matmul.row_bytes + block * block_bytes..].as_ptr();
                        // SAFETY: every lane's row is among the matmul's, and the block is inside it.
                        let weights =
                            unsafe { BlockRows::new(s, start, usize::from(is_whole) * matmul.row_bytes, block_bytes) };
                        Q8_0::unpack(weights, &mut Refiner { s, tokens, out: &mut out[row..], is_whole });
                        row += if is_whole { S::LANES } else { 1 };
                    }
                });
            }
        }
    }
}
