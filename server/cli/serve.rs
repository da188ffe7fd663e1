//! `candor serve`: plan, say what was decided, load, and hand over to the HTTP server.

use std::error::Error;
use std::sync::Arc;
use std::thread;

use candor_models::Model;
use candor_models::source::Resolved;
use candor_models::tokenizer::Tokenizer;

use super::model::{self, Planned};
use super::sampling;
use crate::api::{self, Served};
use crate::engine::Engine;
use crate::plan::{LimitedBy, Plan};

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Args {
    #[command(flatten)]
    pub model: model::Args,
    #[command(flatten)]
    api: api::Args,
    #[command(flatten)]
    pub sampling: sampling::Args,
}

pub(super) fn run(args: Args) -> Result<(), Box<dyn Error>> {
    let Planned { source, file, spec, plan, setup } = args.model.plan()?;
    log_decision(&plan);
    if args.model.assumes_too_much() {
        tracing::warn!("--assume-memory is more than is available here, so a full cache may exhaust memory");
    }
    let metadata = file.metadata().clone();
    let sampling = args.sampling.resolve(&metadata)?;

    let embeddings = spec.vocab();
    let (tokenizer, model) = thread::scope(|scope| {
        let model = scope.spawn(|| Model::load(spec, &setup));
        (Tokenizer::new(&metadata), model.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    let (tokenizer, model) = (Arc::new(tokenizer?), model?);
    let engine = Engine::start(model, tokenizer.clone(), &plan.layout, setup.limits)?;
    let (Resolved { name, path }, vocabulary) = (source, tokenizer.len().min(embeddings));
    api::serve(args.api, Served { name, path, plan, engine, tokenizer, vocabulary, metadata, sampling })
}

fn log_decision(plan: &Plan) {
    match plan.limited_by {
        LimitedBy::Memory => tracing::warn!("{plan}"),
        LimitedBy::Model | LimitedBy::Flag => tracing::info!("{plan}"),
    }
}
