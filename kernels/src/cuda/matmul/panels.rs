//! Matmuls of many rows through cuBLAS, a panel of weights at a time.

use super::{MatmulTarget, Projection, TileSlots, copy_columns};
use crate::cuda::blas::Blas;
use crate::cuda::blocks::padded;
use crate::cuda::driver::LaunchConfig;
use crate::cuda::modules::Module;
use crate::cuda::queue::{arguments, int};
use crate::cuda::staged::StagedRows;
use crate::cuda::state::{CudaState, Destination};
use crate::error::Result;
use crate::{Format, Linear};

/// The fewest tokens that go to cuBLAS.
pub(in crate::cuda) const BLAS_ROWS: usize = 192;

impl CudaState {
    pub(super) fn blas_for(&self, rows: usize, Linear { weight, .. }: &Linear) -> Option<&Blas> {
        (rows >= BLAS_ROWS && weight.parts() == 1).then(|| self.weights.gpu().blas(weight.format())).flatten()
    }

    /// If cuBLAS fails, the back end's own kernel takes the rows that are left.
    pub(super) fn multiply_by_panels(&mut self, x: StagedRows, projection @ (linear, out): Projection) -> Result<()> {
        let (matrix, cols, gpu) = (&linear.weight, padded(x.cols), self.weights.gpu().clone());
        let whole = self.target(projection, self.weights.matrix(matrix)?, x.cols)?;
        // cuBLAS cannot undo the rows' factors, so a result that is to be added goes somewhere else first.
        let aside = if out.add { self.scratch.results.bytes / (x.rows * size_of::<f32>()) } else { usize::MAX };
        let most = aside.min(self.scratch.panel.bytes / (2 * cols)).clamp(1, self.panel_rows);
        // Panels are of equal size, and if possible whole tiles of cuBLAS's.
        let step = matrix.rows().div_ceil(matrix.rows().div_ceil(most)).next_multiple_of(256).min(most);
        for first in (0..matrix.rows()).step_by(step) {
            let (rows, weights) = (step.min(matrix.rows() - first), whole.weights.skip_rows(matrix, first));
            let (bias, out) =
                (whole.bias.after::<f32>(first), Destination { start: out.start.after::<f32>(first), ..out });
            let mut panel = weights.body;
            if matrix.format() != Format::F16 {
                panel = self.scratch.panel.room::<u16>(rows * cols)?;
                let (module, units) = (Module::Matmul(matrix.format()), rows * cols / 32);
                let config = LaunchConfig::flat(units, 256);
                self.queue.launch(module, "dequantize_panel", config, arguments![weights, int(units), panel])?;
            }
            let raw = if out.add {
                (self.scratch.results.room::<f32>(x.rows * rows)?, rows)
            } else {
                (out.start, out.stride)
            };
            let multiply = |blas: &Blas| blas.multiply(panel, x.forms.halves, [x.rows, rows, cols], raw);
            if gpu
                .blas(matrix.format())
                .and_then(|blas| multiply(blas).map_err(|e| gpu.give_up_blas(&e)).ok())
                .is_none()
            {
                let left = MatmulTarget { weights, bias, out: out.start, rows: int(matrix.rows() - first), ..whole };
                return self.multiply_tiles(x, TileSlots::each_row(x), matrix.format(), &[left]);
            }
            copy_columns(&mut self.queue, raw, [x.rows, rows], [x.forms.factors, whole.scale, bias], out)?;
        }
        Ok(())
    }
}
