//! The three kinds of server: of one model, a supervisor of several, and a supervisor's child.

use std::error::Error;
use std::net::TcpListener;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use axum::Router;
use futures_util::FutureExt;
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;

use super::access::{self, AccessArgs};
use super::address::{self, AddressArgs};
use super::life::{self, Duty, Life};
use super::served::{LoadedModel, PlannedModel, ServedArgs, ServedModel};
use super::service::{Service, ServiceArgs};
use super::{dialects, proxy};
use crate::allowance::Allowance;
use crate::supervisor::protocol::Description;
use crate::supervisor::{BODIES_BYTES, Supervision, Supervisor, loopback_client};

/// How long a supervisor's start waits for its models to be described. The rest are while it serves.
const SURVEY_TIME: Duration = Duration::from_secs(3);
const FILE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "HTTP")]
pub(crate) struct ApiArgs {
    #[command(flatten)]
    pub address: AddressArgs,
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
    pub(crate) fn has_alias(&self) -> bool {
        self.served.alias.is_some()
    }

    /// It refuses what serving would refuse of the model's templates, or of the file that replaces them.
    pub(crate) fn describe(self, model: PlannedModel) -> Result<Description, Box<dyn Error>> {
        self.served.with_profile(model, dialects::describe)
    }
}

/// Loads a model, on a thread of its own.
pub(crate) trait Load: FnOnce() -> Result<LoadedModel, Box<dyn Error>> + Send + 'static {}
impl<F: FnOnce() -> Result<LoadedModel, Box<dyn Error>> + Send + 'static> Load for F {}

fn guard(
    access: AccessArgs,
    address: &AddressArgs,
    listener: &TcpListener,
) -> std::io::Result<impl FnOnce(Router) -> Result<Router, String> + use<>> {
    let (host, ip) = (address.host().to_owned(), listener.local_addr()?.ip());
    let is_open = |path: &str| matches!(path, "/health" | "/v1/health") || dialects::is_page_file(path);
    Ok(move |routes| access.guard(routes, (&host, ip), is_open))
}

/// Serves the model that `load` gives, until a signal stops the process or the engine fails.
pub(crate) fn serve(args: ApiArgs, listener: TcpListener, load: impl Load) -> Result<(), Box<dyn Error>> {
    let ApiArgs { address, drain_seconds, service, access, served } = args;
    let (guard, local) = (guard(access, &address, &listener)?, listener.local_addr()?);
    let prepare = async |closing| {
        tracing::info!("loading the model; until then http://{local} answers 503");
        Ok(duty(Service::new(service, loaded(served, load).await?, closing), engine_fault))
    };
    life::block_on(Life { listener, drain_seconds, dismissal: None }.run(guard, prepare))
}

/// The same on a free port of loopback, for whoever has the secret. `announce` is told of the model and the port.
pub(crate) fn serve_as_child(
    ApiArgs { drain_seconds, service, served, .. }: ApiArgs,
    (secret, dismissal): (String, watch::Receiver<bool>),
    load: impl Load,
    announce: impl FnOnce(Description, u16),
) -> Result<(), Box<dyn Error>> {
    let listener = address::bind(address::LOOPBACK, 0)?;
    let port = listener.local_addr()?.port();
    let prepare = async |closing| {
        let service = Service::new(service, loaded(served, load).await?, closing);
        announce(dialects::describe(service.model.profile(service.model.modified())), port);
        Ok(duty(service, any_fault))
    };
    let life = Life { listener, drain_seconds, dismissal: Some(dismissal) };
    life::block_on(life.run(|routes| Ok(access::only_for_supervisor(routes, secret)), prepare))
}

async fn loaded(args: ServedArgs, load: impl Load) -> Result<ServedModel, Box<dyn Error>> {
    let (loaded, model) = oneshot::channel();
    let load = move || load().and_then(|model| ServedModel::new(args, model)).map_err(|error| error.to_string());
    thread::Builder::new().name("load".into()).spawn(move || _ = loaded.send(load()))?;
    let model = model.await.map_err(|_| "loading the model ended in an internal error")??;
    tracing::info!("model loaded");
    Ok(model)
}

fn duty<F: Future<Output = String> + 'static>(service: Service, fault: impl FnOnce(Arc<ServedModel>) -> F) -> Duty {
    let (holding, fault) = (service.allowance.holding(), fault(Arc::clone(&service.model)).boxed_local());
    Duty { routes: dialects::router(service), holding, fault }
}

/// Waits for a fault that a restart may cure. A file that has changed may still be half written, so then the server
/// stays, and says so to all who ask.
async fn engine_fault(model: Arc<ServedModel>) -> String {
    let cause = model.engine.stopped().await;
    if model.files.check().is_ok() { cause } else { std::future::pending().await }
}

/// A child ends when any of its files changes too, since its supervisor knows only the first, and starts another when asked.
async fn any_fault(model: Arc<ServedModel>) -> String {
    while model.files.check().is_ok() {
        if let Ok(cause) = timeout(FILE_CHECK_INTERVAL, model.engine.stopped()).await {
            return cause;
        }
    }
    "one of its files has changed".into()
}

/// Serves every model of a catalog, until a signal stops the process.
pub(crate) fn supervise(args: ApiArgs, listener: TcpListener, settings: Supervision) -> Result<(), Box<dyn Error>> {
    let ApiArgs { address, drain_seconds, service, access, .. } = args;
    let (guard, mut started) = (guard(access, &address, &listener)?, None);
    life::block_on(async {
        let prepare = async |mut closing: watch::Receiver<bool>| {
            let (supervisor, allowance) = (Supervisor::start(settings).await?, Allowance::new(BODIES_BYTES));
            let (listing, closer) = (Arc::clone(&supervisor), Arc::clone(started.insert(Arc::clone(&supervisor))));
            let survey = tokio::spawn(async move {
                for (entry, described) in listing.describe_all().await.unwrap_or_default() {
                    _ = described.inspect_err(|failure| tracing::warn!("{} cannot be served: {failure}", entry.name()));
                }
            });
            tokio::spawn(async move {
                _ = closing.changed().await;
                closer.shut_down().await;
            });
            _ = timeout(SURVEY_TIME, survey).await;
            let holding = allowance.holding();
            let routes = proxy::router(&service, supervisor, loopback_client()?, allowance);
            Ok(Duty { routes, holding, fault: std::future::pending().boxed_local() })
        };
        let result = Life { listener, drain_seconds, dismissal: None }.run(guard, prepare).await;
        if let Some(supervisor) = started {
            supervisor.shut_down().await;
        }
        result
    })
}
