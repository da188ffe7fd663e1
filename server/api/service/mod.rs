//! Takes a request from its body to its reply, within the queue's length and the memory that requests may use.

mod embedding;
mod reservation;
mod upload;

use std::sync::Arc;
use std::time::Instant;

use axum::body::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

pub(super) use self::embedding::Embedded;
use self::reservation::reservation;
pub(super) use self::upload::Upload;
use super::access::{Caller, discard};
use super::error::ApiError;
use super::prompt::{self, Omission, Omissions};
use super::reply::{Reply, Ticket, off_thread, wire};
use super::request::fields::{BODY_COPIES, Fields};
use super::request::{Naming, Options, Request, mend};
use super::served::{Profile, ServedModel};
use crate::allowance::work::RequestMemory;
use crate::allowance::{Allowance, heap};
use crate::engine::CacheScope;

/// Requests are prepared in lanes by the length of their bodies, so that one waits only for others of about its size.
const LANE_BYTES: [usize; 4] = [8 << 10, 64 << 10, 512 << 10, usize::MAX];
/// One more is for the shortest bodies that need a grammar, which can be slow to compile all the same.
const LANES: usize = LANE_BYTES.len() + 1;
const THREADS_PER_LANE: usize = 4;

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "HTTP")]
pub(super) struct ServiceArgs {
    /// How many requests may wait their turn. Any more get 503
    #[arg(long, default_value_t = 1024, value_name = "N")]
    pub(super) max_queue: u16,
    /// Do not answer /slots, which shows how long the running requests are
    #[arg(long)]
    no_slots: bool,
    /// Do not serve the page at /
    #[arg(long)]
    pub(super) no_webui: bool,
}

/// What every route shares.
pub(super) struct Service {
    pub(super) model: Arc<ServedModel>,
    pub(super) shows_slots: bool,
    pub(super) shows_page: bool,
    started: jiff::Timestamp,
    pub(super) allowance: Arc<Allowance>,
    lanes: [Arc<Semaphore>; LANES],
    /// A permit for each request that may be running or waiting, and how many that makes.
    places: Arc<Semaphore>,
    capacity: usize,
    /// Turns true when a server that is shutting down can wait for replies no longer.
    closing: watch::Receiver<bool>,
}

/// What a request holds from the moment that its body has been read.
pub(super) struct Admission {
    arrived: Instant,
    caller: Caller,
    place: OwnedSemaphorePermit,
    lane: Arc<Semaphore>,
    memory: RequestMemory,
    omissions: Omissions,
}

impl Admission {
    async fn prepare<T: Send + 'static>(
        self,
        work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<(T, Admission), ApiError> {
        let turn = match self.memory.holding.is_exclusive() {
            true => None,
            false => Arc::clone(&self.lane).acquire_owned().await.ok(),
        };
        let done = self.memory.run(move || (work(), drop(turn)).0).await;
        let (result, memory) = done.map_err(|error| ApiError::Internal(error.to_string()))?;
        Ok((result?, Admission { memory, ..self }))
    }

    /// The body of an answer that needs no engine.
    pub(super) fn into_body(self, json: Vec<u8>) -> Bytes {
        wire::held(json, self.memory.holding)
    }
}

impl Service {
    pub(super) fn new(args: ServiceArgs, model: ServedModel, closing: watch::Receiver<bool>) -> Service {
        let capacity = model.plan.limits.sequences + usize::from(args.max_queue);
        Service {
            shows_slots: !args.no_slots,
            shows_page: !args.no_webui,
            started: jiff::Timestamp::now(),
            allowance: Allowance::new(model.plan.request_bytes),
            lanes: [(); LANES].map(|()| Arc::new(Semaphore::new(THREADS_PER_LANE))),
            places: Arc::new(Semaphore::new(capacity)),
            capacity,
            closing,
            model: Arc::new(model),
        }
    }

    pub(super) fn profile(&self) -> Profile<'_> {
        self.model.profile(self.started)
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
        naming: Naming,
        read: fn(&Fields, &Options) -> Result<Request, ApiError>,
    ) -> Result<Reply, ApiError> {
        let (request, admission) =
            self.admit(upload, move |model, fields| read(fields, &model.defaults.options)).await?;
        self.submit(request, naming, admission).await
    }

    /// Reads the body, takes a place in the queue, and gives what `read` makes of the body.
    pub(super) async fn admit<T: Send + 'static>(
        &self,
        upload: Upload,
        read: impl FnOnce(&ServedModel, &Fields) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<(T, Admission), ApiError> {
        let arrived = Instant::now();
        if let Err(refusal) = self.place() {
            discard(upload.into_body().into_data_stream());
            return Err(refusal);
        }
        let (mut holding, limit) = (self.allowance.holding(), self.allowance.limit() / BODY_COPIES);
        let (mut body, caller) = upload.read(limit, &mut holding).await?;
        let place = self.place()?;
        holding.resize(body.len() * BODY_COPIES).await;

        let lane = Arc::clone(&self.lanes[LANE_BYTES.partition_point(|&most| most < body.len())]);
        let (memory, model) = (RequestMemory { holding, used: body.capacity() }, Arc::clone(&self.model));
        let work = move || {
            heap::uncounted(|| model.tokenizer.prepare());
            let has_halves = mend::lone_surrogates(&mut body);
            Fields::read(&body, limit, |fields| {
                has_halves.then(|| fields.note(Omission::Surrogate, "the request"));
                if let Ok(Some(name)) = fields.get_compact::<String>("model") {
                    model.other_names.note(&name, &model.name);
                }
                read(&model, fields)
            })
        };
        let admission = Admission { arrived, caller, place, lane, memory, omissions: Omissions::default() };
        let ((read, omissions), admission) = admission.prepare(work).await?;
        Ok((read, Admission { omissions, ..admission }))
    }

    fn place(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        self.model.files.check()?;
        Arc::clone(&self.places).try_acquire_owned().map_err(|_| {
            self.model.metrics.count(|totals| totals.turned_away += 1);
            ApiError::QueueFull(self.capacity)
        })
    }

    pub(super) async fn submit(
        &self,
        request: Request,
        naming: Naming,
        mut admission: Admission,
    ) -> Result<Reply, ApiError> {
        if request.needs_grammar() && Arc::ptr_eq(&admission.lane, &self.lanes[0]) {
            admission.lane = Arc::clone(&self.lanes[LANES - 1]);
        }
        let model = Arc::clone(&self.model);
        let work = move || {
            request.validate(model.vocabulary)?;
            Ok((prompt::prepare(&model, request.input, &request.options, naming)?, request.options))
        };
        let (((prompts, mut report), options), admission) = admission.prepare(work).await?;

        let Admission { arrived, caller, place, memory: RequestMemory { mut holding, used }, omissions, .. } =
            admission;
        report.warn_of(omissions);
        holding.resize(reservation(&prompts, &options, report.window(), (used, holding.limit()))?).await;
        let (model, closing) = (Arc::clone(&self.model), self.closing.clone());
        off_thread(move || {
            let scope = options.use_cache.then(|| CacheScope::of((caller, &options.cache_salt)));
            let ticket = Ticket { id: naming.id, arrived, scope, closing, _place: place };
            Ok(Reply::submit(model, prompts, report, options, ticket, holding))
        })
        .await
    }
}
