//! Safetensors checkpoints to Q8_0 GGUF files, with the keys and tensor names that llama.cpp's converter gives.

mod config;
mod tensors;
mod vocabulary;

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use tempfile::TempPath;

use super::{SourceError, at, cache};
use crate::gguf::{Metadata, write_header};
use crate::tokenizer::Tokenizer;
use config::Config;
use tensors::Weights;

/// The files besides the weights that a conversion reads, if they are there.
pub(super) const DESCRIPTION_FILES: [&str; 6] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
];

/// Raise this when the same checkpoint should convert to different bytes, so that cached files are made again.
const RECIPE: u32 = 1;

/// Why a checkpoint cannot be converted, as the end of a sentence.
type Refusal = Box<dyn std::error::Error>;

/// The conversion of `files` in `folder`, made now unless the cache has one of the files as they are.
/// It replaces the conversion of any other version from the same `origin`.
pub(super) fn cached(folder: &Path, files: &[String], name: &str, origin: &Path) -> Result<PathBuf, SourceError> {
    let stamp = |file| {
        let path = folder.join(file);
        fs::metadata(&path).and_then(|found| Ok((file, found.len(), found.modified()?))).map_err(at(&path))
    };
    let stamps = files.iter().map(stamp).collect::<Result<Vec<_>, _>>()?;
    let home = cache::assets()?.join("converted").join(format!("{}-{}", name.replace('/', "--"), digest(origin)));
    let target = home.join(format!("{}-Q8_0.gguf", digest((RECIPE, stamps))));
    if target.exists() {
        return Ok(target);
    }

    let _lock = cache::lock(&home.join("lock"))?;
    if !target.exists() {
        tracing::info!("converting {name} to Q8_0, once, as {}", target.display());
        for stale in super::files_in(&home, 0).map_err(at(&home))?.iter().filter(|file| *file != "lock") {
            fs::remove_file(home.join(stale)).map_err(at(&home))?;
        }
        let partial = TempPath::try_from_path(home.join("incomplete")).map_err(at(&home))?;
        convert(folder, files, name, &partial)
            .map_err(|why| SourceError::Convert { name: name.to_owned(), why: why.to_string() })?;
        partial.persist(&target).map_err(|failure| at(&target)(failure.error))?;
    }
    Ok(target)
}

fn digest(value: impl Hash) -> String {
    format!("{:016x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(value))
}

fn convert(folder: &Path, files: &[String], name: &str, target: &Path) -> Result<(), Refusal> {
    let config = Config::read(folder)?;
    let mut metadata = Metadata::default();
    config.describe(&mut metadata)?;
    metadata.set("general.name", name);
    let rope_freqs = config.describe_rope(&mut metadata)?;
    let shards = files.iter().filter(|file| file.ends_with(".safetensors")).map(|file| folder.join(file));
    let weights = Weights::plan(shards, &config, rope_freqs)?;
    vocabulary::describe(folder, weights.vocabulary_size(), &mut metadata)?;
    Tokenizer::new(&metadata)?;

    let write = || -> Result<(), Refusal> {
        let mut out = BufWriter::new(File::create(target)?);
        write_header(&mut out, &metadata, &weights.table())?;
        weights.write(&mut out)?;
        Ok(out.into_inner()?.sync_all()?)
    };
    write().map_err(|error| format!("writing {}: {error}", target.display()).into())
}

/// A description file's text, if there is such a file.
fn read_text(folder: &Path, name: &str) -> Result<Option<String>, Refusal> {
    match fs::read_to_string(folder.join(name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => Ok(Some(result.map_err(|error| format!("{name}: {error}"))?)),
    }
}

/// An absent file reads as an empty object.
fn read_json<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<T, Refusal> {
    let text = read_text(folder, name)?;
    Ok(serde_json::from_str(text.as_deref().unwrap_or("{}")).map_err(|error| format!("{name}: {error}"))?)
}
