//! The models that are on this machine, each with the name that a request calls it by.

use std::path::{Path, PathBuf};

use super::error::{SourceError, at};
use super::folder::files_in;
use super::{ollama_store, selection};

/// LM Studio's folders are two deep, and a split model may have one more.
const FOLDER_DEPTH: usize = 3;

#[derive(Clone, Debug, PartialEq)]
pub struct Listed {
    pub name: String,
    /// What [`super::resolve`] takes.
    pub source: String,
    /// A file that changes whenever the model does.
    pub file: PathBuf,
}

impl Listed {
    /// Whether a name is this model's as people also write it: in another case, with its source's prefix, or without its tag.
    pub fn answers_to(&self, name: &str) -> bool {
        let (own, name) = (self.name.to_lowercase(), name.to_lowercase());
        let without = |prefixes: &[&str]| prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(&name);
        if self.source.strip_prefix("ollama:") == Some(&self.name) {
            return ollama_store::short_name(without(&["ollama:"])) == own;
        }
        let name = without(&["hf:", "hf.co/"]);
        let name = [":latest", ".gguf"].iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(name);
        own == name || own.split_once(':').is_some_and(|(repository, _)| repository == name)
    }
}

pub fn in_ollama() -> Vec<Listed> {
    let entries =
        ollama_store::stores().into_iter().flat_map(|store| ollama_store::entries(&store).unwrap_or_default());
    entries
        .map(|entry| Listed { source: format!("ollama:{}", entry.name), name: entry.name, file: entry.manifest })
        .collect()
}

/// A GGUF has its file's stem for a name or, as in llama-server, that of a folder that it has to itself.
pub fn in_folder(folder: &Path) -> Result<Vec<Listed>, SourceError> {
    let files = files_in(folder, FOLDER_DEPTH).map_err(at(folder))?;
    let (folder, mut models) = (std::path::absolute(folder).map_err(at(folder))?, selection::gguf_models(&files));
    models.retain(|file| file.split('/').all(|part| !part.starts_with('.')));
    let home = |file: &str| file.rsplit_once('/').map(|(home, _)| home.to_owned());
    let listed = |file: &&str| {
        let is_alone = |own: &String| {
            models
                .iter()
                .all(|other| other == file || (home(other).as_ref() != Some(own) && selection::stem(other) != own))
        };
        let name = home(file).filter(is_alone).unwrap_or_else(|| selection::stem(file).to_owned());
        Listed { name, source: folder.join(file).display().to_string(), file: folder.join(file) }
    };
    Ok(models.iter().map(listed).collect())
}

#[test]
fn a_folders_models_are_named_by_their_stems_or_their_own_folders() {
    let folder = tempfile::tempdir().unwrap();
    let files = "a.gguf a/x.gguf mmproj.gguf notes.txt .cache/b.gguf big/m-00001-of-00002.gguf big/m-00002-of-00002.gguf \
                 org/repo/q4.gguf org/repo/q8.gguf";
    for path in files.split(' ').map(|file| folder.path().join(file)) {
        super::cache::write_atomically(&path, b"").unwrap();
    }
    let names = Vec::from_iter(in_folder(folder.path()).unwrap().into_iter().map(|model| model.name));
    assert_eq!(names, ["a", "a/x", "big", "org/repo/q4", "org/repo/q8"]);
}

#[test]
fn a_model_answers_to_the_usual_spellings_of_its_name_only() {
    for (name, source, own, others) in [
        ("red:latest", "ollama:red:latest", "red RED:latest ollama:red library/red", "red:8b re"),
        ("qwen3:8b", "ollama:qwen3:8b", "Qwen3:8B", "qwen3 qwen3:latest"),
        ("Org/Repo:Q8_0", "hf:Org/Repo:Q8_0", "org/repo hf:Org/Repo:q8_0 hf.co/Org/Repo:Q8_0", "Org/Repo:Q4_0 Repo"),
        ("blue", "/models/blue.gguf", "Blue blue:latest blue.gguf", "/models/blue.gguf ../models/blue blue:8b"),
    ] {
        let model = Listed { name: name.into(), source: source.into(), file: PathBuf::new() };
        assert!(own.split(' ').all(|name| model.answers_to(name)), "{name}");
        assert!(!others.split(' ').any(|name| model.answers_to(name)), "{name}");
    }
}
