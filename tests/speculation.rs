//! Drafts change the steps that a reply takes, and nothing else.

use std::fs;
use std::path::Path;

use candor_kernels::{Chunk, KvType, Limits, PageId};
use candor_models::gguf::Gguf;
use candor_models::{LoadedStage, Model, RopeOverrides, Spec, Token};
use serde_json::{Value, json};

use crate::harness::{BYTE_MODEL, Server, TempFile, candor_json, fixture, number, refusal, rewrite, scripted, user};
use crate::in_process::{BackendKind, cpu};

const OFF: [&str; 2] = ["--spec-type", "none"];
pub const ALWAYS_THREE: [&str; 4] = ["--spec-draft-n-min", "3", "--spec-draft-n-max", "3"];

/// A trained model with a prediction layer, and what PyTorch computes for it.
pub fn trained(name: &str) -> (String, Value) {
    let path = |extension| format!("{}/tests/reference/prediction/{name}.{extension}", env!("CARGO_MANIFEST_DIR"));
    (path("gguf"), serde_json::from_slice(&fs::read(path("json")).unwrap()).unwrap())
}

pub fn drafts(reply: &Value) -> [u64; 2] {
    ["draft_n", "draft_n_accepted"].map(|name| number(&reply["timings"][name]))
}

/// Its layers alone, and its prediction layer alone, as llama.cpp's converter parts them.
fn parted(model: &str) -> [TempFile; 2] {
    let names =
        Vec::from_iter(Gguf::open(Path::new(model)).unwrap().tensors().iter().map(|tensor| tensor.name.clone()));
    [&["blk.2."][..], &["blk.0.", "blk.1."]].map(|layers| {
        let left_out = names.iter().filter(|name| layers.iter().any(|layer| name.starts_with(layer)));
        rewrite(model, |file| left_out.fold(file, |file, name| file.remove_tensor(name)))
    })
}

#[test]
fn every_kind_of_layer_gives_the_reply_of_plain_decoding() {
    let schema = json!({"type": "array", "items": {"type": "integer"}, "minItems": 30});
    let requests = [
        json!({"n": 2}),
        json!({"temperature": 0.9, "seed": 5, "repeat_penalty": 1.3, "dry_multiplier": 0.8, "n": 3}),
        json!({"json_schema": schema, "temperature": 0.2, "seed": 1}),
    ];
    for name in ["gemma4-edge", "deepseek-v3", "deepseek4", "qwen35-odd", "nemotron-h", "lfm2"] {
        let (model, window) = (fixture(&format!("{name}.gguf")), ["--ctx", "512"]);
        let plain = Server::start(&model, &[window, OFF].concat());
        let drafting = |draft: &str| Server::start(&model, &[&window[..], &["-md", draft], &ALWAYS_THREE].concat());
        let (twin, other) = (drafting(&model), drafting(&fixture("granite-hybrid.gguf")));
        for (nth, mut fields) in requests.clone().into_iter().enumerate() {
            (fields["max_tokens"], fields["logprobs"], fields["top_logprobs"]) = (70.into(), true.into(), 2.into());
            let [expected, same, different] =
                [&plain, &twin, &other].map(|server| server.chat([user(&"abc ".repeat(25))], fields.clone()).ok());
            assert!(
                same["choices"] == expected["choices"] && different["choices"] == expected["choices"],
                "{name} {fields}"
            );
            assert!(drafts(&expected) == [0, 0] && drafts(&different)[0] > 0, "{name} {fields}");
            // A greedy twin is right unless the reply ends.
            assert!(nth > 0 || drafts(&same)[1] + 3 >= drafts(&same)[0], "{name}: {}", same["timings"]);
        }
    }
}

#[test]
fn lookup_is_on_by_default_and_is_counted() {
    let pieces = Vec::from_iter((0..24).map(|nth| format!("w{nth} ")));
    let model = scripted(&Vec::from_iter(pieces.iter().map(String::as_bytes)));
    let (server, prompt) = (Server::start(&model, &[]), Vec::from_iter((260..284).chain([65])));
    let reply = server.complete(prompt.clone(), json!({"max_tokens": 100})).ok();
    assert_eq!(reply["choices"][0]["text"], pieces.concat());
    let [all, accepted] = drafts(&reply);
    assert!((8..=all).contains(&accepted), "{accepted} of {all}");
    assert_eq!(server.metric("llamacpp:spec_decode_num_accepted_tokens_total"), accepted as f64);
    server.wait_for_log(&format!("({accepted:5} accepted / {all:5} generated)"));
    for flags in [OFF, ["--spec-type", "draft-mtp"], ["--draft-max", "0"]] {
        assert_eq!(
            drafts(&Server::start(&model, &flags).complete(prompt.clone(), json!({})).ok()),
            [0, 0],
            "{flags:?}"
        );
    }
}

#[test]
fn what_a_grammar_forces_is_drafted() {
    let text = "Only the grammar knows how this is to go on";
    let fields = json!({"grammar": format!("root ::= [0-9] \"{text}\" [0-9]"), "max_tokens": 100});
    let reply = Server::start(BYTE_MODEL, &ALWAYS_THREE).complete("#", fields).ok();
    assert_eq!(&reply["choices"][0]["text"].as_str().unwrap()[1..=text.len()], text);
    assert!(drafts(&reply)[1] >= 3 * (text.len() as u64 / 4), "{}", reply["timings"]);
}

#[test]
fn a_draft_model_is_planned_for_and_has_the_models_vocabulary() {
    let draft = fixture("qwen3moe.gguf");
    let plan = |flags: &[&str]| candor_json(&[&["plan", "--device", "cpu", "-m", BYTE_MODEL], flags].concat(), b"");
    let (alone, both, own) = (plan(&[]), plan(&["-md", &draft]), plan(&["-m", &draft, "--ctx", "4096"]));
    for pointer in ["/devices/0/weights_bytes", "/devices/0/kv_bytes", "/kv/bytes_per_token"] {
        let [alone, both, own] = [&alone, &both, &own].map(|plan| number(plan.pointer(pointer).unwrap()));
        assert_eq!(both, alone + own, "{pointer}");
    }
    assert_eq!((&alone["draft"], &both["draft"]["file"]), (&Value::Null, &json!("qwen3moe.gguf")));
    assert_eq!(plan(&["-md", &draft, "--spec-type", "none"])["kv"], alone["kv"]);

    let pieces = Vec::from_iter((0..24).map(|nth| format!("w{nth} ")));
    let [ours, theirs] = [0, 1].map(|skip| scripted(&Vec::from_iter(pieces.iter().skip(skip).map(String::as_bytes))));
    let message = refusal(&["plan", "-m", &ours, "-md", &theirs], b"");
    assert!(message.contains("its vocabulary is not the model's") && message.contains("token 260"), "{message}");
}

#[test]
fn the_remedy_of_no_draft_gives_the_window_that_it_names() {
    let model = fixture("qwen3moe.gguf");
    let flags = ["plan", "--device", "cpu", "-m", &model, "-md", &model, "--assume-memory", "90MiB"];
    let (with, without) = (candor_json(&flags, b""), candor_json(&[&flags[..], &OFF].concat(), b""));
    let remedy = format!("--spec-type none would give a window of {}", without["window"]);
    assert!(with["remedies"].as_array().unwrap().contains(&json!(remedy)), "{remedy}: {}", with["remedies"]);
}

#[test]
fn a_prediction_layer_computes_what_pytorch_does() {
    for (name, kind) in [("qwen35", cpu(2)), ("qwen35", BackendKind::Reference), ("glm4moe", cpu(1))] {
        let (path, expected) = trained(name);
        let (file, rope) = (Gguf::open(Path::new(&path)).unwrap(), RopeOverrides::default());
        let mut spec = Spec::read(&file, &rope).unwrap();
        spec.add_prediction_layer(&file, &rope).unwrap();
        let tokens: Vec<Token> = serde_json::from_value(expected["tokens"].clone()).unwrap();
        let (count, width, vocab) = (tokens.len(), spec.hidden_size(), spec.vocab());
        let limits = Limits { batch_tokens: count, logit_rows: count, sequences: 1, snapshots: 1, draft_tokens: 0 };
        let stage = LoadedStage::new(&spec, 0..2, |needs| kind.open(needs, KvType::F16, limits, &[2])).unwrap();
        let (mut model, block_tables) = (Model::new(spec, vec![stage]).unwrap(), &[vec![PageId(1), PageId(0)]]);
        let chunks = [Chunk { sequence: 0, tokens: &tokens, start: 0, block_tables, outputs: count, drafts: 0 }];
        model.forward(&chunks).unwrap();
        let before = [&vec![0.0; width], &*model.hidden_states(0..count - 1).unwrap()].concat();
        model.draft().unwrap().forward(&chunks, &before).unwrap();
        let expected: Vec<Vec<f32>> = serde_json::from_value(expected["letter_logprobs"].clone()).unwrap();
        for (row, expected) in model.draft().unwrap().logits(0..count).unwrap().chunks(vocab).zip(expected) {
            let mass = row.iter().map(|logit| logit.exp()).sum::<f32>().ln();
            let mut letters = row[usize::from(b'a')..].iter().zip(&expected);
            assert!(letters.all(|(logit, expected)| (logit - mass - expected).abs() < 0.02), "{name}: {expected:?}");
        }
    }
}

/// Asserts that a server drafts and accepts as many tokens as PyTorch does with the same layer.
pub fn assert_drafts_as_expected(server: &Server, expected: &Value, replies: usize) {
    for case in &expected["replies"].as_array().unwrap()[..replies] {
        let greedy: Vec<u8> = serde_json::from_value(case["greedy"].clone()).unwrap();
        let reply =
            server.complete(case["prompt"].clone(), json!({"max_tokens": greedy.len(), "cache_prompt": false})).ok();
        assert_eq!(reply["choices"][0]["text"], String::from_utf8(greedy).unwrap());
        assert_eq!(drafts(&reply), [number(&case["drafts"]), number(&case["accepted"])], "{case}");
    }
}

#[test]
fn a_prediction_layer_is_found_in_the_file_or_beside_it_or_where_it_is_named() {
    for name in ["qwen35", "glm4moe"] {
        let (model, expected) = trained(name);
        assert_drafts_as_expected(&Server::start(&model, &ALWAYS_THREE), &expected, 12);

        let [trunk, layer] = parted(&model);
        assert_eq!(candor_json(&["plan", "-m", &trunk], b"")["draft"], Value::Null);
        assert_drafts_as_expected(
            &Server::start(&trunk, &[&["-md", &layer], &ALWAYS_THREE[..]].concat()),
            &expected,
            2,
        );
        let beside = |name: &str| Path::new(&*trunk).with_file_name(name).display().to_string();
        fs::copy(&*trunk, beside("Tiny-UD-Q4_K_XL.gguf")).unwrap();
        fs::copy(&*layer, beside("mtp-Tiny-Q8_0.gguf")).unwrap();
        assert_drafts_as_expected(&Server::start(&beside("Tiny-UD-Q4_K_XL.gguf"), &ALWAYS_THREE), &expected, 2);
        assert_eq!(candor_json(&["plan", "-m", &trunk], b"")["draft"], Value::Null, "that one is named otherwise");
        assert!(refusal(&["plan", "-m", &layer], b"").contains("give this file to -md"));
        Server::start(BYTE_MODEL, &["-md", &layer]).wait_for_log("use the mtp- file that was made with");
    }
}

#[test]
fn a_model_whose_prediction_layer_is_damaged_is_served_without_it() {
    let (model, expected) = trained("qwen35");
    let damaged = rewrite(&model, |file| file.remove_tensor("blk.2.attn_k_norm.weight"));
    let server = Server::start(&damaged, &[]);
    server.wait_for_log("drafting without the prediction layer");
    server.complete(expected["tokens"].clone(), json!({"max_tokens": 9})).ok();
}

#[test]
fn a_prediction_layer_gives_way_to_a_window_and_its_experts_go_with_the_last_layers() {
    let model = trained("glm4moe").0;
    let plan = |flags: &[&str]| candor_json(&[&["plan", "-m", &model], flags].concat(), b"");
    let tight = ["--device", "cpu", "-c", "131072", "--assume-memory", "250MiB"];
    assert_eq!((&plan(&tight)["window"], &plan(&tight)["draft"]), (&json!(131072), &Value::Null));
    let asked = refusal(&[&["plan", "-m", &model, "--spec-type", "draft-mtp"], &tight[..]].concat(), b"");
    assert!(asked.contains("--spec-type none would give a window of 131072"), "{asked}");

    let card = ["--device", "cuda", "-c", "4096", "--assume-memory", "8GiB", "--cpu-moe"];
    let [with, without] =
        [&[][..], &OFF].map(|flags| number(&plan(&[&card[..], flags].concat())["devices"][1]["weights_bytes"]));
    assert!(with >= without + (96 << 10), "{with} {without}");
}

#[test]
fn a_grammar_that_forces_megabytes_is_scouted_within_the_memory_limit() {
    let server = Server::start(BYTE_MODEL, &["--ctx", "512", "--memory-limit", "100MiB"]);
    let grammar = "root ::= b{1000}\nb ::= a{1000}\na ::= \"hello world hello wo\"";
    let reply = server.complete("#", json!({"grammar": grammar, "max_tokens": 60})).ok();
    assert_eq!(reply["choices"][0]["text"], "hello world hello wo".repeat(3));
    #[cfg(target_os = "linux")]
    {
        let status = fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
        let peak = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok());
        assert!(peak.unwrap() < 100 << 10, "{peak:?}");
    }
}
