//! GGUF files: a header of typed key-value pairs and a tensor table, followed by the tensors' bytes.
//!
//! [`Gguf`] is a whole model, mapped, with every shard checked. [`Header`] is the header alone, for looking at
//! files that cannot be run or are not all there. Both hold a [`Metadata`] of [`Value`]s. [`Writer`] makes files.

#[cfg(unix)]
mod bus_error;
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
use std::io::Read;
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
    version: u32,
    metadata: Metadata,
    tensors: Vec<Tensor>,
    files: Vec<Arc<MappedFile>>,
}

impl Gguf {
    /// Maps the file at `path`, which may be any shard of a split model.
    pub fn open(path: &Path) -> Result<Gguf, GgufError> {
        let first = Header::open(path)?;
        let later = split::later_shards(&first)?;
        Gguf::join([first].into_iter().chain(later).map(|shard| Ok((shard.mapped_tensors()?, shard))))
    }

    /// Maps a model's files, whatever their names and their order. A projector among them is left out.
    pub fn open_all(paths: &[PathBuf]) -> Result<Gguf, GgufError> {
        let mut shards = paths.iter().map(|path| Header::open_exactly(path)).collect::<Result<Vec<_>, _>>()?;
        if shards.iter().any(|shard| shard.metadata.companion().is_none()) {
            shards.retain(|shard| shard.metadata.companion().is_none());
        }
        shards.sort_by_key(|shard| shard.metadata.integer("split.no").ok());
        Gguf::join(shards.into_iter().map(|shard| Ok((shard.mapped_tensors()?, shard))))
    }

    /// A model whose shards are elsewhere, each given by its name and size. It is good for a plan, but has no weights.
    /// `read_from` reads a shard, by its number, from some byte on.
    pub(crate) fn outline<R: Read>(
        shards: &[(PathBuf, u64)],
        read_from: impl Fn(usize, u64) -> R,
    ) -> Result<Gguf, GgufError> {
        Gguf::join(shards.iter().enumerate().map(|(nth, (name, size))| {
            let header = Header::from_stream(read_from(nth, 0), name).map_err(|fault| fault.at(name))?;
            let fetch = |start: usize, out: &mut [u8]| read_from(nth, start as u64).read_exact(out);
            Ok((header.outlined_tensors(*size as usize, fetch)?, header))
        }))
    }

    /// There is at least one shard.
    fn join(shards: impl Iterator<Item = Result<(Vec<Tensor>, Header), GgufError>>) -> Result<Gguf, GgufError> {
        let (tensors, mut shards): (Vec<_>, Vec<_>) = shards.collect::<Result<_, _>>()?;
        let tensors: Vec<_> = tensors.into_iter().flatten().collect();
        split::check_whole(&shards, tensors.len())?;
        let files = shards.iter().filter_map(|shard| shard.mapping.clone()).collect();
        let first = shards.swap_remove(0);

        let mut names = HashSet::new();
        if let Some(repeated) = tensors.iter().find(|tensor| !names.insert(&tensor.name)) {
            return Err(FileFault::Malformed(format!("tensor {:?} appears twice", repeated.name)).at(&first.path));
        }
        Ok(Gguf { path: first.path, version: first.version, metadata: first.metadata, tensors, files })
    }

    /// The file that holds the metadata: the first shard of a split model.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn version(&self) -> u32 {
        self.version
    }

    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    pub fn metadata_mut(&mut self) -> &mut Metadata {
        &mut self.metadata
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
