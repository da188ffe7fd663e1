//! One task of a matmul: up to 64 rows of weights, with any number of tokens.

use std::ops::Range;

use super::direct::DIRECT_TOKENS;
use super::staged::StagedInput;
use crate::cpu::rowwise::{add_scaled, scale};
use crate::weights::CONTIGUOUS_ROWS;
use crate::{Format, Linear, Matrix};

/// The most rows of weights in one task, and so the width of a token's results.
pub(crate) const TILE_ROWS: usize = CONTIGUOUS_ROWS;

#[derive(Clone, Copy)]
pub(crate) struct MatmulTile<'a> {
    /// Whole rows, each with a weight for every column of `x`.
    pub(super) weights: &'a [u8],
    pub(super) format: Format,
    pub(super) rows: usize,
    pub(super) row_bytes: usize,
    pub(super) x: &'a StagedInput,
    /// Rows of `x`.
    pub(super) tokens: &'a [u32],
    /// The weights that this thread is likely to read next, which quantized kernels fetch meanwhile. There may be none.
    pub(super) following: &'a [u8],
}

/// How the rows of an operation's matrices are cut into tiles. A token's result does not depend on it.
#[derive(Clone, Copy)]
pub(crate) struct Tiling(usize);

impl Tiling {
    pub const TALLEST: Tiling = Tiling(TILE_ROWS);
    /// One vector of the widest tier, and the two that a panel needs.
    const LOWEST: [usize; 2] = [16, 32];
    /// For threads to finish together, each must have a few.
    const TILES_PER_THREAD: usize = 2;

    /// The tallest tiles of which so many `rows`, over all the matrices, give every thread its share.
    pub fn new(rows: usize, tokens: usize, threads: usize) -> Tiling {
        let height = (rows / (Tiling::TILES_PER_THREAD * threads))
            .clamp(Tiling::LOWEST[usize::from(tokens > DIRECT_TOKENS)], TILE_ROWS);
        Tiling(1 << height.ilog2())
    }

    pub fn count(self, matrix: &Matrix) -> usize {
        matrix.rows().div_ceil(self.0)
    }

    pub fn rows(self, matrix: &Matrix, tile: usize) -> Range<usize> {
        tile * self.0..matrix.rows().min((tile + 1) * self.0)
    }
}

impl<'a> MatmulTile<'a> {
    pub fn new(
        matrix: &'a Matrix,
        part: usize,
        rows: &Range<usize>,
        x: &'a StagedInput,
        tokens: &'a [u32],
    ) -> MatmulTile<'a> {
        assert!(matrix.cols() == x.cols && rows.len() <= TILE_ROWS);
        let weights = matrix.bytes_of(part, rows.clone());
        let next = rows.end..matrix.rows().min(rows.end + rows.len());
        let following = if next.is_empty() { &[] } else { matrix.bytes_of(part, next) };
        let (format, row_bytes) = (matrix.format(), matrix.row_bytes());
        MatmulTile { weights, format, rows: rows.len(), row_bytes, x, tokens, following }
    }

    /// For a tile after which the thread does not go on with the matrix's next rows.
    pub fn followed_by(self, matrix: &'a Matrix, part: usize, rows: &Range<usize>) -> MatmulTile<'a> {
        MatmulTile { following: matrix.bytes_of(part, rows.clone()), ..self }
    }

    /// The rows of the first `T` tokens. If there are fewer, the last is repeated.
    #[inline(always)]
    pub(super) fn activations<const T: usize>(&self) -> [*const u8; T] {
        let mut rows = [std::ptr::null(); T];
        count!(t in T => {
            rows[t] = self.x.row(self.tokens[t.min(self.tokens.len() - 1)]);
        });
        rows
    }
}

/// Applies a linear layer's scale and bias to one token's results for a tile.
#[inline(always)]
pub(crate) fn scale_and_bias(results: &mut [f32], linear: &Linear, part: usize, rows: &Range<usize>) {
    if let Some(scales) = &linear.scale {
        scale(results, scales[part]);
    }
    if let Some(bias) = &linear.bias {
        add_scaled(results, 1.0, &bias[part * linear.weight.rows()..][rows.clone()]);
    }
}
