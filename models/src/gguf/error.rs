//! What can be wrong with a GGUF file, each worded with its remedy.

use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum GgufError {
    #[error("{}: {fault}", path.display())]
    File { path: PathBuf, fault: FileFault },
    #[error("the model's key {key} should be {expected}, but is {found}; convert the model again or correct the key")]
    WrongType { key: String, expected: &'static str, found: String },
}

/// Why one file cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum FileFault {
    #[error("no such file; check the path")]
    NotFound,
    #[error("cannot be read: {0}")]
    Io(io::Error),
    #[error("is a folder; name a GGUF file inside it")]
    Folder,
    #[error("is a pipe or a device, and weights are mapped from a regular file; save it to one first")]
    NotMappable,
    #[error("not a GGUF file: {0}")]
    NotGguf(&'static str),
    #[error("truncated: it ends after {size} bytes, inside {place}; download it again")]
    Truncated { size: usize, place: String },
    #[error("a big-endian GGUF, which candor does not read; use the model's little-endian file")]
    BigEndian,
    #[error("GGUF version {0} is not supported, only versions 2 and 3; convert the model again")]
    Version(u32),
    #[error("damaged: {0}; download or convert it again")]
    Malformed(String),
    #[error("{0}; keep all the shards of one download in one folder, under their original names")]
    Split(String),
}

impl FileFault {
    pub(super) fn at(self, path: &Path) -> GgufError {
        GgufError::File { path: path.to_owned(), fault: self }
    }
}

impl From<io::Error> for FileFault {
    fn from(error: io::Error) -> FileFault {
        match error.kind() {
            io::ErrorKind::NotFound => FileFault::NotFound,
            io::ErrorKind::IsADirectory => FileFault::Folder,
            _ => FileFault::Io(error),
        }
    }
}
