//! `candor pull`: download a hub model ahead of its first start.

use std::error::Error;
use std::io::{self, Write};

use candor_models::tokenizer::Tokenizer;
use candor_models::{Pooling, RopeOverrides, Spec, source};

use super::embedding::set_pooling;

#[derive(clap::Args)]
pub(crate) struct PullArgs {
    /// hf:ORG/REPO[@REVISION][:QUANT]
    model: String,
}

/// The model may be meant for another machine, so only what no machine could run is refused.
pub(crate) fn run(PullArgs { model }: PullArgs) -> Result<(), Box<dyn Error>> {
    let source = source::resolve(&model, false)?;
    if let Some(mut outline) = source.outline()? {
        let rope = RopeOverrides { allow_unknown_keys: true, ..RopeOverrides::default() };
        if let Err(refusal) = Spec::read(&outline, &rope) {
            // An encoder that does not say how it pools runs with a flag.
            set_pooling(outline.metadata_mut(), Pooling::Mean);
            Spec::read(&outline, &rope).map_err(|_| refusal)?;
        }
        Tokenizer::new(outline.metadata())?;
    }
    Ok(writeln!(io::stdout(), "{}", source.open()?.path().display())?)
}
