//! A chat's messages and tools.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::defaults::reserved_variable;
use super::fields::Fields;
use super::tools;
use crate::api::error::ApiError;
use crate::chat::{Conversation, Ending, Message, Role, Thinking, ToolCall};

const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("functions", &["[]"]),
    ("function_call", &[r#""auto""#, r#""none""#]),
    ("modalities", &[r#"["text"]"#]),
    ("audio", &[]),
    ("web_search_options", &[]),
    ("verbosity", &[r#""medium""#]),
    ("reasoning", &["{}"]),
    ("reasoning_budget", &["-1"]),
    ("chat_template", &[]),
    ("documents", &["[]"]),
    ("add_special_tokens", &["false"]),
    ("echo", &["false"]),
    ("n_probs", &["0"]),
];

/// Whether a user's or a system's message must have content. Ollama's clients leave an empty one out.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::api) enum Content {
    Required,
    Optional,
}

#[derive(Deserialize)]
#[serde(expecting = "a message with a role and content")]
struct WireMessage {
    role: Role,
    content: Option<Value>,
    refusal: Option<String>,
    name: Option<String>,
    tool_name: Option<String>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    thinking: Option<String>,
    tool_calls: Option<Vec<WireCall>>,
    tool_call_id: Option<String>,
    function_call: Option<Value>,
    audio: Option<Value>,
    images: Option<Vec<Value>>,
    prefix: Option<bool>,
    status: Option<Value>,
    is_error: Option<bool>,
    /// OpenRouter's record of another provider's reasoning.
    reasoning_details: Option<Value>,
}

#[derive(Deserialize)]
#[serde(expecting = "a tool call with a function")]
struct WireCall {
    id: Option<String>,
    function: WireFunction,
}

#[derive(Deserialize)]
#[serde(expecting = "a function with a name and arguments")]
struct WireFunction {
    name: String,
    arguments: Option<Value>,
}

/// How many alternatives each token's log-probability comes with, if those are asked for.
pub(in crate::api) fn alternatives(fields: &Fields) -> Result<Option<usize>, ApiError> {
    match (fields.get("logprobs")?, fields.get("top_logprobs")?) {
        (Some(true), alternatives) => Ok(Some(alternatives.unwrap_or(0))),
        (_, None | Some(0)) => Ok(None),
        _ => Err(ApiError::field("top_logprobs", "needs `logprobs` to be true")),
    }
}

pub(in crate::api) fn conversation(fields: &Fields, content: Content) -> Result<Conversation, ApiError> {
    fields.refuse_unless_neutral(UNSUPPORTED)?;
    let messages = fields.list("messages")?.into_iter().enumerate();
    let ending = match (fields.get("continue_final_message")?, fields.get("add_generation_prompt")?) {
        (Some(true), Some(true)) => {
            return Err(ApiError::field("continue_final_message", "cannot go with `add_generation_prompt`"));
        }
        (Some(true), _) => Ending::Continued,
        (_, Some(false)) => Ending::Bare,
        _ => Ending::NewTurn,
    };
    Ok(Conversation {
        messages: messages.map(|(index, wire)| message(fields, index, wire, content)).collect::<Result<_, _>>()?,
        tools: definitions(fields)?,
        variables: variables(fields)?,
        thinking: Thinking {
            enabled: None,
            effort: fields.get("reasoning_effort")?,
            binding: Some("reasoning_effort"),
        },
        ending,
    })
}

pub(in crate::api) fn variables(fields: &Fields) -> Result<Map<String, Value>, ApiError> {
    let variables = fields.get("chat_template_kwargs")?.unwrap_or_default();
    match reserved_variable(&variables) {
        Some(name) => Err(ApiError::field(format!("chat_template_kwargs.{name}"), "belongs at the top of the request")),
        None => Ok(variables),
    }
}

fn definitions(fields: &Fields) -> Result<Vec<Value>, ApiError> {
    let mut definitions: Vec<Value> = fields.list("tools")?;
    if let Some(index) = definitions.iter().position(|tool| !tool["function"]["name"].is_string()) {
        return Err(ApiError::field(format!("tools[{index}]"), "must be a function tool, with `function.name`"));
    }
    tools::choice(fields)?.narrow(&mut definitions);
    Ok(definitions)
}

fn message(fields: &Fields, index: usize, wire: WireMessage, content: Content) -> Result<Message, ApiError> {
    let field = |name: &str| format!("messages[{index}].{name}");
    let unsupported = [
        ("function_call", wire.function_call.is_some()),
        ("audio", wire.audio.is_some()),
        ("images", wire.images.is_some_and(|images| !images.is_empty())),
        ("prefix", wire.prefix == Some(true)),
    ];
    if let Some((name, _)) = unsupported.into_iter().find(|&(_, present)| present) {
        return Err(ApiError::unsupported(field(name)));
    }
    let mut content = match wire.content {
        None if content == Content::Optional || matches!(wire.role, Role::Assistant | Role::Tool) => String::new(),
        content => text_of(content.unwrap_or_default(), &field("content"))?,
    };
    if let Some(refusal) = wire.refusal.filter(|refusal| !content.contains(refusal)) {
        content = if content.is_empty() { refusal } else { format!("{content}\n{refusal}") };
    }
    if wire.role == Role::Tool {
        let status = wire.status.as_ref().and_then(Value::as_str);
        content = with_status(content, wire.is_error.filter(|failed| *failed).map_or(status, |_| Some("error")));
    }
    let mut spellings = [wire.reasoning_content, wire.thinking, wire.reasoning].into_iter().flatten();
    let reasoning =
        spellings.next().map(|first| spellings.find(|other| first.is_empty() && !other.is_empty()).unwrap_or(first));
    Ok(Message {
        role: wire.role,
        content,
        name: wire.name.or(wire.tool_name),
        has_sealed_reasoning: reasoning.is_none() && wire.reasoning_details.is_some_and(|details| details != json!([])),
        reasoning,
        tool_calls: wire.tool_calls.into_iter().flatten().map(|wire| call(fields, wire)).collect::<Result<_, _>>()?,
        tool_call_id: wire.tool_call_id,
        origins: vec![index],
    })
}

/// A tool's result, with its status in front unless it succeeded. Templates have no other place for that.
pub(in crate::api) fn with_status(result: String, status: Option<&str>) -> String {
    match status {
        None | Some("" | "completed" | "success" | "ok") => result,
        Some("failed" | "error") => format!("Error: {result}"),
        Some(status) => format!("Status: {status}\n{result}"),
    }
}

/// The text of content that is a string or a list of parts, which then get a line each.
pub(in crate::api) fn text_of(content: Value, field: &str) -> Result<String, ApiError> {
    let parts = match content {
        Value::String(text) => return Ok(text),
        Value::Array(parts) => parts,
        _ => return Err(ApiError::field(field, "must be a string or a list of text parts")),
    };
    let texts = parts.iter().enumerate().map(|(index, part)| {
        let text = match part["type"].as_str() {
            Some("text" | "input_text" | "output_text" | "reasoning_text" | "summary_text") => part["text"].as_str(),
            Some("refusal") => part["refusal"].as_str(),
            _ => None,
        };
        let problem = "must be a text part: images, audio and files are not supported";
        text.ok_or_else(|| ApiError::field(format!("{field}[{index}]"), problem))
    });
    Ok(texts.collect::<Result<Vec<_>, _>>()?.join("\n"))
}

fn call(fields: &Fields, WireCall { id, function }: WireCall) -> Result<ToolCall, ApiError> {
    Ok(ToolCall { id, name: function.name, arguments: arguments(fields, function.arguments)? })
}

/// Clients send arguments as JSON in a string, and templates expect the object. Text that is not JSON stays text,
/// because an agent sends a model's malformed call back to it along with the error.
pub(in crate::api) fn arguments(fields: &Fields, written: Option<Value>) -> Result<Value, ApiError> {
    Ok(match written {
        Some(Value::String(text)) if !text.trim().is_empty() => {
            fields.charge(&text)?;
            serde_json::from_str(&text).unwrap_or(text.into())
        }
        Some(Value::String(_)) | None => json!({}),
        Some(value) => value,
    })
}
