//! The cache that all Hugging Face clients share, with their layout and their variables.
//!
//! Whatever goes in is written under another name first, so a file that is there is whole. Not every client checks
//! what it downloads, so a large file is also checked against its hash, once.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::iter;
use std::path::{Path, PathBuf};

use filetime::FileTime;

use super::checksum::Checksum;
use super::error::{SourceError, at};
use super::folder::files_in;
use super::variables::location;

/// Deeper than any repository's folders.
const SNAPSHOT_DEPTH: usize = 16;

/// candor's own folder, in the place that the hub's cache sets aside for files made from downloads.
pub(super) fn assets() -> Result<PathBuf, SourceError> {
    Ok(location("HF_ASSETS_CACHE", "assets")?.join("candor"))
}

/// Waits until no other process holds the lock at `path`, and holds it until the file is dropped.
pub(super) fn lock(path: &Path) -> Result<File, SourceError> {
    let file = make_parent(path).and_then(|_| File::create(path)).map_err(at(path))?;
    match file.try_lock() {
        // On Windows, a second lock would wait for the first.
        Ok(()) => return Ok(file),
        Err(TryLockError::WouldBlock) => tracing::info!("waiting for another process that is preparing the same model"),
        Err(TryLockError::Error(_)) => {}
    }
    file.lock().map_err(at(path))?;
    Ok(file)
}

pub(super) fn write_atomically(path: &Path, contents: &[u8]) -> Result<(), SourceError> {
    let write = || {
        let mut file = tempfile::Builder::new().make_in(make_parent(path)?, |path| File::create_new(path))?;
        file.write_all(contents)?;
        fs::rename(file.path(), path)
    };
    write().map_err(at(path))
}

pub(super) fn make_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).map(|()| parent)
}

/// One repository's part of the cache: a file in `refs` names a commit, whose folder in `snapshots` links into `blobs`.
#[derive(Clone)]
pub(super) struct RepositoryCache {
    pub(super) folder: PathBuf,
    locks: PathBuf,
}

impl RepositoryCache {
    pub(super) fn new(id: &str) -> Result<RepositoryCache, SourceError> {
        let (hub, name) = (location("HF_HUB_CACHE", "hub")?, format!("models--{}", id.replace('/', "--")));
        Ok(RepositoryCache { folder: hub.join(&name), locks: hub.join(".locks").join(name) })
    }

    /// The same repository's part of another cache of this layout.
    pub(super) fn under(&self, root: &Path) -> RepositoryCache {
        let name = self.folder.file_name().unwrap_or_default();
        RepositoryCache { folder: root.join(name), locks: root.join(".locks").join(name) }
    }

    /// A revision that is a commit's whole hash names itself.
    pub(super) fn commit(&self, revision: &str) -> Option<String> {
        if matches!(Checksum::from_etag(revision), Some(Checksum::GitBlob(_))) {
            return Some(revision.to_owned());
        }
        Some(fs::read_to_string(self.folder.join("refs").join(revision)).ok()?.trim().to_owned())
    }

    pub(super) fn set_commit(&self, revision: &str, commit: &str) -> Result<(), SourceError> {
        if revision == commit {
            Ok(())
        } else {
            write_atomically(&self.folder.join("refs").join(revision), commit.as_bytes())
        }
    }

    /// What a blob of this size has yet to take of the disk.
    pub(super) fn missing_bytes(&self, etag: &str, size: u64) -> u64 {
        let blob = self.folder.join("blobs").join(etag);
        let held =
            [blob.with_added_extension("incomplete"), blob].map(|path| fs::metadata(path).map_or(0, |file| file.len()));
        size.saturating_sub(held[0].max(held[1]))
    }

    /// Of the disk that it is on, or will be, if that can be told.
    pub(super) fn free_bytes(&self) -> Option<u64> {
        let disk = self.folder.ancestors().find_map(|folder| fs4::statvfs(folder).ok())?;
        // Some network file systems report no size at all.
        (disk.total_space() > 0).then(|| disk.available_space())
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// Whether a snapshot has `file`, undamaged as far as can be told.
    pub(super) fn has(&self, commit: &str, file: &str) -> bool {
        let link = self.snapshot(commit).join(file);
        self.etag(commit, file).map_or_else(|| link.exists(), |etag| self.is_intact(&link, &etag))
    }

    /// The name of the blob that a snapshot's file is.
    fn etag(&self, commit: &str, file: &str) -> Option<String> {
        let linked = fs::read_link(self.snapshot(commit).join(file));
        let linked = linked.map(|target| target.file_name().unwrap_or_default().display().to_string());
        linked.or_else(|_| fs::read_to_string(self.etag_path(commit, file))).ok()
    }

    /// An empty file there says that candor downloaded the blob.
    fn receipt_path(&self, etag: &str) -> PathBuf {
        self.folder.join(".candor").join(etag)
    }

    /// Takes a file that candor downloaded out of a snapshot, and its blob unless another has that too. Gives the bytes freed.
    pub(super) fn remove_own(&self, commit: &str, file: &str) -> Result<Option<u64>, SourceError> {
        let Some(etag) = self.etag(commit, file).filter(|etag| self.receipt_path(etag).is_file()) else {
            return Ok(None);
        };
        let _lock = lock(&self.locks.join(format!("{etag}.lock")))?;
        let (link, blob) = (self.snapshot(commit).join(file), self.folder.join("blobs").join(&etag));
        fs::remove_file(&link).map_err(at(&link))?;
        let snapshots = self.folder.join("snapshots");
        let others = files_in(&snapshots, SNAPSHOT_DEPTH).map_err(at(&snapshots))?;
        let mut others = others.iter().filter_map(|path| path.split_once('/'));
        if others.any(|(commit, file)| self.etag(commit, file).as_ref() == Some(&etag)) {
            return Ok(Some(0));
        }
        let bytes =
            fs::metadata(&blob).and_then(|found| fs::remove_file(&blob).map(|()| found.len())).map_err(at(&blob))?;
        for record in [self.receipt_path(&etag), self.verdict_path(&etag)] {
            _ = fs::remove_file(record);
        }
        Ok(Some(bytes))
    }

    /// Names the blob of a snapshot's file that is not a symbolic link to it.
    fn etag_path(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".etags").join(commit).join(file)
    }

    /// Whether the blob at `path` is there and has the SHA-256 that is its name. Small files, which are named otherwise,
    /// are left alone: people edit a cached `config.json` to turn YaRN on.
    fn is_intact(&self, path: &Path, etag: &str) -> bool {
        let Ok(found) = fs::metadata(path) else { return false };
        let Some(checksum @ Checksum::Sha256(_)) = Checksum::from_etag(etag) else { return true };
        let record = self.verdict_path(etag);
        let recorded = fs::read_to_string(&record).unwrap_or_default();
        if let Some(intact) = [true, false].into_iter().find(|intact| recorded == verdict(&found, *intact)) {
            return intact;
        }
        // Without a record, every start would read the whole file.
        if let Err(error) = write_atomically(&record, b"") {
            tracing::info!("not checking {} against its hash, as the result cannot be kept: {error}", path.display());
            return true;
        }
        tracing::info!("checking {} against its hash, once", path.display());
        // A file that cannot be read is not known to be damaged, and opening it as a model will say what is wrong.
        let Ok(intact) = checksum.matches(path) else { return true };
        if !intact {
            tracing::warn!("{} does not match its hash, and will not be used", path.display());
        }
        self.record(etag, &found, intact);
        intact
    }

    /// It is beside the blobs, so that it lasts as long as they do.
    fn verdict_path(&self, etag: &str) -> PathBuf {
        self.folder.join(".checked").join(etag)
    }

    fn record(&self, etag: &str, blob: &fs::Metadata, intact: bool) {
        if let Err(error) = write_atomically(&self.verdict_path(etag), verdict(blob, intact).as_bytes()) {
            tracing::warn!("a check against a hash will be repeated, as its result cannot be kept: {error}");
        }
    }

    /// Makes `file` appear in a snapshot. If its blob is missing or damaged, `fill` completes and checks the partial file
    /// that it is given.
    pub(super) fn add(
        &self,
        commit: &str,
        file: &str,
        etag: &str,
        fill: impl FnOnce(&Path) -> Result<(), SourceError>,
    ) -> Result<(), SourceError> {
        let _lock = lock(&self.locks.join(format!("{etag}.lock")))?;
        let blob = self.folder.join("blobs").join(etag);
        if !self.is_intact(&blob, etag) {
            let partial = blob.with_added_extension("incomplete");
            make_parent(&blob).map_err(at(&blob))?;
            fill(&partial)?;
            let checked = fs::rename(partial, &blob).and_then(|()| fs::metadata(&blob)).map_err(at(&blob))?;
            self.record(etag, &checked, true);
            write_atomically(&self.receipt_path(etag), b"")?;
        }
        let link = self.snapshot(commit).join(file);
        let target: PathBuf = iter::repeat_n("..", file.split('/').count() + 1).chain(["blobs", etag]).collect();
        if fs::read_link(&link).is_ok_and(|current| current == target) {
            return Ok(());
        }
        if cfg!(windows) {
            write_atomically(&self.etag_path(commit, file), etag.as_bytes())?;
        }
        #[cfg(unix)]
        let make = |path: &Path| std::os::unix::fs::symlink(&target, path);
        // Few users of Windows may make symbolic links. huggingface_hub then leaves plain files in a snapshot too.
        #[cfg(windows)]
        let make = |path: &Path| fs::hard_link(&blob, path).or_else(|_| fs::copy(&blob, path).map(drop));
        let replace = || -> io::Result<()> {
            let new = tempfile::Builder::new().make_in(make_parent(&link)?, make)?;
            // Unlike tempfile's own, this takes Windows' long paths.
            fs::rename(new.path(), &link)
        };
        replace().map_err(at(&link))
    }
}

/// The result of a check, which holds until the blob's size or time of change is another.
fn verdict(blob: &fs::Metadata, intact: bool) -> String {
    let time = FileTime::from_last_modification_time(blob);
    format!(
        "{} {}.{:09} {}\n",
        blob.len(),
        time.unix_seconds(),
        time.nanoseconds(),
        if intact { "intact" } else { "damaged" }
    )
}
