//! Matmul with F32, F16 and BF16 weights, which are converted as they are loaded.

use super::tile::{MatmulTile, TILE_ROWS};
use crate::Format;
use crate::cpu::simd::{Simd, with_const};

/// The rows in a tile, as many as leave registers to spare beside the sums, the weights and one token's input.
const fn tile_rows<S: Simd>() -> usize {
    S::LANES / 4
}
const TOKENS: usize = 6;
/// With these columns at a time, a tile's activations stay in the first-level cache.
const COLS: usize = 1024;

pub(super) fn multiply<S: Simd, const TYPE_ID: u32>(s: S, matmul: MatmulTile, out: &mut [f32]) {
    out.fill(0.0);
    let most = TOKENS.min(S::TILE_TOKENS);
    // With one tile of tokens nothing is used twice, and memory is best read in whole rows.
    let band = if matmul.tokens.len() <= most { tile_rows::<S>() } else { TILE_ROWS };
    for (index, weights) in matmul.weights.chunks(band * matmul.row_bytes).enumerate() {
        let (matmul, out) =
            (MatmulTile { weights, rows: weights.len() / matmul.row_bytes, ..matmul }, &mut out[index * band..]);
        for first in (0..matmul.x.cols).step_by(COLS) {
            let cols = first..matmul.x.cols.min(first + COLS);
            for (tokens, out) in matmul.tokens.chunks(most).zip(out.chunks_mut(most * TILE_ROWS)) {
                with_const!(T = tokens.len(), in [1, 2, 3, 4, 5, 6] up to S::TILE_TOKENS => {
                    add_columns::<S, TYPE_ID, T>(s, MatmulTile { tokens, ..matmul }, cols.clone(), out)
                });
            }
        }
    }
}

#[inline(never)]
fn add_columns<S: Simd, const TYPE_ID: u32, const T: usize>(
    s: S,
    matmul: MatmulTile,
    cols: std::ops::Range<usize>,
    out: &mut [f32],
) {
    let format = [Format::F32, Format::F16, Format::BF16].into_iter().find(|format| *format as u32 == TYPE_ID);
    let size = if TYPE_ID == Format::F32 as u32 { 4 } else { 2 };
    let tokens = matmul.activations::<T>().map(|row| row.cast::<f32>());
    let whole = cols.end - cols.len() % S::LANES;
    vectorized!(s, {
        for first in (0..matmul.rows).step_by(tile_rows::<S>()) {
            // Past the last row, that row is read again and the result dropped.
            let mut rows = [matmul.weights; 4];
            for (r, row) in rows.iter_mut().enumerate() {
                *row = &matmul.weights[(first + r).min(matmul.rows - 1) * matmul.row_bytes..][..matmul.row_bytes];
            }
            let (rows, mut sums) = (&rows[..tile_rows::<S>()], [[s.splat(0.0); T]; 4]);
            for col in (cols.start..whole).step_by(S::LANES) {
                let mut weights = [s.splat(0.0); 4];
                for (weights, row) in weights.iter_mut().zip(rows) {
                    let at = row.as_ptr().wrapping_add(col * size);
                    s.prefetch(at.wrapping_add(rows.len() * matmul.row_bytes));
                    // SAFETY: a whole vector starts at this column, in rows of weights and of activations alike.
                    *weights = unsafe {
                        match TYPE_ID {
                            id if id == Format::F32 as u32 => s.load(at.cast()),
                            id if id == Format::F16 as u32 => s.load_f16(at.cast()),
                            _ => s.load_bf16(at.cast()),
                        }
                    };
                }
                for (t, token) in tokens.into_iter().enumerate() {
                    // SAFETY: as above.
                    let input = unsafe { s.load(token.add(col)) };
                    for (sums, weights) in sums[..rows.len()].iter_mut().zip(weights) {
                        sums[t] = s.mul_add(weights, input, sums[t]);
                    }
                }
            }
            // `TILE_ROWS` is a multiple of these rows, so there is room for the dropped results too.
            for (r, sums) in sums.into_iter().enumerate().take(rows.len()) {
                for (t, sum) in sums.into_iter().enumerate() {
                    out[t * TILE_ROWS + first + r] += s.sum(sum);
                }
            }
        }
    });
    let (Some(format), mut weight) = (format, [0.0]) else { unreachable!() };
    for col in whole..cols.end {
        for (row, bytes) in matmul.weights.chunks(matmul.row_bytes).enumerate() {
            format.decode(&bytes[col * size..][..size], &mut weight);
            for (t, token) in tokens.iter().enumerate() {
                // SAFETY: the column is inside the token's row.
                out[t * TILE_ROWS + row] += weight[0] * unsafe { token.add(col).read() };
            }
        }
    }
}
