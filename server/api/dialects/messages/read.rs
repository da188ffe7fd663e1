//! The request of `/v1/messages`.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::error::ApiError;
use crate::api::request::chat::{text_of, variables, with_status};
use crate::api::request::fields::{Fields, tagged};
use crate::api::request::{Options, Request, RequestInput, options, tools};
use crate::chat::{Conversation, Ending, Message, Role, Thinking, ToolCall};
use crate::output::{OutputOptions, ToolChoice};

const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("mcp_servers", &["[]"]),
    ("container", &[]),
    ("context_management", &["{}", r#"{"edits": []}"#, KEEP_THINKING]),
    ("n", &["1"]),
    ("n_cmpl", &["1"]),
];
/// Claude Code sends this edit, which removes nothing.
const KEEP_THINKING: &str = r#"{"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}"#;

#[derive(Deserialize)]
#[serde(expecting = "a message with a role and content")]
struct BlocksMessage {
    role: Role,
    content: Value,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum WireBlock {
    Text {
        text: String,
    },
    Thinking {
        thinking: String,
    },
    /// Another provider's reasoning, which only that provider can read.
    RedactedThinking,
    ToolUse {
        id: String,
        name: String,
        input: Value,
    },
    ToolResult {
        tool_use_id: String,
        content: Option<Value>,
        is_error: Option<bool>,
    },
}

#[derive(Deserialize)]
#[serde(expecting = "a tool with a name and an input_schema")]
struct AnthropicTool {
    r#type: Option<String>,
    name: Option<String>,
    description: Option<String>,
    input_schema: Option<Value>,
    strict: Option<bool>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a type")]
struct WireChoice {
    #[serde(flatten)]
    kind: ChoiceKind,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize, PartialEq)]
#[serde(tag = "type", rename_all = "lowercase")]
enum ChoiceKind {
    Auto,
    Any,
    Tool { name: String },
    None,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum WireThinking {
    Enabled { budget_tokens: Option<usize> },
    Adaptive,
    Disabled,
}

#[derive(Default, Deserialize)]
struct OutputConfig {
    effort: Option<String>,
    format: Option<Value>,
}

pub(super) fn request(fields: &Fields, defaults: &Options) -> Result<Request, ApiError> {
    let options = options::read(fields, defaults)?;
    let choice = fields.get::<WireChoice>("tool_choice")?;
    let format = match fields.get::<OutputConfig>("output_config")?.and_then(|config| config.format) {
        Some(format) => Some(("output_config.format", format)),
        None => fields.get("output_format")?.map(|format| ("output_format", format)),
    };
    let output = OutputOptions {
        single_call: choice.as_ref().is_some_and(|choice| choice.disable_parallel_tool_use == Some(true)),
        tool_choice: match choice.map(|choice| choice.kind) {
            Some(ChoiceKind::Any) => ToolChoice::Required,
            Some(ChoiceKind::Tool { name }) => ToolChoice::Named(name),
            _ => ToolChoice::Auto,
        },
        schema: format.map_or(Ok(options.output.schema), |(field, format)| tools::schema(field, format))?,
        ..options.output
    };
    let options = Options {
        stop: fields.get("stop_sequences")?.unwrap_or(options.stop),
        reasoning_budget: match fields.get("thinking")? {
            Some(WireThinking::Enabled { budget_tokens }) => budget_tokens,
            _ => None,
        },
        output,
        ..options
    };
    Ok(Request { input: RequestInput::Chat(conversation(fields)?), options })
}

pub(super) fn conversation(fields: &Fields) -> Result<Conversation, ApiError> {
    fields.refuse_unless_neutral(UNSUPPORTED)?;
    let mut chat = Conversation { variables: variables(fields)?, ..Conversation::default() };
    for (index, wire) in fields.list("messages")?.into_iter().enumerate() {
        messages(index, wire)?.into_iter().for_each(|message| chat.join(message));
    }
    match chat.messages.last() {
        None => return Err(ApiError::field("messages", "must have at least one message")),
        Some(last) if last.role == Role::Assistant && last.tool_calls.is_empty() => chat.ending = Ending::Continued,
        Some(_) => {}
    }
    let system = fields.get("system")?.map(|system| text_of(system, "system")).transpose()?;
    if let Some(content) = system.filter(|system| !system.is_empty()) {
        chat.messages.insert(0, Message { role: Role::System, content, ..Message::default() });
    }
    if fields.get::<WireChoice>("tool_choice")?.is_none_or(|choice| choice.kind != ChoiceKind::None) {
        chat.tools = fields.list("tools")?.into_iter().enumerate().map(tool).collect::<Result<_, _>>()?;
    }
    chat.thinking = Thinking {
        enabled: fields.get("thinking")?.and_then(|thinking| match thinking {
            WireThinking::Enabled { .. } => Some(true),
            WireThinking::Adaptive => None,
            WireThinking::Disabled => Some(false),
        }),
        effort: fields.get::<OutputConfig>("output_config")?.unwrap_or_default().effort,
        binding: None,
    };
    Ok(chat)
}

/// Each tool result becomes a message of its own, ahead of one with everything else.
fn messages(index: usize, BlocksMessage { role, content }: BlocksMessage) -> Result<Vec<Message>, ApiError> {
    let field = format!("messages[{index}].content");
    let mut message = Message { role, origins: vec![index], ..Message::default() };
    let Value::Array(blocks) = content else {
        return Ok(vec![Message { content: text_of(content, &field)?, ..message }]);
    };
    let (mut messages, mut texts, mut thoughts) = (Vec::new(), Vec::new(), Vec::new());
    for (position, block) in blocks.into_iter().enumerate() {
        let field = format!("{field}[{position}]");
        let invalid = |cause| ApiError::field(&field, format!("is not a block that this server takes: {cause}"));
        match tagged(&block).map_err(invalid)? {
            WireBlock::Text { text } => texts.push(text),
            WireBlock::Thinking { thinking } => thoughts.push(thinking),
            WireBlock::RedactedThinking => message.has_sealed_reasoning = true,
            WireBlock::ToolUse { id, name, input } => {
                message.tool_calls.push(ToolCall { id: Some(id), name, arguments: input });
            }
            WireBlock::ToolResult { tool_use_id, content, is_error } => {
                let mut content = content.unwrap_or(json!(""));
                // A search for tools answers with references. The model has been shown every tool already.
                for part in content.as_array_mut().into_iter().flatten().filter(|part| part["type"] == "tool_reference")
                {
                    *part = json!({"type": "text", "text": part["tool_name"]});
                }
                let result = text_of(content, &format!("{field}.content"))?;
                messages.push(Message {
                    role: Role::Tool,
                    content: with_status(result, (is_error == Some(true)).then_some("error")),
                    tool_call_id: Some(tool_use_id),
                    origins: vec![index],
                    ..Message::default()
                });
            }
        }
    }
    if messages.is_empty() || !texts.is_empty() || !thoughts.is_empty() || !message.tool_calls.is_empty() {
        let reasoning = (!thoughts.is_empty()).then(|| thoughts.join("\n"));
        messages.push(Message { content: texts.join("\n"), reasoning, ..message });
    }
    Ok(messages)
}

fn tool((index, wire): (usize, AnthropicTool)) -> Result<Value, ApiError> {
    let field = format!("tools[{index}]");
    match (wire.r#type.as_deref(), wire.name) {
        (None | Some("custom"), Some(name)) => {
            Ok(tools::definition(name, wire.description, wire.input_schema, wire.strict))
        }
        (None | Some("custom"), None) => Err(ApiError::field(field, "must have a `name`")),
        (Some(kind), _) => Err(tools::built_in(field, kind)),
    }
}
