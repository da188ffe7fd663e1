//! Quantized weights with few tokens. They go from the unpacker straight into the sums, while later ones are fetched,
//! so the arithmetic takes place in the time that memory needs anyway.

use std::array::from_fn;

use super::sums::{Cells, Sums, as_words, operand};
use super::tile::{MatmulTile, TILE_ROWS};
use super::unpack::{BlockRows, CodeKind, GroupSink, Unpack};
use crate::cpu::simd::{LINE, Simd, with_const};

/// The most tokens. With more, a panel is faster.
pub(super) const DIRECT_TOKENS: usize = 24;
/// The tokens whose sums are in registers at once. More of them take turns at each group of weights.
const TURN_TOKENS: usize = 4;
/// Memory is read a quarter faster in eight streams than in one, as the hardware runs ahead in each.
const STREAMS: usize = 8;

/// Computes the rows from `row` on.
pub(super) fn multiply<S: Simd, U: Unpack>(s: S, matmul: MatmulTile, row: usize, out: &mut [f32]) {
    let most = if S::TILES_IN_REGISTERS { DIRECT_TOKENS } else { 1 };
    for (tokens, out) in matmul.tokens.chunks(most).zip(out.chunks_mut(most * TILE_ROWS)) {
        let matmul = MatmulTile { tokens, ..matmul };
        if const { S::TILES_IN_REGISTERS } && tokens.len() > TURN_TOKENS {
            in_turns::<S, U, TURN_TOKENS, { DIRECT_TOKENS / TURN_TOKENS }>(s, matmul, row, out);
        } else {
            with_const!(T = tokens.len(), in [1, 2, 3, 4] up to S::TILE_TOKENS => {
                in_turns::<S, U, T, 1>(s, matmul, row, out)
            });
        }
    }
}

/// Multiplies weights as they are unpacked with up to `TURNS` times `T` tokens, and fetches as many for later.
struct Direct<'a, S: Simd, U: Unpack, const T: usize, const TURNS: usize> {
    s: S,
    /// Those of the first turn.
    sums: Sums<S, U::CodeKind, 1, T>,
    turns: &'a [[*const u8; T]],
    ahead: *const u8,
    /// From one stream to the next.
    spread: usize,
}

impl<S: Simd, U: Unpack, const T: usize, const TURNS: usize> Direct<'_, S, U, T, TURNS> {
    /// Called for each 32 columns: many fetches at once would queue up and stall the arithmetic.
    #[inline(always)]
    fn fetch(&mut self) {
        let step = S::LANES * U::FORMAT.bytes_for(256) / 8 / STREAMS;
        for line in 0..step.div_ceil(LINE) {
            for stream in 0..STREAMS {
                self.s.prefetch(self.ahead.wrapping_add(stream * self.spread + line * LINE));
            }
        }
        self.ahead = self.ahead.wrapping_add(step);
    }

    #[inline(always)]
    fn each_turn(&mut self, add: impl Fn(&mut Sums<S, U::CodeKind, 1, T>)) {
        if const { TURNS == 1 } {
            return add(&mut self.sums);
        }
        let (before, mut turn) = (self.sums, self.turns.len());
        while turn > 0 {
            turn -= 1;
            // SAFETY: `in_turns` has cells for every turn, and all the tokens' rows are alike.
            self.sums = unsafe { before.of_others(self.turns[turn], turn * T) };
            add(&mut self.sums);
        }
    }

    /// Vector `index` of `vectors`, which with several turns are all made beforehand.
    #[inline(always)]
    fn shared(s: S, count: usize, vectors: impl Fn(usize) -> S::I) -> impl Fn(usize, usize) -> S::I {
        let mut made = [s.splat_int(0); 16];
        unrolled!(INDEX in [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] {
            if const { TURNS > 1 && (INDEX < 8 || as_words::<S, U::CodeKind>()) } && INDEX < count {
                made[INDEX] = vectors(INDEX);
            }
        });
        inlined!(move |_, index: usize| if const { TURNS > 1 } { made[index] } else { vectors(index) })
    }
}

impl<S: Simd, U: Unpack, const T: usize, const TURNS: usize> GroupSink<S> for Direct<'_, S, U, T, TURNS> {
    #[inline(always)]
    fn short(&mut self, factors: [S::F; 2], codes: impl Fn(usize) -> S::I) {
        let s = self.s;
        self.fetch();
        let operands = Self::shared(s, 16, inlined!(|index| operand::<S, U::CodeKind>(s, &codes, index)));
        self.each_turn(inlined!(
            |sums: &mut Sums<_, _, 1, T>| sums.add_short(&operands, inlined!(|_, nth: usize| factors[nth]))
        ));
    }

    #[inline(always)]
    fn group(&mut self, scales: [S::I; 2], codes: impl Fn(usize) -> S::I) {
        self.fetch();
        let operands = Self::shared(self.s, 8, codes);
        self.each_turn(inlined!(
            |sums: &mut Sums<_, _, 1, T>| sums.add_group(&operands, inlined!(|_, half: usize| scales[half]))
        ));
    }

    #[inline(always)]
    fn end(&mut self, units: [S::F; 2], mins: impl Fn(usize) -> S::I) {
        let mins = Self::shared(self.s, U::CodeKind::MIN_PAIRS, mins);
        self.each_turn(inlined!(
            |sums: &mut Sums<_, _, 1, T>| sums.end_block(inlined!(|_, nth: usize| units[nth]), &mins)
        ));
    }
}

#[inline(never)]
fn in_turns<S: Simd, U: Unpack, const T: usize, const TURNS: usize>(
    s: S,
    matmul: MatmulTile,
    mut row: usize,
    out: &mut [f32],
) {
    // The last token fills up the last turn.
    let count = matmul.tokens.len();
    let tokens: [[_; T]; TURNS] =
        from_fn(|turn| from_fn(|t| matmul.x.row(matmul.tokens[(turn * T + t).min(count - 1)])));
    let turns = &tokens[..count.div_ceil(T)];
    vectorized!(s, {
        let block_bytes = U::FORMAT.block_bytes();
        while row < matmul.rows {
            // Rows that do not fill a vector are done one at a time, with the same row in every lane.
            let (stride, rows) = if row + S::LANES <= matmul.rows { (matmul.row_bytes, S::LANES) } else { (0, 1) };
            let start = matmul.weights[row * matmul.row_bytes..].as_ptr();
            // While a vector of rows is read, the next is fetched.
            let (spread, ahead) = (S::LANES / STREAMS * stride, start.wrapping_add(S::LANES * stride));
            let (mut results, mut totals) = ([[s.splat(0.0); T]; TURNS], [[s.splat_int(0); T]; TURNS]);
            let cells = (
                Cells { start: results.as_flattened_mut().as_mut_ptr(), stride: 1 },
                Cells { start: totals.as_flattened_mut().as_mut_ptr(), stride: 1 },
            );
            // SAFETY: the cells are the arrays above, and the tokens' rows are as long as the weights'.
            let sums = unsafe { Sums::new(s, tokens[0], 0, cells.0, cells.1) };
            let mut sink = Direct::<S, U, T, TURNS> { s, sums, turns, ahead, spread };
            for block in 0..matmul.row_bytes / block_bytes {
                // SAFETY: every lane's row is among the matmul's, and the block is inside it.
                U::unpack(unsafe { BlockRows::new(s, start.add(block * block_bytes), stride, block_bytes) }, &mut sink);
            }
            for (t, result) in results.as_flattened()[..if TURNS == 1 { T } else { count }].iter().enumerate() {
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
