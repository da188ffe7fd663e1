//! The window is arithmetic on memory, and the process keeps to it.

use std::path::Path;

use candor_models::gguf::Gguf;
use serde_json::{Value, json};

use crate::harness::{
    BYTE_MODEL, Server, TempFile, candor, candor_json, fixture, number, refusal, rewrite, used_bytes, user,
};

const MIB: u64 = 1 << 20;

/// 2048 bytes of cache a token, and a trained window that needs 32 GiB.
fn vast() -> TempFile {
    rewrite(BYTE_MODEL, |file| file.set("llama.context_length", 1u32 << 24))
}

fn plan(model: &str, flags: &[&str]) -> Value {
    candor_json(&[&["plan", "--model", model], flags].concat(), b"")
}

#[test]
fn plan_and_serve_make_the_same_decision() {
    let (model, flags) = (vast(), ["--memory-limit", "200MiB", "--threads", "1", "--parallel", "2"]);
    let planned = plan(&model, &flags);
    let server = Server::start(&model, &flags);
    assert_eq!(server.get("/v1/context").ok(), planned);
    assert_eq!(planned["devices"][0]["available_bytes"], 200 * MIB);

    let table = String::from_utf8(candor(&[&["plan", "--model", &model][..], &flags].concat(), b"").stdout).unwrap();
    let headline = format!("context decision window={} trained=16777216 limited_by=memory\n", planned["window"]);
    assert!(table.starts_with(&headline), "{table}");
    assert!(server.log().contains(&format!("WARN {table}")), "{}", server.log());
}

#[test]
fn a_remedy_gives_the_window_that_it_names() {
    let model = vast();
    let f16 = plan(&model, &["--assume-memory", "8GiB"]);
    let q8 = plan(&model, &["--assume-memory", "8GiB", "--kv-type", "q8_0"]);
    assert_eq!(f16["remedies"][0], format!("--kv-type q8_0 would give a window of {}", q8["window"]));
    assert!(number(&q8["window"]) * 10 > number(&f16["window"]) * 17);
    assert!(number(&f16["devices"][0]["kv_bytes"]) > 8192 * MIB / 10 * 8);
}

#[test]
fn on_a_small_card_the_window_comes_first_and_each_remedy_can_be_followed() {
    let model = vast();
    let on_card = |mib: u64, added: &str| {
        let flags =
            format!("--device cuda --assume-memory {mib}MiB --assume-host-memory 8GiB -ctk f16 -ctv f16 {added}");
        plan(&model, &flags.split_whitespace().collect::<Vec<_>>())
    };
    let card = &on_card(4096, "--ctx 32k --parallel 1")["devices"][0];
    let too_small = used_bytes(card) / MIB - 8;

    let plan = on_card(too_small, "");
    let (card, host) = (&plan["devices"][0], &plan["devices"][1]);
    assert_eq!(json!([plan["window"], card["layers"], host["measured_by"]]), json!([32768, [1], "assume-host-memory"]));
    let mut layers_on_card = Vec::new();
    for remedy in plan["remedies"].as_array().unwrap() {
        let (flags, gives) = remedy.as_str().unwrap().split_once(" would give a window of ").unwrap();
        let followed = on_card(too_small, flags);
        assert_eq!(followed["window"].to_string(), gives.split(',').next().unwrap(), "{remedy}");
        layers_on_card.push((flags.starts_with("--ctx"), followed["devices"][0]["layers"].as_array().unwrap().len()));
    }
    assert!(layers_on_card.contains(&(true, 2)), "{plan}");
}

#[test]
fn each_form_of_ctx_gives_its_window() {
    let yarn = ["--ctx", "8k", "--rope-scaling", "yarn", "--rope-scale", "4", "--yarn-orig-ctx", "4096"];
    for (flags, expected) in [
        (&[][..], json!([4096, 4096, "model"])),
        (&["--ctx", "max"], json!([4096, 4096, "model"])),
        (&["--ctx", "0"], json!([4096, 4096, "model"])),
        (&["--ctx", "1000", "--parallel", "16"], json!([1000, 4096, "flag"])),
        (&yarn, json!([8192, 16384, "flag"])),
    ] {
        let plan = plan(BYTE_MODEL, flags);
        assert_eq!(json!([plan["window"], plan["trained"], plan["limited_by"]]), expected, "{flags:?}");
    }
}

#[test]
fn what_cannot_be_honoured_is_refused_with_a_remedy() {
    let model = vast();
    for (flags, remedy) in [
        (&["--ctx", "max", "--memory-limit", "1GiB"][..], "--ctx auto would give"),
        (&["--min-ctx", "4096k", "--memory-limit", "1GiB"], "\n  --min-ctx "),
        (&["--ctx", "20000k"], "--rope-scaling yarn"),
        (&["--ctx", "99999999999999999k"], "such as 8192"),
        (&["--assume-memory", "100KiB"], "the weights alone"),
        (&["--memory-limit", "2MiB"], "MiB would give a window of "),
        (&["--memory-limit", "1GiB", "--page-weights"], "cgroup"),
        (&["--device", "cuda"], "--device cpu"),
        (&["--parallel", "0"], "1..=256"),
        (&["--top-p", "2"], "from 0 to 1"),
    ] {
        for command in ["plan", "serve"] {
            let message = refusal(&[&[command, "--model", &model], flags].concat(), b"");
            assert!(message.contains(remedy), "{message}");
        }
    }
}

/// The memory limit that leaves nothing free under these flags.
#[cfg(target_os = "linux")]
fn exact_limit(model: &str, flags: &[&str]) -> u64 {
    let plan = plan(model, &[flags, &["--threads", "1", "--memory-limit", "1GiB"]].concat());
    used_bytes(&plan["devices"][0])
}

#[cfg(target_os = "linux")]
#[test]
fn a_scored_full_window_runs_inside_the_memory_limit() {
    let model = vast();
    let limit = exact_limit(&model, &["--ctx", "6000", "--parallel", "1"]);
    let server = Server::start(&model, &["--memory-limit", &limit.to_string()]);
    let window = number(&server.get("/v1/context").ok()["window"]);
    assert!((5000..=6000).contains(&window), "{window}");

    let prompt: Vec<u64> = (1..window).map(|n| n * 7 % 251).collect();
    server.complete(prompt, json!({"echo": true, "logprobs": 5})).ok();
    assert_peak_within(&server, limit);
}

#[cfg(target_os = "linux")]
#[test]
fn large_requests_wait_or_are_refused_inside_the_memory_limit() {
    let limit = exact_limit(BYTE_MODEL, &["--ctx", "512"]);
    let server = Server::start(BYTE_MODEL, &["--ctx", "512", "--memory-limit", &limit.to_string()]);
    let trimmed = || json!({"truncation": "auto"});
    let scored = |samples| json!({"echo": true, "logprobs": 100, "n": samples});
    let call = json!({"function": {"name": "f", "arguments": json!(vec![0; 100_000]).to_string()}});

    server.chat(vec![user(&"word ".repeat(4_000_000))], trimmed()).error(413);
    server.chat(vec![user(""); 20_000], trimmed()).error(413);
    server.chat(vec![json!({"role": "assistant", "tool_calls": [call]})], trimmed()).error(413);
    let error = server.complete(vec![65; 511], scored(128)).error(400);
    assert!(error["message"].as_str().unwrap().contains("fewer"), "{error}");
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| server.chat(vec![user(&"a,b ".repeat(100)); 1200], trimmed()).ok());
            scope.spawn(|| assert_eq!(server.complete(vec![65; 511], scored(2)).status, 200));
        }
    });
    assert_peak_within(&server, limit);
}

#[cfg(target_os = "linux")]
fn assert_peak_within(server: &Server, limit: u64) {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
    let peak_kib: u64 = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
    assert!(peak_kib * 1024 <= limit, "{peak_kib} KiB of {limit} bytes");
}

/// A reference model with the depth and cache width of a published one: `layers` layers that repeat its first
/// `period`, each with `factor` times the heads. Its weights are zeros.
fn enlarged(name: &str, layers: usize, period: usize, factor: usize) -> TempFile {
    let small = Gguf::open(Path::new(&fixture(name))).unwrap();
    let metadata = small.metadata();
    let key = |key: &str| format!("{}.{key}", metadata.string("general.architecture").unwrap().unwrap());
    // The first layer may be the only dense one, so later periods copy the layer that opens the second, if it exists.
    let count = metadata.integer(&key("block_count")).unwrap().unwrap() as usize;
    let model_for =
        |layer: usize| if layer > 0 && layer.is_multiple_of(period) { period % count } else { layer % period };
    rewrite(&fixture(name), |file| {
        for heads in [key("attention.head_count"), key("attention.head_count_kv")] {
            let per_layer = metadata.integers(&heads).ok().flatten();
            let of =
                |layer| per_layer.as_ref().map_or_else(|| metadata.integer(&heads).unwrap().unwrap(), |all| all[layer]);
            file.set(&heads, (0..layers).map(|layer| of(model_for(layer)) as i32 * factor as i32).collect::<Vec<_>>());
        }
        for (layer, tensor) in (0..layers).flat_map(|layer| small.tensors().iter().map(move |tensor| (layer, tensor))) {
            let Some(part) = tensor.name.strip_prefix(&format!("blk.{}.", model_for(layer))) else { continue };
            let mut dims = tensor.dims.clone();
            match part.split_once('.').unwrap() {
                ("attn_q" | "attn_k" | "attn_v" | "attn_gate" | "attn_sinks", _) => *dims.last_mut().unwrap() *= factor,
                ("attn_output", "weight") => dims[0] *= factor,
                _ => {}
            }
            let bytes = tensor.data.len() * if dims == tensor.dims { 1 } else { factor };
            file.set_tensor(&format!("blk.{layer}.{part}"), &dims, tensor.type_id, vec![0; bytes]);
        }
        file.set(&key("block_count"), layers as u32)
    })
}

#[test]
fn sliding_layers_of_published_models_cost_only_their_window() {
    let laguna_xs = (enlarged("laguna-xs.gguf", 40, 4, 8), 262_144, 40_960, 10_240 + 375);
    let gpt_oss_120b = (enlarged("gpt-oss.gguf", 36, 2, 4), 131_072, 36_864, 4608 + 58);
    for (model, window, bytes_per_token, mib) in [laguna_xs, gpt_oss_120b] {
        let plan = plan(&model, &["--parallel", "1", "--assume-memory", "64GiB"]);
        let found = [&plan["window"], &plan["kv"]["bytes_per_token"], &plan["devices"][0]["kv_bytes"]].map(number);
        assert_eq!([found[0], found[1], found[2] / MIB], [window, bytes_per_token, mib]);
    }
}
