//! Hyper-connections: the weighted sum that a layer reads of the residual's streams, and its update to them.

use super::rowwise::{add_scaled, scale};
use super::simd::Simd;
use super::state::{CpuState, ROWS_PER_TASK, task_rows};
use crate::{Buffer, HcWeights};

impl CpuState {
    pub(super) fn hc_pre<S: Simd>(&mut self, s: S, residual: Buffer, mixes: Buffer, weights: &HcWeights, out: Buffer) {
        assert!(residual != mixes && out != residual && out != mixes);
        self.buffers[out.0].width = self.buffers[residual.0].width / weights.hc_mult;
        let (rows, [residual, mixes, out]) = (self.batch.rows(), [residual, mixes, out].map(|x| &self.buffers[x.0]));
        self.workers.run(rows.div_ceil(ROWS_PER_TASK), &|task, _| {
            for row in task_rows(rows, task) {
                // SAFETY: each row belongs to one task.
                let (mixes, sum) = unsafe { (mixes.part(row, 0..mixes.width), out.part(row, 0..out.width)) };
                weights.sinkhorn(mixes);
                sum.fill(0.0);
                for (stream, pre) in residual.row(row).chunks(out.width).zip(mixes) {
                    vectorized!(s, add_scaled(sum, *pre, stream));
                }
            }
        });
    }

    pub(super) fn hc_post<S: Simd>(
        &mut self,
        s: S,
        x: Buffer,
        mixes: Option<Buffer>,
        hc_mult: usize,
        residual: Buffer,
    ) {
        assert!(x != residual && mixes != Some(residual));
        self.buffers[residual.0].width = hc_mult * self.buffers[x.0].width;
        let (rows, x, residual) = (self.batch.rows(), &self.buffers[x.0], &self.buffers[residual.0]);
        let mixes = mixes.map(|mixes| &self.buffers[mixes.0]);
        self.workers.run(rows.div_ceil(ROWS_PER_TASK), &|task, workspace| {
            for row in task_rows(rows, task) {
                // SAFETY: each row belongs to one task.
                let new = unsafe { residual.part(row, 0..residual.width) };
                let old = &mut workspace.row[..residual.width];
                old.copy_from_slice(new);
                for (to, new) in new.chunks_mut(x.width).enumerate() {
                    new.copy_from_slice(x.row(row));
                    let Some(mixes) = mixes.map(|mixes| mixes.row(row)) else { continue };
                    vectorized!(s, {
                        scale(new, mixes[hc_mult + to]);
                        for (from, old) in old.chunks(x.width).enumerate() {
                            add_scaled(new, mixes[(2 + from) * hc_mult + to], old);
                        }
                    });
                }
            }
        });
    }
}
