//! The model as requests meet it: loaded, with its templates, its defaults and its counts.

mod loaded;
mod names;
mod profile;
mod structure;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candor_models::gguf::{FileWatch, Metadata};
use candor_models::source::read_text;
use candor_models::tokenizer::{PairFormat, Tokenizer};

pub(crate) use self::loaded::{LoadedModel, PlannedModel, WeightsSummary};
use self::names::OtherNames;
pub(super) use self::profile::Profile;
use self::structure::Structure;
use super::metrics::Metrics;
use super::request::OnOverflow;
use super::request::defaults::{Defaults, DefaultsArgs};
use crate::chat::{TemplateError, Templates};
use crate::engine::Engine;
use crate::plan::Plan;

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Requests")]
pub(super) struct ServedArgs {
    /// What to call the model in replies [default: its file's or repository's name]
    #[arg(short, long, value_name = "NAME")]
    pub(super) alias: Option<String>,
    /// Refuse what is too long, or drop a chat's oldest messages or an input's end and say so. A request may choose for itself
    #[arg(long, value_enum, default_value = "error", value_name = "POLICY")]
    on_overflow: OnOverflow,
    /// A built-in chat template by its name, or Jinja itself, to use in place of the model's own
    #[arg(long, value_name = "NAME", overrides_with = "chat_template_file")]
    chat_template: Option<String>,
    /// The same from a file
    #[arg(long, value_name = "FILE")]
    chat_template_file: Option<PathBuf>,
    /// Read control-token spellings in messages as control tokens, as llama-server does
    #[arg(long)]
    parse_special: bool,
    #[command(flatten)]
    defaults: DefaultsArgs,
}

impl ServedArgs {
    /// For a model that is not loaded.
    pub(super) fn with_profile<T>(self, model: PlannedModel, work: fn(Profile) -> T) -> Result<T, Box<dyn Error>> {
        let PlannedModel { name, path, plan, tokenizer, metadata, weights, sampling, stored } = model;
        let (templates, _) = self.formats(&plan, &metadata, &tokenizer)?;
        Ok(work(Profile {
            name: &self.alias.unwrap_or(name),
            path: &path,
            since: modified(&path),
            plan: &plan,
            tokens: tokenizer.len(),
            metadata: &metadata,
            weights: &weights,
            templates: &templates,
            defaults: &Defaults::new(self.defaults, sampling, &stored),
        }))
    }

    /// The templates of a model that chats, or the format of a reranker's inputs.
    fn formats(
        &self,
        plan: &Plan,
        metadata: &Metadata,
        tokenizer: &Arc<Tokenizer>,
    ) -> Result<(Templates, Option<PairFormat>), Box<dyn Error>> {
        let Some(embedder) = plan.embedder else { return Ok((self.templates(metadata, tokenizer)?, None)) };
        let pairs = embedder.ranks().then(|| tokenizer.pair_format(embedder.bidirectional)).transpose();
        Ok((Templates::none(), pairs.map_err(|lack| format!("this model cannot rerank: {lack}"))?))
    }

    fn templates(&self, metadata: &Metadata, tokenizer: &Arc<Tokenizer>) -> Result<Templates, TemplateError> {
        let read = |path: &PathBuf| match read_text(path) {
            Ok(source) => Ok((path.display().to_string(), source)),
            Err(cause) => Err(TemplateError::Unreadable { path: path.clone(), cause }),
        };
        let named = self.chat_template.clone().map(|source| ("--chat-template".to_owned(), source));
        let chosen = self.chat_template_file.as_ref().map(read).transpose()?.or(named);
        Templates::load(metadata, tokenizer, chosen, self.parse_special)
    }
}

fn modified(path: &Path) -> jiff::Timestamp {
    path.metadata().and_then(|file| file.modified()).ok().and_then(|time| time.try_into().ok()).unwrap_or_default()
}

pub(super) struct ServedModel {
    pub(super) name: String,
    pub(super) other_names: OtherNames,
    pub(super) path: PathBuf,
    pub(super) files: FileWatch,
    pub(super) plan: Plan,
    pub(super) engine: Engine,
    pub(super) tokenizer: Arc<Tokenizer>,
    /// How many token ids the model takes.
    pub(super) vocabulary: usize,
    pub(super) metadata: Metadata,
    pub(super) weights: WeightsSummary,
    pub(super) templates: Templates,
    pub(super) pair_format: Option<PairFormat>,
    pub(super) parses_special: bool,
    pub(super) structure: Structure,
    pub(super) defaults: Defaults,
    pub(super) on_overflow: OnOverflow,
    pub(super) metrics: Metrics,
}

impl ServedModel {
    pub(super) fn new(args: ServedArgs, loaded: LoadedModel) -> Result<ServedModel, Box<dyn Error>> {
        let LoadedModel { planned, files, engine, vocabulary } = loaded;
        let PlannedModel { name, path, plan, tokenizer, metadata, weights, sampling, stored } = planned;
        let (templates, pair_format) = args.formats(&plan, &metadata, &tokenizer)?;
        Ok(ServedModel {
            name: args.alias.unwrap_or(name),
            other_names: OtherNames::default(),
            structure: Structure::new(Arc::clone(&tokenizer), vocabulary, &templates),
            defaults: Defaults::new(args.defaults, sampling, &stored),
            on_overflow: args.on_overflow,
            metrics: Metrics::default(),
            path,
            files,
            plan,
            engine,
            tokenizer,
            vocabulary,
            metadata,
            weights,
            templates,
            pair_format,
            parses_special: args.parse_special,
        })
    }

    pub(super) fn modified(&self) -> jiff::Timestamp {
        modified(&self.path)
    }

    pub(super) fn profile(&self, since: jiff::Timestamp) -> Profile<'_> {
        let ServedModel { name, path, plan, tokenizer, metadata, weights, templates, defaults, .. } = self;
        Profile { name, path, since, plan, tokens: tokenizer.len(), metadata, weights, templates, defaults }
    }
}
