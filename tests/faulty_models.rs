//! A file that candor cannot run rightly is refused with the cause, and no header makes it panic.

use std::panic::{AssertUnwindSafe, catch_unwind};

use candor_models::gguf::{Gguf, Tensor, Value, Writer};
use candor_models::tokenizer::Tokenizer;
use candor_models::{architectures, explain_rope};

use crate::decoder::{open, run};
use crate::harness::{BYTE_MODEL, fixture, refusal, rewrite};

/// Between them, these have every kind of layer.
const CASES: [&str; 6] = ["llama3", "gemma3", "gpt-oss", "laguna-xs", "deepseek-v3", "deepseek4"];

#[track_caller]
fn assert_refused(model: &str, words: &[&str], change: impl FnOnce(&mut Writer) -> &mut Writer) {
    let model = rewrite(model, change);
    let message = refusal(&["plan", "--model", &model], b"");
    assert!(words.iter().chain([&&*model]).all(|word| message.contains(word)), "{message}");
}

#[test]
fn an_unknown_architecture_is_refused_with_the_known_ones() {
    let words: Vec<_> = architectures().chain(["\"mamba\""]).collect();
    assert_refused(BYTE_MODEL, &words, |file| file.set("general.architecture", "mamba"));
}

#[test]
fn a_faulty_tensor_is_named() {
    const UP: &str = "blk.1.ffn_up.weight";
    assert_refused(BYTE_MODEL, &[UP, "TQ2_0", "Q4_K"], |file| file.set_tensor(UP, &[256, 128], 35, vec![0; 66 * 128]));
    assert_refused(BYTE_MODEL, &[UP, "type 200"], |file| file.set_tensor(UP, &[64, 128], 200, vec![0; 64]));
    assert_refused(BYTE_MODEL, &[UP, "[128, 64]", "[64, 128]"], |file| {
        file.set_tensor(UP, &[128, 64], 1, vec![0; 16384])
    });
    assert_refused(BYTE_MODEL, &[UP, "missing"], |file| file.remove_tensor(UP));
    const EXTRA: &str = "blk.0.attn_q_norm.weight";
    assert_refused(BYTE_MODEL, &[EXTRA, "no place"], |file| file.set_tensor(EXTRA, &[64], 0, vec![0; 256]));
}

#[test]
fn an_impossible_key_is_named() {
    for (name, value, words) in [
        ("block_count", Value::U64(1 << 40), "block_count is 1099511627776"),
        ("block_count", 1_000_000.into(), "blk.2."),
        ("block_count", 1.into(), "blk.1."),
        ("nextn_predict_layers", 2.into(), "nextn_predict_layers is 2"),
        ("embedding_length", (-64).into(), "embedding_length"),
        ("attention.head_count", 0.into(), "head_count is missing or zero"),
        ("attention.head_count", vec![4].into(), "head_count has no entry for layer 1"),
        ("attention.causal", false.into(), "--pooling mean"),
        ("expert_used_count", 9.into(), "expert_used_count is 9"),
        ("expert_group_count", 3.into(), "of 3 groups"),
        ("expert_gating_func", 3.into(), "expert_gating_func is 3"),
    ] {
        assert_refused(&fixture("deepseek-v3.gguf"), &[words], |file| file.set(&format!("deepseek2.{name}"), value));
    }
}

/// Does all that the commands do with a file, up to its logits. Whether it runs or is refused, it must not panic.
fn runs(model: &str, what: &str) -> bool {
    let attempt = || {
        let Ok(file) = Gguf::open(model.as_ref()) else { return false };
        assert!(!explain_rope(file.metadata()).is_empty());
        run(&file, 6).is_ok() && (!what.contains("tokenizer") || Tokenizer::new(file.metadata()).is_ok())
    };
    catch_unwind(AssertUnwindSafe(attempt)).unwrap_or_else(|_| panic!("{what} causes a panic"))
}

#[test]
fn no_value_of_any_key_causes_a_panic() {
    let also = [
        "attention.sliding_window",
        "attention.sliding_window_pattern",
        "attention.temperature_length",
        "expert_group_count",
        "expert_group_used_count",
        "final_logit_softcapping",
        "nextn_predict_layers",
        "rope.dimension_count_swa",
        "rope.swa.partial_rotary_factor",
    ];
    let mut values = [0, 1, 2, 3, 66, i32::MAX, -1].map(Value::from).to_vec();
    values.extend([1e-300, 1e300, f64::NAN].map(Value::from));
    values.extend([u64::MAX.into(), "".into(), vec![1, 0, 2, 1, 0, 1].into()]);
    for case in CASES {
        let model = fixture(&format!("{case}.gguf"));
        let metadata = open(&model).metadata().clone();
        let architecture = metadata.string("general.architecture").unwrap().unwrap();
        let read = |key: &&str| key.starts_with(architecture) || key.starts_with("tokenizer") && case == CASES[0];
        let keys =
            metadata.keys().filter(read).map(str::to_owned).chain(also.map(|key| format!("{architecture}.{key}")));
        let mut outcomes = Vec::new();
        for key in keys {
            outcomes.push(runs(&rewrite(&model, |file| file.remove(&key)), &format!("removing {key}")));
            for value in &values {
                outcomes
                    .push(runs(&rewrite(&model, |file| file.set(&key, value.clone())), &format!("{key} = {value}")));
            }
        }
        assert!(outcomes.contains(&true) && outcomes.contains(&false));
    }
}

#[test]
fn any_other_shape_of_any_tensor_is_refused() {
    for case in CASES {
        let model = fixture(&format!("{case}.gguf"));
        let file = open(&model);
        let in_later_layer = |name: &str| name.starts_with("blk.") && !name.starts_with("blk.1.");
        for Tensor { name, dims, type_id, data } in file.tensors().iter().filter(|tensor| !in_later_layer(&tensor.name))
        {
            let resized = |axis: usize, size: usize| [&dims[..axis], &[size], &dims[axis + 1..]].concat();
            let mut shapes = vec![vec![], [&dims[..], &[0]].concat(), [&[1], &dims[..]].concat()];
            shapes.extend((0..dims.len()).flat_map(|axis| [resized(axis, 0), resized(axis, dims[axis] - 1)]));
            // Axes of one add nothing to a single value, so these are its own shape.
            shapes.retain(|shape| *dims != [1] || shape.contains(&0));
            for shape in shapes {
                let what = format!("{case} with {name} of shape {shape:?}");
                let ran = runs(&rewrite(&model, |file| file.set_tensor(name, &shape, *type_id, data.clone())), &what);
                // Where embeddings are tied, nothing else tells how many there should be.
                assert!(!ran || name == "token_embd.weight", "{what} runs");
            }
        }
    }
}
