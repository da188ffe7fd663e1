//! Sharing out attention's work, with split-KV as in Flash-Decoding.
//!
//! A context is always cut into partitions at the same absolute positions. Each has a softmax of its own, and they are
//! merged from first to last. One task may do all of that, or each partition may be a task; the arithmetic is the same,
//! so a token's result depends neither on its batch nor on the number of threads.
//!
//! The results of partitions have a fixed amount of room, so a very long context is taken in several waves.

use std::ops::Range;

use super::scratch::{AttentionSizes, BLOCK_PAGES, TASK_QUERIES};
use super::softmax::OnlineSoftmax;
use crate::cpu::region::Region;
use crate::error::Result;
use crate::flat_batch::FlatBatch;
use crate::{BackendLayout, KvCache, Limits, PAGE_TOKENS};

/// 512 tokens: merging costs a query about as much as attending to a few more.
const PARTITION_PAGES: usize = 4 * BLOCK_PAGES;
/// The tasks that each thread should have, for the threads to finish together.
const TASKS_PER_THREAD: usize = 4;

/// Queries of one chunk, numbered by token and then by head within the group, and the pages that they attend to.
pub(super) struct QueryRun {
    /// The chunk's index among those that the batch began with, and its first row.
    pub chunk: usize,
    first_row: usize,
    /// The query heads for each key-value head.
    group: usize,
    pub queries: Range<usize>,
    pub pages: Range<usize>,
    /// If its partitions are tasks of their own: the queries of such runs before it, over all heads.
    split_after: Option<usize>,
    /// Its tasks among those that are to run, for any one head.
    tasks: Range<usize>,
}

impl QueryRun {
    /// Each query's row in the batch, and its head.
    pub fn rows_and_heads(&self, kv_head: usize) -> impl Iterator<Item = (usize, usize)> {
        self.queries.clone().map(move |at| (self.first_row + at / self.group, kv_head * self.group + at % self.group))
    }

    pub fn is_split(&self) -> bool {
        self.split_after.is_some()
    }

    pub fn partitions(&self) -> Range<usize> {
        self.pages.start / PARTITION_PAGES..self.pages.end.div_ceil(PARTITION_PAGES)
    }

    pub fn pages_of(&self, partition: usize) -> Range<usize> {
        self.pages.start.max(partition * PARTITION_PAGES)..self.pages.end.min((partition + 1) * PARTITION_PAGES)
    }

    fn partitions_in(&self, wave: usize, per_wave: usize) -> Range<usize> {
        let Range { start, end } = self.partitions();
        end.min(start + wave * per_wave)..end.min(start + (wave + 1) * per_wave)
    }
}

/// The list of an operation's work, and the results of partitions that were tasks of their own.
pub(crate) struct SplitKv {
    runs: Vec<QueryRun>,
    /// The most partitions of a run in one wave.
    per_wave: usize,
    softmax: Region<OnlineSoftmax>,
    sums: Region<f32>,
}

/// The most runs in a batch, and the results that there is room for.
fn capacities(layout: &BackendLayout, limits: Limits, threads: usize) -> (usize, usize) {
    let runs = limits.batch_tokens * layout.heads / TASK_QUERIES + limits.sequences.min(limits.batch_tokens);
    (runs, threads * TASKS_PER_THREAD * TASK_QUERIES)
}

impl SplitKv {
    pub fn bytes(layout: &BackendLayout, limits: Limits, threads: usize) -> usize {
        let (runs, results) = capacities(layout, limits, threads);
        let result = size_of::<OnlineSoftmax>() + AttentionSizes::of(layout).value * size_of::<f32>();
        runs * size_of::<QueryRun>() + results * result
    }

    pub fn new(layout: &BackendLayout, limits: Limits, threads: usize) -> Result<SplitKv> {
        let (runs, results) = capacities(layout, limits, threads);
        let (softmax, sums) = (Region::new(results)?, Region::new(results * AttentionSizes::of(layout).value)?);
        Ok(SplitKv { runs: Vec::with_capacity(runs), per_wave: 0, softmax, sums })
    }

    /// Lists the work for one head, as every head has the same, and counts the waves.
    pub(super) fn plan(&mut self, batch: &FlatBatch, heads: usize, cache: &KvCache, threads: usize) -> usize {
        let group = heads / cache.kv_heads;
        self.runs.clear();
        for chunk in batch.chunks() {
            for first in (0..chunk.rows.len() * group).step_by(TASK_QUERIES) {
                let queries = first..(first + TASK_QUERIES).min(chunk.rows.len() * group);
                let (oldest, newest) = (chunk.start + first / group, chunk.start + (queries.end - 1) / group);
                let end = cache.visible_end(newest, chunk.positions().end);
                let pages = cache.first_visible(oldest) / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS);
                let (chunk, first_row) = (chunk.chunk, chunk.rows.start);
                self.runs.push(QueryRun { chunk, first_row, group, queries, pages, split_after: None, tasks: 0..0 });
            }
        }
        let work = |run: &QueryRun| run.queries.len() * run.pages.len();
        let all_work = cache.kv_heads * self.runs.iter().map(work).sum::<usize>();
        let wanted = if threads > 1 { threads * TASKS_PER_THREAD } else { 1 };
        let (mut queries, mut longest) = (0, 1);
        for run in self.runs.iter_mut().filter(|run| work(run) * wanted >= 2 * all_work && run.partitions().len() > 1) {
            run.split_after = Some(queries);
            queries += cache.kv_heads * run.queries.len();
            longest = longest.max(run.partitions().len());
        }
        // A split run has two tasks' worth of the work, so there is room for its total and for one partition at least.
        self.per_wave = longest.min(self.softmax.len() / queries.max(1) - 1);
        longest.div_ceil(self.per_wave)
    }

    /// The partitions of a split run that a wave takes.
    pub(super) fn partitions_in(&self, run: &QueryRun, wave: usize) -> Range<usize> {
        run.partitions_in(wave, self.per_wave)
    }

    /// Lists a wave's tasks for one head, and counts them. Runs that are not split go with the first wave.
    pub(super) fn list_attending(&mut self, wave: usize) -> usize {
        self.list(wave, |split, partitions| if split { partitions } else { usize::from(wave == 0) })
    }

    /// The same for the tasks that merge a wave's partitions: one for each run.
    pub(super) fn list_merging(&mut self, wave: usize) -> usize {
        self.list(wave, |split, partitions| usize::from(split && partitions > 0))
    }

    fn list(&mut self, wave: usize, count: impl Fn(bool, usize) -> usize) -> usize {
        let mut next = 0;
        for run in &mut self.runs {
            run.tasks = next..next + count(run.is_split(), run.partitions_in(wave, self.per_wave).len());
            next = run.tasks.end;
        }
        next
    }

    /// The run of a listed task, and which of the run's tasks it is.
    pub(super) fn task(&self, task: usize) -> (&QueryRun, usize) {
        let run = &self.runs[self.runs.partition_point(|run| run.tasks.end <= task)];
        (run, task - run.tasks.start)
    }

    /// Where one head of a split run has the results of the wave's `nth` partition or, with none, their total so far.
    /// Sums are `width` apart.
    ///
    /// # Safety
    /// Nothing else uses those results meanwhile.
    #[allow(clippy::mut_from_ref)]
    pub(super) unsafe fn results(
        &self,
        run: &QueryRun,
        kv_head: usize,
        nth: Option<usize>,
        width: usize,
    ) -> (&mut [OnlineSoftmax], &mut [f32]) {
        let (before, count) = (run.split_after.expect("the run is split"), run.queries.len());
        let first = (before + kv_head * count) * (1 + self.per_wave) + nth.map_or(0, |nth| 1 + nth) * count;
        // SAFETY: passed on to the caller.
        unsafe { (self.softmax.part(first..first + count), self.sums.part(first * width..(first + count) * width)) }
    }
}
