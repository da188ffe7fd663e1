//! Linear layers: staging their input, and sharing their tiles among the threads.

use std::ops::Range;

use super::matmul::{InputForm, MatmulTile, StagedInput, TILE_ROWS, Tiling, scale_and_bias};
use super::region::Activations;
use super::rowwise::{normalize, put};
use super::simd::Simd;
use super::state::{CpuState, ROWS_PER_TASK, Workspace, task_rows};
use super::thread_pool::PoolWorkers;
use crate::{Buffer, Input, Linear, Matrix, Output, RmsNorm};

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

/// The one of a state's `inputs` that these weights are multiplied with.
pub(super) fn staged_for<'a, S: Simd>(inputs: &'a [StagedInput], weights: &Matrix) -> &'a StagedInput {
    &inputs[InputForm::of::<S>(weights.format()) as usize]
}

/// Normalizes rows, and writes them in each of the forms, numbered from zero.
pub(super) fn stage_rows<S: Simd>(
    s: S,
    workers: &mut PoolWorkers<Workspace>,
    x: &Activations,
    rows: Range<usize>,
    norm: Option<&RmsNorm>,
    forms: &[Option<&StagedInput>],
) {
    workers.run(rows.len().div_ceil(ROWS_PER_TASK), &|task, workspace| {
        vectorized!(s, {
            for row in task_rows(rows.len(), task) {
                let mut values = x.row(rows.start + row);
                if norm.is_some() {
                    workspace.row[..x.width].copy_from_slice(values);
                    normalize(s, &mut workspace.row, norm);
                    values = &workspace.row[..x.width];
                }
                for staged in forms.iter().flatten() {
                    // SAFETY: each row belongs to one task.
                    unsafe { staged.write(row, values) };
                }
            }
        })
    });
}

impl CpuState {
    /// Prepares some rows of `x` for matmuls with `weights`. They are numbered from zero.
    pub(super) fn stage<'a, S: Simd>(
        &mut self,
        s: S,
        Input(x, norm): Input,
        rows: Range<usize>,
        weights: impl Iterator<Item = &'a Matrix>,
    ) {
        let (x, mut forms) = (&self.buffers[x.0], [None; InputForm::ALL.len()]);
        self.inputs.iter_mut().for_each(|staged| staged.reshape(staged.form(), x.width));
        for staged in weights.map(|matrix| staged_for::<S>(&self.inputs, matrix)) {
            forms[staged.form() as usize] = Some(staged);
        }
        stage_rows(s.floats(), &mut self.workers, x, rows, norm, &forms);
    }

    /// The rows of the results are numbered from zero.
    pub(super) fn matmul<S: Simd>(&mut self, s: S, x: Input, rows: Range<usize>, targets: &[(&Linear, Output)]) {
        self.stage(s, x, rows.clone(), targets.iter().map(|(linear, _)| &linear.weight));
        for (index, (linear, out)) in targets.iter().enumerate() {
            assert!(targets[..index].iter().all(|(_, other)| other.buffer() != out.buffer()));
            self.buffers[out.buffer().0].width = linear.weight.rows();
        }
        let all_rows = targets.iter().map(|(linear, _)| linear.weight.rows()).sum();
        let tiling = Tiling::new(all_rows, rows.len(), self.workers.threads());
        let tiles: usize = targets.iter().map(|(linear, _)| tiling.count(&linear.weight)).sum();
        let runs = TokenRuns::new(rows.len(), tiles, self.workers.threads());
        let (inputs, buffers, counting) = (&self.inputs, &self.buffers, &self.counting);
        self.workers.run(tiles * runs.count, &|task, Workspace { results, panel, .. }| {
            let (mut tile, mut target, tokens) = (task % tiles, 0, runs.run(task / tiles));
            while tile >= tiling.count(&targets[target].0.weight) {
                (tile, target) = (tile - tiling.count(&targets[target].0.weight), target + 1);
            }
            let (linear, out) = targets[target];
            let (x, tile) = (staged_for::<S>(inputs, &linear.weight), tiling.rows(&linear.weight, tile));
            let results =
                MatmulTile::new(&linear.weight, 0, &tile, x, &counting[tokens.clone()]).compute(s, results, panel);
            vectorized!(s.floats(), {
                for (row, results) in tokens.zip(results.chunks_mut(TILE_ROWS)) {
                    buffers[out.buffer().0].prefetch(s, row, &tile);
                    scale_and_bias(results, linear, 0, &tile);
                    // SAFETY: each tile of each run of rows belongs to one task.
                    put(out, unsafe { buffers[out.buffer().0].part(row, tile.clone()) }, &results[..tile.len()]);
                }
            })
        });
    }

    pub(super) fn matmul_heads<S: Simd>(&mut self, s: S, x: Buffer, stack: &Matrix, out: Buffer) {
        assert_ne!(x, out);
        let (rows, heads, cols) = (self.batch.rows(), stack.parts(), stack.cols());
        let head_in = self.buffers[x.0].width / heads;
        let head_out = stack.rows() + head_in - cols;
        self.buffers[out.0].width = heads * head_out;
        self.inputs.iter_mut().for_each(|staged| staged.reshape(staged.form(), cols));
        let (x, out, staged, counting) =
            (&self.buffers[x.0], &self.buffers[out.0], staged_for::<S>(&self.inputs, stack), &self.counting);
        self.workers.run(heads, &|head, Workspace { results, panel, .. }| {
            // SAFETY: a task has its head's staged rows and its head's part of the output to itself.
            let out_part = |row, start, end| unsafe { out.part(row, head * head_out + start..head * head_out + end) };
            vectorized!(s.floats(), {
                for row in 0..rows {
                    let (lead, rest) = x.row(row)[head * head_in..][..head_in].split_at(cols);
                    // SAFETY: as above.
                    unsafe { staged.write(head * rows + row, lead) };
                    out_part(row, stack.rows(), head_out).copy_from_slice(rest);
                }
            });
            for tile in 0..Tiling::TALLEST.count(stack) {
                let Range { start, end } = Tiling::TALLEST.rows(stack, tile);
                let matmul = MatmulTile::new(stack, head, &(start..end), staged, &counting[head * rows..][..rows]);
                for (row, results) in matmul.compute(s, results, panel).chunks(TILE_ROWS).enumerate() {
                    out_part(row, start, end).copy_from_slice(&results[..end - start]);
                }
            }
        });
    }
}
