//! Models in Ollama's store, which is only ever read.
//!
//! A manifest lists a model's layers, and each of those is a file in `blobs`, named by its digest.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::error::{SourceError, at};
use super::ollama_store::{StoreEntry, find};

const SAMPLING: [&str; 10] = [
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "repeat_penalty",
    "repeat_last_n",
    "presence_penalty",
    "frequency_penalty",
    "seed",
];
/// Samplers that candor does not have, with the value at which each is off.
const OTHER_SAMPLERS: [(&str, f64); 2] = [("mirostat", 0.0), ("tfs_z", 1.0)];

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
    /// At least one: the shards of a split model are a layer each.
    pub weights: Vec<PathBuf>,
    /// As `ollama list` shows it.
    pub name: String,
    pub stored: Stored,
}

#[derive(Deserialize)]
struct OllamaManifest {
    layers: Option<Vec<OllamaLayer>>,
    /// In place of layers: a manifest for each format in which the model was published.
    #[serde(default)]
    manifests: Vec<OllamaVariant>,
}

#[derive(Deserialize)]
struct OllamaVariant {
    format: Option<String>,
    /// Of its blob, unless its layers stand here.
    digest: Option<String>,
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
    let entry = find(name).map_err(refuse)?;
    let (mut weights, mut stored, mut system, mut obstacle) = (Vec::new(), Stored::default(), None, None);
    for OllamaLayer { media_type, digest } in layers(&entry).map_err(refuse)? {
        let blob = blob(&entry.store, &digest).map_err(refuse)?;
        match media_type.trim_start_matches("application/vnd.ollama.image.") {
            "model" => weights.push(blob),
            "params" => stored = read_json(&blob).map_err(refuse)?,
            "system" => system = Some(fs::read_to_string(&blob).map_err(at(&blob))?),
            "template" | "prompt" => {
                tracing::warn!(
                    "{name}: its Go template is unused; chats go through the GGUF's Jinja template, or a built-in one"
                )
            }
            "adapter" => obstacle = Some("a LoRA adapter".to_owned()),
            "messages" => obstacle = Some("stored messages".to_owned()),
            "license" => {}
            kind => tracing::warn!("{name}: its {kind} layer is unused"),
        }
    }
    let Some(path) = weights.first() else {
        return Err(refuse(
            "its weights are not GGUF; cloud and safetensors models cannot be served, so pull another tag".into(),
        ));
    };
    for path in &weights {
        if !path.try_exists().map_err(at(path))? {
            return Err(refuse(format!("its weights, {}, are missing; run `ollama pull {name}`", path.display())));
        }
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
    Ok(OllamaModel { weights, name: entry.name, stored })
}

fn layers(StoreEntry { store, manifest, .. }: &StoreEntry) -> Result<Vec<OllamaLayer>, String> {
    let OllamaManifest { layers, manifests } = read_json(manifest)?;
    let mut variants = manifests.into_iter().filter(|variant| variant.format.as_deref() == Some("gguf"));
    // A pull brings only the variants that the machine can run.
    let is_here = |digest: &str| blob(store, digest).is_ok_and(|path| path.exists());
    let layers =
        match variants.find(|variant| variant.layers.is_some() || variant.digest.as_deref().is_some_and(is_here)) {
            Some(OllamaVariant { layers: None, digest: Some(digest), .. }) => {
                read_json::<OllamaManifest>(&blob(store, &digest)?)?.layers
            }
            Some(variant) => variant.layers,
            None => layers,
        };
    Ok(layers.unwrap_or_default())
}

fn blob(store: &Path, digest: &str) -> Result<PathBuf, String> {
    if !digest.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b':' | b'-')) {
        return Err(format!("its manifest has the malformed digest {digest:?}; pull it again"));
    }
    Ok(store.join("blobs").join(digest.replace(':', "-")))
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, String> {
    let bytes = fs::read(path).map_err(|error| error.to_string());
    let value = bytes.and_then(|bytes| serde_json::from_slice(&bytes).map_err(|error| error.to_string()));
    value.map_err(|error| format!("cannot read {}: {error}; pull or create the model again", path.display()))
}
