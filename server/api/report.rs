//! What every response says about the window and about anything that the client would not otherwise notice.

use axum::http::{HeaderMap, HeaderName};
use serde::Serialize;
use serde_json::{Value, json};

use crate::chat::Truncation;

const DROPPED_HEADER: HeaderName = HeaderName::from_static("x-context-dropped-messages");

#[derive(Debug, Serialize)]
pub(super) struct Report {
    context: Context,
    warnings: Vec<Note>,
}

#[derive(Debug, Serialize)]
struct Context {
    window: usize,
    prompt_tokens: usize,
    truncation: Option<Truncation>,
}

#[derive(Debug, Serialize)]
struct Note {
    code: &'static str,
    message: String,
}

pub(super) enum Warning {
    WindowReached,
    /// The positions of messages that the template leaves out of the prompt.
    NotRendered(Vec<usize>),
    ToolCallsNotParsed,
    /// The window that the request asked for, which is more than the server has.
    WindowNotGranted(usize),
}

impl Report {
    /// The only way to record a truncation, so that none goes without its warnings.
    pub(super) fn new(window: usize, prompt_tokens: usize, truncation: Option<Truncation>) -> Report {
        let note = truncation.as_ref().map(|Truncation { dropped_messages, dropped_tokens, original_prompt_tokens }| {
            let message = format!(
                "dropped the oldest messages ({} of them, {dropped_tokens} of {original_prompt_tokens} tokens) to fit \
                 the context window of {window} tokens",
                dropped_messages.len()
            );
            tracing::warn!("{message}");
            Note { code: "context_truncated", message }
        });
        Report { context: Context { window, prompt_tokens, truncation }, warnings: Vec::from_iter(note) }
    }

    /// Adds a warning, unless another choice of the same request already has.
    pub(super) fn warn(&mut self, warning: Warning) {
        let (code, message) = match warning {
            Warning::WindowReached => (
                "context_window_reached",
                format!("the reply was cut off at the end of the context window of {} tokens", self.context.window),
            ),
            Warning::WindowNotGranted(asked) => (
                "num_ctx_above_window",
                format!(
                    "num_ctx asks for {asked} tokens, but the context window is {} tokens; GET /v1/context says why",
                    self.context.window
                ),
            ),
            Warning::NotRendered(messages) => (
                "messages_not_rendered",
                format!("the model's chat template leaves out the text or the tool calls of messages {messages:?}"),
            ),
            Warning::ToolCallsNotParsed => (
                "tool_calls_not_parsed",
                "the model was given the tools, but any call that it makes comes back as text in the content".into(),
            ),
        };
        if self.warnings.iter().all(|note| note.code != code) {
            self.warnings.push(Note { code, message });
        }
    }

    pub(super) fn window(&self) -> usize {
        self.context.window
    }

    pub(super) fn is_truncated(&self) -> bool {
        self.context.truncation.is_some()
    }

    /// The same fields for a dialect in which `context` means something else.
    pub(super) fn renamed(&self) -> [(&'static str, Value); 2] {
        [("context_report", json!(self.context)), ("warnings", json!(self.warnings))]
    }

    pub(super) fn headers(&self) -> HeaderMap {
        self.context.truncation.iter().map(|cut| (DROPPED_HEADER, cut.dropped_messages.len().into())).collect()
    }
}
