//! One task of a matmul: up to 64 rows of weights, with any number of tokens.

use std::ops::Range;

use super::staged::StagedInput;
use crate::cpu::rowwise::{add_scaled, scale};
use crate::weights::CONTIGUOUS_ROWS;
use crate::{Format, Linear, Matrix};

/// The rows of weights in one task, and so the width of a token's results.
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
}

/// The rows of tile number `tile`.
pub(crate) fn tile_rows(matrix: &Matrix, tile: usize) -> Range<usize> {
    tile * TILE_ROWS..matrix.rows().min((tile + 1) * TILE_ROWS)
}

pub(crate) fn tile_count(matrix: &Matrix) -> usize {
    matrix.rows().div_ceil(TILE_ROWS)
}

impl<'a> MatmulTile<'a> {
    pub fn new(matrix: &'a Matrix, part: usize, tile: usize, x: &'a StagedInput, tokens: &'a [u32]) -> MatmulTile<'a> {
        assert_eq!(matrix.cols(), x.cols);
        let rows = tile_rows(matrix, tile);
        let weights = matrix.bytes_of(part, rows.clone());
        MatmulTile { weights, format: matrix.format(), rows: rows.len(), row_bytes: matrix.row_bytes(), x, tokens }
    }

    pub(super) fn activations<const T: usize>(&self) -> [*const u8; T] {
        std::array::from_fn(|t| self.x.row(self.tokens[t]))
    }
}

/// Applies a linear layer's scale and bias to one token's results for a tile.
#[inline(always)]
pub(crate) fn scale_and_bias(results: &mut [f32], linear: &Linear, part: usize, tile: usize) {
    if let Some(scales) = &linear.scale {
        scale(results, scales[part]);
    }
    if let Some(bias) = &linear.bias {
        add_scaled(results, 1.0, &bias[part * linear.weight.rows()..][tile_rows(&linear.weight, tile)]);
    }
}
