//! Paged attention: storing keys and values, and attending to them.
//!
//! A task takes one key-value head and a run of the queries that read it, so a page is read once for all of them.
//! When there are too few such tasks to keep every thread busy, `split` shares out long contexts.

mod flash;
mod floats;
pub(super) mod scratch;
mod softmax;
pub(super) mod split;
mod words;

use std::f32::consts::LOG2_E;

use super::kv_cache::{CpuKvCache, KvSlot, TILE, spread};
use super::region::Activations;
use super::rowwise::{apply_gate, normalize, rotate, scale};
use super::simd::Simd;
use super::state::{CpuState, Workspace};
use crate::{Attention, Buffer, Chunk, GateActivation, PAGE_TOKENS};
use flash::FlashAttention;
use scratch::TASK_QUERIES;
use softmax::{OnlineSoftmax, merge};
use split::{QueryRun, SplitKv};

/// Copies a head into `out`, followed by zeros.
#[inline(always)]
fn pad(out: &mut [f32], row: &[f32], head: usize, dim: usize) {
    out[..dim].copy_from_slice(&row[head * dim..][..dim]);
    out[dim..].fill(0.0);
}

impl CpuState {
    pub(super) fn store_kv<S: Simd>(&mut self, s: S, cache: &CpuKvCache, keys: Buffer, values: Buffer) {
        let (spec, batch, keys, values) = (&cache.spec, &self.batch, &self.buffers[keys.0], &self.buffers[values.0]);
        assert!(spec.compressor.is_none());
        let (cos_sin, runs) = (self.rope.cos_sin(cache.rope_table), batch.rows().div_ceil(PAGE_TOKENS));
        self.workers.run(spec.kv_heads * runs, &|task, Workspace { attention: scratch, .. }| {
            let (head, first) = (task / runs, task % runs * PAGE_TOKENS);
            let key = &mut scratch.queries[..spec.key_dim.next_multiple_of(TILE)];
            let value = &mut scratch.sums[..spec.value_dim.next_multiple_of(TILE)];
            vectorized!(s, {
                for row in first..batch.rows().min(first + PAGE_TOKENS) {
                    let (chunk, position) = batch.place(row);
                    let at =
                        KvSlot { page: batch.page(spec.group, chunk, position), head, slot: position % PAGE_TOKENS };
                    pad(key, keys.row(row), head, spec.key_dim);
                    normalize(s, key, spec.key_norm.as_ref());
                    rotate(key, &spec.rope, cos_sin.row(row));
                    // SAFETY: the batch has checked that no two of its rows have the same slot, and this task alone has
                    // this head of them.
                    unsafe {
                        cache.write(s, at, key, true);
                        if !spec.latent {
                            pad(value, values.row(row), head, spec.value_dim);
                            normalize(s, value, spec.value_norm.as_ref());
                            cache.write(s, at, value, false);
                        }
                    }
                }
            })
        });
    }

    pub(super) fn attend<S: Simd>(
        &mut self,
        tier: S,
        split: &mut SplitKv,
        chunks: &[Chunk],
        (attention, cache): (&Attention, &CpuKvCache),
        (queries, gate): (Buffer, Option<(Buffer, GateActivation)>),
        out: Buffer,
    ) {
        assert!(out != queries && gate.is_none_or(|(gate, _)| gate != out));
        let (s, spec, batch) = (tier.floats(), &cache.spec, &self.batch);
        self.buffers[out.0].width = attention.heads * spec.value_dim;
        let (input, cos_sin) = (&self.buffers[queries.0], self.rope.cos_sin(cache.rope_table));
        let (gate, out) = (gate.map(|(gate, activation)| (&self.buffers[gate.0], activation)), &self.buffers[out.0]);
        let output = AttentionOutput { attention, value_dim: spec.value_dim, gate, out };
        let [key_width, value_width] = [spec.key_dim, spec.value_dim].map(|dim| dim.next_multiple_of(TILE));

        for wave in 0..split.plan(batch, attention.heads, spec, self.workers.threads()) {
            let (tasks, listed) = (split.list_attending(wave), &*split);
            self.workers.run(spec.kv_heads * tasks, &|task, Workspace { attention: scratch, .. }| {
                let (kv_head, (run, nth)) = (task / tasks, listed.task(task % tasks));
                let (count, mut positions) = (run.queries.len(), [0; TASK_QUERIES]);
                let queries = &mut scratch.queries[..count * key_width];
                vectorized!(s, {
                    for (index, (row, head)) in run.rows_and_heads(kv_head).enumerate() {
                        let query = &mut queries[index * key_width..][..key_width];
                        positions[index] = batch.place(row).1;
                        pad(query, input.row(row), head, spec.key_dim);
                        normalize(s, query, attention.query_norm.as_ref());
                        rotate(query, &spec.rope, cos_sin.row(row));
                        if cache.kv.spreads_keys(spec) {
                            spread(query);
                        }
                        scale(query, attention.scale_at(positions[index]) * LOG2_E);
                    }
                });
                let block_table = &chunks[run.chunk].block_tables[spec.group][..run.pages.end];
                let (positions, cap) = (&positions[..count], attention.logit_cap.map(|cap| cap * LOG2_E));
                let chunk_end = chunks[run.chunk].positions().end;
                let flash = FlashAttention { cache, kv_head, block_table, positions, chunk_end, queries, cap };
                if run.is_split() {
                    let pages = run.pages_of(listed.partitions_in(run, wave).start + nth);
                    // SAFETY: each partition of each head is one task's.
                    let (softmax, sums) = unsafe { listed.results(run, kv_head, Some(nth), value_width) };
                    return flash.run(tier, pages, softmax, sums, &mut scratch.block);
                }
                let [softmax, own] = &mut [[OnlineSoftmax::EMPTY; TASK_QUERIES]; 2];
                let (softmax, sums) = (&mut softmax[..count], &mut scratch.sums[..count * value_width]);
                let (own, own_sums) = (&mut own[..count], &mut scratch.partition_sums[..count * value_width]);
                sums.fill(0.0);
                for partition in run.partitions() {
                    flash.run(tier, run.pages_of(partition), own, own_sums, &mut scratch.block);
                    merge(s, (softmax, sums), (own, own_sums));
                }
                // SAFETY: a run that is not split has its queries to itself.
                unsafe { output.write(s, run, kv_head, softmax, sums) };
            });

            let (tasks, listed) = (split.list_merging(wave), &*split);
            self.workers.run(spec.kv_heads * tasks, &|task, _| {
                let (kv_head, (run, _)) = (task / tasks, listed.task(task % tasks));
                // SAFETY: this task alone has this head of the run, and takes each of its results once.
                let results = |nth| unsafe { listed.results(run, kv_head, nth, value_width) };
                let ((softmax, sums), partitions) = (results(None), listed.partitions_in(run, wave));
                if wave == 0 {
                    softmax.fill(OnlineSoftmax::EMPTY);
                    sums.fill(0.0);
                }
                for (own, own_sums) in (0..partitions.len()).map(|nth| results(Some(nth))) {
                    merge(s, (softmax, sums), (own, own_sums));
                }
                if partitions.end == run.partitions().end {
                    // SAFETY: as above.
                    unsafe { output.write(s, run, kv_head, softmax, sums) };
                }
            });
        }
    }
}

/// Turns finished sums into the operation's output.
struct AttentionOutput<'a> {
    attention: &'a Attention,
    value_dim: usize,
    gate: Option<(&'a Activations, GateActivation)>,
    out: &'a Activations,
}

impl AttentionOutput<'_> {
    /// # Safety
    /// Nothing else uses the output of these queries meanwhile.
    unsafe fn write<S: Simd>(&self, s: S, run: &QueryRun, kv_head: usize, softmax: &[OnlineSoftmax], sums: &[f32]) {
        let (dim, sums) = (self.value_dim, sums.chunks(sums.len() / softmax.len()));
        vectorized!(s, {
            for ((row, head), (softmax, sum)) in run.rows_and_heads(kv_head).zip(softmax.iter().zip(sums)) {
                let sink =
                    self.attention.sinks.as_ref().map_or(0.0, |sinks| (sinks[head] * LOG2_E - softmax.peak).exp2());
                // SAFETY: passed on to the caller.
                let out = unsafe { self.out.part(row, head * dim..(head + 1) * dim) };
                out.copy_from_slice(&sum[..dim]);
                scale(out, 1.0 / (softmax.total + sink));
                if let Some((gate, activation)) = self.gate {
                    let count = gate.width / self.attention.heads;
                    apply_gate(s, out, &gate.row(row)[head * count..][..count], activation);
                }
            }
        })
    }
}
