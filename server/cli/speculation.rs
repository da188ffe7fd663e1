//! The flags of speculative decoding, which are llama-server's, and finding the draft that they ask for.

use std::error::Error;

use candor_models::gguf::Gguf;
use candor_models::source::{self, Resolved};
use candor_models::{RopeOverrides, has_prediction_layer, is_only_prediction_layer};

use super::model::ModelFile;
use crate::engine::{LONGEST_DRAFT, Speculation};

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Speculation")]
pub(super) struct SpeculationArgs {
    /// Where drafts come from: none, or any of ngram (a lookup in the request's own tokens) and draft-mtp (the model's
    /// prediction layer), with commas between [default: both]
    #[arg(long, value_name = "TYPES", value_parser = sources)]
    spec_type: Option<DraftSources>,
    /// Also draft with this smaller model of the same vocabulary, or with this mtp- file. It is named as --model is
    #[arg(long, value_name = "MODEL")]
    model_draft: Option<String>,
    /// The most tokens in a draft, up to 64
    #[arg(long, value_name = "N", default_value_t = 16)]
    spec_draft_n_max: usize,
    /// The fewest. If it is the most too, every draft has that length, whether or not it pays
    #[arg(long, value_name = "N", default_value_t = 0)]
    spec_draft_n_min: usize,
    /// A draft model stops at a token to which it gives a lower probability
    #[arg(long, value_name = "P", default_value_t = 0.0, value_parser = probability)]
    spec_draft_p_min: f32,
}

#[derive(Clone, Copy, Default)]
struct DraftSources {
    lookup: bool,
    prediction_layer: bool,
    /// Any at all, which may be the draft model alone.
    any: bool,
    /// A kind of draft head that candor does not run.
    foreign: bool,
}

fn sources(text: &str) -> Result<DraftSources, String> {
    let mut sources = DraftSources::default();
    for name in text.split(',').map(str::trim) {
        match name {
            "none" => continue,
            "draft-simple" => {}
            "draft-mtp" => sources.prediction_layer = true,
            _ if name == "ngram" || name.starts_with("ngram-") => sources.lookup = true,
            _ if name.starts_with("draft-") => sources.foreign = true,
            _ => return Err(format!("{name:?} is not none, ngram, draft-mtp or draft-simple")),
        }
        sources.any = true;
    }
    Ok(sources)
}

fn probability(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|value| (0.0..=1.0).contains(value)).ok_or("expected a probability from 0 to 1")
}

/// Opens a model that has been found: all of it, or only its header if the rest has yet to be downloaded.
pub(super) type Opener = fn(&Resolved) -> Result<Gguf, source::SourceError>;

/// How the model's own flags have a draft found and read.
pub(super) struct DraftReading<'a> {
    pub open: Opener,
    pub offline: bool,
    /// The flag's value.
    pub model: &'a str,
    pub rope: RopeOverrides,
}

impl SpeculationArgs {
    /// Gives a model its settings, and its draft model or prediction layer if it is to have one.
    pub fn apply(&self, file: &mut ModelFile, reading: &DraftReading) -> Result<(), Box<dyn Error>> {
        let asked = self.spec_type.filter(|asked| !asked.foreign);
        if self.spec_type.is_some() && asked.is_none() {
            tracing::warn!(
                "--spec-type names a draft head that candor does not run, so it drafts as it does by default"
            );
        }
        let longest = self.spec_draft_n_max.min(LONGEST_DRAFT);
        if longest == 0 || asked.is_some_and(|asked| !asked.any) {
            tracing::info!("speculation is off");
            return Ok(());
        }
        file.flags.speculation = Speculation {
            lookup: asked.is_none_or(|asked| asked.lookup),
            shortest: self.spec_draft_n_min.min(longest),
            longest,
            least_probability: self.spec_draft_p_min,
        };
        match (&self.model_draft, asked.map(|asked| asked.prediction_layer)) {
            (Some(name), _) => add_named(file, name, reading).map_err(|error| format!("-md: {error}"))?,
            (None, Some(false)) => {}
            (None, asked) => match add_own_prediction_layer(file, reading, asked.is_some()) {
                Ok(false) if asked.is_some() => {
                    tracing::warn!("--spec-type draft-mtp: the model has no prediction layer, in its file or beside it")
                }
                Ok(_) => {}
                Err(error) => tracing::warn!("drafting without the prediction layer: {error}"),
            },
        }
        Ok(())
    }
}

fn add_named(file: &mut ModelFile, name: &str, reading: &DraftReading) -> Result<(), Box<dyn Error>> {
    let draft = (reading.open)(&source::resolve(name, reading.offline)?)?;
    if draft.metadata().is_draft_head() {
        tracing::warn!("-md has no effect: {name} is a kind of draft head that candor does not run");
        return Ok(());
    }
    if is_only_prediction_layer(&draft) {
        file.spec.add_prediction_layer(&draft, &reading.rope)?;
    } else {
        // The flags that change RoPE describe the other model.
        let RopeOverrides { window, allow_unknown_keys, .. } = reading.rope;
        let rope = RopeOverrides { window, allow_unknown_keys, ..RopeOverrides::default() };
        file.spec.add_draft_model(file.gguf.metadata(), &draft, &rope)?;
    }
    file.draft = Some(draft);
    Ok(())
}

/// Gives whether there is one. An `mtp-` file is downloaded only if it `is_asked` for.
fn add_own_prediction_layer(
    file: &mut ModelFile,
    reading: &DraftReading,
    is_asked: bool,
) -> Result<bool, Box<dyn Error>> {
    if has_prediction_layer(&file.gguf) {
        file.spec.add_prediction_layer(&file.gguf, &reading.rope)?;
        return Ok(true);
    }
    let draft = match (source::prediction_file_beside(file.gguf.path()), source::prediction_file_on_hub(reading.model))
    {
        (Some(path), _) => Gguf::open(&path)?,
        (None, Some(name)) if is_asked => (reading.open)(&source::resolve(&name, reading.offline)?)?,
        _ => return Ok(false),
    };
    file.spec.add_prediction_layer(&draft, &reading.rope)?;
    file.draft = Some(draft);
    Ok(true)
}
