//! `candor rm`: delete what candor has downloaded of a hub model.

use std::error::Error;
use std::io::{self, Write};

use candor_models::source::{self, Removal};

use crate::plan::size;
use crate::terminal::printable;

#[derive(clap::Args)]
pub(super) struct RmArgs {
    /// A name that `candor list` shows, or hf:ORG/REPO[:QUANT]
    model: String,
}

pub(super) fn run(RmArgs { model }: RmArgs) -> Result<(), Box<dyn Error>> {
    let (mut named, others): (Vec<_>, Vec<_>) =
        source::pulled().into_iter().partition(|own| own.listed.answers_to(&model));
    let names =
        |models: &[source::Pulled]| printable(&Vec::from_iter(models.iter().map(|own| &*own.listed.name)).join(", "));
    let pulled = match named.len() {
        1 => named.remove(0),
        0 if source::in_ollama().iter().any(|own| own.answers_to(&model)) => {
            return Err(format!("{model} is in Ollama's store, which candor only reads. Use `ollama rm`").into());
        }
        0 => return Err(format!("candor has not downloaded {model}. It has [{}]", names(&others)).into()),
        _ => return Err(format!("{model} could be any of {}. Name one of them", names(&named)).into()),
    };
    let name = printable(&pulled.listed.name);
    let Removal { freed_bytes, kept } = pulled.remove()?;
    let mut lines = vec![format!("{name}: {} freed", size(freed_bytes))];
    lines.extend(
        kept.iter().map(|path| format!("kept, since another program may have downloaded it: {}", path.display())),
    );
    Ok(writeln!(io::stdout(), "{}", printable(&lines.join("\n")))?)
}
