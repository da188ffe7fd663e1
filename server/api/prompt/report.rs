//! What every response says about the window and about anything that the client would not otherwise notice.

use std::collections::BTreeSet;

use axum::http::{HeaderMap, HeaderName};
use serde::Serialize;
use serde_json::{Value, json};

use super::Omissions;
use crate::chat::Truncation;
use crate::output::ParseWarning;

const NAMED_CHARACTERS: usize = 8;
const DROPPED_HEADER: HeaderName = HeaderName::from_static("x-context-dropped-messages");
const CUT_HEADER: HeaderName = HeaderName::from_static("x-context-truncated-inputs");
const NAMED_INPUTS: usize = 16;

#[derive(Debug, Serialize)]
pub(in crate::api) struct Report {
    context: ContextReport,
    warnings: Vec<WireWarning>,
}

#[derive(Debug, Serialize)]
struct ContextReport {
    window: usize,
    prompt_tokens: usize,
    truncation: Option<Loss>,
}

#[derive(Debug, Serialize)]
#[serde(untagged)]
enum Loss {
    Messages(Truncation),
    Ends(CutInputs),
}

/// An embedder's inputs that have lost their ends.
#[derive(Debug, Default, Serialize)]
pub(super) struct CutInputs {
    pub(super) truncated_inputs: Vec<usize>,
    pub(super) dropped_tokens: usize,
    /// Of the longest.
    pub(super) original_prompt_tokens: usize,
    /// Whether counting stopped early in some input.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_lower_bound: bool,
}

/// `inputs 1, 4, 9 and 20 more`.
fn listed(inputs: &[usize]) -> String {
    let named = Vec::from_iter(inputs.iter().take(NAMED_INPUTS).map(usize::to_string)).join(", ");
    let more =
        if inputs.len() > NAMED_INPUTS { format!(" and {} more", inputs.len() - NAMED_INPUTS) } else { String::new() };
    format!("input{} {named}{more}", if inputs.len() > 1 { "s" } else { "" })
}

#[derive(Debug, Serialize)]
struct WireWarning {
    code: &'static str,
    message: String,
}

pub(in crate::api) enum Warning {
    WindowReached,
    MemoryReached,
    /// The positions of messages that the template leaves out of the prompt.
    NotRendered(Vec<usize>),
    /// Those of tool calls and results that the model sees as plain text.
    ToolsAsText(Vec<usize>),
    NamesNotRendered(Vec<usize>),
    /// Those of messages with reasoning that only another provider can read.
    SealedReasoning(Vec<usize>),
    /// Characters that the vocabulary has no tokens for, and whether each was given a stand-in.
    UnknownCharacters {
        unknown: BTreeSet<char>,
        replaced: bool,
    },
    /// Those of messages that were joined or given a turn before them, for a template that wants the speakers to alternate.
    OutOfTurn(Vec<usize>),
    GenericToolPrompt,
    /// The names of tools.
    SchemasLoosened(Vec<String>),
    ToolCallsNotParsed,
    Reply(ParseWarning),
    /// What the request asked about reasoning, and the template has no way to say.
    ReasoningNotSet(&'static str),
    ReasoningOverBudget,
    /// The window that the request asked for, which is more than the server has.
    WindowNotGranted(usize),
    /// The indices of an embedder's inputs in which the unknown token stands for some text.
    UnknownTokens {
        in_query: bool,
        inputs: Vec<usize>,
    },
    /// Those whose text the tokenizer makes nothing of.
    Blank(Vec<usize>),
    /// Those that are token ids without the special tokens that the model expects around a text.
    Unframed(Vec<usize>),
}

impl Report {
    /// This and [`Self::of_inputs`] are the only ways to record a truncation, so that none goes without its warnings.
    pub(in crate::api) fn new(window: usize, prompt_tokens: usize, truncation: Option<Truncation>) -> Report {
        let note = truncation.as_ref().map(|Truncation { dropped_messages, dropped_tokens, original_prompt_tokens }| {
            let message = format!(
                "dropped the oldest messages ({} of them, {dropped_tokens} of {original_prompt_tokens} tokens) to fit \
                 the context window of {window} tokens",
                dropped_messages.len()
            );
            tracing::warn!("{message}");
            WireWarning { code: "context_truncated", message }
        });
        let truncation = truncation.map(Loss::Messages);
        Report { context: ContextReport { window, prompt_tokens, truncation }, warnings: Vec::from_iter(note) }
    }

    /// For an embedder's inputs, of which the longest has `prompt_tokens`.
    pub(super) fn of_inputs(window: usize, prompt_tokens: usize, cut: CutInputs) -> Report {
        let mut report = Report::new(window, prompt_tokens, None);
        if !cut.truncated_inputs.is_empty() {
            let (least, tokens) = (if cut.is_lower_bound { "at least " } else { "" }, cut.dropped_tokens);
            let inputs = listed(&cut.truncated_inputs);
            let message = format!(
                "dropped {least}{tokens} tokens from the end of {inputs} to fit the context window of {window} tokens"
            );
            tracing::warn!("{message}");
            report.warnings.push(WireWarning { code: "context_truncated", message });
            report.context.truncation = Some(Loss::Ends(cut));
        }
        report
    }

    /// Adds a warning, unless another choice of the same request already has.
    pub(in crate::api) fn warn(&mut self, warning: Warning) {
        let (code, message) = match warning {
            Warning::WindowReached => (
                "context_window_reached",
                format!("the reply was cut off at the end of the context window of {} tokens", self.context.window),
            ),
            Warning::MemoryReached => (
                "reply_memory_reached",
                "the reply was cut off at the memory that one request may use. Stream it, ask for fewer choices or \
                 log-probabilities, or give the server more memory"
                    .into(),
            ),
            Warning::WindowNotGranted(asked) => (
                "num_ctx_above_window",
                format!(
                    "num_ctx asks for {asked} tokens, but the context window is {} tokens; GET /v1/context says why",
                    self.context.window
                ),
            ),
            Warning::NotRendered(messages) if messages.is_empty() => {
                ("messages_not_rendered", "the model's chat template leaves out the system prompt".into())
            }
            Warning::NotRendered(messages) => (
                "messages_not_rendered",
                format!("the model's chat template leaves out the text or the tool calls of messages {messages:?}"),
            ),
            Warning::ToolsAsText(messages) => (
                "tool_messages_as_text",
                format!(
                    "the model's chat template has no place for the tool calls or results of messages {messages:?}, so \
                     they are given as plain text"
                ),
            ),
            Warning::NamesNotRendered(messages) => (
                "names_not_rendered",
                format!("the model's chat template leaves out the `name` of messages {messages:?}"),
            ),
            Warning::SealedReasoning(messages) => (
                "reasoning_not_readable",
                format!("the redacted or encrypted reasoning of messages {messages:?} cannot be read, and is left out"),
            ),
            Warning::UnknownCharacters { unknown, replaced } => {
                let named =
                    unknown.iter().take(NAMED_CHARACTERS).map(|&character| format!("U+{:04X}", u32::from(character)));
                let more = if unknown.len() > NAMED_CHARACTERS { " and others" } else { "" };
                let fate = if replaced { "sees a stand-in for each" } else { "does not see them" };
                let named = named.collect::<Vec<_>>().join(", ");
                (
                    "characters_not_in_vocabulary",
                    format!("the vocabulary has no tokens for {named}{more}, so the model {fate}"),
                )
            }
            Warning::UnknownTokens { in_query, inputs } => {
                let places = in_query.then(|| "the query".to_owned()).into_iter().chain((!inputs.is_empty()).then(|| listed(&inputs)));
                let places = Vec::from_iter(places).join(" and ");
                ("text_not_in_vocabulary", format!("the vocabulary cannot spell some of {places}, so the model sees its unknown token there"))
            }
            Warning::Blank(inputs) => {
                ("input_without_tokens", format!("the text of {} has no tokens, so its result means nothing", listed(&inputs)))
            }
            Warning::Unframed(inputs) => (
                "token_ids_not_framed",
                format!(
                    "the token ids of {} lack the special tokens that this model has around a text. If they come from \
                     another tokenizer, the vectors mean nothing: send text instead",
                    listed(&inputs)
                ),
            ),
            Warning::OutOfTurn(messages) => (
                "turns_rearranged",
                format!(
                    "the model's chat template needs the user and the model to take turns, so messages {messages:?} are \
                     joined to the one before, or have a short turn put beside them"
                ),
            ),
            Warning::GenericToolPrompt => (
                "generic_tool_prompt",
                "the model's chat template has no place for tools, so they are described in the system prompt. The model \
                 may not have been trained to call them"
                    .into(),
            ),
            Warning::SchemasLoosened(tools) => (
                "tool_schema_not_enforced",
                format!("no grammar can express all of the schemas of {tools:?}, so a call may not follow those in every respect"),
            ),
            Warning::Reply(ParseWarning::BrokenCall) => {
                ("tool_call_malformed", "a tool call was malformed or cut off after its first part had been sent".into())
            }
            Warning::Reply(ParseWarning::RepairedCall) => (
                "tool_call_repaired",
                "a tool call stood in the reasoning, lacked its tags, was not valid JSON or had a value of another type than \
                 its schema's, and is given as it was meant"
                    .into(),
            ),
            Warning::ToolCallsNotParsed => (
                "tool_calls_not_parsed",
                "the chat template writes tool calls in a syntax that is not known, so any call comes back as text"
                    .into(),
            ),
            Warning::Reply(ParseWarning::MalformedCall) => {
                ("tool_call_malformed", "a tool call was malformed or cut off, so it is given as text".into())
            }
            Warning::Reply(ParseWarning::ExtraCalls) => (
                "tool_calls_dropped",
                "the model made several tool calls where the request or the chat template allows one, so only the \
                 first is given"
                    .into(),
            ),
            Warning::ReasoningNotSet(what) => {
                ("reasoning_not_set", format!("the model's chat template has no setting for {what}"))
            }
            Warning::ReasoningOverBudget => {
                ("reasoning_over_budget", "the model's reasoning was ended when it reached its budget".into())
            }
        };
        if self.warnings.iter().all(|note| note.code != code) {
            self.warnings.push(WireWarning { code, message });
        }
    }

    pub(in crate::api) fn warn_of(&mut self, omissions: Omissions) {
        self.warnings.extend(omissions.warnings().map(|(code, message)| WireWarning { code, message }));
    }

    pub(in crate::api) fn window(&self) -> usize {
        self.context.window
    }

    pub(in crate::api) fn is_truncated(&self) -> bool {
        self.context.truncation.is_some()
    }

    /// The same fields for a dialect in which `context` means something else.
    pub(in crate::api) fn renamed(&self) -> [(&'static str, Value); 2] {
        [("context_report", json!(self.context)), ("warnings", json!(self.warnings))]
    }

    pub(in crate::api) fn headers(&self) -> HeaderMap {
        let header = |loss: &Loss| match loss {
            Loss::Messages(cut) => (DROPPED_HEADER, cut.dropped_messages.len().into()),
            Loss::Ends(cut) => (CUT_HEADER, cut.truncated_inputs.len().into()),
        };
        self.context.truncation.iter().map(header).collect()
    }
}

impl From<&Report> for Value {
    fn from(report: &Report) -> Value {
        json!(report)
    }
}
