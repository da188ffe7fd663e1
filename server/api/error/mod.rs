//! Why a request fails, in words that every dialect shares.
//!
//! Clients decide from a message's wording whether to shorten the chat and retry. So only [`Overflow`] may say
//! "context length", "context window", "context limit" or "too many tokens".

mod formats;

use std::borrow::Cow;
use std::fmt;

use axum::http::{Method, StatusCode};
use candor_models::gguf::FileChanged;
use serde::Serialize;

pub(super) use self::formats::{ErrorFormat, write_errors};
use crate::allowance::work::Interrupted;
use crate::chat::TemplateError;
use crate::plan::LimitedBy;

#[derive(Debug, thiserror::Error)]
pub(super) enum ApiError {
    #[error("the request's body must be a JSON object: {0}")]
    Body(String),
    #[error(
        "the request is over this server's limit of {0} bytes, in which each JSON value counts as 16 more. Send \
         less, or give the server more memory"
    )]
    TooLarge(usize),
    #[error("the request was given up: {0}")]
    Interrupted(#[from] Interrupted),
    #[error(
        "the replies would take at least {needed} bytes, and this server has {limit} for one request's. Ask for fewer \
         prompts, samples or log-probabilities at a time, or give the server more memory"
    )]
    ReplyTooLarge { needed: usize, limit: usize },
    #[error("the request's body arrived too slowly. Send it again")]
    Stalled,
    #[error("`{field}` {problem}")]
    Field { field: String, problem: String },
    #[error(transparent)]
    Template(TemplateError),
    #[error("{0}")]
    Overflow(Overflow),
    #[error("there is no route {0}. Chat is at /v1/chat/completions, and raw prompts at /v1/completions")]
    NoRoute(String),
    #[error("{1} does not take {0} requests")]
    WrongMethod(Method, String),
    #[error("{0} is not supported: {1}")]
    NotServed(String, &'static str),
    #[error("{0}")]
    WrongKindOfModel(&'static str),
    #[error("the API key is missing or wrong. Send it in the header `Authorization: Bearer KEY` or `X-Api-Key: KEY`")]
    Unauthorized,
    #[error("requests with this {header} header are refused. To allow them, start the server with {flag}")]
    Foreign { header: &'static str, flag: &'static str },
    #[error("{0}")]
    UnknownModel(String),
    #[error("{0} is not loaded. A request for a reply loads it")]
    NotLoaded(String),
    #[error("{model} cannot be served: {cause}")]
    CannotServe { model: String, cause: String },
    #[error("the process of {model} did not answer: {cause}. Send the request again")]
    ChildLost { model: String, cause: String },
    #[error("Loading model")]
    Loading,
    #[error("the queue is full: {0} requests are running or waiting. Try again shortly, or raise --max-queue")]
    QueueFull(usize),
    #[error("every slot is busy")]
    NoSlot,
    #[error("the server shut down before the reply was complete. Send the request again")]
    ShutDown,
    #[error(transparent)]
    FileChanged(#[from] FileChanged),
    #[error("the request failed inside the server: {0}")]
    Internal(String),
}

impl From<TemplateError> for ApiError {
    fn from(error: TemplateError) -> ApiError {
        match error {
            TemplateError::Interrupted(interrupted) => interrupted.into(),
            other => ApiError::Template(other),
        }
    }
}

impl ApiError {
    /// `problem` completes a sentence that begins with the field's name.
    pub(super) fn field(field: impl Into<String>, problem: impl Into<String>) -> ApiError {
        ApiError::Field { field: field.into(), problem: problem.into() }
    }

    pub(super) fn unsupported(field: impl Into<String>) -> ApiError {
        ApiError::field(
            field,
            "is not supported with this value, and ignoring it would change the result. Leave it out",
        )
    }

    pub(super) fn unenforceable(field: &str, cause: &str) -> ApiError {
        ApiError::field(field, format!("cannot be enforced: {cause}"))
    }

    pub(super) fn status(&self) -> StatusCode {
        match self {
            ApiError::Body(_)
            | ApiError::Field { .. }
            | ApiError::Template(_)
            | ApiError::WrongKindOfModel(_)
            | ApiError::Overflow(_)
            | ApiError::ReplyTooLarge { .. } => StatusCode::BAD_REQUEST,
            ApiError::Stalled => StatusCode::REQUEST_TIMEOUT,
            ApiError::TooLarge(_) | ApiError::Interrupted(_) => StatusCode::PAYLOAD_TOO_LARGE,
            ApiError::NoRoute(_) | ApiError::UnknownModel(_) => StatusCode::NOT_FOUND,
            ApiError::NotLoaded(_) => StatusCode::CONFLICT,
            ApiError::WrongMethod(..) => StatusCode::METHOD_NOT_ALLOWED,
            ApiError::NotServed(..) => StatusCode::NOT_IMPLEMENTED,
            ApiError::Unauthorized => StatusCode::UNAUTHORIZED,
            ApiError::Foreign { .. } => StatusCode::FORBIDDEN,
            ApiError::Loading
            | ApiError::QueueFull(_)
            | ApiError::NoSlot
            | ApiError::ShutDown
            | ApiError::ChildLost { .. }
            | ApiError::FileChanged(_) => StatusCode::SERVICE_UNAVAILABLE,
            ApiError::Internal(_) | ApiError::CannotServe { .. } => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    /// The request's field that is at fault.
    pub(super) fn param(&self) -> Option<&str> {
        match self {
            ApiError::Field { field, .. } => Some(field),
            ApiError::Template(_) => Some("messages"),
            ApiError::UnknownModel(_) => Some("model"),
            ApiError::Overflow(overflow) => Some(&overflow.field),
            _ => None,
        }
    }
}

/// A prompt that does not fit. It serializes as the figures that an error carries beside its message.
#[derive(Debug, Serialize)]
pub(super) struct Overflow {
    #[serde(skip)]
    pub(super) field: Cow<'static, str>,
    pub(super) n_prompt_tokens: usize,
    pub(super) n_ctx: usize,
    pub(super) n_ctx_train: usize,
    pub(super) limited_by: WindowLimit,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) n_prompt_tokens_is_lower_bound: bool,
    /// A last sentence for the person who reads it.
    #[serde(skip)]
    pub(super) advice: Cow<'static, str>,
}

/// What set a request's window.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum WindowLimit {
    Request,
    #[serde(untagged)]
    Plan(LimitedBy),
}

/// The repetition is deliberate: each clause is the one that some client matches. A double quote or a thousands
/// separator would stop litellm from matching, and the served window must be the first limit named.
impl fmt::Display for Overflow {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Overflow { n_prompt_tokens: tokens, n_ctx: window, n_ctx_train: trained, advice, .. } = self;
        let cause = match self.limited_by {
            WindowLimit::Plan(LimitedBy::Model) => "the model",
            WindowLimit::Plan(LimitedBy::Memory) => "memory",
            WindowLimit::Plan(LimitedBy::Flag) => "the --ctx flag",
            WindowLimit::Request => "num_ctx in the request",
        };
        write!(
            f,
            "prompt is too long: {tokens} tokens > {window} maximum; request ({tokens} tokens) exceeds the available \
             context size ({window} tokens). This model's maximum context length is {window} tokens on this server \
             (file allows {trained}; {cause} is the cause). Nothing was dropped. "
        )?;
        if self.n_prompt_tokens_is_lower_bound {
            f.write_str("Counting stopped early, so the prompt may be longer still. ")?;
        } else if tokens == window {
            f.write_str("The reply needs room for one token. ")?;
        }
        f.write_str(advice)
    }
}
