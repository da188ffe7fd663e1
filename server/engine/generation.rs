//! One job's side of generation: it turns rows of logits into events and knows when the reply is over.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use candor_models::Token;
use candor_models::tokenizer::Tokenizer;

use super::constraint::Constraint;
use super::job::{Event, FinishReason, Job, JobStats, Logprobs, ReasoningBudget};
use super::logits;
use super::outbox::{self, Events, Outbox};
use super::sampler::Sampler;
use super::scheduler::Sequence;
use crate::allowance::{Holding, heap};
use crate::output::{Delta, Detokenizer};

/// The tokens that a reply which is not streamed sends at a time.
const UNSTREAMED_BATCH: usize = 128;

/// What a reply keeps for a token, and for each byte of its text: in the parser, in the reply's parts, and as JSON.
const TOKEN_BYTES: (usize, usize) = (24, 10);
/// A whole reply keeps this for a token's score, and for the token and each alternative, as numbers and as JSON.
const SCORE_BYTES: usize = 112;
const SCORED_TOKEN_BYTES: (usize, usize) = (80, 7);
/// An event that has not been read, with its strings and its place in the channel.
const EVENT_BYTES: usize = size_of::<Event>() + 64;

fn text_bytes((fixed, per_byte): (usize, usize), length: usize) -> usize {
    fixed + per_byte * length
}

/// The least that a reply which is not streamed keeps for a token with so many alternatives.
pub(crate) fn least_token_bytes(logprobs: Option<usize>) -> usize {
    let scores = logprobs.map(|alternatives| SCORE_BYTES + (1 + alternatives) * text_bytes(SCORED_TOKEN_BYTES, 1));
    text_bytes(TOKEN_BYTES, 1) + scores.unwrap_or(0)
}

/// What a reply needs of the tokenizer.
pub(super) trait TokenTable {
    fn size(&self) -> usize;
    fn piece(&self, token: Token) -> &[u8];
    fn end_tokens(&self) -> &[Token];

    /// As the piece, but control tokens are spelled out.
    fn spelling(&self, token: Token) -> &[u8] {
        self.piece(token)
    }
}

impl TokenTable for Tokenizer {
    fn size(&self) -> usize {
        self.len()
    }

    fn piece(&self, token: Token) -> &[u8] {
        self.piece(token)
    }

    fn end_tokens(&self) -> &[Token] {
        self.end_tokens()
    }

    fn spelling(&self, token: Token) -> &[u8] {
        self.spelling(token)
    }
}

pub(super) struct Generation {
    /// None once the last event has been sent.
    outbox: Option<Outbox>,
    sampler: Sampler,
    constraint: Option<Arc<Constraint>>,
    reasoning_budget: Option<ReasoningBudget>,
    /// The rest of the ending of a reasoning that has reached its budget.
    forced: VecDeque<Token>,
    spelled: Arc<[Token]>,
    detokenizer: Detokenizer,
    prompt_tokens: usize,
    max_tokens: usize,
    min_tokens: usize,
    ignore_eos: bool,
    window: usize,
    logprobs: Option<usize>,
    /// Scores of prompt tokens that have not been sent yet.
    scores: Vec<Logprobs>,
    /// Tokens that have not been sent yet, which only a reply that is not streamed has.
    withheld: Vec<Event>,
    stream: bool,
    /// The memory that is given back at the job's end, and whether that includes its text's.
    lent: isize,
    forgets_text: bool,
    submitted: Instant,
    started: Option<Instant>,
    stats: JobStats,
}

impl Generation {
    /// The sequences to schedule for a request's jobs, and their events.
    pub fn sequences(jobs: Vec<Job>, holding: Holding) -> (Vec<Sequence<Self>>, Events) {
        let ((outboxes, events), has_several) = (outbox::open(jobs.len(), holding), jobs.len() > 1);
        (jobs.into_iter().zip(outboxes).map(|(job, outbox)| Self::sequence(job, outbox, has_several)).collect(), events)
    }

    fn sequence(job: Job, outbox: Outbox, has_siblings: bool) -> Sequence<Self> {
        let prompt_tokens = job.prompt.len();
        Sequence {
            next_output: if job.score_prompt { 0 } else { prompt_tokens - 1 },
            max_len: job.window.min(prompt_tokens.saturating_add(job.max_tokens)),
            tokens: job.prompt,
            branches: job.branches,
            scope: job.scope,
            is_paused: false,
            generation: Self {
                outbox: Some(outbox),
                sampler: Sampler::new(job.sampling),
                constraint: job.constraint,
                reasoning_budget: job.reasoning_budget,
                forced: VecDeque::new(),
                spelled: job.spelled,
                detokenizer: Detokenizer::new(job.format, job.stop),
                prompt_tokens,
                max_tokens: job.max_tokens,
                min_tokens: job.min_tokens,
                ignore_eos: job.ignore_eos,
                window: job.window,
                logprobs: job.logprobs,
                scores: Vec::new(),
                withheld: Vec::new(),
                stream: job.stream,
                lent: 0,
                // A stream with one choice may repeat all its text at the end.
                forgets_text: job.stream && has_siblings,
                submitted: Instant::now(),
                started: None,
                stats: JobStats::default(),
            },
        }
    }

    /// Whether it has ended, or its client has gone.
    pub fn is_over(&self) -> bool {
        self.outbox.as_ref().is_none_or(Outbox::is_closed)
    }

    /// False while it has to wait for its client or for memory.
    pub fn make_room(&self) -> bool {
        self.outbox.as_ref().is_none_or(Outbox::make_room)
    }

    fn keep(&mut self, bytes: isize, is_lent: bool) {
        self.lent += if is_lent { bytes } else { 0 };
        self.outbox.iter().for_each(|outbox| outbox.keep(bytes));
    }

    /// Notes that tokens from `position` on are about to be computed, with so many drafts. The first time, those
    /// before were cached.
    pub fn computing(&mut self, position: usize, drafts: usize) {
        self.stats.drafts += drafts;
        if self.started.is_none() {
            self.started = Some(Instant::now());
            (self.stats.cached_tokens, self.stats.queue_time) = (position, self.submitted.elapsed());
            self.keep(if self.stream { 0 } else { (UNSTREAMED_BATCH * EVENT_BYTES) as isize }, true);
        }
    }

    pub fn count_accepted_draft(&mut self) {
        self.stats.accepted_drafts += 1;
    }

    /// Up to `most` tokens that the reply must go on with, as far as that is known.
    pub fn forced_tokens(&mut self, most: usize) -> Vec<Token> {
        let Some(constraint) = self.constraint.as_mut().filter(|_| self.forced.is_empty()) else {
            return self.forced.iter().take(most).copied().collect();
        };
        let (tokens, growth) = heap::growth(|| Arc::make_mut(constraint).forced_tokens(most));
        self.keep(growth - size_of_val(&tokens[..]) as isize, false);
        tokens
    }

    /// Whether the logits at `position` are those of a token of the prompt.
    pub fn scores_after(&self, position: usize) -> bool {
        position + 1 < self.prompt_tokens
    }

    pub fn score(&mut self, row: &[f32], token: Token, vocabulary: &impl TokenTable) {
        self.scores.push(logits::score(row, vocabulary.size().min(row.len()), token, self.logprobs.unwrap_or(0)));
    }

    /// Draws the token that follows `tokens`, and reports it. There is none if the job is over without one.
    pub fn sample(&mut self, row: &mut [f32], tokens: &[Token], vocabulary: &impl TokenTable) -> Option<Token> {
        if self.is_over() {
            return None;
        }
        self.send_scores();
        let elapsed = self.started.map(|started| started.elapsed()).unwrap_or_default();
        if self.stats.completion_tokens == 0 {
            self.stats.prompt_time = elapsed;
        }
        self.stats.generation_time = elapsed - self.stats.prompt_time;
        if self.max_tokens == 0 || self.outbox.as_ref().is_some_and(Outbox::is_full) {
            self.finish(if self.max_tokens == 0 { FinishReason::MaxTokens } else { FinishReason::Memory });
            return None;
        }
        // The copies of a constraint share their tables, so what one has added may outlast it.
        let (drawn, growth) = heap::growth(|| self.draw(row, tokens, vocabulary));
        self.keep(growth, self.constraint.is_none());
        match &drawn {
            Ok(Some(token)) => self.accept(row, *token, vocabulary),
            Ok(None) => self.end(Event::AllBanned),
            Err(cause) => self.end(Event::Unenforceable(cause.clone())),
        }
        drawn.ok().flatten()
    }

    fn is_too_short(&self) -> bool {
        self.stats.completion_tokens < self.min_tokens
    }

    fn draw(&mut self, row: &mut [f32], tokens: &[Token], table: &impl TokenTable) -> Result<Option<Token>, String> {
        let named = table.size().min(row.len());
        let banned = if self.is_too_short() || self.ignore_eos { table.end_tokens() } else { &[] };
        if let Some(budget) =
            self.reasoning_budget.as_ref().filter(|budget| self.stats.reasoning_tokens >= budget.tokens)
            && self.forced.is_empty()
            && self.detokenizer.is_reasoning()
        {
            self.forced.extend(&budget.ending);
            self.stats.reached_reasoning_budget |= budget.tokens > 0;
        }
        let mut draw = |logits: &mut [f32]| {
            let forced =
                self.forced.front().filter(|token| logits.get(**token as usize).is_some_and(|logit| logit.is_finite()));
            forced.copied().or_else(|| self.sampler.sample(logits, tokens, banned, &|token| table.piece(token)))
        };
        let token = match &mut self.constraint {
            Some(constraint) => Arc::make_mut(constraint).choose(&mut row[..named], draw)?,
            None => draw(&mut row[..named]),
        };
        // A grammar may have the model finish a character first.
        if self.forced.pop_front() != token {
            self.forced.clear();
        }
        Ok(token)
    }

    fn accept(&mut self, row: &[f32], token: Token, vocabulary: &impl TokenTable) {
        let (named, too_short) = (vocabulary.size().min(row.len()), self.is_too_short());
        self.stats.completion_tokens += 1;

        let is_end = vocabulary.end_tokens().contains(&token);
        let piece = if self.spelled.contains(&token) { vocabulary.spelling(token) } else { vocabulary.piece(token) };
        let delta = if is_end { Delta::default() } else { self.detokenizer.push(piece, !too_short) };
        if piece.is_empty() && !is_end && !too_short {
            self.detokenizer.push_control(vocabulary.spelling(token));
        }
        self.stats.reasoning_tokens += usize::from(self.detokenizer.is_reasoning());
        let scored = self.logprobs.map(|alternatives| logits::score(row, named, token, alternatives));
        self.keep(text_bytes(TOKEN_BYTES, piece.len()) as isize, self.forgets_text);
        if let Some(scored) = scored.as_ref().filter(|_| !self.stream) {
            let named = scored.top.iter().map(|&(token, _)| token).chain([token]);
            let bytes = named.map(|token| text_bytes(SCORED_TOKEN_BYTES, vocabulary.spelling(token).len()));
            self.keep((SCORE_BYTES + bytes.sum::<usize>()) as isize, false);
        }
        let unread = EVENT_BYTES + scored.as_ref().map_or(0, |scored| size_of_val(&scored.top[..]));
        let event = Event::Token { token, delta, scored, at: Instant::now() };
        if self.stream {
            self.send(event, unread);
        } else {
            self.withheld.push(event);
        }
        if self.withheld.len() == UNSTREAMED_BATCH {
            self.send_tokens();
        }
        if is_end {
            self.finish(FinishReason::EndToken);
        } else if let Some(stop) = self.detokenizer.stopped_at() {
            self.finish(FinishReason::StopString(stop.to_owned()));
        } else if self.stats.completion_tokens == self.max_tokens {
            self.finish(FinishReason::MaxTokens);
        } else if self.prompt_tokens + self.stats.completion_tokens == self.window {
            self.finish(FinishReason::Window);
        }
    }

    pub fn send_scores(&mut self) {
        if !self.scores.is_empty() {
            let scores = std::mem::take(&mut self.scores);
            self.send(Event::PromptScores(scores), 0);
        }
    }

    fn send_tokens(&mut self) {
        std::mem::take(&mut self.withheld).into_iter().for_each(|event| self.send(event, 0));
    }

    pub fn fail(&mut self, message: String) {
        self.end(Event::Failed(message));
    }

    fn finish(&mut self, finish: FinishReason) {
        self.send_tokens();
        let (delta, warnings) = self.detokenizer.finish(self.stats.completion_tokens > self.min_tokens);
        let finish = self.detokenizer.stopped_at().map_or(finish, |stop| FinishReason::StopString(stop.to_owned()));
        self.end(Event::Done { delta, warnings, finish, stats: self.stats });
    }

    fn end(&mut self, last: Event) {
        let ((), growth) = heap::growth(|| self.constraint = None);
        self.keep(growth - self.lent, false);
        self.send(last, 0);
        self.outbox = None;
    }

    fn send(&self, event: Event, unread: usize) {
        if let Some(outbox) = &self.outbox {
            outbox.send(event, unread);
        }
    }
}
