//! Runs many jobs on one model, on one thread of its own.
//!
//! An [`Engine`] takes a [`Job`] and returns a stream of [`Event`]s. Behind it, the `worker` runs the steps that the
//! `scheduler` plans. The scheduler gets pages from the `cache`, which is a `pool` for each group of layers, with the
//! [`PoolSizes`] of the plan, and a `prefix` tree over them. Each job's `generation` turns logits into tokens, with the
//! `sampler` and the `constraint`, and those into events.

mod cache;
mod constraint;
mod generation;
mod job;
mod logits;
mod pool;
mod pool_sizes;
mod prefix;
mod sampler;
mod scheduler;
#[cfg(test)]
mod simulation;
mod stats;
#[cfg(test)]
mod tests;
mod worker;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::{io, thread};

use candor_kernels::Limits;
use candor_models::Model;
use candor_models::tokenizer::Tokenizer;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

pub(crate) use constraint::{Constraint, GrammarCompiler};
use generation::TokenTable;
pub(crate) use job::{CacheScope, Event, FinishReason, Job, JobStats, Logprobs, Sampling};
pub(crate) use pool_sizes::PoolSizes;
pub(crate) use stats::EngineStats;
use worker::{Forward, Submission, Worker};

/// A handle to the engine thread, which ends when the last handle is dropped.
#[derive(Clone)]
pub(crate) struct Engine {
    inbox: mpsc::Sender<Submission>,
    healthy: Arc<AtomicBool>,
    stats: Arc<Mutex<EngineStats>>,
}

impl Engine {
    /// `model` must have been loaded with the same layout and limits.
    pub(crate) fn start(
        model: Model,
        tokenizer: Arc<Tokenizer>,
        pool_sizes: &PoolSizes,
        limits: Limits,
    ) -> io::Result<Self> {
        Self::spawn(Worker::new(model, tokenizer, pool_sizes, limits))
    }

    fn spawn<M, V>(worker: Worker<M, V>) -> io::Result<Self>
    where
        M: Forward + Send + 'static,
        V: TokenTable + Send + Sync + 'static,
    {
        let (inbox, jobs) = mpsc::channel();
        let engine = Self { inbox, healthy: Arc::new(AtomicBool::new(true)), stats: worker.stats.clone() };
        let healthy = engine.healthy.clone();
        thread::Builder::new().name("engine".into()).spawn(move || worker.run(&jobs, &healthy))?;
        Ok(engine)
    }

    /// Queues a job. Dropping the receiver cancels it.
    pub(crate) fn submit(&self, job: Job) -> UnboundedReceiver<Event> {
        let (events, receiver) = unbounded_channel();
        // The thread keeps answering, even after a fault, for as long as a handle exists.
        _ = self.inbox.send((job, events));
        receiver
    }

    pub(crate) fn stats(&self) -> EngineStats {
        self.stats.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// False once a model error or a panic has stopped the engine.
    pub(crate) fn is_healthy(&self) -> bool {
        self.healthy.load(Ordering::Acquire)
    }
}
