//! Who gets in: callers with a key, and no web page that has not been allowed. None of it needs a model.

mod keys;
mod sites;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::BodyDataStream;
use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use subtle::ConstantTimeEq;
use tokio::time::timeout;

pub(super) use self::keys::Caller;
use self::keys::{ApiKeys, KeyArgs};
use self::sites::{SiteArgs, Sites};
use super::error::ApiError;
use crate::supervisor::protocol::SECRET_HEADER;

const DISCARD_TIME: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Access")]
pub(super) struct AccessArgs {
    #[command(flatten)]
    keys: KeyArgs,
    #[command(flatten)]
    sites: SiteArgs,
}

impl AccessArgs {
    /// Puts the checks in front of `routes`, which find the [`Caller`] among a request's extensions. A path that
    /// `is_open` needs no key.
    pub(super) fn guard(
        self,
        routes: Router,
        (host, address): (&str, IpAddr),
        is_open: fn(&str) -> bool,
    ) -> Result<Router, String> {
        let (keys, sites) = (Arc::new(ApiKeys::new(self.keys)?), Arc::new(Sites::new(self.sites, host, address)));
        if !keys.are_required() && !address.is_loopback() {
            tracing::warn!("{host} is open to other machines, and without --api-key anyone there can use the model");
        }
        let mut routes = routes.layer(from_fn(move |mut request: Request, next: Next| {
            let caller = keys.identify(request.headers()).map(|caller| request.extensions_mut().insert(caller));
            let is_let_in = caller.is_some() || is_open(request.uri().path());
            pass(request, next, is_let_in.then_some(()).ok_or(ApiError::Unauthorized))
        }));
        // A browser's preflight comes without a key.
        if let Some(cors) = Arc::clone(&sites).cors() {
            routes = routes.layer(cors);
        }
        Ok(routes.layer(from_fn(move |request: Request, next: Next| {
            let verdict = sites.check(request.headers());
            pass(request, next, verdict)
        })))
    }
}

/// A child's only check. Its supervisor has made the others, and passes on the caller's key.
pub(super) fn only_for_supervisor(routes: Router, secret: String) -> Router {
    routes.layer(from_fn(move |mut request: Request, next: Next| {
        let offered = request.headers().get(SECRET_HEADER);
        let is_supervisor = offered.is_some_and(|offered| offered.as_bytes().ct_eq(secret.as_bytes()).into());
        let caller = Caller::signed(request.headers());
        request.extensions_mut().insert(caller);
        pass(request, next, is_supervisor.then_some(()).ok_or(ApiError::Unauthorized))
    }))
}

async fn pass(request: Request, next: Next, verdict: Result<(), ApiError>) -> Response {
    let Err(error) = verdict else { return next.run(request).await };
    discard(request.into_body().into_data_stream());
    error.into_response()
}

/// Reads the rest of a refused body for a while. A client that is cut off while it sends sees a broken connection
/// instead of the answer.
pub(super) fn discard(chunks: BodyDataStream) {
    tokio::spawn(timeout(DISCARD_TIME, chunks.take_while(|chunk| std::future::ready(chunk.is_ok())).count()));
}
