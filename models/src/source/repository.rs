//! A repository on the Hugging Face hub, as a source of one model. One that is in the cache starts without a request.

use std::fs;
use std::path::{Component, Path, PathBuf};

use indicatif::HumanBytes;

use super::cache::{self, RepositoryCache};
use super::convert;
use super::download::Download;
use super::error::SourceError;
use super::holdings::Holding;
use super::hub::{HubClient, Listing, RemoteFile, is_plain};
use super::remote::RemoteReader;
use super::selection::{self, FileSelection};
use super::text::read_small;
use crate::gguf::Gguf;

/// The first range of a header that is asked for.
const HEADER_RANGE: u64 = 1 << 18;

pub(super) struct Repository {
    id: String,
    revision: String,
    quant: Option<String>,
    cache: RepositoryCache,
}

/// A repository's model, and where its files are or will be.
pub(super) struct HubModel {
    repository: Repository,
    selection: FileSelection,
    holding: Holding,
    /// None if the files are all here.
    pending: Option<PendingFiles>,
}

struct PendingFiles {
    hub: HubClient,
    listing: Listing,
    /// One for each file of the selection.
    remotes: Vec<RemoteFile>,
}

impl Repository {
    /// `ORG/REPO[@REVISION][:QUANT]`, in which the last two may change places.
    pub fn named(name: &str) -> Result<Self, SourceError> {
        let part = |mark| name.split_once(mark).map(|(_, rest)| rest.split(['@', ':']).next().unwrap_or(rest));
        let (id, revision, quant) =
            (name.split(['@', ':']).next().unwrap_or(name), part('@').unwrap_or("main"), part(':'));
        let is_id = id.split_once('/').is_some_and(|(owner, name)| is_plain(owner) && is_plain(name));
        let is_once = |mark| name.matches(mark).count() <= 1;
        if !(is_id && revision.split('/').all(is_plain) && is_once('@') && is_once(':')) || quant == Some("") {
            return Err(SourceError::BadName(format!("hf:{name}")));
        }
        let (cache, quant) = (RepositoryCache::new(id)?, quant.map(str::to_owned));
        Ok(Repository { id: id.to_owned(), revision: revision.to_owned(), quant, cache })
    }

    /// Its name, with another quantization.
    pub fn name_with(&self, quant: &str) -> String {
        format!("hf:{}@{}:{quant}", self.id, self.revision)
    }

    /// Whether the cache has a commit for its revision.
    pub fn is_known(&self) -> bool {
        self.cache.commit(&self.revision).is_some()
    }

    pub fn kept_listing(&self) -> Option<Listing> {
        serde_json::from_slice(&fs::read(self.listing_path().ok()?).ok()?).ok()
    }

    /// Chooses the files, and downloads none.
    pub fn find(self, offline: bool) -> Result<HubModel, SourceError> {
        let (kept, commit) = (self.kept_listing(), self.cache.commit(&self.revision));
        // The revision may have moved on since one of its quantizations was fetched.
        let mut commits = Vec::from_iter(commit.clone());
        commits.extend(
            kept.iter()
                .flat_map(|kept| [&kept.sha].into_iter().chain(&kept.earlier))
                .filter(|sha| Some(*sha) != commit.as_ref())
                .cloned(),
        );
        if let Some(selection) =
            kept.filter(|kept| Some(&kept.sha) == commit.as_ref()).and_then(|kept| self.choose(&kept).ok())
            && let Some(holding) = self.holdings(&commits).find(|holding| holding.has_all(&selection))
        {
            return Ok(HubModel { repository: self, selection, holding, pending: None });
        }
        let list = |hub: HubClient| hub.list(&self.id, &self.revision).map(|listing| (hub, listing));
        let (hub, mut listing) = match HubClient::connect(offline).and_then(list) {
            Ok(answer) => answer,
            Err(why) => return self.without_the_hub(&commits, why),
        };
        listing.earlier = commits.into_iter().filter(|earlier| *earlier != listing.sha).collect();
        let selection =
            self.choose(&listing).map_err(|why| SourceError::NoModel { place: format!("hf:{}", self.id), why })?;
        let held = self.holdings(std::slice::from_ref(&listing.sha)).find(|holding| holding.has_all(&selection));
        if let Some(holding) = held {
            self.keep(&listing)?;
            return Ok(HubModel { repository: self, selection, holding, pending: None });
        }
        let describe =
            |file: &String| hub.describe(&self.id, &listing.sha, file).map_err(|why| self.failure(file, why));
        let remotes = selection.files().iter().map(describe).collect::<Result<_, _>>()?;
        let holding = Holding::Snapshot(self.cache.clone(), listing.sha.clone());
        Ok(HubModel { repository: self, selection, holding, pending: Some(PendingFiles { hub, listing, remotes }) })
    }

    /// One file that is not a model, from the cache if it is there. It is not added to the cache.
    pub fn small_file(&self, file: &str, offline: bool) -> Result<Vec<u8>, SourceError> {
        let commits = Vec::from_iter(self.cache.commit(&self.revision));
        let read = || match self.holdings(&commits).find(|holding| holding.has(file)) {
            Some(holding) => fs::File::open(holding.path(file)).and_then(read_small).map_err(|why| why.to_string()),
            None => {
                let hub = HubClient::connect(offline)?;
                let listing = hub.list(&self.id, &self.revision)?;
                if listing.siblings.iter().all(|sibling| sibling.rfilename != file) {
                    return Err("the repository has no such file; name the one that the GGUF was made from".to_owned());
                }
                let remote = hub.describe(&self.id, &listing.sha, file)?;
                read_small(RemoteReader::new(&hub, &remote, 0, HEADER_RANGE)).map_err(|why| why.to_string())
            }
        };
        read().map_err(|why| self.failure(file, why))
    }

    /// The best choice among the files that any client has downloaded.
    fn without_the_hub(self, commits: &[String], why: String) -> Result<HubModel, SourceError> {
        let mut first_missing = None;
        for holding in self.holdings(commits) {
            let Ok(selection) = selection::in_repository(&holding.files(), self.quant.as_deref()) else { continue };
            let Some(missing) = selection.files().iter().find(|file| !holding.has(file)) else {
                let (id, first) = (&self.id, holding.path(&selection.files()[0]));
                tracing::info!(
                    "using the cached files of hf:{id} without asking the hub: {why}; see {}",
                    first.display()
                );
                return Ok(HubModel { repository: self, selection, holding, pending: None });
            };
            first_missing.get_or_insert_with(|| missing.clone());
        }
        Err(match first_missing {
            Some(file) => {
                self.failure(&file, format!("the cached copy is missing or does not match its hash, and {why}"))
            }
            None => self.failure("", why),
        })
    }

    pub fn holdings(&self, commits: &[String]) -> std::vec::IntoIter<Holding> {
        let own = commits.iter().map(|commit| Holding::Snapshot(self.cache.clone(), commit.clone()));
        Vec::from_iter(own.chain(Holding::of_llama_cpp(&self.id, &self.revision, &self.cache))).into_iter()
    }

    fn choose(&self, listing: &Listing) -> Result<FileSelection, String> {
        let stays_inside =
            |name: &String| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        let files: Vec<_> = listing.siblings.iter().map(|file| file.rfilename.clone()).filter(stays_inside).collect();
        selection::in_repository(&files, self.quant.as_deref())
    }

    /// What the names of candor's own files for this revision end in.
    fn suffix(&self) -> String {
        if self.revision == "main" { String::new() } else { format!("@{}", self.revision.replace('/', "--")) }
    }

    /// What tells its conversion from those of other revisions and folders.
    fn origin(&self) -> PathBuf {
        let mut origin = self.cache.folder.clone();
        origin.as_mut_os_string().push(self.suffix());
        origin
    }

    pub fn conversion_folder(&self) -> Result<PathBuf, SourceError> {
        convert::home(&self.id, &self.origin())
    }

    pub fn listing_path(&self) -> Result<PathBuf, SourceError> {
        Ok(cache::assets()?.join("listings").join(format!("{}{}.json", self.id, self.suffix())))
    }

    fn keep(&self, listing: &Listing) -> Result<(), SourceError> {
        cache::write_atomically(&self.listing_path()?, &serde_json::to_vec(listing).expect("strings serialize"))?;
        self.cache.set_commit(&self.revision, &listing.sha)
    }

    fn failure(&self, file: &str, why: String) -> SourceError {
        let of = if file.is_empty() { "" } else { " of " };
        SourceError::Hub { what: format!("{file}{of}hf:{}", self.id), why }
    }
}

impl HubModel {
    /// Of a GGUF that is still on the hub, from its headers alone.
    pub fn outline(&self) -> Option<Result<Gguf, SourceError>> {
        let (PendingFiles { hub, remotes, .. }, FileSelection::Gguf(files)) = (self.pending.as_ref()?, &self.selection)
        else {
            return None;
        };
        let name = |file: &String| PathBuf::from(format!("hf:{}/{file}", self.repository.id));
        let shards: Vec<_> = files.iter().map(name).zip(remotes.iter().map(|remote| remote.size)).collect();
        Some(
            Gguf::outline(&shards, |nth, from| RemoteReader::new(hub, &remotes[nth], from, HEADER_RANGE))
                .map_err(Into::into),
        )
    }

    /// Downloads and converts whatever is missing, and gives the GGUF's first file.
    pub fn fetch(&self) -> Result<PathBuf, SourceError> {
        let HubModel { repository, selection, holding, pending } = self;
        if let Some(pending) = pending {
            self.check_room(&pending.remotes)?;
            self.download(pending)?;
        }
        match selection {
            FileSelection::Gguf(shards) => Ok(holding.path(&shards[0])),
            FileSelection::Safetensors(files) => {
                convert::cached(&holding.path(""), files, &repository.id, &repository.origin())
            }
        }
    }

    fn check_room(&self, remotes: &[RemoteFile]) -> Result<(), SourceError> {
        let Repository { id, cache, .. } = &self.repository;
        let sum = |bytes: &dyn Fn(&RemoteFile) -> u64| remotes.iter().map(bytes).fold(0, u64::saturating_add);
        // A conversion of 16-bit weights takes a little over half of what they do.
        let converted =
            if let FileSelection::Safetensors(_) = self.selection { sum(&|remote| remote.size / 32 * 17) } else { 0 };
        let needed = sum(&|remote| cache.missing_bytes(&remote.etag, remote.size)).saturating_add(converted);
        match cache.free_bytes().filter(|free| *free < needed).map(HumanBytes) {
            Some(free) => Err(SourceError::NoRoom {
                name: id.clone(),
                path: cache.folder.clone(),
                needed: HumanBytes(needed),
                free,
            }),
            None => Ok(()),
        }
    }

    fn download(&self, PendingFiles { hub, listing, remotes }: &PendingFiles) -> Result<(), SourceError> {
        let Repository { id, cache, .. } = &self.repository;
        for (file, remote) in self.selection.files().iter().zip(remotes).filter(|(file, _)| !self.holding.has(file)) {
            if file.ends_with(".safetensors") {
                convert::check_config(&self.holding.path(""), id)?;
            }
            let name = format!("{file} of hf:{id}");
            cache.add(&listing.sha, file, &remote.etag, |partial| Download { hub, remote, name, partial }.run())?;
        }
        self.repository.keep(listing)
    }
}
