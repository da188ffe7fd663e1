//! Paged attention: storing keys and values, and sharing out the queries.
//!
//! A task takes one key-value head and a run of the queries that read it, so a page is read once for all of them.
//! When there are too few such tasks to keep every thread busy, long contexts are split and the parts merged.

mod cache;
mod flash;

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::region::{Region, Rows};
use super::rowwise::{add_scaled, normalize, rotate, scale};
use super::simd::Simd;
use super::{Cpu, Workspace};
use crate::batch::rows_of;
use crate::routing::softplus;
use crate::{Attention, Buffer, Chunk, DeviceError, KvType, Layout, PAGE_TOKENS};
pub(super) use cache::{Cache, Place, TILE};
use flash::{BLOCK_PAGES, Flash, Softmax};

/// The most queries in a task: enough to pay for bringing a block of pages into cache.
const TASK_QUERIES: usize = 96;
/// The tasks that each thread should have, for the threads to finish together.
const TASKS_PER_THREAD: usize = 4;

/// The padded widths of the widest key and value, and the bytes of the largest block of latent pages.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    key: usize,
    value: usize,
    latent: usize,
}

impl Sizes {
    pub fn of(layout: &Layout) -> Sizes {
        let most = |size: fn(&Attention) -> usize| layout.attention.iter().map(size).max().unwrap_or(0);
        Sizes {
            key: most(|layer| layer.key_dim.next_multiple_of(TILE)),
            value: most(|layer| layer.value_dim.next_multiple_of(TILE)),
            latent: most(|layer| if layer.latent { BLOCK_PAGES * layer.page_bytes(KvType::F16) } else { 0 }),
        }
    }

    /// What one thread's [`Scratch`] and its share of the [`Parts`] take.
    pub fn bytes_per_thread(self) -> usize {
        TASK_QUERIES * (self.key + (1 + TASKS_PER_THREAD) * (self.value + 2)) * size_of::<f32>() + self.latent
    }
}

pub(super) struct Scratch {
    queries: Region<f32>,
    sums: Region<f32>,
    transposed: Region<u8>,
}

impl Scratch {
    pub fn new(sizes: Sizes) -> Result<Scratch, DeviceError> {
        let (queries, sums) = (Region::new(TASK_QUERIES * sizes.key)?, Region::new(TASK_QUERIES * sizes.value)?);
        Ok(Scratch { queries, sums, transposed: Region::new(sizes.latent)? })
    }
}

/// The list of an operation's work, and the results of tasks that had only part of a context.
pub(super) struct Parts {
    spans: Vec<Span>,
    softmax: Region<Softmax>,
    sums: Region<f32>,
}

impl Parts {
    pub fn new(sizes: Sizes, threads: usize) -> Result<Parts, DeviceError> {
        let queries = threads * TASKS_PER_THREAD * TASK_QUERIES;
        Ok(Parts { spans: Vec::new(), softmax: Region::new(queries)?, sums: Region::new(queries * sizes.value)? })
    }

    /// Lists the work for one head; every head has the same.
    fn plan(&mut self, chunks: &[Chunk], attention: &Attention, threads: usize) {
        let group = attention.heads / attention.kv_heads;
        let whole = || {
            rows_of(chunks).enumerate().flat_map(move |(index, (chunk, rows))| {
                (0..rows.len() * group).step_by(TASK_QUERIES).map(move |first| {
                    let queries = first..(first + TASK_QUERIES).min(rows.len() * group);
                    let (first, last) = (chunk.start + first / group, chunk.start + (queries.end - 1) / group);
                    let pages = attention.first_visible(first) / PAGE_TOKENS..last / PAGE_TOKENS + 1;
                    Span { chunk: index, first_row: rows.start, queries, pages, part: None }
                })
            })
        };
        let work = |span: &Span| span.queries.len() * span.pages.len();
        let all_work = attention.kv_heads * whole().map(|span| work(&span)).sum::<usize>();
        let wanted = if threads > 1 { threads * TASKS_PER_THREAD } else { 1 };
        self.spans.clear();
        let mut next_part = 0;
        for span in whole() {
            let parts = (work(&span) * wanted / all_work).min(span.pages.len() / (2 * BLOCK_PAGES));
            if parts < 2 {
                self.spans.push(span);
                continue;
            }
            let edge = |part: usize| span.pages.start + span.pages.len() * part / parts;
            let part =
                |part: usize| Span { pages: edge(part)..edge(part + 1), part: Some(next_part + part), ..span.clone() };
            self.spans.extend((0..parts).map(part));
            next_part += parts;
        }
    }

    /// Where one head's task of a split span leaves its results.
    ///
    /// # Safety
    /// Nothing else uses the results of that part and head meanwhile.
    #[allow(clippy::mut_from_ref)]
    unsafe fn results(&self, span: &Span, head: usize, attention: &Attention) -> Option<(&mut [Softmax], &mut [f32])> {
        let first = (span.part? * attention.kv_heads + head) * TASK_QUERIES;
        let (end, width) = (first + span.queries.len(), attention.value_dim.next_multiple_of(TILE));
        // SAFETY: passed on to the caller.
        unsafe { Some((self.softmax.part(first..end), self.sums.part(first * width..end * width))) }
    }
}

/// Queries of one chunk, numbered by token and then by head within the group, and the pages that they attend to.
#[derive(Clone)]
struct Span {
    chunk: usize,
    /// The chunk's first row in the batch.
    first_row: usize,
    queries: Range<usize>,
    pages: Range<usize>,
    /// Numbers the spans that have only some of their queries' pages.
    part: Option<usize>,
}

impl Span {
    /// Each query's row in the batch, and its head.
    fn rows_and_heads(&self, attention: &Attention, kv_head: usize) -> impl Iterator<Item = (usize, usize)> {
        let group = attention.heads / attention.kv_heads;
        self.queries.clone().map(move |query| (self.first_row + query / group, kv_head * group + query % group))
    }
}

/// Copies a head into `out`, followed by zeros.
#[inline(always)]
fn pad(out: &mut [f32], row: &[f32], head: usize, dim: usize) {
    out[..dim].copy_from_slice(&row[head * dim..][..dim]);
    out[dim..].fill(0.0);
}

impl<S: Simd> Cpu<S> {
    pub(super) fn store_heads(&mut self, chunks: &[Chunk], cache: usize, keys: Buffer, values: Buffer) {
        let (s, cache, batch) = (self.s, &self.caches[cache], &self.batch);
        let (attention, keys, values) = (&cache.attention, &self.buffers[keys.0], &self.buffers[values.0]);
        let (turns, runs) = (batch.turns(&attention.rope), batch.rows().div_ceil(PAGE_TOKENS));
        self.pool.run(attention.kv_heads * runs, |task, Workspace { attention: scratch, .. }| {
            let (head, first) = (task / runs, task % runs * PAGE_TOKENS);
            let key = &mut scratch.queries[..attention.key_dim.next_multiple_of(TILE)];
            let value = &mut scratch.sums[..attention.value_dim.next_multiple_of(TILE)];
            vectorized!(s, {
                for row in first..batch.rows().min(first + PAGE_TOKENS) {
                    let (chunk, position) = batch.place(row);
                    let page = chunks[chunk].pages[attention.group][position / PAGE_TOKENS];
                    let place = Place { page, head, slot: position % PAGE_TOKENS };
                    pad(key, keys.row(row), head, attention.key_dim);
                    normalize(s, key, attention.key_norm.as_ref());
                    rotate(key, &attention.rope, turns.row(row));
                    // SAFETY: no two rows of a batch have the same place, and this task alone has this head of them.
                    unsafe {
                        cache.write(s, place, 0, key, !attention.latent);
                        if !attention.latent {
                            pad(value, values.row(row), head, attention.value_dim);
                            cache.write(s, place, key.len() / TILE, value, false);
                        }
                    }
                }
            })
        });
    }

    pub(super) fn attend_heads(
        &mut self,
        chunks: &[Chunk],
        cache: usize,
        queries: Buffer,
        gate: Option<Buffer>,
        out: Buffer,
    ) {
        assert!(out != queries && Some(out) != gate);
        let (s, cache, batch) = (self.s, &self.caches[cache], &self.batch);
        let attention = &cache.attention;
        self.buffers[out.0].width = attention.heads * attention.value_dim;
        self.parts.plan(chunks, attention, self.pool.threads());
        let (parts, input, turns) = (&self.parts, &self.buffers[queries.0], batch.turns(&attention.rope));
        let output = Finish { attention, gate: gate.map(|gate| &self.buffers[gate.0]), out: &self.buffers[out.0] };
        let (key_width, value_width) =
            (attention.key_dim.next_multiple_of(TILE), attention.value_dim.next_multiple_of(TILE));

        self.pool.run(attention.kv_heads * parts.spans.len(), |task, Workspace { attention: scratch, .. }| {
            let (kv_head, span) = (task / parts.spans.len(), &parts.spans[task % parts.spans.len()]);
            let (count, mut positions) = (span.queries.len(), [0; TASK_QUERIES]);
            let queries = &mut scratch.queries[..count * key_width];
            vectorized!(s, {
                for (index, (row, head)) in span.rows_and_heads(attention, kv_head).enumerate() {
                    let query = &mut queries[index * key_width..][..key_width];
                    positions[index] = batch.place(row).1;
                    pad(query, input.row(row), head, attention.key_dim);
                    normalize(s, query, attention.query_norm.as_ref());
                    rotate(query, &attention.rope, turns.row(row));
                    scale(query, attention.scale_at(positions[index]) * LOG2_E);
                }
            });
            let (table, pages) = (&chunks[span.chunk].pages[attention.group], span.pages.clone());
            let flash = Flash { cache, head: kv_head, table, pages, positions: &positions[..count], queries };
            // SAFETY: each part of each head is one task's.
            if let Some((softmax, sums)) = unsafe { parts.results(span, kv_head, attention) } {
                return flash.run(s, softmax, sums, &mut scratch.transposed);
            }
            let (softmax, sums) =
                (&mut [Softmax::EMPTY; TASK_QUERIES][..count], &mut scratch.sums[..count * value_width]);
            flash.run(s, softmax, sums, &mut scratch.transposed);
            // SAFETY: a span that is not split has its queries to itself.
            unsafe { output.write(s, span, kv_head, softmax, sums) };
        });

        for spans in parts.spans.chunk_by(|a, b| (a.chunk, a.queries.start) == (b.chunk, b.queries.start)) {
            for kv_head in 0..if spans.len() > 1 { attention.kv_heads } else { 0 } {
                // SAFETY: the tasks are over, and each part is taken once.
                let mut results = spans.iter().filter_map(|span| unsafe { parts.results(span, kv_head, attention) });
                let Some((softmax, sums)) = results.next() else { continue };
                for (other, other_sums) in results {
                    let rows = sums.chunks_mut(value_width).zip(other_sums.chunks(value_width));
                    for ((softmax, other), (sum, other_sum)) in softmax.iter_mut().zip(other).zip(rows) {
                        softmax.raise(other.peak, sum);
                        let factor = (other.peak - softmax.peak).exp2();
                        softmax.total += factor * other.total;
                        add_scaled(sum, factor, other_sum);
                    }
                }
                // SAFETY: the tasks are over.
                unsafe { output.write(s, &spans[0], kv_head, softmax, sums) };
            }
        }
    }
}

/// Turns finished sums into the operation's output.
struct Finish<'a> {
    attention: &'a Attention,
    gate: Option<&'a Rows>,
    out: &'a Rows,
}

impl Finish<'_> {
    /// # Safety
    /// Nothing else uses the output of these queries meanwhile.
    unsafe fn write<S: Simd>(&self, s: S, span: &Span, kv_head: usize, softmax: &[Softmax], sums: &[f32]) {
        let (dim, sums) = (self.attention.value_dim, sums.chunks(sums.len() / softmax.len()));
        vectorized!(s, {
            for ((row, head), (softmax, sum)) in
                span.rows_and_heads(self.attention, kv_head).zip(softmax.iter().zip(sums))
            {
                let sink =
                    self.attention.sinks.as_ref().map_or(0.0, |sinks| (sinks[head] * LOG2_E - softmax.peak).exp2());
                // SAFETY: passed on to the caller.
                let out = unsafe { self.out.part(row, head * dim..(head + 1) * dim) };
                out.copy_from_slice(&sum[..dim]);
                scale(out, 1.0 / (softmax.total + sink));
                match self.gate.map(|gate| gate.row(row)) {
                    Some(gate) if gate.len() == self.attention.heads => scale(out, softplus(gate[head])),
                    Some(gate) => {
                        out.iter_mut().zip(&gate[head * dim..]).for_each(|(out, gate)| *out *= softplus(*gate))
                    }
                    None => {}
                }
            }
        })
    }
}
