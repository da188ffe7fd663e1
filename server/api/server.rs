//! The server's life: it answers 503 while the model loads, serves, and on a signal lets running replies finish.

use std::error::Error;
use std::net::{IpAddr, TcpListener};
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::middleware::from_fn;
use axum::response::IntoResponse;
use candor_models::gguf::Metadata;
use candor_models::tokenizer::Tokenizer;
use futures_util::FutureExt;
use socket2::SockRef;
use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

use super::access::AccessArgs;
use super::connection::{self, Seats};
use super::dialects;
use super::error::{ApiError, write_errors};
use super::served::{LoadedModel, ServedArgs, ServedModel};
use super::service::{Service, ServiceArgs};
use crate::plan::Plan;
use crate::signals::StopSignals;

/// Connections that the kernel keeps until they are accepted.
const BACKLOG: i32 = 4096;
/// For every lane of preparation, and the rest to write whole replies.
const BLOCKING_THREADS: usize = 32;

/// How long the errors of replies that were cut off get to reach their clients.
const LAST_WORDS: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "HTTP")]
pub(crate) struct ApiArgs {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one and logs it
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// How long running requests get to finish after SIGTERM or Ctrl-C
    #[arg(long, default_value_t = 25, value_name = "N")]
    drain_seconds: u32,
    #[command(flatten)]
    service: ServiceArgs,
    #[command(flatten)]
    access: AccessArgs,
    #[command(flatten)]
    served: ServedArgs,
}

impl ApiArgs {
    pub(crate) fn bind(&self) -> Result<TcpListener, String> {
        let Self { host, port, .. } = self;
        let ready = |listener: TcpListener| {
            SockRef::from(&listener).listen(BACKLOG).and(listener.set_nonblocking(true)).map(|()| listener)
        };
        TcpListener::bind((host.as_str(), *port))
            .and_then(ready)
            .map_err(|cause| format!("cannot listen on {host}:{port}: {cause}. Choose another --port or --host"))
    }

    /// Refuses what serving would refuse of the model's templates, or of the file that replaces them.
    pub(crate) fn check_formats(
        &self,
        plan: &Plan,
        metadata: &Metadata,
        tokenizer: Tokenizer,
    ) -> Result<(), Box<dyn Error>> {
        self.served.formats(plan, metadata, &Arc::new(tokenizer)).map(drop)
    }
}

/// Serves the model that `load` gives, until a signal stops the process or the engine fails.
pub(crate) fn serve(
    args: ApiArgs,
    listener: TcpListener,
    load: impl FnOnce() -> Result<LoadedModel, Box<dyn Error>> + Send + 'static,
) -> Result<(), Box<dyn Error>> {
    // The model's threads want every core, so HTTP gets one thread.
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().max_blocking_threads(BLOCKING_THREADS).build()?;
    let result = runtime.block_on(run(args, listener, load));
    runtime.shutdown_background();
    result
}

async fn run(
    ApiArgs { host, drain_seconds, service, access, served, .. }: ApiArgs,
    listener: TcpListener,
    load: impl FnOnce() -> Result<LoadedModel, Box<dyn Error>> + Send + 'static,
) -> Result<(), Box<dyn Error>> {
    let mut signals = StopSignals::catch()?;
    let (address, routes, seats) = (listener.local_addr()?, Arc::new(OnceLock::new()), Arc::<Seats>::default());
    let front = front(access, Arc::clone(&routes), (&host, address.ip()))?;
    let (stop_accepting, stopped) = oneshot::channel::<()>();
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let mut server = tokio::spawn(connection::accept(listener, front, Arc::clone(&seats), stopped.map(drop)));

    tracing::info!("loading the model; until then http://{address} answers 503");
    let (loaded, model) = oneshot::channel();
    let load = move || load().and_then(|model| ServedModel::new(served, model)).map_err(|error| error.to_string());
    thread::Builder::new().name("load".into()).spawn(move || _ = loaded.send(load()))?;
    let model = tokio::select! {
        model = model => model.map_err(|_| "loading the model ended in an internal error")??,
        _ = signals.next() => {
            tracing::info!("shutting down before the model has loaded");
            return Ok(());
        }
    };
    let (cut_off, closing) = watch::channel(false);
    let service = Service::new(service, model, closing);
    let mut fault = pin!(fault(Arc::clone(&service.model)));
    seats.draw_on(service.allowance.holding());
    routes.get_or_init(|| dialects::router(service));
    tracing::info!("model loaded");
    tracing::info!("server is listening on http://{address}");

    let mut failure = tokio::select! { _ = signals.next() => None, cause = &mut fault => Some(cause) };
    drop(stop_accepting);
    if failure.is_none() {
        tracing::info!("shutting down: requests get {drain_seconds} seconds to finish, or until a second signal");
        tokio::select! {
            biased;
            cause = fault => failure = Some(cause),
            _ = &mut server => return Ok(()),
            () = sleep(Duration::from_secs(drain_seconds.into())) => {}
            _ = signals.next() => {}
        }
    }
    if failure.is_none() {
        tracing::warn!("cutting off the requests that have not finished");
        cut_off.send_replace(true);
    }
    _ = timeout(LAST_WORDS, server).await;
    failure.map_or(Ok(()), |cause| Err(cause.into()))
}

/// Waits for a fault that a restart may cure. A file that has changed may still be half written, so then the server
/// stays, and says so to all who ask.
async fn fault(model: Arc<ServedModel>) -> String {
    let cause = model.engine.stopped().await;
    if model.files.check().is_ok() { cause } else { std::future::pending().await }
}

/// What every request meets first.
pub(super) fn front(
    access: AccessArgs,
    routes: Arc<OnceLock<Router>>,
    address: (&str, IpAddr),
) -> Result<Router, String> {
    let is_open = |path: &str| matches!(path, "/health" | "/v1/health") || dialects::is_page_file(path);
    Ok(access.guard(once_loaded(routes), address, is_open)?.layer(from_fn(write_errors)))
}

/// Passes a request to the model's routes once there are any.
fn once_loaded(routes: Arc<OnceLock<Router>>) -> Router {
    let pass = async move |request: Request| match routes.get() {
        Some(routes) => routes.clone().oneshot(request).await,
        None => Ok(ApiError::Loading.into_response()),
    };
    Router::new().fallback(pass)
}
