//! The requests of `/api/chat` and `/api/generate`. One may have no input.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::error::ApiError;
use crate::api::request::chat::{Content, alternatives, conversation};
use crate::api::request::fields::Fields;
use crate::api::request::{self, OnOverflow, Options, RawPrompt, RequestInput, tools};
use crate::chat::{Conversation, Message, Role, Thinking};

const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("template", &[r#""""#]),
    ("suffix", &[r#""""#]),
    ("images", &["[]"]),
    ("shift", &["false"]),
    ("_debug_render_only", &["false"]),
];

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected true, false or a level such as high")]
enum Think {
    Switch(bool),
    Level(String),
}

pub(super) fn chat(fields: &Fields, defaults: &Options) -> Result<(Option<RequestInput>, Options), ApiError> {
    let (chat, options) = (conversation(fields, Content::Optional)?, options(fields, defaults)?);
    if chat.messages.is_empty() {
        return Ok((None, options));
    }
    Ok((Some(with_thinking(fields, chat)?), options))
}

pub(super) fn generate(fields: &Fields, defaults: &Options) -> Result<(Option<RequestInput>, Options), ApiError> {
    let options = options(fields, defaults)?;
    let text = |name| fields.get::<String>(name).map(|text| text.filter(|text| !text.is_empty()));
    let Some(prompt) = text("prompt")? else { return Ok((None, options)) };
    let (system, history) = (text("system")?, fields.get_compact::<Vec<_>>("context")?.unwrap_or_default());
    if fields.get("raw")?.unwrap_or(false) {
        if system.is_some() || !history.is_empty() {
            return Err(ApiError::field("raw", "takes the prompt alone. Leave out `system` and `context`"));
        }
        return Ok((Some(RequestInput::Raw(vec![RawPrompt::Text(prompt)])), options));
    }
    let message =
        |(role, content): (Role, Option<String>)| Some(Message { role, content: content?, ..Message::default() });
    let chat = Conversation {
        messages: [(Role::System, system), (Role::User, Some(prompt))].into_iter().filter_map(message).collect(),
        ..Conversation::default()
    };
    Ok((Some(with_thinking(fields, chat)?), Options { history, token_ids: true, ..options }))
}

fn with_thinking(fields: &Fields, mut chat: Conversation) -> Result<RequestInput, ApiError> {
    match fields.get("think")? {
        Some(Think::Switch(on)) => chat.thinking = Thinking { enabled: Some(on), effort: None, binding: None },
        Some(Think::Level(level)) => {
            chat.thinking = Thinking { enabled: None, effort: Some(level), binding: Some("think") }
        }
        None => {}
    }
    Ok(RequestInput::Chat(chat))
}

fn options(fields: &Fields, defaults: &Options) -> Result<Options, ApiError> {
    fields.refuse_unless_neutral(UNSUPPORTED)?;
    let policy = |truncate| if truncate { OnOverflow::Truncate } else { OnOverflow::Error };
    let mut nested = nested(&fields.object("options")?, defaults).map_err(|error| error.inside("options"))?;
    match fields.get::<Value>("format")?.filter(|format| format != "") {
        Some(word) if word == "json" => nested.output.schema = tools::bare_schema("format", json!({"type": "object"}))?,
        Some(schema) => nested.output.schema = tools::bare_schema("format", schema)?,
        None => {}
    }
    tools::choice(fields)?.demand(fields, &mut nested.output)?;
    Ok(Options {
        logprobs: alternatives(fields)?,
        on_overflow: fields.get("truncate")?.map(policy),
        cache_salt: fields.get("cache_salt")?.or(nested.cache_salt),
        stream: fields.get("stream")?.unwrap_or(true),
        ..nested
    })
}

/// The object `options`, whose sampling fields have llama-server's names.
fn nested(fields: &Fields, defaults: &Options) -> Result<Options, ApiError> {
    fields.refuse_unless_neutral(&[("n", &["1"]), ("n_cmpl", &["1"])])?;
    let options = request::options::read(fields, defaults)?;
    Ok(Options {
        // Ollama has two negative values, and both go on to the end of the window here.
        max_tokens: fields.get::<i64>("num_predict")?.map_or(options.max_tokens, |tokens| tokens.try_into().ok()),
        window: fields.get("num_ctx")?.filter(|&tokens| tokens > 0),
        ..options
    })
}
