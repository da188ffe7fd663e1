//! The `config.json` and the tensors of encoders: BERT, RoBERTa, nomic-bert and EmbeddingGemma.

use serde_json::{Value, json};

use super::config::{MOST_LAYERS, USE_A_GGUF};
use super::description::ConvertError;
use super::placement::{CheckpointLayout, ModuleNames, TensorChange, places};
use crate::gguf::Metadata;

pub(super) const ENCODER_TYPES: [&str; 4] = ["bert", "roberta", "xlm-roberta", "nomic_bert"];

const BERT: [ModuleNames; 4] = [
    ("embeddings.word_embeddings", "token_embd", true),
    ("embeddings.position_embeddings", "position_embd", true),
    ("embeddings.token_type_embeddings", "token_types", true),
    ("embeddings.LayerNorm", "token_embd_norm", true),
];
const BERT_LAYER: [ModuleNames; 8] = [
    ("attention.self.query", "attn_q", true),
    ("attention.self.key", "attn_k", true),
    ("attention.self.value", "attn_v", true),
    ("attention.output.dense", "attn_output", true),
    ("attention.output.LayerNorm", "attn_output_norm", true),
    ("intermediate.dense", "ffn_up", true),
    ("output.dense", "ffn_down", true),
    ("output.LayerNorm", "layer_output_norm", true),
];
const BERT_CLASSIFIER: [ModuleNames; 2] = [("pooler.dense", "cls", true), ("classifier", "cls.output", true)];
const ROBERTA_CLASSIFIER: [ModuleNames; 2] =
    [("classifier.dense", "cls", true), ("classifier.out_proj", "cls.output", true)];

const NOMIC: [ModuleNames; 3] = [BERT[0], BERT[2], ("emb_ln", "token_embd_norm", true)];
const NOMIC_LAYER: [ModuleNames; 7] = [
    ("attn.Wqkv", "attn_qkv", true),
    ("attn.out_proj", "attn_output", true),
    ("norm1", "attn_output_norm", true),
    ("mlp.fc11", "ffn_up", true),
    ("mlp.fc12", "ffn_gate", true),
    ("mlp.fc2", "ffn_down", true),
    ("norm2", "layer_output_norm", true),
];

const GEMMA: [ModuleNames; 2] = [("embed_tokens", "token_embd", true), ("norm", "output_norm", true)];
const GEMMA_LAYER: [ModuleNames; 13] = [
    ("input_layernorm", "attn_norm", true),
    ("self_attn.q_proj", "attn_q", true),
    ("self_attn.k_proj", "attn_k", true),
    ("self_attn.v_proj", "attn_v", true),
    ("self_attn.q_norm", "attn_q_norm", true),
    ("self_attn.k_norm", "attn_k_norm", true),
    ("self_attn.o_proj", "attn_output", true),
    ("post_attention_layernorm", "post_attention_norm", true),
    ("pre_feedforward_layernorm", "ffn_norm", true),
    ("mlp.gate_proj", "ffn_gate", true),
    ("mlp.up_proj", "ffn_up", true),
    ("mlp.down_proj", "ffn_down", true),
    ("post_feedforward_layernorm", "post_ffw_norm", true),
];

pub(super) fn is_encoder(config: &Value) -> bool {
    ENCODER_TYPES.iter().any(|&known| config["model_type"] == known)
        || config["model_type"] == "gemma3_text" && config["use_bidirectional_attention"] == true
}

/// Sets the keys, and gives the tensors' places.
pub(super) fn describe(config: &Value, metadata: &mut Metadata) -> Result<CheckpointLayout, ConvertError> {
    let model_type = config["model_type"].as_str().unwrap_or_default();
    let architecture = match model_type {
        "nomic_bert" => "nomic-bert",
        "gemma3_text" => "gemma-embedding",
        _ => "bert",
    };
    metadata.set("general.architecture", architecture);
    let mut encoder = EncoderConfig { config, architecture, metadata };
    encoder.set("attention.causal", false);
    encoder.copy("embedding_length", &["hidden_size", "n_embd"])?;
    encoder.copy("feed_forward_length", &["intermediate_size", "n_inner"])?;
    encoder.copy("attention.head_count", &["num_attention_heads", "n_head"])?;
    let layers = encoder.copy("block_count", &["num_hidden_layers", "n_layer"])?;
    if layers > MOST_LAYERS {
        return Err(format!("config.json gives {layers} layers, which no model has").into());
    }
    let mut layout = CheckpointLayout {
        model_type: model_type.to_owned(),
        places: Vec::new(),
        prefixes: &["bert.", "roberta.", "model."],
        unused: vec!["embeddings.position_ids", "embeddings.token_type_ids", "cls.", "lm_head."],
    };
    match architecture {
        "bert" => encoder.bert(layers, &mut layout),
        "nomic-bert" => encoder.nomic(layers, &mut layout),
        _ => encoder.gemma(layers, &mut layout),
    }?;
    Ok(layout)
}

struct EncoderConfig<'a> {
    config: &'a Value,
    architecture: &'a str,
    metadata: &'a mut Metadata,
}

impl EncoderConfig<'_> {
    fn set(&mut self, key: &str, value: impl Into<crate::gguf::Value>) {
        self.metadata.set(&format!("{}.{key}", self.architecture), value);
    }

    /// The first of these settings that is there. A slash leads into an object.
    fn number(&self, names: &[&str]) -> Option<f64> {
        names.iter().find_map(|name| self.config.pointer(&format!("/{name}"))?.as_f64())
    }

    fn count(&self, names: &[&str]) -> Result<u32, ConvertError> {
        let count =
            self.number(names).filter(|count| count.fract() == 0.0 && (1.0..=f64::from(i32::MAX)).contains(count));
        Ok(count.ok_or_else(|| format!("config.json's {} is missing, or is not a count", names[0]))? as u32)
    }

    fn copy(&mut self, key: &str, names: &[&str]) -> Result<u32, ConvertError> {
        self.count(names).inspect(|count| self.set(key, *count))
    }

    /// Refuses a setting that has none of its listed values.
    fn expect(&self, settings: Value) -> Result<(), ConvertError> {
        for (name, usual) in settings.as_object().into_iter().flatten() {
            let found = self.config.pointer(&format!("/{name}")).filter(|found| !found.is_null());
            let is_usual = |found: &Value| {
                let same = |usual: &Value| usual == found || usual.is_number() && usual.as_f64() == found.as_f64();
                usual.as_array().is_some_and(|usual| usual.iter().any(same))
            };
            if !found.is_none_or(is_usual) {
                return Err(format!("config.json's {name} cannot be carried over; {USE_A_GGUF}").into());
            }
        }
        Ok(())
    }

    fn bert(&mut self, layers: u32, layout: &mut CheckpointLayout) -> Result<(), ConvertError> {
        self.expect(json!({"hidden_act": ["gelu"], "position_embedding_type": ["absolute"], "is_decoder": [false]}))?;
        let is_roberta = layout.model_type != "bert";
        let skipped = if is_roberta { self.number(&["pad_token_id"]).unwrap_or(1.0) as u32 + 1 } else { 0 };
        self.set("context_length", self.count(&["max_position_embeddings"])?.saturating_sub(skipped));
        self.set("attention.layer_norm_epsilon", self.number(&["layer_norm_eps"]).unwrap_or(1e-12) as f32);
        self.metadata.set("tokenizer.ggml.token_type_count", self.number(&["type_vocab_size"]).unwrap_or(2.0) as u32);
        let classifies =
            self.config["architectures"][0].as_str().is_some_and(|name| name.ends_with("SequenceClassification"));
        let classifier: &[_] = match (classifies, is_roberta) {
            (false, _) => &[],
            (true, false) => &BERT_CLASSIFIER,
            (true, true) => &ROBERTA_CLASSIFIER,
        };
        layout.unused.extend((classifier != BERT_CLASSIFIER).then_some("pooler."));
        layout.places = places(&[&BERT, classifier].concat(), ("encoder.layer", layers), &BERT_LAYER);
        layout.places[1].change = TensorChange::SkipRows(skipped as usize);
        Ok(())
    }

    /// Its dynamic scaling begins only past the trained window, which is the one that is served.
    fn nomic(&mut self, layers: u32, layout: &mut CheckpointLayout) -> Result<(), ConvertError> {
        self.expect(json!({
            "activation_function": ["swiglu"], "hidden_act": ["silu"], "prenorm": [false], "causal": [false],
            "moe_every_n_layers": [0], "rotary_emb_fraction": [1], "rotary_emb_interleaved": [false],
            "rotary_emb_scale_base": [], "rope_scaling": [], "rope_parameters/rope_type": ["default", "dynamic"],
        }))?;
        let trained = self.count(&["max_trained_positions", "max_position_embeddings"]).unwrap_or(2048);
        self.set("context_length", trained.min(self.count(&["n_positions"]).unwrap_or(trained)));
        self.set(
            "attention.layer_norm_epsilon",
            self.number(&["layer_norm_epsilon", "layer_norm_eps"]).unwrap_or(1e-12) as f32,
        );
        let base = self.number(&["rotary_emb_base", "rope_parameters/rope_theta"]);
        self.set("rope.freq_base", base.ok_or("config.json has no rotary_emb_base")? as f32);
        layout.unused.push("pooler.");
        layout.places = places(&NOMIC, ("encoder.layers", layers), &NOMIC_LAYER);
        Ok(())
    }

    fn gemma(&mut self, layers: u32, layout: &mut CheckpointLayout) -> Result<(), ConvertError> {
        let head_dim = self.copy("attention.key_length", &["head_dim"])?;
        self.expect(json!({
            "hidden_activation": ["gelu_pytorch_tanh"], "query_pre_attn_scalar": [head_dim], "attn_logit_softcapping": [],
            "rope_scaling": [], "rope_parameters/full_attention/rope_type": ["default"],
            "rope_parameters/sliding_attention/rope_type": ["default"],
        }))?;
        self.set("attention.value_length", head_dim);
        self.copy("attention.head_count_kv", &["num_key_value_heads"])?;
        self.copy("context_length", &["max_position_embeddings"])?;
        self.copy("attention.sliding_window", &["sliding_window"])?;
        let numbers = [
            ("attention.layer_norm_rms_epsilon", self.number(&["rms_norm_eps"]).unwrap_or(1e-6)),
            (
                "rope.freq_base",
                self.number(&["rope_parameters/full_attention/rope_theta", "rope_theta"]).unwrap_or(1e6),
            ),
            (
                "rope.freq_base_swa",
                self.number(&["rope_parameters/sliding_attention/rope_theta", "rope_local_base_freq"]).unwrap_or(1e4),
            ),
        ];
        numbers.into_iter().for_each(|(key, value)| self.set(key, value as f32));
        match self.config["layer_types"].as_array() {
            Some(kinds) => {
                let slides = Vec::from_iter(kinds.iter().map(|kind| kind == "sliding_attention"));
                self.set("attention.sliding_window_pattern", slides);
            }
            None => self.set("attention.sliding_window_pattern", self.count(&["sliding_window_pattern"]).unwrap_or(6)),
        }
        layout.places = places(&GEMMA, ("layers", layers), &GEMMA_LAYER);
        layout
            .places
            .iter_mut()
            .filter(|place| place.to.ends_with("norm"))
            .for_each(|place| place.change = TensorChange::AddOne);
        Ok(())
    }
}
