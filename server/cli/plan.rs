//! `candor plan`: the decision that `serve` would make with the same flags.

use std::error::Error;
use std::io::{self, Write};

use candor_models::tokenizer::Tokenizer;

use super::model::Planned;
use super::serve;

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Args {
    /// Print the object that GET /v1/context returns
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub serve: serve::Args,
}

pub(super) fn run(args: Args) -> Result<(), Box<dyn Error>> {
    let Planned { source, file, plan, .. } = args.serve.model.estimate()?;
    args.serve.sampling.resolve(file.metadata(), &source.stored.unwrap_or_default())?;
    args.serve.api.check_templates(file.metadata(), Tokenizer::new(file.metadata())?)?;
    let text = if args.json { serde_json::to_string_pretty(&plan)? } else { plan.to_string() };
    Ok(writeln!(io::stdout(), "{text}")?)
}
