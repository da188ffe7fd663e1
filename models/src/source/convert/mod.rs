//! Safetensors checkpoints to Q8_0 GGUF files, with the keys and tensor names that llama.cpp's converter gives.

mod config;
mod description;
mod encoders;
mod fingerprint;
mod modules;
mod placement;
mod q8_0;
mod subwords;
mod tensors;
mod vocabulary;

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use filetime::FileTime;
use tempfile::TempPath;

use super::cache;
use super::error::{SourceError, at};
use super::folder::files_in;
use crate::gguf::{Gguf, Metadata, write_header};
use crate::tokenizer::Tokenizer;
use config::Config;
use description::{ConvertError, read_json};
pub(super) use description::{DESCRIPTION_FILES, is_module_folder};
use fingerprint::FileStamp;
use placement::CheckpointLayout;
use tensors::CheckpointWeights;

/// Raise this when the same checkpoint should convert to different bytes, so that cached files are made again.
const RECIPE: u32 = 1;

/// The folder of a model's conversion.
pub(super) fn home(name: &str, origin: &Path) -> Result<PathBuf, SourceError> {
    Ok(cache::assets()?.join("converted").join(format!("{}-{}", name.replace('/', "--"), fingerprint::of_path(origin))))
}

/// The conversion of `files` in `folder`, made now unless the cache has one of the files as they are.
/// It replaces the conversion of any other version from the same `origin`.
pub(super) fn cached(folder: &Path, files: &[String], name: &str, origin: &Path) -> Result<PathBuf, SourceError> {
    let mut stamps = Vec::new();
    for name in files {
        let path = folder.join(name);
        let found = fs::metadata(&path).map_err(at(&path))?;
        let time = FileTime::from_last_modification_time(&found);
        stamps.push(FileStamp { name, size: found.len(), modified: (time.unix_seconds(), time.nanoseconds()) });
    }
    let home = home(name, origin)?;
    let target = home.join(format!("{}-Q8_0.gguf", fingerprint::of_files(RECIPE, &stamps)));
    let is_whole = || Gguf::open(&target).is_ok();
    if is_whole() {
        return Ok(target);
    }

    let _lock = cache::lock(&home.join("lock"))?;
    if !is_whole() {
        tracing::info!("converting {name} to Q8_0, once, as {}", target.display());
        for stale in files_in(&home, 0).map_err(at(&home))?.iter().filter(|file| *file != "lock") {
            fs::remove_file(home.join(stale)).map_err(at(&home))?;
        }
        let partial = TempPath::try_from_path(home.join("incomplete")).map_err(at(&home))?;
        convert(folder, files, name, &partial)
            .map_err(|why| SourceError::Convert { name: name.to_owned(), why: why.to_string() })?;
        fs::rename(&partial, &target).map_err(at(&target))?;
    }
    Ok(target)
}

/// Refuses what `config.json` and `modules.json` show that no conversion could serve.
pub(super) fn check_config(folder: &Path, name: &str) -> Result<(), SourceError> {
    let described = describe(folder, name, &mut Metadata::default());
    described.map(drop).map_err(|why| SourceError::Convert { name: name.to_owned(), why: why.to_string() })
}

/// Sets all keys but the vocabulary's. Gives the tensors' places, and the values of `rope_freqs.weight` if there is one.
fn describe(
    folder: &Path,
    name: &str,
    metadata: &mut Metadata,
) -> Result<(CheckpointLayout, Option<Vec<f32>>), ConvertError> {
    let config = read_json(folder, "config.json")?;
    let (mut layout, rope_freqs) = if encoders::is_encoder(&config) {
        let layout = encoders::describe(&config, metadata)?;
        metadata.set("general.name", name).set("general.file_type", 7u32).set("general.quantization_version", 2u32);
        (layout, None)
    } else {
        let config = Config::read(config)?;
        config.describe(metadata)?;
        metadata.set("general.name", name);
        (config.layout(folder.join("modules.json").exists()), config.describe_rope(metadata)?)
    };
    layout.places.extend(modules::describe(folder, metadata)?);
    Ok((layout, rope_freqs))
}

fn convert(folder: &Path, files: &[String], name: &str, target: &Path) -> Result<(), ConvertError> {
    let mut metadata = Metadata::default();
    let (layout, rope_freqs) = describe(folder, name, &mut metadata)?;
    let weights = CheckpointWeights::plan(folder, files, &layout, rope_freqs)?;
    vocabulary::describe(folder, weights.vocabulary_size(), &mut metadata)?;
    Tokenizer::new(&metadata)?;

    let write = || -> Result<(), ConvertError> {
        let mut out = BufWriter::with_capacity(1 << 20, File::create(target)?);
        write_header(&mut out, &metadata, &weights.table())?;
        weights.write(&mut out)?;
        Ok(out.into_inner()?.sync_all()?)
    };
    write().map_err(|error| format!("writing {}: {error}", target.display()).into())
}
