//! What `/api/tags`, `/api/ps` and `/api/show` say of a model.
//!
//! Ollama gives the trained window in most of these places. Clients size their prompts by it, so here it is always the
//! served one.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Map, Value, json};

use crate::api::served::Profile;

/// A supervisor puts a time in its place.
const NEVER: &str = "2200-01-01T00:00:00Z";

pub(in crate::api::dialects) fn running(model: Profile) -> Value {
    let (mut entry, plan) = (listed(model), model.plan);
    let held = |devices: usize| {
        let devices = plan.devices[..devices].iter();
        json!(devices.map(|device| device.weights_bytes + device.kv_bytes + device.scratch_bytes).sum::<u64>())
    };
    (entry["size"], entry["size_vram"], entry["expires_at"]) =
        (held(plan.devices.len()), held(plan.offloads.len()), json!(NEVER));
    entry
}

pub(in crate::api::dialects) fn shown(model: Profile) -> Value {
    let options = &model.defaults.options;
    let sampling = &options.sampling;
    let mut parameters = vec![
        format!("num_ctx {}", model.plan.window),
        format!("temperature {}", sampling.temperature),
        format!("top_k {}", sampling.top_k),
        format!("top_p {}", sampling.top_p),
        format!("min_p {}", sampling.min_p),
        format!("repeat_penalty {}", sampling.repeat_penalty),
    ];
    parameters.extend(options.max_tokens.map(|tokens| format!("num_predict {tokens}")));
    parameters.extend(options.stop.iter().map(|stop| format!("stop {}", json!(stop))));
    let modelfile: String = parameters.iter().map(|line| format!("PARAMETER {line}\n")).collect();

    // litellm takes the first key that has `context_length` in it.
    let mut info = Map::from_iter([(format!("{}.context_length", family(model)), json!(model.plan.window))]);
    for (key, value) in model.metadata.iter().filter(|(key, value)| !value.is_array() && !key.contains("template")) {
        info.entry(key).or_insert_with(|| json!(value));
    }
    info.insert("general.parameter_count".into(), json!(model.weights.parameters));
    info.insert("candor.trained_window".into(), json!(model.plan.trained));
    json!({
        "model_info": info,
        "parameters": parameters.join("\n"),
        "modelfile": format!("FROM {}\n{modelfile}", model.path.display()),
        "template": model.templates.source.as_deref().unwrap_or_default(),
        "system": model.defaults.system.as_deref().unwrap_or_default(),
        "details": details(model),
        "capabilities": model.capabilities(),
        "modified_at": model.since.to_string(),
    })
}

pub(in crate::api::dialects) fn listed(model: Profile) -> Value {
    json!({
        "name": model.name,
        "model": model.name,
        "context_length": model.plan.window,
        "modified_at": model.since.to_string(),
        "size": model.weights.bytes,
        "digest": identifier(model),
        "details": details(model),
        "capabilities": model.capabilities(),
    })
}

fn details(model: Profile) -> Value {
    let millions = model.weights.parameters as f64 / 1e6;
    json!({
        "context_length": model.plan.window,
        "parent_model": "",
        "format": "gguf",
        "family": family(model),
        "families": [family(model)],
        "parameter_size": if millions < 1e3 { format!("{millions:.2}M") } else { format!("{:.1}B", millions / 1e3) },
        "quantization_level": model.weights.formats.first(),
    })
}

fn family(model: Profile<'_>) -> &str {
    model.metadata.string("general.architecture").ok().flatten().unwrap_or_default()
}

/// 64 hexadecimal digits that tell one file from another. A checksum would mean reading all the weights.
fn identifier(model: Profile) -> String {
    let mut hasher = DefaultHasher::new();
    let quarters = [(); 4].map(|()| {
        (model.path, model.weights.bytes).hash(&mut hasher);
        format!("{:016x}", hasher.finish())
    });
    quarters.concat()
}
