//! Serving with experts on the host, a card's margin, and the log of a card that goes unused.

use serde_json::json;

use super::{MIB, MISCOUNT, Trace, plan, quantized, scores, serve, vast};
use crate::decoder::{distance, prompt};
use crate::experts::{logged, with_large_experts};
use crate::harness::{BYTE_MODEL, Server, fixture, number, used_bytes};

/// The fewest tokens in a batch whose experts are streamed, as the plan states it.
fn streaming_rows(server: &Server) -> usize {
    let log = server.log();
    log.split_once("for batches of ").and_then(|(_, rest)| rest.split(' ').next()?.parse().ok()).expect(&log)
}

#[test]
#[ignore = "slow"]
fn experts_on_the_host_give_the_result_of_the_cpu() {
    // Plain experts, ones with biases, and ones beside a shared expert and a dense layer.
    for (name, flags) in [
        ("qwen3moe.gguf", "--cpu-moe"),
        ("qwen3moe.gguf", "--cpu-moe --gpu-layers 1"),
        ("gpt-oss.gguf", "-ngl 99 --n-cpu-moe 1"),
        ("gpt-oss.gguf", r"-ot blk\.1\.ffn_(up|down)_exps=CPU"),
        ("deepseek-v3.gguf", "-ot exps=CPU"),
    ] {
        let (model, flags) = (fixture(name), format!("--device cuda --ctx 2048 {flags}"));
        let split = serve("", &model, &flags.split(' ').collect::<Vec<_>>());
        let (host, cpu) = (&split.get("/v1/context").ok()["devices"][1], Server::start(&model, &["--ctx", "2048"]));
        let beside_layers = |layer| !host["layers"].as_array().unwrap().contains(layer);
        assert!(host["experts"].as_array().unwrap().iter().any(beside_layers), "{name} {flags}: {host}");
        for tokens in [prompt(6), prompt(streaming_rows(&split) + 20)] {
            let error = distance(&scores(&split, &tokens), &scores(&cpu, &tokens));
            assert!(error < 0.01, "{name} {flags}, {} tokens: {error}", tokens.len());
        }
    }
}

#[test]
#[ignore = "slow"]
fn experts_cross_to_the_card_for_a_long_prompt_and_not_for_a_reply() {
    let ((model, layer_bytes), trace) = (with_large_experts(2, 512), Trace::new());
    let server = serve(&trace.setting(), &model, &["--device", "cuda", "--ctx", "2048", "--cpu-moe"]);
    let uploaded = |tokens, max_tokens: usize| {
        trace.take();
        server.complete(prompt(tokens), json!({"max_tokens": max_tokens, "ignore_eos": true})).ok();
        trace.take().iter().filter_map(|line| line.strip_prefix("uploaded ")?.parse::<u64>().ok()).sum::<u64>()
    };
    let (reply, long) = (uploaded(2, 20), uploaded(streaming_rows(&server) + 20, 1));
    assert!(reply < layer_bytes / 16 && long > layer_bytes / 2, "{reply} and {long} of {layer_bytes}");
}

#[test]
#[ignore = "slow"]
fn a_card_that_is_too_small_for_the_experts_keeps_the_window_and_the_layers() {
    let (model, flags) = (with_large_experts(8, 512).0, ["--device", "cuda", "--ctx", "max", "--parallel", "1"]);
    let roomy = serve("", &model, &[&flags[..], &["--n-cpu-moe", "5"]].concat()).get("/v1/context").ok();
    let mib = used_bytes(&roomy["devices"][0]).div_ceil(MIB);

    let server = serve(&format!("MIB={mib}"), &model, &flags);
    let host = &server.get("/v1/context").ok()["devices"][1];
    let moved = host["experts"].as_array().unwrap().len();
    assert!(host["layers"] == json!([]) && (5..8).contains(&moved), "{host}");
    let reply = server.complete(prompt(100), json!({"max_tokens": 4, "ignore_eos": true})).ok();
    assert_eq!(reply["usage"]["total_tokens"], 104);
}

#[test]
#[ignore = "slow"]
fn a_card_that_drives_a_desktop_keeps_a_larger_margin() {
    let model = vast();
    let [alone, display, shared] =
        ["", "DISPLAY=1", "OTHERS_MIB=4096"].map(|sign| plan(&format!("MIB=16384 {sign}"), &model, &[]));
    assert_eq!(
        [&alone, &display, &shared].map(|plan| number(&plan["devices"][0]["margin_bytes"]) / MIB),
        [96, 512, 1024]
    );
    let lost = (number(&alone["window"]) - number(&display["window"])) * 2048;
    assert!((410 * MIB..=417 * MIB).contains(&lost), "{lost}");
    let log = serve("DISPLAY=1", BYTE_MODEL, &[]).log();
    assert!(log.contains("cuda0: a margin of 512.0 MiB stays free, because it drives a display"), "{log}");

    let window = |others| number(&plan(&format!("MIB=16384 OTHERS_MIB={others}"), &model, &[])["window"]);
    let windows = [4096, 2048, 1024, 600, 300, 0].map(window);
    assert!(windows.is_sorted(), "{windows:?}");
}

#[test]
#[ignore = "slow"]
fn a_card_that_goes_unused_is_a_warning_unless_that_was_asked_for() {
    let model = quantized();
    for (settings, flags, level, cause) in [
        ("CAPABILITY=70", &[][..], "WARN", "too old"),
        ("DRIVER=11080", &[], "WARN", "CUDA 11.8"),
        (MISCOUNT, &[], "WARN", "candor check-gpu"),
        ("CAPABILITY=70", &["--device", "cpu"], "INFO", "--device cpu"),
        ("CAPABILITY=70", &["--gpu-layers", "0"], "INFO", "--gpu-layers 0"),
    ] {
        let log = serve(settings, &model, flags).log();
        let line = log.lines().find(|line| line.contains("on the CPU (")).expect(&log);
        assert!(logged(line, level, cause), "{settings}: {line}");
    }
}
