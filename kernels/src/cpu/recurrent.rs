//! The recurrent mixers' operations. A task takes some channels, or a head, through all the tokens of one chunk.
//!
//! The delta rule goes through a prompt in blocks of tokens, with a strip of the state held in the first-level cache.
//! That takes four vector operations for each value of the state. The matrix form that GPUs train with takes about as
//! many here, and would make a token's result depend on where its batch began.

use std::f32::consts::LOG2_E;

use super::region::Region;
use super::rowwise::{map_pairs, normalize, scale, sigmoid, squares};
use super::simd::Simd;
use super::state::{CpuState, Workspace};
use crate::error::Result;
use crate::flat_batch::ChunkRows;
use crate::recurrent::{L2_EPSILON, SlotLayout};
use crate::routing::softplus;
use crate::{Allocation, BackendLayout, Buffer, CausalConv, DeltaRule, MAX_CONV_KERNEL, RecurrentState, StateSlot};

/// The channels in a task of a convolution.
const TASK_CHANNELS: usize = 256;
/// The tokens that one strip takes before the next has its turn.
const BLOCK_TOKENS: usize = 32;
/// The vectors across a strip.
const STRIP_VECTORS: usize = 2;
/// The floats in a task of a copy.
const COPY_FLOATS: usize = 1 << 16;

/// The floats that each thread needs for a block's queries, keys and values.
pub(super) fn block_floats(layout: &BackendLayout) -> usize {
    3 * BLOCK_TOKENS * layout.recurrent_dim.next_multiple_of(32)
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
                }
            });
            for (nth, line) in (chunk.rows.len()..).zip(history.chunks_exact_mut(count)) {
                line.copy_from_slice(&inputs[nth % MAX_CONV_KERNEL][..count]);
            }
        });
    }

    pub(super) fn delta_rule<S: Simd>(
        &mut self,
        s: S,
        slots: &CpuSlots,
        rule: &DeltaRule,
        inputs: [Buffer; 4],
        out: Buffer,
    ) {
        assert!(!inputs.contains(&out));
        let (heads, key_dim, value_dim) = (rule.value_heads(), rule.key_dim, rule.value_dim());
        self.buffers[out.0].width = heads * value_dim;
        let ([qkv, z, beta, alpha], out) = (inputs.map(|input| &self.buffers[input.0]), &self.buffers[out.0]);
        let (chunks, offset, floats) = (self.batch.chunks(), slots.offset(rule.state()), rule.head_floats());
        self.workers.run(chunks.len() * heads, &|task, Workspace { recurrent: block, .. }| {
            let (chunk, head, padded) = (&chunks[task / heads], task % heads, floats / key_dim);
            // SAFETY: the batch has each sequence once, and this task alone has this head of it.
            let state = unsafe { slots.resume(chunk, offset + head * floats, floats) };
            let (queries, rest) = block.split_at_mut(BLOCK_TOKENS * key_dim);
            let (keys, values) = rest.split_at_mut(BLOCK_TOKENS * key_dim);
            let ([query_at, key_at, value_at], own) = (rule.columns(head), head * value_dim..(head + 1) * value_dim);
            vectorized!(s, {
                let mut rates = [Rates::default(); BLOCK_TOKENS];
                for first in chunk.rows.clone().step_by(BLOCK_TOKENS) {
                    let rows = first..chunk.rows.end.min(first + BLOCK_TOKENS);
                    for (nth, row) in rows.clone().enumerate() {
                        [&query_at, &key_at, &value_at].into_iter().for_each(|columns| qkv.prefetch(s, row, columns));
                        [z, out].into_iter().for_each(|later| later.prefetch(s, row, &own));
                        let (from, length) = (qkv.row(row), (key_dim as f32).powf(-0.5));
                        set_length(s, &mut queries[nth * key_dim..][..key_dim], &from[query_at.clone()], length);
                        set_length(s, &mut keys[nth * key_dim..][..key_dim], &from[key_at.clone()], 1.0);
                        let (value, padding) = values[nth * padded..][..padded].split_at_mut(value_dim);
                        value.copy_from_slice(&from[value_at.clone()]);
                        padding.fill(0.0);
                        rates[nth] = Rates::new(rule, head, alpha.row(row)[head], beta.row(row)[head]);
                    }
                    let width = STRIP_VECTORS * S::LANES;
                    for (nth, strip) in state.chunks_exact_mut(key_dim * width).enumerate() {
                        scan(s, strip, &rates[..rows.len()], [queries, keys], &mut values[nth * width..], padded);
                    }
                    for (row, result) in rows.zip(values.chunks_exact(padded)) {
                        // SAFETY: as above.
                        let out = unsafe { out.part(row, own.clone()) };
                        out.copy_from_slice(&result[..value_dim]);
                        normalize(s, out, Some(&rule.norm));
                        map_pairs(s, out, &z.row(row)[own.clone()], inlined!(|x, z| s.mul(s.mul(x, z), sigmoid(s, z))));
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
    fn new(rule: &DeltaRule, head: usize, alpha: f32, beta: f32) -> Rates {
        // A smaller decay would only make denormals, which are slow.
        let power = (rule.a[head] * softplus(alpha + rule.dt_bias[head]) * LOG2_E).clamp(-60.0, f32::INFINITY);
        Rates { decay: power.exp2(), beta: 1.0 / (1.0 + (-beta).exp()) }
    }
}

#[inline(always)]
fn set_length<S: Simd>(s: S, out: &mut [f32], vector: &[f32], length: f32) {
    out.copy_from_slice(vector);
    scale(out, length / (squares(s, vector) + L2_EPSILON).sqrt());
}

/// Takes a strip of a state's columns through some tokens, and replaces their values, which are `stride` apart, with
/// their results. The pass that writes one token also reads what the state recalls for the next one's key.
#[inline(always)]
fn scan<S: Simd>(
    s: S,
    strip: &mut [f32],
    rates: &[Rates],
    [queries, keys]: [&[f32]; 2],
    values: &mut [f32],
    stride: usize,
) {
    let (width, zeros) = (STRIP_VECTORS * S::LANES, [s.splat(0.0); STRIP_VECTORS]);
    let (key_dim, mut recalled) = (strip.len() / width, zeros);
    for (line, key) in strip.chunks_exact(width).zip(keys) {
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
                recalled[v] = s.mul_add(state, s.splat(*next), recalled[v]);
            });
        }
        count!(v in STRIP_VECTORS => {
            s.set(&mut values[v * S::LANES..], result[v]);
        });
    }
}
