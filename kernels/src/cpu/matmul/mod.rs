//! Matrix multiplication, a tile at a time, by the kernel for the weights' format.
//!
//! Quantized weights go the `direct` way or through a `panel`. Both do the same arithmetic in the same order, so a
//! token's result does not depend on what else is in the batch.

mod block_rows;
mod codebooks;
mod direct;
mod floats;
mod panel;
mod prefetch;
mod remainders;
mod staged;
mod sums;
mod tile;
mod unpack;

use super::simd::Simd;
use crate::Format;
pub(super) use panel::PANEL_BYTES;
pub(super) use staged::{InputForm, StagedInput};
pub(super) use tile::{MatmulTile, TILE_ROWS, Tiling, scale_and_bias};
use unpack::Unpack;

impl MatmulTile<'_> {
    /// Writes `TILE_ROWS` values for each token. Those past the matmul's rows are unspecified.
    pub(super) fn compute<'o, S: Simd>(self, s: S, out: &'o mut [f32], panel: &mut [u8]) -> &'o mut [f32] {
        assert!(self.x.form == InputForm::of::<S>(self.format));
        let out = &mut out[..self.tokens.len() * TILE_ROWS];
        // An expert may have no token in a run of the batch.
        if out.is_empty() {
            return out;
        }
        macro_rules! by_format {
            ($($float:ident)*; $($module:ident: $($packed:ident)*;)*) => {
                match self.format {
                    $(Format::$float => floats::multiply::<_, { Format::$float as u32 }>(s.floats(), self, out),)*
                    $($(Format::$packed => multiply_quantized::<S, $module::$packed>(s, self, out, panel),)*)*
                }
            };
        }
        by_format!(
            F32 F16 BF16;
            unpack: Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4;
            codebooks: IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S;
        );
        if const { S::WIDE_BYTE_SUMS } && self.x.form == InputForm::Q8Refined {
            remainders::add(s.unpaired(), self, out);
        }
        out
    }
}

fn multiply_quantized<S: Simd, U: Unpack>(s: S, matmul: MatmulTile, out: &mut [f32], panel: &mut [u8]) {
    let tile = panel::TILE_VECTORS * S::LANES;
    let paneled = if matmul.tokens.len() > direct::DIRECT_TOKENS { matmul.rows / tile * tile } else { 0 };
    if paneled > 0 {
        panel::through_panel::<S, U>(s, matmul, paneled, out, panel);
    }
    if paneled < matmul.rows {
        direct::multiply::<_, U>(s.unpaired(), matmul, paneled, out);
    }
}
