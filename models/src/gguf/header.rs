//! The header of one file, read from a mapping or from a pipe without touching the weights.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use memmap2::MmapOptions;

use super::mapping::MappedFile;
use super::wire::{Cursor, ParseError};
use super::{FileFault, GgufError, Metadata, Tensor, TensorInfo, Value};

pub(super) const MAGIC: &[u8; 4] = b"GGUF";
pub(super) const ALIGNMENT_KEY: &str = "general.alignment";
pub(super) const DEFAULT_ALIGNMENT: usize = 32;
const MAX_DIMS: u32 = 4;
// Far above any model's, these bound the memory that a damaged count can ask for.
const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 20;
const MAX_FETCHED: usize = 1 << 16;

#[derive(Debug)]
pub struct Header {
    pub path: PathBuf,
    pub version: u32,
    pub metadata: Metadata,
    /// The tensors of this file alone, if it is a shard.
    pub tensors: Vec<TensorInfo>,
    /// Where each tensor starts in the file.
    starts: Vec<usize>,
    /// The whole file, unless the header came from a pipe.
    pub(super) mapping: Option<Arc<MappedFile>>,
}

impl Header {
    pub(super) fn open_exactly(path: &Path) -> Result<Header, GgufError> {
        let open = || {
            let file = File::open(path)?;
            if !file.metadata()?.is_file() {
                return Header::from_stream(file, path);
            }
            let mapping = MappedFile::new(file, path)?;
            let header = Header::parse(&mapping.bytes, path)?;
            Ok(Header { mapping: Some(mapping), ..header })
        };
        open().map_err(|fault| fault.at(path))
    }

    /// A header does not state its own length, so this parses a prefix that doubles until it is enough.
    pub(super) fn from_stream(mut stream: impl Read, name: &Path) -> Result<Header, FileFault> {
        let mut prefix = Vec::new();
        loop {
            let wanted = prefix.len().max(1 << 16);
            let ended = stream.by_ref().take(wanted as u64).read_to_end(&mut prefix)? < wanted;
            let bytes = Bytes::from(prefix);
            match Header::parse(&bytes, name) {
                Err(FileFault::Truncated { .. }) if !ended => prefix = bytes.into(),
                result => return result,
            }
        }
    }

    fn parse(bytes: &Bytes, path: &Path) -> Result<Header, FileFault> {
        check_magic(bytes)?;
        let mut cursor = Cursor::new(bytes);
        let preamble = || "the header".to_owned();
        let version = match cursor.within(preamble, |cursor| cursor.fixed::<4>().and_then(|_| cursor.u32()))? {
            version @ (2 | 3) => version,
            version if (1..=3).contains(&version.swap_bytes()) => return Err(FileFault::BigEndian),
            version => return Err(FileFault::Version(version)),
        };
        let tensor_count = cursor.within(preamble, |cursor| count(cursor, "tensors", MAX_TENSORS))?;
        let key_count = cursor.within(preamble, |cursor| count(cursor, "keys", MAX_KEYS))?;
        let metadata = read_metadata(&mut cursor, key_count)?;
        let alignment = alignment(&metadata)?;

        let (mut tensors, mut offsets) = (Vec::new(), Vec::new());
        for _ in 0..tensor_count {
            let name = cursor.within(|| "the tensor table".to_owned(), Cursor::string)?;
            let place = || format!("the description of tensor {name:?}");
            let (tensor, offset) = cursor.within(place, |cursor| read_tensor(cursor, &name, alignment))?;
            tensors.push(tensor);
            offsets.push(offset);
        }
        let data = cursor.position().next_multiple_of(alignment);
        let starts = offsets.iter().map(|offset| offset.saturating_add(data)).collect();
        Ok(Header { path: path.to_owned(), version, metadata, tensors, starts, mapping: None })
    }

    /// This file's tensors with their bytes, all of which must lie within it.
    pub(super) fn mapped_tensors(&self) -> Result<Vec<Tensor>, GgufError> {
        self.tensors_in(&self.mapping.as_ref().ok_or_else(|| FileFault::NotMappable.at(&self.path))?.bytes)
    }

    /// The tensors of a file of `size` bytes that is elsewhere. Those that RoPE reads are fetched. The others hold
    /// zeros, which take no memory.
    pub(super) fn outlined_tensors(
        &self,
        size: usize,
        mut fetch: impl FnMut(usize, &mut [u8]) -> io::Result<()>,
    ) -> Result<Vec<Tensor>, GgufError> {
        let mut fill = || {
            let mut bytes = MmapOptions::new().len(size).no_reserve_swap().map_anon()?;
            for (tensor, &start) in
                self.tensors.iter().zip(&self.starts).filter(|(tensor, _)| tensor.name.starts_with("rope_"))
            {
                if let Some(own) = bytes.get_mut(start..start.saturating_add(tensor.size.unwrap_or(0).min(MAX_FETCHED)))
                {
                    fetch(start, own)?;
                }
            }
            Ok(Bytes::from_owner(bytes))
        };
        self.tensors_in(&fill().map_err(|error| FileFault::Io(error).at(&self.path))?)
    }

    fn tensors_in(&self, mapping: &Bytes) -> Result<Vec<Tensor>, GgufError> {
        let map = |(info, &start): (&TensorInfo, &usize)| {
            let TensorInfo { name, dims, type_id, size } = info.clone();
            let end = start.saturating_add(size.unwrap_or(0));
            if end > mapping.len() {
                let place = format!("the weights (tensor {name:?} ends at byte {end})");
                return Err(FileFault::Truncated { size: mapping.len(), place }.at(&self.path));
            }
            Ok(Tensor { name, dims, type_id, data: mapping.slice(start..end) })
        };
        self.tensors.iter().zip(&self.starts).map(map).collect()
    }
}

/// Names the things that people most often have in place of a model.
fn check_magic(bytes: &[u8]) -> Result<(), FileFault> {
    let what = match bytes {
        _ if bytes.starts_with(MAGIC) || MAGIC.starts_with(bytes) => return Ok(()),
        _ if bytes.starts_with(b"version https://git-lfs") => "it is a Git LFS pointer; run `git lfs pull` beside it",
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
            "it is safetensors; give --model the folder that holds it and its config.json, to have it converted"
        }
        [b'<', ..] => "it looks like a web page; download the file itself, not the page that shows it",
        [b'l' | b'f' | b't', b'm' | b'j', b'g', b'g', ..] => "it has the older GGML format; convert the model again",
        _ => "it does not start with the bytes \"GGUF\"; check the path",
    };
    Err(FileFault::NotGguf(what))
}

fn count(cursor: &mut Cursor, what: &str, most: u64) -> Result<u64, ParseError> {
    match cursor.u64()? {
        count if count > most => Err(ParseError::Invalid(format!("{count} {what}, above the limit of {most}"))),
        count => Ok(count),
    }
}

fn read_metadata(cursor: &mut Cursor, count: u64) -> Result<Metadata, FileFault> {
    let (mut entries, mut seen) = (Vec::new(), HashSet::new());
    for _ in 0..count {
        let key = cursor.within(|| "the name of a key".to_owned(), Cursor::string)?;
        let place = || format!("the value of {key:?}");
        let value = cursor.within(place, |cursor| cursor.kind().and_then(|kind| cursor.value(kind, 0)))?;
        if !seen.insert(key.clone()) {
            return Err(FileFault::Malformed(format!("key {key:?} appears twice")));
        }
        entries.push((key, value));
    }
    Ok(Metadata { entries: entries.into() })
}

fn alignment(metadata: &Metadata) -> Result<usize, FileFault> {
    let Some(value) = metadata.get(ALIGNMENT_KEY) else { return Ok(DEFAULT_ALIGNMENT) };
    match Value::as_integer(value).map(u32::try_from) {
        Some(Ok(alignment)) if alignment > 0 && alignment.is_multiple_of(8) => Ok(alignment as usize),
        _ => Err(FileFault::Malformed(format!("{ALIGNMENT_KEY} is {value}, not a multiple of 8"))),
    }
}

/// The rest of a tensor's row in the table, and its offset from the start of the data.
fn read_tensor(cursor: &mut Cursor, name: &str, alignment: usize) -> Result<(TensorInfo, usize), ParseError> {
    let size = |cursor: &mut Cursor| cursor.u64().map(|size| usize::try_from(size).unwrap_or(usize::MAX));
    let rank = cursor.u32()?;
    if rank > MAX_DIMS {
        return Err(ParseError::Invalid(format!("{rank} dimensions, above the format's {MAX_DIMS}")));
    }
    let dims = (0..rank).map(|_| size(cursor)).collect::<Result<_, _>>()?;
    let (type_id, offset) = (cursor.u32()?, size(cursor)?);
    if !offset.is_multiple_of(alignment) {
        return Err(ParseError::Invalid(format!("the offset {offset}, which is not a multiple of {alignment}")));
    }
    Ok((TensorInfo::new(name.to_owned(), dims, type_id).map_err(ParseError::Invalid)?, offset))
}
