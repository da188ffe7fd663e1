//! Models in Ollama's store, which is only ever read.
//!
//! `manifests/HOST/NAMESPACE/NAME/TAG` lists a model's layers, and each of those is a file in `blobs`, named by its
//! digest.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::cache::variable;
use super::error::{SourceError, at};
use super::folder::files_in;

/// What a name may leave out, from the left.
const USUAL_PLACE: [&str; 2] = ["registry.ollama.ai", "library"];
/// Where Ollama's Linux service keeps its models.
const SERVICE_STORE: &str = "/usr/share/ollama/.ollama/models";

const SAMPLING: [&str; 9] = [
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repeat_penalty",
    "repeat_last_n",
    "presence_penalty",
    "frequency_penalty",
    "seed",
];
/// Samplers that candor does not have, with the value at which each is off.
const OTHER_SAMPLERS: [(&str, f64); 3] = [("mirostat", 0.0), ("typical_p", 1.0), ("tfs_z", 1.0)];

/// The settings that a Modelfile gave a model.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Stored {
    pub num_ctx: Option<usize>,
    pub num_predict: Option<i64>,
    pub stop: Vec<String>,
    #[serde(skip)]
    pub system: Option<String>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

impl Stored {
    /// A sampling setting, by the name that a request has for it.
    pub fn number(&self, name: &str) -> Option<f64> {
        self.others.get(name)?.as_f64()
    }
}

pub(super) struct OllamaModel {
    pub weights: PathBuf,
    /// As `ollama list` shows it.
    pub name: String,
    pub stored: Stored,
}

#[derive(Deserialize)]
struct OllamaManifest {
    layers: Option<Vec<OllamaLayer>>,
}

#[derive(Deserialize)]
struct OllamaLayer {
    #[serde(rename = "mediaType")]
    media_type: String,
    digest: String,
}

pub(super) fn resolve(name: &str) -> Result<OllamaModel, SourceError> {
    let refuse = |why| SourceError::Ollama { name: name.to_owned(), why };
    let (store, manifest) = find(name).map_err(refuse)?;
    let layers = read_json::<OllamaManifest>(&store.join("manifests").join(&manifest)).map_err(refuse)?.layers;
    let (mut weights, mut stored, mut system, mut obstacle) = (Vec::new(), Stored::default(), None, None);
    for OllamaLayer { media_type, digest } in layers.unwrap_or_default() {
        if !digest.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b':' | b'-')) {
            return Err(refuse(format!("its manifest has the malformed digest {digest:?}; pull it again")));
        }
        let blob = store.join("blobs").join(digest.replace(':', "-"));
        match media_type.trim_start_matches("application/vnd.ollama.image.") {
            "model" => weights.push(blob),
            "params" => stored = read_json(&blob).map_err(refuse)?,
            "system" => system = Some(fs::read_to_string(&blob).map_err(at(&blob))?),
            "template" | "prompt" => {
                tracing::warn!("{name}: its Go template is unused; chats go through the Jinja template in the GGUF")
            }
            "adapter" => obstacle = Some("a LoRA adapter".to_owned()),
            "messages" => obstacle = Some("stored messages".to_owned()),
            "license" => {}
            kind => tracing::warn!("{name}: its {kind} layer is unused"),
        }
    }
    let Ok([path]) = <[PathBuf; 1]>::try_from(weights) else {
        return Err(refuse("its weights are not one GGUF file; cloud and safetensors models cannot be served".into()));
    };
    if !path.try_exists().map_err(at(&path))? {
        return Err(refuse(format!("its weights, {}, are missing; run `ollama pull {name}`", path.display())));
    }
    for (key, value) in &stored.others {
        let off = OTHER_SAMPLERS.iter().find(|(sampler, _)| sampler == key).map(|&(_, off)| off);
        match (SAMPLING.contains(&key.as_str()), value.as_f64()) {
            (true, Some(_)) => {}
            (false, number) if off.is_none() || off == number => tracing::info!("{name}: its {key} has no effect"),
            _ => obstacle = Some(format!("the parameter {key} {value}")),
        }
    }
    if let Some(what) = obstacle {
        let remedy = format!("to serve its weights alone, pass --model {}", path.display());
        return Err(refuse(format!("it has {what}, which candor cannot apply and would change replies; {remedy}")));
    }
    stored.system = system.filter(|text| !text.is_empty());
    if stored.system.is_some() {
        tracing::info!("{name}: its system prompt opens every chat that has none of its own");
    }
    Ok(OllamaModel { weights: path, name: short_name(&manifest), stored })
}

/// The store that has the model, and the path of its manifest there. Ollama ignores the case of names.
fn find(name: &str) -> Result<(PathBuf, String), String> {
    let stores: Vec<PathBuf> = match variable("OLLAMA_MODELS") {
        Some(store) => vec![store.into()],
        None => {
            env::home_dir().map(|home| home.join(".ollama/models")).into_iter().chain([SERVICE_STORE.into()]).collect()
        }
    };
    let (wanted, mut seen) = (manifest_path(name), Vec::new());
    for store in stores {
        let shown = store.display().to_string();
        seen.push(match files_in(&store.join("manifests"), 3) {
            Ok(mut manifests) => {
                if let Some(index) = manifests.iter().position(|manifest| manifest.eq_ignore_ascii_case(&wanted)) {
                    return Ok((store, manifests.swap_remove(index)));
                }
                manifests.sort_unstable();
                let names: Vec<_> = manifests.iter().map(|manifest| short_name(manifest)).collect();
                format!("{shown} has [{}]", names.join(", "))
            }
            Err(error) => format!("{shown}: {error}"),
        });
    }
    Err(format!("not in Ollama's store ({}); run `ollama pull {name}`, or set OLLAMA_MODELS", seen.join("; ")))
}

fn manifest_path(name: &str) -> String {
    // A colon before the last slash is a host's port.
    let (model, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
    let left_out = USUAL_PLACE.len().saturating_sub(model.matches('/').count());
    [&USUAL_PLACE[..left_out], &[model, tag]].concat().join("/")
}

/// The name that `ollama list` shows.
fn short_name(manifest: &str) -> String {
    let (mut model, tag) = manifest.rsplit_once('/').unwrap_or((manifest, ""));
    for usual in USUAL_PLACE {
        let Some(rest) = model.strip_prefix(usual).and_then(|rest| rest.strip_prefix('/')) else { break };
        model = rest;
    }
    format!("{model}:{tag}")
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, String> {
    let bytes = fs::read(path).map_err(|error| error.to_string());
    let value = bytes.and_then(|bytes| serde_json::from_slice(&bytes).map_err(|error| error.to_string()));
    value.map_err(|error| format!("cannot read {}: {error}; pull or create the model again", path.display()))
}

#[test]
fn names_and_manifest_paths_correspond() {
    let cases = [
        ("qwen3:8b", "registry.ollama.ai/library/qwen3/8b"),
        ("someone/model:latest", "registry.ollama.ai/someone/model/latest"),
        ("hf.co/org/repo:Q8_0", "hf.co/org/repo/Q8_0"),
        ("host:5000/library/model:latest", "host:5000/library/model/latest"),
    ];
    for (name, path) in cases {
        assert_eq!((manifest_path(name), short_name(path)), (path.to_owned(), name.to_owned()));
        assert_eq!(manifest_path(name.trim_end_matches(":latest")), path);
    }
}
