//! Pooling tokens into entries.

use std::f32::consts::LOG2_E;

use crate::batch::rows_of;
use crate::cpu::attention::{Cache, Place, TILE};
use crate::cpu::batch::write_turns;
use crate::cpu::region::Region;
use crate::cpu::rowwise::{normalize, rotate};
use crate::cpu::simd::Simd;
use crate::cpu::{Cpu, Workspace};
use crate::{Allocation, Attention, Buffer, Chunk, DeviceError, PAGE_TOKENS, Pooling};

/// The running softmax of a tile of gates, in powers of two: peaks, totals and weighted sums of values.
type Running = [[f32; TILE]; 3];
const EMPTY: Running = [[-1e30; TILE], [0.0; TILE], [0.0; TILE]];

pub(crate) struct Pooled {
    pub(super) pooling: Pooling,
    pub(super) entries: Cache,
    /// For each page of the window's group, a softmax for each tile of gates.
    states: Region<Running>,
}

impl Pooled {
    pub fn new(
        layer: &Attention,
        pooling: &Pooling,
        Allocation { kv, pages, .. }: Allocation,
    ) -> Result<Pooled, DeviceError> {
        Ok(Pooled {
            pooling: pooling.clone(),
            entries: Cache::new(&pooling.attention, kv, pooling.packed_pages(pages[pooling.attention.group]))?,
            states: Region::new(pages[layer.group] * pooling.width() / TILE)?,
        })
    }
}

#[inline(always)]
fn take_in<S: Simd>(s: S, [peaks, totals, sums]: &mut Running, values: &[f32], gates: &[f32], bias: &[f32]) {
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

impl<S: Simd> Cpu<S> {
    pub(in crate::cpu) fn pool_tokens(&mut self, chunks: &[Chunk], cache: usize, index: usize, x: [Buffer; 2]) {
        let (s, group, batch) = (self.s, self.caches[cache].attention.group, &self.batch);
        let Pooled { pooling, entries, states } = &self.pooled[cache][index];
        let [values, gates] = x.map(|buffer| &self.buffers[buffer.0]);
        let (ratio, dim, width) = (pooling.ratio, pooling.attention.key_dim, pooling.width());
        assert!(x[0] != x[1] && values.width == width && gates.width == width);

        // An entry takes the place of its last token's first values.
        self.pool.run(chunks.len() * dim / TILE, |task, _| {
            let (chunk, rows) = rows_of(chunks).nth(task / (dim / TILE)).expect("there is a chunk for each task");
            let first = task % (dim / TILE) * TILE;
            let state = |position: usize, set: usize| {
                let at = (chunk.pages[group][position / PAGE_TOKENS].0 as usize * width + set * dim + first) / TILE;
                states.at(at..at + 1)
            };
            let (mut running, sets) = ([EMPTY; 2], width / dim);
            for (set, running) in running[..sets].iter_mut().enumerate().filter(|_| chunk.start > 0) {
                // SAFETY: pages before the chunk may be shared, but nothing writes to a shared one.
                *running = unsafe { state(chunk.start - 1, set).read() };
            }
            vectorized!(s, {
                for (row, position) in rows.zip(chunk.positions()) {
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
                            &pooling.bias[position % ratio * width + at..],
                        );
                        if (position + 1) % PAGE_TOKENS == 0 || position + 1 == chunk.positions().end {
                            // SAFETY: no other chunk has this page, and this task alone has this tile of it.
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

        self.pool.run(batch.rows().div_ceil(PAGE_TOKENS), |task, Workspace { row: room, .. }| {
            for row in task * PAGE_TOKENS..batch.rows().min((task + 1) * PAGE_TOKENS) {
                let ((chunk, position), Attention { rope, key_norm, .. }) = (batch.place(row), &pooling.attention);
                if (position + 1) % ratio != 0 {
                    continue;
                }
                let (page, slot) = pooling.cell(&chunks[chunk], position / ratio);
                let turns = &mut room[..2 * rope.frequencies.len()];
                write_turns(rope, position + 1 - ratio, turns);
                // SAFETY: each row belongs to one task, and no two rows of a batch end the same entry.
                vectorized!(s, unsafe {
                    let entry = values.part(row, 0..dim);
                    normalize(s, entry, key_norm.as_ref());
                    rotate(entry, rope, turns);
                    entries.write(s, Place { page, head: 0, slot }, 0, entry, false);
                });
            }
        });
    }
}
