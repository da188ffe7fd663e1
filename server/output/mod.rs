//! The structure of a model's reply: reasoning, text and tool calls.
//!
//! A [`Syntax`] describes how one family of models marks those, and the same description drives both directions. The
//! [`Detokenizer`] takes a reply apart as it arrives, with the `parser`, `call`, `values` and `stop`. The `grammar` forces one into
//! shape, with rules in `lark` for `json` and for `tagged`, `delimited` or `python` arguments, or from `gbnf`, if its schemas are within the
//! `limits`.

mod call;
mod delimited;
mod delta;
mod detokenizer;
mod gbnf;
mod grammar;
mod json;
mod json_string;
mod lark;
mod limits;
mod long_string;
mod loosening;
mod parser;
mod python;
mod schema;
mod sent;
mod spelling;
mod stop;
mod syntax;
mod tagged;
#[cfg(test)]
mod tests;
mod trimmer;
mod values;

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

pub(crate) use call::Call;
pub(crate) use delta::{Delta, ParseWarning};
pub(crate) use detokenizer::{Detokenizer, Utf8Decoder};
pub(crate) use grammar::{Grammar, GrammarError};
pub(crate) use limits::{GRAMMAR_STACK_BYTES, LEVEL_STACK_BYTES};
#[cfg(any(test, fuzzing))]
pub(crate) use parser::Parser;
pub(crate) use syntax::Syntax;

/// What a request asks of its replies.
#[derive(Clone, Debug, Default)]
pub(crate) struct OutputOptions {
    pub(crate) tool_choice: ToolChoice,
    /// Allows one tool call at most.
    pub(crate) single_call: bool,
    /// Hands on a long call's arguments as they are written.
    pub(crate) streams_calls: bool,
    pub(crate) schema: Option<Schema>,
    /// Leaves reasoning in the text, tags and all.
    pub(crate) inline_reasoning: bool,
}

impl OutputOptions {
    pub(crate) fn needs_grammar(&self, has_strict_tool: bool) -> bool {
        has_strict_tool || self.tool_choice != ToolChoice::Auto || self.schema.is_some()
    }
}

/// What a reply's text is held to, and the request's field that gave it.
#[derive(Clone, Debug)]
pub(crate) struct Schema {
    pub(crate) field: &'static str,
    /// A JSON schema, or as a string, a grammar in GBNF.
    pub(crate) value: Value,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum ToolChoice {
    #[default]
    Auto,
    Required,
    Named(String),
}

/// Where in the assistant's turn a prompt leaves off.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Start {
    Turn,
    /// The template has opened the reasoning.
    Reasoning,
    /// The template has closed the reasoning, which is how most turn it off.
    Answer,
    /// The reply continues text that the request began.
    Text,
}

/// All that is known about a request's replies before they begin.
#[derive(Debug)]
pub(crate) struct OutputFormat {
    syntax: Syntax,
    start: Start,
    tools: Vec<Tool>,
    /// Where in `tools` the first of each name is.
    positions: HashMap<String, usize>,
    options: OutputOptions,
}

#[derive(Clone, Debug)]
struct Tool {
    name: String,
    parameters: Value,
    /// Whether its calls must follow `parameters` even when the model is free not to make any.
    strict: bool,
}

impl OutputFormat {
    /// `tools` are definitions in OpenAI's shape.
    pub(crate) fn new(syntax: Syntax, start: Start, tools: Vec<Value>, options: OutputOptions) -> Arc<OutputFormat> {
        let tool = |mut tool: Value| Tool {
            name: tool["function"]["name"].as_str().unwrap_or_default().to_owned(),
            parameters: tool.pointer_mut("/function/parameters").map(Value::take).unwrap_or_default(),
            strict: tool["function"]["strict"] == true,
        };
        OutputFormat::of(syntax, start, tools.into_iter().map(tool).collect(), options)
    }

    fn of(syntax: Syntax, start: Start, tools: Vec<Tool>, options: OutputOptions) -> Arc<OutputFormat> {
        let positions = tools.iter().enumerate().rev().map(|(position, tool)| (tool.name.clone(), position)).collect();
        Arc::new(OutputFormat { syntax, start, tools, positions, options })
    }

    /// For the continuation of a raw prompt, which has no markers.
    pub(crate) fn raw(options: OutputOptions) -> Arc<OutputFormat> {
        OutputFormat::new(Syntax::default(), Start::Turn, Vec::new(), options)
    }

    /// Whether the model has tools, but writes its calls in a way that no syntax describes.
    pub(crate) fn misses_calls(&self) -> bool {
        !self.tools.is_empty() && self.syntax.calls.is_none()
    }

    /// What the model is made to write when its reasoning has to end.
    pub(crate) fn end_of_reasoning(&self) -> Option<String> {
        self.syntax.end_of_reasoning(self.calls().is_some())
    }

    fn needs_grammar(&self) -> bool {
        self.options.needs_grammar(self.tools.iter().any(|tool| tool.strict))
    }

    /// The syntax of calls, if the model has any tool to call.
    fn calls(&self) -> Option<&'static syntax::Calls> {
        self.syntax.calls.filter(|_| !self.tools.is_empty())
    }

    fn tool(&self, name: &str) -> Option<&Tool> {
        self.positions.get(name).map(|&position| &self.tools[position])
    }
}
