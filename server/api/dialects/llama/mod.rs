//! llama-server's own routes, and the tokenizer routes that it shares with vLLM. Errors have OpenAI's shape.

mod completion;
mod embeddings;
mod status;
mod tokens;

use std::sync::Arc;

use axum::Router;
use axum::http::Uri;
use axum::routing::{any, get, post};

use crate::api::error::ApiError;
use crate::api::service::Service;

const RERANK: [&str; 5] = ["/rerank", "/reranking", "/v1/rerank", "/v1/reranking", "/v2/rerank"];
const NOT_SERVED: [&str; 3] = ["/infill", "/lora-adapters", "/slots/{slot}"];

pub(super) fn routes() -> Router<Arc<Service>> {
    let routes = Router::new()
        .route("/completion", post(completion::complete))
        .route("/completions", post(completion::complete))
        .route("/embedding", post(embeddings::embed))
        .route("/embeddings", post(embeddings::embed))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/apply-template", post(tokens::apply_template))
        .route("/tokenizer_info", get(tokens::info))
        .route("/props", get(status::props))
        .route("/slots", get(status::slots));
    let routes = RERANK.into_iter().fold(routes, |routes, path| routes.route(path, post(embeddings::rerank)));
    let not_served = async |uri: Uri| {
        let why = "candor generates text from chats and prompts, and manages its cache by itself";
        ApiError::NotServed(uri.path().to_owned(), why)
    };
    NOT_SERVED.into_iter().fold(routes, |routes, path| routes.route(path, any(not_served)))
}
