//! The APIs that candor speaks. Each reads its own shape into the common request, and writes the reply in its own.

mod llama;
mod messages;
mod ollama;
mod openai;
mod page;
mod responses;
mod status;

use std::sync::Arc;

use axum::Router;
use axum::http::{Method, Uri};

pub(super) use self::ollama::server_routes as ollama_server_routes;
pub(super) use self::page::{is_page_file, routes as page_routes};
use super::error::ApiError;
use super::served::Profile;
use super::service::Service;
use crate::supervisor::protocol::Description;

/// The routes below that give a model work, which a supervisor passes on. It must not load a model for any other.
pub(super) const MODEL_POSTS: &str = "/v1/chat/completions /chat/completions /v1/completions /v1/embeddings /v1/responses /responses \
    /v1/messages /v1/messages/count_tokens /completion /completions /embedding /embeddings /rerank /reranking /v1/rerank \
    /v1/reranking /v2/rerank /tokenize /detokenize /apply-template /api/chat /api/generate /api/embed /api/embeddings";

pub(super) fn describe(model: Profile) -> Description {
    Description {
        claims: model.plan.claims(),
        plan: serde_json::json!(model.plan),
        openai: openai::listed(model),
        tags: ollama::models::listed(model),
        running: ollama::models::running(model),
        shown: ollama::models::shown(model),
    }
}

pub(super) fn router(service: Service) -> Router {
    Router::new()
        .merge(status::routes())
        .merge(openai::routes())
        .merge(responses::routes())
        .merge(messages::routes())
        .merge(llama::routes())
        .merge(ollama::routes())
        .merge(page::routes(service.shows_page))
        .fallback(async |uri: Uri| ApiError::NoRoute(uri.path().to_owned()))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| ApiError::WrongMethod(method, uri.path().into()))
        .with_state(Arc::new(service))
}
