//! A server's life: it answers 503 until it is ready, serves, and on a signal lets running replies finish.

use std::error::Error;
use std::net::TcpListener;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::middleware::from_fn;
use axum::response::IntoResponse;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

use super::connection::{self, Seats};
use super::error::{ApiError, write_errors};
use crate::allowance::Holding;
use crate::signals::StopSignals;

/// For every lane of preparation, and the rest to write whole replies.
const BLOCKING_THREADS: usize = 32;
/// How long the errors of replies that were cut off get to reach their clients.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub(super) struct Life {
    pub listener: TcpListener,
    pub drain_seconds: u32,
    /// Turns true when a child's supervisor has let it go, which counts as both signals.
    pub dismissal: Option<watch::Receiver<bool>>,
}

/// What a server does once it is ready.
pub(super) struct Duty {
    pub routes: Router,
    /// What connections may draw on.
    pub holding: Holding,
    /// Gives the cause of a fault that ends the server.
    pub fault: LocalBoxFuture<'static, String>,
}

pub(super) fn block_on(work: impl Future<Output = Result<(), Box<dyn Error>>>) -> Result<(), Box<dyn Error>> {
    // The model's threads want every core, so HTTP gets one thread.
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(BLOCKING_THREADS).build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}

impl Life {
    /// `guard` puts the checks on access in front of the routes. What `prepare` is given turns true when replies must end.
    pub(super) async fn run(
        self,
        guard: impl FnOnce(Router) -> Result<Router, String>,
        prepare: impl AsyncFnOnce(watch::Receiver<bool>) -> Result<Duty, Box<dyn Error>>,
    ) -> Result<(), Box<dyn Error>> {
        let Life { listener, drain_seconds, mut dismissal } = self;
        let (mut signals, is_child) = (StopSignals::catch()?, dismissal.is_some());
        let mut signal = async || match &mut dismissal {
            Some(dismissal) => {
                tokio::select! { _ = signals.next() => {}, _ = dismissal.wait_for(|&is_over| is_over) => {} }
            }
            None => _ = signals.next().await,
        };
        let (address, routes, seats) = (listener.local_addr()?, Arc::new(OnceLock::new()), Arc::<Seats>::default());
        let front = guard(once_ready(Arc::clone(&routes)))?.layer(from_fn(write_errors));
        let (stop_accepting, stopped) = oneshot::channel::<()>();
        let listener = tokio::net::TcpListener::from_std(listener)?;
        let mut server = tokio::spawn(connection::accept(listener, front, Arc::clone(&seats), stopped.map(drop)));

        let (cut_off, closing) = watch::channel(false);
        let Duty { routes: ready, holding, mut fault } = tokio::select! {
            duty = prepare(closing) => duty?,
            () = signal() => {
                tracing::info!("shutting down before the model has loaded");
                return Ok(());
            }
        };
        seats.draw_on(holding);
        routes.get_or_init(|| ready);
        (!is_child).then(|| tracing::info!("server is listening on http://{address}"));

        let mut failure = tokio::select! { () = signal() => None, cause = &mut fault => Some(cause) };
        drop(stop_accepting);
        if failure.is_none() {
            (!is_child).then(|| {
                tracing::info!(
                    "shutting down: requests get {drain_seconds} seconds to finish, or until a second signal"
                )
            });
            tokio::select! {
                biased;
                cause = &mut fault => failure = Some(cause),
                _ = &mut server => return Ok(()),
                () = sleep(Duration::from_secs(drain_seconds.into())) => {}
                () = signal() => {}
            }
        }
        if failure.is_none() {
            (!is_child).then(|| tracing::warn!("cutting off the requests that have not finished"));
            cut_off.send_replace(true);
        }
        _ = timeout(LAST_WORDS, server).await;
        failure.map_or(Ok(()), |cause| Err(cause.into()))
    }
}

/// Passes a request to the routes once there are any.
fn once_ready(routes: Arc<OnceLock<Router>>) -> Router {
    let pass = async move |request: Request| match routes.get() {
        Some(routes) => routes.clone().oneshot(request).await,
        None => Ok(ApiError::Loading.into_response()),
    };
    Router::new().fallback(pass)
}
