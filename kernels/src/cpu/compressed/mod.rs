//! Compressed attention: choosing each token's entries, and attending to those and to its window.
//!
//! Tokens see different entries, so the heads of one token are what share them. A lane works on a head, and an entry's
//! values are broadcast: entries are read as they lie, and the softmax never sums across lanes.

mod pooling;

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::attention::Cache;
use super::region::Region;
use super::rowwise::{normalize, rotate, scale};
use super::simd::Simd;
use super::{Cpu, Workspace};
use crate::{Attention, Buffer, Chunk, DeviceError, KvType, Layout, PAGE_TOKENS, PageId};
pub(super) use pooling::Pooled;

/// The heads that are worked on together.
const HEADS: usize = 16;
/// The entries that are decoded together.
const BLOCK: usize = 32;
/// The fewest entries that are worth a thread of their own when a token's are scored.
const PART_ENTRIES: usize = 512;

/// A value for each head.
type Line = [f32; HEADS];

/// An entry and its score, as a number that is less for the better of two.
type Rank = u64;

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

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    /// Of the widest entry.
    dim: usize,
    /// The lines of a token's queries: of all of an indexer's heads, or of one set of attention's.
    queries: usize,
    top: usize,
    /// What rounding the pools of entries up to packed pages may add.
    packing_bytes: usize,
}

impl Sizes {
    pub fn of(layout: &Layout) -> Sizes {
        let poolings = || layout.attention.iter().flat_map(Attention::poolings).map(|pooling| &pooling.attention);
        let latent = layout.attention.iter().filter(|layer| layer.latent);
        let dim = latent.chain(poolings()).map(|layer| layer.key_dim).max().unwrap_or(0);
        let indexers = || layout.attention.iter().filter_map(Attention::indexer);
        let lines =
            indexers().map(|indexer| indexer.keys.attention.heads.div_ceil(HEADS) * indexer.keys.attention.key_dim);
        Sizes {
            dim,
            queries: lines.fold(dim, usize::max),
            top: indexers().map(|indexer| indexer.top).max().unwrap_or(0),
            packing_bytes: poolings().map(|entries| entries.page_bytes(KvType::F16)).sum(),
        }
    }

    /// The ranks of a batch's choices.
    pub fn choices(self, tokens: usize, threads: usize) -> usize {
        tokens.max(threads) * self.top
    }

    pub fn bytes(self, tokens: usize, threads: usize) -> usize {
        let own = (self.queries + self.dim) * size_of::<Line>() + BLOCK * self.dim * size_of::<f32>();
        let ranks = self.choices(tokens, threads) + threads * (2 * self.top + BLOCK);
        self.packing_bytes + threads * own + ranks * size_of::<Rank>()
    }
}

pub(super) struct Scratch {
    queries: Region<Line>,
    sums: Region<Line>,
    block: Region<f32>,
    ranks: Region<Rank>,
}

impl Scratch {
    pub fn new(Sizes { dim, queries, top, .. }: Sizes) -> Result<Scratch, DeviceError> {
        let (block, ranks) = (Region::new(BLOCK * dim)?, Region::new(2 * top + BLOCK)?);
        Ok(Scratch { queries: Region::new(queries)?, sums: Region::new(dim)?, block, ranks })
    }
}

/// Adds `a[m · across + k · along] · b[k]`, over every `k`, to each `out[m]`. `out` has a multiple of eight lines.
#[inline(never)]
fn multiply<S: Simd>(s: S, a: &[f32], [across, along]: [usize; 2], b: &[Line], out: &mut [Line]) {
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
fn decode<S: Simd>(s: S, cells: &mut dyn Iterator<Item = (&Cache, (PageId, usize))>, block: &mut [f32]) -> usize {
    let rows = block.chunks_mut(block.len() / BLOCK).zip(cells);
    rows.map(|(row, (cache, (page, slot)))| vectorized!(s, cache.read_latent(s, page, slot, row))).count()
}

/// The products of a block's first `count` entries with one set of queries.
fn products<S: Simd>(s: S, block: &[f32], count: usize, queries: &[Line]) -> [Line; BLOCK] {
    let mut scores = [[0.0; HEADS]; BLOCK];
    multiply(s, block, [queries.len(), 1], queries, &mut scores[..count.next_multiple_of(8)]);
    scores
}

/// Normalizes, rotates and scales some of a token's queries, into a lane each. Other lanes are zero.
fn lay_out<S: Simd>(s: S, layer: &Attention, heads: &[f32], turns: &[f32], room: &mut [f32], lines: &mut [Line]) {
    lines.fill([0.0; HEADS]);
    for (lane, head) in heads.chunks(layer.key_dim).enumerate() {
        let query = &mut room[..head.len()];
        query.copy_from_slice(head);
        vectorized!(s, {
            normalize(s, query, layer.query_norm.as_ref());
            rotate(query, &layer.rope, turns);
            scale(query, layer.scale * LOG2_E);
        });
        lines.iter_mut().zip(query).for_each(|(line, value)| line[lane] = *value);
    }
}

/// Each head's running softmax, in powers of two.
struct Softmax {
    peaks: Line,
    totals: Line,
}

impl Softmax {
    /// Turns scores into weights, and rescales the sums of values so far to match.
    #[inline(always)]
    fn weigh<S: Simd>(&mut self, s: S, scores: &mut [Line], sums: &mut [Line]) {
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

impl<S: Simd> Cpu<S> {
    /// Leaves the ranks of each row's best entries in `choices`, in the entries' order, and gives the distance between
    /// two rows' there. When there are more threads than rows, a row's entries are scored in parts.
    fn choose_entries(&mut self, chunks: &[Chunk], cache: usize, [queries, weights]: [Buffer; 2]) -> usize {
        let (s, batch, choices, layer) = (self.s, &self.batch, &self.choices, &self.caches[cache].attention);
        let (Pooled { pooling, entries: keys, .. }, top) =
            (&self.pooled[cache][1], layer.indexer().map_or(0, |indexer| indexer.top));
        let (queries, weights, dim) = (&self.buffers[queries.0], &self.buffers[weights.0], pooling.attention.key_dim);
        let (rows, turns) = (batch.rows(), batch.turns(&layer.rope));
        let most = chunks.iter().map(|chunk| chunk.positions().end / pooling.ratio).max().unwrap_or(0);
        let parts = (self.pool.threads() / rows).min(most / PART_ENTRIES).max(1);
        self.pool.run(rows * parts, |task, Workspace { compressed: scratch, row: room, .. }| {
            let (row, part, (chunk, position)) = (task / parts, task % parts, batch.place(task / parts));
            let all = pooling.finished(position);
            let Range { start, end } = all * part / parts..all * (part + 1) / parts;
            // SAFETY: each part of each row is one task's.
            let chosen = unsafe { choices.part(task * top..(task + 1) * top) };
            chosen.fill(Rank::MAX);
            if all <= top {
                return chosen.iter_mut().zip(start..end).for_each(|(chosen, entry)| *chosen = rank(entry, 0.0));
            }
            for (heads, lines) in queries.row(row).chunks(HEADS * dim).zip(scratch.queries.chunks_mut(dim)) {
                lay_out(s, &pooling.attention, heads, turns.row(row), room, lines);
            }
            let (block, mut kept) = (&mut scratch.block[..BLOCK * dim], 0);
            for first in (start..end).step_by(BLOCK) {
                let count =
                    decode(s, &mut (first..end).map(|entry| (keys, pooling.cell(&chunks[chunk], entry))), block);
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
        self.pool.run(rows, |row, _| {
            // SAFETY: each row is one task's.
            let chosen = unsafe { choices.part(row * parts * top..(row + 1) * parts * top) };
            keep_best(chosen, top);
            chosen[..top].sort_unstable_by_key(|rank| *rank as u32);
        });
        parts * top
    }

    pub(super) fn attend_entries(
        &mut self,
        chunks: &[Chunk],
        cache: usize,
        x: Buffer,
        index: [Buffer; 2],
        out: Buffer,
    ) {
        assert_ne!(x, out);
        let top = self.caches[cache].attention.indexer().map(|indexer| indexer.top);
        let spread = top.map_or(0, |_| self.choose_entries(chunks, cache, index));
        self.buffers[out.0].width = self.buffers[x.0].width;
        let (s, batch, choices, window) = (self.s, &self.batch, &self.choices, &self.caches[cache]);
        let (layer, pooled) = (&window.attention, self.pooled[cache].first());
        let [x, out] = [x, out].map(|buffer| &self.buffers[buffer.0]);
        let (dim, sets, turns) = (layer.key_dim, layer.heads.div_ceil(HEADS), batch.turns(&layer.rope));
        self.pool.run(batch.rows() * sets, |task, Workspace { compressed: scratch, row: room, .. }| {
            let (row, heads) = (task / sets, task % sets * HEADS..layer.heads.min((task % sets + 1) * HEADS));
            let ((chunk, position), columns) = (batch.place(row), heads.start * dim..heads.end * dim);
            let (chunk, queries, sums) = (&chunks[chunk], &mut scratch.queries[..dim], &mut scratch.sums[..dim]);
            lay_out(s, layer, &x.row(row)[columns.clone()], turns.row(row), room, queries);

            let tokens = (layer.first_visible(position)..=position)
                .map(|at| (window, (chunk.pages[layer.group][at / PAGE_TOKENS], at % PAGE_TOKENS)));
            let entries = pooled.into_iter().flat_map(|Pooled { pooling, entries, .. }| {
                let entry = move |nth: usize| top.map_or(nth, |_| choices[row * spread + nth] as u32 as usize);
                let seen = 0..pooling.finished(position).min(top.unwrap_or(usize::MAX));
                seen.map(move |nth| (entries, pooling.cell(chunk, entry(nth))))
            });
            let (mut cells, block) = (tokens.chain(entries), &mut scratch.block[..BLOCK * dim]);

            // A sink is an entry that has no values.
            let mut softmax = Softmax { peaks: [-1e30; HEADS], totals: [1.0; HEADS] };
            for (peak, sink) in softmax.peaks.iter_mut().zip(layer.sinks.iter().flat_map(|sinks| &sinks[heads.clone()]))
            {
                *peak = sink * LOG2_E;
            }
            sums.fill([0.0; HEADS]);
            while let count @ 1.. = decode(s, &mut cells, block) {
                let weights = &mut products(s, block, count, queries)[..count];
                vectorized!(s, softmax.weigh(s, weights, sums));
                multiply(s, block, [1, dim], weights, sums);
            }

            let back = &mut room[..turns.width];
            back.copy_from_slice(turns.row(row));
            scale(&mut back[turns.width / 2..], -1.0);
            // SAFETY: each set of heads of each row is one task's.
            for (lane, out) in unsafe { out.part(row, columns) }.chunks_mut(dim).enumerate() {
                let factor = 1.0 / softmax.totals[lane];
                out.iter_mut().zip(sums.iter()).for_each(|(out, sums)| *out = sums[lane] * factor);
                rotate(out, &layer.rope, back);
            }
        });
    }
}
