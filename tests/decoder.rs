//! What holds for the decoder whatever the architecture, checked on its logits.

use std::fs::File;
use std::path::Path;

use candle_core::quantized::gguf_file::Content;
use candle_transformers::models::quantized_llama::ModelWeights;
use candor_kernels::{Format, KvType, SynthRng};
use candor_models::gguf::Gguf;
use candor_models::{ModelError, Token, architectures};
use serde_json::json;

use crate::harness::{BYTE_MODEL, Server, candor_json, fixture, rewrite};
pub use crate::in_process::prompt;
use crate::in_process::{BackendKind, TestModel, cpu};
use crate::reference::cases;

/// Past the cases' sliding windows and the start of their query scaling.
const TOKENS: usize = 600;
const DECODED: usize = 4;

pub fn open(model: &str) -> Gguf {
    Gguf::open(Path::new(model)).unwrap()
}

/// A prefill and then single tokens, each with its position.
fn steps(tokens: &[Token]) -> impl Iterator<Item = (usize, &[Token])> {
    let (first, rest) = tokens.split_at(tokens.len() - DECODED);
    [(0, first)].into_iter().chain((first.len()..).zip(rest.chunks(1)))
}

/// The logits after each step of a prompt, with the `leading` layers on other devices.
fn run_on(
    file: &Gguf,
    leading: &[(BackendKind, usize)],
    last: BackendKind,
    length: usize,
) -> Result<Vec<f32>, ModelError> {
    let ends = Vec::from_iter(length - DECODED..=length);
    Ok(TestModel::load(file, leading, last, KvType::F16, length)?.logits_at(&ends)?.concat())
}

pub fn run(file: &Gguf, length: usize) -> Result<Vec<f32>, ModelError> {
    run_on(file, &[], cpu(1), length)
}

#[track_caller]
pub fn logits(model: &str) -> Vec<f32> {
    run(&open(model), TOKENS).unwrap()
}

/// The mean difference. The cases' logits have a standard deviation of about 2.
pub fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum::<f32>() / a.len() as f32
}

#[test]
fn every_yarn_key_changes_the_result_of_every_architecture() {
    let models: Vec<_> = cases().iter().map(|case| fixture(&case.model)).collect();
    let has_rope = |name: &&str| !name.starts_with("nemotron_h") && *name != "granitehybrid";
    // These give no logits. The tests of embeddings do the same for them.
    let embeds = |name: &&str| ["bert", "nomic-bert", "gemma-embedding"].contains(name);
    for architecture in architectures().filter(has_rope).filter(|name| !embeds(name)) {
        let is_one =
            |model: &&String| open(model).metadata().string("general.architecture").unwrap() == Some(architecture);
        // Of Gemma 4's 256 pairs, rounding the ramp by one is too little to see.
        let narrow = models.iter().filter(|model| model.ends_with("gemma4-odd.gguf"));
        let model =
            narrow.chain(&models).find(is_one).unwrap_or_else(|| panic!("{architecture} needs a reference case"));
        let key = |name: &str| format!("{architecture}.rope.scaling.{name}");
        let yarn = rewrite(model, |file| {
            for old in open(model).metadata().keys().filter(|old| old.starts_with(&key(""))) {
                file.remove(old);
            }
            file.remove_tensor("rope_factors_long.weight").remove_tensor("rope_factors_short.weight");
            file.set(&key("type"), "yarn").set(&key("factor"), 8f32).set(&key("original_context_length"), 1024u32)
        });
        let usual = logits(&yarn);
        let linear = rewrite(&yarn, |file| file.set(&key("type"), "linear").remove(&key("original_context_length")));
        let unscaled = rewrite(&linear, |file| file.set(&key("type"), "none").remove(&key("factor")));
        assert!([linear, unscaled].iter().all(|other| distance(&usual, &logits(other)) > 0.01), "{architecture}");
        for (name, value) in [
            ("factor", candor_models::gguf::Value::from(2f32)),
            ("original_context_length", 4096u32.into()),
            ("attn_factor", 1.5f32.into()),
            ("yarn_attn_factor", 1.6f32.into()),
            ("yarn_beta_fast", 4f32.into()),
            ("yarn_beta_slow", 8f32.into()),
            ("yarn_ext_factor", 0.5f32.into()),
            ("yarn_log_multiplier", 0.3f32.into()),
            ("yarn_truncate", (architecture == "gpt-oss").into()),
        ] {
            let change = distance(&usual, &logits(&rewrite(&yarn, |file| file.set(&key(name), value))));
            assert!(change > 0.01, "{} changes the logits by only {change}", key(name));
        }
    }
}

#[test]
fn layers_may_be_split_between_devices() {
    for (name, leading) in [
        ("laguna-xs.gguf", vec![(cpu(1), 1), (cpu(1), 2)]),
        ("gemma3.gguf", vec![(cpu(1), 5)]),
        ("deepseek-v3.gguf", vec![(cpu(1), 1)]),
        ("deepseek4.gguf", vec![(cpu(1), 2)]),
        ("qwen3next.gguf", vec![(cpu(1), 1), (cpu(1), 2)]),
        ("gemma4-edge.gguf", vec![(cpu(1), 1)]),
    ] {
        assert_eq!(run_on(&open(&fixture(name)), &leading, cpu(1), TOKENS).unwrap(), logits(&fixture(name)), "{name}");
    }
    let [mixed, whole] = [&[(BackendKind::Reference, 1)][..], &[]]
        .map(|leading| run_on(&open(BYTE_MODEL), leading, cpu(1), 40).unwrap());
    assert!(distance(&mixed, &whole) < 0.01);
}

/// Two layers that see `WINDOW` tokens reach back twice that, less one. RoPE depends only on distances, so a long
/// prompt must score as its last such stretch does alone.
#[test]
fn every_layer_may_slide() {
    const WINDOW: usize = 4;
    let model = rewrite(BYTE_MODEL, |file| file.set("llama.attention.sliding_window", WINDOW as u32));
    assert_eq!(candor_json(&["plan", "--model", &model], b"")["kv"]["bytes_per_token"], 0);
    let (server, tokens) = (Server::start(&model, &[]), prompt(4000));
    let best = |prompt: &[Token]| {
        let reply = server.complete(prompt, json!({"logprobs": 1})).ok();
        reply["choices"][0]["logprobs"]["token_logprobs"][0].as_f64().unwrap() as f32
    };
    let scores = |last: usize| [100, 513, 1000, 2049, 3000, 4000].map(|end| best(&tokens[end - last.min(end)..end]));
    let [reach, short] = [1, 2].map(|less| distance(&scores(tokens.len()), &scores(2 * WINDOW - less)));
    assert!(reach < 0.002 && short > 0.01, "{reach} {short}");
}

#[test]
fn a_quantized_llama_agrees_with_candles() {
    const WIDTH: usize = 256;
    const LENGTH: usize = 64;
    let mut rng = SynthRng(1);
    let model = rewrite(BYTE_MODEL, |file| {
        for tensor in open(BYTE_MODEL).tensors() {
            let stem = tensor.name.rsplit('.').nth(1).unwrap();
            let (format, dims) = match stem {
                "token_embd" | "output" => (Format::Q6_K, vec![WIDTH, tensor.dims[1]]),
                "attn_q" | "ffn_gate" => (Format::Q4_K, vec![WIDTH, WIDTH]),
                "attn_k" => (Format::Q8_0, vec![WIDTH, WIDTH / 2]),
                "attn_v" => (Format::Q5_K, vec![WIDTH, WIDTH / 2]),
                "attn_output" => (Format::Q4_0, vec![WIDTH, WIDTH]),
                "ffn_up" => (Format::Q3_K, vec![WIDTH, WIDTH]),
                "ffn_down" => (Format::Q5_1, vec![WIDTH, WIDTH]),
                _ => (Format::F32, vec![WIDTH]),
            };
            let size = if dims.len() == 1 { 1.0 } else { (WIDTH as f32).powf(-0.5) };
            file.set_tensor(&tensor.name, &dims, format as u32, rng.blocks(format, dims.iter().product(), size));
        }
        file.set("llama.embedding_length", WIDTH as u32).set("llama.attention.head_count_kv", 2u32)
    });

    let (device, mut reader) = (candle_core::Device::Cpu, File::open(&*model).unwrap());
    let mut candle = ModelWeights::from_gguf(Content::read(&mut reader).unwrap(), &mut reader, &device).unwrap();
    let mut step = |start, tokens| {
        let tokens = candle_core::Tensor::new(tokens, &device)?.unsqueeze(0)?;
        candle.forward(&tokens, start)?.flatten_all()?.to_vec1::<f32>()
    };
    let tokens = prompt(LENGTH);
    let theirs: Vec<_> = steps(&tokens).flat_map(|(start, tokens)| step(start, tokens).unwrap()).collect();

    // Both round activations to eight bits, each in its own way, so the unrounded back end is the yardstick.
    let exact = |model: &str| run_on(&open(model), &[], BackendKind::Reference, LENGTH).unwrap();
    let (expected, ours) = (exact(&model), run(&open(&model), LENGTH).unwrap());
    let mistaken = exact(&rewrite(&model, |file| file.set("llama.rope.freq_base", 5e5f32)));
    let [ours, theirs, mistaken] = [ours, theirs, mistaken].map(|logits| distance(&logits, &expected));
    println!("candor is off by {ours:.4}, candle by {theirs:.4}, and a wrong RoPE base by {mistaken:.4}");
    assert!(ours.max(theirs) < 0.05 && mistaken > 0.5);
}
