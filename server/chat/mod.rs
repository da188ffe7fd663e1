//! From a conversation to the text of a prompt.
//!
//! Every dialect reads its request into a [`Conversation`]. [`Templates`] turns that into a draft, which renders
//! any subset of the messages, and [`trim()`] chooses the subset when all of them are too long.

mod jinja;
mod template;
mod trim;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub(crate) use template::{TemplateError, Templates};
pub(crate) use trim::{Room, Truncation, trim};

/// Everything that a request hands to the chat template.
pub(crate) struct Conversation {
    pub(crate) messages: Vec<Message>,
    /// Tool definitions in OpenAI's shape, which is the one that templates read.
    pub(crate) tools: Vec<Value>,
    /// Further template variables, such as `enable_thinking`.
    pub(crate) variables: Map<String, Value>,
    pub(crate) reasoning_effort: Option<String>,
    pub(crate) add_generation_prompt: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Message {
    pub(crate) role: Role,
    pub(crate) content: String,
    pub(crate) name: Option<String>,
    pub(crate) reasoning: Option<String>,
    pub(crate) tool_calls: Vec<ToolCall>,
    /// On a tool's result, the call that it answers.
    pub(crate) tool_call_id: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Role {
    System,
    Developer,
    #[default]
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug)]
pub(crate) struct ToolCall {
    pub(crate) id: Option<String>,
    pub(crate) name: String,
    pub(crate) arguments: Value,
}
