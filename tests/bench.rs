//! `candor bench` measures what it is asked to, or says why it cannot.

use serde_json::Value;

use crate::harness::{BYTE_MODEL, TempFile, candor, candor_json, fixture, refusal};

/// The work, depth and streams of each line.
fn measured(model: &str, flags: &[&str]) -> Vec<String> {
    let usual = ["bench", "--model", model, "--json", "--threads", "1", "--rounds", "1", "--decode", "3"];
    let output = candor(&[&usual, flags].concat(), b"");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let lines = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>().map(Result::unwrap);
    lines
        .inspect(|line| assert!(line["tokens_per_second"].as_f64().unwrap() > 0.0))
        .map(|line| format!("{} {} {}", line["work"].as_str().unwrap(), line["depth"], line["streams"]))
        .collect()
}

#[test]
fn every_depth_is_measured_alone_and_in_streams() {
    let flags = ["--depths", "1500,7", "--parallel", "40", "--kv-type", "q8_0", "--ctx", "4k"];
    assert_eq!(
        measured(&fixture("gpt-oss.gguf"), &flags),
        ["prefill 7 1", "decode 7 1", "decode 7 40", "prefill 1500 1", "decode 1500 1", "decode 1500 40"]
    );
}

#[test]
fn a_depth_past_the_window_is_refused_if_asked_for() {
    assert_eq!(measured(BYTE_MODEL, &["--parallel", "1"]), ["prefill 0 1", "decode 0 1"]);
    assert!(refusal(&["bench", "--model", BYTE_MODEL, "--depths", "4k"], b"").contains("room for 4096"));
}

#[test]
fn synth_writes_a_model_of_the_real_size_and_overwrites_nothing() {
    let taken = TempFile::new("model", "precious");
    assert!(refusal(&["synth", "qwen3-0.6b", "Q4_0", &taken], b"").contains("exists"));
    assert_eq!(std::fs::read(&*taken).unwrap(), b"precious");

    let model = format!("{}.gguf", &*taken);
    assert!(candor(&["synth", "qwen3-0.6b", "q4_0", &model], b"").status.success());
    let plan = candor_json(&["plan", "--model", &model], b"");
    // 28 layers, each with 8 keys and 8 values of 128 halves.
    assert_eq!([&plan["trained"], &plan["kv"]["bytes_per_token"]], [40960, 28 * 16 * 128 * 2]);
}

#[test]
fn synth_writes_the_hybrids_caches() {
    // Six layers of two heads of 256, and three of one of 512.
    for (shape, bytes_per_token, state_bytes) in [("qwen35-0.8b", 12288, 20_201_472), ("gemma4-e2b", 6144, 0)] {
        let folder = TempFile::new("taken", "");
        let model = format!("{}.gguf", &*folder);
        assert!(candor(&["synth", shape, "q4_0", &model], b"").status.success());
        let kv = &candor_json(&["plan", "--model", &model], b"")["kv"];
        assert_eq!([&kv["bytes_per_token"], &kv["state_bytes"]], [bytes_per_token, state_bytes]);
    }
}

#[test]
fn each_line_says_what_ran_and_how_the_rounds_differed() {
    let flags = "--json --threads 1 --rounds 3 --prefill 8 --decode 2 --depths 0 --kv-type q8_0";
    let output = candor(&Vec::from_iter(["bench", "-m", BYTE_MODEL].into_iter().chain(flags.split(' '))), b"");
    let line: Value = serde_json::from_str(str::from_utf8(&output.stdout).unwrap().lines().last().unwrap()).unwrap();
    assert_eq!([&line["version"], &line["device"], &line["kv_type"]], [env!("CARGO_PKG_VERSION"), "cpu", "q8_0"]);
    assert!(line["threads"] == 1 && line["model"]["formats"][0] == "F16", "{line}");
    let mut rounds: Vec<f64> = serde_json::from_value(line["spread"]["rounds"].clone()).unwrap();
    rounds.sort_by(f64::total_cmp);
    assert_eq!([&line["spread"]["min"], &line["tokens_per_second"], &line["spread"]["max"]][..], rounds[..]);
}
