//! From what the user names as a model to a GGUF file on disk.
//!
//! `selection` picks a model among a folder's or a `repository`'s files. `download` brings each from the `hub` into the
//! shared `cache`, checked against its `checksum`, and `convert` turns safetensors into a GGUF, once. `ollama` reads the
//! models that Ollama has pulled.

mod cache;
mod checksum;
mod convert;
mod download;
mod error;
mod folder;
mod hub;
mod ollama;
mod repository;
mod selection;
mod text;

use std::path::{Path, PathBuf};

pub use error::SourceError;
use error::at;
use folder::files_in;
use ollama::OllamaModel;
pub use ollama::Stored;
use repository::Repository;
use selection::FileSelection;
pub use text::read_text;

#[derive(Debug)]
pub struct Resolved {
    /// A GGUF file, or a shard of one.
    pub path: PathBuf,
    /// What to call the model in replies.
    pub name: String,
    /// What Ollama keeps with the model, if it comes from there.
    pub stored: Option<Stored>,
}

/// Finds a file, a folder, `hf:ORG/REPO[:QUANT]` or `ollama:NAME[:TAG]`, downloading and converting as needed. With
/// `offline`, only the cache is searched for a hub model. Call it outside tokio.
pub fn resolve(model: &str, offline: bool) -> Result<Resolved, SourceError> {
    if let Some(name) = model.strip_prefix("ollama:") {
        let OllamaModel { weights, name, stored } = ollama::resolve(name)?;
        return Ok(Resolved { path: weights, name, stored: Some(stored) });
    }
    if let Some(name) = model.strip_prefix("hf:") {
        let repository = Repository::named(name)?;
        let (snapshot, selection) = repository.fetch(offline)?;
        let path = gguf_for(&selection, &snapshot, repository.id, &repository.cache.folder)?;
        return Ok(Resolved { path, name: name.to_owned(), stored: None });
    }
    let path = Path::new(model);
    if !path.try_exists().map_err(at(path))? {
        return Err(SourceError::NotFound(model.to_owned()));
    }
    let file_name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    if !path.is_dir() {
        return Ok(Resolved {
            path: path.to_owned(),
            name: selection::stem(&file_name(path)).to_owned(),
            stored: None,
        });
    }

    let folder = path.canonicalize().map_err(at(path))?;
    let selection = selection::in_folder(&files_in(&folder, 0).map_err(at(path))?)
        .map_err(|why| SourceError::NoModel { place: format!("the folder {model}"), why })?;
    let name = match &selection {
        FileSelection::Gguf(shards) => selection::stem(&shards[0]).to_owned(),
        FileSelection::Safetensors(_) => file_name(&folder),
    };
    Ok(Resolved { path: gguf_for(&selection, &folder, &name, &folder)?, name, stored: None })
}

/// `origin` is what stays the same from one version of the model to the next.
fn gguf_for(selection: &FileSelection, folder: &Path, name: &str, origin: &Path) -> Result<PathBuf, SourceError> {
    match selection {
        FileSelection::Gguf(shards) => Ok(folder.join(&shards[0])),
        FileSelection::Safetensors(files) => convert::cached(folder, files, name, origin),
    }
}
