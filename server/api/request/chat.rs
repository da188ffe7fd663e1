//! A chat's messages and tools, and what is done to them in every dialect.

use std::collections::VecDeque;

use serde_json::{Map, Value, json};

use super::content::{ContentText, result};
use super::defaults::reserved_variable;
use super::fields::Fields;
use super::{mend, tools};
use crate::api::error::ApiError;
use crate::api::prompt::Omission;
use crate::chat::{Conversation, Ending, Message, Role, Thinking, ToolCall};

const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("functions", &["[]"]),
    ("function_call", &[r#""auto""#, r#""none""#]),
    ("modalities", &[r#"["text"]"#]),
    ("audio", &[]),
    ("web_search_options", &[]),
    ("chat_template", &[]),
    ("documents", &["[]"]),
    ("add_special_tokens", &["false"]),
    ("echo", &["false"]),
    ("n_probs", &["0"]),
];
pub(in crate::api) const VERBOSITY: (&str, &[&str]) = ("verbosity", &[r#""medium""#]);

/// Whether a user's or a system's message must have content. Ollama's clients leave an empty one out.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::api) enum Content {
    Required,
    Optional,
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
    fields.warn_unless_neutral(&[VERBOSITY])?;
    let mut chat =
        Conversation { variables: variables(fields)?, thinking: thinking(fields)?, ..Conversation::default() };
    let mut is_prefix = false;
    for (index, wire) in fields.objects("messages")?.enumerate() {
        let wire = wire?;
        is_prefix = wire.get("prefix")? == Some(true);
        chat.messages.push(Message { origins: vec![index], ..message(&wire, content)? });
    }
    chat.ending =
        match (fields.get("continue_final_message")?.unwrap_or(is_prefix), fields.get("add_generation_prompt")?) {
            (true, Some(true)) => {
                return Err(ApiError::field("continue_final_message", "cannot go with `add_generation_prompt`"));
            }
            (true, _) => Ending::Continued,
            (_, Some(false)) => Ending::Bare,
            _ => Ending::NewTurn,
        };
    for tool in fields.objects("tools")? {
        chat.tools.extend(tools::nested_definition(&tool?)?);
    }
    tools::choice(fields)?.narrow(&mut chat.tools);
    completed(chat)
}

/// Pairs results with their calls, and refuses a question about something that the model cannot read. Agents send what
/// a tool has shown them as a user's message after its result, and that is no question.
pub(in crate::api) fn completed(mut chat: Conversation) -> Result<Conversation, ApiError> {
    let mut unanswered = VecDeque::new();
    for message in &mut chat.messages {
        match message.role {
            Role::Assistant => unanswered = message.tool_calls.iter().map(|call| call.id.clone()).collect(),
            Role::Tool => {
                message.tool_call_id =
                    [message.tool_call_id.take(), unanswered.pop_front().flatten()].into_iter().flatten().next()
            }
            _ => {}
        }
    }
    let mut latest = chat.messages.iter().rev().filter(|message| !message.role.instructs());
    let question = latest.next().filter(|last| last.role == Role::User);
    match question.and_then(|question| question.omitted.clone()) {
        Some(part) if latest.next().is_none_or(|before| before.role != Role::Tool) => {
            Err(ApiError::field(part, "must be text: images, audio and files are not supported"))
        }
        _ => Ok(chat),
    }
}

/// Has the model go on with a last message of its own.
pub(in crate::api) fn continue_own(chat: &mut Conversation) {
    let is_text = |last: &Message| last.role == Role::Assistant && last.tool_calls.is_empty();
    // An empty one only opens its turn.
    if chat.messages.len() > 1 {
        chat.messages.pop_if(|last| is_text(last) && last.content.is_empty() && last.reasoning.is_none());
    }
    if chat.messages.last().is_some_and(is_text) {
        chat.ending = Ending::Continued;
    }
}

/// As OpenAI's two dialects and OpenRouter spell it.
pub(in crate::api) fn thinking(fields: &Fields) -> Result<Thinking, ApiError> {
    let reasoning = fields.object("reasoning")?;
    // The reasoning is given whole, so it needs no summary.
    reasoning.first::<Value>(&["summary", "generate_summary"])?;
    let effort = fields.get("reasoning_effort")?.or(reasoning.get("effort")?);
    let enabled = reasoning.get("enabled")?;
    Ok(Thinking { budget: reasoning.get("max_tokens")?, ..Thinking::at(enabled, effort) })
}

pub(in crate::api) fn variables(fields: &Fields) -> Result<Map<String, Value>, ApiError> {
    let variables = fields.get("chat_template_kwargs")?.unwrap_or_default();
    match reserved_variable(&variables) {
        Some(name) => Err(ApiError::field(format!("chat_template_kwargs.{name}"), "belongs at the top of the request")),
        None => Ok(variables),
    }
}

pub(in crate::api) fn role(message: &Fields) -> Result<Role, ApiError> {
    Ok(match &*message.require::<String>("role")?.trim().to_lowercase() {
        "system" => Role::System,
        "developer" => Role::Developer,
        "user" | "human" => Role::User,
        "assistant" | "model" => Role::Assistant,
        "tool" | "function" | "ipython" => Role::Tool,
        _ => return Err(message.invalid("role", "must be system, developer, user, assistant or tool")),
    })
}

fn message(wire: &Fields, content: Content) -> Result<Message, ApiError> {
    let (role, name, call_id) = (role(wire)?, wire.first(&["name", "tool_name"])?, wire.get("tool_call_id")?);
    let mut text = ContentText::of(role);
    if role != Role::Tool {
        text.add(wire, "content")?;
    }
    if wire.get::<Vec<serde::de::IgnoredAny>>("images")?.is_some_and(|images| !images.is_empty()) {
        wire.note(Omission::Content, &wire.path_of("images"));
        text.stand_in(wire.path_of("images"), "image");
    }
    if role == Role::Tool {
        let mut result = Message { name, ..result(wire, "content", call_id)? };
        result.append(text.message(role));
        return Ok(result);
    }
    if content == Content::Required && role != Role::Assistant && wire.raw("content").is_none() {
        return Err(wire.invalid("content", "must be a string or a list of parts"));
    }
    let mut message = Message { name, ..text.message(role) };
    if let Some(refusal) = wire.get::<String>("refusal")?.filter(|refusal| !message.content.contains(refusal)) {
        message.content = if message.content.is_empty() { refusal } else { format!("{}\n{refusal}", message.content) };
    }
    for name in ["reasoning_content", "thinking", "reasoning"] {
        let spelled = wire.get(name)?;
        message.reasoning = message.reasoning.filter(|first| !first.is_empty() || spelled.is_none()).or(spelled);
    }
    // OpenRouter's record of another provider's reasoning.
    message.has_sealed_reasoning =
        wire.raw("reasoning_details").is_some_and(|json| json != "[]") && message.reasoning.is_none();
    for wire in wire.objects("tool_calls")? {
        let wire = wire?;
        let (kind, arguments) = if wire.kind()? == "custom" { ("custom", "input") } else { ("function", "arguments") };
        message.tool_calls.push(call(wire.get("id")?, &wire.object(kind)?, arguments)?);
    }
    if wire.raw("function_call").is_some() {
        message.tool_calls.push(call(None, &wire.object("function_call")?, "arguments")?);
    }
    Ok(message)
}

/// Clients send arguments as JSON in a string, and templates expect the object. An agent also sends a model's broken
/// call back to it along with the error, and what is no object is put inside one.
pub(in crate::api) fn call(id: Option<String>, call: &Fields, arguments_name: &str) -> Result<ToolCall, ApiError> {
    let mut arguments = call.get(arguments_name)?.unwrap_or(json!({}));
    while let Value::String(text) = &arguments {
        call.charge(text)?;
        let mut json = text.trim().as_bytes().to_vec();
        if mend::lone_surrogates(&mut json) {
            call.note(Omission::Surrogate, &call.path_of(arguments_name));
        }
        let Ok(parsed) = serde_json::from_slice(if [&b""[..], b"null"].contains(&&*json) { b"{}" } else { &json })
        else {
            break;
        };
        arguments = parsed;
    }
    if !arguments.is_object() {
        call.note(Omission::Arguments, &call.path_of(arguments_name));
        arguments = json!({arguments_name: arguments});
    }
    Ok(ToolCall { id, name: call.require("name")?, arguments })
}
