//! Text to tokens and back, and a chat to its prompt, without running the model.
//!
//! llama-server calls the text `content` and vLLM calls it `prompt`, so a request's own word tells whose defaults it
//! expects.

use std::borrow::Cow;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use candor_models::Token;
use candor_models::tokenizer::Tokenizer;
use serde::Serialize;
use serde_json::{Value, json};

use crate::api::error::ApiError;
use crate::api::prompt;
use crate::api::reply::logprobs::List;
use crate::api::reply::wire;
use crate::api::request::chat::{Content, conversation};
use crate::api::request::fields::Fields;
use crate::api::request::known;
use crate::api::served::ServedModel;
use crate::api::service::{Service, Upload};

/// About what a token takes once it is written with its piece.
const PIECE_BYTES: usize = 32;

#[derive(Serialize)]
struct Tokenized<L> {
    tokens: L,
    count: usize,
    max_model_len: usize,
}

pub(super) async fn tokenize(State(service): State<Arc<Service>>, upload: Upload) -> Result<Response, ApiError> {
    answer(&service, upload, |model, fields| {
        let (tokenizer, tokens) = (&model.tokenizer, tokens(model, fields)?);
        let (count, max_model_len) = (tokens.len(), model.plan.window);
        if !fields.get("with_pieces")?.unwrap_or(false) {
            return Ok(wire::encode(Tokenized { tokens, count, max_model_len }));
        }
        fields.charge_bytes(count * PIECE_BYTES)?;
        let with_piece = |&id: &Token| {
            let bytes = tokenizer.spelling(id);
            json!({"id": id, "piece": str::from_utf8(bytes).map_or_else(|_| json!(bytes), Value::from)})
        };
        Ok(wire::encode(Tokenized { tokens: List(tokens.iter().map(with_piece)), count, max_model_len }))
    })
    .await
}

fn tokens(model: &ServedModel, fields: &Fields) -> Result<Vec<Token>, ApiError> {
    let tokenizer = &model.tokenizer;
    let (text, adds_bos): (String, bool) = if fields.raw("messages").is_some() {
        (prompt::rendered(model, conversation(fields, Content::Required)?)?, true)
    } else if let Some(text) = fields.get("prompt")? {
        (text, fields.get("add_special_tokens")?.unwrap_or(true))
    } else {
        (fields.require("content")?, fields.get("add_special")?.unwrap_or(false))
    };
    let mut tokens = tokenizer.encode(&text, fields.get("parse_special")?.unwrap_or(true));
    if adds_bos {
        tokenizer.add_bos(&mut tokens);
        tokens.extend(tokenizer.frame()[1].filter(|end| model.plan.embedder.is_some() && tokens.last() != Some(end)));
    }
    Ok(tokens)
}

pub(super) async fn detokenize(State(service): State<Arc<Service>>, upload: Upload) -> Result<Response, ApiError> {
    answer(&service, upload, |model, fields| {
        let tokenizer = &model.tokenizer;
        let tokens: Vec<Token> = fields.get_compact("tokens")?.ok_or(ApiError::field("tokens", "is required"))?;
        known("tokens", tokens.iter().copied(), tokenizer.len())?;
        fields.charge_bytes(tokens.iter().map(|&token| tokenizer.spelling(token).len()).sum())?;
        let text = tokenizer.decode(&tokens, true);
        Ok(wire::encode(json!({"content": text, "prompt": text})))
    })
    .await
}

pub(super) async fn apply_template(State(service): State<Arc<Service>>, upload: Upload) -> Result<Response, ApiError> {
    answer(&service, upload, |model, fields| {
        fields.raw("messages").ok_or(ApiError::field("messages", "is required"))?;
        let text = prompt::rendered(model, conversation(fields, Content::Required)?)?;
        let text = model.tokenizer.unescape(&text);
        Ok(wire::encode(json!({"prompt": text})))
    })
    .await
}

pub(super) async fn info(State(service): State<Arc<Service>>) -> Json<Value> {
    let tokenizer = &service.model.tokenizer;
    Json(json!({
        "bos_token": spelled(tokenizer, tokenizer.bos()),
        "eos_token": spelled(tokenizer, tokenizer.eos()),
        "add_bos_token": tokenizer.adds_bos(),
        "chat_template": service.model.templates.source,
        "model_max_length": service.model.plan.window,
    }))
}

pub(super) fn spelled(tokenizer: &Tokenizer, token: Option<Token>) -> Option<Cow<'_, str>> {
    token.map(|token| String::from_utf8_lossy(tokenizer.spelling(token)))
}

async fn answer(
    service: &Service,
    upload: Upload,
    work: fn(&ServedModel, &Fields) -> Result<Vec<u8>, ApiError>,
) -> Result<Response, ApiError> {
    let (json, admission) = service.admit(upload, work).await?;
    Ok((wire::JSON, admission.into_body(json)).into_response())
}
