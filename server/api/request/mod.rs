//! The one request that every dialect produces, and the checks that it must pass.
//!
//! The other files read the fields that several dialects spell alike, which is mostly as OpenAI does.

pub(super) mod chat;
pub(super) mod content;
pub(super) mod defaults;
pub(super) mod embedding;
pub(super) mod fields;
mod harmless;
pub(super) mod mend;
mod naming;
pub(super) mod options;
pub(super) mod raw;
mod sampling;
pub(super) mod tools;

use std::fmt::Display;
use std::ops::RangeInclusive;

use candor_models::Token;

pub(super) use self::naming::{Naming, RequestId};
use super::error::ApiError;
use crate::chat::Conversation;
use crate::engine::Sampling;
use crate::output::OutputOptions;

const MAX_SAMPLES: usize = 128;
const MAX_CHOICES: usize = 2048;
const MAX_ALTERNATIVES: usize = 100;
const MAX_STOPS: usize = 256;
const MAX_STOP_BYTES: usize = 4096;

pub(super) struct Request {
    pub(super) input: RequestInput,
    pub(super) options: Options,
}

pub(super) enum RequestInput {
    Chat(Conversation),
    /// Prompts that no template touches, each with replies of its own.
    Raw(Vec<RawPrompt>),
}

pub(super) enum RawPrompt {
    Text(String),
    Tokens(Vec<Token>),
}

#[derive(Clone)]
pub(super) struct Options {
    /// How many replies each prompt gets.
    pub(super) samples: usize,
    /// `None` goes on until the model stops or the window ends.
    pub(super) max_tokens: Option<usize>,
    pub(super) min_tokens: usize,
    pub(super) sampling: Sampling,
    pub(super) output: OutputOptions,
    /// The tokens after which the model is made to end its reasoning.
    pub(super) reasoning_budget: Option<usize>,
    pub(super) stop: Vec<String>,
    pub(super) ignore_eos: bool,
    /// Asks for log-probabilities, with this many alternatives to each token.
    pub(super) logprobs: Option<usize>,
    /// Begins each reply with its raw prompt.
    pub(super) echo: bool,
    /// Asks for the ids of the prompt's tokens and the reply's.
    pub(super) token_ids: bool,
    /// Tokens of earlier turns, which go before a chat's own.
    pub(super) history: Vec<Token>,
    pub(super) use_cache: bool,
    /// Requests share cached prefixes only if this is the same, and their key too.
    pub(super) cache_salt: Option<String>,
    /// The window that the request asks for. It gets the server's if that is smaller.
    pub(super) window: Option<usize>,
    /// `None` takes the server's policy.
    pub(super) on_overflow: Option<OnOverflow>,
    pub(super) stream: bool,
    pub(super) stream_usage: StreamUsage,
}

/// Which events of a stream carry its usage.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum StreamUsage {
    None,
    Last,
    Every,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(super) enum OnOverflow {
    Error,
    Truncate,
}

impl OnOverflow {
    pub(super) fn truncating(truncates: bool) -> OnOverflow {
        if truncates { OnOverflow::Truncate } else { OnOverflow::Error }
    }
}

impl Request {
    pub(super) fn needs_grammar(&self) -> bool {
        let tools = if let RequestInput::Chat(chat) = &self.input { &chat.tools[..] } else { &[] };
        self.options.output.needs_grammar(tools.iter().any(|tool| tool["function"]["strict"] == true))
    }

    pub(super) fn validate(&self, vocabulary: usize) -> Result<(), ApiError> {
        let Options { samples, min_tokens, max_tokens, sampling, stop, logprobs, .. } = &self.options;
        within("n", *samples, 1..=MAX_SAMPLES)?;
        match &self.input {
            RequestInput::Chat(chat) => check("messages", !chat.messages.is_empty(), "must have at least one message")?,
            RequestInput::Raw(prompts) => {
                check("prompt", !prompts.is_empty(), "must not be empty")?;
                let most = MAX_CHOICES / samples;
                check("prompt", prompts.len() <= most, format_args!("may hold {most} prompts when n is {samples}"))?;
            }
        }
        within("min_tokens", *min_tokens, 0..=max_tokens.unwrap_or(usize::MAX))?;
        for setting in &Sampling::REALS {
            within(setting.name, setting.get(sampling), setting.valid.clone())?;
        }
        known("logit_bias", sampling.logit_bias.iter().map(|&(token, _)| token), vocabulary)?;
        check("logit_bias", sampling.logit_bias.iter().all(|&(_, bias)| bias < f32::INFINITY), "must be finite")?;
        let field = if matches!(self.input, RequestInput::Chat(_)) { "top_logprobs" } else { "logprobs" };
        within(field, logprobs.unwrap_or(0), 0..=MAX_ALTERNATIVES)?;
        let few_stops = stop.len() <= MAX_STOPS && stop.iter().all(|stop| stop.len() <= MAX_STOP_BYTES);
        check("stop", few_stops, format_args!("may have {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes each"))
    }
}

fn check(field: &str, holds: bool, problem: impl Display) -> Result<(), ApiError> {
    if holds { Ok(()) } else { Err(ApiError::field(field, problem.to_string())) }
}

fn within<T: PartialOrd + Display>(field: &str, value: T, valid: RangeInclusive<T>) -> Result<(), ApiError> {
    let (low, high) = (valid.start(), valid.end());
    check(field, valid.contains(&value), format_args!("must be from {low} to {high}, not {value}"))
}

pub(super) fn known(field: &str, tokens: impl Iterator<Item = Token>, vocabulary: usize) -> Result<(), ApiError> {
    let highest = tokens.max().unwrap_or(0);
    let problem = format!("has the token id {highest}, but this model's ids are below {vocabulary}");
    check(field, (highest as usize) < vocabulary, problem)
}
