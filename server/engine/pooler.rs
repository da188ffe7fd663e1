//! The steps that give embeddings and scores: schedule, compute, pool and commit. No token is drawn.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candor_kernels::Limits;
use candor_models::gguf::FileWatch;
use candor_models::{Embedder, Model, Token};
use tokio::sync::oneshot;

use super::forward::{Fault, Forward, ModelRole};
use super::job::CacheScope;
use super::scheduler::{Scheduler, Sequence};
use super::stats::EngineStats;
use super::step::{ScheduledChunk, Step};
use super::thread::Stepper;

/// Each input's vector or score, one after another, or why there are none. Dropping it cancels the request.
pub(crate) type PendingVectors = oneshot::Receiver<Result<Vec<f32>, String>>;

/// A request's results so far.
struct Collector {
    vectors: Vec<f32>,
    missing: usize,
    /// None once the request has its answer.
    answer: Option<oneshot::Sender<Result<Vec<f32>, String>>>,
}

/// One input on its way through the model.
pub(super) struct PooledInput {
    index: usize,
    /// Of its pooled hidden states so far.
    sum: Vec<f32>,
    is_done: bool,
    collector: Arc<Mutex<Collector>>,
}

impl PooledInput {
    /// The inputs are not empty, nor is any of them.
    pub fn sequences(
        inputs: Vec<Vec<Token>>,
        embedder: Embedder,
        scope: Option<CacheScope>,
    ) -> (Vec<Sequence<Self>>, PendingVectors) {
        let ((answer, pending), vectors) = (oneshot::channel(), vec![0.0; inputs.len() * embedder.dimensions]);
        let collector = Arc::new(Mutex::new(Collector { vectors, missing: inputs.len(), answer: Some(answer) }));
        let sequence = |(index, tokens): (usize, Vec<Token>)| Sequence {
            branches: Vec::new(),
            next_output: if embedder.bidirectional { 0 } else { embedder.pooled(tokens.len()).start },
            max_len: tokens.len(),
            // Only a decoder's reranking has prefixes to share: its instruction and the query.
            scope: scope.filter(|_| embedder.ranks() && !embedder.bidirectional),
            is_paused: false,
            generation: PooledInput { index, sum: Vec::new(), is_done: false, collector: Arc::clone(&collector) },
            tokens,
        };
        (inputs.into_iter().enumerate().map(sequence).collect(), pending)
    }

    fn collector(&self) -> MutexGuard<'_, Collector> {
        self.collector.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_over(&self) -> bool {
        self.is_done || self.collector().answer.as_ref().is_none_or(oneshot::Sender::is_closed)
    }

    fn fail(&self, message: String) {
        self.collector().answer.take().map(|answer| answer.send(Err(message)));
    }

    fn finish(&mut self, vector: &[f32]) {
        self.is_done = true;
        if !vector.iter().all(|value| value.is_finite()) {
            return self.fail(format!("the result for input {} is not finite; the weights may be damaged", self.index));
        }
        let mut collector = self.collector();
        collector.vectors[self.index * vector.len()..][..vector.len()].copy_from_slice(vector);
        collector.missing -= 1;
        if collector.missing == 0 {
            let vectors = std::mem::take(&mut collector.vectors);
            collector.answer.take().map(|answer| answer.send(Ok(vectors)));
        }
    }
}

pub(super) struct Pooler {
    pub model: (Model, FileWatch),
    pub embedder: Embedder,
    pub limits: Limits,
    pub scheduler: Scheduler<PooledInput>,
    pub stats: Arc<Mutex<EngineStats>>,
}

impl Stepper for Pooler {
    type Work = PooledInput;

    fn scheduler(&mut self) -> &mut Scheduler<PooledInput> {
        &mut self.scheduler
    }

    fn advance(&mut self) -> Result<bool, Fault> {
        self.scheduler.retire(PooledInput::is_over);
        let Step { copies, chunks } = self.scheduler.schedule();
        EngineStats::publish(&self.stats, &self.scheduler, &chunks);
        copies.into_iter().try_for_each(|copy| self.model.copy(copy))?;
        if chunks.is_empty() {
            return Ok(false);
        }
        self.model.run(
            ModelRole::Target,
            &Vec::from_iter(chunks.iter().map(|work| self.scheduler.chunk(work))),
            &[],
        )?;
        self.pool(&chunks)?;
        self.finish(&chunks)?;
        chunks.iter().for_each(|work| self.scheduler.commit(work, work.positions.len()));
        Ok(true)
    }

    fn fail(input: &mut PooledInput, message: String) {
        input.fail(message);
    }
}

impl Pooler {
    /// Adds the step's pooled hidden states to their inputs' sums.
    fn pool(&mut self, step: &[ScheduledChunk]) -> Result<(), Fault> {
        let (mut wanted, mut first) = (Vec::new(), 0);
        for work in step {
            let (pooled, outputs) = (self.embedder.pooled(work.known), work.outputs.clone().zip(first..));
            wanted.extend(outputs.filter(|(position, _)| pooled.contains(position)).map(|(_, row)| (row, work)));
            first += work.outputs.len();
        }
        let (width, mut rest) = (self.model.0.spec().hidden_size(), &wanted[..]);
        while let Some(&(start, _)) = rest.first() {
            let read;
            (read, rest) = rest.split_at(rest.partition_point(|(row, _)| *row < start + self.limits.logit_rows));
            let states = self.model.hidden_states(ModelRole::Target, start..read[read.len() - 1].0 + 1)?;
            for &(row, work) in read {
                let sum = &mut self.scheduler.sequence(work).generation.sum;
                sum.resize(width, 0.0);
                sum.iter_mut().zip(&states[(row - start) * width..]).for_each(|(sum, value)| *sum += value);
            }
        }
        Ok(())
    }

    /// Takes the inputs that the step has ended through the model's head.
    fn finish(&mut self, step: &[ScheduledChunk]) -> Result<(), Fault> {
        let (ended, mut vectors) = (|| step.iter().filter(|work| work.positions.end == work.known), Vec::new());
        for work in ended() {
            let count = self.embedder.pooled(work.known).len() as f32;
            vectors.extend(self.scheduler.sequence(work).generation.sum.iter().map(|sum| sum / count));
        }
        if !vectors.is_empty() {
            self.model.0.apply_head(&mut vectors)?;
            self.model.1.check()?;
        }
        let results = ended().zip(vectors.chunks(self.embedder.dimensions));
        results.for_each(|(work, vector)| self.scheduler.sequence(work).generation.finish(vector));
        Ok(())
    }
}
