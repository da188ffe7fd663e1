//! The request of `/v1/messages`.

use serde_json::Value;

use crate::api::error::ApiError;
use crate::api::prompt::Omission;
use crate::api::request::chat::{call, completed, continue_own, role, variables};
use crate::api::request::content::{ContentText, result};
use crate::api::request::fields::Fields;
use crate::api::request::{Options, Request, RequestInput, options, tools};
use crate::chat::{Conversation, Message, Role, Thinking};
use crate::output::ToolChoice;

const UNSUPPORTED: &[(&str, &[&str])] = &[("container", &[]), ("n", &["1"]), ("n_cmpl", &["1"])];
/// Claude Code sends this edit, which removes nothing.
const KEEP_THINKING: &str = r#"{"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}"#;

pub(super) fn request(fields: &Fields, defaults: &Options) -> Result<Request, ApiError> {
    let mut options = options::read(fields, defaults)?;
    options.stop = fields.get("stop_sequences")?.unwrap_or(options.stop);
    let (choice, config) = (fields.object("tool_choice")?, fields.object("output_config")?);
    options.output.single_call = choice.get("disable_parallel_tool_use")? == Some(true);
    options.output.tool_choice = match &*choice.kind()? {
        "any" => ToolChoice::Required,
        "tool" => ToolChoice::Named(choice.require("name")?),
        "auto" | "none" => ToolChoice::Auto,
        "" if fields.raw("tool_choice").is_none() => ToolChoice::Auto,
        _ => return Err(choice.invalid("type", "must be auto, any, tool or none")),
    };
    let formats = [
        tools::schema(&config, "format", "output_config.format")?,
        tools::schema(fields, "output_format", "output_format")?,
    ];
    options.output.schema = formats.into_iter().flatten().next().or(options.output.schema);
    Ok(Request { input: RequestInput::Chat(conversation(fields, &choice, &config)?), options })
}

fn conversation(fields: &Fields, choice: &Fields, config: &Fields) -> Result<Conversation, ApiError> {
    fields.refuse_unless_neutral(UNSUPPORTED)?;
    fields.warn_unless_neutral(&[("context_management", &["{}", r#"{"edits": []}"#, KEEP_THINKING])])?;
    let mut chat = Conversation { variables: variables(fields)?, ..Conversation::default() };
    for (index, wire) in fields.objects("messages")?.enumerate() {
        messages(&wire?)?.into_iter().for_each(|message| chat.join(Message { origins: vec![index], ..message }));
    }
    if chat.messages.is_empty() {
        return Err(ApiError::field("messages", "must have at least one message"));
    }
    continue_own(&mut chat);
    let system = ContentText::default().read(fields, "system")?.message(Role::System);
    if !system.content.is_empty() {
        chat.messages.insert(0, system);
    }
    for tool in fields.objects("tools")? {
        chat.tools.extend(definition(&tool?)?);
    }
    for server in fields.objects("mcp_servers")? {
        server?.omit(Omission::Tool, "MCP server");
    }
    if choice.kind()? == "none" {
        chat.tools.clear();
    }
    let thinking = fields.object("thinking")?;
    let enabled = match &*thinking.kind()? {
        "enabled" => Some(true),
        "disabled" => Some(false),
        "" | "adaptive" => None,
        _ => return Err(thinking.invalid("type", "must be enabled, disabled or adaptive")),
    };
    // Here an effort is also about the length of the answer, so it does not turn reasoning on.
    chat.thinking = Thinking { enabled, effort: config.get("effort")?, budget: thinking.get("budget_tokens")? };
    completed(chat)
}

/// Each tool result becomes a message of its own, ahead of one with everything else.
fn messages(wire: &Fields) -> Result<Vec<Message>, ApiError> {
    let role = role(wire)?;
    let (mut text, mut messages) = (ContentText::of(role), Vec::new());
    match wire.raw("content").ok_or_else(|| wire.invalid("content", "is required"))? {
        list if list.starts_with('[') => {}
        _ => return Ok(vec![text.read(wire, "content")?.message(role)]),
    }
    let (mut thoughts, mut tool_calls, mut has_sealed_reasoning) = (Vec::<String>::new(), Vec::new(), false);
    for block in wire.objects("content")? {
        let block = block?;
        match &*block.kind()? {
            "thinking" => thoughts.push(block.require("thinking")?),
            // Another provider's reasoning, which only that provider can read.
            "redacted_thinking" => (has_sealed_reasoning, _) = (true, block.raw("data")),
            "tool_use" => tool_calls.push(call(block.get("id")?, &block, "input")?),
            "tool_result" => messages.push(result(&block, "content", block.get("tool_use_id")?)?),
            _ => text.add_part(&block)?,
        }
    }
    if messages.is_empty() || !text.is_empty() || !thoughts.is_empty() || !tool_calls.is_empty() {
        let reasoning = (!thoughts.is_empty()).then(|| thoughts.join("\n"));
        messages.push(Message { reasoning, tool_calls, has_sealed_reasoning, ..text.message(role) });
    }
    Ok(messages)
}

fn definition(tool: &Fields) -> Result<Option<Value>, ApiError> {
    match &*tool.kind()? {
        "" | "custom" => tools::definition(tool, "input_schema").map(Some),
        kind => {
            tool.omit(Omission::Tool, kind);
            Ok(None)
        }
    }
}
