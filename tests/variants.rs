//! Converters have laid the same model out in different ways. Each must give the result of the plain file.

use candor_kernels::Format;
use candor_models::gguf::{Gguf, Tensor, Value, Writer};

use crate::decoder::{distance, logits, open};
use crate::harness::{candor_json, fixture, refusal, rewrite};

/// `change` is given the plain file too, to read from.
#[track_caller]
pub fn assert_same(case: &str, change: impl FnOnce(&mut Writer, &Gguf)) {
    let plain = fixture(&format!("{case}.gguf"));
    let variant = rewrite(&plain, |file| {
        change(file, &open(&plain));
        file
    });
    let difference = distance(&logits(&plain), &logits(&variant));
    assert!(difference < 1e-3, "{case} differs by {difference}");
}

/// The tensors with `part` in their names, of which there must be some.
pub fn named<'a>(plain: &'a Gguf, part: &str) -> Vec<&'a Tensor> {
    let tensors: Vec<_> = plain.tensors().iter().filter(|tensor| tensor.name.contains(part)).collect();
    assert!(!tensors.is_empty(), "no tensor has {part} in its name");
    tensors
}

pub fn rename_tensors(file: &mut Writer, plain: &Gguf, from: &str, to: &str) {
    for Tensor { name, dims, type_id, data } in named(plain, from) {
        file.remove_tensor(name).set_tensor(&name.replace(from, to), dims, *type_id, data.clone());
    }
}

pub fn rename_keys(file: &mut Writer, plain: &Gguf, from: &str, to: &str) {
    let keys: Vec<_> = plain.metadata().iter().filter(|(key, _)| key.contains(from)).collect();
    assert!(!keys.is_empty(), "no key has {from} in its name");
    for (key, value) in keys {
        file.remove(key).set(&key.replace(from, to), value.clone());
    }
}

/// Joins the rows of several projections, expert by expert.
pub fn fuse(file: &mut Writer, plain: &Gguf, stems: &[&str], fused: &str) {
    for first in named(plain, stems[0]) {
        let parts: Vec<_> = stems.iter().map(|stem| named(plain, &first.name.replace(stems[0], stem))[0]).collect();
        let (axis, mut dims) = (usize::from(first.name.ends_with("weight")), first.dims.clone());
        dims[axis] = parts.iter().map(|part| part.dims[axis]).sum();
        let (experts, mut data) = (dims[axis + 1..].iter().product(), Vec::new());
        for expert in 0..experts {
            data.extend(parts.iter().flat_map(|part| part.data.chunks(part.data.len() / experts).nth(expert).unwrap()));
        }
        for part in parts {
            file.remove_tensor(&part.name);
        }
        file.set_tensor(&first.name.replace(stems[0], fused), &dims, first.type_id, data);
    }
}

pub fn fuse_attention(file: &mut Writer, plain: &Gguf) {
    fuse(file, plain, &["attn_q.", "attn_k.", "attn_v."], "attn_qkv.");
}

fn fuse_experts(file: &mut Writer, plain: &Gguf) {
    fuse(file, plain, &["ffn_gate_exps.", "ffn_up_exps."], "ffn_gate_up_exps.");
}

/// They are of a type that candor does not run, which must not matter.
pub fn add_vision_tensors(file: &mut Writer) {
    for name in ["v.blk.0.attn_q.weight", "mm.linear_1.weight"] {
        file.set_tensor(name, &[256], 35, vec![0; 66]);
    }
}

#[test]
fn fused_projections() {
    for case in ["qwen2-yarn", "laguna-xs", "gpt-oss"] {
        assert_same(case, fuse_attention);
    }
    for case in ["qwen3moe", "deepseek-v3", "gpt-oss"] {
        assert_same(case, fuse_experts);
    }
}

#[test]
fn numbers_of_any_width() {
    let widths: [fn(u64) -> Value; 3] =
        [Value::U64, |n| Value::I64(n as i64), |n| u8::try_from(n).map_or(Value::I32(n as i32), Value::U8)];
    for (case, width) in ["laguna-xs", "deepseek-v3", "gemma3"].into_iter().zip(widths) {
        assert_same(case, |file, plain| {
            for (key, value) in plain.metadata().iter() {
                match (value, value.as_integer(), plain.metadata().integers(key)) {
                    (Value::F32(number), ..) => file.set(key, f64::from(*number)),
                    (_, Some(number), _) => file.set(key, width(number)),
                    (.., Ok(Some(numbers))) => file.set(key, numbers),
                    _ => continue,
                };
            }
        });
    }
}

#[test]
fn prediction_layers_and_vision_towers_are_skipped_and_cost_nothing() {
    let plain = fixture("deepseek-v3.gguf");
    let larger = rewrite(&plain, |file| {
        for Tensor { name, dims, type_id, data } in named(&open(&plain), "blk.1.") {
            file.set_tensor(&name.replace("blk.1.", "blk.2."), dims, *type_id, data.clone());
        }
        add_vision_tensors(file);
        file.set_tensor("blk.2.nextn.enorm.weight", &[64], Format::F32 as u32, vec![0; 256]);
        file.set("deepseek2.block_count", 3u32).set("deepseek2.nextn_predict_layers", 1u32)
    });
    assert_eq!(logits(&plain), logits(&larger));
    let plan = |model| candor_json(&["plan", "--model", model, "--assume-memory", "8GiB"], b"");
    assert_eq!(plan(&plain), plan(&larger));
}

#[test]
fn latent_attention_from_before_its_matrices_were_split() {
    assert_same("mistral4", |file, plain| {
        for (keys, values) in named(plain, "attn_k_b").into_iter().zip(named(plain, "attn_v_b")) {
            let ([unrotated, rank, heads], mut data) = (keys.dims[..].try_into().unwrap(), Vec::new());
            assert_eq!([keys.type_id, values.type_id], [Format::F16 as u32; 2]);
            for (head, values) in values.data.chunks(values.data.len() / heads).enumerate() {
                for (row, col) in (0..unrotated).flat_map(|row| (0..rank).map(move |col| (row, col))) {
                    data.extend_from_slice(&keys.data[2 * ((head * rank + col) * unrotated + row)..][..2]);
                }
                data.extend_from_slice(values);
            }
            let (name, dims) = (keys.name.replace("k_b", "kv_b"), [rank, heads * (unrotated + values.dims[1])]);
            file.remove_tensor(&keys.name).remove_tensor(&values.name).set_tensor(&name, &dims, keys.type_id, data);
        }
        rename_keys(file, plain, "_length_mla", "_length");
        file.set("mistral4.attention.head_count_kv", 4u32);
    });
}

#[test]
fn ollamas_gpt_oss() {
    let as_ollama = |file: &mut Writer, plain: &Gguf| {
        rename_keys(file, plain, "gpt-oss.", "gptoss.");
        file.set("general.architecture", "gptoss").remove("gptoss.rope.scaling.type");
        file.remove("gptoss.expert_feed_forward_length").remove("gptoss.rope.freq_base_swa");
        rename_tensors(file, plain, "attn_output", "attn_out");
        rename_tensors(file, plain, "attn_sinks.weight", "attn_sinks");
        rename_tensors(file, plain, "post_attention_norm", "ffn_norm");
    };
    assert_same("gpt-oss", as_ollama);

    let plain = fixture("gpt-oss.gguf");
    let earliest = rewrite(&plain, |file| {
        as_ollama(file, &open(&plain));
        fuse_experts(file, &open(&plain));
        file
    });
    assert!(refusal(&["plan", "--model", &earliest], b"").contains("interleave"));
}

#[test]
fn ollamas_laguna_before_and_after_its_migration() {
    let migrated = |file: &mut Writer, plain: &Gguf| {
        rename_keys(file, plain, "yarn_beta", "beta");
        rename_keys(file, plain, "yarn_attn_factor", "attn_factor");
        file.set("laguna.rope.partial_rotary_factor", 0.5f32).set("laguna.rope.swa.partial_rotary_factor", 1f32);
        file.set("laguna.rope.swa.scaling.type", "linear").set("laguna.rope.swa.scaling.factor", 1f32);
        file.set("laguna.attention.sliding_window_pattern", vec![false, true, true, true, false]);
    };
    assert_same("laguna-xs", migrated);
    assert_same("laguna-xs", |file, plain| {
        migrated(file, plain);
        rename_keys(file, plain, "freq_base_swa", "swa.freq_base");
        rename_keys(file, plain, "dimension_count_swa", "swa.dimension_count");
        rename_tensors(file, plain, "attn_gate", "attn_g");
    });
}

#[test]
fn ollamas_mistral3() {
    assert_same("mistral3", |file, plain| {
        rename_keys(file, plain, "yarn_beta", "beta");
        rename_keys(file, plain, "yarn_log_multiplier", "mscale_all_dim");
        rename_keys(file, plain, "attention.temperature_scale", "rope.scaling_beta");
        file.set("mistral3.rope.scaling.mscale", 1f32).set("mistral3.vision.rope.freq_base", 1e4f32);
        add_vision_tensors(file);
    });
}

#[test]
fn ollamas_gemma3() {
    assert_same("gemma3", |file, plain| {
        rename_keys(file, plain, "freq_base_swa", "local.freq_base");
        file.remove("gemma3.rope.scaling.type").remove("gemma3.rope.scaling.factor").remove("gemma3.rope.freq_base");
        file.set("gemma3.rope.global.freq_base", 1e6f32).set("gemma3.mm.tokens_per_image", 256u32);
        add_vision_tensors(file);
    });
}

#[test]
fn logits_are_capped_as_the_file_says_except_in_ollamas_gemma3_1b() {
    let plain = fixture("gemma3.gguf");
    let one_billion = rewrite(&plain, |file| {
        for layer in 6..26 {
            for Tensor { name, dims, type_id, data } in named(&open(&plain), "blk.0.") {
                file.set_tensor(&name.replace("blk.0.", &format!("blk.{layer}.")), dims, *type_id, data.clone());
            }
        }
        file.set("gemma3.block_count", 26u32).remove("gemma3.attention.sliding_window_pattern")
    });
    let capped = rewrite(&one_billion, |file| file.set("gemma3.final_logit_softcapping", 2f32));
    let blob = rewrite(&capped, |file| file.set("gemma3.rope.global.freq_base", 1e6f32));
    let free = logits(&one_billion);
    assert!(logits(&capped).iter().zip(&free).all(|(capped, free)| (capped - 2.0 * (free / 2.0).tanh()).abs() < 1e-6));
    assert_eq!(logits(&blob), free);
    let migrated = rewrite(&one_billion, |file| file.set("gemma3.final_logit_softcapping", 30f32));
    assert_eq!(logits(&migrated), free);
    let other_size = rewrite(&plain, |file| file.set("gemma3.final_logit_softcapping", 30f32));
    assert_ne!(logits(&other_size), logits(&plain));
}
