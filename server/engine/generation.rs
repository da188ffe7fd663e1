//! One job's side of generation: it turns rows of logits into events and knows when the reply is over.

use std::sync::Arc;
use std::time::Instant;

use candor_models::Token;
use candor_models::tokenizer::Tokenizer;
use tokio::sync::mpsc::UnboundedSender;

use super::constraint::Constraint;
use super::job::{Event, FinishReason, Job, JobStats, Logprobs};
use super::logits;
use super::sampler::Sampler;
use super::scheduler::Sequence;
use crate::output::{Delta, Detokenizer};

/// The tokens that a reply which is not streamed sends at a time.
const UNSTREAMED_BATCH: usize = 128;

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
    events: Option<UnboundedSender<Event>>,
    sampler: Sampler,
    constraint: Option<Constraint>,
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
    /// Tokens that have not been sent yet, and how many are sent at a time.
    withheld: Vec<Event>,
    batch: usize,
    started: Option<Instant>,
    stats: JobStats,
}

impl Generation {
    /// The sequence to schedule for a job.
    pub fn sequence(job: Job, events: UnboundedSender<Event>) -> Sequence<Self> {
        let prompt_tokens = job.prompt.len();
        Sequence {
            next_output: if job.score_prompt { 0 } else { prompt_tokens - 1 },
            max_len: job.window.min(prompt_tokens.saturating_add(job.max_tokens)),
            tokens: job.prompt,
            scope: job.scope,
            generation: Self {
                events: Some(events),
                sampler: Sampler::new(job.sampling),
                constraint: job.constraint,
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
                batch: if job.stream { 1 } else { UNSTREAMED_BATCH },
                started: None,
                stats: JobStats::default(),
            },
        }
    }

    /// Whether it has ended, or its client has gone.
    pub fn is_over(&self) -> bool {
        self.events.as_ref().is_none_or(UnboundedSender::is_closed)
    }

    /// Notes that tokens from `position` on are about to be computed. The first time, those before were cached.
    pub fn computing_from(&mut self, position: usize) {
        if self.started.is_none() {
            self.started = Some(Instant::now());
            self.stats.cached_tokens = position;
        }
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
        if self.max_tokens == 0 {
            self.finish(FinishReason::MaxTokens);
            return None;
        }
        let token = self.draw(row, tokens, vocabulary).map_err(|cause| self.fail(cause)).ok()?;
        self.accept(row, token, vocabulary);
        Some(token)
    }

    fn is_too_short(&self) -> bool {
        self.stats.completion_tokens < self.min_tokens
    }

    fn draw(&mut self, row: &mut [f32], tokens: &[Token], vocabulary: &impl TokenTable) -> Result<Token, String> {
        let named = vocabulary.size().min(row.len());
        let banned = if self.is_too_short() || self.ignore_eos { vocabulary.end_tokens() } else { &[] };
        let mut draw = |logits: &mut [f32]| self.sampler.sample(logits, tokens, banned);
        let drawn = match &mut self.constraint {
            Some(constraint) => constraint.choose(&mut row[..named], draw),
            None => Ok(draw(&mut row[..named])),
        };
        let drawn = drawn.map_err(|cause| format!("the reply could not be held to its schema: {cause}"))?;
        drawn.ok_or_else(|| "logit_bias bans every token; leave at least one allowed".into())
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
        self.withheld.push(Event::Token { token, delta, scored });
        if self.withheld.len() == self.batch {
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
            self.send(Event::PromptScores(scores));
        }
    }

    fn send_tokens(&mut self) {
        std::mem::take(&mut self.withheld).into_iter().for_each(|event| self.send(event));
    }

    pub fn fail(&mut self, message: String) {
        self.send(Event::Failed(message));
        self.events = None;
    }

    fn finish(&mut self, finish: FinishReason) {
        self.send_tokens();
        let (delta, warnings) = self.detokenizer.finish(self.stats.completion_tokens > self.min_tokens);
        let finish = self.detokenizer.stopped_at().map_or(finish, |stop| FinishReason::StopString(stop.to_owned()));
        self.send(Event::Done { delta, warnings, finish, stats: self.stats });
        self.events = None;
    }

    fn send(&self, event: Event) {
        if let Some(events) = &self.events {
            // A client that has gone is noticed between steps.
            _ = events.send(event);
        }
    }
}
