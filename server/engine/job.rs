//! What the engine is asked and what it answers: one validated job in, one stream of events out.

use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use candor_models::Token;

use super::constraint::Constraint;
use super::sampling::Sampling;
use crate::output::{Delta, OutputFormat, ParseWarning};

/// Jobs share cached prefixes only within one scope. A hit shows in a job's timing and usage, so anyone in a scope can
/// find out its prompts a token at a time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CacheScope([u64; 2]);

impl CacheScope {
    /// The hash has 128 bits and a secret key, so nobody can aim at another's scope.
    pub(crate) fn of(owner: impl Hash) -> Self {
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self([false, true].map(|half| KEY.hash_one((half, &owner))))
    }
}

/// A kind of point at which a later request is likely to part from a sequence. In one conversation, a point takes the
/// place of the earlier ones of its own kind and of those listed before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Branch {
    /// Where a reply ended, or a sequence was stopped.
    End,
    /// Before the model's turn, which the client or the template may rewrite.
    Turn,
    /// The same after a user's message. At the next one, templates drop all the reasoning since.
    Question,
    /// After the instructions and tools, which other conversations share. Nothing takes its place.
    Opening,
}

/// After so many tokens of reasoning, the model is made to write the `ending`.
#[derive(Clone, Debug)]
pub(crate) struct ReasoningBudget {
    pub tokens: usize,
    pub ending: Vec<Token>,
}

/// One completion to generate.
#[derive(Clone, Debug)]
pub(crate) struct Job {
    /// Not empty, and all with an embedding in the model. It fills `window` only if `max_tokens` is 0.
    pub prompt: Vec<Token>,
    /// Positions in the prompt, in order.
    pub branches: Vec<(usize, Branch)>,
    /// The most tokens that prompt and reply may have together; at most the plan's window.
    pub window: usize,
    /// 0 only processes the prompt.
    pub max_tokens: usize,
    /// This many tokens come before an end token or a stop string can end the reply.
    pub min_tokens: usize,
    pub sampling: Sampling,
    /// It is copied when the job first draws a token.
    pub constraint: Option<Arc<Constraint>>,
    pub reasoning_budget: Option<ReasoningBudget>,
    /// Control tokens that are spelled out in the text, where the others print nothing.
    pub spelled: Arc<[Token]>,
    pub format: Arc<OutputFormat>,
    /// Text that ends the reply's answer, or the spelling of a control token that does.
    pub stop: Vec<String>,
    /// Bans the end tokens, as llama-server does.
    pub ignore_eos: bool,
    /// Asks for each token's log-probability, with this many alternatives.
    pub logprobs: Option<usize>,
    pub score_prompt: bool,
    /// Where in the prefix cache the job reads and adds, if it does.
    pub scope: Option<CacheScope>,
    /// If false, `Token` events come many at a time, so that the receiver's thread is not woken for each.
    pub stream: bool,
}

/// A token's log-probability under the model's own distribution, before bias, penalties and temperature.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Logprobs {
    pub logprob: f32,
    /// The likeliest tokens, best first.
    pub top: Vec<(Token, f32)>,
}

/// A job's stream ends with exactly one of `Done` and the events after it.
#[derive(Debug)]
pub(crate) enum Event {
    /// Scores for `prompt[1..]`, in order, in several parts, before any `Token`.
    PromptScores(Vec<Logprobs>),
    /// `delta` lags while it may be a marker or a stop string, so it may be empty. An end token is reported too.
    Token {
        token: Token,
        delta: Delta,
        scored: Option<Logprobs>,
        at: Instant,
    },
    /// `delta` is what was still held back.
    Done {
        delta: Delta,
        warnings: Vec<ParseWarning>,
        finish: FinishReason,
        stats: JobStats,
    },
    /// Why the constraint cannot be followed any further.
    Unenforceable(String),
    /// The job's bias leaves no token to draw.
    AllBanned,
    Failed(String),
}

/// Why a reply ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum FinishReason {
    EndToken,
    StopString(String),
    MaxTokens,
    Window,
    /// The request's replies have all the memory that one request may use.
    Memory,
}

impl FinishReason {
    /// Whether a limit ended the reply before the model was done.
    pub(crate) fn is_cut_off(&self) -> bool {
        matches!(self, FinishReason::MaxTokens | FinishReason::Window | FinishReason::Memory)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct JobStats {
    /// Prompt tokens that came from the prefix cache.
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// Those of the completion tokens that were reasoning.
    pub reasoning_tokens: usize,
    pub reached_reasoning_budget: bool,
    /// Drafts that were computed, and those of them that spared a step.
    pub drafts: usize,
    pub accepted_drafts: usize,
    /// From being submitted to leaving the queue.
    pub queue_time: Duration,
    /// From leaving the queue to the first token.
    pub prompt_time: Duration,
    /// From the first token to the last.
    pub generation_time: Duration,
}
