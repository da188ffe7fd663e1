//! Decides what each forward pass computes. It is a pure state machine: no model, clock or channel.
//!
//! Requests start in order of arrival, once there are pages for all that they already have. Each step decodes one
//! token for every sequence that can, then fills up with prefill. When a sequence needs a page and none is free or
//! cached, the youngest goes back to the queue, and later resumes from whatever the cache has kept of it. The oldest
//! is never preempted and always advances, so every request finishes.

use std::collections::VecDeque;
use std::ops::Range;

use candor_kernels::{Chunk, Limits, PAGE_TOKENS};
use candor_models::Token;

use super::cache::{Cache, Lease, PageCopy};
use super::job::CacheScope;
use super::layout::Layout;
use super::load::Load;
use super::prefix::common_prefix;

/// Prefill tokens in a step that others are waiting on for their next token.
const PREFILL_BESIDE_DECODES: usize = 64;

/// A request starts only if everyone then has room to generate this many tokens, so that it is not preempted at once.
const HEADROOM: usize = 64;

/// A request as the scheduler sees it. `R` is whatever the caller keeps with it.
pub(super) struct Sequence<R> {
    /// The prompt, and then the reply so far.
    pub tokens: Vec<Token>,
    /// The first position whose logits are still needed. The cache cannot stand in for it or any later one.
    pub next_output: usize,
    /// The most tokens that it can come to have. The pools hold at least this many.
    pub max_len: usize,
    /// None bypasses the prefix cache.
    pub scope: Option<CacheScope>,
    pub reply: R,
}

impl<R> Sequence<R> {
    fn reusable(&self) -> &[Token] {
        if self.scope.is_some() { &self.tokens[..self.next_output] } else { &[] }
    }

    fn goal(&self) -> usize {
        self.max_len.min(self.tokens.len() + HEADROOM)
    }
}

struct Waiting<R> {
    arrival: u64,
    sequence: Sequence<R>,
}

struct Running<R> {
    arrival: u64,
    sequence: Sequence<R>,
    /// Its [`Chunk::sequence`], which no other running sequence has.
    id: usize,
    lease: Lease,
    /// Whether it has yet to compute the tokens that it started with.
    starting: bool,
}

impl<R> Running<R> {
    fn pending(&self) -> usize {
        self.sequence.tokens.len() - self.lease.computed()
    }
}

/// One sequence's part of a step.
#[derive(Debug)]
pub(super) struct Work {
    slot: usize,
    /// The positions to compute.
    pub positions: Range<usize>,
    /// The trailing ones whose logits are needed.
    pub outputs: Range<usize>,
}

/// Page copies, and then one forward pass.
#[derive(Debug)]
pub(super) struct Step {
    pub copies: Vec<PageCopy>,
    pub work: Vec<Work>,
}

pub(super) struct Scheduler<R> {
    limits: Limits,
    cache: Cache,
    /// Both are in order of arrival.
    waiting: VecDeque<Waiting<R>>,
    running: Vec<Running<R>>,
    arrivals: u64,
}

impl<R> Scheduler<R> {
    pub fn new(layout: &Layout, limits: Limits) -> Self {
        Self { limits, cache: Cache::new(layout), waiting: VecDeque::new(), running: Vec::new(), arrivals: 0 }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Fills in the part of `load` that describes this moment.
    pub fn describe(&self, load: &mut Load) {
        load.running.clear();
        load.running.extend(self.running.iter().map(|running| running.lease.computed()));
        (load.waiting, load.pages) = (self.waiting.len(), self.cache.pages());
    }

    pub fn add(&mut self, sequence: Sequence<R>) {
        self.arrivals += 1;
        self.waiting.push_back(Waiting { arrival: self.arrivals, sequence });
    }

    pub fn replies(&mut self) -> impl Iterator<Item = &mut R> {
        let running = self.running.iter_mut().map(|running| &mut running.sequence.reply);
        running.chain(self.waiting.iter_mut().map(|waiting| &mut waiting.sequence.reply))
    }

    /// Removes the sequences that have finished or been cancelled. Call it between steps.
    pub fn retire(&mut self, is_over: impl Fn(&R) -> bool) {
        self.waiting.retain(|waiting| !is_over(&waiting.sequence.reply));
        for running in self.running.extract_if(.., |running| is_over(&running.sequence.reply)) {
            self.cache.close(running.lease, &running.sequence.tokens);
        }
    }

    /// Plans the next step, which has work unless the scheduler is idle.
    pub fn schedule(&mut self) -> Step {
        self.admit();
        self.secure_next_tokens();
        let (decodes, mut prefills): (Vec<usize>, Vec<usize>) =
            (0..self.running.len()).partition(|&slot| self.running[slot].pending() == 1);
        let mut work: Vec<Work> = decodes.into_iter().map(|slot| self.assign(slot, 1)).collect();

        let mut budget = self.limits.batch_tokens - work.len();
        if !work.is_empty() {
            budget = budget.min(PREFILL_BESIDE_DECODES);
        }
        // Short prompts go first, but a quarter is kept for the oldest, so that they cannot starve it.
        let oldest = prefills.first().copied();
        let mut kept = budget.div_ceil(4);
        prefills.sort_by_key(|&slot| self.running[slot].pending());
        for slot in prefills {
            if Some(slot) == oldest {
                kept = 0;
            }
            if budget > kept {
                let chunk = self.assign(slot, budget - kept);
                budget -= chunk.positions.len();
                work.push(chunk);
            }
        }
        Step { copies: self.cache.take_copies(), work }
    }

    fn admit(&mut self) {
        let mut next = 0;
        while self.running.len() < self.limits.sequences
            && let Some(Waiting { arrival, sequence }) = self.waiting.get(next)
        {
            if self.is_being_computed(sequence, *arrival) {
                next += 1;
                continue;
            }
            let found = self.cache.find(sequence.scope.unwrap_or_default(), sequence.reusable());
            let others: Vec<_> = self.running.iter().map(|other| (&other.lease, other.sequence.goal())).collect();
            if !self.cache.has_room(&found, sequence.goal(), &others) {
                break;
            }
            let Waiting { arrival, sequence } = self.waiting.remove(next).expect("it was just looked at");
            let lease = self.cache.open(found, sequence.scope.is_some());
            let slot = self.running.partition_point(|other| other.arrival < arrival);
            let id = (0..).find(|id| self.running.iter().all(|other| other.id != *id)).expect("some id is free");
            self.running.insert(slot, Running { arrival, sequence, id, lease, starting: true });
        }
    }

    /// Whether an older sequence is about to cache a page or more of this one, which makes waiting the quicker way.
    fn is_being_computed(&self, sequence: &Sequence<R>, arrival: u64) -> bool {
        self.running.iter().take_while(|other| other.arrival < arrival).any(|other| {
            other.sequence.scope == sequence.scope
                && other.pending() >= PAGE_TOKENS
                && common_prefix(&other.sequence.tokens, sequence.reusable()) >= other.lease.computed() + PAGE_TOKENS
        })
    }

    /// Gives each sequence, oldest first, a page for its next token, at the expense of the youngest.
    fn secure_next_tokens(&mut self) {
        let mut slot = 0;
        while let Some(running) = self.running.get_mut(slot) {
            if self.cache.grow(&mut running.lease, 1) == 1 {
                slot += 1;
            } else if let Some(Running { arrival, sequence, lease, .. }) = self.running.pop() {
                self.cache.close(lease, &sequence.tokens);
                let place = self.waiting.partition_point(|other| other.arrival < arrival);
                self.waiting.insert(place, Waiting { arrival, sequence });
            }
        }
    }

    fn assign(&mut self, slot: usize, most: usize) -> Work {
        let running = &mut self.running[slot];
        let (start, wanted) = (running.lease.computed(), running.pending().min(most));
        let end = start + self.cache.grow(&mut running.lease, wanted);
        Work { slot, positions: start..end, outputs: running.sequence.next_output.clamp(start, end)..end }
    }

    pub fn chunk(&self, work: &Work) -> Chunk<'_> {
        let Running { sequence, id, lease, .. } = &self.running[work.slot];
        Chunk {
            sequence: *id,
            tokens: &sequence.tokens[work.positions.clone()],
            start: work.positions.start,
            block_tables: lease.tables(),
            outputs: work.outputs.len(),
        }
    }

    /// The sequence that `work` belongs to. Once its last position is computed, it needs a new token or retiring.
    pub fn sequence(&mut self, work: &Work) -> &mut Sequence<R> {
        &mut self.running[work.slot].sequence
    }

    /// Records that the step's forward pass has run. Call it before adding the tokens that came of it.
    pub fn complete(&mut self, step: &Step) {
        for work in &step.work {
            let running = &mut self.running[work.slot];
            let Sequence { tokens, next_output, .. } = &mut running.sequence;
            *next_output = work.positions.end.max(*next_output);
            self.cache.advance(&mut running.lease, &tokens[..work.positions.end]);
            if running.starting && work.positions.end == tokens.len() {
                running.starting = false;
                self.cache.checkpoint(&running.lease, tokens);
            }
        }
    }

    #[cfg(test)]
    pub fn audit(&self) {
        self.cache.audit(&self.running.iter().map(|running| &running.lease).collect::<Vec<_>>());
    }
}
