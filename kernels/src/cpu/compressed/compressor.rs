//! The compressor of DeepSeek-V4, which pools each run of tokens into one entry of a cache.

use std::f32::consts::LOG2_E;

use crate::cpu::kv_cache::{CompressorState, CpuKvCache, KvSlot, TILE};
use crate::cpu::rope::write_cos_sin;
use crate::cpu::rowwise::{normalize, rotate};
use crate::cpu::simd::Simd;
use crate::cpu::state::{CpuState, Workspace};
use crate::{Buffer, PAGE_TOKENS};

const EMPTY: CompressorState = [[-1e30; TILE], [0.0; TILE], [0.0; TILE]];

#[inline(always)]
fn take_in<S: Simd>(s: S, [peaks, totals, sums]: &mut CompressorState, values: &[f32], gates: &[f32], bias: &[f32]) {
    for at in (0..TILE).step_by(S::LANES) {
        let gate = s.mul(s.add(s.get(&gates[at..]), s.get(&bias[at..])), s.splat(LOG2_E));
        let peak = s.max(s.get(&peaks[at..]), gate);
        let (kept, weight) = (s.exp2(s.sub(s.get(&peaks[at..]), peak)), s.exp2(s.sub(gate, peak)));
        let total = s.mul_add(s.get(&totals[at..]), kept, weight);
        let sum = s.mul_add(s.get(&sums[at..]), kept, s.mul(s.get(&values[at..]), weight));
        s.set(&mut peaks[at..], peak);
        s.set(&mut totals[at..], total);
        s.set(&mut sums[at..], sum);
    }
}

impl CpuState {
    pub(in crate::cpu) fn compress<S: Simd>(&mut self, s: S, cache: &CpuKvCache, x: [Buffer; 2]) {
        let (CpuKvCache { spec, states, .. }, batch) = (cache, &self.batch);
        let compressor = spec.compressor.as_ref().expect("the cache has a compressor");
        let [values, gates] = x.map(|buffer| &self.buffers[buffer.0]);
        let (ratio, dim, width) = (compressor.ratio, spec.key_dim, spec.compressor_width());
        assert!(x[0] != x[1] && values.width == width && gates.width == width);

        // An entry takes the place of its last token's first values.
        self.workers.run(batch.chunks().len() * dim / TILE, &|task, _| {
            let (chunk, first) = (&batch.chunks()[task / (dim / TILE)], task % (dim / TILE) * TILE);
            let state = |position: usize, set: usize| {
                let page = batch.page(compressor.state_group, chunk, position);
                let at = (page.0 as usize * width + set * dim + first) / TILE;
                states.at(at..at + 1)
            };
            let (mut running, sets, certain) = ([EMPTY; 2], width / dim, chunk.certain_rows().end);
            for (set, running) in running[..sets].iter_mut().enumerate().filter(|_| chunk.start > 0) {
                // SAFETY: the batch has checked that no other chunk writes to this page.
                *running = unsafe { state(chunk.start - 1, set).read() };
            }
            vectorized!(s, {
                for (row, position) in chunk.rows.clone().zip(chunk.positions()) {
                    if position % ratio == 0 {
                        running = [EMPTY, running[0]];
                    }
                    for (set, running) in running[..sets].iter_mut().enumerate() {
                        let at = set * dim + first;
                        // SAFETY: this task alone has this tile of the chunk's rows.
                        let values = unsafe { values.part(row, at..at + TILE) };
                        take_in(
                            s,
                            running,
                            values,
                            &gates.row(row)[at..],
                            &compressor.bias[position % ratio * width + at..],
                        );
                        if row + 1 == certain || (row < certain && (position + 1) % PAGE_TOKENS == 0) {
                            // SAFETY: the batch has checked that no other chunk uses this page, and this task alone
                            // has this tile of it.
                            unsafe { state(position, set).write(*running) };
                        }
                    }
                    if (position + 1) % ratio == 0 {
                        // SAFETY: as for the values above.
                        let (entry, [_, totals, sums]) =
                            (unsafe { values.part(row, first..first + TILE) }, &running[sets - 1]);
                        for (entry, (sum, total)) in entry.iter_mut().zip(sums.iter().zip(totals)) {
                            *entry = sum / total;
                        }
                    }
                }
            })
        });

        self.workers.run(batch.rows().div_ceil(PAGE_TOKENS), &|task, Workspace { row: room, .. }| {
            for row in task * PAGE_TOKENS..batch.rows().min((task + 1) * PAGE_TOKENS) {
                let ((chunk, position), rope) = (batch.place(row), &spec.rope);
                if (position + 1) % ratio != 0 {
                    continue;
                }
                let (page, slot) = spec.cell_in(batch.page(spec.group, chunk, position), position / ratio);
                let cos_sin = &mut room[..2 * rope.frequencies.len()];
                write_cos_sin(rope, position + 1 - ratio, cos_sin);
                // SAFETY: each row belongs to one task, and the batch has checked that no two end the same entry.
                vectorized!(s, unsafe {
                    let entry = values.part(row, 0..dim);
                    normalize(s, entry, spec.key_norm.as_ref());
                    rotate(entry, rope, cos_sin);
                    cache.write(s, KvSlot { page, head: 0, slot }, entry, true);
                });
            }
        });
    }
}
