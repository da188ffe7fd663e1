//! Whether a file's window and RoPE keys agree with the `config.json` of the model that it was made from.
//!
//! What is compared is the meaning of each side: a key that states a default agrees with one that is absent.

use serde::Serialize;
use serde_json::{Value, json};

use crate::error::{Result, refuse};
use crate::explain::{layers, rules};
use crate::gguf::Metadata;
use crate::keys::Keys;
use crate::rope::{Positions, RopeConfig, RopeOverrides, RopeReport, RopeScaling, mscale, rotated_dims};

/// Where a model of several parts keeps its language model's settings.
const TEXT_PARTS: [&str; 3] = ["text_config", "llm_config", "language_config"];
const WINDOW_KEYS: [&str; 3] = ["max_position_embeddings", "n_positions", "seq_length"];
const NUMBERS: [&str; 8] = [
    WINDOW_KEYS[0],
    "original_max_position_embeddings",
    "rope_theta",
    "partial_rotary_factor",
    "factor",
    "beta_fast",
    "beta_slow",
    "attention_factor",
];
/// Files hold an f32, and configurations round a magnitude to a few digits.
const TOLERANCE: f64 = 1e-4;

/// One setting on both sides, under its name in `config.json`.
#[derive(Serialize)]
pub struct Agreement {
    pub setting: String,
    pub file: Value,
    pub config: Value,
    pub agrees: bool,
}

impl Agreement {
    fn new(setting: &str, file: impl Into<Value>, config: impl Into<Value>) -> Agreement {
        let [file, config] = [file.into(), config.into()].map(|value| value.as_f64().map_or(value, rounded));
        let agrees = match file.as_f64().zip(config.as_f64()) {
            Some((a, b)) if a.fract() != 0.0 || b.fract() != 0.0 => (a - b).abs() <= TOLERANCE * a.abs().max(1.0),
            _ => file == config,
        };
        Agreement { setting: setting.to_owned(), file, config, agrees }
    }
}

fn rounded(number: f64) -> Value {
    // Large bases lose their last digits in an f32.
    let number = if number > 1e7 { f64::from(number as f32) } else { (number * 1e5).round() / 1e5 };
    if number.fract() == 0.0 { json!(number as i64) } else { json!(number) }
}

/// `has_divisors` says whether the file has the tensor `rope_freqs`, whose values are not compared.
pub fn compare_with_config(metadata: &Metadata, has_divisors: bool, whole: &Value) -> Result<Vec<Agreement>> {
    let config = TEXT_PARTS.iter().map(|part| &whole[part]).find(|part| part.is_object()).unwrap_or(whole);
    for block in [config, &config["rope_scaling"], &config["rope_parameters"]] {
        if let Some(name) = NUMBERS.iter().find(|name| !(block[name].is_number() || block[name].is_null())) {
            refuse!("the configuration's {name} is {}, but must be a number; correct it", block[name]);
        }
    }
    let Some(window) = WINDOW_KEYS.iter().find_map(|key| config[key].as_f64()) else {
        refuse!(
            "the configuration has no max_position_embeddings, so it states no window; give the model's config.json"
        )
    };
    let keys = Keys::new(metadata)?;
    let flags = RopeOverrides { allow_unknown_keys: true, ..RopeOverrides::default() };
    let mut positions = Positions::read(keys, rules(keys), &flags)?;
    // The first layer of each kind that rotates: full, then sliding.
    let mut kinds = [None, None];
    for (layer, sliding, head_dim) in layers(keys)? {
        let report = positions.describe(layer, sliding, head_dim)?;
        if report.dims > 0 {
            kinds[usize::from(sliding)].get_or_insert((report, head_dim));
        }
    }

    let by_kind = |kind: &str| config["rope_parameters"][kind].as_object();
    let parameters = by_kind("full_attention").or(config["rope_parameters"].as_object());
    let block = RopeConfig::new(parameters, config["rope_scaling"].as_object());
    let number = |name: &str| block.number(name).or(config[name].as_f64());
    // transformers saves a nested configuration without its family's defaults, so there an absent key says nothing.
    let or_usual = |name: &str, usual: f64| number(name).or(std::ptr::eq(config, whole).then_some(usual));
    let original = config["original_max_position_embeddings"].as_f64().or(number("original_max_position_embeddings"));
    let factor = block.number("factor").unwrap_or(window / original.unwrap_or(window));

    // A configuration may give the window before its scaling or after it.
    let declared = keys.required_count("context_length")? as f64;
    let is_scaled_window = block.kind != "default" && declared == (original.unwrap_or(window) * factor).round();
    let mut rows = vec![Agreement::new(WINDOW_KEYS[0], declared, window)];
    rows[0].agrees |= is_scaled_window && declared > window;

    if let Some((report, head_dim)) = kinds[0].as_ref().or(kinds[1].as_ref()) {
        // DeepSeek-V4 has a base of its own for the layers that see more than their window.
        let name = if number("compress_rope_theta").is_some() { "compress_rope_theta" } else { "rope_theta" };
        rows.extend(or_usual(name, RopeConfig::USUAL_BASE).map(|base| Agreement::new(name, report.base, base)));
        rows.extend(scaling(report, has_divisors, &block, factor, original.unwrap_or(window)));
        if block.kind == "yarn" && report.kind == RopeScaling::Yarn {
            rows.extend(magnitudes(keys, &positions, &block, factor)?);
        }
        // Proportional RoPE stops its pairs with divisors.
        let share =
            number("rotary_pct").or(or_usual("partial_rotary_factor", 1.0)).filter(|_| block.kind != "proportional");
        let of_share =
            share.filter(|_| *head_dim < i32::MAX as usize).map(|share| rotated_dims(share, *head_dim) as f64);
        let dims = number("qk_rope_head_dim").or(number("rotary_dim")).or(of_share);
        rows.extend(dims.map(|dims| Agreement::new("rotated dimensions", report.dims, dims)));
    }
    let temperature = positions.temperature().map_or(0.0, |temperature| f64::from(temperature.beta));
    rows.extend(number("llama_4_scaling_beta").map(|beta| Agreement::new("llama_4_scaling_beta", temperature, beta)));
    let sliding = RopeConfig::new(by_kind("sliding_attention"), None);
    if let Some(((report, _), _)) = kinds[1].as_ref().zip(by_kind("sliding_attention")) {
        rows.push(Agreement::new("factor of sliding layers", report.factor, sliding.number("factor").unwrap_or(1.0)));
    }
    let sliding_base = sliding.number("rope_theta");
    if let Some(((report, _), base)) = kinds[1].as_ref().zip(sliding_base.or(config["rope_local_base_freq"].as_f64())) {
        rows.push(Agreement::new("rope_theta of sliding layers", report.base, base));
    }
    let slides = config["use_sliding_window"] != false
        && config["layer_types"].as_array().is_none_or(|types| types.iter().any(|kind| kind != "full_attention"));
    if let Some(width) = config["sliding_window"].as_f64().filter(|width| slides && *width < window) {
        rows.push(Agreement::new("sliding_window", keys.count("attention.sliding_window")?, width));
    }
    Ok(rows)
}

fn scaling(file: &RopeReport, has_divisors: bool, config: &RopeConfig, factor: f64, original: f64) -> Vec<Agreement> {
    let stated = match config.kind.as_str() {
        "mrope" => "default",
        "su" => "longrope",
        "linear" | "yarn" if factor == 1.0 && file.kind == RopeScaling::None => "default",
        other => other,
    };
    let own = match file.kind {
        RopeScaling::None if has_divisors && stated == "proportional" => stated.to_owned(),
        RopeScaling::None if has_divisors => "llama3".to_owned(),
        RopeScaling::None => "default".to_owned(),
        RopeScaling::Linear if file.factor == 1.0 && stated == "default" => stated.to_owned(),
        kind => kind.to_string(),
    };
    let mut rows = vec![Agreement::new("rope_type", own, stated)];
    if matches!(stated, "linear" | "yarn") {
        rows.push(Agreement::new("factor", file.factor, factor));
    }
    if matches!(stated, "yarn" | "longrope") {
        rows.push(Agreement::new("original_max_position_embeddings", file.original_context, original));
    }
    if stated == "yarn" && file.kind == RopeScaling::Yarn {
        let truncate = config.settings.get("truncate").and_then(Value::as_bool).unwrap_or(true);
        rows.extend([
            Agreement::new("beta_fast", file.beta_fast, config.number("beta_fast").unwrap_or(32.0)),
            Agreement::new("beta_slow", file.beta_slow, config.number("beta_slow").unwrap_or(1.0)),
            Agreement::new("truncate", file.ramp_rounded, truncate),
        ]);
    }
    rows
}

fn magnitudes(keys: Keys, positions: &Positions, config: &RopeConfig, factor: f64) -> Result<Vec<Agreement>> {
    let (rules, stated) = (rules(keys), config.number("attention_factor"));
    let expected = stated.unwrap_or(if rules.yarn_grows { config.yarn_magnitude(factor) } else { 1.0 });
    // Where the file has the very number, the two agree, whatever the architecture makes of it.
    let stored = keys.positive("rope.scaling.yarn_attn_factor")?.filter(|stored| Some(*stored) == stated);
    let mut rows =
        vec![Agreement::new("attention_factor", stored.unwrap_or(positions.scaling().magnitude.value), expected)];
    if rules.latent {
        let on_logits = mscale(factor, config.number("mscale_all_dim").unwrap_or(0.0)).powi(2);
        rows.push(Agreement::new("mscale_all_dim's factor on logits", positions.logit_factor(), on_logits));
    }
    Ok(rows)
}
