//! Matrix products: staging their input, and choosing their kernel.
//!
//! | Tokens | Kernel | Why |
//! |---|---|---|
//! | a few | `multiply_one`, `multiply_four`: `dp4a` on bytes | the time goes to reading the weights |
//! | more, and all experts | `multiply_tiles`: tensor cores, decoding as it goes | the weights are still read only once |
//! | many | cuBLAS, on a decoded panel | its speed pays for writing the panel |

use std::ops::Range;

use super::backend::Cuda;
use super::blas::Blas;
use super::driver::{Address, Geometry, Memory};
use super::modules::Module;
use super::queue::{Queue, arguments, int, parameters};
use super::scratch::TILE_SLOTS;
use super::weights::{DeviceNorm, Planes};
use super::{FEW_ROWS, Result, fail, padded};
use crate::{Buffer, Format, Input, Linear, Matrix, Output};

/// The fewest tokens that go to cuBLAS.
pub(super) const BLAS_ROWS: usize = 192;
/// The rows of weights that one block takes in the matrix-vector kernels, and in `multiply_tiles`.
const VECTOR_ROWS: usize = 8;
const TILE_ROWS: usize = 64;
const TILE_SHARED_BYTES: usize = (TILE_ROWS + TILE_SLOTS) * (128 + 8) * 2;

parameters! {
    pub(super) struct Source {
        pub values: Address,
        pub ups: Address,
        pub norm: DeviceNorm,
        pub cols: i32,
        pub stride: i32,
        pub activation: i32,
        pub limit: f32,
    }

    struct Forms {
        floats: Address,
        codes: Address,
        runs: Address,
        halves: Address,
        factors: Address,
        cols: i64,
    }

    struct Target {
        weights: Planes,
        bias: Address,
        out: Address,
        rows: i32,
        out_stride: i32,
        add: i32,
        first_run: i32,
    }

    pub(super) struct Slots {
        pub parts: Address,
        pub order: Address,
        pub tiles: Address,
        pub count: i32,
        pub heads: i32,
        pub sharing: i32,
        /// With `tiles`, how many there may be.
        pub groups: i32,
    }
}

/// Rows that are ready for products.
#[derive(Clone, Copy)]
pub(super) struct Staged {
    forms: Forms,
    rows: usize,
    cols: usize,
    /// Whether they come from few enough tokens for the matrix-vector kernels.
    pub few: bool,
}

impl Staged {
    pub fn new(queue: &mut Queue, source: Source, rows: usize, few: bool, room: &Memory) -> Result<Staged> {
        let (cols, width) = (source.cols as usize, padded(source.cols as usize));
        let (count, mut forms) = (rows * width, Forms { cols: width as i64, ..Forms::default() });
        if few {
            forms.floats = room.room::<u8>(5 * count + count / 2)?;
            (forms.codes, forms.runs) = (forms.floats.after::<f32>(count), forms.floats.after::<u8>(5 * count));
            queue.launch(Module::Rows, "stage_few", Geometry::rows(rows, width, 4), arguments![source, forms])?;
        } else {
            forms.halves = room.room::<u16>(count + 2 * rows)?;
            forms.factors = forms.halves.after::<u16>(count);
            queue.launch(Module::Rows, "stage_many", Geometry::whole_rows(rows, width), arguments![source, forms])?;
        }
        Ok(Staged { forms, rows, cols, few })
    }

    /// The slots of a product with a plain matrix.
    pub fn each_row(self) -> Slots {
        Slots { count: int(self.rows), heads: 1, sharing: 1, ..Slots::default() }
    }
}

/// Where a product's results go: a row for each slot.
#[derive(Clone, Copy)]
pub(super) struct Destination {
    pub start: Address,
    pub stride: usize,
    pub add: bool,
}

impl Cuda {
    pub(super) fn stage_input(&mut self, Input(x, norm): Input, rows: Range<usize>) -> Result<Staged> {
        let ((x, width), norm) = (self.source(x), self.gpu.norm(norm)?);
        let (values, cols) = (x.after::<f32>(rows.start * width), int(width));
        let source = Source { values, norm, cols, stride: cols, ..Source::default() };
        Staged::new(&mut self.queue, source, rows.len(), rows.len() <= FEW_ROWS, &self.scratch.input)
    }

    pub(super) fn multiply(&mut self, x: Staged, slots: Slots, targets: &[(&Linear, Destination)]) -> Result<()> {
        if targets.iter().any(|(linear, _)| linear.weight.cols() != x.cols) {
            fail!("a matrix does not match its input of {} values", x.cols);
        }
        let (gpu, plain) = (self.gpu.clone(), slots.parts == Address::NULL && slots.heads == 1);
        if let Some(blas) = (plain && x.rows >= BLAS_ROWS).then(|| gpu.blas()).flatten() {
            return targets.iter().try_for_each(|(linear, out)| self.multiply_by_panels(blas, x, linear, *out));
        }
        let (count, heads) = (slots.count as usize, slots.heads as usize);
        let (name, groups) = match x.few {
            true if plain && count > 1 => ("multiply_four", count.div_ceil(4)),
            true => ("multiply_one", count),
            false if slots.tiles != Address::NULL => ("multiply_tiles", slots.groups as usize),
            false => ("multiply_tiles", heads * (count / heads).div_ceil(TILE_SLOTS)),
        };
        let (run_rows, threads, shared) =
            if x.few { (VECTOR_ROWS, 128, 0) } else { (TILE_ROWS, 256, TILE_SHARED_BYTES) };
        let slots = Slots { groups: int(groups), ..slots };
        for alike in targets.chunk_by(|a, b| a.0.weight.format() == b.0.weight.format()).flat_map(|run| run.chunks(3)) {
            let (mut all, mut runs) = ([Target { first_run: i32::MAX, ..Target::default() }; 3], 0);
            for (target, (Linear { weight, bias }, out)) in all.iter_mut().zip(alike) {
                let (weights, bias) = (gpu.matrix(weight)?, gpu.vector(bias.as_ref())?);
                let [rows, out_stride, add, first_run] = [weight.rows(), out.stride, out.add.into(), runs].map(int);
                *target = Target { weights, bias, out: out.start, rows, out_stride, add, first_run };
                runs += weight.rows().div_ceil(run_rows);
            }
            let geometry = Geometry::new([runs * groups, 1, 1], threads).sharing(shared);
            let module = Module::Products(alike[0].0.weight.format());
            self.queue.launch(module, name, geometry, arguments![all, slots, x.forms])?;
        }
        Ok(())
    }

    fn multiply_by_panels(&mut self, blas: &Blas, x: Staged, linear: &Linear, out: Destination) -> Result<()> {
        let (matrix, cols, scratch) = (&linear.weight, padded(x.cols), &self.scratch);
        let (weights, bias) = (self.gpu.matrix(matrix)?, self.gpu.vector(linear.bias.as_ref())?);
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
                let (module, units) = (Module::Products(matrix.format()), rows * cols / 32);
                let geometry = Geometry::flat(units, 256);
                self.queue.launch(module, "expand_panel", geometry, arguments![planes, int(units), panel])?;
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
        let (count, head_in, few) = (self.batch.rows * heads, width / heads, self.batch.rows <= FEW_ROWS);
        let stride = stack.rows() + head_in - cols;
        let out = Destination { stride, ..self.destination(Output::Set(out), heads * stride)? };
        let source = Source { values, cols: int(cols), stride: int(head_in), ..Source::default() };
        let staged = Staged::new(&mut self.queue, source, count, few, &self.scratch.input)?;
        self.multiply(staged, Slots { heads: int(heads), ..staged.each_row() }, &[(&stack.clone().into(), out)])?;
        let rest = Destination { start: out.start.after::<f32>(stack.rows()), ..out };
        copy_columns(
            &mut self.queue,
            (values.after::<f32>(cols), head_in),
            [count, head_in - cols],
            [Address::NULL; 2],
            rest,
        )
    }
}

fn copy_columns(
    queue: &mut Queue,
    (x, stride): (Address, usize),
    [rows, cols]: [usize; 2],
    [factors, bias]: [Address; 2],
    out: Destination,
) -> Result<()> {
    let [stride, width, out_stride, add] = [stride, cols, out.stride, out.add.into()].map(int);
    let geometry = Geometry::rows(rows, cols, 4);
    queue.launch(
        Module::Rows,
        "copy_columns",
        geometry,
        arguments![x, stride, width, factors, bias, out.start, out_stride, add],
    )
}
