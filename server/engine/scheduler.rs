//! Decides what each forward pass computes. It is a pure state machine: no model, clock or channel.
//!
//! Requests start in order of arrival, once there are pages for all that they already have. Each step decodes
//! for every sequence that can, then fills up with prefill. When a sequence needs a page and none is free or
//! cached, the youngest goes back to the queue, and later resumes from whatever the cache has kept of it. The oldest
//! that is not paused always advances, so every request finishes.
//!
//! A request with several sequences has one in the queue at a time, and keeps no more slots than its share from one
//! that waits. A sequence that is paused keeps its slot and its pages only until another needs them.
//!
//! With recurrent state, a chunk also ends wherever a snapshot is to be taken. An encoder's prompts are never cut.

use std::collections::VecDeque;

use candor_kernels::{Chunk, Limits, PAGE_TOKENS, StateSlot};
use candor_models::Token;

use super::cache::{KvCacheManager, PrefixMatch, SequencePages};
use super::job::{Branch, CacheScope};
use super::pool_sizes::PoolSizes;
use super::prefix::common_prefix;
use super::stats::EngineStats;
use super::step::{Phase, ScheduledChunk, Step};
use super::stops::{Stop, Stops};

/// A request starts only if everyone then has room to generate this many tokens, so that it is not preempted at once.
const HEADROOM: usize = 64;

/// A job as the scheduler sees it. `R` is whatever the caller keeps with it.
pub(super) struct Sequence<R> {
    /// The prompt, and then the reply so far.
    pub tokens: Vec<Token>,
    pub branches: Vec<(usize, Branch)>,
    /// The first position whose logits are still needed. The cache cannot stand in for it or any later one.
    pub next_output: usize,
    /// The most tokens that it can come to have. The pools hold at least this many.
    pub max_len: usize,
    /// None bypasses the prefix cache.
    pub scope: Option<CacheScope>,
    pub is_paused: bool,
    pub generation: R,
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
    /// The arrival of its request's first sequence.
    request: u64,
    sequence: Sequence<R>,
    /// The request's later sequences. The next arrives when this one starts.
    siblings: std::vec::IntoIter<Sequence<R>>,
}

struct Running<R> {
    arrival: u64,
    request: u64,
    sequence: Sequence<R>,
    /// Its [`Chunk::sequence`], which no other running sequence has.
    id: usize,
    pages: SequencePages,
    phase: Phase,
    has_run: bool,
    /// None unless it has recurrent state that may be cached.
    stops: Option<Stops>,
    /// Whether its recurrent state has taken in tokens that were not kept, so that it must start again.
    overshot: bool,
}

impl<R> Running<R> {
    fn pending(&self) -> usize {
        self.sequence.tokens.len() - self.pages.computed()
    }

    fn next_stop(&self) -> Option<usize> {
        self.stops.as_ref()?.next()
    }

    /// Plans a snapshot where a sequence that has yet to start parts from this one.
    fn expect(&mut self, other: &Sequence<R>) {
        if let Some(stops) = self.stops.as_mut().filter(|_| self.sequence.scope == other.scope) {
            stops.add_fork(common_prefix(&self.sequence.tokens, other.reusable()), self.pages.computed());
        }
    }

    fn snapshot(&self, cache: &mut KvCacheManager, stop: Stop) {
        cache.snapshot(&self.pages, &self.sequence.tokens, StateSlot(self.id), stop);
    }

    /// Leaves what it has computed in the cache.
    fn close(self, cache: &mut KvCacheManager) -> Sequence<R> {
        if !self.overshot && self.stops.as_ref().is_some_and(|stops| stops.is_worth_taking(self.pages.computed())) {
            self.snapshot(cache, Stop { branch: Some(Branch::End), fork_tokens: 0 });
        }
        cache.close(self.pages, &self.sequence.tokens);
        self.sequence
    }
}

pub(super) struct Scheduler<R> {
    limits: Limits,
    /// The most prefill tokens in a step that others are waiting on for their next token.
    prefill_beside_decodes: usize,
    /// For an encoder: the tokens to which a step is filled with whole prompts. A longer one has a step to itself.
    packed_tokens: Option<usize>,
    cache: KvCacheManager,
    /// Both are in order of arrival.
    waiting: VecDeque<Waiting<R>>,
    running: Vec<Running<R>>,
    arrivals: u64,
}

impl<R> Scheduler<R> {
    pub fn new(pool_sizes: &PoolSizes, limits: Limits, prefill_beside_decodes: usize) -> Self {
        Self {
            limits,
            prefill_beside_decodes,
            packed_tokens: None,
            cache: KvCacheManager::new(pool_sizes, limits),
            waiting: VecDeque::new(),
            running: Vec::new(),
            arrivals: 0,
        }
    }

    pub fn packing_whole_prompts(self, packed_tokens: Option<usize>) -> Self {
        Self { packed_tokens, ..self }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Fills in the part of `stats` that describes this moment.
    pub fn describe(&self, stats: &mut EngineStats) {
        stats.running.clear();
        stats.running.extend(self.running.iter().map(|running| running.pages.computed()));
        stats.waiting = self.waiting.iter().map(|waiting| 1 + waiting.siblings.len()).sum();
        stats.pages = self.cache.pages();
    }

    /// Queues the sequences of one request.
    pub fn add(&mut self, sequences: Vec<Sequence<R>>) {
        self.enqueue(self.arrivals + 1, sequences.into_iter());
    }

    fn enqueue(&mut self, request: u64, mut siblings: std::vec::IntoIter<Sequence<R>>) {
        if let Some(sequence) = siblings.next() {
            self.arrivals += 1;
            self.running.iter_mut().for_each(|running| running.expect(&sequence));
            self.waiting.push_back(Waiting { arrival: self.arrivals, request, sequence, siblings });
        }
    }

    /// Those that run or are in the queue, which is at least one of every request.
    pub fn sequences(&mut self) -> impl Iterator<Item = &mut Sequence<R>> {
        let running = self.running.iter_mut().map(|running| &mut running.sequence);
        running.chain(self.waiting.iter_mut().map(|waiting| &mut waiting.sequence))
    }

    /// Removes the sequences that have finished, and the requests that were cancelled. Call it between steps.
    pub fn retire(&mut self, is_over: impl Fn(&R) -> bool) {
        self.waiting.retain(|waiting| !is_over(&waiting.sequence.generation));
        for running in self.running.extract_if(.., |running| is_over(&running.sequence.generation)) {
            running.close(&mut self.cache);
        }
    }

    /// Plans the next step, which has work unless every sequence is paused.
    pub fn schedule(&mut self) -> Step {
        while let Some(slot) = self.running.iter().position(|running| running.overshot) {
            self.preempt(slot);
        }
        self.admit();
        self.secure_next_tokens();
        if let Some(tokens) = self.packed_tokens {
            return Step { copies: Vec::new(), chunks: self.pack(tokens) };
        }
        let active = (0..self.running.len()).filter(|&slot| !self.running[slot].sequence.is_paused);
        let (decodes, mut prefills): (Vec<usize>, Vec<usize>) =
            active.partition(|&slot| self.running[slot].phase == Phase::Decode);
        let share = self.limits.batch_tokens / decodes.len().max(1);
        let mut chunks: Vec<_> = decodes.into_iter().map(|slot| self.assign(slot, share)).collect();

        let mut budget = self.limits.batch_tokens - chunks.iter().map(|chunk| chunk.positions.len()).sum::<usize>();
        if !chunks.is_empty() {
            budget = budget.min(self.prefill_beside_decodes);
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
                chunks.push(chunk);
            }
        }
        Step { copies: self.cache.take_copies(), chunks }
    }

    /// The oldest prompt, and each later one that still fits.
    fn pack(&mut self, mut room: usize) -> Vec<ScheduledChunk> {
        let mut chunks = Vec::new();
        for slot in 0..self.running.len() {
            let tokens = self.running[slot].pending();
            if slot == 0 || tokens <= room {
                chunks.push(self.assign(slot, tokens));
                room = room.saturating_sub(tokens);
            }
        }
        chunks
    }

    fn admit(&mut self) {
        while let Some(next) = self.next_to_start() {
            if let Some(found) = self.room_for(&self.waiting[next].sequence) {
                self.start(next, found);
            } else if let Some(slot) = self.giving_way(self.slots_of(self.waiting[next].request)) {
                self.preempt(slot);
            } else {
                break;
            }
        }
    }

    /// The place in the queue of the oldest sequence among the requests with the fewest slots.
    fn next_to_start(&self) -> Option<usize> {
        if self.waiting.is_empty() || (self.running.len() == self.limits.sequences && self.giving_way(0).is_none()) {
            return None;
        }
        let mut places: Vec<_> = (0..self.waiting.len()).filter(|&at| !self.waiting[at].sequence.is_paused).collect();
        places.sort_by_cached_key(|&at| self.slots_of(self.waiting[at].request));
        places.into_iter().find(|&at| !self.is_being_computed(&self.waiting[at].sequence, self.waiting[at].arrival))
    }

    fn slots_of(&self, request: u64) -> usize {
        self.running.iter().filter(|running| running.request == request).count()
    }

    fn youngest_paused(&self) -> Option<usize> {
        self.running.iter().rposition(|running| running.sequence.is_paused)
    }

    /// The slot that is given up for a request which has so many.
    fn giving_way(&self, slots: usize) -> Option<usize> {
        let counted = self.running.iter().map(|running| self.slots_of(running.request)).zip(0..);
        self.youngest_paused().or_else(|| counted.max().filter(|&(most, _)| most >= slots + 2).map(|(_, slot)| slot))
    }

    /// What the cache has of a sequence, if there are a slot and pages for it.
    fn room_for(&self, sequence: &Sequence<R>) -> Option<PrefixMatch> {
        if self.running.len() == self.limits.sequences {
            return None;
        }
        let found = self.cache.find(sequence.scope.unwrap_or_default(), sequence.reusable());
        let others: Vec<_> = self.running.iter().map(|other| (&other.pages, other.sequence.goal())).collect();
        self.cache.has_room(&found, sequence.goal(), &others).then_some(found)
    }

    fn start(&mut self, place: usize, found: PrefixMatch) {
        let Waiting { arrival, request, sequence, siblings } = self.waiting.remove(place).expect("it is in the queue");
        let slot = self.running.partition_point(|other| other.arrival < arrival);
        let id = (0..).find(|id| self.running.iter().all(|other| other.id != *id)).expect("some id is free");
        let (matched, is_cached) = (found.matched, sequence.scope.is_some());
        let pages = self.cache.open(found, StateSlot(id), is_cached);
        let stops = (is_cached && self.limits.has_state()).then(|| Stops::new(pages.computed(), &sequence.branches));
        let mut running = Running {
            arrival,
            request,
            sequence,
            id,
            pages,
            phase: Phase::Prefill,
            has_run: false,
            stops,
            overshot: false,
        };
        if let Some(stops) = &mut running.stops {
            let (start, stop) = stops.reached();
            stops.add_fork(matched, start);
            // The snapshot that it resumes from is there already, and is only renewed.
            running.snapshot(&mut self.cache, stop);
            self.waiting.iter().for_each(|waiting| running.expect(&waiting.sequence));
        }
        self.running.insert(slot, running);
        self.enqueue(request, siblings);
    }

    fn preempt(&mut self, slot: usize) {
        let running @ Running { arrival, request, .. } = self.running.remove(slot);
        let sequence = running.close(&mut self.cache);
        let place = self.waiting.partition_point(|other| other.arrival < arrival);
        self.waiting.insert(place, Waiting { arrival, request, sequence, siblings: Vec::new().into_iter() });
    }

    /// Whether an older sequence is about to cache a page or more of this one, which makes waiting the quicker way.
    fn is_being_computed(&self, sequence: &Sequence<R>, arrival: u64) -> bool {
        self.running.iter().take_while(|other| other.arrival < arrival).any(|other| {
            let reusable_at = match self.limits.has_state() {
                true => other.next_stop(),
                false => (other.pending() >= PAGE_TOKENS).then(|| other.pages.computed() + PAGE_TOKENS),
            };
            other.sequence.scope == sequence.scope
                && !other.sequence.is_paused
                && reusable_at.is_some_and(|at| common_prefix(&other.sequence.tokens, sequence.reusable()) >= at)
        })
    }

    /// Gives each sequence, oldest first, a page for its next token, at the expense of the paused and the youngest.
    fn secure_next_tokens(&mut self) {
        let mut slot = 0;
        while let Some(running) = self.running.get_mut(slot) {
            if running.sequence.is_paused || self.cache.grow(&mut running.pages, 1) == 1 {
                slot += 1;
            } else {
                let loser = self.youngest_paused().unwrap_or(self.running.len() - 1);
                self.preempt(loser);
                slot -= usize::from(loser < slot);
            }
        }
    }

    fn assign(&mut self, slot: usize, most: usize) -> ScheduledChunk {
        let running = &mut self.running[slot];
        let start = running.pages.computed();
        let wanted = running.pending().min(most).min(running.next_stop().map_or(most, |stop| stop - start));
        let end = start + self.cache.grow(&mut running.pages, wanted);
        let outputs = running.sequence.next_output.clamp(start, end)..end;
        let (id, phase, all) = (running.id, running.phase, &running.sequence.tokens);
        let (is_first, tokens) = (!std::mem::replace(&mut running.has_run, true), all[start..end].to_vec());
        ScheduledChunk { id, phase, is_first, known: all.len(), positions: start..end, tokens, outputs }
    }

    fn slot(&self, work: &ScheduledChunk) -> usize {
        self.running.iter().position(|running| running.id == work.id).expect("the step's sequences are running")
    }

    /// Finds pages for up to `wanted` drafts after a decode, and gives how many have one. Each must leave room for the
    /// token that it gives, and no snapshot may be due. Nobody is preempted for a draft.
    pub fn reserve(&mut self, work: &ScheduledChunk, wanted: usize) -> usize {
        let slot = self.slot(work);
        let running = &mut self.running[slot];
        if work.phase == Phase::Prefill || work.positions.end < work.known || running.next_stop().is_some() {
            return 0;
        }
        let wanted = wanted.min(running.sequence.max_len.saturating_sub(work.known + 1));
        self.cache.grow(&mut running.pages, work.positions.len() + wanted) - work.positions.len()
    }

    /// All the tokens of the sequence that `work` belongs to, with no outputs.
    pub fn whole(&self, work: &ScheduledChunk) -> Chunk<'_> {
        let Running { sequence, pages, .. } = &self.running[self.slot(work)];
        Chunk {
            sequence: work.id,
            tokens: &sequence.tokens,
            start: 0,
            block_tables: pages.tables(),
            outputs: 0,
            drafts: 0,
        }
    }

    pub fn chunk<'a>(&'a self, work: &'a ScheduledChunk) -> Chunk<'a> {
        let (outputs, drafts) = (work.outputs.len(), work.drafts().len());
        Chunk { tokens: &work.tokens, start: work.positions.start, outputs, drafts, ..self.whole(work) }
    }

    /// The sequence that `work` belongs to. Once its last position is computed, it needs a new token or retiring.
    pub fn sequence(&mut self, work: &ScheduledChunk) -> &mut Sequence<R> {
        let slot = self.slot(work);
        &mut self.running[slot].sequence
    }

    /// Ends a chunk. So many of its positions, from the first, stay in the cache: drafts among them must have become
    /// the sequence's own tokens. The others are computed again, unless the sequence is retired. If they are not just
    /// drafts and there is recurrent state, so are all since the last snapshot.
    pub fn commit(&mut self, work: &ScheduledChunk, kept: usize) {
        let slot = self.slot(work);
        let running = &mut self.running[slot];
        let (Sequence { tokens, next_output, .. }, end) = (&mut running.sequence, work.positions.start + kept);
        self.cache.advance(&mut running.pages, &tokens[..end]);
        if running.phase == Phase::Prefill && end == work.known {
            running.phase = Phase::Decode;
            self.cache.checkpoint(&running.pages, &tokens[..end]);
        }
        *next_output = if tokens.len() > work.known { tokens.len() - 1 } else { end.max(*next_output) };
        running.overshot = self.limits.has_state() && end < work.positions.end.min(work.known);
        if let Some(stop) = running.stops.as_mut().and_then(|stops| stops.arrive(end)) {
            running.snapshot(&mut self.cache, stop);
        }
    }

    #[cfg(test)]
    pub fn audit(&self) {
        self.cache.audit(&self.running.iter().map(|running| &running.pages).collect::<Vec<_>>());
    }
}
