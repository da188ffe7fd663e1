//! `POST /v1/embeddings`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::error::ApiError;
use crate::api::prompt::Report;
use crate::api::reply::logprobs::List;
use crate::api::request::embedding::EmbeddingRequest;
use crate::api::request::fields::Fields;
use crate::api::service::{Embedded, Service, Upload};

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum EncodingFormat {
    #[default]
    Float,
    /// Of little-endian `f32`s.
    Base64,
}

#[derive(Serialize)]
#[serde(untagged)]
enum WireVector<'a> {
    Floats(&'a [f32]),
    Base64(String),
}

#[derive(Serialize)]
struct EmbeddingItem<'a> {
    object: &'a str,
    index: usize,
    embedding: WireVector<'a>,
}

/// What surrounds embeddings and scores alike.
#[derive(Serialize)]
pub(in crate::api::dialects) struct Listing<'a> {
    object: &'a str,
    model: &'a str,
    usage: Value,
    #[serde(flatten)]
    report: &'a Report,
}

impl Listing<'_> {
    pub(in crate::api::dialects) fn of(done: &Embedded) -> Listing<'_> {
        let usage = json!({"prompt_tokens": done.tokens, "total_tokens": done.tokens});
        Listing { object: "list", model: &done.model.name, usage, report: &done.report }
    }
}

#[derive(Serialize)]
struct EmbeddingList<'a, L> {
    #[serde(flatten)]
    listing: Listing<'a>,
    data: L,
}

pub(super) async fn create(State(service): State<Arc<Service>>, upload: Upload) -> Result<Response, ApiError> {
    let read = |fields: &Fields| {
        Ok((EmbeddingRequest::read(fields, "input")?, fields.get("encoding_format")?.unwrap_or_default()))
    };
    let ((request, format), admission) = service.admit_inputs("/v1/embeddings", upload, read).await?;
    let done = service.embed(request, admission).await?;
    done.respond(move |done, body| {
        let data = List(done.vectors().enumerate().map(|(index, vector)| {
            let bytes = || Vec::from_iter(vector.iter().flat_map(|value| value.to_le_bytes()));
            let embedding = match format {
                EncodingFormat::Float => WireVector::Floats(vector),
                EncodingFormat::Base64 => WireVector::Base64(BASE64_STANDARD.encode(bytes())),
            };
            EmbeddingItem { object: "embedding", index, embedding }
        }));
        body.json(EmbeddingList { listing: Listing::of(done), data });
    })
    .await
}
