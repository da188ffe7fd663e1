//! HTTP.
//!
//! A dialect (`openai`) reads a body into the one [`request::Request`]. [`Service::start`] validates it, builds and
//! fits its prompts, and gives a [`reply::Reply`]: one stream of parts, which the dialect writes in its own shape.
//! Dialects hold no policy, so what candor promises about the window is kept in `prompt` and `reply` alone.

mod allowance;
mod error;
mod fields;
mod offsets;
mod openai;
mod prompt;
mod reply;
mod report;
mod request;

use std::error::Error;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::serve::ListenerExt;
use axum::{Json, Router};
use candor_models::gguf::Metadata;
use candor_models::tokenizer::Tokenizer;
use serde_json::json;

use self::allowance::Allowance;
use self::error::ApiError;
use self::fields::Fields;
use self::reply::Reply;
use self::request::{OnOverflow, Request};
use crate::chat::Templates;
use crate::engine::{Engine, Sampling};
use crate::plan::Plan;

#[derive(Debug, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "HTTP and chat")]
pub(crate) struct Args {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one and logs it
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Refuse a chat that is too long, or drop its oldest messages and say so. A request may choose for itself
    #[arg(long, value_enum, default_value = "error", value_name = "POLICY")]
    on_overflow: OnOverflow,
    /// A Jinja chat template to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template_file: Option<PathBuf>,
    /// Read control-token spellings in messages as control tokens, as llama-server does
    #[arg(long)]
    parse_special: bool,
}

/// A loaded model, ready to be served.
pub(crate) struct Served {
    pub(crate) name: String,
    pub(crate) path: PathBuf,
    pub(crate) plan: Plan,
    pub(crate) engine: Engine,
    pub(crate) tokenizer: Arc<Tokenizer>,
    /// How many token ids the model takes. Some files' tokenizers have more.
    pub(crate) vocabulary: usize,
    pub(crate) metadata: Metadata,
    /// What a request gets for each setting that it leaves out.
    pub(crate) sampling: Sampling,
}

/// What every route shares.
struct Service {
    model: Served,
    templates: Templates,
    on_overflow: OnOverflow,
    allowance: Allowance,
    started: jiff::Timestamp,
}

impl Service {
    /// Admits the request that a dialect's `read` finds in a body, and hands it to the engine. Every refusal happens
    /// here, before any reply has begun.
    async fn start(
        self: &Arc<Self>,
        body: Body,
        read: fn(&Fields, &Sampling) -> Result<Request, ApiError>,
    ) -> Result<Reply, ApiError> {
        let (body, body_share) = self.allowance.read(body).await?;
        let service = Arc::clone(self);
        let ((prompts, report), options, body_share) = off_thread(move || {
            let request = read(&Fields::parse(&body, service.allowance.body_limit())?, &service.model.sampling)?;
            drop(body);
            request.validate(service.model.vocabulary)?;
            Ok((prompt::prepare(&service, request.input, &request.options)?, request.options, body_share))
        })
        .await?;

        let share = self.allowance.reply(&prompts, &options, self.model.plan.window).await?;
        drop(body_share);
        let service = Arc::clone(self);
        off_thread(move || Ok(Reply::submit(&service.model, prompts, report, options, share))).await
    }
}

/// Runs work that grows with a request's size away from the thread that serves all connections.
async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work).await.map_err(|error| ApiError::Internal(error.to_string()))?
}

/// Serves until the process is stopped.
pub(crate) fn serve(args: Args, model: Served) -> Result<(), Box<dyn Error>> {
    let Args { host, port, on_overflow, chat_template_file, parse_special } = args;
    let templates = Templates::load(&model.metadata, &model.tokenizer, chat_template_file.as_deref(), parse_special)?;
    let allowance = Allowance::new(model.plan.request_bytes);
    let service = Service { model, templates, on_overflow, allowance, started: jiff::Timestamp::now() };
    let router = Router::new()
        .route("/health", get(health))
        .route("/v1/context", get(context))
        .merge(openai::routes())
        .fallback(openai::no_route)
        .method_not_allowed_fallback(openai::wrong_method)
        .with_state(Arc::new(service));

    let listener = TcpListener::bind((host.as_str(), port))
        .map_err(|cause| format!("cannot listen on {host}:{port}: {cause}. Choose another --port or --host"))?;
    listener.set_nonblocking(true)?;
    let address: SocketAddr = listener.local_addr()?;

    // The model's threads want every core, so HTTP gets one thread and preparing prompts another. The allowance counts
    // on that: the allocator keeps what each thread has freed.
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().max_blocking_threads(1).build()?.block_on(async {
        let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|connection| {
            // Without this, a token can wait for the acknowledgement of the one before it.
            connection.set_nodelay(true).ok();
        });
        tracing::info!("server is listening on http://{address}");
        Ok(axum::serve(listener, router).await?)
    })
}

async fn health(State(service): State<Arc<Service>>) -> (StatusCode, Json<serde_json::Value>) {
    if service.model.engine.is_healthy() {
        (StatusCode::OK, Json(json!({"status": "ok"})))
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, Json(json!({"status": "the engine has stopped"})))
    }
}

async fn context(State(service): State<Arc<Service>>) -> Response {
    Json(&service.model.plan).into_response()
}
