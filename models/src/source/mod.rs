//! From what the user names as a model to a GGUF file on disk.
//!
//! `selection` picks a model among a folder's or a `repository`'s files. Unless one of the `holdings` has them,
//! `download` reads each `remote` file from the `hub` into the shared `cache`, checked against its `checksum`, and
//! `convert` turns safetensors into a GGUF, once. `ollama` reads the models in the `ollama_store`. What is `listed` here
//! includes what has been `pulled`.

mod cache;
mod checksum;
mod convert;
mod download;
mod error;
mod folder;
mod holdings;
mod hub;
mod listed;
mod ollama;
mod ollama_store;
mod pulled;
mod remote;
mod repository;
mod selection;
mod text;
mod variables;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use crate::gguf::Gguf;
pub use error::SourceError;
use error::at;
use folder::files_in;
pub use hub::root_cause;
pub use listed::{Listed, in_folder, in_ollama};
use ollama::OllamaModel;
pub use ollama::Stored;
pub use pulled::{Pulled, Removal, pulled};
use repository::{HubModel, Repository};
use selection::FileSelection;
use text::read_small;
pub use text::{decode_text, read_input, read_text};
pub use variables::ollama_variable;

pub struct Resolved {
    /// What to call the model in replies.
    pub name: String,
    /// What Ollama keeps with the model, if it comes from there.
    pub stored: Option<Stored>,
    files: ModelFiles,
}

enum ModelFiles {
    /// A GGUF file, or a shard with the others beside it.
    File(PathBuf),
    /// All of them, under names that tell nothing.
    Blobs(Vec<PathBuf>),
    Hub(Box<HubModel>),
}

impl Resolved {
    /// If the model is a GGUF that has yet to be downloaded: all of it but the weights, for which only its header is.
    pub fn outline(&self) -> Result<Option<Gguf>, SourceError> {
        if let ModelFiles::Hub(model) = &self.files { model.outline().transpose() } else { Ok(None) }
    }

    /// Downloads and converts the model, if need be.
    pub fn open(&self) -> Result<Gguf, SourceError> {
        Ok(match &self.files {
            ModelFiles::File(path) => Gguf::open(path),
            ModelFiles::Blobs(paths) => Gguf::open_all(paths),
            ModelFiles::Hub(model) => Gguf::open(&model.fetch()?),
        }?)
    }

    /// The file, if it is one that the user named or one in a folder that they named. It may be less than a whole model.
    pub fn file(&self) -> Option<&Path> {
        if let ModelFiles::File(path) = &self.files { Some(path) } else { None }
    }

    /// The model without a download, where it can do without one.
    pub fn preview(&self) -> Result<Gguf, SourceError> {
        self.outline()?.map_or_else(|| self.open(), Ok)
    }
}

/// The `config.json` that a path, a folder or `hf:ORG/REPO[@REVISION]` names.
pub fn config(name: &str, offline: bool) -> Result<serde_json::Value, SourceError> {
    const FILE: &str = "config.json";
    let path = if Path::new(name).is_dir() { Path::new(name).join(FILE) } else { name.into() };
    let bytes = match name.strip_prefix("hf:") {
        Some(repository) => Repository::named(repository)?.small_file(FILE, offline)?,
        None => File::open(&path).and_then(read_small).map_err(at(&path))?,
    };
    let not_json =
        |error: String| at(&path)(io::Error::other(format!("it is not JSON ({error}); give the model's {FILE}")));
    let text = decode_text(&bytes).map_err(|error| not_json(error.to_string()))?;
    // Python writes these for Mamba's limits, though JSON has no such number.
    serde_json::from_str(&text.replace("Infinity", "1e308")).map_err(|error| not_json(error.to_string()))
}

/// The `mtp-` file of a model, in its folder or in the folder `MTP` there.
pub fn prediction_file_beside(model: &Path) -> Option<PathBuf> {
    let (model, name) = (std::path::absolute(model).ok()?, model.file_name()?.to_str()?);
    [model.parent()?.to_owned(), model.with_file_name("MTP")].into_iter().find_map(|folder| {
        selection::prediction_file_of(name, &files_in(&folder, 0).ok()?).map(|file| folder.join(file))
    })
}

/// The name under which [`resolve`] finds the `mtp-` file in a hub model's repository.
pub fn prediction_file_on_hub(model: &str) -> Option<String> {
    Some(Repository::named(model.strip_prefix("hf:")?).ok()?.name_with("mtp"))
}

/// Finds a file, a folder, `hf:ORG/REPO[@REVISION][:QUANT]` or `ollama:NAME[:TAG]`. With `offline`, only the cache is
/// searched for a hub model. Call it, and what it gives, outside tokio.
pub fn resolve(model: &str, offline: bool) -> Result<Resolved, SourceError> {
    let unstored = |name: &str, files| Ok(Resolved { name: name.to_owned(), stored: None, files });
    if let Some(name) = model.strip_prefix("ollama:") {
        let OllamaModel { weights, name, stored } = ollama::resolve(name)?;
        return Ok(Resolved { name, stored: Some(stored), files: ModelFiles::Blobs(weights) });
    }
    if let Some(name) = model.strip_prefix("hf:") {
        return unstored(name, ModelFiles::Hub(Box::new(Repository::named(name)?.find(offline)?)));
    }
    let path = Path::new(model);
    if !path.try_exists().map_err(at(path))? {
        return Err(SourceError::NotFound(model.to_owned()));
    }
    let file_name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    if !path.is_dir() {
        return unstored(selection::stem(&file_name(path)), ModelFiles::File(path.to_owned()));
    }

    let folder = path.canonicalize().map_err(at(path))?;
    let selection = selection::in_folder(&folder::checkpoint_files(&folder).map_err(at(path))?)
        .map_err(|why| SourceError::NoModel { place: format!("the folder {model}"), why })?;
    match &selection {
        FileSelection::Gguf(shards) => unstored(selection::stem(&shards[0]), ModelFiles::File(folder.join(&shards[0]))),
        FileSelection::Safetensors(files) => {
            let name = file_name(&folder);
            unstored(&name, ModelFiles::File(convert::cached(&folder, files, &name, &folder)?))
        }
    }
}
