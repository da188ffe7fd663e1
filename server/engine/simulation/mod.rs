//! The engine on a stand-in model, stepped by hand, for its tests.

mod model;

use std::sync::Arc;

use candor_kernels::{Limits, PAGE_TOKENS};
use candor_models::{PagePolicy, Token};
use futures_util::FutureExt;

use super::generation::Generation;
use super::worker::Worker;
use super::{CacheScope, Event, Events, FinishReason, Job, JobStats, Logprobs, PoolSizes, Sampling, Speculation};
use crate::allowance::{Allowance, Holding};
use crate::output::{OutputFormat, OutputOptions};
use model::Letters;
pub use model::{Behaviour, END, ERROR, FakeModel, NAN, PANIC, PLAIN};

pub fn limits(sequences: usize) -> Limits {
    Limits { batch_tokens: 512, logit_rows: 5, sequences, snapshots: 0, draft_tokens: 0 }
}

/// A worker that a test steps by hand.
pub struct Simulation(pub Worker<FakeModel, Letters>);

impl Simulation {
    pub fn new(pool_tokens: usize, groups: &[PagePolicy], parallel: usize) -> Self {
        Self::with_snapshots(pool_tokens, groups, parallel, 0)
    }

    /// With any, the model has recurrent state.
    pub fn with_snapshots(pool_tokens: usize, groups: &[PagePolicy], parallel: usize, snapshots: usize) -> Self {
        let limits = Limits { snapshots, ..limits(parallel) };
        Self::with(&PoolSizes::new(pool_tokens.div_ceil(PAGE_TOKENS), groups.iter().copied(), limits), limits, 64)
    }

    pub fn with(pool_sizes: &PoolSizes, limits: Limits, prefill_beside_decodes: usize) -> Self {
        let model = FakeModel::new(pool_sizes, limits, PLAIN);
        Self::of(model, pool_sizes, limits, prefill_beside_decodes, Speculation::OFF)
    }

    pub fn of(
        model: FakeModel,
        pool_sizes: &PoolSizes,
        limits: Limits,
        beside: usize,
        speculation: Speculation,
    ) -> Self {
        Self(Worker::new(model, Arc::new(Letters), pool_sizes, limits, beside, speculation))
    }

    pub fn submit(&mut self, job: Job) -> Events {
        self.submit_all(vec![job], ample())
    }

    pub fn submit_all(&mut self, jobs: Vec<Job>, holding: Holding) -> Events {
        let (sequences, events) = Generation::sequences(jobs, holding);
        self.0.scheduler.add(sequences);
        events
    }

    /// Whether there was any work.
    pub fn step(&mut self) -> bool {
        let has_worked = self.0.step().unwrap();
        self.0.scheduler.audit();
        has_worked
    }

    /// Steps until every job has ended or is paused.
    pub fn drain(&mut self) {
        for _ in 0..20_000 {
            if !self.step() {
                return;
            }
        }
        panic!("the jobs do not finish");
    }

    pub fn complete(&mut self, job: Job) -> Outcome {
        let events = self.submit(job);
        self.drain();
        Outcome::read(events)
    }

    pub fn passes(&self) -> &[Vec<(usize, usize)>] {
        &self.0.model.passes
    }

    pub fn computed_tokens(&self) -> usize {
        self.passes().iter().flatten().map(|chunk| chunk.1).sum()
    }
}

pub fn ample() -> Holding {
    Allowance::new(1 << 30).holding()
}

/// The events that have been sent so far.
pub fn sent(events: &mut Events) -> Vec<(usize, Event)> {
    std::iter::from_fn(|| events.next().now_or_never().flatten()).collect()
}

/// A seeded job that generates exactly `max_tokens`.
pub fn job(prompt: &[Token], max_tokens: usize) -> Job {
    Job {
        prompt: prompt.to_vec(),
        branches: Vec::new(),
        window: usize::MAX,
        max_tokens,
        min_tokens: 0,
        sampling: Sampling { seed: Some(1), ..Sampling::default() },
        constraint: None,
        reasoning_budget: None,
        spelled: Arc::default(),
        format: OutputFormat::raw(OutputOptions::default()),
        stop: Vec::new(),
        ignore_eos: true,
        logprobs: Some(1),
        score_prompt: false,
        scope: Some(CacheScope::default()),
        stream: false,
    }
}

/// A finished job's events, put together.
#[derive(Debug, Default)]
pub struct Outcome {
    pub tokens: Vec<Token>,
    pub text: String,
    /// The prompt's and then the reply's.
    pub scores: Vec<Logprobs>,
    pub finish: Option<FinishReason>,
    pub stats: JobStats,
}

impl Outcome {
    pub fn read(mut events: Events) -> Self {
        let [outcome] = Self::of_each(sent(&mut events));
        assert!(matches!(events.next().now_or_never(), Some(None)));
        outcome
    }

    pub fn of_each<const N: usize>(events: Vec<(usize, Event)>) -> [Self; N] {
        let mut outcomes = [(); N].map(|()| Self::default());
        for (job, event) in events {
            let outcome = &mut outcomes[job];
            assert_eq!(outcome.finish, None);
            match event {
                Event::PromptScores(scores) => outcome.scores.extend(scores),
                Event::Token { token, delta, scored, .. } => {
                    outcome.tokens.push(token);
                    outcome.text += &delta.text;
                    outcome.scores.extend(scored);
                }
                Event::Done { delta, finish, stats, .. } => {
                    outcome.text += &delta.text;
                    (outcome.finish, outcome.stats) = (Some(finish), stats);
                }
                other => panic!("{other:?}"),
            }
        }
        for outcome in &outcomes {
            assert!(outcome.finish.is_some(), "a job has not finished");
            assert_eq!(outcome.stats.completion_tokens, outcome.tokens.len());
        }
        outcomes
    }
}
