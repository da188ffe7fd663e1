//! Linear layers: staging their input, and sharing their tiles among the threads.

use std::ops::Range;

use super::pool::Pool;
use super::product::{Form, Product, Staged, TILE_ROWS, add_bias, tile_count, tile_rows};
use super::region::Rows;
use super::rowwise::{add_scaled, normalize};
use super::simd::Simd;
use super::{Cpu, Workspace};
use crate::{Buffer, Input, Linear, Matrix, Norm, Output};

/// The rows in one task of an operation that treats each row alone.
pub(super) const ROWS_PER_TASK: usize = 4;

pub(super) fn task_rows(rows: usize, task: usize) -> Range<usize> {
    task * ROWS_PER_TASK..rows.min((task + 1) * ROWS_PER_TASK)
}

/// A batch cut into runs of tokens, for when there are too few tiles to keep every thread busy.
#[derive(Clone, Copy)]
pub(super) struct TokenRuns {
    pub count: usize,
    tokens: usize,
}

impl TokenRuns {
    pub fn new(tokens: usize, tiles: usize, threads: usize) -> TokenRuns {
        // Every run unpacks the weights again, which takes some dozens of tokens to pay for.
        TokenRuns { count: (4 * threads).div_ceil(tiles).min(tokens / 48).max(1), tokens }
    }

    pub fn run(self, run: usize) -> Range<usize> {
        self.tokens * run / self.count..self.tokens * (run + 1) / self.count
    }
}

/// The last staged input, in each form that was asked for.
pub(super) struct Inputs(pub [Staged; 4]);

impl Inputs {
    pub fn for_weights<S: Simd>(&self, weights: &Matrix) -> &Staged {
        &self.0[Form::of::<S>(weights.format()) as usize]
    }
}

pub(super) fn stage_rows<'a, S: Simd>(
    s: S,
    pool: &mut Pool<Workspace>,
    x: &Rows,
    rows: Range<usize>,
    norm: Option<&Norm>,
    forms: impl Iterator<Item = &'a Staged> + Clone + Sync,
) {
    pool.run(rows.len().div_ceil(ROWS_PER_TASK), |task, workspace| {
        vectorized!(s, {
            for row in task_rows(rows.len(), task) {
                let mut values = x.row(rows.start + row);
                if norm.is_some() {
                    workspace.row[..x.width].copy_from_slice(values);
                    normalize(s, &mut workspace.row, norm);
                    values = &workspace.row[..x.width];
                }
                for staged in forms.clone() {
                    // SAFETY: each row belongs to one task.
                    unsafe { staged.write(row, values) };
                }
            }
        })
    });
}

impl<S: Simd> Cpu<S> {
    /// Prepares some rows of `x` for products with `weights`. They are numbered from zero.
    pub(super) fn stage<'a>(
        &mut self,
        Input(x, norm): Input,
        rows: Range<usize>,
        weights: impl Iterator<Item = &'a Matrix>,
    ) {
        let mut wanted = [false; 4];
        weights.for_each(|matrix| wanted[Form::of::<S>(matrix.format()) as usize] = true);
        let x = &self.buffers[x.0];
        self.inputs.0.iter_mut().for_each(|staged| staged.cols = x.width);
        let forms = self.inputs.0.iter().filter(|staged| wanted[staged.form as usize]);
        stage_rows(self.s, &mut self.pool, x, rows, norm, forms);
    }

    /// Applies linear layers to the first `rows` rows that are staged.
    pub(super) fn apply(&mut self, rows: usize, targets: &[(&Linear, Output)]) {
        for (index, (linear, out)) in targets.iter().enumerate() {
            assert!(targets[..index].iter().all(|(_, other)| other.buffer() != out.buffer()));
            self.buffers[out.buffer().0].width = linear.weight.rows();
        }
        let tiles: usize = targets.iter().map(|(linear, _)| tile_count(&linear.weight)).sum();
        let runs = TokenRuns::new(rows, tiles, self.pool.threads());
        let (s, inputs, buffers, counting) = (self.s, &self.inputs, &self.buffers, &self.counting);
        self.pool.run(tiles * runs.count, |task, Workspace { results, panel, .. }| {
            let (mut tile, mut target, tokens) = (task % tiles, 0, runs.run(task / tiles));
            while tile >= tile_count(&targets[target].0.weight) {
                (tile, target) = (tile - tile_count(&targets[target].0.weight), target + 1);
            }
            let (linear, out) = targets[target];
            let x = inputs.for_weights::<S>(&linear.weight);
            let results =
                Product::new(&linear.weight, 0, tile, x, &counting[tokens.clone()]).compute(s, results, panel);
            vectorized!(s, {
                for (row, results) in tokens.zip(results.chunks_mut(TILE_ROWS)) {
                    add_bias(results, linear, 0, tile);
                    // SAFETY: each tile of each run of rows belongs to one task.
                    let part = unsafe { buffers[out.buffer().0].part(row, tile_rows(&linear.weight, tile)) };
                    match out {
                        Output::Set(_) => part.copy_from_slice(&results[..part.len()]),
                        Output::Add(_) => add_scaled(part, 1.0, results),
                    }
                }
            })
        });
    }

    pub(super) fn apply_by_head(&mut self, x: Buffer, stack: &Matrix, out: Buffer) {
        assert_ne!(x, out);
        let (s, rows, heads, cols) = (self.s, self.batch.rows(), stack.parts(), stack.cols());
        let head_in = self.buffers[x.0].width / heads;
        let head_out = stack.rows() + head_in - cols;
        self.buffers[out.0].width = heads * head_out;
        self.inputs.0.iter_mut().for_each(|staged| staged.cols = cols);
        let (x, out, staged, counting) =
            (&self.buffers[x.0], &self.buffers[out.0], self.inputs.for_weights::<S>(stack), &self.counting);
        self.pool.run(heads, |head, Workspace { results, panel, .. }| {
            // SAFETY: a task has its head's staged rows and its head's part of the output to itself.
            let out_part = |row, start, end| unsafe { out.part(row, head * head_out + start..head * head_out + end) };
            vectorized!(s, {
                for row in 0..rows {
                    let (lead, rest) = x.row(row)[head * head_in..][..head_in].split_at(cols);
                    // SAFETY: as above.
                    unsafe { staged.write(head * rows + row, lead) };
                    out_part(row, stack.rows(), head_out).copy_from_slice(rest);
                }
            });
            for tile in 0..tile_count(stack) {
                let product = Product::new(stack, head, tile, staged, &counting[head * rows..][..rows]);
                let Range { start, end } = tile_rows(stack, tile);
                for (row, results) in product.compute(s, results, panel).chunks(TILE_ROWS).enumerate() {
                    out_part(row, start, end).copy_from_slice(&results[..end - start]);
                }
            }
        });
    }
}
