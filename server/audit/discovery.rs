//! What a server says of itself and of a model, on whichever of the known routes it has.

use serde::Serialize;
use serde_json::{Value, json};

use super::Result;
use super::endpoint::{Endpoint, count};

const MOST_NAMED_MODELS: usize = 20;

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
pub(super) enum Product {
    #[serde(rename = "candor")]
    Candor,
    Ollama,
    #[serde(rename = "llama-server")]
    LlamaServer,
    #[serde(rename = "LM Studio")]
    LmStudio,
    #[serde(rename = "vLLM")]
    Vllm,
    #[default]
    #[serde(rename = "unknown")]
    Unknown,
}

#[derive(Default)]
pub(crate) struct Advertisement {
    pub(super) server: Product,
    pub(super) version: Option<String>,
    pub model: Option<String>,
    pub advertised: Option<usize>,
    pub trained: Option<usize>,
    /// The model's file, on the server's machine.
    pub(super) path: Option<String>,
    /// How many parts llama-server divides its `-c` into.
    pub(super) slots: Option<usize>,
    /// Whether Ollama's model has a `num_ctx` of its own, which beats the server's default.
    pub(super) stores_window: bool,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> + Clone {
    list.as_array().into_iter().flatten()
}

fn name(model: &Value) -> Option<&str> {
    ["id", "name", "model"].iter().find_map(|field| model[field].as_str())
}

/// The entry of the model, or the only one, since a server with one model takes any name for it.
fn entry<'a>(list: &'a Value, model: Option<&str>, may_be_only: bool) -> &'a Value {
    let is_named = |entry: &&Value| {
        name(entry)
            .is_some_and(|own| [Some(own), own.strip_suffix(":latest")].contains(&Some(model.unwrap_or_default())))
    };
    let only = items(list).next().filter(|_| may_be_only && items(list).count() == 1);
    items(list).find(is_named).or(only).unwrap_or(&Value::Null)
}

impl Advertisement {
    /// Without a `model`, it is the only one that the server has, or has loaded. Ollama and LM Studio know a model's
    /// window only while it is loaded.
    pub fn read(endpoint: &Endpoint, model: Option<&str>) -> Result<Advertisement> {
        let get = |route| endpoint.look_up(route, None);
        let (listed, running, studio) = (get("/v1/models")?, get("/api/ps")?, get("/api/v0/models")?);
        let (props, version) = (get("/props")?, get("/api/version")?);
        let all = if listed["data"].is_array() { listed["data"].clone() } else { get("/api/tags")?["models"].clone() };
        let model = match model {
            Some(model) => Some(model.to_owned()),
            None => choose(
                &all,
                items(&running["models"]).chain(items(&studio["data"]).filter(|model| model["state"] == "loaded")),
            )?,
        };

        let own = entry(&all, model.as_deref(), true);
        let [loaded, studio] = [&running["models"], &studio["data"]].map(|list| entry(list, model.as_deref(), false));
        let settings = &props["default_generation_settings"];
        let (server, version) = match own["owned_by"].as_str() {
            Some("candor") => (Product::Candor, &version["candor"]),
            Some("vllm") => (Product::Vllm, &Value::Null),
            owner if owner == Some("llamacpp") || settings.is_object() => (Product::LlamaServer, &props["build_info"]),
            _ if studio.is_object() => (Product::LmStudio, &Value::Null),
            _ if version["version"].is_string() || running["models"].is_array() => {
                (Product::Ollama, &version["version"])
            }
            _ => (Product::Unknown, &Value::Null),
        };
        let shown = match server {
            Product::Ollama => endpoint.look_up("/api/show", Some(&json!({"model": model})))?,
            _ => Value::Null,
        };
        let parameters = shown["parameters"].as_str().unwrap_or_default().lines();
        let stored = parameters.filter_map(|line| line.strip_prefix("num_ctx")?.trim().parse().ok()).next();
        let info = &shown["model_info"];
        let declared = info
            .as_object()
            .into_iter()
            .flatten()
            .find(|(key, _)| key.split_once('.').is_some_and(|(_, rest)| rest == "context_length"));

        let served = [
            &loaded["context_length"],
            &studio["loaded_context_length"],
            &settings["n_ctx"],
            &own["meta"]["n_ctx"],
            &own["max_model_len"],
            &own["context_length"],
            &own["context_window"],
            &own["max_input_tokens"],
        ];
        let trained = [&own["meta"]["n_ctx_train"], &studio["max_context_length"], &own["details"]["context_length"]];
        Ok(Advertisement {
            server,
            version: version.as_str().map(str::to_owned),
            advertised: served.into_iter().find_map(count).or(count(&json!(stored.unwrap_or(0u32)))),
            trained: declared.map(|(_, value)| value).into_iter().chain(trained).find_map(count),
            path: [&props["model_path"], &own["root"]].into_iter().find_map(Value::as_str).map(str::to_owned),
            slots: count(&props["total_slots"]),
            stores_window: stored.is_some(),
            model,
        })
    }
}

/// None if the server lists no model, and so may need no name.
fn choose<'a>(all: &'a Value, loaded: impl Iterator<Item = &'a Value>) -> Result<Option<String>> {
    let (all, loaded) = (Vec::from_iter(items(all).filter_map(name)), Vec::from_iter(loaded.filter_map(name)));
    match (&all[..], &loaded[..]) {
        ([only], _) | (_, [only]) => Ok(Some((*only).to_owned())),
        ([], []) => Ok(None),
        _ => {
            let names = all[..all.len().min(MOST_NAMED_MODELS)].join(", ");
            Err(format!("the server has {} models; name one with --model: {names}", all.len()))
        }
    }
}
