//! `candor serve`: plan, say what was decided, load, and hand over to the HTTP server.

use std::error::Error;
use std::sync::Arc;
use std::thread;

use candor_models::Model;
use candor_models::source::Resolved;
use candor_models::tokenizer::Tokenizer;

use super::model::{self, Planned};
use super::{log, sampling};
use crate::api::{self, Served, Weights};
use crate::engine::Engine;
use crate::plan::{LimitedBy, Plan};

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Args {
    #[command(flatten)]
    pub model: model::Args,
    #[command(flatten)]
    pub api: api::Args,
    #[command(flatten)]
    pub sampling: sampling::Args,
    #[command(flatten)]
    pub log: log::Args,
}

pub(super) fn run(args: Args) -> Result<(), Box<dyn Error>> {
    api::serve(args.api, move || load(&args.model, &args.sampling))
}

fn load(args: &model::Args, sampling: &sampling::Args) -> Result<Served, Box<dyn Error>> {
    let Planned { source: Resolved { name, path, stored }, file, spec, plan, setup } = args.plan()?;
    let parallel = setup.limits.sequences;
    log_decision(&plan, parallel);
    if args.assumes_too_much() {
        tracing::warn!("--assume-memory is more than is available here, so a full cache may exhaust memory");
    }
    let (metadata, weights, stored) = (file.metadata().clone(), Weights::of(&file), stored.unwrap_or_default());
    let sampling = sampling.resolve(&metadata, &stored)?;

    let embeddings = spec.vocab();
    let (tokenizer, model) = thread::scope(|scope| {
        let model = scope.spawn(|| Model::load(spec, &setup));
        (Tokenizer::new(&metadata), model.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    let (tokenizer, model) = (Arc::new(tokenizer?), model?);
    let engine = Engine::start(model, tokenizer.clone(), &plan.layout, setup.limits)?;
    let vocabulary = tokenizer.len().min(embeddings);
    Ok(Served { name, path, plan, engine, parallel, tokenizer, vocabulary, metadata, weights, sampling, stored })
}

/// The plan, and then the same in the lines that llama-server's scripts look for.
fn log_decision(plan: &Plan, parallel: usize) {
    match plan.limited_by {
        LimitedBy::Memory => tracing::warn!("{plan}"),
        LimitedBy::Model | LimitedBy::Flag => tracing::info!("{plan}"),
    }
    for cpu in plan.devices.iter().filter(|device| device.name == "cpu") {
        for (kind, bytes) in [("model", cpu.weights_bytes), ("KV", cpu.kv_bytes), ("compute", cpu.scratch_bytes)] {
            tracing::info!("CPU {kind} buffer size = {:.2} MiB", bytes as f64 / f64::from(1 << 20));
        }
    }
    tracing::info!("n_slots = {parallel}, n_ctx_slot = {}, kv_unified = 'true'", plan.window);
    tracing::info!("-np (--parallel) does not divide the window: each request may use all of it");
}
