//! GGUF files: a header of typed key-value pairs and a tensor table, followed by the tensors' bytes.
//!
//! [`Gguf`] is a whole model, mapped, with every shard checked. [`Header`] is the header alone, for looking at
//! files that cannot be run or are not all there. Both hold a [`Metadata`] of [`Value`]s. [`Writer`] makes files.

mod error;
mod header;
mod mapping;
mod metadata;
mod split;
mod tensor;
#[cfg(test)]
mod tests;
mod value;
mod wire;
mod writer;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use error::{FileFault, GgufError};
pub use header::Header;
use mapping::MappedFile;
pub use mapping::{FileChanged, FileWatch};
pub use metadata::Metadata;
pub(crate) use split::ShardName;
pub use tensor::{Tensor, TensorInfo, type_name};
pub use value::{Array, Value};
pub use writer::Writer;
pub(crate) use writer::{write_header, write_padding};

/// A model file, or all the shards of one, mapped into memory.
#[derive(Debug)]
pub struct Gguf {
    path: PathBuf,
    metadata: Metadata,
    tensors: Vec<Tensor>,
    files: Vec<Arc<MappedFile>>,
}

impl Gguf {
    /// Maps the file at `path`, which may be any shard of a split model.
    pub fn open(path: &Path) -> Result<Gguf, GgufError> {
        let first = Header::open(path)?;
        let (mut tensors, mut files) = (first.mapped_tensors()?, Vec::from_iter(first.mapping.clone()));
        for shard in split::later_shards(&first)? {
            tensors.extend(shard.mapped_tensors()?);
            files.extend(shard.mapping);
        }
        split::check_tensor_count(&first, tensors.len())?;

        let mut names = HashSet::new();
        if let Some(repeated) = tensors.iter().find(|tensor| !names.insert(&tensor.name)) {
            return Err(FileFault::Malformed(format!("tensor {:?} appears twice", repeated.name)).at(&first.path));
        }
        Ok(Gguf { path: first.path, metadata: first.metadata, tensors, files })
    }

    /// The file that holds the metadata: the first shard of a split model.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    pub fn watch(&self) -> FileWatch {
        FileWatch::new(&self.files)
    }

    /// How much of the model is on a file system such as tmpfs, where it takes memory before it is loaded.
    pub fn bytes_in_memory(&self) -> u64 {
        self.files.iter().map(|file| file.bytes_in_memory()).sum()
    }
}
