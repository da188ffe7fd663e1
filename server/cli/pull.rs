//! `candor pull`: download a hub model ahead of its first start.

use std::error::Error;
use std::io::{self, Write};

use candor_models::tokenizer::Tokenizer;
use candor_models::{RopeOverrides, Spec, source};

#[derive(clap::Args)]
pub(crate) struct PullArgs {
    /// hf:ORG/REPO[@REVISION][:QUANT]
    model: String,
}

/// The model may be meant for another machine, so only what no machine could run is refused.
pub(crate) fn run(PullArgs { model }: PullArgs) -> Result<(), Box<dyn Error>> {
    let source = source::resolve(&model, false)?;
    if let Some(outline) = source.outline()? {
        Spec::read(&outline, &RopeOverrides { allow_unknown_keys: true, ..RopeOverrides::default() })?;
        Tokenizer::new(outline.metadata())?;
    }
    Ok(writeln!(io::stdout(), "{}", source.open()?.path().display())?)
}
