//! Compressed attention carries a running state from batch to batch, so how a prompt is cut up must not show.

use std::thread;

use candor_kernels::KvType;
use serde_json::{Value, json};

use crate::decoder::{distance, logits, open, prompt};
use crate::harness::{Server, TempFile, candor_json, fixture, refusal, rewrite};
use crate::in_process::{BackendKind, TestModel, cpu};

const MODELS: [&str; 2] = ["deepseek4.gguf", "deepseek4-other-ratios.gguf"];

/// The logits at each of `ends`, with a batch from each to the next.
fn in_batches(model: &str, kind: BackendKind, kv: KvType, ends: &[usize]) -> Vec<Vec<f32>> {
    TestModel::load(&open(&fixture(model)), &[], kind, kv, ends[ends.len() - 1]).unwrap().logits_at(ends).unwrap()
}

#[test]
fn batches_may_end_anywhere() {
    let ends = [1, 2, 4, 5, 31, 33, 64, 126, 127, 128, 129, 255, 390, 512, 777, 778, 901];
    for model in MODELS {
        let cut = in_batches(model, cpu(2), KvType::F16, &ends);
        for nth in [3, 8, 10, 16] {
            assert_eq!(cut[nth], in_batches(model, cpu(1), KvType::F16, &[ends[nth]])[0], "{model} at {}", ends[nth]);
        }
    }
}

/// Only a token with over a thousand entries to choose from has them scored in parts.
#[test]
fn threads_that_share_a_tokens_entries_choose_the_same_ones() {
    let [alone, shared] = [1, 3].map(|threads| in_batches(MODELS[0], cpu(threads), KvType::F16, &[6200, 6201, 6202]));
    assert_eq!(alone, shared);
}

#[test]
fn both_cache_types_agree_with_the_reference_back_end() {
    let run = |device, kv| in_batches(MODELS[1], device, kv, &[70, 71, 130, 131, 420, 421]).concat();
    let expected = run(BackendKind::Reference, KvType::F16);
    for (kv, tolerance) in [(KvType::F16, 0.01), (KvType::Q8_0, 0.06)] {
        let error = distance(&run(cpu(2), kv), &expected);
        assert!(error < tolerance, "{kv}: {error}");
    }
}

#[test]
fn batching_preemption_and_prefix_reuse_change_nothing() {
    let model = fixture(MODELS[0]);
    let ask = |server: &Server, (shared, length): (usize, usize), cache: bool| {
        let mut tokens = prompt(length);
        tokens[shared..].reverse();
        let fields = json!({"logprobs": 1, "max_tokens": 150, "ignore_eos": true, "cache_prompt": cache});
        let reply = server.complete(tokens, fields).ok();
        let cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
        (reply["choices"][0]["logprobs"]["token_logprobs"].clone(), cached)
    };
    let requests = [(901, 901), (259, 430), (130, 301), (0, 333), (870, 899)];
    let calm = Server::start(&model, &["--ctx", "1056"]);
    let expected: Vec<Value> = requests.map(|request| ask(&calm, request, false).0).into();
    let reused = requests.map(|request| ask(&calm, request, true));
    assert_eq!(reused.clone().map(|(_, cached)| cached), [0, 256, 128, 0, 864]);
    assert_eq!(reused.map(|(scores, _)| scores), expected[..]);

    // With memory for one window, the requests have to take turns.
    let least = refusal(&["plan", "--model", &model, "--threads", "1", "--ctx", "1056", "--memory-limit", "9MiB"], b"");
    let least = least.split("--memory-limit ").find_map(|rest| rest.split_once(" would give")).expect(&least).0;
    let busy = &Server::start(&model, &["--ctx", "1056", "--memory-limit", least]);
    assert!(busy.get("/v1/context").ok()["kv"]["pool_tokens"].as_u64().unwrap() < 1500);
    let found: Vec<Value> = thread::scope(|scope| {
        let threads = requests.map(|request| scope.spawn(move || ask(busy, request, true).0));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(found, expected);
}

/// The cache depends on the layers' ratios and the heads' widths, so the case gets those of DeepSeek-V4-Flash.
#[test]
fn a_million_tokens_take_under_seven_gib() {
    let ratios: Vec<u32> = [0, 0].into_iter().chain([4, 128].into_iter().cycle()).take(43).collect();
    let small = open(&fixture(MODELS[0]));
    let model = rewrite(&fixture(MODELS[0]), |file| {
        small
            .tensors()
            .iter()
            .filter(|tensor| tensor.name.starts_with("blk."))
            .for_each(|tensor| _ = file.remove_tensor(&tensor.name));
        for (layer, ratio) in ratios.iter().enumerate() {
            let like = format!("blk.{}.", [0, 4, 128].iter().position(|known| known == ratio).unwrap());
            for (tensor, name) in
                small.tensors().iter().filter_map(|tensor| Some((tensor, tensor.name.strip_prefix(&like)?)))
            {
                let (mut dims, mut data) = (tensor.dims.clone(), tensor.data.to_vec());
                if ["attn_kv", "attn_q_b", "attn_output_a", "attn_compressor"].iter().any(|stem| name.starts_with(stem))
                {
                    *dims.iter_mut().max().unwrap() *= 2;
                    data = data.repeat(2);
                }
                file.set_tensor(&format!("blk.{layer}.{name}"), &dims, tensor.type_id, data);
            }
        }
        file.set("deepseek4.block_count", 43u32).set("deepseek4.attention.compress_ratios", ratios.clone());
        file.set("deepseek4.swiglu_clamp_exp", 10f32).remove("deepseek4.swiglu_clamp_shexp");
        file.set("deepseek4.attention.key_length", 512u32).set("deepseek4.context_length", 1u32 << 20)
    });
    let plan = candor_json(&["plan", "--model", &model, "--parallel", "1", "--assume-memory", "64GiB"], b"");
    assert_eq!([&plan["window"], &plan["kv"]["bytes_per_token"]], [1 << 20, 6880]);
    // 52 pages hold the windows and the compressors' state.
    let page = 43 * 32 * 1024 + 21 * 12 * 1280 + 20 * 12 * 512;
    assert_eq!(plan["devices"][0]["kv_bytes"], (6880u64 << 20) + 52 * page);
}

#[test]
fn a_count_of_prediction_layers_that_the_file_lacks_costs_no_layer() {
    let counted = rewrite(&fixture(MODELS[0]), |file| {
        file.set("deepseek4.nextn_predict_layers", 1u32)
            .set("deepseek4.attention.compress_ratios", vec![0u32, 4, 128, 4, 0])
    });
    assert_eq!(logits(&counted), logits(&fixture(MODELS[0])));
}

/// The first case, with these experts for its last token.
pub fn with_last_experts(row: [i32; 2]) -> TempFile {
    let table: Vec<u8> = [[0, 1].repeat(287), row.to_vec()].concat().into_iter().flat_map(i32::to_le_bytes).collect();
    rewrite(&fixture(MODELS[0]), |file| file.set_tensor("blk.0.ffn_gate_tid2eid.weight", &[2, 288], 26, table))
}

#[test]
fn a_faulty_table_of_experts_is_refused() {
    for row in [[3, 8], [5, 5], [-1, 0]] {
        let refusal = refusal(&["serve", "--model", &with_last_experts(row), "--port", "0"], b"");
        assert!(refusal.contains("token 287 distinct experts below 8"), "{refusal}");
    }
}
