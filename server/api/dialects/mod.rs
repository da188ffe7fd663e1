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
