//! The request of `/v1/responses`.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use crate::api::error::ApiError;
use crate::api::prompt::Omission;
use crate::api::request::chat::{VERBOSITY, call, completed, role, thinking, variables};
use crate::api::request::content::{ContentText, result};
use crate::api::request::fields::Fields;
use crate::api::request::{Options, Request, RequestInput, options, tools};
use crate::chat::{Conversation, Message, Role};

const UNSUPPORTED: &[(&str, &[&str])] =
    &[("background", &["false"]), ("prompt", &[]), ("top_logprobs", &["0"]), ("n", &["1"]), ("n_cmpl", &["1"])];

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

pub(super) fn request(fields: &Fields, defaults: &Options) -> Result<(Request, ResponseEcho), ApiError> {
    fields.refuse_unless_neutral(UNSUPPORTED)?;
    if let Some(name) = ["previous_response_id", "conversation"].into_iter().find(|name| fields.raw(name).is_some()) {
        return Err(ApiError::field(name, "cannot be used, because nothing is stored. Send the whole chat as `input`"));
    }
    let mut options = options::read(fields, defaults)?;
    options.max_tokens = fields.get("max_output_tokens")?.or(options.max_tokens);
    let text = fields.object("text")?;
    text.warn_unless_neutral(&[VERBOSITY])?;
    options.output.schema = tools::schema(&text, "format", "text.format")?.or(options.output.schema);
    // Reasoning is given as text, so none is ever encrypted.
    fields.warn_unless_neutral(&[
        ("context_management", &["[]"]),
        ("include", &["[]", r#"["reasoning.encrypted_content"]"#]),
    ])?;
    let choice = tools::choice(fields)?;
    choice.demand(fields, &mut options.output)?;

    let mut echo = ResponseEcho { echoed: Map::new(), namespaced: HashMap::new() };
    let usual = [("tools", json!([])), ("tool_choice", json!("auto")), ("parallel_tool_calls", json!(true))];
    for (name, usual) in usual.into_iter().chain(["metadata", "max_output_tokens"].map(|name| (name, Value::Null))) {
        echo.echoed.insert(name.into(), fields.get(name)?.unwrap_or(usual));
    }
    let mut chat =
        Conversation { variables: variables(fields)?, thinking: thinking(fields)?, ..Conversation::default() };
    for tool in fields.objects("tools")? {
        add_tool(&tool?, None, &mut chat.tools, &mut echo)?;
    }
    choice.narrow(&mut chat.tools);
    input(fields, &mut chat)?;
    if let Some(content) = fields.get::<String>("instructions")?.filter(|text| !text.is_empty()) {
        chat.messages.insert(0, Message { role: Role::System, content, ..Message::default() });
    }
    Ok((Request { input: RequestInput::Chat(completed(chat)?), options }, echo))
}

fn input(fields: &Fields, chat: &mut Conversation) -> Result<(), ApiError> {
    if fields.raw("input").is_some_and(|text| text.starts_with('"')) {
        chat.join(Message { content: fields.require("input")?, origins: vec![0], ..Message::default() });
        return Ok(());
    }
    for (index, item) in fields.objects("input")?.enumerate() {
        message(&item?)?.into_iter().for_each(|message| chat.join(Message { origins: vec![index], ..message }));
    }
    match chat.messages.is_empty() {
        true => Err(ApiError::field("input", "must be text, or a list with at least one message")),
        false => Ok(()),
    }
}

/// None for the record of something that a provider did, or for a reference to what it stores.
fn message(item: &Fields) -> Result<Option<Message>, ApiError> {
    let assistant = Message { role: Role::Assistant, ..Message::default() };
    Ok(Some(match &*item.kind()? {
        "" | "message" => {
            let role = role(item)?;
            item.raw("content").ok_or_else(|| item.invalid("content", "is required"))?;
            ContentText::of(role).read(item, "content")?.message(role)
        }
        "reasoning" => {
            let [content, summary] =
                ["content", "summary"].map(|name| ContentText::of(Role::Assistant).read(item, name));
            let (content, summary) = (content?, summary?);
            let is_sealed = item.get::<String>("encrypted_content")?.is_some_and(|sealed| !sealed.is_empty());
            let has_sealed_reasoning = is_sealed && content.is_empty();
            let reasoning = [content, summary].into_iter().find(|text| !text.is_empty()).map(ContentText::text);
            Message { reasoning, has_sealed_reasoning, ..assistant }
        }
        kind @ ("function_call" | "custom_tool_call") => {
            let mut call =
                call(item.get("call_id")?, item, if kind == "function_call" { "arguments" } else { "input" })?;
            call.name = qualified(item.get::<String>("namespace")?.as_deref(), &call.name);
            Message { tool_calls: vec![call], ..assistant }
        }
        "function_call_output" | "custom_tool_call_output" => {
            item.first::<String>(&["name", "namespace"])?;
            result(item, "output", item.get("call_id")?)?
        }
        kind => {
            item.omit(Omission::Content, kind);
            return Ok(None);
        }
    }))
}

fn qualified(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or(name.to_owned(), |namespace| format!("{namespace}__{name}"))
}

/// Templates know a flat list of functions, so a namespace becomes a prefix of its tools' names, and its description
/// opens that of the first.
fn add_tool(
    tool: &Fields,
    namespace: Option<&str>,
    definitions: &mut Vec<Value>,
    echo: &mut ResponseEcho,
) -> Result<(), ApiError> {
    match &*tool.require::<String>("type")? {
        "function" => {
            let (mut definition, name) = (tools::definition(tool, "parameters")?, tool.require::<String>("name")?);
            let known_as = qualified(namespace, &name);
            if namespace.is_some() {
                echo.namespaced.insert(known_as.clone(), json!({"name": name, "namespace": namespace}));
            }
            definition["function"]["name"] = known_as.into();
            definitions.push(definition);
        }
        "namespace" if namespace.is_none() => {
            let (name, first) = (tool.require::<String>("name")?, definitions.len());
            for inner in tool.objects("tools")? {
                add_tool(&inner?, Some(&name), definitions, echo)?;
            }
            let about_all = tool.get::<String>("description")?.filter(|text| !text.is_empty());
            if let Some((about_all, first)) = about_all.zip(definitions.get_mut(first)) {
                let own = &mut first["function"]["description"];
                *own = own.as_str().into_iter().fold(about_all, |all, own| all + "\n\n" + own).into();
            }
        }
        kind => tool.omit(Omission::Tool, kind),
    }
    Ok(())
}
