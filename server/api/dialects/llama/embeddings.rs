//! `POST /embedding`, and reranking as Jina and Cohere have it or, with `texts`, as Text Embeddings Inference does.
//!
//! A reply that is a bare list has the report in its first item.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::dialects::openai::Listing;
use crate::api::error::ApiError;
use crate::api::prompt::Report;
use crate::api::reply::logprobs::List;
use crate::api::reply::wire::merged;
use crate::api::request::RawPrompt;
use crate::api::request::embedding::EmbeddingRequest;
use crate::api::request::fields::Fields;
use crate::api::service::{Service, Upload};

#[derive(Serialize)]
struct Pooled<'a> {
    index: usize,
    /// llama-server has a row for each token of a model that does not pool.
    embedding: [&'a [f32]; 1],
    #[serde(flatten)]
    report: Option<&'a Report>,
}

pub(super) async fn embed(State(service): State<Arc<Service>>, upload: Upload) -> Result<Response, ApiError> {
    let read = |fields: &Fields| {
        EmbeddingRequest::read(fields, if fields.raw("input").is_some() { "input" } else { "content" })
    };
    let (request, admission) = service.admit_inputs("/embedding", upload, read).await?;
    let done = service.embed(request, admission).await?;
    done.respond(|done, body| {
        let item =
            |(index, vector)| Pooled { index, embedding: [vector], report: (index == 0).then_some(&done.report) };
        body.json(List(done.vectors().enumerate().map(item)));
    })
    .await
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or an object with the string `text`")]
enum WireDocument {
    Text(String),
    Object { text: String },
}

/// How a ranking is to be given.
struct RankingShape {
    is_bare: bool,
    top_n: usize,
    /// The documents, if they are to be sent back.
    echoed: Option<Vec<String>>,
}

fn read_ranking(fields: &Fields) -> Result<(EmbeddingRequest, RankingShape), ApiError> {
    let field = if fields.raw("texts").is_some() { "texts" } else { "documents" };
    let text = |(WireDocument::Text(text) | WireDocument::Object { text })| text;
    let documents = Vec::from_iter(fields.list(field)?.into_iter().map(text));
    let query: String = fields.require("query")?;
    if query.is_empty() {
        return Err(ApiError::field("query", "is empty"));
    }
    // Some clients send 0 or -1 for all.
    let top_n =
        fields.first::<i64>(&["top_n", "top_k"])?.filter(|count| *count > 0).map_or(usize::MAX, |count| count as usize);
    let echoed = (fields.first(&["return_documents", "return_text"])? == Some(true)).then(|| documents.clone());
    fields.warn_unless_neutral(&[("raw_scores", &["true"])])?;
    let request = EmbeddingRequest::of(fields, field, documents.into_iter().map(RawPrompt::Text).collect())?;
    Ok((EmbeddingRequest { query: Some(query), ..request }, RankingShape { is_bare: field == "texts", top_n, echoed }))
}

#[derive(Serialize)]
struct Ranking<'a, L> {
    #[serde(flatten)]
    listing: Listing<'a>,
    results: L,
}

pub(super) async fn rerank(State(service): State<Arc<Service>>, upload: Upload) -> Result<Response, ApiError> {
    let ((request, shape), admission) = service.admit_inputs("/rerank", upload, read_ranking).await?;
    let done = service.embed(request, admission).await?;
    done.respond(move |done, body| {
        let mut scores = Vec::from_iter(done.vectors().map(|score| score[0]).enumerate());
        scores.sort_by(|a, b| b.1.total_cmp(&a.1));
        let name = if shape.is_bare { "score" } else { "relevance_score" };
        let result = |(place, &(index, score)): (usize, &(usize, f32))| -> Value {
            let mut result = json!({"index": index, name: score});
            match (shape.echoed.as_ref().map(|texts| &texts[index]), shape.is_bare) {
                (Some(text), true) => result["text"] = json!(text),
                (Some(text), false) => result["document"] = json!({"text": text}),
                (None, _) => {}
            }
            if shape.is_bare && place == 0 { merged(result, &done.report) } else { result }
        };
        let results = List(scores.iter().take(shape.top_n).enumerate().map(result));
        if shape.is_bare { body.json(results) } else { body.json(Ranking { listing: Listing::of(done), results }) }
    })
    .await
}
