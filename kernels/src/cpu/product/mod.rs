//! Matrix products, a tile at a time: up to 64 rows of weights with any number of tokens.

mod floats;
mod quantized;
mod staged;
mod sums;
mod unpack;

use std::ops::Range;

use super::rowwise::add_scaled;
use super::simd::Simd;
use crate::{Format, Linear, Matrix};
pub(super) use quantized::PANEL_BYTES;
pub(super) use staged::{Form, Staged};

/// The rows of weights in one task, and so the width of a token's results.
pub(super) const TILE_ROWS: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    /// Whole rows, each with a weight for every column of `x`.
    weights: &'a [u8],
    format: Format,
    rows: usize,
    row_bytes: usize,
    x: &'a Staged,
    /// Rows of `x`.
    tokens: &'a [u32],
}

/// The rows of tile number `tile`.
pub(super) fn tile_rows(matrix: &Matrix, tile: usize) -> Range<usize> {
    tile * TILE_ROWS..matrix.rows().min((tile + 1) * TILE_ROWS)
}

pub(super) fn tile_count(matrix: &Matrix) -> usize {
    matrix.rows().div_ceil(TILE_ROWS)
}

impl<'a> Product<'a> {
    pub fn new(matrix: &'a Matrix, part: usize, tile: usize, x: &'a Staged, tokens: &'a [u32]) -> Product<'a> {
        assert_eq!(matrix.cols(), x.cols);
        let rows = tile_rows(matrix, tile);
        let weights = matrix.bytes_of(part, rows.clone());
        Product { weights, format: matrix.format(), rows: rows.len(), row_bytes: matrix.row_bytes(), x, tokens }
    }

    /// Writes `TILE_ROWS` values for each token. Those past the product's rows are unspecified.
    pub fn compute<'o, S: Simd>(self, s: S, out: &'o mut [f32], panel: &mut [u8]) -> &'o mut [f32] {
        assert!(self.x.form == Form::of::<S>(self.format));
        let out = &mut out[..self.tokens.len() * TILE_ROWS];
        // An expert may have no token in a run of the batch.
        if out.is_empty() {
            return out;
        }
        macro_rules! by_format {
            ($($float:ident)*; $($packed:ident)*) => {
                match self.format {
                    $(Format::$float => floats::multiply::<S, { Format::$float as u32 }>(s, self, out),)*
                    $(Format::$packed => quantized::multiply::<S, unpack::$packed>(s, self, out, panel),)*
                }
            };
        }
        by_format!(F32 F16 BF16; Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4);
        out
    }

    fn activations<const T: usize>(&self) -> [*const u8; T] {
        std::array::from_fn(|t| self.x.row(self.tokens[t]))
    }
}

/// Adds a linear layer's bias to one token's results for a tile.
#[inline(always)]
pub(super) fn add_bias(results: &mut [f32], linear: &Linear, part: usize, tile: usize) {
    if let Some(bias) = &linear.bias {
        add_scaled(results, 1.0, &bias[part * linear.weight.rows()..][tile_rows(&linear.weight, tile)]);
    }
}
