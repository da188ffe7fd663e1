//! The routes that say how the server is: its health, its plan and its metrics.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::api::service::Service;

pub(super) fn routes() -> Router<Arc<Service>> {
    Router::new()
        .route("/health", get(health))
        .route("/v1/health", get(health))
        .route("/v1/context", get(context))
        .route("/metrics", get(metrics))
}

async fn health(State(service): State<Arc<Service>>) -> (StatusCode, Json<Value>) {
    if let Err(changed) = service.model.files.check() {
        (StatusCode::SERVICE_UNAVAILABLE, Json(json!({"status": changed.to_string()})))
    } else if service.model.engine.is_healthy() {
        (StatusCode::OK, Json(json!({"status": "ok"})))
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, Json(json!({"status": "the engine has stopped"})))
    }
}

async fn context(State(service): State<Arc<Service>>) -> Response {
    Json(&service.model.plan).into_response()
}

async fn metrics(State(service): State<Arc<Service>>) -> impl IntoResponse {
    let model = &service.model;
    let text = model.metrics.render(&model.plan, &model.engine.stats(), service.admitted());
    ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)
}
