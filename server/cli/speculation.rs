//! The flags of speculative decoding, which are llama-server's, and finding the draft that they ask for.

use std::error::Error;

use candor_models::gguf::Gguf;
use candor_models::source::{self, Resolved};
use candor_models::{RopeOverrides, has_prediction_layer, is_only_prediction_layer};

use super::model::ModelFile;
use crate::engine::{LONGEST_DRAFT, Speculation};

const USUAL_LONGEST: usize = 16;
pub(super) const WITHOUT_LAYER: &str = "drafting without the prediction layer";

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Speculation")]
pub(super) struct SpeculationArgs {
    /// Where drafts come from: none, or any of ngram (a lookup in the request's own tokens) and draft-mtp (the model's
    /// prediction layer), with commas between [default: both]
    #[arg(long, value_name = "TYPES")]
    spec_type: Option<String>,
    /// Also draft with this smaller model of the same vocabulary, or with this mtp- file. It is named as --model is
    #[arg(long, value_name = "MODEL")]
    model_draft: Option<String>,
    /// The most tokens in a draft, up to 64 [default: 16]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    spec_draft_n_max: Option<isize>,
    /// If this is given as the most too, every draft has that length, whether or not it pays
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    spec_draft_n_min: Option<isize>,
    /// A draft model stops at a token to which it gives a lower probability
    #[arg(long, value_name = "P", default_value_t = 0.0, allow_negative_numbers = true)]
    spec_draft_p_min: f32,
}

#[derive(Clone, Copy)]
struct DraftSources {
    lookup: bool,
    prediction_layer: bool,
    /// Any at all, which may be the draft model alone.
    any: bool,
}

/// None if one of the names is of no kind that candor runs.
fn sources(names: &str) -> Option<DraftSources> {
    let mut sources = DraftSources { lookup: false, prediction_layer: false, any: false };
    for name in names.split(',').map(str::trim) {
        match name {
            "none" => continue,
            "draft-simple" | "draft" => {}
            "draft-mtp" | "mtp" => sources.prediction_layer = true,
            _ if name.starts_with("ngram") => sources.lookup = true,
            _ => return None,
        }
        sources.any = true;
    }
    Some(sources)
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
    /// Whether any draft that a model gets is one that nobody asked for.
    pub fn is_default(&self) -> bool {
        self.spec_type.is_none() && self.model_draft.is_none()
    }

    /// Gives a model its settings, and its draft model or prediction layer if it is to have one.
    pub fn apply(&self, file: &mut ModelFile, reading: &DraftReading) -> Result<(), Box<dyn Error>> {
        let asked = self.spec_type.as_deref().and_then(sources);
        if let (Some(names), None) = (&self.spec_type, asked) {
            tracing::warn!("--spec-type {names:?} has no effect: candor has none, ngram, draft-mtp and draft-simple");
        }
        let longest =
            self.spec_draft_n_max.map_or(USUAL_LONGEST, |most| most.clamp(0, LONGEST_DRAFT as isize) as usize);
        if longest == 0 || asked.is_some_and(|asked| !asked.any) {
            tracing::info!("speculation is off");
            return Ok(());
        }
        let is_fixed = self.spec_draft_n_max.is_some() && self.spec_draft_n_min >= self.spec_draft_n_max;
        if !is_fixed && self.spec_draft_n_min > Some(0) {
            tracing::info!(
                "--spec-draft-n-min has no effect unless it is the maximum too: any draft that pays is used"
            );
        }
        let lookup = asked.is_none_or(|asked| asked.lookup);
        file.flags.speculation = Speculation { lookup, is_fixed, longest, least_probability: self.spec_draft_p_min };
        if let Some(name) = &self.model_draft {
            add_named(file, name, reading).map_err(|error| format!("-md: {error}"))?;
        }
        if file.spec.draft().is_none() && asked.is_none_or(|asked| asked.prediction_layer) {
            match add_own_prediction_layer(file, reading, asked.is_some()) {
                Ok(false) if asked.is_some() => {
                    tracing::warn!("--spec-type draft-mtp: the model has no prediction layer, in its file or beside it")
                }
                Ok(_) => {}
                Err(error) => tracing::warn!("{WITHOUT_LAYER}: {error}"),
            }
        }
        Ok(())
    }
}

fn add_named(file: &mut ModelFile, name: &str, reading: &DraftReading) -> Result<(), Box<dyn Error>> {
    let draft = (reading.open)(&source::resolve(name, reading.offline)?)?;
    if draft.metadata().is_draft_head() {
        tracing::warn!("-md has no effect: {name} is a kind of draft head that candor does not run");
    } else if !is_only_prediction_layer(&draft) {
        // The flags that change RoPE describe the other model.
        let RopeOverrides { window, allow_unknown_keys, .. } = reading.rope;
        let rope = RopeOverrides { window, allow_unknown_keys, ..RopeOverrides::default() };
        file.spec.add_draft_model(file.gguf.metadata(), &draft, &rope)?;
    } else if let Err(error) = file.spec.add_prediction_layer(&draft, &reading.rope) {
        tracing::warn!("{WITHOUT_LAYER}: {error}");
    }
    file.draft = file.spec.draft().map(|_| draft);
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
