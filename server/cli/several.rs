//! `candor serve` without `--model`: the flags that say which models there are, and how long they stay.

use std::env;
use std::error::Error;
use std::ffi::OsString;
use std::net::TcpListener;
use std::path::PathBuf;

use candor_models::source::ollama_variable;

use super::llama::preset;
use super::model::from_one_to;
use super::serve::{self, ServeArgs};
use crate::api;
use crate::supervisor::catalog::{self, Catalog};
use crate::supervisor::{KeepAlive, Supervision};

const READ_VARIABLES: [&str; 5] =
    ["OLLAMA_HOST", "OLLAMA_MODELS", "OLLAMA_KEEP_ALIVE", "OLLAMA_CONTEXT_LENGTH", "OLLAMA_MAX_LOADED_MODELS"];

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct SeveralArgs {
    #[command(flatten)]
    pub serve: ServeArgs,
    /// Serve the GGUF files in this folder, in place of Ollama's store and candor's downloads
    #[arg(long, help_heading = "Several models", value_name = "DIR")]
    models_dir: Option<PathBuf>,
    /// An INI file with a section of flags for each model
    #[arg(long, help_heading = "Several models", value_name = "FILE")]
    models_preset: Option<PathBuf>,
    /// The most models that are loaded at once [default: as many as fit]
    #[arg(long, help_heading = "Several models", value_name = "N", value_parser = from_one_to(1024))]
    models_max: Option<usize>,
    /// How long an idle model stays loaded unless a request says, such as 10m; -1 is for ever [default: 5m]
    #[arg(long, help_heading = "Several models", value_name = "TIME", allow_hyphen_values = true)]
    keep_alive: Option<KeepAlive>,
}

/// A value of one of Ollama's variables.
fn variable<T: std::str::FromStr<Err: std::fmt::Display>>(name: &str) -> Result<Option<T>, String> {
    let read =
        |text: String| text.parse().map_err(|problem| format!("{name} is {text:?}: {problem}. Change it, or unset it"));
    ollama_variable(name).map(read).transpose()
}

impl SeveralArgs {
    pub fn bind(&mut self) -> Result<TcpListener, String> {
        if let Some(value) = ollama_variable("OLLAMA_HOST").filter(|_| self.serve.model.model.is_none()) {
            self.serve.api.address.default_to(&value)?;
        }
        self.serve.api.address.bind()
    }

    /// `words` is the whole command line, in candor's words.
    pub fn supervision(&self, words: &[OsString]) -> Result<Supervision, Box<dyn Error>> {
        if self.serve.api.has_alias() {
            return Err("--alias names one model. Add --model, or give the model a section in --models-preset".into());
        }
        let flags =
            words.iter().skip(2).map(|word| word.to_string_lossy().into_owned()).filter(|word| word != "--json");
        let presets = self.models_preset.as_deref().map(preset::read).transpose()?.unwrap_or_default();
        let catalog = Catalog { folder: self.models_dir.clone(), presets, flags: flags.collect() };
        let all = catalog.entries()?;
        for preset in catalog.presets.iter().filter(|preset| preset.name != "*") {
            _ = catalog::find(&all, &preset.name)
                .inspect_err(|why| tracing::warn!("a section of --models-preset has no effect: {why}"));
        }
        let most_models = self.models_max.or(variable("OLLAMA_MAX_LOADED_MODELS")?.filter(|&most| most > 0));
        Ok(Supervision {
            catalog,
            budget: self.serve.model.budget(),
            most_models: most_models.unwrap_or(usize::MAX),
            keep_alive: self.keep_alive.or(variable("OLLAMA_KEEP_ALIVE")?).unwrap_or(KeepAlive::USUAL),
        })
    }
}

pub(super) fn run(args: SeveralArgs, words: &[OsString], listener: TcpListener) -> Result<(), Box<dyn Error>> {
    if args.serve.model.model.is_some() {
        if args.models_dir.is_some()
            || args.models_preset.is_some()
            || args.models_max.is_some()
            || args.keep_alive.is_some()
        {
            return Err("--model serves one model until the server stops. Leave it out, or else --models-dir, \
                        --models-preset, --models-max and --keep-alive"
                .into());
        }
        return serve::run(args.serve, listener);
    }
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    for name in names.filter(|name| name.starts_with("OLLAMA_") && !READ_VARIABLES.contains(&name.as_str())) {
        tracing::warn!("{name} has no effect; `candor serve --help` has the flags");
    }
    let settings = args.supervision(words)?;
    tracing::info!("a model loads when a request names it. {}", catalog::known(&settings.catalog.entries()?));
    api::supervise(args.serve.api, listener, settings)
}
