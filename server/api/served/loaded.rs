//! The model that the server is handed once it has loaded.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use candor_models::gguf::{FileWatch, Gguf, Metadata, type_name};
use candor_models::source::Stored;
use candor_models::tokenizer::Tokenizer;

use crate::engine::{Engine, Sampling};
use crate::plan::Plan;

pub(crate) struct LoadedModel {
    pub(crate) planned: PlannedModel,
    pub(crate) files: FileWatch,
    pub(crate) engine: Engine,
    /// How many token ids the model takes. Some files' tokenizers have more.
    pub(crate) vocabulary: usize,
}

/// What is known of it before that.
pub(crate) struct PlannedModel {
    pub(crate) name: String,
    pub(crate) path: PathBuf,
    pub(crate) plan: Plan,
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) metadata: Metadata,
    pub(crate) weights: WeightsSummary,
    /// What a request gets for each setting that it leaves out.
    pub(crate) sampling: Sampling,
    pub(crate) stored: Stored,
}

/// What lists of models say about the tensors.
#[derive(serde::Serialize)]
pub(crate) struct WeightsSummary {
    pub(in crate::api) parameters: usize,
    pub(in crate::api) bytes: usize,
    /// The block formats, from the one that most parameters have.
    pub(crate) formats: Vec<String>,
}

impl WeightsSummary {
    pub(crate) fn of(file: &Gguf) -> WeightsSummary {
        let mut by_type = BTreeMap::<u32, usize>::new();
        for tensor in file.tensors() {
            *by_type.entry(tensor.type_id).or_default() += tensor.dims.iter().product::<usize>();
        }
        let mut by_type = Vec::from_iter(by_type);
        by_type.sort_by_key(|&(_, count)| Reverse(count));
        WeightsSummary {
            parameters: by_type.iter().map(|(_, count)| count).sum(),
            bytes: file.tensors().iter().map(|tensor| tensor.data.len()).sum(),
            formats: by_type.iter().map(|&(id, _)| type_name(id)).collect(),
        }
    }
}
