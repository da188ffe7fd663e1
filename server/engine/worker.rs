//! The engine thread: it takes jobs in, and runs steps. A step is schedule, compute, sample and commit.

use std::error::Error;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use candor_kernels::{Chunk, Limits};
use candor_models::Model;
use candor_models::gguf::FileWatch;
use tokio::sync::watch;

use super::cache::CacheCopy;
use super::generation::{Generation, TokenTable};
use super::logits;
use super::pool_sizes::PoolSizes;
use super::scheduler::{Commit, Phase, ScheduledChunk, Scheduler, Sequence, Step};
use super::stats::EngineStats;

/// How often the engine looks again while every job is paused.
const PAUSE: Duration = Duration::from_millis(2);

/// The jobs of one request.
pub(super) type Submission = Vec<Sequence<Generation>>;

/// Something after which the model's state cannot be trusted.
pub(super) type Fault = Box<dyn Error>;

/// What the engine needs of a model.
pub(super) trait Forward {
    fn copy(&mut self, copy: CacheCopy) -> Result<(), Fault>;
    fn run(&mut self, chunks: &[Chunk]) -> Result<(), Fault>;
    /// One row for each of these outputs of the last run, which are numbered across its chunks.
    fn rows(&mut self, outputs: Range<usize>) -> Result<&mut [f32], Fault>;
}

/// The files are checked after they have been read, so no token comes of weights that changed meanwhile.
impl Forward for (Model, FileWatch) {
    fn copy(&mut self, copy: CacheCopy) -> Result<(), Fault> {
        Ok(match copy {
            CacheCopy::Page { group, from, to } => self.0.copy_page(group, from, to),
            CacheCopy::State { from, to } => self.0.copy_state(from, to),
        }?)
    }

    fn run(&mut self, chunks: &[Chunk]) -> Result<(), Fault> {
        let (model, files) = self;
        model.forward(chunks)?;
        Ok(files.check()?)
    }

    fn rows(&mut self, outputs: Range<usize>) -> Result<&mut [f32], Fault> {
        let (model, files) = self;
        let rows = model.logits(outputs)?;
        files.check()?;
        Ok(rows)
    }
}

pub(super) struct Worker<M, V> {
    pub model: M,
    pub scheduler: Scheduler<Generation>,
    pub stats: Arc<Mutex<EngineStats>>,
    vocabulary: Arc<V>,
    logit_rows: usize,
}

impl<M: Forward, V: TokenTable> Worker<M, V> {
    pub fn new(
        model: M,
        vocabulary: Arc<V>,
        pool_sizes: &PoolSizes,
        limits: Limits,
        prefill_beside_decodes: usize,
    ) -> Self {
        let scheduler = Scheduler::new(pool_sizes, limits, prefill_beside_decodes);
        let worker = Self { model, scheduler, stats: Arc::default(), vocabulary, logit_rows: limits.logit_rows };
        worker.publish(&[]);
        worker
    }

    /// Serves until every sender is gone. After a fault it fails every job, present and future, so that none hangs.
    pub fn run(mut self, inbox: &Receiver<Submission>, fault: &watch::Sender<Option<String>>) {
        let cause = match catch_unwind(AssertUnwindSafe(|| self.serve(inbox))) {
            Ok(Ok(())) => return,
            Ok(Err(fault)) => fault.to_string(),
            Err(_) => "an internal error, which the log describes".to_owned(),
        };
        let message = format!("the engine has stopped: {cause}");
        fault.send_replace(Some(message.clone()));
        self.scheduler.sequences().for_each(|sequence| sequence.generation.fail(message.clone()));
        drop(self);
        inbox.iter().flatten().for_each(|mut sequence| sequence.generation.fail(message.clone()));
    }

    fn serve(&mut self, inbox: &Receiver<Submission>) -> Result<(), Fault> {
        while let Ok(first) = inbox.recv() {
            self.scheduler.add(first);
            while !self.scheduler.is_idle() {
                inbox.try_iter().for_each(|submission| self.scheduler.add(submission));
                if !self.step()?
                    && let Ok(submission) = inbox.recv_timeout(PAUSE)
                {
                    self.scheduler.add(submission);
                }
            }
        }
        Ok(())
    }

    /// Drops the jobs that are over, and runs one forward pass if any other can go on. Says whether it did.
    pub fn step(&mut self) -> Result<bool, Fault> {
        self.scheduler.retire(Generation::is_over);
        self.scheduler.sequences().for_each(|sequence| sequence.is_paused = !sequence.generation.make_room());
        let step = self.scheduler.schedule();
        self.publish(&step.chunks);
        step.copies.iter().try_for_each(|copy| self.model.copy(*copy))?;
        if step.chunks.is_empty() {
            return Ok(false);
        }
        self.compute(&step)?;
        for (work, commit) in step.chunks.iter().zip(self.sample(&step)?) {
            self.scheduler.commit(work, commit);
        }
        Ok(true)
    }

    fn compute(&mut self, step: &Step) -> Result<(), Fault> {
        for work in &step.chunks {
            self.scheduler.sequence(work).generation.computing_from(work.positions.start);
        }
        let chunks: Vec<Chunk> = step.chunks.iter().map(|work| self.scheduler.chunk(work)).collect();
        self.model.run(&chunks)
    }

    /// Shows the present state, and counts the work that is about to run.
    fn publish(&self, work: &[ScheduledChunk]) {
        let mut stats = self.stats.lock().unwrap_or_else(PoisonError::into_inner);
        self.scheduler.describe(&mut stats);
        stats.steps += u64::from(!work.is_empty());
        stats.jobs_stepped += work.len() as u64;
        for work in work {
            match work.phase {
                Phase::Prefill => stats.prefilled += work.positions.len() as u64,
                Phase::Decode => stats.decoded += work.positions.len() as u64,
            }
        }
    }

    fn sample(&mut self, step: &Step) -> Result<Vec<Commit>, Fault> {
        let whole = |work: &ScheduledChunk| Commit { kept: work.positions.len(), accepted: Vec::new() };
        let mut commits: Vec<_> = step.chunks.iter().map(whole).collect();
        let numbered = step.chunks.iter().enumerate();
        let outputs: Vec<_> =
            numbered.flat_map(|(index, work)| work.outputs.clone().map(move |at| (index, at))).collect();
        for (first, batch) in (0..).step_by(self.logit_rows).zip(outputs.chunks(self.logit_rows)) {
            let rows = self.model.rows(first..first + batch.len())?;
            let width = rows.len() / batch.len();
            for (row, &(index, position)) in rows.chunks_exact_mut(width).zip(batch) {
                let (Sequence { tokens, generation, .. }, commit) =
                    (self.scheduler.sequence(&step.chunks[index]), &mut commits[index]);
                if !logits::all_finite(row) {
                    let seen = position + 1;
                    generation.fail(format!(
                        "the model's logits after {seen} tokens are not finite; its weights may be damaged"
                    ));
                    commit.kept = 0;
                } else if generation.scores_after(position) {
                    generation.score(row, tokens[position + 1], &*self.vocabulary);
                } else {
                    commit.accepted.extend(generation.sample(row, tokens, &*self.vocabulary));
                }
            }
        }
        step.chunks.iter().for_each(|work| self.scheduler.sequence(work).generation.send_scores());
        Ok(commits)
    }
}
