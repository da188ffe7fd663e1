//! `candor inspect` on files that candor can run, files that it cannot, and things that are not models.

use std::fs;

use serde_json::json;

use crate::harness::{BYTE_MODEL, TempFile, candor, candor_json, fixture, refusal, rewrite};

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
