//! Runs many jobs on one model, on one thread of its own.
//!
//! An [`Engine`] takes a request's [`Job`]s and returns a stream of [`Event`]s. Behind it, the `worker` runs each `step`
//! that the `scheduler` plans. The scheduler gets pages from the `cache`, which is a `pool` for each group of layers,
//! with the [`PoolSizes`] of the plan, and a `prefix` tree over them. On that hang `snapshots` of recurrent state,
//! taken at a sequence's `stops`. Each job's `generation` turns logits into tokens, with the `sampler` and the
//! `constraint`, and those into events for its `outbox`. `speculation` adds drafts to a step. The model is behind the
//! trait in `forward`.

mod cache;
mod constraint;
mod dry;
mod filters;
mod forward;
mod generation;
mod job;
pub(crate) mod logits;
mod outbox;
mod pool;
mod pool_sizes;
mod prefix;
mod sampler;
mod sampling;
mod scheduler;
mod scout;
#[cfg(test)]
mod simulation;
mod snapshots;
mod speculation;
mod stats;
mod step;
mod stops;
#[cfg(test)]
mod tests;
mod worker;

use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::{io, thread};

use candor_kernels::Limits;
use candor_models::Model;
use candor_models::gguf::FileWatch;
use candor_models::tokenizer::Tokenizer;
use tokio::sync::watch;

pub(crate) use constraint::{Constraint, GrammarCompiler};
use forward::Forward;
pub(crate) use generation::least_token_bytes;
use generation::{Generation, TokenTable};
pub(crate) use job::{Branch, CacheScope, Event, FinishReason, Job, JobStats, Logprobs, ReasoningBudget};
pub(crate) use outbox::{Events, reply_limit};
pub(crate) use pool_sizes::PoolSizes;
pub(crate) use prefix::common_prefix;
pub(crate) use sampling::{SamplerKind, Sampling};
pub(crate) use speculation::{LONGEST_DRAFT, Speculation};
pub(crate) use stats::EngineStats;
use worker::{Submission, Worker};

use crate::allowance::Holding;
use crate::output::GRAMMAR_STACK_BYTES;

/// A handle to the engine thread, which ends when the last handle is dropped.
#[derive(Clone)]
pub(crate) struct Engine {
    inbox: mpsc::Sender<Submission>,
    /// What stopped the engine, once a model error or a panic has.
    fault: watch::Receiver<Option<String>>,
    stats: Arc<Mutex<EngineStats>>,
}

impl Engine {
    /// `model` must have been loaded from `files`, with the same pool sizes and limits.
    pub(crate) fn start(
        model: Model,
        files: FileWatch,
        tokenizer: Arc<Tokenizer>,
        pool_sizes: &PoolSizes,
        limits: Limits,
        prefill_beside_decodes: usize,
        speculation: Speculation,
    ) -> io::Result<Self> {
        Self::spawn(Worker::new((model, files), tokenizer, pool_sizes, limits, prefill_beside_decodes, speculation))
    }

    fn spawn<M, V>(worker: Worker<M, V>) -> io::Result<Self>
    where
        M: Forward + Send + 'static,
        V: TokenTable + Send + Sync + 'static,
    {
        let ((inbox, jobs), (report, fault)) = (mpsc::channel(), watch::channel(None));
        let engine = Self { inbox, fault, stats: worker.stats.clone() };
        let thread = thread::Builder::new().name("engine".into()).stack_size(GRAMMAR_STACK_BYTES);
        thread.spawn(move || worker.run(&jobs, &report))?;
        Ok(engine)
    }

    /// Queues a request's jobs. `holding` has what they take to begin with, and grows with their replies.
    pub(crate) fn submit(&self, jobs: Vec<Job>, holding: Holding) -> Events {
        let (sequences, events) = Generation::sequences(jobs, holding);
        // The thread keeps answering, even after a fault, for as long as a handle exists.
        _ = self.inbox.send(sequences);
        events
    }

    pub(crate) fn stats(&self) -> EngineStats {
        self.stats.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(crate) fn is_healthy(&self) -> bool {
        self.fault.borrow().is_none()
    }

    /// Waits for a fault, and describes it.
    pub(crate) async fn stopped(&self) -> String {
        let mut fault = self.fault.clone();
        fault.wait_for(Option::is_some).await.ok().and_then(|fault| fault.clone()).unwrap_or_default()
    }
}
