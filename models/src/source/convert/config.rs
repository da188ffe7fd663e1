//! A decoder's `config.json` to the GGUF keys for shape, context and RoPE. A setting that cannot be carried over is refused.

use std::f64::consts::TAU;
use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::description::ConvertError;
use super::encoders::ENCODER_TYPES;
use super::placement::{CheckpointLayout, ModuleNames, TensorChange, places};
use crate::gguf::Metadata;
use crate::rope::{RopeConfig, mscale};

const ARCHITECTURES: [&str; 3] = ["llama", "qwen2", "qwen3"];
const ROPE_KEYS: [&str; 3] = ["rope_theta", "rope_scaling", "rope_parameters"];
pub(super) const USE_A_GGUF: &str = "use a GGUF of this model";
pub(super) const MOST_LAYERS: u32 = 1024;

const LAYER: [ModuleNames; 11] = [
    ("input_layernorm", "attn_norm", true),
    ("self_attn.q_proj", "attn_q", true),
    ("self_attn.k_proj", "attn_k", true),
    ("self_attn.v_proj", "attn_v", true),
    ("self_attn.q_norm", "attn_q_norm", false),
    ("self_attn.k_norm", "attn_k_norm", false),
    ("self_attn.o_proj", "attn_output", true),
    ("post_attention_layernorm", "ffn_norm", true),
    ("mlp.gate_proj", "ffn_gate", true),
    ("mlp.up_proj", "ffn_up", true),
    ("mlp.down_proj", "ffn_down", true),
];

#[derive(Deserialize)]
pub(super) struct Config {
    model_type: String,
    num_hidden_layers: NonZeroU32,
    #[serde(default)]
    tie_word_embeddings: bool,
    architectures: Option<Vec<String>>,
    hidden_size: NonZeroU32,
    intermediate_size: NonZeroU32,
    num_attention_heads: NonZeroU32,
    num_key_value_heads: Option<NonZeroU32>,
    head_dim: Option<NonZeroU32>,
    rms_norm_eps: Option<f32>,
    max_position_embeddings: NonZeroU32,
    original_max_position_embeddings: Option<u32>,
    rope_theta: Option<f64>,
    rope_scaling: Option<Map<String, Value>>,
    rope_parameters: Option<Map<String, Value>>,
}

/// `rope_scaling`, or `rope_parameters` as transformers 5 calls it, apart from its type.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
#[expect(dead_code, reason = "the magnitude's settings are here only to have their types checked")]
struct RopeParameters {
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<u32>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    beta_fast: Option<f32>,
    beta_slow: Option<f32>,
    extrapolation_factor: Option<f32>,
    truncate: Option<bool>,
    finetuned: Option<bool>,
    attention_factor: Option<f64>,
    attn_factor: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
}

impl Config {
    pub(super) fn read(json: Value) -> Result<Config, ConvertError> {
        if !ARCHITECTURES.iter().any(|&known| json["model_type"] == known) {
            let (found, known) = (&json["model_type"], [&ARCHITECTURES[..], &ENCODER_TYPES].concat().join(", "));
            return Err(format!(
                "its model_type is {found}, and only {known} and EmbeddingGemma are converted; {USE_A_GGUF}"
            )
            .into());
        }
        let assumed = [
            ("hidden_act", "silu".into()),
            ("use_sliding_window", false.into()),
            ("partial_rotary_factor", 1.0.into()),
            ("quantization_config", Value::Null),
        ];
        for (key, usual) in assumed {
            let found = json[key].as_f64().map_or_else(|| json[key].clone(), Value::from);
            if !found.is_null() && found != usual {
                return Err(format!("config.json's {key} cannot be carried over; {USE_A_GGUF}").into());
            }
        }
        // A switch that is off, such as SmolLM's `rope_interleaved`, changes nothing.
        let is_lost = |(key, value): &(&String, &Value)| {
            key.to_lowercase().split('_').any(|word| word == "rope")
                && !ROPE_KEYS.contains(&key.as_str())
                && !matches!(value, Value::Null | Value::Bool(false))
        };
        if let Some((key, _)) = json.as_object().into_iter().flatten().find(is_lost) {
            return Err(format!("config.json's {key} cannot be carried over; {USE_A_GGUF}").into());
        }
        Ok(serde_path_to_error::deserialize(json).map_err(|error| format!("config.json: {error}"))?)
    }

    /// An embedder's checkpoint has no output matrix, and one that was tuned to score has a classifier in its place.
    pub(super) fn layout(&self, embeds: bool) -> CheckpointLayout {
        let scores = self.architectures.iter().flatten().any(|name| name.ends_with("SequenceClassification"));
        let mut whole = vec![("embed_tokens", "token_embd", true), ("norm", "output_norm", true)];
        whole.push(if scores {
            ("score", "cls.output", true)
        } else {
            ("lm_head", "output", !embeds && !self.tie_word_embeddings)
        });
        let mut places = places(&whole, ("layers", self.num_hidden_layers.get().min(MOST_LAYERS)), &LAYER);
        for place in places.iter_mut().filter(|place| place.to.ends_with("attn_q") || place.to.ends_with("attn_k")) {
            if self.model_type == "llama" {
                place.change = TensorChange::InterleaveHeads(self.head_size() as usize);
            }
        }
        let unused = Vec::from_iter(self.tie_word_embeddings.then_some("lm_head.weight"));
        CheckpointLayout { model_type: self.model_type.clone(), places, prefixes: &["model."], unused }
    }

    fn head_size(&self) -> u32 {
        let usual = if self.model_type == "qwen3" { 128 } else { self.hidden_size.get() / self.num_attention_heads };
        self.head_dim.map_or(usual, NonZeroU32::get)
    }

    fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.model_type)
    }

    pub(super) fn describe(&self, metadata: &mut Metadata) -> Result<(), ConvertError> {
        let head_size = self.head_size();
        if !(2..=4096).contains(&head_size) || !head_size.is_multiple_of(2) {
            return Err(format!("config.json gives heads of the impossible size {head_size}").into());
        }
        metadata.set("general.architecture", self.model_type.as_str());
        metadata.set("general.file_type", 7u32).set("general.quantization_version", 2u32);
        let sizes = [
            ("context_length", self.max_position_embeddings.get()),
            ("block_count", self.num_hidden_layers.get()),
            ("embedding_length", self.hidden_size.get()),
            ("feed_forward_length", self.intermediate_size.get()),
            ("attention.head_count", self.num_attention_heads.get()),
            ("attention.head_count_kv", self.num_key_value_heads.unwrap_or(self.num_attention_heads).get()),
            ("attention.key_length", head_size),
            ("attention.value_length", head_size),
            ("rope.dimension_count", head_size),
        ];
        for (name, size) in sizes {
            metadata.set(&self.key(name), size);
        }
        metadata.set(&self.key("attention.layer_norm_rms_epsilon"), self.rms_norm_eps.unwrap_or(1e-6));
        Ok(())
    }

    /// Sets the `rope.*` keys. Llama 3's scaling has none, and comes back as the values of `rope_freqs.weight`.
    pub(super) fn describe_rope(&self, metadata: &mut Metadata) -> Result<Option<Vec<f32>>, ConvertError> {
        let block = RopeConfig::new(self.rope_parameters.as_ref(), self.rope_scaling.as_ref());
        let RopeConfig { kind, settings } = &block;
        if !["default", "linear", "yarn", "llama3"].contains(&kind.as_str()) {
            return Err(format!("its RoPE type {kind:?} is not one of default, linear, yarn and llama3").into());
        }
        if let Some((key, _)) = settings.iter().find(|(key, value)| !value.is_null() && is_foreign(key, kind)) {
            return Err(format!(
                "its RoPE settings have {key}, which the type {kind} does not read; remove it, or correct rope_type"
            )
            .into());
        }
        let rope: RopeParameters = serde_path_to_error::deserialize(Value::from(settings.clone()))
            .map_err(|error| format!("its RoPE settings: {error}"))?;
        if kind == "default" && rope.factor.is_some_and(|factor| factor != 1.0) {
            return Err("its RoPE settings have a factor but no type; add \"rope_type\": \"yarn\" or \"linear\"".into());
        }
        if rope.partial_rotary_factor.is_some_and(|share| share != 1.0) {
            return Err(format!("its partial_rotary_factor cannot be carried over; {USE_A_GGUF}").into());
        }

        let base = rope.rope_theta.or(self.rope_theta).unwrap_or_else(|| {
            tracing::warn!(
                "config.json has no rope_theta, so the RoPE base is transformers' default of {}",
                RopeConfig::USUAL_BASE
            );
            RopeConfig::USUAL_BASE
        });
        let context = self.max_position_embeddings.get();
        let original =
            self.original_max_position_embeddings.or(rope.original_max_position_embeddings).unwrap_or(context);
        let required = |value: Option<f64>, name| value.ok_or_else(|| format!("its {kind} RoPE settings lack {name}"));
        metadata.set(&self.key("rope.freq_base"), base as f32);
        let scaling = match kind.as_str() {
            "linear" => vec![("type", "linear".into()), ("factor", (required(rope.factor, "factor")? as f32).into())],
            "yarn" => {
                yarn_keys(&block, &rope, rope.factor.unwrap_or(f64::from(context) / f64::from(original)), original)
            }
            "llama3" => {
                let factor = required(rope.factor, "factor")?;
                let low = required(rope.low_freq_factor, "low_freq_factor")?;
                let high = required(rope.high_freq_factor, "high_freq_factor")?;
                let divisor = |pair: u32| {
                    let wavelength = TAU * base.powf(f64::from(2 * pair) / f64::from(self.head_size()));
                    let kept = ((f64::from(original) / wavelength - low) / (high - low)).clamp(0.0, 1.0);
                    ((1.0 - kept) / factor + kept).recip() as f32
                };
                return Ok(Some((0..self.head_size() / 2).map(divisor).collect()));
            }
            _ => Vec::new(),
        };
        for (name, value) in scaling {
            metadata.set(&self.key(&format!("rope.scaling.{name}")), value);
        }
        Ok(None)
    }
}

/// Whether a RoPE setting belongs to another type than `kind`, and so would be lost.
fn is_foreign(key: &str, kind: &str) -> bool {
    match key {
        "low_freq_factor" | "high_freq_factor" => kind != "llama3",
        "beta_fast" | "beta_slow" | "extrapolation_factor" | "truncate" => kind != "yarn",
        "attention_factor" | "attn_factor" | "mscale" | "mscale_all_dim" => kind != "yarn",
        _ => false,
    }
}

fn yarn_keys(
    block: &RopeConfig,
    rope: &RopeParameters,
    factor: f64,
    original: u32,
) -> Vec<(&'static str, crate::gguf::Value)> {
    // `yarn_attn_factor` has two readings, so the magnitude is stated as `attn_factor`, which always multiplies.
    let multiplier =
        Some((block.yarn_magnitude(factor) / mscale(factor, 1.0)) as f32).filter(|&multiplier| multiplier != 1.0);
    let keys = [
        ("type", Some("yarn".into())),
        ("factor", Some((factor as f32).into())),
        ("original_context_length", Some(original.into())),
        ("attn_factor", multiplier.map(Into::into)),
        ("yarn_beta_fast", rope.beta_fast.map(Into::into)),
        ("yarn_beta_slow", rope.beta_slow.map(Into::into)),
        ("yarn_ext_factor", rope.extrapolation_factor.map(Into::into)),
        ("yarn_truncate", rope.truncate.map(Into::into)),
        ("finetuned", rope.finetuned.map(Into::into)),
    ];
    keys.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}
