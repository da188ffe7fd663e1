//! The steps that generate text. A step is schedule, draft, compute, sample and commit.

use std::sync::{Arc, Mutex, PoisonError};

use candor_kernels::{Chunk, Limits};

use super::forward::{Fault, Forward, ModelRole};
use super::generation::{Generation, TokenTable};
use super::logits;
use super::pool_sizes::PoolSizes;
use super::scheduler::{Scheduler, Sequence};
use super::speculation::{Speculation, Speculator};
use super::stats::EngineStats;
use super::step::{ScheduledChunk, Step};
use super::thread::Stepper;

pub(super) struct Worker<M, V> {
    pub model: M,
    pub scheduler: Scheduler<Generation>,
    pub stats: Arc<Mutex<EngineStats>>,
    speculator: Speculator,
    vocabulary: Arc<V>,
    logit_rows: usize,
}

impl<M: Forward + Send + 'static, V: TokenTable + Send + Sync + 'static> Stepper for Worker<M, V> {
    type Work = Generation;

    fn scheduler(&mut self) -> &mut Scheduler<Generation> {
        &mut self.scheduler
    }

    fn advance(&mut self) -> Result<bool, Fault> {
        self.step()
    }

    fn fail(generation: &mut Generation, message: String) {
        generation.fail(message);
    }
}

impl<M: Forward, V: TokenTable> Worker<M, V> {
    pub fn new(
        model: M,
        vocabulary: Arc<V>,
        pool_sizes: &PoolSizes,
        limits: Limits,
        prefill_beside_decodes: usize,
        speculation: Speculation,
    ) -> Self {
        let scheduler = Scheduler::new(pool_sizes, limits, prefill_beside_decodes);
        let speculator = Speculator::new(speculation, limits, &model, vocabulary.size());
        let worker =
            Self { model, scheduler, stats: Arc::default(), speculator, vocabulary, logit_rows: limits.logit_rows };
        worker.publish(&[]);
        worker
    }

    /// Drops the jobs that are over, and runs one forward pass if any other can go on. Says whether it did.
    pub fn step(&mut self) -> Result<bool, Fault> {
        self.scheduler.retire(Generation::is_over);
        self.scheduler.sequences().for_each(|sequence| sequence.is_paused = !sequence.generation.make_room());
        let Step { copies, mut chunks } = self.scheduler.schedule();
        self.publish(&chunks);
        copies.into_iter().try_for_each(|copy| self.model.copy(copy))?;
        if chunks.is_empty() {
            return Ok(false);
        }
        self.speculator.draft(&mut self.model, &mut self.scheduler, &mut chunks)?;
        let start = self.model.now();
        let ends = self.compute(&chunks)?;
        let kept = self.sample(&chunks, &ends)?;
        self.keep(&chunks, &ends, &kept)?;
        self.speculator.note(&chunks, self.model.now() - start);
        for (work, kept) in chunks.iter().zip(kept) {
            self.speculator.follow(&mut self.model, &mut self.scheduler, work, kept)?;
            self.scheduler.commit(work, kept);
        }
        Ok(true)
    }

    /// Gives where each chunk's outputs end among the batch's.
    fn compute(&mut self, step: &[ScheduledChunk]) -> Result<Vec<usize>, Fault> {
        for work in step {
            self.scheduler.sequence(work).generation.computing(work.positions.start, work.drafts().len());
        }
        let mut chunks: Vec<Chunk> = step.iter().map(|work| self.scheduler.chunk(work)).collect();
        if self.speculator.reads_hidden_states() {
            chunks.iter_mut().for_each(|chunk| chunk.outputs = chunk.tokens.len());
        }
        self.model.run(ModelRole::Target, &chunks, &[])?;
        let next = |end: &mut usize, chunk: &Chunk| {
            *end += chunk.outputs;
            Some(*end)
        };
        Ok(chunks.iter().scan(0, next).collect())
    }

    fn publish(&self, work: &[ScheduledChunk]) {
        EngineStats::publish(&self.stats, &self.scheduler, work);
    }

    /// Adds the tokens that are drawn to their sequences, and gives how many of each chunk's positions are kept.
    fn sample(&mut self, step: &[ScheduledChunk], ends: &[usize]) -> Result<Vec<usize>, Fault> {
        let mut kept: Vec<_> = step.iter().map(|work| work.positions.len() - work.drafts().len()).collect();
        let outputs = |(index, (work, end)): (usize, (&ScheduledChunk, &usize))| {
            (end - work.outputs.len()..*end).zip(work.outputs.clone()).map(move |(output, at)| (output, index, at))
        };
        let outputs: Vec<_> = step.iter().zip(ends).enumerate().flat_map(outputs).collect();
        for batch in outputs.chunk_by(|a, b| a.0 + 1 == b.0).flat_map(|run| run.chunks(self.logit_rows)) {
            let rows = self.model.logits(ModelRole::Target, batch[0].0..batch[0].0 + batch.len())?;
            let width = rows.len() / batch.len();
            for (row, &(_, index, position)) in rows.chunks_exact_mut(width).zip(batch) {
                let (work, kept) = (&step[index], &mut kept[index]);
                let Sequence { tokens, generation, .. } = self.scheduler.sequence(work);
                if let Some(nth) = position.checked_sub(work.known) {
                    // A draft's row counts if that token was drawn, and the row before it counted.
                    let follows = work.positions.start + *kept == position && !generation.is_over();
                    if !follows || tokens.get(position) != Some(&work.drafts()[nth]) {
                        continue;
                    }
                    *kept += 1;
                    generation.count_accepted_draft();
                }
                if !logits::all_finite(row) {
                    let seen = position + 1;
                    generation.fail(format!(
                        "the model's logits after {seen} tokens are not finite; its weights may be damaged"
                    ));
                    *kept = 0;
                } else if generation.scores_after(position) {
                    generation.score(row, tokens[position + 1], &*self.vocabulary);
                } else {
                    let token = generation.sample(row, tokens, &*self.vocabulary);
                    tokens.extend(token);
                }
            }
        }
        step.iter().for_each(|work| self.scheduler.sequence(work).generation.send_scores());
        Ok(kept)
    }

    /// Hands the kept positions' hidden states to the speculator, and the accepted drafts to the model's state.
    fn keep(&mut self, step: &[ScheduledChunk], ends: &[usize], kept: &[usize]) -> Result<(), Fault> {
        let mut accepted = Vec::new();
        for ((work, end), &kept) in step.iter().zip(ends).zip(kept) {
            if self.speculator.reads_hidden_states() {
                let first = end - work.positions.len();
                self.speculator.read(&mut self.model, work, first..first + kept)?;
            }
            if let Some(count @ 1..) = (work.positions.start + kept).checked_sub(work.known) {
                accepted.push(Chunk {
                    tokens: &work.drafts()[..count],
                    start: work.known,
                    ..self.scheduler.whole(work)
                });
            }
        }
        let count: usize = accepted.iter().map(|chunk| chunk.tokens.len()).sum();
        self.stats.lock().unwrap_or_else(PoisonError::into_inner).decoded += count as u64;
        if count > 0 { self.model.accept_drafts(&accepted) } else { Ok(()) }
    }
}
