//! `candor serve`: plan, say what was decided, load, and hand over to the HTTP server.

use std::error::Error;
use std::net::TcpListener;
use std::sync::Arc;

use candor_models::source::Resolved;
use candor_models::tokenizer::Tokenizer;
use candor_models::{Model, Spec};

use super::hardware::Hardware;
use super::log::LogArgs;
use super::model::{ModelArgs, ModelFile};
use super::sampling::SamplingArgs;
use super::speculation::SpeculationArgs;
use crate::api::{self, ApiArgs, LoadedModel, PlannedModel, WeightsSummary};
use crate::engine::{Engine, Sampling};
use crate::plan::{LimitedBy, Plan};

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct ServeArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    pub api: ApiArgs,
    #[command(flatten)]
    pub sampling: SamplingArgs,
    #[command(flatten)]
    pub log: LogArgs,
    #[command(flatten)]
    pub speculation: SpeculationArgs,
}

pub(super) fn run(args: ServeArgs, listener: TcpListener) -> Result<(), Box<dyn Error>> {
    api::serve(args.api, listener, move || load(&args.model, &args.sampling, &args.speculation))
}

/// Also gives the spec, which is all that is left of the file.
pub(super) fn planned(
    file: ModelFile,
    plan: Plan,
    sampling: &SamplingArgs,
) -> Result<(PlannedModel, Spec), Box<dyn Error>> {
    let ModelFile { source: Resolved { name, stored, .. }, gguf, spec, .. } = file;
    let path = gguf.path().to_owned();
    let (metadata, weights, stored) = (gguf.metadata().clone(), WeightsSummary::of(&gguf), stored.unwrap_or_default());
    let sampling = if plan.embedder.is_some() { Sampling::default() } else { sampling.resolve(&metadata, &stored)? };
    let tokenizer = Arc::new(Tokenizer::new(&metadata)?);
    Ok((PlannedModel { name, path, plan, tokenizer, metadata, weights, sampling, stored }, spec))
}

pub(super) fn load(
    args: &ModelArgs,
    sampling: &SamplingArgs,
    speculation: &SpeculationArgs,
) -> Result<LoadedModel, Box<dyn Error>> {
    let file = args.open_with(Some(speculation))?;
    let files = file.draft.iter().fold(file.gguf.watch(), |files, draft| files.and(draft.watch()));
    let (hardware, plan) = Hardware::measure(args, &file)?;
    log_decision(&plan);
    let stages = hardware.open(&plan, plan.pool_sizes.groups.iter().map(|group| group.pages).collect())?;
    let speculation = file.flags.speculation;
    let (planned, spec) = planned(file, plan, sampling)?;

    let vocabulary = planned.tokenizer.len().min(spec.vocab());
    let model = Model::new(spec, stages)?;
    files.check()?;
    let engine = Engine::start(model, files.clone(), planned.tokenizer.clone(), &planned.plan, speculation)?;
    Ok(LoadedModel { planned, files, engine, vocabulary })
}

/// The plan, and then the same in the lines that llama-server's scripts look for.
fn log_decision(plan: &Plan) {
    match plan.limited_by {
        LimitedBy::Memory => tracing::warn!("{plan}"),
        LimitedBy::Model | LimitedBy::Flag => tracing::info!("{plan}"),
    }
    if let Some(layers) = plan.offloads.last().map(|last| last.stage.layers.end) {
        tracing::info!("offloaded {}/{layers} layers to GPU", layers - plan.host().layers.end);
    }
    for device in &plan.devices {
        let buffers = [("model", device.weights_bytes), ("KV", device.kv_bytes), ("compute", device.scratch_bytes)];
        for (kind, bytes) in buffers {
            let (name, mib) = (device.name.to_uppercase(), bytes as f64 / f64::from(1 << 20));
            tracing::info!("{name} {kind} buffer size = {mib:.2} MiB");
        }
    }
    tracing::info!("n_slots = {}, n_ctx_slot = {}, kv_unified = 'true'", plan.limits.sequences, plan.window);
    tracing::info!("-np (--parallel) does not divide the window: each request may use all of it");
}
