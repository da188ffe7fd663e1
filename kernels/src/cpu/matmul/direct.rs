//! Quantized weights with few tokens. They go from the unpacker straight into the sums, while later ones are fetched,
//! so the arithmetic takes place in the time that memory needs anyway.
//!
//! Each group of weights is unpacked once and stays in registers while the tokens take turns at it. They go in pairs,
//! as each token's products must wait for one another.

use super::block_rows::BlockRows;
use super::prefetch::Prefetcher;
use super::sums::{Cells, Sums, as_words, operand};
use super::tile::{MatmulTile, TILE_ROWS};
use super::unpack::{CodeKind, GroupSink, Unpack};
use crate::cpu::simd::{LINE, Simd};

/// The most tokens. With more, a panel is faster.
pub(super) const DIRECT_TOKENS: usize = 20;

/// Computes the rows from `row` on.
pub(super) fn multiply<S: Simd, U: Unpack>(s: S, matmul: MatmulTile, row: usize, out: &mut [f32]) {
    for (tokens, out) in matmul.tokens.chunks(DIRECT_TOKENS).zip(out.chunks_mut(DIRECT_TOKENS * TILE_ROWS)) {
        // One token's sums stay in registers.
        match tokens.len() {
            1 if const { S::TILES_IN_REGISTERS } => up_to::<S, U, 1>(s, MatmulTile { tokens, ..matmul }, row, out),
            _ => up_to::<S, U, DIRECT_TOKENS>(s, MatmulTile { tokens, ..matmul }, row, out),
        }
    }
}

/// Multiplies weights as they are unpacked with up to `MOST` tokens, and fetches as many for later.
struct Direct<'a, S: Simd, U: Unpack, const MOST: usize> {
    s: S,
    /// The first token's.
    sums: Sums<S, U::CodeKind, 1, 1>,
    tokens: &'a [*const u8],
    prefetcher: Prefetcher,
}

impl<S: Simd, U: Unpack, const MOST: usize> Direct<'_, S, U, MOST> {
    const GROUP_BYTES: usize = Prefetcher::group_bytes::<S>(U::FORMAT);

    /// Called for each 32 columns. Given a loop or a branch here, the compiler moves the arithmetic between two calls to
    /// after them both, and the burst of fetches that is left stalls it. With one token, even these lines at once are
    /// too many, so the unpacker fetches them between its loads.
    #[inline(always)]
    fn fetch(&mut self) {
        unrolled!(NTH in [0, 1, 2, 3, 4, 5, 6, 7, 8] {
            if const { MOST > 1 && NTH * LINE < Self::GROUP_BYTES } {
                // SAFETY: the line starts within the bytes of these columns.
                unsafe { self.prefetcher.fetch(self.s, NTH * LINE) };
            }
        });
        self.prefetcher.advance();
    }

    /// Vector `index` of `count`. For several tokens, they are all made beforehand.
    #[inline(always)]
    fn shared(s: S, count: usize, vectors: impl Fn(usize) -> S::I) -> impl Fn(usize, usize) -> S::I {
        let mut made = [s.splat_int(0); 16];
        unrolled!(INDEX in [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] {
            if const { MOST > 1 && (INDEX < 8 || as_words::<S, U::CodeKind>()) } && INDEX < count {
                made[INDEX] = vectors(INDEX);
            }
        });
        inlined!(move |_, index: usize| if const { MOST > 1 } { made[index] } else { vectors(index) })
    }
}

/// Evaluates `$add` with the `$sums` of each pair of a [`Direct`]'s tokens, and of one that is left.
macro_rules! each_token {
    ($direct:ident, |$sums:ident| $add:expr) => {{
        let (before, mut left) = ($direct.sums, if const { MOST == 1 } { 1 } else { $direct.tokens.len() });
        while const { MOST > 1 && S::TILES_IN_REGISTERS } && left > 1 {
            left -= 2;
            // SAFETY: `up_to` has cells for every token, and their rows are alike.
            let mut $sums = unsafe { before.of_others([$direct.tokens[left], $direct.tokens[left + 1]], left) };
            $add;
            $direct.sums.catch_up(&$sums);
        }
        while left > 0 {
            left -= 1;
            // SAFETY: as above.
            let mut $sums = unsafe { before.of_others([$direct.tokens[left]], left) };
            $add;
            $direct.sums.catch_up(&$sums);
        }
    }};
}

impl<S: Simd, U: Unpack, const MOST: usize> GroupSink<S> for Direct<'_, S, U, MOST> {
    #[inline(always)]
    fn short(&mut self, factors: [S::F; 2], codes: impl Fn(usize) -> S::I) {
        let s = self.s;
        self.fetch();
        let operands = Self::shared(s, 16, inlined!(|index| operand::<S, U::CodeKind>(s, &codes, index)));
        let factors = inlined!(|_, index: usize| factors[index]);
        each_token!(self, |sums| sums.add_short(&operands, factors));
    }

    #[inline(always)]
    fn group(&mut self, scales: [S::I; 2], codes: impl Fn(usize) -> S::I) {
        self.fetch();
        let (operands, scales) = (Self::shared(self.s, 8, codes), inlined!(|_, half: usize| scales[half]));
        each_token!(self, |sums| sums.add_group(&operands, scales));
    }

    #[inline(always)]
    fn end(&mut self, units: [S::F; 2], mins: impl Fn(usize) -> S::I) {
        let (units, mins) = (inlined!(|_, nth: usize| units[nth]), Self::shared(self.s, U::CodeKind::MIN_PAIRS, mins));
        each_token!(self, |sums| sums.end_block(units, &mins));
    }
}

#[inline(never)]
fn up_to<S: Simd, U: Unpack, const MOST: usize>(s: S, matmul: MatmulTile, mut row: usize, out: &mut [f32]) {
    let count = matmul.tokens.len();
    assert!((1..=MOST).contains(&count));
    let tokens = matmul.activations::<MOST>();
    vectorized!(s, {
        let block_bytes = U::FORMAT.block_bytes();
        while row < matmul.rows {
            // Rows that do not fill a vector are done one at a time, with the same row in every lane.
            let (stride, rows) = if row + S::LANES <= matmul.rows { (matmul.row_bytes, S::LANES) } else { (0, 1) };
            let start = matmul.weights[row * matmul.row_bytes..].as_ptr();
            let prefetcher = Prefetcher::after::<S>(&matmul, row, Direct::<S, U, MOST>::GROUP_BYTES);
            let (mut results, mut totals) = ([s.splat(0.0); MOST], [s.splat_int(0); MOST]);
            let cells =
                (Cells { start: results.as_mut_ptr(), stride: 1 }, Cells { start: totals.as_mut_ptr(), stride: 1 });
            // SAFETY: the cells are the arrays above, and the tokens' rows are as long as the weights'.
            let sums = unsafe { Sums::new(s, [tokens[0]], 0, cells.0, cells.1) };
            let mut sink = Direct::<S, U, MOST> { s, sums, tokens: &tokens[..count.clamp(1, MOST)], prefetcher };
            for block in 0..matmul.row_bytes / block_bytes {
                let prefetcher = if const { MOST == 1 } { Some(sink.prefetcher) } else { None };
                // SAFETY: every lane's row is among the matmul's, the block is inside it, and the prefetcher is at its start.
                let block = unsafe {
                    BlockRows::new(s, start.add(block * block_bytes), stride, block_bytes).fetching(prefetcher)
                };
                U::unpack(block, &mut sink);
            }
            for (t, result) in results[..count.clamp(1, MOST)].iter().enumerate() {
                if rows == 1 {
                    let mut lanes = [0.0; 16];
                    s.set(&mut lanes, *result);
                    out[t * TILE_ROWS + row] = lanes[0];
                } else {
                    s.set(&mut out[t * TILE_ROWS + row..], *result);
                }
            }
            row += rows;
        }
    })
}
