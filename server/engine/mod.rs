//! Runs many jobs on one model, on one thread of its own.
//!
//! An [`Engine`] takes a request's [`Job`]s and returns a stream of [`Event`]s. Behind it, the `worker` runs each `step`
//! that the `scheduler` plans. The scheduler gets pages from the `cache`, which is a `pool` for each group of layers,
//! with the [`PoolSizes`] of the plan, and a `prefix` tree over them. On that hang `snapshots` of recurrent state,
//! taken at a sequence's `stops`. Each job's `generation` turns logits into tokens, with the `sampler` and the
//! `constraint`, and those into events for its `outbox`. `speculation` adds drafts to a step. The model is behind the
//! trait in `forward`. For an embedder, the `pooler` takes the worker's place on the `thread`.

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
mod pooler;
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
mod thread;
mod worker;

use std::io;
use std::sync::{Arc, Mutex, PoisonError};

use candor_models::gguf::FileWatch;
use candor_models::tokenizer::Tokenizer;
use candor_models::{Embedder, Model, Token};

pub(crate) use constraint::{Constraint, GrammarCompiler};
use forward::Forward;
pub(crate) use generation::least_token_bytes;
use generation::{Generation, TokenTable};
pub(crate) use job::{Branch, CacheScope, Event, FinishReason, Job, JobStats, Logprobs, ReasoningBudget};
pub(crate) use outbox::{Events, reply_limit};
pub(crate) use pool_sizes::PoolSizes;
pub(crate) use pooler::PendingVectors;
use pooler::{PooledInput, Pooler};
pub(crate) use prefix::common_prefix;
pub(crate) use sampling::{SamplerKind, Sampling};
use scheduler::Scheduler;
pub(crate) use speculation::{LONGEST_DRAFT, Speculation};
pub(crate) use stats::EngineStats;
use thread::{FaultWatch, Inbox};
use worker::Worker;

use crate::allowance::Holding;
use crate::plan::Plan;

#[derive(Clone)]
enum Inboxes {
    Jobs(Inbox<Generation>),
    Inputs(Inbox<PooledInput>, Embedder),
}

/// A handle to the engine thread, which ends when the last handle is dropped.
#[derive(Clone)]
pub(crate) struct Engine {
    inbox: Inboxes,
    fault: FaultWatch,
    stats: Arc<Mutex<EngineStats>>,
}

impl Engine {
    /// `model` must have been loaded from `files`, as the plan says.
    pub(crate) fn start(
        model: Model,
        files: FileWatch,
        tokenizer: Arc<Tokenizer>,
        plan: &Plan,
        speculation: Speculation,
    ) -> io::Result<Self> {
        let &Plan { ref pool_sizes, limits, prefill_beside_decodes: beside, packed_tokens, .. } = plan;
        let Some(embedder) = model.spec().embedder() else {
            return Self::spawn(Worker::new((model, files), tokenizer, pool_sizes, limits, beside, speculation));
        };
        let (scheduler, stats) = (
            Scheduler::new(pool_sizes, limits, beside).packing_whole_prompts(packed_tokens),
            Arc::<Mutex<_>>::default(),
        );
        EngineStats::publish(&stats, &scheduler, &[]);
        let (inbox, fault) =
            thread::spawn(Pooler { model: (model, files), embedder, limits, scheduler, stats: Arc::clone(&stats) })?;
        Ok(Self { inbox: Inboxes::Inputs(inbox, embedder), fault, stats })
    }

    fn spawn<M, V>(worker: Worker<M, V>) -> io::Result<Self>
    where
        M: Forward + Send + 'static,
        V: TokenTable + Send + Sync + 'static,
    {
        let stats = Arc::clone(&worker.stats);
        thread::spawn(worker).map(|(inbox, fault)| Self { inbox: Inboxes::Jobs(inbox), fault, stats })
    }

    /// Queues a request's jobs. `holding` has what they take to begin with, and grows with their replies.
    pub(crate) fn submit(&self, jobs: Vec<Job>, holding: Holding) -> Events {
        let (sequences, events) = Generation::sequences(jobs, holding);
        // The thread keeps answering, even after a fault, for as long as a handle exists.
        if let Inboxes::Jobs(inbox) = &self.inbox {
            _ = inbox.send(sequences);
        }
        events
    }

    /// Queues an embedder's inputs. None is empty or longer than the window. None for a model that generates text.
    pub(crate) fn embed(&self, inputs: Vec<Vec<Token>>, scope: Option<CacheScope>) -> Option<PendingVectors> {
        let Inboxes::Inputs(inbox, embedder) = &self.inbox else { return None };
        let (sequences, vectors) = PooledInput::sequences(inputs, *embedder, scope);
        _ = inbox.send(sequences);
        Some(vectors)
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
