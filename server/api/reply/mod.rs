//! The one stream that every dialect writes from: the engine's events for all of a request's choices, merged.

pub(super) mod blocks;
pub(super) mod logprobs;
mod offsets;
pub(super) mod wire;

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Bytes;
use candor_models::Token;
use candor_models::tokenizer::Tokenizer;
use tokio::sync::{OwnedSemaphorePermit, watch};

use super::error::ApiError;
use super::metrics::Timings;
use super::prompt::{Prompt, Report, Warning};
use super::request::{Options, RequestId};
use super::served::ServedModel;
use crate::allowance::Holding;
use crate::engine::{CacheScope, Event, Events, FinishReason, Job, JobStats, Logprobs};
use crate::output::{Delta, Utf8Decoder};

/// A request that the engine is working on. Dropping it cancels that work.
pub(super) struct Reply {
    pub(super) report: Report,
    /// Its counts of the prompt and the completion are always up to date, and the others after the last part.
    pub(super) usage: Usage,
    /// Those of the first choice, once it has finished.
    pub(super) timings: Option<Timings>,
    pub(super) options: Options,
    choices: Vec<ChoiceState>,
    events: Events,
    /// The request's field that its constraint comes from.
    demanding_field: &'static str,
    pub(super) model: Arc<ServedModel>,
    pub(super) ticket: Ticket,
    /// From the request's arrival until the engine had it.
    preparation: Duration,
}

/// What a request runs under.
pub(super) struct Ticket {
    pub(super) id: RequestId,
    pub(super) arrived: Instant,
    pub(super) scope: Option<CacheScope>,
    /// Turns true when a server that is shutting down can wait no longer.
    pub(super) closing: watch::Receiver<bool>,
    /// Its place in the queue.
    pub(super) _place: OwnedSemaphorePermit,
}

/// A prompt counts once, however many replies it gets.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub(super) prompt_tokens: usize,
    pub(super) cached_tokens: usize,
    pub(super) completion_tokens: usize,
    /// Those of the completion tokens that were reasoning.
    pub(super) reasoning_tokens: usize,
}

/// The next piece of one choice, or all of it if the request is not streamed.
#[derive(Default)]
pub(super) struct Part {
    pub(super) choice: usize,
    pub(super) opens_choice: bool,
    pub(super) delta: Delta,
    /// How many tool calls the choice's earlier parts had.
    pub(super) earlier_calls: usize,
    /// Empty unless the request asks for log-probabilities.
    pub(super) scores: Vec<TokenScore>,
    /// How many of those are an echoed prompt's.
    pub(super) echoed_scores: usize,
    /// Both are empty unless the request asks for token ids. The prompt's are in the part that opens the choice.
    pub(super) prompt_ids: Vec<Token>,
    pub(super) token_ids: Vec<Token>,
    /// Both are in a choice's last part.
    pub(super) finish: Option<FinishReason>,
    pub(super) timings: Option<Timings>,
}

impl Part {
    /// In OpenAI's words, which Ollama has taken over.
    pub(super) fn finish_reason(&self) -> Option<&'static str> {
        self.finish.as_ref().map(|finish| if finish.is_cut_off() { "length" } else { "stop" })
    }
}

pub(super) struct TokenScore {
    pub(super) token: Token,
    /// Where the token begins in the choice's whole text, in code points.
    pub(super) offset: usize,
    /// `None` for the first token of a prompt, which nothing predicts.
    pub(super) scored: Option<Logprobs>,
}

struct ChoiceState {
    /// What has not been handed on yet.
    part: Part,
    prompt_tokens: usize,
    /// How many of the part's scores, which begin with the echoed prompt's, the engine has filled in.
    scored_prompt: usize,
    characters: Utf8Decoder,
    offset: usize,
    last_token: Option<Instant>,
    finished: bool,
}

impl Reply {
    pub(super) fn submit(
        model: Arc<ServedModel>,
        prompts: Vec<Prompt>,
        report: Report,
        options: Options,
        ticket: Ticket,
        holding: Holding,
    ) -> Reply {
        let (mut choices, mut jobs) = (Vec::new(), Vec::new());
        for prompt in &prompts {
            for sample in 0..options.samples {
                choices.push(ChoiceState::new(choices.len(), prompt, &options, &model.tokenizer));
                jobs.push(job(prompt, &options, sample, report.window(), ticket.scope));
            }
        }
        let usage = Usage { prompt_tokens: prompts.iter().map(|prompt| prompt.tokens.len()).sum(), ..Usage::default() };
        let demanding_field = prompts[0].format.demanding_field();
        // A constraint that only one job has is not copied.
        drop(prompts);
        let (preparation, events) = (ticket.arrived.elapsed(), model.engine.submit(jobs, holding));
        Reply { report, usage, timings: None, options, choices, events, demanding_field, model, ticket, preparation }
    }

    /// The body of a whole reply.
    pub(super) fn into_body(self, json: Vec<u8>) -> Bytes {
        wire::held(json, self.events.into_holding())
    }

    /// The next part, or `None` when every choice has finished. Benchmarks time the first part, so none comes before
    /// its choice has a token, and the first token always makes one.
    pub(super) async fn next(&mut self) -> Result<Option<Part>, ApiError> {
        while let Some((index, event)) = self.next_event().await? {
            let choice = &mut self.choices[index];
            match event {
                Event::PromptScores(scores) => choice.score_prompt(scores),
                Event::Token { token, delta, scored, at } => {
                    let metrics = &self.model.metrics;
                    match choice.last_token.replace(at) {
                        Some(last) => metrics.between_tokens.observe((at - last).as_secs_f64()),
                        None => metrics.to_first_token.observe((at - self.ticket.arrived).as_secs_f64()),
                    }
                    self.usage.completion_tokens += 1;
                    choice.add(token, delta, scored, &self.model.tokenizer);
                    let part = &mut choice.part;
                    // An id waits for the next text, because llama-benchy counts only the ids that come with some.
                    part.token_ids.extend(self.options.token_ids.then_some(token));
                    if self.options.stream && (part.opens_choice || !part.delta.is_empty() || !part.scores.is_empty()) {
                        return Ok(Some(choice.take()));
                    }
                }
                Event::Done { delta, warnings, finish, stats } => {
                    choice.part.delta.append(delta);
                    warnings.into_iter().for_each(|warning| self.report.warn(Warning::Reply(warning)));
                    return Ok(Some(self.finish(index, finish, &stats)));
                }
                Event::Unenforceable(cause) => return Err(ApiError::unenforceable(self.demanding_field, &cause)),
                Event::AllBanned => return Err(ApiError::field("logit_bias", "bans every token that could come next")),
                Event::Failed(cause) => {
                    self.model.files.check()?;
                    return Err(ApiError::Internal(cause));
                }
            }
        }
        if self.choices.iter().all(|choice| choice.finished) {
            Ok(None)
        } else {
            Err(ApiError::Internal("the engine has stopped".into()))
        }
    }

    async fn next_event(&mut self) -> Result<Option<(usize, Event)>, ApiError> {
        let mut closing = self.ticket.closing.clone();
        tokio::select! {
            biased;
            event = self.events.next() => Ok(event),
            _ = closing.wait_for(|&closing| closing) => Err(ApiError::ShutDown),
        }
    }

    /// Every choice of a request that is not streamed, in order.
    pub(super) async fn whole(&mut self) -> Result<Vec<Part>, ApiError> {
        let mut parts = Vec::new();
        while let Some(part) = self.next().await? {
            parts.push(part);
        }
        parts.sort_by_key(|part| part.choice);
        Ok(parts)
    }

    fn finish(&mut self, index: usize, finish: FinishReason, stats: &JobStats) -> Part {
        let choice = &mut self.choices[index];
        let timings = Timings::new(choice.prompt_tokens, self.preparation, stats);
        let is_cut = matches!(finish, FinishReason::Window | FinishReason::Memory);
        timings.log(self.ticket.id, is_cut || self.report.is_truncated());
        self.model.metrics.count(|totals| totals.add(&timings));
        self.model.metrics.in_queue.observe(stats.queue_time.as_secs_f64());
        if index == 0 {
            self.timings = Some(timings);
        }
        if index.is_multiple_of(self.options.samples) {
            self.usage.cached_tokens += stats.cached_tokens;
        }
        match finish {
            FinishReason::Window => self.report.warn(Warning::WindowReached),
            FinishReason::Memory => self.report.warn(Warning::MemoryReached),
            _ => {}
        }
        self.usage.reasoning_tokens += stats.reasoning_tokens;
        if stats.reached_reasoning_budget {
            self.report.warn(Warning::ReasoningOverBudget);
        }
        choice.finished = true;
        Part { finish: Some(finish), timings: Some(timings), ..choice.take() }
    }
}

/// Runs work that grows with a request's size away from the thread that serves all connections.
pub(super) async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work).await.map_err(|error| ApiError::Internal(error.to_string()))?
}

fn job(prompt: &Prompt, options: &Options, sample: usize, window: usize, scope: Option<CacheScope>) -> Job {
    let mut sampling = options.sampling.clone();
    // With one seed, every sample of a prompt would be the same.
    sampling.seed = sampling.seed.map(|seed| seed.wrapping_add(sample as u64));
    Job {
        prompt: prompt.tokens.clone(),
        branches: prompt.branches.clone(),
        window,
        max_tokens: options.max_tokens.unwrap_or(window).min(window),
        min_tokens: options.min_tokens,
        sampling,
        constraint: prompt.constraint.clone(),
        reasoning_budget: prompt.reasoning_budget.clone(),
        spelled: Arc::clone(&prompt.markers),
        format: Arc::clone(&prompt.format),
        stop: options.stop.clone(),
        ignore_eos: options.ignore_eos,
        logprobs: options.logprobs,
        score_prompt: prompt.echo.is_some() && options.logprobs.is_some(),
        scope,
        stream: options.stream,
    }
}

impl ChoiceState {
    fn new(index: usize, prompt: &Prompt, options: &Options, tokenizer: &Tokenizer) -> ChoiceState {
        let text = prompt.echo.clone().unwrap_or_default();
        let mut scores = Vec::new();
        if prompt.echo.is_some() && options.logprobs.is_some() {
            let placed = prompt.tokens.iter().zip(offsets::in_prompt(tokenizer, &prompt.tokens, &text));
            scores.extend(placed.map(|(&token, offset)| TokenScore { token, offset, scored: None }));
        }
        let prompt_ids = if options.token_ids { prompt.tokens.clone() } else { Vec::new() };
        ChoiceState {
            prompt_tokens: prompt.tokens.len(),
            scored_prompt: 1,
            characters: Utf8Decoder::default(),
            offset: text.chars().count(),
            last_token: None,
            finished: false,
            part: Part {
                choice: index,
                opens_choice: true,
                delta: Delta { text, ..Delta::default() },
                echoed_scores: scores.len(),
                scores,
                prompt_ids,
                ..Part::default()
            },
        }
    }

    fn score_prompt(&mut self, scores: Vec<Logprobs>) {
        for (entry, scored) in self.part.scores.iter_mut().skip(self.scored_prompt).zip(scores) {
            entry.scored = Some(scored);
            self.scored_prompt += 1;
        }
    }

    fn add(&mut self, token: Token, delta: Delta, scored: Option<Logprobs>, tokenizer: &Tokenizer) {
        self.part.delta.append(delta);
        if scored.is_some() {
            self.part.scores.push(TokenScore { token, offset: self.offset, scored });
            // The event's text lags while it may be a stop string, so offsets follow the token's own bytes.
            self.offset += self.characters.push(tokenizer.piece(token)).chars().count();
        }
    }

    fn take(&mut self) -> Part {
        let earlier_calls = self.part.earlier_calls + self.part.delta.calls.len();
        let next = Part { choice: self.part.choice, earlier_calls, ..Part::default() };
        mem::replace(&mut self.part, next)
    }
}
