//! How work reaches a card: in how few launches, as graphs, through cuBLAS, and what happens when those fail.

use std::fs;
use std::os::unix::fs::symlink;

use candor_kernels::cuda::FEW_ROWS;
use candor_kernels::{Format, SynthRng};
use serde_json::json;
use tempfile::TempDir;

use super::{Trace, count, double, on_cpu, on_double, quantized, scores, serve};
use crate::decoder::{distance, open, prompt};
use crate::experts::logged;
use crate::harness::{BYTE_MODEL, Server, TempFile, fixture, rewrite};

/// A reference model with as many layers as a real one. As in a Q4_K_M file, every other layer has its values and its
/// down matrices in another format than the rest.
fn deepened(name: &str, architecture: &str, layers: usize) -> TempFile {
    let (small, mut rng) = (open(&fixture(name)), SynthRng(1));
    rewrite(&fixture(name), |file| {
        for (layer, tensor) in (0..layers).flat_map(|layer| small.tensors().iter().map(move |tensor| (layer, tensor))) {
            let Some(part) = tensor.name.strip_prefix("blk.0.") else { continue };
            let finer = layer % 2 == 0 && (part.starts_with("attn_v") || part.starts_with("ffn_down"));
            let (format, type_id) = match tensor.dims.len() == 1 || part.starts_with("ffn_gate_inp") {
                true => (Format::F32, 0),
                false if finer => (Format::Q8_0, 8),
                false => (Format::Q4_0, 2),
            };
            let data = rng.blocks(format, tensor.dims.iter().product(), 0.05);
            file.set_tensor(&format!("blk.{layer}.{part}"), &tensor.dims, type_id, data);
        }
        file.set(&format!("{architecture}.block_count"), layers as u32)
            .set(&format!("{architecture}.context_length"), 64u32)
    })
}

#[test]
#[ignore = "slow"]
fn a_token_takes_few_launches() {
    // The depths of Llama-3-8B and of Qwen3-30B-A3B.
    for (name, architecture, layers, expected) in
        [("llama2.gguf", "llama", 32, 179), ("qwen3moe.gguf", "qwen3moe", 48, 363)]
    {
        let (model, trace) = (deepened(name, architecture, layers), Trace::new());
        let settings = format!("{} REFUSE=cuStreamBeginCapture CAPABILITY=86", trace.setting());
        let server = serve(&settings, &model, &["--device", "cuda", "--parallel", "1"]);
        // The first request fills the prefix cache for the others.
        let [_, one, two] = [1, 1, 2].map(|tokens| {
            trace.take();
            server.complete(prompt(2), json!({"max_tokens": tokens, "ignore_eos": true})).ok();
            trace.take().iter().filter(|line| !line.starts_with("uploaded")).count()
        });
        assert_eq!(two - one, expected, "{name}");
    }
}

#[test]
#[ignore = "slow"]
fn only_decodes_of_the_sizes_in_the_warm_up_become_graphs() {
    for (name, flags) in [("llama2.gguf", &[][..]), ("qwen3moe.gguf", &["--cpu-moe"])] {
        let trace = Trace::new();
        let flags = [flags, &["--device", "cuda", "--parallel", "10"]].concat();
        let server = &serve(&format!("{} DRIVER=12020", trace.setting()), &fixture(name), &flags);
        trace.take();
        server.complete(prompt(30), json!({"max_tokens": 40, "ignore_eos": true})).ok();
        let alone = trace.take();
        assert!(count(&alone, "graph launched") >= 39 && count(&alone, "attend_few") <= 3, "{alone:?}");
        // Short prompts and replies of many lengths, which make batches of many shapes.
        std::thread::scope(|scope| {
            for n in 1..=24 {
                scope.spawn(move || {
                    server.complete(prompt(1 + n % 9), json!({"max_tokens": n, "ignore_eos": true})).ok()
                });
            }
        });
        let (segments, together) = (count(&alone, "graph made"), trace.take());
        assert!(count(&together, "graph made") < FEW_ROWS * segments && count(&together, "allocated") == 0);
    }
}

#[test]
#[ignore = "slow"]
fn a_failure_of_graphs_or_of_cublas_costs_a_warning_and_no_result() {
    let (model, tokens) = (quantized(), prompt(200));
    let expected = on_cpu(&model, &tokens);
    for (call, absent, warning) in [
        ("cuStreamBeginCapture", "graph launched", "one by one"),
        ("cuStreamEndCapture", "graph launched", "one by one"),
        ("cuGraphInstantiate", "graph launched", "one by one"),
        ("cublasCreate", "cuBLAS", "own kernels"),
        ("cublasGemmEx", "cuBLAS", "own kernels"),
    ] {
        let trace = Trace::new();
        let server = serve(&format!("{} REFUSE={call}", trace.setting()), &model, &["--device", "cuda"]);
        assert!(distance(&scores(&server, &tokens), &expected) < 0.01, "{call}");
        let log = server.log();
        assert!(logged(&log, "WARN", call) && log.matches(warning).count() == 1, "{log}");
        assert_eq!(count(&trace.take(), absent), 0, "{call}");
    }
}

#[test]
#[ignore = "slow"]
fn the_driver_is_enough_and_only_a_cublas_that_it_can_run_is_used() {
    // The loader would find the real library, if this machine has it.
    if String::from_utf8_lossy(&fs::read("/etc/ld.so.cache").unwrap_or_default()).contains("libcublas.so") {
        return println!("skipped: cuBLAS is installed");
    }
    let (model, tokens) = (quantized(), prompt(200));
    let expected = on_cpu(&model, &tokens);
    for (settings, blas, used) in [
        ("CAPABILITY=120", None, false),
        ("DRIVER=12040", Some("libcublas.so.13"), false),
        ("DRIVER=12040", Some("libcublas.so.12"), true),
        ("DRIVER=13000", Some("libcublas.so.12"), true),
    ] {
        let (folder, trace) = (TempDir::new().unwrap(), Trace::new());
        for name in ["libcuda.so"].into_iter().chain(blas) {
            symlink(double::FOLDER.join(name), folder.path().join(name)).unwrap();
        }
        let mut command = on_double(&format!("{settings} {}", trace.setting()), &["serve", "--model", &model]);
        command.env("LD_LIBRARY_PATH", folder.path());
        let server = Server::spawn(command);
        assert!(server.log().contains("all on GPU") && !server.log().contains("WARN"), "{}", server.log());
        assert!(distance(&scores(&server, &tokens), &expected) < 0.01, "{settings}");
        assert_eq!(count(&trace.take(), "cuBLAS") > 0, used, "{settings} {blas:?}");
    }
}

#[test]
#[ignore = "slow"]
fn a_card_takes_a_larger_share_of_a_prompt_beside_a_reply_than_the_cpu() {
    let trace = Trace::new();
    let server = &serve(&trace.setting(), BYTE_MODEL, &["--device", "cuda"]);
    std::thread::scope(|scope| {
        trace.take();
        let reply = scope.spawn(|| server.complete(prompt(2), json!({"max_tokens": 300, "ignore_eos": true})).ok());
        while count(&trace.take(), "graph launched") == 0 {
            std::thread::yield_now();
        }
        server.complete(prompt(400), json!({"max_tokens": 1})).ok();
        reply.join().unwrap();
    });
    // One step of the first layer. The last attends only for the outputs.
    assert_eq!(count(&trace.take(), "attend"), 1);
}
