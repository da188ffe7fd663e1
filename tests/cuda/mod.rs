//! The CUDA back end, run on the host by a test double of NVIDIA's libraries. The binary is the one that users run.
//!
//!     cargo test --workspace cuda:: -- --ignored

mod backend;
mod double;
mod embeddings;
mod launches;
mod placement;
mod planted;
mod several;
mod speculation;

use std::fs;
use std::process::Command;

use candor_kernels::{Format, SynthRng};
use candor_models::Token;
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use crate::decoder::{distance, prompt};
use crate::harness::{BYTE_MODEL, Server, TempFile, command, fixture, number, rewrite, used_bytes};
use crate::reference::{agree, cases};

const MIB: u64 = 1 << 20;
/// Has `dp4a` give wrong sums. Only a quantized model uses it.
const MISCOUNT: &str = "PLANT=dp4a.s32.s32=>mad.lo.s32";

/// `settings` are the double's variables, without their prefix: `MIB=512,512 CAPABILITY=75`.
fn with_double(settings: &str, mut command: Command) -> Command {
    command.env("LD_LIBRARY_PATH", &*double::FOLDER);
    for (name, value) in settings.split_whitespace().map(|setting| setting.split_once('=').unwrap()) {
        command.env(format!("DOUBLE_{name}"), value);
    }
    command
}

fn on_double(settings: &str, args: &[&str]) -> Command {
    with_double(settings, command(args))
}

/// It decodes plainly unless `flags` say otherwise, so that its launches do not depend on how long its steps take.
fn serve(settings: &str, model: &str, flags: &[&str]) -> Server {
    Server::spawn(on_double(
        settings,
        &[&["serve", "--model", model, "--threads", "1", "--spec-type", "none"], flags].concat(),
    ))
}

/// The file in which the double lists what it is asked to do.
struct Trace(NamedTempFile);

impl Trace {
    fn new() -> Trace {
        Trace(NamedTempFile::new().unwrap())
    }

    fn setting(&self) -> String {
        format!("TRACE={}", self.0.path().display())
    }

    /// The lines since the last call.
    fn take(&self) -> Vec<String> {
        let lines = fs::read_to_string(self.0.path()).unwrap().lines().map(str::to_owned).collect();
        fs::write(self.0.path(), "").unwrap();
        lines
    }
}

fn count(trace: &[String], line: &str) -> usize {
    trace.iter().filter(|found| *found == line).count()
}

/// Whether it succeeded, and all that it wrote.
fn run(mut command: Command) -> (bool, String) {
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(matches!(output.status.code(), Some(0 | 1)), "{}: {text}", output.status);
    (output.status.success(), text)
}

fn plan(settings: &str, model: &str, flags: &[&str]) -> Value {
    let output = on_double(settings, &[&["plan", "--json", "--model", model], flags].concat()).output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)))
}

/// Each device's name and number of layers.
fn placement(plan: &Value) -> String {
    let device =
        |device: &Value| format!("{}:{}", device["name"].as_str().unwrap(), device["layers"].as_array().unwrap().len());
    plan["devices"].as_array().unwrap().iter().map(device).collect::<Vec<_>>().join(" ")
}

/// The log-probabilities of a prompt and of four more tokens.
fn scores(server: &Server, prompt: &[Token]) -> Vec<f32> {
    let reply = server.complete(prompt, json!({"echo": true, "logprobs": 1, "max_tokens": 4})).ok();
    let scores = reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap();
    scores[1..].iter().map(|score| score.as_f64().unwrap() as f32).collect()
}

fn on_cpu(model: &str, prompt: &[Token]) -> Vec<f32> {
    scores(&Server::start(model, &["--ctx", "4096"]), prompt)
}

fn quantized() -> TempFile {
    let weights = SynthRng(1).blocks(Format::Q8_0, 64 * 128, 0.1);
    rewrite(BYTE_MODEL, |file| file.set_tensor("blk.0.ffn_up.weight", &[64, 128], 8, weights))
}

/// 2048 bytes of cache a token, and a trained window that needs 32 GiB.
fn vast() -> TempFile {
    rewrite(BYTE_MODEL, |file| file.set("llama.context_length", 1u32 << 24))
}

#[test]
#[ignore = "slow"]
fn every_kernel_agrees_with_the_reference() {
    // The oldest cards have PTX of their own, and only the data-centre cards take quantized weights to cuBLAS.
    for capability in [90, 75] {
        let (passed, text) = run(on_double(&format!("CAPABILITY={capability}"), &["check-gpu"]));
        assert!(passed && text.contains("MXFP4 times 90") && text.contains("576 and 512"), "{text}");
    }
}

#[test]
#[ignore = "slow"]
fn every_reference_case_agrees_in_prefill_and_decode() {
    for case in cases() {
        let server =
            serve("", &fixture(&case.model), &[&case.flags()[..], &["--device", "cuda", "--parallel", "1"]].concat());
        assert!(server.log().contains("all on GPU"), "{}", server.log());
        agree(&case, &server, "on the CUDA double");
    }
}

#[test]
#[ignore = "slow"]
fn requests_that_run_together_or_share_a_prefix_score_as_they_do_on_the_cpu() {
    let model = fixture("gpt-oss.gguf");
    let flags = ["--ctx", "1024", "--kv-type", "q8_0", "--parallel", "12"];
    let best = |server: &Server, length: usize| {
        let reply = server.complete(prompt(length), json!({"logprobs": 1, "max_tokens": 3})).ok();
        let scores = reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap().clone();
        scores.iter().map(|score| score.as_f64().unwrap() as f32).collect::<Vec<_>>()
    };
    let [mut gpu, cpu] = [serve("", &model, &flags), Server::start(&model, &flags)].map(|server| {
        let server = &server;
        std::thread::scope(|scope| {
            let requests: Vec<_> = (0..12).map(|n| scope.spawn(move || best(server, 150 + 23 * n))).collect();
            requests.into_iter().flat_map(|request| request.join().unwrap()).collect::<Vec<_>>()
        })
    });
    // A near tie may go either way and change the tokens after it, so the worst few do not count.
    gpu.iter_mut().zip(&cpu).for_each(|(gpu, cpu)| *gpu = (*gpu - cpu).abs());
    gpu.sort_by(f32::total_cmp);
    assert!(gpu.len() == 36 && gpu[30] < 0.05, "{gpu:?}");
}

#[test]
#[ignore = "slow"]
fn a_full_window_runs_on_a_small_card() {
    let model = vast();
    let flags = ["--device", "cuda", "--gpu-layers", "all", "--parallel", "1"];
    let roomy = serve("MIB=1024", &model, &[&flags[..], &["--ctx", "2000"]].concat()).get("/v1/context").ok();
    let mib = used_bytes(&roomy["devices"][0]).div_ceil(MIB);

    let server = serve(&format!("MIB={mib}"), &model, &flags);
    let plan = server.get("/v1/context").ok();
    let (window, card) = (number(&plan["window"]), &plan["devices"][0]);
    assert!((2000..3000).contains(&window) && plan["limited_by"] == "memory", "{plan}");
    assert_eq!(
        [&card["measured_by"], &card["available_bytes"], &card["reserve_is_estimate"]],
        [&json!("driver"), &json!(mib * MIB), &json!(false)]
    );
    // The double's context, cuBLAS, modules and graphs take a little over 148 MiB, and 96 MiB are left free.
    assert!((236..260).contains(&(number(&card["reserve_bytes"]) / MIB)), "{card}");
    let reply = server.complete(prompt(window as usize - 8), json!({"max_tokens": 100, "ignore_eos": true})).ok();
    assert_eq!(reply["usage"]["total_tokens"], window);
}

#[test]
#[ignore = "slow"]
fn nearly_the_same_card_gives_nearly_the_same_window() {
    let model = vast();
    let window = |mib: u64| number(&serve(&format!("MIB={mib}"), &model, &[]).get("/v1/context").ok()["window"]);
    // 22.9 and 23.1 GiB.
    let [less, more] = [23_450, 23_654].map(window);
    assert!(
        less * 2048 > 22 * 1024 * MIB && (200 * MIB..=204 * MIB).contains(&((more - less) * 2048)),
        "{less} {more}"
    );
}

#[test]
#[ignore = "slow"]
fn two_cards_and_the_cpu_give_the_result_of_one_device() {
    // Six layers that each have 128 MiB of cache at this window.
    let model = rewrite(&fixture("gemma3.gguf"), |file| {
        file.set("gemma3.context_length", 1u32 << 19).set("gemma3.attention.sliding_window", 1u32 << 19)
    });
    let (flags, tokens) = (["--ctx", "max", "--parallel", "1"], prompt(300));
    let split = serve("MIB=640,768", &model, &flags);
    assert_eq!(placement(&split.get("/v1/context").ok()), "cuda0:2 cuda1:3 cpu:1");
    for line in [
        "the first 1 on the CPU (GPU memory holds no more",
        "offloaded 5/6 layers to GPU",
        "CUDA1 KV buffer size = 384.00 MiB",
    ] {
        assert!(split.log().contains(line), "{}", split.log());
    }
    let (found, whole) = (scores(&split, &tokens), serve("MIB=2048,2048", &model, &flags));
    assert_eq!(placement(&whole.get("/v1/context").ok()), "cuda0:6 cpu:0");
    assert!(distance(&found, &scores(&whole, &tokens)).max(distance(&found, &on_cpu(&model, &tokens))) < 0.01);

    let named =
        |cards| serve("MIB=640,768", &model, &[&flags[..], &["--device", cards]].concat()).get("/v1/context").ok();
    assert_eq!(
        ["CUDA0,CUDA1", "CUDA1"].map(|cards| placement(&named(cards))),
        ["cuda0:2 cuda1:3 cpu:1", "cuda1:3 cpu:3"]
    );
}

#[test]
#[ignore = "slow"]
fn the_flags_place_layers_and_limit_each_card() {
    let model = fixture("gemma3.gguf");
    for (flags, expected) in [
        ("", "cuda0:6 cpu:0"),
        ("--gpu-layers 999", "cuda0:6 cpu:0"),
        ("--gpu-layers 2", "cuda0:2 cpu:4"),
        ("--gpu-layers 0", "cpu:6"),
        ("--device cpu --gpu-layers all", "cpu:6"),
        ("--memory-limit 256MiB", "cpu:6"),
    ] {
        assert_eq!(placement(&plan("", &model, &flags.split_whitespace().collect::<Vec<_>>())), expected, "{flags}");
    }
    let limited = plan("", &vast(), &["--memory-limit", "1GiB"]);
    let (card, host) = (&limited["devices"][0], &limited["devices"][1]);
    assert!(card["available_bytes"] == 1024 * MIB && card["reserve_is_estimate"] == true, "{card}");
    assert_ne!(host["measured_by"], "memory-limit");
    let elsewhere = plan("MIB=", &model, &["--device", "cuda", "--assume-memory", "24GiB"]);
    assert_eq!(elsewhere["devices"][0]["available_bytes"], 24 * 1024 * MIB);
}

#[test]
#[ignore = "slow"]
fn each_remedy_on_a_gpu_gives_the_window_that_it_names() {
    let model = vast();
    for given in ["--assume-host-memory 16GiB", "--assume-host-memory 16GiB --ctx 8k"] {
        let first = plan("MIB=20000,900", &model, &given.split(' ').collect::<Vec<_>>());
        let remedies = first["remedies"].as_array().unwrap().iter().map(|remedy| remedy.as_str().unwrap());
        let remedies: Vec<_> = remedies.filter(|remedy| remedy.starts_with("--")).collect();
        assert!(!remedies.is_empty(), "{first}");
        for (flags, window) in remedies.iter().map(|remedy| remedy.split_once(" would give a window of ").unwrap()) {
            let followed = plan("MIB=20000,900", &model, &given.split(' ').chain(flags.split(' ')).collect::<Vec<_>>());
            assert_eq!(followed["window"].to_string(), window.split(',').next().unwrap(), "{flags}");
        }
    }
}

#[test]
#[ignore = "slow"]
fn an_integrated_gpu_shares_the_hosts_budget() {
    let plan = serve("INTEGRATED=1", &vast(), &["--memory-limit", "2GiB"]).get("/v1/context").ok();
    let used = used_bytes(&plan["devices"][0]) + used_bytes(&plan["devices"][1]);
    assert!(placement(&plan) == "cuda0:2 cpu:0" && (2047 * MIB..=2048 * MIB).contains(&used), "{plan}");
    assert_eq!(plan["devices"][0]["reserve_is_estimate"], true);
}

#[test]
#[ignore = "slow"]
fn a_gpu_that_cannot_be_used_is_an_error_under_cuda_and_explained_under_auto() {
    for (settings, cause) in [
        ("MIB=", "no CUDA-capable device"),
        ("CAPABILITY=70", "compute capability of 7.0 is too old"),
        ("DRIVER=11080", "it runs CUDA 11.8"),
        ("MIB=50", "out of memory"),
        ("MIB=200", "no GPU has room"),
        (MISCOUNT, "disagrees with the CPU reference"),
    ] {
        let model = quantized();
        let (started, text) = run(on_double(settings, &["serve", "--model", &model, "--device", "cuda"]));
        assert!(!started && text.contains(cause) && text.contains("--device cpu"), "{settings}: {text}");
        let server = serve(settings, &model, &["--gpu-layers", if settings == "MIB=200" { "auto" } else { "99" }]);
        let log = server.log();
        assert!(log.lines().any(|line| line.contains("on the CPU") && line.contains(cause)), "{log}");
        assert_eq!(placement(&server.get("/v1/context").ok()), "cpu:2");
    }
    let (passed, text) = run(on_double("MIB=300", &["plan", "--model", BYTE_MODEL, "--gpu-layers", "all"]));
    assert!(!passed && text.contains("on cuda0") && text.contains("--gpu-layers auto would give"), "{text}");
}

#[test]
#[ignore = "slow"]
fn a_device_error_fails_the_request_and_ends_the_process() {
    let folder = TempDir::new().unwrap();
    let switch = folder.path().join("fault");
    let mut server = serve(&format!("FAULT={}", switch.display()), BYTE_MODEL, &[]);
    server.complete(prompt(10), json!({})).ok();
    fs::write(&switch, "").unwrap();
    let failed = server.complete(prompt(20), json!({"max_tokens": 5}));
    assert!(
        failed.status >= 500 && failed.text.contains("cuda0") && failed.text.contains("illegal memory access"),
        "{}",
        failed.text
    );
    assert_eq!(server.process.wait().unwrap().code(), Some(1));
    assert!(server.log().contains("illegal memory access"));
}

#[test]
#[ignore = "slow, and needs Python"]
fn the_script_for_real_gpus_tells_a_pass_from_a_failure() {
    let script = |settings, flags: &str| {
        let mut python = Command::new("python3");
        python.args([concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cuda/on_gpu.py"), env!("CARGO_BIN_EXE_candor")]);
        python.args(flags.split(' '));
        run(with_double(settings, python))
    };
    let (passed, text) = script("", "--only reference --cases llama2");
    assert!(passed && text.contains("reference: passed") && text.contains("sanitizer: not run"), "{text}");
    let (passed, text) = script("MIB=", "--only suite reference");
    assert!(!passed && text.contains("suite: FAILED") && text.contains("reference: FAILED"), "{text}");
}

#[test]
#[ignore = "slow"]
fn hybrids_resume_across_devices_and_decode_as_graphs() {
    for (case, layers) in [("qwen35-odd.gguf", "2"), ("gemma4-odd.gguf", "5")] {
        let (model, trace) = (fixture(case), Trace::new());
        let flags = ["--ctx", "256", "--parallel", "2", "--gpu-layers", layers];
        let [gpu, cpu] = [serve(&trace.setting(), &model, &flags), Server::start(&model, &flags[..4])].map(|server| {
            server.complete(prompt(100), json!({"max_tokens": 3})).ok();
            trace.take();
            let reply = server.complete(prompt(98), json!({"logprobs": 1, "max_tokens": 4})).ok();
            assert!(reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() >= 96, "{reply}");
            let scores = reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap();
            (scores[0].as_f64().unwrap(), count(&trace.take(), "graph launched"))
        });
        assert!((gpu.0 - cpu.0).abs() < 0.02 && gpu.1 >= 3, "{case}: {gpu:?} {cpu:?}");
    }
}
