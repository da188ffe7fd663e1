//! `POST /v1/chat/completions`.

use candor_models::Token;
use candor_models::tokenizer::Tokenizer;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Route, finish_reason, logprobs, tools};
use crate::api::defaults::reserved_variable;
use crate::api::error::ApiError;
use crate::api::fields::Fields;
use crate::api::reply::Part;
use crate::api::request::{Input, Options, Request};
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

pub(super) struct Chat;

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

#[derive(Serialize)]
struct Choice<'a, L> {
    index: usize,
    #[serde(flatten)]
    said: Said<'a>,
    logprobs: Option<L>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<&'a [Token]>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Said<'a> {
    Message(Text<'a>),
    Delta(Text<'a>),
}

#[derive(Serialize)]
struct Text<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<Role>,
    /// The inner `None` is the `null` of a message that has only calls.
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<Option<&'a str>>,
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning_content: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Value>,
}

impl Route for Chat {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const OPENS_UNSCORED: bool = true;
    const ONE_PROMPT: bool = true;

    fn read(fields: &Fields, options: Options) -> Result<Request, ApiError> {
        let mut options = Options { logprobs: alternatives(fields)?, ..options };
        tools::choice(fields)?.demand(fields, &mut options.demands)?;
        Ok(Request { input: Input::Chat(conversation(fields, Content::Required)?), options })
    }

    fn choice<'a>(part: &'a Part, options: &Options, tokenizer: &'a Tokenizer) -> impl Serialize + 'a {
        let said = &part.said;
        let calls = (part.earlier_calls..).zip(&said.calls).map(|(index, call)| {
            let function = json!({"name": call.name, "arguments": call.arguments.get()});
            let mut call = json!({"id": call.id, "type": "function", "function": function});
            if options.stream {
                call["index"] = index.into();
            }
            call
        });
        let content = (!said.text.is_empty() || said.calls.is_empty()).then_some(&*said.text);
        let has_called = part.earlier_calls + said.calls.len() > 0;
        let text = Text {
            role: part.opens_choice.then_some(Role::Assistant),
            content: (part.opens_choice || !said.text.is_empty()).then_some(content),
            reasoning_content: &said.reasoning,
            tool_calls: calls.collect(),
        };
        Choice {
            index: part.choice,
            said: if options.stream { Said::Delta(text) } else { Said::Message(text) },
            logprobs: (!part.scores.is_empty()).then(|| logprobs::rows(&part.scores, tokenizer)),
            finish_reason: finish_reason(part)
                .map(|reason| if reason == "stop" && has_called { "tool_calls" } else { reason }),
            token_ids: options.token_ids.then_some(&part.token_ids),
        }
    }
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
    let content = match wire.content {
        None if content == Content::Optional || matches!(wire.role, Role::Assistant | Role::Tool) => {
            wire.refusal.unwrap_or_default()
        }
        content => text_of(content.unwrap_or_default(), &field("content"))?,
    };
    Ok(Message {
        role: wire.role,
        content,
        name: wire.name.or(wire.tool_name),
        reasoning: wire.reasoning_content.or(wire.thinking).or(wire.reasoning),
        tool_calls: wire.tool_calls.into_iter().flatten().map(|wire| call(fields, wire)).collect::<Result<_, _>>()?,
        tool_call_id: wire.tool_call_id,
        origins: vec![index],
    })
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
