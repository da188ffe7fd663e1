//! From what the user names as a model to a GGUF file on disk.
//!
//! `choice` picks a model among a folder's or a repository's files, `hub` downloads it into the shared `cache`, and
//! `convert` turns safetensors into a GGUF, once. `ollama` reads the models that Ollama has pulled.

mod cache;
mod choice;
mod convert;
mod hub;
mod ollama;

use std::path::{Path, PathBuf};
use std::{fs, io};

use choice::Choice;
pub use ollama::Stored;

#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error("{}: {error}", path.display())]
    Io { path: PathBuf, error: io::Error },
    #[error(
        "{0}: no such file or folder; check the path, or name a hub model as hf:ORG/REPO[:QUANT] or one of Ollama's as ollama:NAME"
    )]
    NotFound(String),
    #[error("{0:?} is not a hub model's name; write it as hf:ORG/REPO or hf:ORG/REPO:QUANT")]
    BadName(String),
    #[error("{place} {why}")]
    NoChoice { place: String, why: String },
    #[error("cannot fetch {what}: {why}")]
    Hub { what: String, why: String },
    #[error("there is no home folder to keep models in; set HF_HOME")]
    NoHome,
    #[error("cannot convert {name}: {why}")]
    Convert { name: String, why: String },
    #[error("ollama:{name}: {why}")]
    Ollama { name: String, why: String },
}

/// For `map_err`: says which path an I/O error is about.
fn at(path: &Path) -> impl Fn(io::Error) -> SourceError {
    move |error| SourceError::Io { path: path.to_owned(), error }
}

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
        return ollama::resolve(name);
    }
    if let Some(name) = model.strip_prefix("hf:") {
        let repository = hub::Repository::named(name)?;
        let (snapshot, choice) = repository.fetch(offline)?;
        let path = gguf_for(&choice, &snapshot, repository.id, &repository.cache.folder)?;
        return Ok(Resolved { path, name: name.to_owned(), stored: None });
    }
    let path = Path::new(model);
    if !path.try_exists().map_err(at(path))? {
        return Err(SourceError::NotFound(model.to_owned()));
    }
    let file_name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    if !path.is_dir() {
        return Ok(Resolved { path: path.to_owned(), name: choice::stem(&file_name(path)).to_owned(), stored: None });
    }

    let folder = path.canonicalize().map_err(at(path))?;
    let choice = choice::in_folder(&files_in(&folder, 0).map_err(at(path))?)
        .map_err(|why| SourceError::NoChoice { place: format!("the folder {model}"), why })?;
    let name = match &choice {
        Choice::Gguf(shards) => choice::stem(&shards[0]).to_owned(),
        Choice::Safetensors(_) => file_name(&folder),
    };
    Ok(Resolved { path: gguf_for(&choice, &folder, &name, &folder)?, name, stored: None })
}

/// `origin` is what stays the same from one version of the model to the next.
fn gguf_for(choice: &Choice, folder: &Path, name: &str, origin: &Path) -> Result<PathBuf, SourceError> {
    match choice {
        Choice::Gguf(shards) => Ok(folder.join(&shards[0])),
        Choice::Safetensors(files) => convert::cached(folder, files, name, origin),
    }
}

/// The files in a folder and `depth` levels below it, named as the hub names them.
fn files_in(folder: &Path, depth: usize) -> io::Result<Vec<String>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
        if path.is_file() {
            files.push(name);
        } else if path.is_dir() && depth > 0 {
            files.extend(files_in(&path, depth - 1)?.into_iter().map(|file| format!("{name}/{file}")));
        }
    }
    Ok(files)
}
