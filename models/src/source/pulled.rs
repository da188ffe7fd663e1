//! The hub's models that candor has used: listing them, and removing what it downloaded of one.

use std::fs;
use std::path::PathBuf;

use super::cache;
use super::error::{SourceError, at};
use super::folder::files_in;
use super::holdings::Holding;
use super::listed::Listed;
use super::repository::Repository;
use super::selection::{self, FileSelection};

pub struct Pulled {
    pub listed: Listed,
    /// `ORG/REPO[@REVISION]`.
    repository: String,
    holding: Holding,
    selection: FileSelection,
}

/// What removing a model did.
#[derive(Default)]
pub struct Removal {
    pub freed_bytes: u64,
    /// Its files that candor has no record of downloading.
    pub kept: Vec<PathBuf>,
}

/// It asks the hub nothing, and reads no weights.
pub fn pulled() -> Vec<Pulled> {
    let listings =
        cache::assets().ok().and_then(|assets| files_in(&assets.join("listings"), 1).ok()).unwrap_or_default();
    let names = listings.iter().filter_map(|file| file.strip_suffix(".json"));
    names.flat_map(|name| of_repository(name).unwrap_or_default()).collect()
}

fn of_repository(name: &str) -> Option<Vec<Pulled>> {
    // A listing's name has two dashes for each slash of its revision.
    let slashed = name.split_once('@').map(|(id, revision)| format!("{id}@{}", revision.replace("--", "/")));
    let known = |name: String| Repository::named(&name).ok().filter(Repository::is_known).map(|found| (name, found));
    let (name, repository) = [name.to_owned()].into_iter().chain(slashed).find_map(known)?;
    let listing = repository.kept_listing()?;
    let files = Vec::from_iter(listing.siblings.into_iter().map(|file| file.rfilename));
    let commits = Vec::from_iter([listing.sha].into_iter().chain(listing.earlier));
    let held = |(label, selection): (Option<String>, FileSelection)| {
        let is_here = |holding: &Holding| selection.files().iter().all(|file| holding.path(file).is_file());
        let holding = repository.holdings(&commits).find(is_here)?;
        let own = label.map_or(name.clone(), |label| format!("{name}:{label}"));
        let listed = Listed { source: format!("hf:{own}"), name: own, file: holding.path(selection.files().last()?) };
        Some(Pulled { listed, repository: name.clone(), holding, selection })
    };
    Some(selection::every_choice(&files).into_iter().filter_map(held).collect())
}

impl Pulled {
    /// Deletes the files that candor downloaded, and its conversion. Other programs share the cache, and theirs stay.
    pub fn remove(self) -> Result<Removal, SourceError> {
        let (repository, mut removal) = (Repository::named(&self.repository)?, Removal::default());
        for file in self.selection.files() {
            let freed = match &self.holding {
                Holding::Snapshot(cache, commit) => cache.remove_own(commit, file)?,
                Holding::Flat { .. } => None,
            };
            match freed {
                Some(bytes) => removal.freed_bytes += bytes,
                None => removal.kept.push(self.holding.path(file)),
            }
        }
        let converted = repository.conversion_folder()?;
        if let Ok(files) = files_in(&converted, 0) {
            let sizes = files.iter().filter_map(|file| fs::metadata(converted.join(file)).ok());
            removal.freed_bytes += sizes.map(|file| file.len()).sum::<u64>();
            fs::remove_dir_all(&converted).map_err(at(&converted))?;
        }
        if pulled().iter().all(|other| other.repository != self.repository || other.listed == self.listed) {
            let listing = repository.listing_path()?;
            fs::remove_file(&listing).map_err(at(&listing))?;
        }
        Ok(removal)
    }
}
