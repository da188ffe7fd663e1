//! The operations that treat each row of a batch alone, and have no matrix to multiply by.

use std::ops::Range;

use super::rowwise::{self, put};
use super::simd::Simd;
use super::state::{CpuState, ROWS_PER_TASK, task_rows};
use crate::{Buffer, Factor, LayerNorm, Matrix, Output, RmsNorm};

/// The logits in one task of soft-capping.
const TASK_LOGITS: usize = 4096;

impl CpuState {
    pub(super) fn embed(&mut self, table: &Matrix, scale: f32, out: Buffer) {
        self.buffers[out.0].width = table.cols();
        let (tokens, out) = (self.batch.tokens(), &self.buffers[out.0]);
        self.workers.run(tokens.len().div_ceil(ROWS_PER_TASK), &|task, _| {
            for row in task_rows(tokens.len(), task) {
                // SAFETY: each row belongs to one task.
                let values = unsafe { out.part(row, 0..out.width) };
                table.decode_row(0, tokens[row] as usize, values);
                rowwise::scale(values, scale);
            }
        });
    }

    /// The norm's weights are cut into `groups`, which a row's runs take in turn. The rows of `out` are numbered from zero.
    pub(super) fn rms_norm<S: Simd>(
        &mut self,
        s: S,
        x: Buffer,
        rows: Range<usize>,
        (norm, groups): (&RmsNorm, usize),
        out: Output,
    ) {
        let len = norm.weight.len() / groups;
        assert_ne!(x, out.buffer());
        self.buffers[out.buffer().0].width = self.buffers[x.0].width;
        let (x, sums) = (&self.buffers[x.0], &self.buffers[out.buffer().0]);
        self.workers.run(rows.len().div_ceil(ROWS_PER_TASK), &|task, workspace| {
            vectorized!(s, {
                for row in task_rows(rows.len(), task) {
                    let values = &mut workspace.row[..x.width];
                    values.copy_from_slice(x.row(rows.start + row));
                    for (run, weight) in values.chunks_mut(len).zip(norm.weight.chunks(len).cycle()) {
                        rowwise::normalize_by(s, run, weight, norm.epsilon);
                    }
                    // SAFETY: each row belongs to one task.
                    put(out, unsafe { sums.part(row, 0..x.width) }, values);
                }
            })
        });
    }

    pub(super) fn layer_norm<S: Simd>(&mut self, s: S, x: Buffer, norm: &LayerNorm) {
        let (rows, x) = (self.batch.rows(), &self.buffers[x.0]);
        self.workers.run(rows.div_ceil(ROWS_PER_TASK), &|task, _| {
            vectorized!(s, {
                for row in task_rows(rows, task) {
                    // SAFETY: each row belongs to one task.
                    rowwise::layer_normalize(s, unsafe { x.part(row, 0..x.width) }, norm);
                }
            })
        });
    }

    pub(super) fn multiply<S: Simd>(&mut self, s: S, x: Buffer, columns: Range<usize>, factor: Factor, out: Output) {
        assert!(x != out.buffer() || columns.len() == self.buffers[x.0].width);
        assert!(!matches!(factor, Factor::Gate(gate, _) if gate == out.buffer()));
        self.buffers[out.buffer().0].width = columns.len();
        let (rows, buffers) = (self.batch.rows(), &self.buffers);
        self.workers.run(rows.div_ceil(ROWS_PER_TASK), &|task, workspace| {
            vectorized!(s, {
                for row in task_rows(rows, task) {
                    let values = &mut workspace.row[..columns.len()];
                    // SAFETY: each row belongs to one task, which has done with reading it before it writes.
                    values.copy_from_slice(unsafe { buffers[x.0].part(row, columns.clone()) });
                    match factor {
                        Factor::Scalar(weight) => rowwise::scale(values, weight[0]),
                        Factor::Gate(gate, how) => rowwise::apply_gate(s, values, buffers[gate.0].row(row), how),
                    }
                    // SAFETY: as above.
                    put(out, unsafe { buffers[out.buffer().0].part(row, 0..columns.len()) }, values);
                }
            })
        });
    }

    /// Soft-caps the first `count` values that are to be read back.
    pub(super) fn soft_cap<S: Simd>(&mut self, s: S, count: usize, cap: f32) {
        let logits = &self.buffers[self.read_back.0].values;
        self.workers.run(count.div_ceil(TASK_LOGITS), &|task, _| {
            // SAFETY: each logit belongs to one task.
            let own = unsafe { logits.part(task * TASK_LOGITS..count.min((task + 1) * TASK_LOGITS)) };
            vectorized!(s, {
                // Adding `0 · x` passes on a logit that is not finite, which `sigmoid` would hide.
                let capped = inlined!(|x, zero| s.mul_add(x, zero, rowwise::soft_cap(s, x, cap)));
                rowwise::map_pairs(s, own, &[0.0; TASK_LOGITS], capped)
            })
        });
    }

    pub(super) fn keep_outputs(&mut self, buffers: &[Buffer]) {
        for x in buffers {
            let (x, mut kept) = (&mut self.buffers[x.0], 0);
            for rows in self.batch.chunks().iter().map(|chunk| chunk.output_rows()) {
                x.values.copy_within(rows.start * x.width..rows.end * x.width, kept * x.width);
                kept += rows.len();
            }
        }
        self.batch.keep_outputs();
        self.rope.set(&self.batch);
    }
}
