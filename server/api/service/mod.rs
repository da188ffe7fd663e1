//! Takes a request from its body to its reply, within the queue's length and the memory that requests may use.

mod allowance;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::FromRequest;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use self::allowance::Allowance;
use super::access::{Caller, discard};
use super::error::ApiError;
use super::prompt;
use super::reply::{Reply, Ticket, off_thread};
use super::request::fields::Fields;
use super::request::{Options, Request};
use super::served::ServedModel;
use crate::engine::CacheScope;

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "HTTP")]
pub(super) struct ServiceArgs {
    /// How many requests may wait their turn. Any more get 503
    #[arg(long, default_value_t = 1024, value_name = "N")]
    max_queue: u16,
    /// Do not answer /slots, which shows how long the running requests are
    #[arg(long)]
    no_slots: bool,
    /// Do not serve the page at /
    #[arg(long)]
    no_webui: bool,
}

/// What every route shares.
pub(super) struct Service {
    pub(super) model: Arc<ServedModel>,
    pub(super) shows_slots: bool,
    pub(super) shows_page: bool,
    pub(super) started: jiff::Timestamp,
    allowance: Allowance,
    /// A permit for each request that may be running or waiting, and how many that makes.
    places: Arc<Semaphore>,
    capacity: usize,
    /// Turns true when a server that is shutting down can wait for replies no longer.
    closing: watch::Receiver<bool>,
}

/// A request's body, not yet read, and who sent it.
pub(super) struct Upload {
    body: Body,
    caller: Caller,
}

impl<S: Sync> FromRequest<S> for Upload {
    type Rejection = Infallible;

    async fn from_request(mut request: axum::extract::Request, _: &S) -> Result<Upload, Infallible> {
        let caller = request.extensions_mut().remove().expect("access has been checked");
        Ok(Upload { caller, body: request.into_body() })
    }
}

/// What a request holds from the moment that its body has been read.
pub(super) struct Admission {
    pub(super) arrived: Instant,
    caller: Caller,
    place: OwnedSemaphorePermit,
    body_memory: OwnedSemaphorePermit,
}

impl Service {
    pub(super) fn new(args: ServiceArgs, model: ServedModel, closing: watch::Receiver<bool>) -> Service {
        let capacity = model.plan.limits.sequences + usize::from(args.max_queue);
        Service {
            shows_slots: !args.no_slots,
            shows_page: !args.no_webui,
            started: jiff::Timestamp::now(),
            allowance: Allowance::new(model.plan.request_bytes),
            places: Arc::new(Semaphore::new(capacity)),
            capacity,
            closing,
            model: Arc::new(model),
        }
    }

    /// How many requests are running or waiting.
    pub(super) fn admitted(&self) -> usize {
        self.capacity - self.places.available_permits()
    }

    /// Hands the engine the request that a dialect's `read` finds in a body, given the server's defaults. Every
    /// refusal happens here, before any reply has begun.
    pub(super) async fn start(
        &self,
        upload: Upload,
        read: fn(&Fields, &Options) -> Result<Request, ApiError>,
    ) -> Result<Reply, ApiError> {
        let (request, admission) =
            self.admit(upload, move |model, fields| read(fields, &model.defaults.options)).await?;
        self.submit(request, admission).await
    }

    /// Takes a place in the queue, and gives what `read` makes of the body.
    pub(super) async fn admit<T: Send + 'static>(
        &self,
        Upload { body, caller }: Upload,
        read: impl FnOnce(&ServedModel, &Fields) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<(T, Admission), ApiError> {
        let arrived = Instant::now();
        let Ok(place) = Arc::clone(&self.places).try_acquire_owned() else {
            self.model.metrics.count(|totals| totals.turned_away += 1);
            discard(body.into_data_stream());
            return Err(ApiError::QueueFull(self.capacity));
        };
        let (body, body_memory) = self.allowance.read(body).await?;
        let (model, limit) = (Arc::clone(&self.model), self.allowance.body_limit());
        off_thread(move || {
            Ok((read(&model, &Fields::parse(&body, limit)?)?, Admission { arrived, caller, place, body_memory }))
        })
        .await
    }

    pub(super) async fn submit(&self, request: Request, admission: Admission) -> Result<Reply, ApiError> {
        let model = Arc::clone(&self.model);
        let ((prompts, report), options, Admission { caller, place, body_memory, .. }) = off_thread(move || {
            request.validate(model.vocabulary)?;
            Ok((prompt::prepare(&model, request.input, &request.options)?, request.options, admission))
        })
        .await?;

        let memory = self.allowance.reply(&prompts, &options, report.window()).await?;
        drop(body_memory);
        let (model, closing) = (Arc::clone(&self.model), self.closing.clone());
        off_thread(move || {
            let scope = options.use_cache.then(|| CacheScope::of((caller, &options.cache_salt)));
            Ok(Reply::submit(model, prompts, report, options, Ticket { scope, closing, memory, _place: place }))
        })
        .await
    }
}
