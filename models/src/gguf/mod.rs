//! GGUF files: a header of typed key-value pairs and a tensor table, followed by the tensors' bytes.
//!
//! [`Gguf`] is a whole model, mapped, with every shard checked. [`Header`] is the header alone, for looking at
//! files that cannot be run or are not all there. Both hold a [`Metadata`] of [`Value`]s. [`Writer`] makes files.

mod error;
mod header;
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

pub use error::{FileFault, GgufError};
pub use header::Header;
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
}

impl Gguf {
    /// Maps the file at `path`, which may be any shard of a split model.
    pub fn open(path: &Path) -> Result<Gguf, GgufError> {
        let first = Header::open(path)?;
        let mut tensors = first.mapped_tensors()?;
        for shard in split::later_shards(&first)? {
            tensors.extend(shard.mapped_tensors()?);
        }
        split::check_tensor_count(&first, tensors.len())?;

        let mut names = HashSet::new();
        if let Some(repeated) = tensors.iter().find(|tensor| !names.insert(&tensor.name)) {
            return Err(FileFault::Malformed(format!("tensor {:?} appears twice", repeated.name)).at(&first.path));
        }
        Ok(Gguf { path: first.path, metadata: first.metadata, tensors })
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
}
