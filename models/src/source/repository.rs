//! A repository on the Hugging Face hub, as a source of one model. One that is in the cache starts without a request.

use std::fs;
use std::path::{Component, Path, PathBuf};

use super::cache::{self, RepositoryCache};
use super::download::Download;
use super::error::SourceError;
use super::folder::files_in;
use super::hub::{HubClient, Listing, is_plain};
use super::selection::{self, FileSelection};

pub(super) struct Repository<'a> {
    pub(super) id: &'a str,
    pub(super) cache: RepositoryCache,
    quant: Option<&'a str>,
}

impl<'a> Repository<'a> {
    pub(super) fn named(name: &'a str) -> Result<Self, SourceError> {
        let (id, quant) = name.split_once(':').map_or((name, None), |(id, quant)| (id, Some(quant)));
        if !id.split_once('/').is_some_and(|(owner, name)| is_plain(owner) && is_plain(name)) || quant == Some("") {
            return Err(SourceError::BadName(format!("hf:{name}")));
        }
        Ok(Repository { id, cache: RepositoryCache::new(id)?, quant })
    }

    /// The folder that holds the chosen files, once they are all there.
    pub(super) fn fetch(&self, offline: bool) -> Result<(PathBuf, FileSelection), SourceError> {
        if let Some(cached) = self.cached_as_listed() {
            return Ok(cached);
        }
        let (hub, listing) = match HubClient::connect(offline).and_then(|hub| hub.list(self.id).map(|list| (hub, list)))
        {
            Ok(answer) => answer,
            Err(why) => {
                let Some((commit, selection)) = self.cached_by_anyone() else { return Err(self.failure("", why)) };
                if let Some(file) = selection.files().iter().find(|file| !self.cache.has(&commit, file)) {
                    let why = format!("the cached copy is missing or does not match its hash, and {why}");
                    return Err(self.failure(file, why));
                }
                tracing::info!("using the cached files of hf:{} without asking the hub: {why}", self.id);
                return Ok((self.cache.snapshot(&commit), selection));
            }
        };
        let selection =
            self.choose(&listing).map_err(|why| SourceError::NoModel { place: format!("hf:{}", self.id), why })?;
        let snapshot = self.cache.snapshot(&listing.sha);
        for file in selection.files().iter().filter(|file| !self.cache.has(&listing.sha, file)) {
            self.download(&hub, &listing.sha, file)?;
        }
        let json = serde_json::to_vec(&listing).expect("strings serialize");
        cache::write_atomically(&self.listing_path()?, &json)?;
        self.cache.set_commit(&listing.sha)?;
        Ok((snapshot, selection))
    }

    fn choose(&self, listing: &Listing) -> Result<FileSelection, String> {
        let stays_inside =
            |name: &String| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        let files: Vec<_> = listing.siblings.iter().map(|file| file.rfilename.clone()).filter(stays_inside).collect();
        selection::in_repository(&files, self.quant)
    }

    fn listing_path(&self) -> Result<PathBuf, SourceError> {
        Ok(cache::assets()?.join("listings").join(format!("{}.json", self.id)))
    }

    fn cached_as_listed(&self) -> Option<(PathBuf, FileSelection)> {
        let listing: Listing = serde_json::from_slice(&fs::read(self.listing_path().ok()?).ok()?).ok()?;
        let commit = self.cache.commit().filter(|commit| *commit == listing.sha)?;
        let selection = self.choose(&listing).ok()?;
        let complete = selection.files().iter().all(|file| self.cache.has(&commit, file));
        complete.then(|| (self.cache.snapshot(&commit), selection))
    }

    /// The cached commit, and the best choice among its files, which another client may have downloaded.
    fn cached_by_anyone(&self) -> Option<(String, FileSelection)> {
        let commit = self.cache.commit()?;
        let selection = selection::in_repository(&files_in(&self.cache.snapshot(&commit), 4).ok()?, self.quant).ok()?;
        Some((commit, selection))
    }

    fn download(&self, hub: &HubClient, commit: &str, file: &str) -> Result<(), SourceError> {
        let remote = hub.describe(self.id, commit, file).map_err(|why| self.failure(file, why))?;
        let name = format!("{file} of hf:{}", self.id);
        self.cache.add(commit, file, &remote.etag, |partial| Download { hub, remote: &remote, name, partial }.run())
    }

    fn failure(&self, file: &str, why: String) -> SourceError {
        let of = if file.is_empty() { "" } else { " of " };
        SourceError::Hub { what: format!("{file}{of}hf:{}", self.id), why }
    }
}
