//! What a supervisor says of its models. None of it loads one.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::Uri;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::forward::Posted;
use super::{Proxy, cannot_serve, name_in};
use crate::api::error::ApiError;
use crate::api::service::Upload;
use crate::supervisor::catalog::CatalogEntry;
use crate::supervisor::{Described, Resident};

type Listing = Result<Json<Value>, ApiError>;

pub(super) fn routes() -> Router<Arc<Proxy>> {
    let health = || get(Json(json!({"status": "ok"})));
    Router::new()
        .route("/health", health())
        .route("/v1/health", health())
        .route("/v1/context", get(context))
        .route("/v1/models", get(models))
        .route("/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/api/tags", get(tags))
        .route("/api/ps", get(running))
        .route("/api/show", post(show))
}

async fn context(State(proxy): State<Arc<Proxy>>, uri: Uri) -> Listing {
    let entry = proxy.find(name_in(&uri).as_deref()).await?;
    Ok(Json(proxy.supervisor.describe_again(&entry).await.map_err(cannot_serve(&entry))?.plan.clone()))
}

/// `status` is as llama-server has it.
fn with_status(proxy: &Proxy, entry: &CatalogEntry, described: Described) -> Value {
    let (mut listed, status) = match described {
        Ok(description) => {
            let value = match proxy.supervisor.address(entry) {
                Some(_) => "loaded",
                None if proxy.supervisor.is_loading(entry) => "loading",
                None => "unloaded",
            };
            (description.openai.clone(), json!({"value": value}))
        }
        Err(failure) => (
            json!({"id": entry.name(), "object": "model", "created": 0, "owned_by": "candor"}),
            json!({"value": "failed", "error": failure.message}),
        ),
    };
    listed["status"] = status;
    listed
}

async fn models(State(proxy): State<Arc<Proxy>>) -> Listing {
    let all = proxy.supervisor.describe_all().await?.into_iter();
    let data = Value::from_iter(all.map(|(entry, described)| with_status(&proxy, &entry, described)));
    Ok(Json(json!({"object": "list", "data": data})))
}

async fn model(State(proxy): State<Arc<Proxy>>, Path(name): Path<String>) -> Listing {
    let entry = proxy.find(Some(&name)).await?;
    Ok(Json(with_status(&proxy, &entry, proxy.supervisor.describe_again(&entry).await)))
}

/// Ollama's list has no place for a model that cannot run.
async fn tags(State(proxy): State<Arc<Proxy>>) -> Listing {
    let all = proxy.supervisor.describe_all().await?.into_iter();
    Ok(Json(json!({"models": Value::from_iter(all.filter_map(|(_, described)| Some(described.ok()?.tags.clone())))})))
}

async fn running(State(proxy): State<Arc<Proxy>>) -> Json<Value> {
    let entry = |resident: &Resident| {
        let mut entry = resident.description.running.clone();
        if let Some(expiry) = resident.expires() {
            entry["expires_at"] = json!((jiff::Timestamp::now() + expiry.duration_since(Instant::now())).to_string());
        }
        entry
    };
    Json(json!({"models": Value::from_iter(proxy.supervisor.loaded().iter().map(entry))}))
}

async fn show(State(proxy): State<Arc<Proxy>>, uri: Uri, upload: Upload) -> Listing {
    let Posted { entry, .. } = Posted::read(&proxy, &uri, upload).await?;
    Ok(Json(proxy.supervisor.describe_again(&entry).await.map_err(cannot_serve(&entry))?.shown.clone()))
}
