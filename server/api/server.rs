//! The server's life: it answers 503 while the model loads, serves, and on a signal lets running replies finish.

use std::error::Error;
use std::net::TcpListener;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::middleware::from_fn;
use axum::response::IntoResponse;
use axum::serve::ListenerExt;
use candor_models::gguf::Metadata;
use candor_models::tokenizer::Tokenizer;
use tokio::net::TcpStream;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

use super::access::AccessArgs;
use super::dialects;
use super::error::{ApiError, write_errors};
use super::served::{LoadedModel, ServedArgs, ServedModel};
use super::service::{Service, ServiceArgs};
use crate::chat::TemplateError;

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
        TcpListener::bind((host.as_str(), *port))
            .map_err(|cause| format!("cannot listen on {host}:{port}: {cause}. Choose another --port or --host"))
    }

    /// Refuses what serving would refuse of the model's chat templates, or of the file that replaces them.
    pub(crate) fn check_templates(&self, metadata: &Metadata, tokenizer: Tokenizer) -> Result<(), TemplateError> {
        self.served.templates(metadata, &Arc::new(tokenizer)).map(drop)
    }
}

/// Serves the model that `load` gives, until a signal stops the process.
pub(crate) fn serve(
    args: ApiArgs,
    listener: TcpListener,
    load: impl FnOnce() -> Result<LoadedModel, Box<dyn Error>> + Send + 'static,
) -> Result<(), Box<dyn Error>> {
    let ApiArgs { host, drain_seconds, service, access, served, .. } = args;
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    let routes = Arc::new(OnceLock::new());
    let is_open = |path: &str| matches!(path, "/health" | "/v1/health") || dialects::is_page_file(path);
    let front = access.guard(once_loaded(Arc::clone(&routes)), (&host, address.ip()), is_open)?;
    let front = front.layer(from_fn(write_errors));

    tracing::info!("loading the model; until then http://{address} answers 503");
    let (loaded, model) = oneshot::channel();
    thread::Builder::new().name("load".into()).spawn(move || _ = loaded.send(load().map_err(|e| e.to_string())))?;

    // The model's threads want every core, so HTTP gets one thread and preparing prompts another. The allowance counts
    // on that: the allocator keeps what each thread has freed.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(1).build()?;
    let result = runtime.block_on(async {
        let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(tune);
        let (stop_accepting, stopped) = oneshot::channel::<()>();
        let server = axum::serve(listener, front).with_graceful_shutdown(async { _ = stopped.await });
        let mut server = tokio::spawn(server.into_future());

        let model = model.await.map_err(|_| "loading the model ended in an internal error")??;
        let (cut_off, closing) = watch::channel(false);
        let service = Service::new(service, ServedModel::new(served, model)?, closing);
        // Until here a signal ends the process at once, as there is nothing to finish.
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let mut signalled = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
        routes.get_or_init(|| dialects::router(service));
        tracing::info!("model loaded");
        tracing::info!("server is listening on http://{address}");

        signalled().await;
        tracing::info!("shutting down: requests get {drain_seconds} seconds to finish, or until a second signal");
        drop(stop_accepting);
        tokio::select! {
            _ = &mut server => return Ok(()),
            () = sleep(Duration::from_secs(drain_seconds.into())) => {}
            () = signalled() => {}
        }
        tracing::warn!("cutting off the requests that have not finished");
        cut_off.send_replace(true);
        _ = timeout(LAST_WORDS, server).await;
        Ok(())
    });
    runtime.shutdown_background();
    result
}

/// Passes a request to the model's routes once there are any.
fn once_loaded(routes: Arc<OnceLock<Router>>) -> Router {
    let pass = async move |request: Request| match routes.get() {
        Some(routes) => routes.clone().oneshot(request).await,
        None => Ok(ApiError::Loading.into_response()),
    };
    Router::new().fallback(pass)
}

fn tune(connection: &mut TcpStream) {
    // Without this, a token can wait for the acknowledgement of the one before it.
    _ = connection.set_nodelay(true);
    // A client that has stopped reading must not keep its place and its memory for ever.
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(&*connection).set_tcp_user_timeout(Some(Duration::from_secs(60)));
}
