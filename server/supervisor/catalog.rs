//! The models that requests may name. It is read again for each, so a model that has just been pulled is there.
//!
//! A request's name is only ever compared with these, so it cannot reach any other file.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::SystemTime;

use candor_models::source::{self, Listed};

const MOST_NAMED_MODELS: usize = 50;
const QUOTED_CHARS: usize = 100;

/// A section of the file of presets.
pub(crate) struct Preset {
    /// A model's, or `*` for all.
    pub name: String,
    /// What `--model` would be, if the section is for a model of its own.
    pub source: Option<String>,
    pub flags: Vec<String>,
    /// The switches of earlier sections that it takes back.
    pub cancelled: Vec<String>,
}

#[derive(Default)]
pub(crate) struct Catalog {
    /// In place of Ollama's store and the downloads.
    pub folder: Option<PathBuf>,
    pub presets: Vec<Preset>,
    /// The command line's.
    pub flags: Vec<String>,
}

#[derive(Clone, PartialEq)]
pub(crate) struct CatalogEntry {
    pub listed: Listed,
    /// Its file's length and time of change.
    version: Option<(u64, SystemTime)>,
}

impl CatalogEntry {
    pub(crate) fn name(&self) -> &str {
        &self.listed.name
    }

    /// A preset may name a model on the hub that is not here.
    pub(super) fn may_need_download(&self) -> bool {
        self.version.is_none() && self.listed.source.starts_with("hf:")
    }
}

impl Catalog {
    /// In the order of their names.
    pub(crate) fn entries(&self) -> Result<Vec<CatalogEntry>, String> {
        let found = match &self.folder {
            Some(folder) => source::in_folder(folder).map_err(|cause| format!("--models-dir {cause}"))?,
            None => {
                source::in_ollama().into_iter().chain(source::pulled().into_iter().map(|model| model.listed)).collect()
            }
        };
        let own = self.presets.iter().filter_map(|Preset { name, source, .. }| {
            let source = source.clone()?;
            let stored = source
                .starts_with("ollama:")
                .then(source::in_ollama)
                .into_iter()
                .flatten()
                .find(|own| own.answers_to(&source));
            Some(Listed { name: name.clone(), file: stored.map_or(source.clone().into(), |own| own.file), source })
        });
        let mut by_name = BTreeMap::new();
        // Names go into the log as they are.
        for listed in own.chain(found).filter(|listed| !listed.name.contains(char::is_control)) {
            let version = fs::metadata(&listed.file).and_then(|file| Ok((file.len(), file.modified()?))).ok();
            by_name.entry(listed.name.clone()).or_insert(CatalogEntry { listed, version });
        }
        Ok(by_name.into_values().collect())
    }

    /// Of two flags that set one thing the later counts, and this is llama-server's order.
    pub(crate) fn flags_for(&self, Listed { name, source, .. }: &Listed, all: &[CatalogEntry]) -> Vec<String> {
        let is_own = |preset: &&Preset| find(all, &preset.name).is_ok_and(|entry| entry.name() == name);
        let presets = self.presets.iter().filter(|preset| preset.name == "*").chain(self.presets.iter().filter(is_own));
        let mut flags = Vec::new();
        for preset in presets {
            flags.retain(|flag| !preset.cancelled.contains(flag));
            flags.extend_from_slice(&preset.flags);
        }
        [flags, self.flags.clone(), vec![format!("--model={source}"), format!("--alias={name}")]].concat()
    }
}

/// The model of a name, or what to tell whoever gave it.
pub(crate) fn find<'a>(all: &'a [CatalogEntry], name: &str) -> Result<&'a CatalogEntry, String> {
    let near = Vec::from_iter(all.iter().filter(|entry| entry.listed.answers_to(name)));
    let quoted = format!("{:?}", String::from_iter(name.chars().take(QUOTED_CHARS)));
    match (all.iter().find(|entry| entry.name() == name), &near[..]) {
        (Some(entry), _) | (None, &[entry]) => Ok(entry),
        (None, []) => Err(format!("model {quoted} not found. {}", known(all))),
        (None, _) => Err(format!("model {quoted} could be any of {}. Name one of them", names(near.into_iter()))),
    }
}

/// A sentence on the models that there are.
pub(crate) fn known(all: &[CatalogEntry]) -> String {
    match all {
        [] => "There are none here; `candor pull hf:ORG/REPO` gets one".into(),
        _ => format!("There are: {}", names(all.iter())),
    }
}

fn names<'a>(entries: impl ExactSizeIterator<Item = &'a CatalogEntry>) -> String {
    let more = entries.len().saturating_sub(MOST_NAMED_MODELS);
    let names = Vec::from_iter(entries.take(MOST_NAMED_MODELS).map(CatalogEntry::name)).join(", ");
    if more == 0 { names } else { format!("{names} and {more} more") }
}
