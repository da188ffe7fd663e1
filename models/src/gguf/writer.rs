//! Writing GGUF version 3: whole small files with [`Writer`], or a header ahead of streamed tensors.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use bytes::Bytes;

use super::header::{ALIGNMENT_KEY, DEFAULT_ALIGNMENT, MAGIC};
use super::{Gguf, Metadata, Tensor, TensorInfo, Value};

/// A file being put together. It checks nothing, so that tests can make faulty files too.
#[derive(Clone, Debug, Default)]
pub struct Writer {
    metadata: Metadata,
    tensors: Vec<Tensor>,
}

impl From<&Gguf> for Writer {
    /// A copy of a model, as one file even if it was split.
    fn from(file: &Gguf) -> Writer {
        let mut metadata = file.metadata().clone();
        metadata.remove("split.no").remove("split.count").remove("split.tensors.count").remove(ALIGNMENT_KEY);
        Writer { metadata, tensors: file.tensors().to_vec() }
    }
}

impl Writer {
    pub fn set(&mut self, key: &str, value: impl Into<Value>) -> &mut Self {
        self.metadata.set(key, value);
        self
    }

    pub fn remove(&mut self, key: &str) -> &mut Self {
        self.metadata.remove(key);
        self
    }

    /// Adds a tensor, or replaces the one of that name. `dims` are innermost first.
    pub fn set_tensor(&mut self, name: &str, dims: &[usize], type_id: u32, data: impl Into<Bytes>) -> &mut Self {
        self.remove_tensor(name);
        self.tensors.push(Tensor { name: name.to_owned(), dims: dims.to_vec(), type_id, data: data.into() });
        self
    }

    pub fn remove_tensor(&mut self, name: &str) -> &mut Self {
        self.tensors.retain(|tensor| tensor.name != name);
        self
    }

    /// `path` must not be a file that this writer's tensors are mapped from.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        self.write_to(BufWriter::new(File::create(path)?))
    }

    pub fn write_to(&self, mut out: impl Write) -> io::Result<()> {
        let describe =
            |Tensor { name, dims, type_id, data }| TensorInfo { name, dims, type_id, size: Some(data.len()) };
        let table: Vec<_> = self.tensors.iter().cloned().map(describe).collect();
        write_header(&mut out, &self.metadata, &table)?;
        for tensor in &self.tensors {
            out.write_all(&tensor.data)?;
            write_padding(&mut out, tensor.data.len())?;
        }
        out.flush()
    }
}

/// Writes everything before the first tensor. The tensors must follow in order, each with [`write_padding`].
pub(crate) fn write_header(out: &mut impl Write, metadata: &Metadata, tensors: &[TensorInfo]) -> io::Result<()> {
    let mut header = MAGIC.to_vec();
    header.extend(3u32.to_le_bytes());
    header.extend((tensors.len() as u64).to_le_bytes());
    header.extend((metadata.entries.len() as u64).to_le_bytes());
    for (key, value) in metadata.iter() {
        let mut encoded = Vec::new();
        let kind = value.encode(&mut encoded);
        Value::from(key).encode(&mut header);
        header.extend((kind as u32).to_le_bytes());
        header.extend(encoded);
    }
    let mut offset = 0;
    for tensor in tensors {
        Value::from(tensor.name.as_str()).encode(&mut header);
        header.extend((tensor.dims.len() as u32).to_le_bytes());
        header.extend(tensor.dims.iter().flat_map(|&dim| (dim as u64).to_le_bytes()));
        header.extend(tensor.type_id.to_le_bytes());
        header.extend((offset as u64).to_le_bytes());
        offset += tensor.size.unwrap_or(0).next_multiple_of(DEFAULT_ALIGNMENT);
    }
    out.write_all(&header)?;
    write_padding(out, header.len())
}

/// Follows `written` bytes with the zeros that align what comes next.
pub(crate) fn write_padding(out: &mut impl Write, written: usize) -> io::Result<()> {
    out.write_all(&[0; DEFAULT_ALIGNMENT][..written.next_multiple_of(DEFAULT_ALIGNMENT) - written])
}
