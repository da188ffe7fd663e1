//! `candor inspect` on files that candor can run, files that it cannot, and things that are not models.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{BYTE_MODEL, CHAT_MODEL, TempFile, candor, candor_json, fixture, refusal, rewrite};

fn text(path: &str) -> String {
    let output = candor(&["inspect", path], b"");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_pipe_and_every_shard_show_the_first_shards_keys() {
    let shard = |number| fixture(&format!("laguna-s-0000{number}-of-00003.gguf"));
    let first = candor_json(&["inspect", &shard(1)], b"");
    assert_eq!(first["metadata"]["laguna.context_length"], 262144);
    assert_eq!(first["metadata"]["laguna.attention.head_count"], json!([2, 3, 3, 3, 2]));
    assert_eq!(first["metadata"]["tokenizer.ggml.tokens"], json!({"length": 288}));
    assert_eq!(first["warnings"], json!([]));
    assert_eq!(candor_json(&["inspect", &shard(3)], b""), first);
    assert_eq!(candor_json(&["inspect", "-"], &fs::read(shard(1)).unwrap())["metadata"], first["metadata"]);
    assert!(refusal(&["inspect", "-"], &fs::read(shard(2)).unwrap()).contains("-00001-of-00003.gguf"));
}

#[test]
fn the_context_keys_are_shown_and_explained() {
    let shown = text(&fixture("qwen2-yarn.gguf"));
    for phrase in ["qwen2.context_length", "qwen2.rope.scaling.factor", "8 x 512 = 4096"] {
        assert!(shown.contains(phrase), "{shown}");
    }
    assert!(!shown.contains("feed_forward_length"));
    assert!(text(BYTE_MODEL).contains("model card"));
}

#[test]
fn unknown_architectures_and_tensor_types_are_no_obstacle() {
    let model = rewrite(BYTE_MODEL, |file| {
        file.set("general.architecture", "novel").set("novel.context_length", 777u64).set("general.name", "\x1b[2J");
        file.set_tensor("odd", &[8], 99, vec![0; 8])
    });
    let shown = text(&model);
    assert!(shown.contains("777 tokens") && shown.contains("1 unknown type 99") && !shown.contains('\x1b'), "{shown}");
}

#[test]
fn a_whole_header_is_shown_with_a_warning_when_the_weights_are_cut_off() {
    let shown = text(&TempFile::new("cut.gguf", &fs::read(BYTE_MODEL).unwrap()[..20_000]));
    assert!(shown.contains("llama.context_length") && shown.contains("truncated"), "{shown}");
}

#[test]
fn the_ways_of_not_being_a_model_are_told_apart() {
    assert!(refusal(&["inspect", "absent.gguf"], b"").contains("absent.gguf: no such file"));
    let cases: [(&[u8], &str); 4] = [
        (b"{\"json\": true}", "not a GGUF"),
        (&fs::read(BYTE_MODEL).unwrap()[..900], "truncated"),
        (b"GGUF\0\0\0\x03", "big-endian"),
        (b"GGUF\x01\0\0\0", "version 1"),
    ];
    for (bytes, phrase) in cases {
        assert!(refusal(&["inspect", "-"], bytes).contains(phrase), "{phrase}");
        assert!(refusal(&["inspect", &TempFile::new("m.gguf", bytes)], b"").contains(phrase), "{phrase}");
    }
}

#[test]
fn one_of_several_files_that_cannot_be_read_does_not_stop_the_others() {
    let output = candor(&["inspect", "--json", "absent.gguf", BYTE_MODEL], b"");
    let both: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(both[0]["error"]["message"].is_string() && !output.status.success(), "{both}");
    assert_eq!(both[1], candor_json(&["inspect", BYTE_MODEL], b""));
}

/// The settings on which a file and a configuration differ.
fn differences(model: &str, config: Value) -> Vec<String> {
    let config = TempFile::new("config.json", format!("\u{feff}{config}"));
    let verdict = candor_json(&["inspect", &fixture(model), "--config", &config], b"")["config"].take();
    let differing = verdict["settings"].as_array().unwrap().iter().filter(|setting| setting["agrees"] == false);
    let names = Vec::from_iter(differing.map(|setting| setting["setting"].as_str().unwrap().to_owned()));
    assert_eq!(verdict["agrees"], names.is_empty());
    names
}

#[test]
fn a_file_is_compared_with_what_its_configuration_means() {
    let yarn = json!({"type": "yarn", "factor": 8, "original_max_position_embeddings": 512});
    let with = |name: &str, value: Value| {
        let mut scaling = yarn.clone();
        scaling[name] = value;
        differences(
            "qwen2-yarn.gguf",
            json!({"max_position_embeddings": 4096, "rope_theta": 1e6, "rope_scaling": scaling}),
        )
    };
    assert_eq!(with("beta_fast", json!(32)), [""; 0]);
    assert_eq!(with("beta_fast", json!(64)), ["beta_fast"]);
    assert_eq!(with("attention_factor", json!(1)), ["attention_factor"]);
    assert_eq!(with("type", json!("dynamic")), ["rope_type"]);

    let before_scaling = json!({"text_config": {"max_position_embeddings": 512, "rope_parameters": yarn}});
    assert_eq!(differences("qwen2-yarn.gguf", before_scaling), [""; 0]);
    let plain = json!({"max_position_embeddings": 512, "rope_theta": 12345});
    assert_eq!(differences("qwen2-yarn.gguf", plain), ["max_position_embeddings", "rope_theta", "rope_type"]);
    let sliding = json!({"max_position_embeddings": 4096, "sliding_window": 64, "partial_rotary_factor": 0.5});
    assert_eq!(differences("llama2.gguf", sliding), ["rotated dimensions", "sliding_window"]);
    let llama3 = json!({"max_position_embeddings": 4096, "rope_scaling": {"rope_type": "llama3", "factor": 8}});
    assert_eq!(differences("llama2.gguf", llama3), ["rope_type"]);
}

#[test]
fn a_configuration_may_be_on_the_hub_and_must_be_one() {
    assert_eq!(candor_json(&["inspect", CHAT_MODEL, "--config", CHAT_MODEL], b"")["config"]["agrees"], true);
    for (contents, cause) in
        [("{}", "no max_position_embeddings"), ("<html>", "not JSON"), (r#"{"rope_theta": "1e6"}"#, "must be a number")]
    {
        assert!(refusal(&["inspect", BYTE_MODEL, "--config", &TempFile::new("c.json", contents)], b"").contains(cause));
    }
}

#[test]
fn what_only_some_families_scale_is_compared() {
    let of = |model: &str, scaling: Value| {
        differences(model, json!({"max_position_embeddings": 1, "rope_scaling": scaling}))
    };
    let has = |names: Vec<String>, part: &str| names.iter().any(|name| name.contains(part));
    for (beta, differs) in [(0.1, false), (0.0, true)] {
        assert_eq!(has(of("mistral3.gguf", json!({"llama_4_scaling_beta": beta})), "beta"), differs);
    }
    for (weight, differs) in [(1, false), (0, true)] {
        let yarn = json!({"type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": weight});
        assert_eq!(has(of("deepseek-v3.gguf", yarn), "logits"), differs);
    }
}
