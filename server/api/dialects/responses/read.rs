//! The request of `/v1/responses`.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::api::error::ApiError;
use crate::api::request::chat::{arguments, text_of, variables, with_status};
use crate::api::request::fields::{Fields, tagged};
use crate::api::request::{Options, Request, RequestInput, options, tools};
use crate::chat::{Conversation, Message, Role, Thinking, ToolCall};

const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("background", &["false"]),
    ("prompt", &[]),
    ("context_management", &["[]"]),
    ("top_logprobs", &["0"]),
    ("n", &["1"]),
    ("n_cmpl", &["1"]),
];

/// What the response needs of the request.
pub(super) struct ResponseEcho {
    /// The fields that a response repeats.
    pub(super) echoed: Map<String, Value>,
    /// For each tool in a namespace, by the one name that the model knows it by, its two names.
    namespaced: HashMap<String, Value>,
}

impl ResponseEcho {
    /// The fields that say which tool a call is for.
    pub(super) fn naming(&self, name: &str) -> Value {
        self.namespaced.get(name).cloned().unwrap_or_else(|| json!({"name": name}))
    }
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum InputItem {
    Message { role: Role, content: Value },
    Reasoning { content: Option<Value>, summary: Option<Value>, encrypted_content: Option<String> },
    FunctionCall { call_id: String, name: String, namespace: Option<String>, arguments: Option<Value> },
    FunctionCallOutput { call_id: String, output: Value, status: Option<String> },
}

#[derive(Deserialize)]
#[serde(expecting = "a tool with a type")]
struct ResponsesTool {
    r#type: String,
    name: Option<String>,
    description: Option<String>,
    parameters: Option<Value>,
    strict: Option<bool>,
    tools: Option<Vec<ResponsesTool>>,
}

#[derive(Deserialize)]
struct WireReasoning {
    effort: Option<String>,
}

pub(super) fn request(fields: &Fields, defaults: &Options) -> Result<(Request, ResponseEcho), ApiError> {
    fields.refuse_unless_neutral(UNSUPPORTED)?;
    if let Some(name) = ["previous_response_id", "conversation"].into_iter().find(|name| fields.raw(name).is_some()) {
        return Err(ApiError::field(name, "cannot be used, because nothing is stored. Send the whole chat as `input`"));
    }
    let mut options = options::read(fields, defaults)?;
    options.max_tokens = fields.get("max_output_tokens")?.or(options.max_tokens);
    let text = fields.object("text")?;
    text.refuse_unless_neutral(&[("verbosity", &[r#""medium""#])]).map_err(|error| error.inside("text"))?;
    if let Some(format) = text.get("format")? {
        options.output.schema = tools::schema("text.format", format)?;
    }
    let choice = tools::choice(fields)?;
    choice.demand(fields, &mut options.output)?;

    let mut echo = ResponseEcho { echoed: Map::new(), namespaced: HashMap::new() };
    let usual = [("tools", json!([])), ("tool_choice", json!("auto")), ("parallel_tool_calls", json!(true))];
    for (name, usual) in usual.into_iter().chain(["metadata", "max_output_tokens"].map(|name| (name, Value::Null))) {
        echo.echoed.insert(name.into(), fields.get(name)?.unwrap_or(usual));
    }
    let mut chat = Conversation {
        variables: variables(fields)?,
        thinking: Thinking {
            enabled: None,
            effort: fields.get::<WireReasoning>("reasoning")?.and_then(|reasoning| reasoning.effort),
            binding: Some("reasoning.effort"),
        },
        ..Conversation::default()
    };
    for (index, tool) in fields.list("tools")?.into_iter().enumerate() {
        add_tool(&format!("tools[{index}]"), tool, None, &mut chat.tools, &mut echo)?;
    }
    choice.narrow(&mut chat.tools);
    input(fields, &mut chat)?;
    if let Some(content) = fields.get::<String>("instructions")?.filter(|text| !text.is_empty()) {
        chat.messages.insert(0, Message { role: Role::System, content, ..Message::default() });
    }
    Ok((Request { input: RequestInput::Chat(chat), options }, echo))
}

fn input(fields: &Fields, chat: &mut Conversation) -> Result<(), ApiError> {
    let items = match fields.raw("input") {
        Some(text) if text.starts_with('"') => {
            vec![json!({"role": "user", "content": fields.require::<String>("input")?})]
        }
        _ => fields.list("input")?,
    };
    if items.is_empty() {
        return Err(ApiError::field("input", "must be text, or a list of at least one item"));
    }
    for (index, item) in items.into_iter().enumerate() {
        chat.join(Message { origins: vec![index], ..message(fields, &format!("input[{index}]"), item)? });
    }
    Ok(())
}

fn message(fields: &Fields, field: &str, mut item: Value) -> Result<Message, ApiError> {
    if let Value::Object(item) = &mut item {
        item.entry("type").or_insert("message".into());
    }
    let text = |content, name| text_of(content, &format!("{field}.{name}"));
    let invalid = |cause| ApiError::field(field, format!("is not an item that this server takes: {cause}"));
    let assistant = Message { role: Role::Assistant, ..Message::default() };
    Ok(match tagged(&item).map_err(invalid)? {
        InputItem::Message { role, content } => {
            Message { role, content: text(content, "content")?, ..Message::default() }
        }
        InputItem::Reasoning { content, summary, encrypted_content } => {
            let parts = [(content, "content"), (summary, "summary")].into_iter();
            let mut given = parts.filter_map(|(parts, name)| Some((parts.filter(|parts| *parts != json!([]))?, name)));
            let first = given.next();
            let has_sealed_reasoning = encrypted_content.is_some_and(|sealed| !sealed.is_empty())
                && first.as_ref().is_none_or(|(_, name)| *name != "content");
            let reasoning = first.map(|(parts, name)| text(parts, name)).transpose()?;
            Message { reasoning, has_sealed_reasoning, ..assistant }
        }
        InputItem::FunctionCall { call_id, name, namespace, arguments: written } => {
            let name = qualified(namespace.as_deref(), &name);
            let call = ToolCall { id: Some(call_id), name, arguments: arguments(fields, written)? };
            Message { tool_calls: vec![call], ..assistant }
        }
        InputItem::FunctionCallOutput { call_id, output, status } => Message {
            role: Role::Tool,
            content: with_status(text(output, "output")?, status.as_deref()),
            tool_call_id: Some(call_id),
            ..Message::default()
        },
    })
}

fn qualified(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or(name.to_owned(), |namespace| format!("{namespace}__{name}"))
}

/// Templates know a flat list of functions, so a namespace becomes a prefix of its tools' names, and its description
/// opens that of the first.
fn add_tool(
    field: &str,
    tool: ResponsesTool,
    namespace: Option<&str>,
    definitions: &mut Vec<Value>,
    echo: &mut ResponseEcho,
) -> Result<(), ApiError> {
    match (&*tool.r#type, tool.name) {
        ("function", Some(name)) => {
            let known_as = qualified(namespace, &name);
            if namespace.is_some() {
                echo.namespaced.insert(known_as.clone(), json!({"name": name, "namespace": namespace}));
            }
            definitions.push(tools::definition(known_as, tool.description, tool.parameters, tool.strict));
        }
        ("namespace", Some(name)) if namespace.is_none() => {
            let mut about_all = tool.description.filter(|text| !text.is_empty());
            for (index, mut inner) in tool.tools.into_iter().flatten().enumerate() {
                if let Some(about_all) = about_all.take() {
                    inner.description =
                        Some(inner.description.into_iter().fold(about_all, |all, own| all + "\n\n" + &own));
                }
                add_tool(&format!("{field}.tools[{index}]"), inner, Some(&name), definitions, echo)?;
            }
        }
        ("function" | "namespace", None) => return Err(ApiError::field(field, "must have a `name`")),
        (kind, _) => return Err(tools::built_in(field, kind)),
    }
    Ok(())
}
