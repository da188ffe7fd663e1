//! The cache that all Hugging Face clients share, with their layout and their variables.
//!
//! Whatever goes in is written under another name first, so a file that is there is whole.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, iter};

use tempfile::NamedTempFile;

use super::{SourceError, at};

/// An environment variable, unless it is empty.
pub(super) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The path in `name`, or else `default` under the hub's home.
pub(super) fn location(name: &str, default: &str) -> Result<PathBuf, SourceError> {
    let path = |name| variable(name).map(PathBuf::from);
    let user_cache = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let home = || path("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface")));
    path(name).or_else(|| Some(home()?.join(default))).ok_or(SourceError::NoHome)
}

/// candor's own folder, in the place that the hub's cache sets aside for files made from downloads.
pub(super) fn assets() -> Result<PathBuf, SourceError> {
    Ok(location("HF_ASSETS_CACHE", "assets")?.join("candor"))
}

/// Waits until no other process holds the lock at `path`, and holds it until the file is dropped.
pub(super) fn lock(path: &Path) -> Result<File, SourceError> {
    let file = make_parent(path).and_then(|_| File::create(path)).map_err(at(path))?;
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        tracing::info!("waiting for another process that is preparing the same model");
    }
    file.lock().map_err(at(path))?;
    Ok(file)
}

pub(super) fn write_atomically(path: &Path, contents: &[u8]) -> Result<(), SourceError> {
    let write = || {
        let mut file = tempfile::Builder::new().make_in(make_parent(path)?, |path| File::create_new(path))?;
        file.write_all(contents)?;
        NamedTempFile::persist(file, path)?;
        Ok(())
    };
    write().map_err(at(path))
}

pub(super) fn make_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).map(|()| parent)
}

/// One repository's part of the cache: `refs/main` names a commit, whose folder in `snapshots` links into `blobs`.
pub(super) struct RepositoryCache {
    pub(super) folder: PathBuf,
    locks: PathBuf,
}

impl RepositoryCache {
    pub(super) fn new(id: &str) -> Result<RepositoryCache, SourceError> {
        let (hub, name) = (location("HF_HUB_CACHE", "hub")?, format!("models--{}", id.replace('/', "--")));
        Ok(RepositoryCache { folder: hub.join(&name), locks: hub.join(".locks").join(name) })
    }

    pub(super) fn commit(&self) -> Option<String> {
        Some(fs::read_to_string(self.folder.join("refs/main")).ok()?.trim().to_owned())
    }

    pub(super) fn set_commit(&self, commit: &str) -> Result<(), SourceError> {
        write_atomically(&self.folder.join("refs/main"), commit.as_bytes())
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// Makes `file` appear in a snapshot. If its blob is not there yet, `fill` completes the partial file it is given.
    pub(super) fn add(
        &self,
        commit: &str,
        file: &str,
        etag: &str,
        fill: impl FnOnce(&Path) -> Result<(), SourceError>,
    ) -> Result<(), SourceError> {
        let _lock = lock(&self.locks.join(format!("{etag}.lock")))?;
        let blob = self.folder.join("blobs").join(etag);
        if !blob.exists() {
            let partial = blob.with_added_extension("incomplete");
            make_parent(&blob).map_err(at(&blob))?;
            fill(&partial)?;
            fs::rename(partial, &blob).map_err(at(&blob))?;
        }
        let link = self.snapshot(commit).join(file);
        let target: PathBuf = iter::repeat_n("..", file.split('/').count() + 1).chain(["blobs", etag]).collect();
        if !link.exists() {
            make_parent(&link).and_then(|_| std::os::unix::fs::symlink(target, &link)).map_err(at(&link))?;
        }
        Ok(())
    }
}
