//! Qwen3.5, Qwen3-Next and Gemma 4: their files' layouts and faults, their plans, and a prefix cache that has state.

use candor_models::gguf::{Gguf, Tensor, Value, Writer};
use serde_json::json;

use crate::decoder::{open, prompt};
use crate::harness::{Server, candor, candor_json, fixture, number, refusal, rewrite, user};
use crate::variants::{add_vision_tensors, assert_same, fuse, fuse_attention, named, rename_tensors};

/// Each of the tensor's runs of so many rows.
fn runs(tensor: &Tensor, rows: usize) -> Vec<&[u8]> {
    tensor.data.chunks(tensor.data.len() / tensor.dims[1] * rows).collect()
}

#[test]
fn projections_that_are_merged_split_or_in_the_checkpoints_order() {
    assert_same("qwen35", |file, plain| {
        fuse(file, plain, &["attn_qkv.", "attn_gate."], "attn_qkv_gate.");
        fuse(file, plain, &["ssm_beta.", "ssm_alpha."], "ssm_beta_alpha.");
    });
    assert_same("qwen35", fuse_attention);
    assert_same("gemma4-edge", |file, plain| {
        // Layers that share a cache had these in the first files.
        for Tensor { name, dims, type_id, data } in
            [named(plain, "blk.0.attn_k"), named(plain, "blk.0.attn_v")].concat()
        {
            file.set_tensor(&name.replace("blk.0", "blk.4"), dims, *type_id, data.clone());
        }
    });
    assert_same("qwen3next", |file, plain| {
        for (qkv, z) in named(plain, "attn_qkv").into_iter().zip(named(plain, "attn_gate")) {
            let (heads, gates) = (runs(qkv, 128), runs(z, 256));
            let of_key_head =
                |n: usize| [heads[n], heads[2 + n], heads[4 + 2 * n], heads[5 + 2 * n], gates[n]].concat();
            let (name, data) = (qkv.name.replace("attn_qkv", "ssm_in"), [0, 1].map(of_key_head).concat());
            file.remove_tensor(&qkv.name).remove_tensor(&z.name).set_tensor(&name, &[64, 1536], qkv.type_id, data);
        }
    });
}

#[test]
fn recurrent_layers_by_list_by_interval_or_by_default() {
    assert_same("qwen35", |file, _| _ = file.set("qwen35.full_attention_interval", 2u32));
    assert_same("qwen35", |file, _| _ = file.remove("qwen35.attention.recurrent_layers"));
    assert_same("qwen35", |file, _| {
        file.remove("qwen35.attention.recurrent_layers").remove("qwen35.full_attention_interval");
    });
}

#[test]
fn prediction_layers_are_not_among_the_models_own() {
    assert_same("qwen35", |file, plain| {
        for Tensor { name, dims, type_id, data } in named(plain, "blk.3.") {
            file.set_tensor(&name.replace("blk.3.", "blk.4."), dims, *type_id, data.clone());
        }
        file.set_tensor("blk.4.nextn.enorm.weight", &[64], 0, vec![0; 256]);
        file.set("qwen35.block_count", 5u32).set("qwen35.nextn_predict_layers", 1u32);
    });
}

#[test]
fn ollamas_blobs() {
    assert_same("qwen35-odd", |file, plain| {
        file.remove("qwen35.attention.recurrent_layers").remove("qwen35.full_attention_interval");
        file.set("qwen35.attention.head_count_kv", vec![2u32, 0, 2, 0]).set("qwen35.ssm.v_head_reordered", true);
        file.set("qwen35.mrope_sections", vec![2i32, 2, 1]).set("qwen35.rope.mrope_section", vec![2i32, 2, 1]);
        file.set("qwen35.rope.mrope_interleaved", true).set_tensor("mtp.fc.weight", &[64], 0, vec![0; 256]);
        rename_tensors(file, plain, "ssm_dt.bias", "ssm_dt");
        add_vision_tensors(file);
    });
    assert_same("gemma4-moe", |file, plain| {
        rename_tensors(file, plain, "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale");
        file.set_tensor("model.vision_tower.std_bias", &[64], 0, vec![0; 256]);
    });
}

#[test]
fn a_fault_is_refused_by_the_name_of_its_key_or_tensor() {
    let keys: [(&str, &str, Value, &str); 11] = [
        ("qwen35", "qwen35.ssm.group_count", 3u32.into(), "qwen35.ssm.group_count is 3"),
        ("qwen35", "qwen35.ssm.time_step_rank", 6u32.into(), "qwen35.ssm.time_step_rank is 6"),
        ("qwen35", "qwen35.ssm.state_size", 0u32.into(), "qwen35.ssm.state_size is missing or zero"),
        ("qwen35", "qwen35.ssm.state_size", (1u32 << 30).into(), "qwen35.ssm.state_size gives"),
        ("qwen35", "qwen35.ssm.state_size", 64u32.into(), "blk.0.attn_qkv.weight has shape"),
        ("qwen35", "qwen35.ssm.conv_kernel", 9u32.into(), "qwen35.ssm.conv_kernel is 9"),
        ("qwen35", "qwen35.attention.recurrent_layers", vec![true].into(), "recurrent_layers has no entry for layer 1"),
        ("qwen35", "qwen35.rope.dimension_sections", vec![8i32; 4].into(), "qwen35.rope.dimension_sections must"),
        (
            "gemma4-edge",
            "gemma4.attention.shared_kv_layers",
            4u32.into(),
            "shared_kv_layers is 4, which leaves layer 2",
        ),
        ("gemma4-edge", "gemma4.attention.shared_kv_layers", 99u32.into(), "shared_kv_layers is 99"),
        ("gemma4-edge", "gemma4.embedding_length_per_layer_input", 0u32.into(), "blk.0.inp_gate.weight has no place"),
    ];
    let refused = |case: &str, change: &dyn Fn(&mut Writer)| {
        let model = rewrite(&fixture(&format!("{case}.gguf")), |file| {
            change(file);
            file
        });
        refusal(&["plan", "--model", &model], b"")
    };
    for (case, key, value, expected) in keys {
        let message = refused(case, &|file| _ = file.set(key, value.clone()));
        assert!(message.contains(expected), "{message}");
    }
    for (case, tensor) in [
        ("qwen35", "blk.1.ssm_a"),
        ("qwen35", "blk.2.ssm_conv1d.weight"),
        ("qwen3next", "blk.0.ffn_gate_inp_shexp.weight"),
        ("gemma4-edge", "per_layer_token_embd.weight"),
        ("gemma4-edge", "rope_freqs.weight"),
        ("gemma4-moe", "blk.1.pre_ffw_norm_2.weight"),
    ] {
        let message = refused(case, &|file| _ = file.remove_tensor(tensor));
        assert!(message.contains(&format!("{tensor} is missing")), "{message}");
    }
}

#[test]
fn the_plan_charges_state_by_the_slot_and_a_shared_cache_once() {
    let plan = |case: &str| {
        let args = ["plan", "--model", &fixture(case), "--assume-memory", "8GiB", "--device", "cpu"];
        (candor_json(&args, b""), String::from_utf8(candor(&args, b"").stdout).unwrap())
    };
    let (hybrid, table) = plan("qwen35.gguf");
    let slot = 3 * 4 * (3 * 1024 + 4 * 128 * 128);
    assert_eq!(
        [&hybrid["kv"]["bytes_per_token"], &hybrid["kv"]["state_bytes"], &hybrid["kv"]["snapshots"]],
        [1024, slot, 19]
    );
    assert_eq!(hybrid["devices"][0]["kv_bytes"], 4 * 262_144 * 1024 + 23 * slot);
    assert!(
        table.contains("3 recurrent layers take 804.00 KiB for each of 4 running requests and 19 snapshots"),
        "{table}"
    );

    let (edge, table) = plan("gemma4-edge.gguf");
    assert_eq!([&edge["kv"]["bytes_per_token"], &edge["kv"]["state_bytes"]], [2048, 0]);
    assert!(
        table.contains("3 layers read the caches of others") && table.contains("leaves 192 of 256 pairs"),
        "{table}"
    );
}

#[test]
fn a_model_may_have_no_attention_at_all() {
    let model = rewrite(&fixture("qwen35.gguf"), |file| {
        let plain: Gguf = open(&fixture("qwen35.gguf"));
        named(&plain, "blk.3.").iter().for_each(|tensor| _ = file.remove_tensor(&tensor.name));
        file.set("qwen35.block_count", 3u32).remove("qwen35.rope.freq_base").remove("qwen35.rope.dimension_count")
    });
    let server = Server::start(&model, &["--ctx", "1024"]);
    let [cold, warm] = [(); 2].map(|()| server.complete(prompt(300), json!({"logprobs": 1, "max_tokens": 3})).ok());
    assert_eq!(
        (&warm["choices"], number(&warm["usage"]["prompt_tokens_details"]["cached_tokens"])),
        (&cold["choices"], 296)
    );
}

#[test]
fn a_resumed_chat_equals_a_cold_one() {
    let flags = ["--ctx", "2048", "--on-overflow", "truncate"];
    let server = Server::start(&fixture("qwen35moe-yarn.gguf"), &flags);
    let mut messages = vec![json!({"role": "system", "content": "rules ".repeat(100)})];
    let ask = |messages: &[_], cached: bool| {
        let fields = json!({"max_tokens": 40, "ignore_eos": true, "logprobs": true, "n": 2, "cache_prompt": cached});
        let reply = server.chat(messages, fields).ok();
        let [all, cached] = ["/prompt_tokens", "/prompt_tokens_details/cached_tokens"]
            .map(|at| number(reply["usage"].pointer(at).unwrap()));
        (reply["choices"].clone(), all, cached, reply["context"]["truncation"].clone())
    };
    // The template's opening of the system message and of the user's, and what it ends a question with.
    let (opening, ending) = (600 + 10 + 5, 13);
    let (mut before, mut cut, mut cuts) = (ending, json!(null), 0);
    for turn in 0..9 {
        messages.push(user(&format!("step {turn} ").repeat(20)));
        let (choices, all, cached, truncation) = ask(&messages, true);
        let has_moved = truncation["dropped_messages"] != cut["dropped_messages"];
        assert_eq!(cached, if has_moved { opening } else { before - ending }, "turn {turn}");
        assert_eq!(choices, ask(&messages, false).0, "turn {turn}");
        messages.push(json!({"role": "assistant", "content": "done"}));
        (before, cut, cuts) = (all, truncation, cuts + usize::from(has_moved));
    }
    assert!(cuts > 0);
    assert_eq!(ask(&[messages[0].clone(), user("Another task.")], true).2, opening);
}
