//! A stand-in model for the engine's tests. Its pages really hold what was written to them and its logits depend on
//! every entry in view, so a page or a state that is stale, shared wrongly or copied late changes the reply.

use std::ops::Range;
use std::sync::Arc;

use candor_kernels::{Chunk, Limits, PAGE_TOKENS};
use candor_models::{PagePolicy, Token};
use futures_util::FutureExt;

use super::cache::CacheCopy;
use super::generation::{Generation, TokenTable};
use super::worker::{Fault, Forward, Worker};
use super::{CacheScope, Event, Events, FinishReason, Job, JobStats, Logprobs, PoolSizes, Sampling};
use crate::allowance::{Allowance, Holding};
use crate::output::{OutputFormat, OutputOptions};

/// Tokens 0 to 6 print as `a` to `g`. The eighth logit is padding.
pub const END: Token = 6;
const WIDTH: usize = 8;

/// Tokens that make the model misbehave.
pub const NAN: Token = 100;
pub const ERROR: Token = 101;
pub const PANIC: Token = 102;

pub struct Letters;

impl TokenTable for Letters {
    fn size(&self) -> usize {
        WIDTH - 1
    }

    fn piece(&self, token: Token) -> &[u8] {
        &b"abcdefg"[token as usize..][..1]
    }

    fn end_tokens(&self) -> &[Token] {
        &[END]
    }
}

pub struct FakeModel {
    limits: Limits,
    /// Each group with its pages' contents.
    groups: Vec<(PagePolicy, Vec<u64>)>,
    /// The recurrent state in each slot: a hash of all the tokens that it has taken in.
    states: Vec<u64>,
    outputs: Vec<[f32; WIDTH]>,
    /// The start and length of each chunk of each forward pass.
    pub passes: Vec<Vec<(usize, usize)>>,
}

fn mix(a: u64, b: u64) -> u64 {
    (a.rotate_left(23) ^ b).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Where a token is kept, if its place in the table has a page. A page that cannot be rewound has only its last token.
fn cell(chunk: &Chunk, group: usize, policy: PagePolicy, position: usize) -> Option<usize> {
    let (index, slot) = (position / PAGE_TOKENS, if policy.rewinds { position % PAGE_TOKENS } else { 0 });
    (index + 1).is_multiple_of(policy.stride).then(|| chunk.block_tables[group][index].0 as usize * PAGE_TOKENS + slot)
}

impl FakeModel {
    fn view(&self, chunk: &Chunk, position: usize) -> u64 {
        self.groups.iter().enumerate().fold(1, |hash, (group, (policy, cells))| {
            let first = policy.window.map_or(0, |window| (position + 1).saturating_sub(window));
            // Later tokens of the batch may have changed the last page of a group that cannot be rewound.
            let end = if policy.rewinds { position + 1 } else { (position + 1) / PAGE_TOKENS * PAGE_TOKENS };
            let seen = (first..end).filter_map(|seen| cell(chunk, group, *policy, seen));
            seen.fold(hash, |hash, cell| mix(hash, cells[cell]))
        })
    }
}

impl Forward for FakeModel {
    fn copy(&mut self, copy: CacheCopy) -> Result<(), Fault> {
        match copy {
            CacheCopy::Page { group, from, to } => {
                let from = from.0 as usize * PAGE_TOKENS;
                self.groups[group].1.copy_within(from..from + PAGE_TOKENS, to.0 as usize * PAGE_TOKENS);
            }
            CacheCopy::State { from, to } => self.states[to.0] = self.states[from.0],
        }
        Ok(())
    }

    fn run(&mut self, chunks: &[Chunk]) -> Result<(), Fault> {
        assert!((1..=self.limits.sequences).contains(&chunks.len()));
        assert!(chunks.iter().all(|chunk| !chunk.tokens.is_empty()));
        let holds_once = |sequence| chunks.iter().filter(|chunk| chunk.sequence == sequence).count() == 1;
        assert!(chunks.iter().all(|chunk| chunk.sequence < self.limits.sequences && holds_once(chunk.sequence)));
        assert!(chunks.iter().map(|chunk| chunk.tokens.len()).sum::<usize>() <= self.limits.batch_tokens);
        self.passes.push(chunks.iter().map(|chunk| (chunk.start, chunk.tokens.len())).collect());
        for chunk in chunks {
            assert!(!chunk.tokens.contains(&PANIC));
            if chunk.tokens.contains(&ERROR) {
                return Err("the device is lost".into());
            }
            for (position, &token) in (chunk.start..).zip(chunk.tokens) {
                for (group, (policy, cells)) in self.groups.iter_mut().enumerate() {
                    // As in a deep model, an entry depends on those before it, even on those now out of view.
                    let before = position.checked_sub(1).filter(|_| policy.window != Some(1));
                    let before = before.and_then(|before| cell(chunk, group, *policy, before));
                    if let Some(cell) = cell(chunk, group, *policy, position) {
                        cells[cell] = mix(before.map_or(1, |before| cells[before]), u64::from(token));
                    }
                }
            }
        }
        self.outputs.clear();
        for chunk in chunks {
            let end = chunk.start + chunk.tokens.len();
            for (position, &token) in (chunk.start..).zip(chunk.tokens) {
                let state = &mut self.states[chunk.sequence];
                if self.limits.has_state() {
                    *state = mix(if position == 0 { 1 } else { *state }, u64::from(token));
                }
                if position < end - chunk.outputs {
                    continue;
                }
                let sees_all = mix(*state, self.view(chunk, position));
                let mut row = mix(sees_all, sees_all >> 32).to_le_bytes().map(|byte| f32::from(byte) / 64.0);
                if chunk.tokens.contains(&NAN) {
                    row[3] = f32::NAN;
                }
                self.outputs.push(row);
            }
        }
        Ok(())
    }

    fn rows(&mut self, outputs: Range<usize>) -> Result<&mut [f32], Fault> {
        assert!(outputs.len() <= self.limits.logit_rows);
        Ok(self.outputs[outputs].as_flattened_mut())
    }
}

pub fn limits(sequences: usize) -> Limits {
    Limits { batch_tokens: 512, logit_rows: 5, sequences, snapshots: 0 }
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
        let groups = pool_sizes.groups.iter().map(|group| (group.policy, vec![0; group.pages * PAGE_TOKENS])).collect();
        let states = vec![0; limits.state_slots()];
        let model = FakeModel { limits, groups, states, outputs: Vec::new(), passes: Vec::new() };
        Self(Worker::new(model, Arc::new(Letters), pool_sizes, limits, prefill_beside_decodes))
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
