//! A supervisor's routes. `listing` answers for all models, and `forward` passes the rest to the child of the one that is named.

mod forward;
mod listing;

use std::sync::Arc;

use axum::Router;
use axum::extract::Query;
use axum::http::{Method, Uri};
use axum::routing::{get, post};
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::dialects;
use super::error::ApiError;
use super::service::ServiceArgs;
use crate::allowance::Allowance;
use crate::plan::USUAL_PARALLEL;
use crate::supervisor::Supervisor;
use crate::supervisor::catalog::{self, CatalogEntry};
use crate::supervisor::protocol::Failure;

pub(super) struct Proxy {
    supervisor: Arc<Supervisor>,
    client: reqwest::Client,
    allowance: Arc<Allowance>,
    /// A permit for each request that may wait for a model, and how many that makes.
    places: Semaphore,
    capacity: usize,
}

pub(super) fn router(
    args: &ServiceArgs,
    supervisor: Arc<Supervisor>,
    client: reqwest::Client,
    allowance: Arc<Allowance>,
) -> Router {
    let capacity = usize::from(args.max_queue) + USUAL_PARALLEL;
    let why =
        "get and remove models with `candor pull` and `candor rm`, or with Ollama itself. They are served at once";
    let posts = dialects::MODEL_POSTS.split_whitespace();
    posts
        .fold(Router::new(), |routes, path| routes.route(path, post(forward::pass_on)))
        .merge(listing::routes())
        .merge(dialects::ollama_server_routes(why))
        .merge(dialects::page_routes(!args.no_webui))
        .route("/props", get(forward::load_and_look))
        .route("/tokenizer_info", get(forward::load_and_look))
        .route("/metrics", get(forward::look))
        .route("/slots", get(forward::look))
        .fallback(async |uri: Uri| ApiError::NoRoute(uri.path().to_owned()))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| ApiError::WrongMethod(method, uri.path().into()))
        .with_state(Arc::new(Proxy { supervisor, client, allowance, places: Semaphore::new(capacity), capacity }))
}

/// `?model=NAME`.
fn name_in(uri: &Uri) -> Option<String> {
    #[derive(Deserialize)]
    struct Named {
        model: String,
    }
    Query::<Named>::try_from_uri(uri).ok().map(|Query(named)| named.model).filter(|name| !name.is_empty())
}

fn cannot_serve(entry: &CatalogEntry) -> impl FnOnce(Failure) -> ApiError {
    let model = entry.name().to_owned();
    move |failure| ApiError::CannotServe { model, cause: failure.message }
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> ApiError {
        ApiError::Internal(failure.message)
    }
}

impl Proxy {
    /// A request may leave out the name only if there is no choice.
    async fn find(&self, name: Option<&str>) -> Result<CatalogEntry, ApiError> {
        let all = self.supervisor.entries().await?;
        match (name, &all[..]) {
            (Some(name), _) => catalog::find(&all, name).cloned().map_err(ApiError::UnknownModel),
            (None, [only]) => Ok(only.clone()),
            (None, _) => Err(ApiError::field("model", format!("must name a model. {}", catalog::known(&all)))),
        }
    }
}
