//! The environment variables of other programs, read as those programs read them.

use std::env;
use std::path::PathBuf;

use super::error::SourceError;

/// Each of huggingface_hub's variables that has an older name.
const OLDER_NAMES: [(&str, &str); 4] = [
    ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"),
    ("HF_ASSETS_CACHE", "HUGGINGFACE_ASSETS_CACHE"),
    ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"),
    ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"),
];

/// One that is empty counts as unset.
pub(super) fn variable(name: &str) -> Option<String> {
    let older = OLDER_NAMES.iter().filter(|(newer, _)| *newer == name).map(|(_, older)| *older);
    [name].into_iter().chain(older).find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()))
}

pub(super) fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

/// Ollama takes off the spaces around a value, and then any quotes, which service files and Docker leave in it.
pub fn ollama_variable(name: &str) -> Option<String> {
    Some(variable(name)?.trim().trim_matches(['"', '\'']).to_owned()).filter(|value| !value.is_empty())
}

/// A path, with `~` and `$NAME` expanded. A name that is not set stays as it is.
pub(super) fn path(name: &str) -> Option<PathBuf> {
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    Some(shellexpand::full_with_context_no_errors(&variable(name)?, home, |name| env::var(name).ok()).as_ref().into())
}

/// XDG's folder for caches, which huggingface_hub uses on every system. A relative path does not count.
pub(super) fn cache_home() -> Option<PathBuf> {
    let named = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    named.or_else(|| Some(env::home_dir()?.join(".cache")))
}

/// The path in `name`, or else `default` under the hub's home.
pub(super) fn location(name: &str, default: &str) -> Result<PathBuf, SourceError> {
    let home = || path("HF_HOME").or_else(|| Some(cache_home()?.join("huggingface")));
    path(name).or_else(|| Some(home()?.join(default))).ok_or(SourceError::NoHome)
}
