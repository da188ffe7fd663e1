//! A chat as every dialect reads it, before any template has seen it.

use serde::Serialize;
use serde_json::{Map, Value};

/// Everything that a request hands to the chat template.
#[derive(Clone, Default)]
pub(crate) struct Conversation {
    pub(crate) messages: Vec<Message>,
    /// Tool definitions in OpenAI's shape, which is the one that templates read.
    pub(crate) tools: Vec<Value>,
    /// Further template variables, such as `enable_thinking`.
    pub(crate) variables: Map<String, Value>,
    pub(crate) thinking: Thinking,
    pub(crate) ending: Ending,
}

impl Conversation {
    /// Adds a message for a dialect in which one turn may be several. Many templates need the roles to alternate.
    pub(crate) fn join(&mut self, message: Message) {
        match self.messages.last_mut() {
            Some(last) if last.role == message.role && matches!(last.role, Role::User | Role::Assistant) => {
                last.append(message);
            }
            _ => self.messages.push(message),
        }
    }
}

/// What a request asks about the model's reasoning. Whatever it leaves open is up to the template.
#[derive(Clone, Default)]
pub(crate) struct Thinking {
    pub(crate) enabled: Option<bool>,
    /// A level such as `low`, or `none` for no reasoning.
    pub(crate) effort: Option<String>,
    /// The tokens after which it is ended.
    pub(crate) budget: Option<usize>,
}

impl Thinking {
    /// A level also turns reasoning on or off, unless that is said apart.
    pub(crate) fn at(enabled: Option<bool>, effort: Option<String>) -> Thinking {
        Thinking { enabled: enabled.or(effort.as_ref().map(|effort| effort != "none")), effort, budget: None }
    }
}

/// How the prompt ends.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Ending {
    /// With the opening of the assistant's turn.
    #[default]
    NewTurn,
    /// With the end of the last message.
    Bare,
    /// Inside the last message, so that the model goes on with its text.
    Continued,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Message {
    pub(crate) role: Role,
    pub(crate) content: String,
    pub(crate) name: Option<String>,
    pub(crate) reasoning: Option<String>,
    /// Whether it came with reasoning that only another provider can read.
    pub(crate) has_sealed_reasoning: bool,
    /// The request's field for an image or the like that its last part came with.
    pub(crate) omitted: Option<String>,
    pub(crate) tool_calls: Vec<ToolCall>,
    /// On a tool's result, the call that it answers.
    pub(crate) tool_call_id: Option<String>,
    /// The positions in the request of what this was made from, which are what a report must name.
    pub(crate) origins: Vec<usize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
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

impl Role {
    pub(crate) fn instructs(self) -> bool {
        matches!(self, Role::System | Role::Developer)
    }
}

impl Message {
    /// Makes one message of two, with a paragraph for each.
    pub(crate) fn append(&mut self, next: Message) {
        let join = |text: &mut String, more: String| {
            *text += if text.is_empty() || more.is_empty() { "" } else { "\n\n" };
            *text += &more;
        };
        join(&mut self.content, next.content);
        if let Some(reasoning) = next.reasoning {
            join(self.reasoning.get_or_insert_default(), reasoning);
        }
        self.omitted = next.omitted;
        self.has_sealed_reasoning |= next.has_sealed_reasoning;
        self.tool_calls.extend(next.tool_calls);
        self.origins.extend(next.origins);
    }
}
