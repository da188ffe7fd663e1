//! `candor plan`: the decision that `serve` would make with the same flags.

use std::error::Error;
use std::io::{self, Write};

use candor_models::tokenizer::Tokenizer;

use super::hardware::Hardware;
use super::serve::ServeArgs;

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct PlanArgs {
    /// Print the object that GET /v1/context returns
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub serve: ServeArgs,
}

pub(super) fn run(PlanArgs { json, serve }: PlanArgs) -> Result<(), Box<dyn Error>> {
    let model = serve.model.preview(&serve.speculation)?;
    let (plan, metadata) = (Hardware::estimate(&serve.model, &model)?, model.gguf.metadata());
    if plan.embedder.is_none() {
        serve.sampling.resolve(metadata, &model.source.stored.unwrap_or_default())?;
    }
    serve.api.check_formats(&plan, metadata, Tokenizer::new(metadata)?)?;
    let text = if json { serde_json::to_string_pretty(&plan)? } else { plan.to_string() };
    Ok(writeln!(io::stdout(), "{text}")?)
}
