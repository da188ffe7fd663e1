//! Reading and adding to several residual streams.

use super::Cpu;
use super::project::{ROWS_PER_TASK, task_rows};
use super::rowwise::{add_scaled, scale};
use super::simd::Simd;
use crate::{Buffer, Gating};

impl<S: Simd> Cpu<S> {
    pub(super) fn collapse_streams(&mut self, streams: Buffer, gates: Buffer, gating: &Gating, out: Buffer) {
        assert!(streams != gates && out != streams && out != gates);
        self.buffers[out.0].width = self.buffers[streams.0].width / gating.streams;
        let (s, rows) = (self.s, self.batch.rows());
        let [streams, gates, out] = [streams, gates, out].map(|buffer| &self.buffers[buffer.0]);
        self.pool.run(rows.div_ceil(ROWS_PER_TASK), |task, _| {
            for row in task_rows(rows, task) {
                // SAFETY: each row belongs to one task.
                let (gates, sum) = unsafe { (gates.part(row, 0..gates.width), out.part(row, 0..out.width)) };
                gating.open(gates);
                sum.fill(0.0);
                for (stream, gate) in streams.row(row).chunks(out.width).zip(gates) {
                    vectorized!(s, add_scaled(sum, *gate, stream));
                }
            }
        });
    }

    pub(super) fn expand_streams(&mut self, x: Buffer, gates: Option<Buffer>, count: usize, streams: Buffer) {
        assert!(x != streams && gates != Some(streams));
        self.buffers[streams.0].width = count * self.buffers[x.0].width;
        let (s, rows, x, streams) = (self.s, self.batch.rows(), &self.buffers[x.0], &self.buffers[streams.0]);
        let gates = gates.map(|gates| &self.buffers[gates.0]);
        self.pool.run(rows.div_ceil(ROWS_PER_TASK), |task, workspace| {
            for row in task_rows(rows, task) {
                // SAFETY: each row belongs to one task.
                let (new, old) = (unsafe { streams.part(row, 0..streams.width) }, &mut workspace.row[..streams.width]);
                old.copy_from_slice(new);
                for (to, new) in new.chunks_mut(x.width).enumerate() {
                    new.copy_from_slice(x.row(row));
                    let Some(gates) = gates.map(|gates| gates.row(row)) else { continue };
                    vectorized!(s, {
                        scale(new, gates[count + to]);
                        for (from, old) in old.chunks(x.width).enumerate() {
                            add_scaled(new, gates[(2 + from) * count + to], old);
                        }
                    });
                }
            }
        });
    }
}
