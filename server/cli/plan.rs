//! `candor plan`: the decision that `serve` would make with the same flags.

use std::error::Error;
use std::io::{self, Write};

use super::hardware::Hardware;
use super::serve::{ServeArgs, planned};
use crate::plan::Plan;
use crate::supervisor::protocol::Description;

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
    let (plan, _) = describe(serve)?;
    let text = if json { serde_json::to_string_pretty(&plan)? } else { plan.to_string() };
    Ok(writeln!(io::stdout(), "{text}")?)
}

pub(super) fn describe(args: ServeArgs) -> Result<(Plan, Description), Box<dyn Error>> {
    let file = args.model.preview(&args.speculation)?;
    let plan = Hardware::estimate(&args.model, &file)?;
    let (planned, _) = planned(file, plan.clone(), &args.sampling)?;
    Ok((plan, args.api.describe(planned)?))
}
