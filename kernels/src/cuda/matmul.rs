//! Matrix multiplication: staging its input, and choosing its kernel.
//!
//! | Tokens | Kernel | Why |
//! |---|---|---|
//! | a few | `matmul_vec1`, `matmul_vec4`: `dp4a` on bytes | the time goes to reading the weights |
//! | more, and all experts | `matmul_mma`: tensor cores, decoding as it goes | the weights are still read only once |
//! | many | cuBLAS, on a decoded panel | its speed pays for writing the panel |

use std::ops::Range;

use super::blas::Blas;
use super::blocks::padded;
use super::driver::{DevicePtr, LaunchConfig};
use super::modules::Module;
use super::queue::{Queue, arguments, int, parameters};
use super::scratch::{FEW_ROWS, TILE_SLOTS};
use super::staged::{RowSource, StagedRows};
use super::state::{CudaState, Destination};
use super::weights::Planes;
use crate::error::{Result, fail};
use crate::{Buffer, Format, Input, Linear, Matrix, Output};

/// The fewest tokens that go to cuBLAS.
pub(super) const BLAS_ROWS: usize = 192;
/// The rows of weights that one block takes in the matrix-vector kernels, and in `matmul_mma`.
const VECTOR_ROWS: usize = 8;
const TILE_ROWS: usize = 64;
/// The matrices that may share a launch.
const LAUNCH_TARGETS: usize = 3;
const TILE_SHARED_BYTES: usize = (TILE_ROWS + TILE_SLOTS) * (128 + 8) * 2;

parameters! {
    struct MatmulTarget {
        weights: Planes,
        bias: DevicePtr,
        out: DevicePtr,
        rows: i32,
        out_stride: i32,
        add: i32,
        first_run: i32,
    }

    pub(super) struct Slots {
        pub parts: DevicePtr,
        pub order: DevicePtr,
        pub tiles: DevicePtr,
        pub count: i32,
        pub heads: i32,
        pub sharing: i32,
        /// With `tiles`, how many there may be.
        pub groups: i32,
    }
}

impl Slots {
    /// Those of a matmul with a plain matrix.
    pub fn each_row(x: StagedRows) -> Slots {
        Slots { count: int(x.rows), heads: 1, sharing: 1, ..Slots::default() }
    }
}

impl CudaState {
    /// Gives what was staged, and the result. It launches nothing if the operation before left just that.
    pub(super) fn stage_input(&mut self, Input(x, norm): Input, rows: Range<usize>) -> Result<(RowSource, StagedRows)> {
        let ((x, width), norm) = (self.source(x), self.weights.norm(norm)?);
        let (values, cols) = (x.after::<f32>(rows.start * width), int(width));
        let source = RowSource { values, norm, cols, stride: cols, ..RowSource::default() };
        match self.staged_before {
            Some((staged_from, staged))
                if bytemuck::bytes_of(&staged_from) == bytemuck::bytes_of(&source) && staged.rows == rows.len() =>
            {
                Ok((source, staged))
            }
            _ => StagedRows::new(&mut self.queue, source, rows.len(), rows.len() <= FEW_ROWS, &self.scratch.input)
                .map(|staged| (source, staged)),
        }
    }

    pub(super) fn linears(&mut self, x: Input, targets: &[(&Linear, Output)]) -> Result<()> {
        let (_, x) = self.stage_input(x, 0..self.batch.rows())?;
        let alike = targets.chunk_by(|a, b| a.0.weight.format() == b.0.weight.format());
        for targets in alike.flat_map(|run| run.chunks(LAUNCH_TARGETS)) {
            let mut placed = [(targets[0].0, Destination::default()); LAUNCH_TARGETS];
            for (placed, &(linear, out)) in placed.iter_mut().zip(targets) {
                *placed = (linear, self.destination(out, linear.weight.rows())?);
            }
            self.multiply(x, Slots::each_row(x), &placed[..targets.len()])?;
        }
        Ok(())
    }

    pub(super) fn multiply(&mut self, x: StagedRows, slots: Slots, targets: &[(&Linear, Destination)]) -> Result<()> {
        if targets.iter().any(|(linear, _)| linear.weight.cols() != x.cols) {
            fail!("a matrix does not match its input of {} values", x.cols);
        }
        let (gpu, plain) = (self.weights.gpu().clone(), slots.parts == DevicePtr::NULL && slots.heads == 1);
        if let Some(blas) = (plain && x.rows >= BLAS_ROWS).then(|| gpu.blas()).flatten() {
            return targets.iter().try_for_each(|(linear, out)| self.multiply_by_panels(blas, x, linear, *out));
        }
        let (count, heads) = (slots.count as usize, slots.heads as usize);
        let (name, groups) = match x.few {
            true if plain && count > 1 => ("matmul_vec4", count.div_ceil(4)),
            true => ("matmul_vec1", count),
            false if slots.tiles != DevicePtr::NULL => ("matmul_mma", slots.groups as usize),
            false => ("matmul_mma", heads * (count / heads).div_ceil(TILE_SLOTS)),
        };
        let (run_rows, threads, shared) =
            if x.few { (VECTOR_ROWS, 128, 0) } else { (TILE_ROWS, 256, TILE_SHARED_BYTES) };
        let slots = Slots { groups: int(groups), ..slots };
        for alike in targets
            .chunk_by(|a, b| a.0.weight.format() == b.0.weight.format())
            .flat_map(|run| run.chunks(LAUNCH_TARGETS))
        {
            let (mut all, mut runs) =
                ([MatmulTarget { first_run: i32::MAX, ..MatmulTarget::default() }; LAUNCH_TARGETS], 0);
            for (target, (Linear { weight, bias }, out)) in all.iter_mut().zip(alike) {
                let (weights, bias) = (self.weights.matrix(weight)?, self.weights.vector(bias.as_ref())?);
                let [rows, out_stride, add, first_run] = [weight.rows(), out.stride, out.add.into(), runs].map(int);
                *target = MatmulTarget { weights, bias, out: out.start, rows, out_stride, add, first_run };
                runs += weight.rows().div_ceil(run_rows);
            }
            let config = LaunchConfig::new([runs * groups, 1, 1], threads).sharing(shared);
            let module = Module::Matmul(alike[0].0.weight.format());
            self.queue.launch(module, name, config, arguments![all, slots, x.forms])?;
        }
        Ok(())
    }

    fn multiply_by_panels(&mut self, blas: &Blas, x: StagedRows, linear: &Linear, out: Destination) -> Result<()> {
        let (matrix, cols, scratch) = (&linear.weight, padded(x.cols), &self.scratch);
        let (weights, bias) = (self.weights.matrix(matrix)?, self.weights.vector(linear.bias.as_ref())?);
        // cuBLAS cannot undo the rows' factors, so a result that is to be added goes somewhere else first.
        let aside = if out.add { scratch.results.bytes / (x.rows * size_of::<f32>()) } else { usize::MAX };
        let most = aside.min(scratch.panel.bytes / (2 * cols)).clamp(1, self.panel_rows);
        // Panels are of equal size, and if possible whole tiles of cuBLAS's.
        let step = matrix.rows().div_ceil(matrix.rows().div_ceil(most)).next_multiple_of(256).min(most);
        for first in (0..matrix.rows()).step_by(step) {
            let (rows, planes) = (step.min(matrix.rows() - first), weights.skip_rows(matrix, first));
            let mut panel = planes.body;
            if matrix.format() != Format::F16 {
                panel = scratch.panel.room::<u16>(rows * cols)?;
                let (module, units) = (Module::Matmul(matrix.format()), rows * cols / 32);
                let config = LaunchConfig::flat(units, 256);
                self.queue.launch(module, "dequantize_panel", config, arguments![planes, int(units), panel])?;
            }
            let out = Destination { start: out.start.after::<f32>(first), ..out };
            let raw =
                if out.add { (scratch.results.room::<f32>(x.rows * rows)?, rows) } else { (out.start, out.stride) };
            self.queue.flush()?;
            blas.multiply(panel, x.forms.halves, [x.rows, rows, cols], raw.0, raw.1)?;
            copy_columns(&mut self.queue, raw, [x.rows, rows], [x.forms.factors, bias.after::<f32>(first)], out)?;
        }
        Ok(())
    }

    pub(super) fn multiply_heads(&mut self, x: Buffer, stack: &Matrix, out: Buffer) -> Result<()> {
        let ((values, width), heads, cols) = (self.source(x), stack.parts(), stack.cols());
        let (count, head_in, few) = (self.batch.rows() * heads, width / heads, self.batch.rows() <= FEW_ROWS);
        let stride = stack.rows() + head_in - cols;
        let out = Destination { stride, ..self.destination(Output::Set(out), heads * stride)? };
        let source = RowSource { values, cols: int(cols), stride: int(head_in), ..RowSource::default() };
        let staged = StagedRows::new(&mut self.queue, source, count, few, &self.scratch.input)?;
        self.multiply(staged, Slots { heads: int(heads), ..Slots::each_row(staged) }, &[(&stack.clone().into(), out)])?;
        let rest = Destination { start: out.start.after::<f32>(stack.rows()), ..out };
        copy_columns(
            &mut self.queue,
            (values.after::<f32>(cols), head_in),
            [count, head_in - cols],
            [DevicePtr::NULL; 2],
            rest,
        )
    }
}

fn copy_columns(
    queue: &mut Queue,
    (x, stride): (DevicePtr, usize),
    [rows, cols]: [usize; 2],
    [factors, bias]: [DevicePtr; 2],
    out: Destination,
) -> Result<()> {
    let [stride, width, out_stride, add] = [stride, cols, out.stride, out.add.into()].map(int);
    let config = LaunchConfig::rows(rows, cols, 4);
    queue.launch(
        Module::Rows,
        "copy_columns",
        config,
        arguments![x, stride, width, factors, bias, out.start, out_stride, add],
    )
}
