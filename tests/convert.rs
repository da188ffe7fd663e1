//! Folders as models. The reference files came from llama.cpp's converter, so turning one back into a safetensors
//! checkpoint and converting that must give the same model again.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use candle_core::quantized::gguf_file::Content;
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Tensor};
use candor_models::gguf::Gguf;
use candor_models::tokenizer::Tokenizer;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{BYTE_MODEL, candor_json, command, fixture, interrupt_writes, refusal};

const RENAMES: [(&str, &str); 15] = [
    ("token_embd.", "model.embed_tokens."),
    ("output_norm.", "model.norm."),
    ("attn_output.", "self_attn.o_proj."),
    ("output.", "lm_head."),
    ("blk.", "model.layers."),
    ("attn_norm.", "input_layernorm."),
    ("attn_q.", "self_attn.q_proj."),
    ("attn_k.", "self_attn.k_proj."),
    ("attn_v.", "self_attn.v_proj."),
    ("attn_q_norm.", "self_attn.q_norm."),
    ("attn_k_norm.", "self_attn.k_norm."),
    ("ffn_norm.", "post_attention_layernorm."),
    ("ffn_gate.", "mlp.gate_proj."),
    ("ffn_up.", "mlp.up_proj."),
    ("ffn_down.", "mlp.down_proj."),
];

fn tensors(path: &str) -> HashMap<String, Tensor> {
    let mut file = fs::File::open(path).unwrap();
    let content = Content::read(&mut file).unwrap();
    let mut read = |name| content.tensor(&mut file, name, &Device::Cpu).unwrap().dequantize(&Device::Cpu).unwrap();
    content.tensor_infos.keys().map(|name| (name.clone(), read(name))).collect()
}

struct Checkpoint {
    folder: TempDir,
    home: TempDir,
}

impl Checkpoint {
    /// The reference model at `path` in two shards, with `settings` added to its `config.json`.
    fn of(path: &str, settings: Value) -> Checkpoint {
        let checkpoint = Checkpoint { folder: TempDir::new().unwrap(), home: TempDir::new().unwrap() };
        let file = Gguf::open(path.as_ref()).unwrap();
        let architecture = file.metadata().string("general.architecture").unwrap().unwrap();
        let size = |key| file.metadata().integer(&format!("{architecture}.{key}")).unwrap().unwrap() as usize;
        let head = size("attention.key_length");

        let mut shards = [HashMap::new(), HashMap::new()];
        for (name, mut tensor) in tensors(path).into_iter().filter(|(name, _)| name != "rope_freqs.weight") {
            if architecture == "llama" && (name.contains("attn_q") || name.contains("attn_k")) {
                let pairs = tensor.reshape(((), head / 2, 2, size("embedding_length"))).unwrap();
                tensor = pairs.transpose(1, 2).unwrap().reshape(tensor.shape()).unwrap();
            }
            let renamed = RENAMES.iter().fold(name.clone(), |name, (from, to)| name.replace(from, to));
            shards[usize::from(name.starts_with("blk.1"))].insert(renamed, tensor);
        }
        for (number, shard) in (1..).zip(&shards) {
            candle_core::safetensors::save(shard, checkpoint.path(&format!("model-0000{number}-of-00002.safetensors")))
                .unwrap();
        }

        checkpoint.edit("config.json", json!({
            "model_type": architecture, "num_hidden_layers": size("block_count"), "head_dim": head, "rms_norm_eps": 1e-5,
            "hidden_size": size("embedding_length"), "intermediate_size": size("feed_forward_length"),
            "num_attention_heads": size("attention.head_count"), "num_key_value_heads": size("attention.head_count_kv"),
            "max_position_embeddings": size("context_length"),
        }));
        checkpoint.edit("config.json", settings);
        checkpoint.edit("tokenizer.json", json!({
            "model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
            "added_tokens": [{"id": 3, "content": "<go>", "special": true}, {"id": 4, "content": "<stop>", "special": true}],
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
        }));
        checkpoint
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Sets some fields of a JSON file.
    fn edit(&self, name: &str, fields: Value) {
        let mut json = fs::read(self.path(name)).map_or(json!({}), |bytes| serde_json::from_slice(&bytes).unwrap());
        json.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        fs::write(self.path(name), json.to_string()).unwrap();
    }

    /// What the cache holds besides its lock.
    fn cached(&self) -> Vec<String> {
        let list = |folder| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        let files = list(self.home.path().join("assets/candor/converted")).flat_map(list);
        files.filter(|path| !path.ends_with("lock")).map(|path| path.to_str().unwrap().to_owned()).collect()
    }

    fn command(&self) -> Command {
        let mut command = command(&["tokenize", "--model", self.folder.path().to_str().unwrap()]);
        command.env_clear().env("HF_HOME", self.home.path());
        command
    }

    /// The converted file, or the refusal.
    fn convert(&self) -> Result<String, String> {
        let output = self.command().output().unwrap();
        let mut cached = self.cached();
        assert_eq!(cached.len(), usize::from(output.status.success()), "{cached:?}");
        cached.pop().ok_or_else(|| String::from_utf8(output.stderr).unwrap())
    }

    fn tokenizer(&self) -> Tokenizer {
        Tokenizer::new(Gguf::open(self.convert().unwrap().as_ref()).unwrap().metadata()).unwrap()
    }
}

fn rope(path: &str) -> Value {
    candor_json(&["plan", "--ctx", "64", "--model", path], b"")["rope"][0].take()
}

#[test]
fn weights_and_rope_settings_match_llama_cpps_conversion() {
    let llama3 = json!({"rope_type": "llama3", "factor": 32, "original_max_position_embeddings": 8192,
        "low_freq_factor": 1, "high_freq_factor": 4});
    let custom = json!({"rope_type": "yarn", "rope_theta": 1e6, "factor": 8, "original_max_position_embeddings": 4096,
        "beta_fast": 64, "beta_slow": 4, "attention_factor": 1.1});
    let cases = [
        ("llama2", json!({"rope_scaling": null})),
        ("llama-linear", json!({"rope_scaling": {"type": "linear", "factor": 4}})),
        ("llama3", json!({"rope_theta": 5e5, "rope_scaling": llama3, "tie_word_embeddings": true})),
        (
            "qwen2-yarn",
            json!({"rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
            "rope_scaling": {"type": "yarn", "original_max_position_embeddings": 512}}),
        ),
        ("qwen3-custom-yarn", json!({"rope_parameters": custom})),
    ];
    for (name, settings) in cases {
        let original = fixture(&format!("{name}.gguf"));
        let checkpoint = Checkpoint::of(&original, settings);
        let converted = checkpoint.convert().unwrap();

        let (expected, found) = (tensors(&original), tensors(&converted));
        assert_eq!(expected.len(), found.len(), "{name}");
        let largest = |values: &Tensor| values.abs().unwrap().max_all().unwrap().to_scalar::<f32>().unwrap();
        for (tensor, values) in &expected {
            let tolerance = if values.rank() == 2 { 1.0 / 200.0 } else { 1e-6 };
            assert!(largest(&(values - &found[tensor]).unwrap()) <= tolerance * largest(values), "{name}: {tensor}");
        }
        let (expected, found) = (rope(&original), rope(&converted));
        for key in ["type", "base", "dims", "factor", "original_context", "beta_fast", "beta_slow"] {
            assert_eq!(expected[key], found[key], "{name}: {key}");
        }
        assert!(
            (expected["magnitude"].as_f64().unwrap() - found["magnitude"].as_f64().unwrap()).abs() < 1e-4,
            "{name}"
        );
    }
}

#[test]
fn every_float_type_is_quantized_to_the_bytes_that_candle_gives() {
    // Blocks of zeros, of ties between two codes, and of values too small and too large for an f16 scale.
    let value = |index: usize| match (index / 32 % 8, index % 32) {
        (0, _) => 0.0,
        (1, 0) => 127.0,
        (1, place) => place as f32 - 16.5,
        (block, _) => (index as f32).sin() * [1e-38, 1e-7, 0.02, 1.0, 6e4, 1e30][block - 2],
    };
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let checkpoint = Checkpoint::of(BYTE_MODEL, json!({}));
        let shard = checkpoint.path("model-00001-of-00002.safetensors");
        let mut stored = candle_core::safetensors::load(&shard, &Device::Cpu).unwrap();
        for tensor in stored.values_mut() {
            let values = Tensor::from_iter((0..tensor.elem_count()).map(value), &Device::Cpu).unwrap();
            *tensor = values.reshape(tensor.shape()).unwrap().to_dtype(dtype).unwrap();
        }
        candle_core::safetensors::save(&stored, &shard).unwrap();
        let converted = Gguf::open(checkpoint.convert().unwrap().as_ref()).unwrap();
        for (from, to, format) in [
            ("model.embed_tokens.weight", "token_embd.weight", GgmlDType::Q8_0),
            ("model.layers.0.mlp.down_proj.weight", "blk.0.ffn_down.weight", GgmlDType::Q8_0),
            ("model.norm.weight", "output_norm.weight", GgmlDType::F32),
        ] {
            let found = &converted.tensors().iter().find(|tensor| tensor.name == to).unwrap().data;
            assert!(**found == *QTensor::quantize(&stored[from], format).unwrap().data().unwrap(), "{to}, {dtype:?}");
        }
    }
}

#[test]
fn a_conversion_that_was_cut_short_is_made_again() {
    let checkpoint = Checkpoint::of(BYTE_MODEL, json!({}));
    let converted = checkpoint.convert().unwrap();
    let whole = fs::read(&converted).unwrap();
    for length in [0, 100, whole.len() - 100] {
        fs::write(&converted, &whole[..length]).unwrap();
        assert!(fs::read(checkpoint.convert().unwrap()).unwrap() == whole);
    }
}

#[test]
fn mscale_sets_the_magnitude() {
    let yarn = json!({"type": "yarn", "factor": 4, "mscale": 1, "mscale_all_dim": 1});
    let checkpoint = Checkpoint::of(BYTE_MODEL, json!({"rope_scaling": yarn}));
    assert!((rope(&checkpoint.convert().unwrap())["magnitude"].as_f64().unwrap() - 1.0).abs() < 1e-4);
}

#[test]
fn the_tokenizer_template_and_generation_settings_are_carried_over() {
    let checkpoint = Checkpoint::of(BYTE_MODEL, json!({"bos_token_id": 3}));
    let key = |key: &str| candor_json(&["inspect", &checkpoint.convert().unwrap()], b"")["metadata"][key].take();
    let templates = json!([{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]);
    checkpoint.edit("tokenizer_config.json", json!({"eos_token": {"content": "<stop>"}, "chat_template": templates}));
    checkpoint.edit("generation_config.json", json!({"eos_token_id": [4, 1], "temperature": 0.6}));
    checkpoint.edit("tokenizer.json", json!({"post_processor": {"processors": [{"single": [{"SpecialToken": {}}]}]}}));
    let tokenizer = checkpoint.tokenizer();
    assert_eq!(tokenizer.encode("<go>aab", true), [3, 0, 2]);
    assert_eq!((tokenizer.bos(), tokenizer.adds_bos(), tokenizer.eos()), (Some(3), true, Some(4)));
    assert_eq!((tokenizer.end_tokens(), tokenizer.len()), (&[1, 4][..], 288));
    assert_eq!(key("general.sampling.temp"), 0.6);
    assert_eq!([key("tokenizer.chat_template"), key("tokenizer.chat_template.tool_use")], ["plain", "tools"]);
    fs::write(checkpoint.path("chat_template.jinja"), "newer").unwrap();
    assert_eq!(key("tokenizer.chat_template"), "newer");
}

#[test]
fn sentence_piece_checkpoints_keep_their_merge_order() {
    let checkpoint = Checkpoint::of(BYTE_MODEL, json!({}));
    let vocab = json!({"<unk>": 0, "<s>": 1, "</s>": 2, "<0x21>": 3, "▁": 4, "a": 5, "b": 6, "▁a": 7, "ab": 8});
    checkpoint.edit(
        "tokenizer.json",
        json!({
            "model": {"vocab": vocab, "merges": ["a b", "▁ a"], "byte_fallback": true, "unk_token": "<unk>"},
            "added_tokens": [], "pre_tokenizer": {"type": "Metaspace", "prepend_scheme": "first"},
        }),
    );
    assert_eq!(checkpoint.tokenizer().encode("ab a!?", false), [4, 8, 7, 3, 0]);
}

#[test]
fn a_conversion_is_kept_until_the_checkpoint_changes() {
    let checkpoint = Checkpoint::of(BYTE_MODEL, json!({}));
    let modified = || fs::metadata(checkpoint.convert().unwrap()).unwrap().modified().unwrap();
    assert_eq!(modified(), modified());

    checkpoint.edit("config.json", json!({"rope_theta": 50_000}));
    assert_eq!(rope(&checkpoint.convert().unwrap())["base"], 50_000.0);
}

#[test]
fn a_conversion_that_is_killed_or_fills_the_disk_is_never_a_model() {
    let checkpoint = Checkpoint::of(BYTE_MODEL, json!({}));
    interrupt_writes(&checkpoint.command(), || {
        assert!(checkpoint.cached().iter().all(|file| file.ends_with("incomplete")));
    });
    assert_eq!(tensors(&checkpoint.convert().unwrap()).len(), tensors(BYTE_MODEL).len());
}

#[test]
fn what_cannot_be_carried_over_is_refused_by_name() {
    let cases = [
        (json!({"model_type": "mamba"}), "mamba"),
        (json!({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}), "dynamic"),
        (json!({"rope_parameters": {"rope_type": "yarn", "factor": 2, "twist": 1}}), "twist"),
        (json!({"rope_scaling": {"type": "linear"}}), "lack factor"),
        (json!({"rope_scaling": {"factor": 4}}), "a factor but no type"),
        (json!({"rope_scaling": {"type": "linear", "factor": 4, "beta_fast": 64}}), "beta_fast, which the type linear"),
        (json!({"rope_scaling": {"type": "yarn", "factor": 4, "low_freq_factor": 1}}), "low_freq_factor, which"),
        (json!({"rope_scale": 4}), "rope_scale"),
        (json!({"hidden_size": "64"}), "hidden_size"),
        (json!({"rope_scaling": {"type": "yarn", "factor": "4"}}), "factor: "),
        (json!({"use_sliding_window": true}), "use_sliding_window"),
        (json!({"quantization_config": {"bits": 4}}), "quantization_config"),
        (json!({"num_hidden_layers": 1}), "model.layers.1."),
        (json!({"num_hidden_layers": 4_000_000_000u32}), "no tensor model.layers.2."),
    ];
    for (settings, phrase) in cases {
        let message = Checkpoint::of(BYTE_MODEL, settings).convert().unwrap_err();
        assert!(message.contains(phrase), "{message}");
    }
    let checkpoint = Checkpoint::of(BYTE_MODEL, json!({}));
    checkpoint.edit("tokenizer.json", json!({"pre_tokenizer": {"type": "Whitespace"}}));
    assert!(checkpoint.convert().unwrap_err().contains("Whitespace"));
    let shard = checkpoint.path("model-00002-of-00002.safetensors");
    fs::write(&shard, &fs::read(&shard).unwrap()[..5000]).unwrap();
    assert!(checkpoint.convert().unwrap_err().contains("truncated"));
}

#[test]
fn a_folder_with_one_gguf_is_that_model() {
    let folder = TempDir::new().unwrap();
    let args = ["tokenize", "--model", folder.path().to_str().unwrap()];
    let add = |name| fs::copy(BYTE_MODEL, folder.path().join(name)).unwrap();
    add("mmproj.gguf");
    assert!(refusal(&args, b"").contains("neither a GGUF"));
    add("a.gguf");
    assert_eq!(candor_json(&args, b"H")["tokens"], json!([72]));
    add("b.gguf");
    assert!(refusal(&args, b"").contains("a.gguf, b.gguf"));
}
