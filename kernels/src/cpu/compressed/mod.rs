//! DeepSeek-V4's compressed attention: the indexer's top-k of a token's entries, and attending to those and its window.
//!
//! Tokens see different entries, so the heads of one token are what share them. A lane works on a head, and an entry's
//! values are broadcast: entries are read as they lie, and the softmax never sums across lanes.

mod compressor;
pub(super) mod scratch;

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::kv_cache::CpuKvCache;
use super::region::Region;
use super::rowwise::{normalize, rotate, scale};
use super::simd::Simd;
use super::state::{CpuState, Workspace};
use crate::error::Result;
use crate::{Attention, BackendLayout, Buffer, Chunk, Indexer, KvCache, Limits, PageId};
use scratch::{BLOCK, HEADS, HeadLanes, Rank};

/// The fewest entries that are worth a thread of their own when a token's are scored.
const PART_ENTRIES: usize = 512;

fn rank(entry: usize, score: f32) -> Rank {
    // Adding zero makes both zeros equal.
    let bits = (score + 0.0).to_bits();
    u64::from(if bits >> 31 == 0 { !bits & 0x7fff_ffff } else { bits }) << 32 | entry as u64
}

/// Moves the best `top` ranks to the front, and counts them.
fn keep_best(ranks: &mut [Rank], top: usize) -> usize {
    if ranks.len() > top {
        ranks.select_nth_unstable(top);
    }
    top.min(ranks.len())
}

/// The same, and puts them in the order of their entries.
fn keep_best_in_order(ranks: &mut [Rank], top: usize) {
    keep_best(ranks, top);
    ranks[..top].sort_unstable_by_key(|rank| *rank as u32);
}

/// The entries that an indexer picked for each row, in the entries' order.
pub(super) struct TopEntries {
    ranks: Region<Rank>,
    top_k: usize,
    /// From one row's ranks to the next one's.
    stride: usize,
}

impl TopEntries {
    pub fn bytes(layout: &BackendLayout, limits: Limits, threads: usize) -> usize {
        limits.batch_tokens.max(threads) * layout.indexer_top_k * size_of::<Rank>()
    }

    pub fn new(layout: &BackendLayout, limits: Limits, threads: usize) -> Result<TopEntries> {
        let ranks = Region::new(TopEntries::bytes(layout, limits, threads) / size_of::<Rank>())?;
        Ok(TopEntries { ranks, top_k: 0, stride: 0 })
    }
}

/// Adds `a[m · across + k · along] · b[k]`, over every `k`, to each `out[m]`. `out` has a multiple of eight lines.
#[inline(never)]
fn multiply<S: Simd>(s: S, a: &[f32], [across, along]: [usize; 2], b: &[HeadLanes], out: &mut [HeadLanes]) {
    assert!(!b.is_empty() && (out.len() - 1) * across + (b.len() - 1) * along < a.len());
    vectorized!(s, {
        // Eight sums keep the multipliers busy.
        let (vectors, lines) = (HEADS / S::LANES, 8 * S::LANES / HEADS);
        for (tile, out) in out.chunks_exact_mut(lines).enumerate() {
            let mut sums = [s.splat(0.0); 8];
            for (index, sum) in sums.iter_mut().enumerate() {
                *sum = s.get(&out.as_flattened()[index * S::LANES..]);
            }
            for (k, b) in b.iter().enumerate() {
                for (index, sum) in sums.iter_mut().enumerate() {
                    // SAFETY: the greatest index was checked above.
                    let a = unsafe { *a.get_unchecked((tile * lines + index / vectors) * across + k * along) };
                    *sum = s.mul_add(s.splat(a), s.get(&b[index % vectors * S::LANES..]), *sum);
                }
            }
            for (index, sum) in sums.into_iter().enumerate() {
                s.set(&mut out.as_flattened_mut()[index * S::LANES..], sum);
            }
        }
    })
}

/// Fills `block` with as many of the cells as it holds, and counts them.
fn decode<S: Simd>(s: S, cells: &mut dyn Iterator<Item = (&CpuKvCache, (PageId, usize))>, block: &mut [f32]) -> usize {
    let rows = block.chunks_mut(block.len() / BLOCK).zip(cells);
    rows.map(|(row, (cache, (page, slot)))| vectorized!(s, cache.read_latent(s, page, slot, row))).count()
}

/// The products of a block's first `count` entries with one set of queries.
fn products<S: Simd>(s: S, block: &[f32], count: usize, queries: &[HeadLanes]) -> [HeadLanes; BLOCK] {
    let mut scores = [[0.0; HEADS]; BLOCK];
    multiply(s, block, [queries.len(), 1], queries, &mut scores[..count.next_multiple_of(8)]);
    scores
}

/// Normalizes, rotates and scales some of the queries at a position, into a lane each. Other lanes are zero.
fn lay_out<S: Simd>(
    s: S,
    (attention, cache): (&Attention, &KvCache),
    heads: &[f32],
    (position, cos_sin): (usize, &[f32]),
    room: &mut [f32],
    lines: &mut [HeadLanes],
) {
    lines.fill([0.0; HEADS]);
    for (lane, head) in heads.chunks(cache.key_dim).enumerate() {
        let query = &mut room[..head.len()];
        query.copy_from_slice(head);
        vectorized!(s, {
            normalize(s, query, attention.query_norm.as_ref());
            rotate(query, &cache.rope, cos_sin);
            scale(query, attention.scale_at(position) * LOG2_E);
        });
        lines.iter_mut().zip(query).for_each(|(line, value)| line[lane] = *value);
    }
}

/// Each head's running softmax, in powers of two.
struct LaneSoftmax {
    peaks: HeadLanes,
    totals: HeadLanes,
}

impl LaneSoftmax {
    /// Turns scores into weights, and rescales the sums of values so far to match.
    #[inline(always)]
    fn weigh<S: Simd>(&mut self, s: S, scores: &mut [HeadLanes], sums: &mut [HeadLanes]) {
        for at in (0..HEADS).step_by(S::LANES) {
            let mut peak = s.get(&self.peaks[at..]);
            for scores in scores.iter() {
                peak = s.max(s.get(&scores[at..]), peak);
            }
            let kept = s.exp2(s.sub(s.get(&self.peaks[at..]), peak));
            let mut total = s.mul(s.get(&self.totals[at..]), kept);
            for scores in scores.iter_mut() {
                let weight = s.exp2(s.sub(s.get(&scores[at..]), peak));
                total = s.add(total, weight);
                s.set(&mut scores[at..], weight);
            }
            for sums in sums.iter_mut() {
                let sum = s.mul(s.get(&sums[at..]), kept);
                s.set(&mut sums[at..], sum);
            }
            s.set(&mut self.peaks[at..], peak);
            s.set(&mut self.totals[at..], total);
        }
    }
}

impl CpuState {
    /// The lightning indexer. When there are more threads than rows, a row's entries are scored in parts.
    pub(super) fn index<S: Simd>(
        &mut self,
        s: S,
        picked: &mut TopEntries,
        chunks: &[Chunk],
        (indexer, keys): (&Indexer, &CpuKvCache),
        [queries, weights]: [Buffer; 2],
    ) {
        let (batch, spec, top) = (&self.batch, &keys.spec, indexer.top_k);
        let (queries, weights, dim) = (&self.buffers[queries.0], &self.buffers[weights.0], spec.key_dim);
        let (rows, cos_sin) = (batch.rows(), self.rope.cos_sin(keys.rope_table));
        let most = batch.chunks().iter().map(|chunk| chunk.positions().end / spec.ratio()).max().unwrap_or(0);
        let parts = (self.workers.threads() / rows.max(1)).min(most / PART_ENTRIES).max(1);
        (picked.top_k, picked.stride) = (top, parts * top);
        let ranks = &picked.ranks;
        self.workers.run(rows * parts, &|task, Workspace { compressed: scratch, row: room, .. }| {
            let (row, part, (chunk, position)) = (task / parts, task % parts, batch.place(task / parts));
            let (all, tables) = (spec.finished(position), chunks[chunk.chunk].block_tables);
            let Range { start, end } = all * part / parts..all * (part + 1) / parts;
            // SAFETY: each part of each row is one task's.
            let chosen = unsafe { ranks.part(task * top..(task + 1) * top) };
            chosen.fill(Rank::MAX);
            if all <= top {
                return chosen.iter_mut().zip(start..end).for_each(|(chosen, entry)| *chosen = rank(entry, 0.0));
            }
            for (heads, lines) in queries.row(row).chunks(HEADS * dim).zip(scratch.queries.chunks_mut(dim)) {
                lay_out(s, (&indexer.queries, spec), heads, (position, cos_sin.row(row)), room, lines);
            }
            let (block, mut kept) = (&mut scratch.block[..BLOCK * dim], 0);
            for first in (start..end).step_by(BLOCK) {
                let count = decode(s, &mut (first..end).map(|entry| (keys, spec.cell(tables, entry))), block);
                let mut scores = [0.0; BLOCK];
                for (weights, lines) in weights.row(row).chunks(HEADS).zip(scratch.queries.chunks(dim)) {
                    let (products, mut padded) = (products(s, block, count, lines), [0.0; HEADS]);
                    padded[..weights.len()].copy_from_slice(weights);
                    vectorized!(s, {
                        for (score, products) in scores.iter_mut().zip(&products) {
                            for at in (0..HEADS).step_by(S::LANES) {
                                *score +=
                                    s.sum(s.mul(s.max(s.splat(0.0), s.get(&products[at..])), s.get(&padded[at..])));
                            }
                        }
                    });
                }
                for (slot, (entry, score)) in scratch.ranks[kept..].iter_mut().zip((first..end).zip(scores)) {
                    *slot = rank(entry, score);
                }
                kept += count;
                if kept > 2 * top || first + count == end {
                    kept = keep_best(&mut scratch.ranks[..kept], top);
                }
            }
            chosen[..kept].copy_from_slice(&scratch.ranks[..kept]);
        });
        self.workers.run(rows, &|row, _| {
            // SAFETY: each row is one task's.
            let chosen = unsafe { ranks.part(row * parts * top..(row + 1) * parts * top) };
            keep_best_in_order(chosen, top);
        });
    }

    pub(super) fn attend_compressed<S: Simd>(
        &mut self,
        s: S,
        chunks: &[Chunk],
        (attention, window): (&Attention, &CpuKvCache),
        entries: Option<(&CpuKvCache, Option<&TopEntries>)>,
        x: Buffer,
        out: Buffer,
    ) {
        assert_ne!(x, out);
        self.buffers[out.0].width = self.buffers[x.0].width;
        let (batch, spec, [x, out]) = (&self.batch, &window.spec, [x, out].map(|buffer| &self.buffers[buffer.0]));
        let (dim, sets, cos_sin) =
            (spec.key_dim, attention.heads.div_ceil(HEADS), self.rope.cos_sin(window.rope_table));
        self.workers.run(batch.rows() * sets, &|task, Workspace { compressed: scratch, row: room, .. }| {
            let (row, heads) = (task / sets, task % sets * HEADS..attention.heads.min((task % sets + 1) * HEADS));
            let ((chunk, position), columns) = (batch.place(row), heads.start * dim..heads.end * dim);
            let (queries, sums) = (&mut scratch.queries[..dim], &mut scratch.sums[..dim]);
            lay_out(s, (attention, spec), &x.row(row)[columns.clone()], (position, cos_sin.row(row)), room, queries);

            let tables = chunks[chunk.chunk].block_tables;
            let tokens = (spec.first_visible(position)..=position).map(|at| (window, spec.cell(tables, at)));
            let entries = entries.into_iter().flat_map(|(entries, top)| {
                let entry = move |nth: usize| top.map_or(nth, |top| top.ranks[row * top.stride + nth] as u32 as usize);
                let seen = 0..entries.spec.finished(position).min(top.map_or(usize::MAX, |top| top.top_k));
                seen.map(move |nth| (entries, entries.spec.cell(tables, entry(nth))))
            });
            let (mut cells, block) = (tokens.chain(entries), &mut scratch.block[..BLOCK * dim]);

            // A sink is an entry that has no values.
            let mut softmax = LaneSoftmax { peaks: [-1e30; HEADS], totals: [1.0; HEADS] };
            for (peak, sink) in
                softmax.peaks.iter_mut().zip(attention.sinks.iter().flat_map(|sinks| &sinks[heads.clone()]))
            {
                *peak = sink * LOG2_E;
            }
            sums.fill([0.0; HEADS]);
            while let count @ 1.. = decode(s, &mut cells, block) {
                let weights = &mut products(s, block, count, queries)[..count];
                vectorized!(s, softmax.weigh(s, weights, sums));
                multiply(s, block, [1, dim], weights, sums);
            }

            let back = &mut room[..cos_sin.width];
            back.copy_from_slice(cos_sin.row(row));
            scale(&mut back[cos_sin.width / 2..], -1.0);
            // SAFETY: each set of heads of each row is one task's.
            for (lane, out) in unsafe { out.part(row, columns) }.chunks_mut(dim).enumerate() {
                let factor = 1.0 / softmax.totals[lane];
                out.iter_mut().zip(sums.iter()).for_each(|(out, sums)| *out = sums[lane] * factor);
                rotate(out, &spec.rope, back);
            }
        });
    }
}
