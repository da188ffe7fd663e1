//! What the engine is asked and what it answers: one validated job in, one stream of events out.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use candor_models::Token;

use super::Constraint;

/// How the next token is chosen. The steps apply in llama.cpp's order: penalties and bias, top-k, top-p, min-p,
/// temperature.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Sampling {
    /// 0 always takes the likeliest token.
    pub temperature: f32,
    /// 0 is off.
    pub top_k: usize,
    /// 1 is off.
    pub top_p: f32,
    /// 0 is off.
    pub min_p: f32,
    /// 1 is off.
    pub repeat_penalty: f32,
    /// How many of the latest tokens, the prompt's included, the three penalties look at. `usize::MAX` is all.
    pub repeat_last_n: usize,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub seed: Option<u64>,
    /// Negative infinity bans a token.
    pub logit_bias: Vec<(Token, f32)>,
}

/// The values that a request, a flag or a file may give.
impl Sampling {
    pub(crate) const TEMPERATURE: RangeInclusive<f32> = 0.0..=100.0;
    pub(crate) const PROBABILITY: RangeInclusive<f32> = 0.0..=1.0;
    pub(crate) const FACTOR: RangeInclusive<f32> = 0.01..=100.0;
    pub(crate) const PENALTY: RangeInclusive<f32> = -100.0..=100.0;
}

impl Default for Sampling {
    /// llama-server's defaults.
    fn default() -> Self {
        Self {
            temperature: 0.8,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            repeat_penalty: 1.0,
            repeat_last_n: 64,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            seed: None,
            logit_bias: Vec::new(),
        }
    }
}

/// One completion to generate.
#[derive(Clone, Debug)]
pub(crate) struct Job {
    /// Not empty, shorter than `window`, and all with an embedding in the model.
    pub prompt: Vec<Token>,
    /// The most tokens that prompt and reply may have together; at most the plan's window.
    pub window: usize,
    /// 0 only processes the prompt.
    pub max_tokens: usize,
    /// This many tokens come before an end token or a stop string can end the reply.
    pub min_tokens: usize,
    pub sampling: Sampling,
    pub constraint: Option<Constraint>,
    /// Control tokens that are spelled out in the text, where the others print nothing.
    pub spelled: Arc<[Token]>,
    /// Text that ends the reply, or the spelling of a control token that does.
    pub stop: Vec<String>,
    /// Bans the end tokens, as llama-server does.
    pub ignore_eos: bool,
    /// Asks for each token's log-probability, with this many alternatives.
    pub logprobs: Option<usize>,
    pub score_prompt: bool,
    /// Whether the job reads from and adds to the prefix cache.
    pub use_cache: bool,
    /// If false, `Token` events come many at a time, so that the receiver's thread is not woken for each.
    pub stream: bool,
}

/// A token's log-probability under the model's own distribution, before bias, penalties and temperature.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Scored {
    pub logprob: f32,
    /// The likeliest tokens, best first.
    pub top: Vec<(Token, f32)>,
}

/// A job's stream ends with exactly one `Done` or `Failed`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Event {
    /// Scores for `prompt[1..]`, in order, in several parts, before any `Token`.
    PromptScores(Vec<Scored>),
    /// `text` has whole characters only and is held back while it may be a stop string, so it may be empty.
    /// An end token is reported too, without text.
    Token {
        token: Token,
        text: String,
        scored: Option<Scored>,
    },
    /// `text` is what was still held back.
    Done {
        text: String,
        finish: Finish,
        stats: Stats,
    },
    Failed(String),
}

/// Why a reply ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Finish {
    EndToken,
    StopString(String),
    MaxTokens,
    Window,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Stats {
    /// Prompt tokens that came from the prefix cache.
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// From leaving the queue to the first token.
    pub prompt_time: Duration,
    /// From the first token to the last.
    pub generation_time: Duration,
}
