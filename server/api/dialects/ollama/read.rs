//! The requests of `/api/chat` and `/api/generate`. One may have no input.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::error::ApiError;
use crate::api::request::chat::{Content, alternatives, continue_own, conversation};
use crate::api::request::fields::Fields;
use crate::api::request::{self, OnOverflow, Options, RawPrompt, RequestInput, tools};
use crate::api::served::ServedModel;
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

pub(super) fn chat(fields: &Fields, model: &ServedModel) -> Result<(Option<RequestInput>, Options), ApiError> {
    let (mut chat, options) = (conversation(fields, Content::Optional)?, options(fields, &model.defaults.options)?);
    if chat.messages.is_empty() {
        return Ok((None, options));
    }
    continue_own(&mut chat);
    Ok((Some(with_thinking(fields, chat)?), options))
}

pub(super) fn generate(fields: &Fields, model: &ServedModel) -> Result<(Option<RequestInput>, Options), ApiError> {
    let options = options(fields, &model.defaults.options)?;
    let text = |name| fields.get::<String>(name).map(|text| text.filter(|text| !text.is_empty()));
    let Some(prompt) = text("prompt")? else { return Ok((None, options)) };
    let (system, history) = (text("system")?, fields.get_compact::<Vec<_>>("context")?.unwrap_or_default());
    if fields.get("raw")?.unwrap_or(false) {
        if system.is_some() || !history.is_empty() {
            return Err(ApiError::field("raw", "takes the prompt alone. Leave out `system` and `context`"));
        }
        return Ok((Some(RequestInput::Raw(vec![RawPrompt::Text(prompt)])), options));
    }
    // A base model has no template, and Ollama passes its prompt on as it is.
    if model.templates.source.is_none() {
        let text =
            system.or_else(|| model.defaults.system.clone()).map_or(String::new(), |system| system + "\n\n") + &prompt;
        let continued = |text: &str| RawPrompt::Tokens([&history[..], &model.tokenizer.encode(text, true)].concat());
        let prompt = if history.is_empty() { RawPrompt::Text(text) } else { continued(&text) };
        return Ok((Some(RequestInput::Raw(vec![prompt])), Options { token_ids: true, ..options }));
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
        Some(Think::Switch(on)) => chat.thinking = Thinking::at(Some(on), None),
        Some(Think::Level(level)) => chat.thinking = Thinking::at(None, Some(level)),
        None => {}
    }
    Ok(RequestInput::Chat(chat))
}

fn options(fields: &Fields, defaults: &Options) -> Result<Options, ApiError> {
    fields.refuse_unless_neutral(UNSUPPORTED)?;
    let mut nested = nested(&fields.object("options")?, defaults)?;
    // A call's arguments are an object here, which cannot come in parts.
    nested.output.streams_calls = false;
    match fields.get::<Value>("format")?.filter(|format| format != "") {
        Some(word) if word == "json" => nested.output.schema = tools::bare_schema("format", json!({"type": "object"}))?,
        Some(schema) => nested.output.schema = tools::bare_schema("format", schema)?,
        None => {}
    }
    tools::choice(fields)?.demand(fields, &mut nested.output)?;
    Ok(Options {
        logprobs: alternatives(fields)?,
        on_overflow: fields.get("truncate")?.map(OnOverflow::truncating),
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
