//! Why a model's name leads to no file.

use std::io;
use std::path::{Path, PathBuf};

use indicatif::HumanBytes;

use crate::gguf::GgufError;

#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error("{}: {error}", path.display())]
    Io { path: PathBuf, error: io::Error },
    #[error(
        "{0}: no such file or folder; check the path, or name a hub model as hf:ORG/REPO[:QUANT] or one of Ollama's as ollama:NAME"
    )]
    NotFound(String),
    #[error(
        "{0:?} is not a hub model's name; write it as hf:ORG/REPO or hf:ORG/REPO:QUANT, with @REVISION after the repository if need be"
    )]
    BadName(String),
    #[error("{place} {why}")]
    NoModel { place: String, why: String },
    #[error("cannot fetch {what}: {why}")]
    Hub { what: String, why: String },
    #[error(
        "hf:{name} needs {needed} more of the disk, and {} has {free} free; make room, choose a smaller quantization, or set HF_HOME to a folder on another disk",
        path.display()
    )]
    NoRoom { name: String, path: PathBuf, needed: HumanBytes, free: HumanBytes },
    #[error(transparent)]
    File(#[from] GgufError),
    #[error("there is no home folder to keep models in; set HF_HOME")]
    NoHome,
    #[error("cannot convert {name}: {why}")]
    Convert { name: String, why: String },
    #[error("ollama:{name}: {why}")]
    Ollama { name: String, why: String },
}

/// For `map_err`: says which path an I/O error is about.
pub(super) fn at(path: &Path) -> impl Fn(io::Error) -> SourceError {
    move |error| SourceError::Io { path: path.to_owned(), error }
}
