//! What sentence-transformers does after the transformer, from `modules.json`: pooling, dense layers and normalization.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::description::{ConvertError, is_module_folder, read_json, read_text};
use super::placement::{TensorChange, TensorPlace};
use crate::Pooling;
use crate::gguf::Metadata;

#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

/// Each pooling's name in newer files, and its switch in older ones.
const POOLINGS: [(&str, &str, Pooling); 3] = [
    ("mean", "pooling_mode_mean_tokens", Pooling::Mean),
    ("cls", "pooling_mode_cls_token", Pooling::Cls),
    ("lasttoken", "pooling_mode_lasttoken", Pooling::Last),
];

fn pooling(config: &Value) -> Result<Pooling, ConvertError> {
    let is_on = |(name, value): &(&String, &Value)| name.starts_with("pooling_mode_") && **value == true;
    let mut modes =
        Vec::from_iter(config.as_object().into_iter().flatten().filter(is_on).map(|(name, _)| name.as_str()));
    let named = config["pooling_mode"].as_array().map_or(std::slice::from_ref(&config["pooling_mode"]), Vec::as_slice);
    modes.extend(named.iter().filter_map(Value::as_str));
    let known = POOLINGS.iter().find(|(name, switch, _)| modes == [*name] || modes == [*switch]);
    Ok(known.ok_or_else(|| format!("it pools by {modes:?}, and candor has one of mean, cls and lasttoken"))?.2)
}

/// Sets the keys, and gives the places of the dense layers. A checkpoint without modules has neither.
pub(super) fn describe(folder: &Path, metadata: &mut Metadata) -> Result<Vec<TensorPlace>, ConvertError> {
    let Some(modules) = read_text(folder, "modules.json")? else { return Ok(Vec::new()) };
    let modules: Vec<Module> = serde_json::from_str(&modules).map_err(|error| format!("modules.json: {error}"))?;
    let architecture = metadata.string("general.architecture")?.unwrap_or_default().to_owned();
    let (key, mut places) = (|name: &str| format!("{architecture}.{name}"), Vec::new());
    let (mut pools, mut normalizes) = (false, false);
    for Module { path, class } in modules {
        let config = || -> Result<Value, ConvertError> { read_json(folder, &format!("{path}/config.json")) };
        match class.rsplit('.').next().unwrap_or_default() {
            "Transformer" if path.is_empty() => {}
            // It is the logit of yes against no.
            "LogitScore" => _ = metadata.set(&key("pooling_type"), Pooling::Rank as u32),
            "Pooling" if is_module_folder(&path) && !pools => {
                metadata.set(&key("pooling_type"), pooling(&config()?)? as u32);
                pools = true;
            }
            "Dense" if is_module_folder(&path) && pools && !normalizes && places.len() < 2 => {
                let (to, config) = (format!("dense_{}", places.len() + 2), config()?);
                match config["activation_function"].as_str().and_then(|name| name.rsplit('.').next()) {
                    Some("Identity") => {}
                    Some("Tanh") | None => _ = metadata.set(&key(&format!("{to}_tanh")), true),
                    Some(other) => {
                        return Err(
                            format!("its module {path} has the activation {other}, which candor has not").into()
                        );
                    }
                }
                places.push(TensorPlace {
                    from: format!("{path}/linear"),
                    to,
                    is_needed: true,
                    change: TensorChange::None,
                });
            }
            "Normalize" => normalizes = true,
            _ => return Err(format!("its module {class} in {path:?} cannot be carried over").into()),
        }
    }
    // A vector's length changes no cosine, and clients expect 1. It is kept only where it counts.
    let settings: Value = read_json(folder, "config_sentence_transformers.json")?;
    if let Some(similarity) = settings["similarity_fn_name"].as_str().filter(|_| pools && !normalizes) {
        metadata.set(&key("similarity"), similarity);
    }
    Ok(places)
}
