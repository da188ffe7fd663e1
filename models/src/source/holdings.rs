//! The places on this machine where a repository's files may be, whichever program downloaded them.

use std::path::PathBuf;

use super::cache::RepositoryCache;
use super::folder::files_in;
use super::selection::FileSelection;
use super::variables;

pub(super) enum Holding {
    /// A commit in a cache of the hub's layout.
    Snapshot(RepositoryCache, String),
    /// llama.cpp's older cache: one folder, in which a file's name starts with its repository's.
    Flat { folder: PathBuf, prefix: String },
}

impl Holding {
    /// llama.cpp's downloads of a revision: in the hub's layout under its own variable, and in its older cache.
    pub fn of_llama_cpp(id: &str, revision: &str, cache: &RepositoryCache) -> Vec<Holding> {
        let root = variables::path("LLAMA_CACHE");
        let own = root.as_ref().map(|root| cache.under(root));
        let snapshot = own.and_then(|cache| cache.commit(revision).map(|commit| Holding::Snapshot(cache, commit)));
        let usual = match std::env::consts::OS {
            "macos" => std::env::home_dir().map(|home| home.join("Library/Caches")),
            "windows" => variables::path("LOCALAPPDATA"),
            _ => variables::cache_home(),
        };
        let usual = usual.map(|folder| folder.join("llama.cpp"));
        let flat = |folder| Holding::Flat { folder, prefix: format!("{}_", id.replace('/', "_")) };
        snapshot.into_iter().chain(root.or(usual).filter(|_| revision == "main").map(flat)).collect()
    }

    /// Where a file of the repository is, or would be. With an empty name, that is a snapshot's folder.
    pub fn path(&self, file: &str) -> PathBuf {
        match self {
            Holding::Snapshot(cache, commit) => cache.snapshot(commit).join(file),
            Holding::Flat { folder, prefix } => folder.join(format!("{prefix}{}", file.replace('/', "_"))),
        }
    }

    pub fn has(&self, file: &str) -> bool {
        match self {
            Holding::Snapshot(cache, commit) => cache.has(commit, file),
            Holding::Flat { .. } => file.ends_with(".gguf") && self.path(file).is_file(),
        }
    }

    pub fn has_all(&self, selection: &FileSelection) -> bool {
        selection.files().iter().all(|file| self.has(file))
    }

    pub fn files(&self) -> Vec<String> {
        match self {
            Holding::Snapshot(..) => files_in(&self.path(""), 4).unwrap_or_default(),
            Holding::Flat { folder, prefix } => {
                let all = files_in(folder, 0).unwrap_or_default();
                // What is left of a longer repository's name, such as `ORG/REPO_v2-GGUF`, is not a file's.
                let own = all.iter().filter_map(|name| name.strip_prefix(prefix));
                own.filter(|name| !name.to_lowercase().contains("gguf_")).map(str::to_owned).collect()
            }
        }
    }
}
