//! `POST /api/embed`, and the older `/api/embeddings`, which takes one text.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use candor_models::gguf::Metadata;
use serde::Serialize;
use serde_json::{Value, json};

use crate::api::error::ApiError;
use crate::api::reply::logprobs::List;
use crate::api::reply::wire::merged;
use crate::api::request::embedding::EmbeddingRequest;
use crate::api::request::fields::Fields;
use crate::api::service::{Embedded, Service, Upload};

#[derive(Serialize)]
struct Embeddings<'a, L> {
    #[serde(flatten)]
    fields: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    embeddings: Option<L>,
    #[serde(skip_serializing_if = "Option::is_none")]
    embedding: Option<&'a [f32]>,
}

/// None for a request that only asks for the model to be loaded, or to be kept for a time.
fn read(fields: &Fields, field: &'static str) -> Result<Option<EmbeddingRequest>, ApiError> {
    let other = if field == "input" { "prompt" } else { "input" };
    if fields.raw(field).is_none() && fields.raw(other).is_some() {
        return Err(ApiError::field(
            field,
            format!("is required here. `{other}` is the field of Ollama's other route"),
        ));
    }
    if fields.raw(field).is_none_or(|json| matches!(json, r#""""# | "[]") && fields.raw("keep_alive").is_some()) {
        return Ok(None);
    }
    let (request, window) = (EmbeddingRequest::read(fields, field)?, fields.object("options")?.get("num_ctx")?);
    Ok(Some(EmbeddingRequest { window: window.filter(|&tokens| tokens > 0), remedy: "truncate to true", ..request }))
}

/// Whether Ollama's older route leaves this model's vectors as they are. Indexes that were built with it have those lengths.
fn is_raw(metadata: &Metadata) -> bool {
    let text = |key| metadata.string(key).ok().flatten().unwrap_or_default();
    let architecture = text("general.architecture");
    let normalizes = metadata.boolean(&format!("{architecture}.normalize_embeddings")).ok().flatten();
    match architecture {
        "bert" => text("tokenizer.ggml.model") != "bert" || normalizes == Some(false),
        "nomic-bert" => normalizes != Some(true),
        _ => false,
    }
}

fn figures(done: &Embedded) -> Value {
    let time = done.arrived.elapsed().as_nanos() as u64;
    let figures =
        json!({"model": done.model.name, "total_duration": time, "load_duration": 0, "prompt_eval_count": done.tokens});
    merged(figures, Value::from_iter(done.report.renamed()))
}

pub(super) async fn many(State(service): State<Arc<Service>>, upload: Upload) -> Result<Response, ApiError> {
    let (Some(request), admission) = service.admit_inputs("/api/embed", upload, |fields| read(fields, "input")).await?
    else {
        return Ok(Json(json!({"model": service.model.name, "embeddings": []})).into_response());
    };
    let done = service.embed(request, admission).await?;
    done.respond(|done, body| {
        body.json(Embeddings { fields: figures(done), embeddings: Some(List(done.vectors())), embedding: None })
    })
    .await
}

pub(super) async fn one(State(service): State<Arc<Service>>, upload: Upload) -> Result<Response, ApiError> {
    let (Some(request), admission) =
        service.admit_inputs("/api/embeddings", upload, |fields| read(fields, "prompt")).await?
    else {
        return Ok(Json(json!({"embedding": []})).into_response());
    };
    if request.is_list {
        return Err(ApiError::field("prompt", "must be one text. /api/embed takes a list"));
    }
    let request = EmbeddingRequest {
        normalizes: request.normalizes.or(is_raw(&service.model.metadata).then_some(false)),
        ..request
    };
    let done = service.embed(request, admission).await?;
    done.respond(|done, body| {
        body.json(Embeddings::<()> { fields: figures(done), embeddings: None, embedding: done.vectors().next() })
    })
    .await
}
