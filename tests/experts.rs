//! Experts on the CPU, as `candor plan` shows them for a card that need not be here.

use candor_kernels::{Format, SynthRng};
use serde_json::{Value, json};

use crate::decoder::open;
use crate::harness::{BYTE_MODEL, Server, TempFile, command, fixture, number, refusal, rewrite, used_bytes};

const MIB: u64 = 1 << 20;

/// The reference Qwen3 with more layers, and experts that are as wide as `hidden`. Also what each layer's experts take.
pub fn with_large_experts(layers: usize, hidden: usize) -> (TempFile, u64) {
    let (small, mut rng, mut bytes) = (open(&fixture("qwen3moe.gguf")), SynthRng(1), 0);
    let model = rewrite(&fixture("qwen3moe.gguf"), |file| {
        for tensor in small.tensors() {
            let Some(part) = tensor.name.strip_prefix("blk.0.") else { continue };
            let (mut dims, mut type_id, mut data) = (tensor.dims.clone(), tensor.type_id, tensor.data.clone());
            if part.contains("_exps") {
                dims[usize::from(!part.contains("down"))] = hidden;
                (type_id, data) = (0, rng.blocks(Format::F32, dims.iter().product(), 0.05).into());
                bytes += data.len() as u64;
            }
            (0..layers)
                .for_each(|layer| _ = file.set_tensor(&format!("blk.{layer}.{part}"), &dims, type_id, data.clone()));
        }
        file.set("qwen3moe.block_count", layers as u32).set("qwen3moe.expert_feed_forward_length", hidden as u32);
        file.set("qwen3moe.context_length", 1u32 << 16)
    });
    (model, bytes)
}

/// The plan, or null for a refusal, and the log. Variables may come among the flags.
fn on_card(model: &str, mib: u64, flags: &str) -> (Value, String) {
    let card = format!("plan --json --model {model} --device cuda --assume-memory {mib}MiB --assume-host-memory 8GiB");
    let (variables, flags): (Vec<_>, Vec<_>) = flags.split_whitespace().partition(|word| word.starts_with("LLAMA_"));
    let mut command = command(&card.split(' ').chain(flags).collect::<Vec<_>>());
    let output = command.envs(variables.iter().filter_map(|variable| variable.split_once('='))).output().unwrap();
    let plan = if output.status.success() { serde_json::from_slice(&output.stdout).unwrap() } else { Value::Null };
    (plan, String::from_utf8(output.stderr).unwrap())
}

/// Whether a line of this level has the phrase.
pub fn logged(log: &str, level: &str, phrase: &str) -> bool {
    log.lines().any(|line| line.contains(level) && line.contains(phrase))
}

#[test]
fn llama_servers_flags_move_the_experts_and_their_weight() {
    let (model, layer_bytes) = with_large_experts(4, 64);
    let (whole, _) = on_card(&model, 8192, "");
    for (flags, on_host) in [
        ("-ngl 99 -ncmoe 0", &[][..]),
        ("-ngl 99 --n-cpu-moe 3", &[0, 1, 2]),
        ("-cmoe", &[0, 1, 2, 3]),
        ("LLAMA_ARG_CPU_MOE=1", &[0, 1, 2, 3]),
        ("LLAMA_ARG_N_CPU_MOE=2", &[0, 1]),
        (r"LLAMA_ARG_OVERRIDE_TENSOR=[13]\.ffn_.*_exps=CPU", &[1, 3]),
        (r"-ot blk\.[01]\.ffn_.*=CUDA0,exps=CPU", &[2, 3]),
        (r"-ot blk\.1\.=CUDA0 -ncmoe 3", &[0, 2]),
    ] {
        let (plan, log) = on_card(&model, 8192, flags);
        let (card, host) = (&plan["devices"][0], &plan["devices"][1]);
        let on_card: Vec<_> = (0..4).filter(|layer| !on_host.contains(layer)).collect();
        assert_eq!(
            json!([card["layers"], card["experts"], host["experts"]]),
            json!([[0, 1, 2, 3], on_card, on_host]),
            "{flags}"
        );
        let more = |device: usize, field| {
            number(&plan["devices"][device][field]) as i64 - number(&whole["devices"][device][field]) as i64
        };
        let moved = layer_bytes as i64 * on_host.len() as i64;
        assert_eq!([more(0, "weights_bytes"), more(1, "weights_bytes")], [-moved, moved], "{flags}");
        assert_eq!([more(0, "scratch_bytes") > 0, more(1, "scratch_bytes") > 0], [moved > 0; 2], "{flags}");
        let line = if moved > 0 { format!("the experts of {} on the CPU", on_host.len()) } else { "all on GPU".into() };
        assert!(logged(&log, "INFO", &line) && !log.contains("WARN"), "{log}");
    }
}

#[test]
fn experts_move_before_layers_and_each_remedy_can_be_followed() {
    let (model, layer_bytes) = with_large_experts(16, 1024);
    let needs = |flags| {
        let (plan, _) = on_card(&model, 8192, &format!("--ctx 32k --parallel 1 {flags}"));
        used_bytes(&plan["devices"][0]) / MIB + 2
    };
    let (twelve, all) = (needs("-ncmoe 12"), needs("-cmoe"));
    assert!(twelve + layer_bytes / MIB < needs(""), "streaming takes more than twelve layers' experts");

    let (plan, log) = on_card(&model, twelve, "");
    let host = &plan["devices"][1];
    assert_eq!(json!([plan["window"], host["layers"], host["experts"]]), json!([32768, [], Vec::from_iter(0..12)]));
    assert!(logged(&log, "WARN", "16 layers, the experts of 12 on the CPU (GPU memory holds no more"), "{log}");
    let remedies = plan["remedies"].as_array().unwrap();
    assert!(remedies.len() > 2, "{plan}");
    for remedy in remedies {
        let (flags, gives) = remedy.as_str().unwrap().split_once(" would give a window of ").unwrap();
        assert_eq!(
            on_card(&model, twelve, flags).0["window"].to_string(),
            gives.split(',').next().unwrap(),
            "{remedy}"
        );
    }
    let (refused, log) = on_card(&model, twelve, "-ngl 99 -c 32768");
    let remedy =
        "--n-cpu-moe 12 would give a window of 32768, with 16 of 16 layers on GPU and the experts of 12 on the CPU";
    assert!(refused.is_null() && log.contains(remedy), "{log}");

    let (plan, log) = on_card(&model, all - 4, "");
    assert_eq!(
        json!([plan["window"], plan["devices"][0]["experts"], plan["devices"][1]["layers"]]),
        json!([32768, [], [0]])
    );
    assert!(logged(&log, "WARN", "the first 1 and the experts of 15 more on the CPU"), "{log}");
}

#[test]
fn what_a_flag_asks_in_vain_is_logged_and_a_bad_pattern_is_refused() {
    let gpt_oss = fixture("gpt-oss.gguf");
    for (model, flags, phrase) in [
        (&*gpt_oss, "-ot .ffn_(up|down)_exps.=CPU", "move together"),
        (&gpt_oss, "-ot attn_k=CPU", "attn_k=CPU is not followed"),
        (&gpt_oss, "-ot exps=CUDA1", "which is on cuda0"),
        (&gpt_oss, "-ot nothing=CPU", "matches no tensor"),
        (BYTE_MODEL, "-cmoe", "the model has no experts"),
    ] {
        let (plan, log) = on_card(model, 8192, flags);
        assert!(!plan.is_null() && logged(&log, "WARN", phrase), "{log}");
    }
    // The experts' biases match too.
    assert!(!on_card(&gpt_oss, 8192, "-ot exps=CPU").1.contains("WARN"));
    for command in ["plan", "serve", "bench"] {
        let message = refusal(&[command, "--model", &gpt_oss, "--override-tensor", "ffn_(up=CPU"], b"");
        assert!(message.contains("ffn_(up is not a regular expression"), "{message}");
    }
}

#[test]
fn without_a_gpu_the_flags_change_nothing() {
    let (model, memory) = (fixture("qwen3moe.gguf"), ["--assume-memory", "1GiB"]);
    let flagged = Server::start(&model, &[&memory[..], &["-ncmoe", "1", "-ot", "attn=CUDA0"]].concat());
    assert_eq!(flagged.get("/v1/context").ok(), Server::start(&model, &memory).get("/v1/context").ok());
    assert!(logged(&flagged.log(), "INFO", "--n-cpu-moe 1 has no effect: no layer is on a GPU"), "{}", flagged.log());
}
