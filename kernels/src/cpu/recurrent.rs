//! The recurrent mixers' operations. A task takes some channels, or a head, through all the tokens of one chunk.
//!
//! A scan goes through a prompt in blocks of tokens, with a strip of the state held in the first-level cache.
//! That takes up to four vector operations for each value of the state. The matrix form that GPUs train with takes about as
//! many here, and would make a token's result depend on where its batch began.

use std::f32::consts::LOG2_E;

use super::region::Region;
use super::rowwise::{add_scaled, map_pairs, normalize, scale, sigmoid, squares};
use super::simd::Simd;
use super::state::{CpuState, Workspace};
use crate::error::Result;
use crate::flat_batch::ChunkRows;
use crate::recurrent::{L2_EPSILON, SlotLayout};
use crate::routing::softplus;
use crate::{Allocation, BackendLayout, Buffer, CausalConv, MAX_CONV_KERNEL, Output, RecurrentState, Scan, StateSlot};

/// The channels in a task of a convolution.
const TASK_CHANNELS: usize = 256;
/// The tokens that one strip takes before the next has its turn.
const BLOCK_TOKENS: usize = 32;
/// The vectors across a strip.
const STRIP_VECTORS: usize = 2;
/// The floats in a task of a copy.
const COPY_FLOATS: usize = 1 << 16;

/// The floats that each thread needs for a block's queries, keys and values, and for the copy of a head's state that
/// drafts go through.
pub(super) fn block_floats(layout: &BackendLayout) -> usize {
    (3 * BLOCK_TOKENS + layout.recurrent_dim) * layout.recurrent_dim.next_multiple_of(32)
}

pub(super) struct CpuSlots {
    layout: SlotLayout,
    floats: Region<f32>,
}

impl CpuSlots {
    pub fn new(Allocation { layout, limits, .. }: Allocation) -> Result<CpuSlots> {
        let layout = SlotLayout::new(&layout.states, limits);
        Ok(CpuSlots { floats: Region::new(layout.slots * layout.slot_floats)?, layout })
    }

    fn offset(&self, state: RecurrentState) -> usize {
        self.layout.offset(state).expect("the layout has every state that is used")
    }

    /// The floats from `start` on in the slot of a chunk, as they are before its first token.
    ///
    /// # Safety
    /// Nothing else uses them while the result lives.
    #[allow(clippy::mut_from_ref)]
    unsafe fn resume(&self, chunk: &ChunkRows, start: usize, len: usize) -> &mut [f32] {
        let start = chunk.sequence * self.layout.slot_floats + start;
        // SAFETY: passed on to the caller.
        let floats = unsafe { self.floats.part(start..start + len) };
        if chunk.start == 0 {
            floats.fill(0.0);
        }
        floats
    }
}

impl CpuState {
    pub(super) fn copy_state(&mut self, slots: &CpuSlots, from: StateSlot, to: StateSlot) -> Result<()> {
        let (from, to) = (slots.layout.slot(from)?, slots.layout.slot(to)?);
        self.workers.run(if from == to { 0 } else { from.len().div_ceil(COPY_FLOATS) }, &|task, _| {
            let (first, end) = (task * COPY_FLOATS, from.len().min((task + 1) * COPY_FLOATS));
            // SAFETY: the slots differ, and each task has its own part of both.
            let [from, to] =
                [&from, &to].map(|slot| unsafe { slots.floats.part(slot.start + first..slot.start + end) });
            to.copy_from_slice(from);
        });
        Ok(())
    }

    pub(super) fn causal_conv<S: Simd>(&mut self, s: S, slots: &CpuSlots, conv: &CausalConv, x: Buffer) {
        let (x, chunks, offset) = (&self.buffers[x.0], self.batch.chunks(), slots.offset(conv.state()));
        let (past, runs) = (conv.kernel - 1, conv.channels().div_ceil(TASK_CHANNELS));
        self.workers.run(chunks.len() * runs, &|task, _| {
            let (chunk, first) = (&chunks[task / runs], task % runs * TASK_CHANNELS);
            let channels = first..conv.channels().min(first + TASK_CHANNELS);
            let count = channels.len();
            // SAFETY: the batch has each sequence once, and this task alone has these channels of it.
            let history = unsafe { slots.resume(chunk, offset + first * past, count * past) };
            // Both have a line for each tap. The inputs are a ring, in which a token's line is given by its position.
            let [taps, inputs] = &mut [[[0.0; TASK_CHANNELS]; MAX_CONV_KERNEL]; 2];
            let mut bias = [0.0; TASK_CHANNELS];
            for (channel, own) in conv.weight.chunks_exact(conv.kernel).skip(first).take(count).enumerate() {
                own.iter().zip(taps.iter_mut()).for_each(|(weight, line)| line[channel] = *weight);
            }
            conv.bias.iter().for_each(|all| bias[..count].copy_from_slice(&all[channels.clone()]));
            history
                .chunks_exact(count)
                .zip(inputs.iter_mut())
                .for_each(|(old, line)| line[..count].copy_from_slice(old));
            vectorized!(s, {
                let mut sums = [0.0; TASK_CHANNELS];
                for (nth, row) in chunk.rows.clone().enumerate() {
                    x.prefetch(s, row, &channels);
                    // SAFETY: as above.
                    let values = unsafe { x.part(row, channels.clone()) };
                    inputs[(nth + past) % MAX_CONV_KERNEL][..count].copy_from_slice(values);
                    for at in (0..count).step_by(S::LANES) {
                        let mut sum = s.get(&bias[at..]);
                        for (tap, weights) in taps[..conv.kernel].iter().enumerate() {
                            let input = s.get(&inputs[(nth + tap) % MAX_CONV_KERNEL][at..]);
                            sum = s.mul_add(s.get(&weights[at..]), input, sum);
                        }
                        s.set(&mut sums[at..], if conv.silu { s.mul(sum, sigmoid(s, sum)) } else { sum });
                    }
                    values.copy_from_slice(&sums[..count]);
                    if row + 1 == chunk.certain_rows().end {
                        for (nth, line) in (nth + 1..).zip(history.chunks_exact_mut(count)) {
                            line.copy_from_slice(&inputs[nth % MAX_CONV_KERNEL][..count]);
                        }
                    }
                }
            });
        });
    }

    pub(super) fn scan<S: Simd>(&mut self, s: S, slots: &CpuSlots, scan: &Scan, inputs: [Buffer; 4], out: Buffer) {
        assert!(!inputs.contains(&out));
        if scan.skip().is_none() {
            return self.scan_heads::<S, true>(s, slots, scan, inputs, out);
        }
        // Its norm spans several heads, so their gated results wait where `z` was.
        self.scan_heads::<S, false>(s, slots, scan, inputs, inputs[1]);
        self.rms_norm(s, inputs[1], 0..self.batch.rows(), (&scan.norm, scan.key_heads), Output::Set(out));
    }

    fn scan_heads<S: Simd, const DELTA: bool>(
        &mut self,
        s: S,
        slots: &CpuSlots,
        scan: &Scan,
        inputs: [Buffer; 4],
        out: Buffer,
    ) {
        let (heads, key_dim, value_dim) = (scan.value_heads(), scan.key_dim, scan.value_dim);
        self.buffers[out.0].width = heads * value_dim;
        let ([qkv, z, beta, alpha], out) = (inputs.map(|input| &self.buffers[input.0]), &self.buffers[out.0]);
        let (chunks, offset, floats) = (self.batch.chunks(), slots.offset(scan.state()), scan.head_floats());
        self.workers.run(chunks.len() * heads, &|task, Workspace { recurrent: block, .. }| {
            let (chunk, head, padded) = (&chunks[task / heads], task % heads, floats / key_dim);
            // SAFETY: the batch has each sequence once, and this task alone has this head of it.
            let state = unsafe { slots.resume(chunk, offset + head * floats, floats) };
            let (copy, block) = block.split_at_mut(floats);
            let (queries, rest) = block.split_at_mut(BLOCK_TOKENS * key_dim);
            let (keys, values) = rest.split_at_mut(BLOCK_TOKENS * key_dim);
            let ([query_at, key_at, value_at], own) = (scan.columns(head), head * value_dim..(head + 1) * value_dim);
            vectorized!(s, {
                let mut rates = [Rates::default(); BLOCK_TOKENS];
                let (mut first, certain) = (chunk.rows.start, chunk.certain_rows().end);
                while first < chunk.rows.end {
                    if first == certain {
                        copy.copy_from_slice(state);
                    }
                    let (state, end) =
                        if first < certain { (&mut *state, certain) } else { (&mut *copy, chunk.rows.end) };
                    let rows = first..end.min(first + BLOCK_TOKENS);
                    first = rows.end;
                    for (nth, row) in rows.clone().enumerate() {
                        [&query_at, &key_at, &value_at].into_iter().for_each(|columns| qkv.prefetch(s, row, columns));
                        [z, out].into_iter().for_each(|later| later.prefetch(s, row, &own));
                        let (from, at) = (qkv.row(row), nth * key_dim..(nth + 1) * key_dim);
                        let (query, key) = (&mut queries[at.clone()], &mut keys[at]);
                        query.copy_from_slice(&from[query_at.clone()]);
                        key.copy_from_slice(&from[key_at.clone()]);
                        let (value, padding) = values[nth * padded..][..padded].split_at_mut(value_dim);
                        value.copy_from_slice(&from[value_at.clone()]);
                        padding.fill(0.0);
                        rates[nth] = Rates::new(scan, head, alpha.row(row)[head]);
                        if DELTA {
                            set_length(s, query, (key_dim as f32).powf(-0.5));
                            set_length(s, key, 1.0);
                            rates[nth].beta = 1.0 / (1.0 + (-beta.row(row)[head]).exp());
                        }
                    }
                    let (width, rates) = (STRIP_VECTORS * S::LANES, &rates[..rows.len()]);
                    for (nth, strip) in state.chunks_exact_mut(key_dim * width).enumerate() {
                        scan_strip::<S, DELTA>(s, strip, rates, [queries, keys], &mut values[nth * width..], padded);
                    }
                    for (row, result) in rows.zip(values.chunks_exact_mut(padded)) {
                        let result = &mut result[..value_dim];
                        match scan.skip() {
                            Some(skip) => add_scaled(result, skip[head], &qkv.row(row)[value_at.clone()]),
                            None => normalize(s, result, Some(&scan.norm)),
                        }
                        // SAFETY: as above. `out` may be `z`, which is done with before that is written.
                        let gates = unsafe { z.part(row, own.clone()) };
                        map_pairs(s, result, gates, inlined!(|x, z| s.mul(s.mul(x, z), sigmoid(s, z))));
                        // SAFETY: as above.
                        unsafe { out.part(row, own.clone()) }.copy_from_slice(result);
                    }
                }
            })
        });
    }
}

/// What one token leaves of a head's state, and how strongly it writes to it.
#[derive(Clone, Copy, Default)]
struct Rates {
    decay: f32,
    beta: f32,
}

impl Rates {
    /// With `dt` for `beta`.
    fn new(scan: &Scan, head: usize, alpha: f32) -> Rates {
        let dt = softplus(alpha + scan.dt_bias[head]);
        // A smaller decay would only make denormals, which are slow.
        Rates { decay: (scan.a[head] * dt * LOG2_E).clamp(-60.0, f32::INFINITY).exp2(), beta: dt }
    }
}

#[inline(always)]
fn set_length<S: Simd>(s: S, vector: &mut [f32], length: f32) {
    scale(vector, length / (squares(s, vector) + L2_EPSILON).sqrt());
}

/// Takes a strip of a state's columns through some tokens, and replaces their values, which are `stride` apart, with
/// their results. For the delta rule, the pass that writes one token also reads what the state recalls for the next
/// one's key.
#[inline(always)]
fn scan_strip<S: Simd, const DELTA: bool>(
    s: S,
    strip: &mut [f32],
    rates: &[Rates],
    [queries, keys]: [&[f32]; 2],
    values: &mut [f32],
    stride: usize,
) {
    let (width, zeros) = (STRIP_VECTORS * S::LANES, [s.splat(0.0); STRIP_VECTORS]);
    let (key_dim, mut recalled) = (strip.len() / width, zeros);
    for (line, key) in strip.chunks_exact(width).zip(keys).filter(|_| DELTA) {
        count!(v in STRIP_VECTORS => {
            recalled[v] = s.mul_add(s.get(&line[v * S::LANES..]), s.splat(*key), recalled[v]);
        });
    }
    for (nth, rate) in rates.iter().enumerate() {
        let (values, decay) = (&mut values[nth * stride..][..width], s.splat(rate.decay));
        let (mut delta, mut result) = (zeros, zeros);
        count!(v in STRIP_VECTORS => {
            delta[v] = s.mul(s.mul_sub_from(decay, recalled[v], s.get(&values[v * S::LANES..])), s.splat(rate.beta));
        });
        recalled = zeros;
        let (query, key) = (&queries[nth * key_dim..][..key_dim], &keys[nth * key_dim..][..key_dim]);
        let next = &keys[(nth + 1).min(rates.len() - 1) * key_dim..][..key_dim];
        for (line, ((query, key), next)) in strip.chunks_exact_mut(width).zip(query.iter().zip(key).zip(next)) {
            count!(v in STRIP_VECTORS => {
                let state = s.mul_add(s.get(&line[v * S::LANES..]), decay, s.mul(s.splat(*key), delta[v]));
                s.set(&mut line[v * S::LANES..], state);
                result[v] = s.mul_add(state, s.splat(*query), result[v]);
                if DELTA {
                    recalled[v] = s.mul_add(state, s.splat(*next), recalled[v]);
                }
            });
        }
        count!(v in STRIP_VECTORS => {
            s.set(&mut values[v * S::LANES..], result[v]);
        });
    }
}
