//! Matrix multiplication: the choice of a kernel.
//!
//! | Tokens | Kernel | Why |
//! |---|---|---|
//! | one, or a few in their own experts | `vector`: `dp4a` on bytes | no two share weights, and the time goes to reading those |
//! | more | `tiles`: the tensor cores, on bytes or halves | the weights are still read only once |
//! | many, on some cards | `panels`: cuBLAS on decoded weights | its speed pays for writing the panel |

mod panels;
mod tiles;
mod vector;

use std::ops::Range;

pub(super) use panels::BLAS_ROWS;
pub(super) use tiles::TileSlots;
pub(super) use vector::VectorSlots;

use super::driver::{DevicePtr, LaunchConfig};
use super::modules::Module;
use super::queue::{Queue, arguments, int, parameters};
use super::staged::{RowSource, StagedRows, WantedForms};
use super::state::{CudaState, Destination};
use super::weights::Planes;
use crate::error::{Result, fail};
use crate::{Buffer, Input, Linear, Matrix, Output};

/// The matrices that may share a launch.
const LAUNCH_TARGETS: usize = 3;

parameters! {
    pub(super) struct MatmulTarget {
        pub weights: Planes,
        scale: DevicePtr,
        bias: DevicePtr,
        out: DevicePtr,
        rows: i32,
        out_stride: i32,
        add: i32,
        first_run: i32,
    }
}

/// A linear layer, and where its results go.
pub(super) type Projection<'a> = (&'a Linear, Destination);

/// Those that can share a launch.
fn launches<T>(targets: &[T], linear: fn(&T) -> &Linear) -> impl Iterator<Item = &[T]> {
    let alike = targets.chunk_by(move |a, b| linear(a).weight.format() == linear(b).weight.format());
    alike.flat_map(|run| run.chunks(LAUNCH_TARGETS))
}

/// Targets as a kernel takes them, and how many runs of `run_rows` rows they have together.
fn in_runs(targets: &[MatmulTarget], run_rows: usize) -> ([MatmulTarget; LAUNCH_TARGETS], usize) {
    let (mut all, mut runs) = ([MatmulTarget { first_run: i32::MAX, ..MatmulTarget::default() }; LAUNCH_TARGETS], 0);
    for (placed, target) in all.iter_mut().zip(targets) {
        *placed = MatmulTarget { first_run: int(runs), ..*target };
        runs += (target.rows as usize).div_ceil(run_rows);
    }
    (all, runs)
}

impl CudaState {
    pub(super) fn row_source(&self, Input(x, norm): Input, first: usize) -> Result<RowSource> {
        let (x, width) = self.source(x);
        Ok(RowSource { norm: self.weights.norm(norm)?, ..RowSource::plain(x.after::<f32>(first * width), width) })
    }

    /// What these layers' kernels read of so many rows. Bytes are made beside cuBLAS's halves, in case it fails.
    pub(super) fn wanted_forms<'a>(&self, rows: usize, linears: impl IntoIterator<Item = &'a Linear>) -> WantedForms {
        linears.into_iter().fold(WantedForms::default(), |WantedForms { bytes, halves }, linear| {
            let floats = linear.weight.format().block_weights() == 1;
            WantedForms { bytes: bytes || !floats, halves: halves || floats || self.blas_for(rows, linear).is_some() }
        })
    }

    /// It launches nothing if the operation before left just that.
    pub(super) fn stage_input(&mut self, source: RowSource, rows: usize, wanted: WantedForms) -> Result<StagedRows> {
        match self.staged_before {
            Some((from, staged))
                if bytemuck::bytes_of(&from) == bytemuck::bytes_of(&source)
                    && staged.rows == rows
                    && staged.has(wanted) =>
            {
                Ok(staged)
            }
            _ => StagedRows::new(&mut self.queue, (source, rows), None, wanted, &self.scratch.input),
        }
    }

    /// With `weights` as the matrix's planes.
    pub(super) fn target(&self, (linear, out): Projection, weights: Planes, cols: usize) -> Result<MatmulTarget> {
        if linear.weight.cols() != cols {
            fail!("a matrix does not match its input of {cols} values");
        }
        let [rows, out_stride, add] = [linear.weight.rows(), out.stride, out.add.into()].map(int);
        let (scale, bias) = (self.weights.vector(linear.scale.as_ref())?, self.weights.vector(linear.bias.as_ref())?);
        Ok(MatmulTarget { weights, scale, bias, out: out.start, rows, out_stride, add, first_run: 0 })
    }

    fn targets(&self, projections: &[Projection], cols: usize) -> Result<[MatmulTarget; LAUNCH_TARGETS]> {
        let mut targets = [MatmulTarget::default(); LAUNCH_TARGETS];
        for (target, projection) in targets.iter_mut().zip(projections) {
            *target = self.target(*projection, self.weights.matrix(&projection.0.weight)?, cols)?;
        }
        Ok(targets)
    }

    pub(super) fn linears(&mut self, x: Input, targets: &[(&Linear, Output)]) -> Result<()> {
        let (source, rows) = (self.row_source(x, 0)?, self.batch.rows());
        // The matrix-vector kernels read their input while they write.
        let as_vector = |&(linear, out): &(&Linear, Output)| out.buffer() != x.0 && self.fits_vector(source, 1, linear);
        let staged = match rows == 1 && targets.iter().all(as_vector) {
            true => None,
            false => {
                Some(self.stage_input(source, rows, self.wanted_forms(rows, targets.iter().map(|both| both.0)))?)
            }
        };
        for alike in launches(targets, |target| target.0) {
            let mut placed = [(alike[0].0, Destination::default()); LAUNCH_TARGETS];
            for (placed, &(linear, out)) in placed.iter_mut().zip(alike) {
                *placed = (linear, self.destination(out, linear.weight.rows())?);
            }
            match staged {
                Some(x) => self.multiply(x, TileSlots::each_row(x), &placed[..alike.len()])?,
                None => self.multiply_vectors((source, 1), VectorSlots::PLAIN, &placed[..alike.len()])?,
            }
        }
        Ok(())
    }

    /// Takes some of the batch's rows to a place that is not a buffer.
    pub(super) fn project(&mut self, x: Input, rows: Range<usize>, projection: Projection) -> Result<()> {
        let source = self.row_source(x, rows.start)?;
        if rows.len() == 1 && self.fits_vector(source, 1, projection.0) {
            return self.multiply_vectors((source, 1), VectorSlots::PLAIN, &[projection]);
        }
        let x = self.stage_input(source, rows.len(), self.wanted_forms(rows.len(), [projection.0]))?;
        self.multiply(x, TileSlots::each_row(x), &[projection])
    }

    pub(super) fn multiply(&mut self, x: StagedRows, slots: TileSlots, projections: &[Projection]) -> Result<()> {
        for alike in launches(projections, |projection| projection.0) {
            let (linear, format) = (alike[0].0, alike[0].0.weight.format());
            if self.is_on_host(&linear.weight) {
                alike.iter().try_for_each(|projection| self.multiply_streamed(x, slots, *projection))?;
            } else if self.blas_for(x.rows, linear).is_some() && x.forms.halves != DevicePtr::NULL && slots.is_plain() {
                alike.iter().try_for_each(|projection| self.multiply_by_panels(x, *projection))?;
            } else {
                self.multiply_tiles(x, slots, format, &self.targets(alike, x.cols)?[..alike.len()])?;
            }
        }
        Ok(())
    }

    pub(super) fn multiply_heads(&mut self, x: Buffer, stack: &Matrix, out: Buffer) -> Result<()> {
        let ((values, width), heads, cols) = (self.source(x), stack.parts(), stack.cols());
        let (count, head_in, linear) = (self.batch.rows() * heads, width / heads, stack.clone().into());
        let stride = stack.rows() + head_in - cols;
        let out = Destination { stride, ..self.destination(Output::Set(out), heads * stride)? };
        let source = RowSource { stride: int(head_in), ..RowSource::plain(values, cols) };
        if self.batch.rows() == 1 && self.fits_vector(source, 1, &linear) {
            let slots = VectorSlots { heads: int(heads), ..VectorSlots::PLAIN };
            self.multiply_vectors((source, count), slots, &[(&linear, out)])?;
        } else {
            let x = self.stage_input(source, count, self.wanted_forms(count, [&linear]))?;
            self.multiply(x, TileSlots { heads: int(heads), ..TileSlots::each_row(x) }, &[(&linear, out)])?;
        }
        let (from, rest) =
            (values.after::<f32>(cols), Destination { start: out.start.after::<f32>(stack.rows()), ..out });
        copy_columns(&mut self.queue, (from, head_in), [count, head_in - cols], [DevicePtr::NULL; 3], rest)
    }
}

pub(super) fn copy_columns(
    queue: &mut Queue,
    (x, stride): (DevicePtr, usize),
    [rows, cols]: [usize; 2],
    [factors, scale, bias]: [DevicePtr; 3],
    out: Destination,
) -> Result<()> {
    let [stride, width, out_stride, add] = [stride, cols, out.stride, out.add.into()].map(int);
    let config = LaunchConfig::rows(rows, cols, 4);
    queue.launch(
        Module::Rows,
        "copy_columns",
        config,
        arguments![x, stride, width, factors, scale, bias, out.start, out_stride, add],
    )
}
