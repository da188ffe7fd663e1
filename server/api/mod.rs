//! HTTP.
//!
//! `listen` takes connections and `access` decides who gets in. A dialect (`openai`, `responses`, `messages`, `llama`,
//! `ollama`) reads a body into the one [`request::Request`]. [`Service::start`] validates it, builds and fits its
//! prompts, and gives a [`reply::Reply`]: one stream of parts, which the dialect writes in its own shape. Dialects hold
//! no policy, so what candor promises about the window is kept in `prompt` and `reply` alone.

mod access;
mod allowance;
mod blocks;
mod defaults;
mod error;
mod fields;
mod listen;
mod llama;
mod messages;
mod metrics;
mod offsets;
mod ollama;
mod openai;
mod page;
mod prompt;
mod reply;
mod report;
mod request;
mod responses;
mod served;
mod structure;
mod timings;
mod wire;

use std::error::Error;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::State;
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use candor_models::gguf::Metadata;
use candor_models::tokenizer::Tokenizer;
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use self::allowance::{Allowance, Share};
use self::defaults::Defaults;
use self::error::ApiError;
use self::fields::Fields;
pub(crate) use self::listen::serve;
use self::metrics::Metrics;
use self::reply::Reply;
use self::request::{OnOverflow, Options, Request};
pub(crate) use self::served::{Served, Weights};
use self::structure::Structure;
use crate::chat::{TemplateError, Templates};

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Args {
    #[command(flatten)]
    listen: listen::Args,
    #[command(flatten)]
    access: access::Args,
    #[command(flatten)]
    service: ServiceArgs,
}

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Requests")]
struct ServiceArgs {
    /// What to call the model in replies [default: its file's or repository's name]
    #[arg(short, long, value_name = "NAME")]
    alias: Option<String>,
    /// How many requests may wait their turn. Any more get 503
    #[arg(long, default_value_t = 1024, value_name = "N")]
    max_queue: u16,
    /// Refuse a chat that is too long, or drop its oldest messages and say so. A request may choose for itself
    #[arg(long, value_enum, default_value = "error", value_name = "POLICY")]
    on_overflow: OnOverflow,
    /// A Jinja chat template to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template_file: Option<PathBuf>,
    /// Read control-token spellings in messages as control tokens, as llama-server does
    #[arg(long)]
    parse_special: bool,
    /// Do not answer /slots, which shows how long the running requests are
    #[arg(long)]
    no_slots: bool,
    /// Do not serve the page at /
    #[arg(long)]
    no_webui: bool,
    #[command(flatten)]
    defaults: defaults::Args,
}

impl Args {
    pub(crate) fn bind(&self) -> Result<std::net::TcpListener, String> {
        self.listen.bind()
    }

    /// Refuses what serving would refuse of the model's chat templates, or of the file that replaces them.
    pub(crate) fn check_templates(&self, metadata: &Metadata, tokenizer: Tokenizer) -> Result<(), TemplateError> {
        let ServiceArgs { chat_template_file, parse_special, .. } = &self.service;
        Templates::load(metadata, &Arc::new(tokenizer), chat_template_file.as_deref(), *parse_special).map(drop)
    }
}

/// What every route shares.
struct Service {
    model: Served,
    templates: Templates,
    structure: Structure,
    /// The source of the chat template, for clients that ask.
    template_text: Option<String>,
    parse_special: bool,
    shows_slots: bool,
    shows_page: bool,
    defaults: Defaults,
    on_overflow: OnOverflow,
    allowance: Allowance,
    /// A permit for each request that may be running or waiting, and how many that makes.
    places: Arc<Semaphore>,
    capacity: usize,
    metrics: Metrics,
    /// Turns true when a server that is shutting down can wait for replies no longer.
    closing: watch::Receiver<bool>,
    started: jiff::Timestamp,
}

/// A request's place among those that are running or waiting, which it gives up when this is dropped.
type Place = OwnedSemaphorePermit;

/// What a request holds from the moment that its body has been read.
struct Admission {
    place: Place,
    body_share: Share,
    arrived: Instant,
}

impl Service {
    fn new(args: ServiceArgs, mut model: Served, closing: watch::Receiver<bool>) -> Result<Service, Box<dyn Error>> {
        let ServiceArgs {
            alias,
            max_queue,
            on_overflow,
            chat_template_file,
            parse_special,
            no_slots,
            no_webui,
            defaults,
        } = args;
        model.name = alias.unwrap_or(model.name);
        let file = chat_template_file.as_deref();
        let capacity = model.parallel + usize::from(max_queue);
        let templates = Templates::load(&model.metadata, &model.tokenizer, file, parse_special)?;
        Ok(Service {
            structure: Structure::new(&model, &templates),
            templates,
            template_text: match file {
                Some(file) => Some(fs::read_to_string(file)?),
                None => model.metadata.string("tokenizer.chat_template")?.map(str::to_owned),
            },
            parse_special,
            shows_slots: !no_slots,
            shows_page: !no_webui,
            defaults: Defaults::new(defaults, &model),
            on_overflow,
            allowance: Allowance::new(model.plan.request_bytes),
            places: Arc::new(Semaphore::new(capacity)),
            capacity,
            metrics: Metrics::default(),
            closing,
            started: jiff::Timestamp::now(),
            model,
        })
    }

    fn into_router(self) -> Router {
        let wrong_method =
            async |method: Method, uri: Uri| refuse(uri.path(), ApiError::WrongMethod(method, uri.path().to_owned()));
        Router::new()
            .route("/health", get(health))
            .route("/v1/health", get(health))
            .route("/v1/context", get(context))
            .route("/metrics", get(metrics::report))
            .merge(openai::routes())
            .merge(responses::routes())
            .merge(messages::routes())
            .merge(llama::routes())
            .merge(ollama::routes())
            .merge(page::routes(self.shows_page))
            .fallback(async |uri: Uri| refuse(uri.path(), ApiError::NoRoute(uri.path().to_owned())))
            .method_not_allowed_fallback(wrong_method)
            .with_state(Arc::new(self))
    }

    /// Hands the engine the request that a dialect's `read` finds in a body, given the server's defaults. Every
    /// refusal happens here, before any reply has begun.
    async fn start(
        self: &Arc<Self>,
        body: Body,
        read: fn(&Fields, &Options) -> Result<Request, ApiError>,
    ) -> Result<Reply, ApiError> {
        let (request, admission) =
            self.admit(body, move |service, fields| read(fields, &service.defaults.options)).await?;
        self.submit(request, admission).await
    }

    /// Takes a place in the queue, and gives what `read` makes of the body.
    async fn admit<T: Send + 'static>(
        self: &Arc<Self>,
        body: Body,
        read: impl FnOnce(&Service, &Fields) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<(T, Admission), ApiError> {
        let arrived = Instant::now();
        let Ok(place) = Arc::clone(&self.places).try_acquire_owned() else {
            self.metrics.count(|totals| totals.turned_away += 1);
            allowance::discard(body.into_data_stream());
            return Err(ApiError::QueueFull(self.capacity));
        };
        let (body, body_share) = self.allowance.read(body).await?;
        let service = Arc::clone(self);
        off_thread(move || {
            let found = read(&service, &Fields::parse(&body, service.allowance.body_limit())?)?;
            Ok((found, Admission { place, body_share, arrived }))
        })
        .await
    }

    async fn submit(self: &Arc<Self>, request: Request, admission: Admission) -> Result<Reply, ApiError> {
        let service = Arc::clone(self);
        let ((prompts, report), options, Admission { place, body_share, .. }) = off_thread(move || {
            request.validate(service.model.vocabulary)?;
            Ok((prompt::prepare(&service, request.input, &request.options)?, request.options, admission))
        })
        .await?;

        let share = self.allowance.reply(&prompts, &options, report.window()).await?;
        drop(body_share);
        let service = Arc::clone(self);
        off_thread(move || Ok(Reply::submit(service, prompts, report, options, share, place))).await
    }
}

/// Runs work that grows with a request's size away from the thread that serves all connections.
async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work).await.map_err(|error| ApiError::Internal(error.to_string()))?
}

/// An error that comes before any route, in the shape of the dialect that the path belongs to.
fn refuse(path: &str, error: ApiError) -> Response {
    if path.starts_with("/api/") {
        ollama::Failure(error).into_response()
    } else if path.starts_with(messages::PATH) {
        messages::Failure(error).into_response()
    } else {
        openai::Failure(error).into_response()
    }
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
