//! Where Ollama's store has a model's manifest, by the name that Ollama shows for it.
//!
//! `manifests/HOST/NAMESPACE/NAME/TAG` is a manifest. In newer stores, the same path under `manifests-v2` is a link to a
//! blob that is one.

use std::path::{Path, PathBuf};
use std::{env, io};

use super::folder::files_in;
use super::variables::ollama_variable;

/// The newer first, since a migrated store has both.
const LAYOUTS: [&str; 2] = ["manifests-v2", "manifests"];
/// The names of the host that a model's name may leave out.
const USUAL_HOSTS: [&str; 2] = ["registry.ollama.ai/", "ollama.com/"];
/// Where Ollama's Linux service keeps its models.
const SERVICE_STORE: &str = "/usr/share/ollama/.ollama/models";

pub(super) struct StoreEntry {
    pub store: PathBuf,
    pub manifest: PathBuf,
    /// As `ollama list` shows it.
    pub name: String,
}

pub(super) fn entries(store: &Path) -> io::Result<Vec<StoreEntry>> {
    let in_layout = |layout| {
        let folder = store.join(layout);
        let entry = |path: String| {
            let (model, tag) = path.rsplit_once('/')?;
            Some(StoreEntry {
                store: store.to_owned(),
                manifest: folder.join(&path),
                name: short_name(&format!("{model}:{tag}")),
            })
        };
        files_in(&folder, 3).map(|paths| Vec::from_iter(paths.into_iter().filter_map(entry)))
    };
    match LAYOUTS.map(in_layout) {
        [Err(_), Err(error)] => Err(error),
        both => Ok(both.into_iter().flatten().flatten().collect()),
    }
}

pub(super) fn stores() -> Vec<PathBuf> {
    match ollama_variable("OLLAMA_MODELS") {
        Some(store) => vec![store.into()],
        None => {
            env::home_dir().map(|home| home.join(".ollama/models")).into_iter().chain([SERVICE_STORE.into()]).collect()
        }
    }
}

/// Ollama ignores the case of names.
pub(super) fn find(name: &str) -> Result<StoreEntry, String> {
    let (wanted, mut seen) = (short_name(&name.to_lowercase()), Vec::new());
    for store in stores() {
        seen.push(match entries(&store) {
            Ok(mut entries) => {
                if let Some(index) = entries.iter().position(|entry| entry.name.to_lowercase() == wanted) {
                    return Ok(entries.swap_remove(index));
                }
                let names = std::collections::BTreeSet::from_iter(entries.into_iter().map(|entry| entry.name));
                format!("{} has [{}]", store.display(), Vec::from_iter(names).join(", "))
            }
            Err(error) => format!("{}: {error}", store.display()),
        });
    }
    Err(format!("not in Ollama's store ({}); run `ollama pull {name}`, or set OLLAMA_MODELS", seen.join("; ")))
}

/// With its tag, and without the usual host and namespace.
pub(super) fn short_name(name: &str) -> String {
    let name = name.split_once("://").map_or(name, |(_, rest)| rest);
    // A colon before the last slash is a host's port.
    let (model, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
    let model = USUAL_HOSTS.iter().find_map(|host| model.strip_prefix(host)).unwrap_or(model);
    format!("{}:{tag}", model.strip_prefix("library/").unwrap_or(model))
}

#[test]
fn every_spelling_of_a_name_has_one_short_form() {
    for (short, others) in [
        (
            "qwen3:8b",
            "registry.ollama.ai/library/qwen3:8b ollama.com/library/qwen3:8b https://ollama.com/qwen3:8b library/qwen3:8b",
        ),
        ("someone/model:latest", "ollama.com/someone/model someone/model"),
        ("hf.co/org/repo:Q8_0", "hf.co/org/repo:Q8_0"),
        ("host:5000/library/model:latest", "host:5000/library/model"),
    ] {
        assert!(others.split(' ').chain([short]).all(|name| short_name(name) == short), "{short}");
    }
}
