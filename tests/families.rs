//! What is particular to the files of single families, and files that only go with a model.

use candor_kernels::Format;
use candor_models::gguf::Tensor;

use crate::harness::{BYTE_MODEL, Server, fixture, refusal, rewrite};
use crate::variants::{assert_same, named, rename_keys};

#[test]
fn the_window_that_is_asked_for_chooses_long_ropes_factors() {
    for (window, choice) in [("1024", "short"), ("1025", "long"), ("auto", "long")] {
        let log = Server::start(&fixture("phi-long.gguf"), &["--ctx", window]).log();
        assert!(log.contains(&format!("LongRoPE has its {choice} factors")), "{log}");
    }
    let partial = rewrite(&fixture("phi-long.gguf"), |file| file.remove_tensor("rope_factors_long.weight"));
    assert!(refusal(&["plan", "--model", &partial], b"").contains("rope_factors_long"));
}

#[test]
fn ollamas_glm() {
    assert_same("glm4-flash", |file, plain| {
        rename_keys(file, plain, "deepseek2.", "glm4moelite.");
        for name in ["key_length", "value_length"] {
            for (from, to) in [("", "_mla"), ("_mla", "")] {
                let length = plain.metadata().get(&format!("deepseek2.attention.{name}{from}")).unwrap();
                file.set(&format!("glm4moelite.attention.{name}{to}"), length.clone());
            }
        }
        file.set("general.architecture", "glm4moelite").set("glm4moelite.attention.head_count_kv", 2u32);
    });
}

/// NVFP4 files have these. Here each matrix has the sign of its weights in it, and each expert has its own size.
#[test]
fn a_matrix_is_multiplied_by_the_scale_beside_it() {
    assert_same("qwen3moe", |file, plain| {
        let matrices = named(plain, "blk.").into_iter().filter(|tensor| tensor.type_id == Format::F16 as u32);
        for Tensor { name, dims, data, .. } in matrices {
            let scales = Vec::from_iter((0..*dims.get(2).unwrap_or(&1)).map(|part| -(2f32.powi(part as i32 % 3))));
            let (halves, mut scaled) = (data.as_chunks::<2>().0, Vec::new());
            for (part, scale) in halves.chunks(dims[0] * dims[1]).zip(&scales) {
                scaled.extend(
                    part.iter().flat_map(|half| (half::f16::from_le_bytes(*half).to_f32() / scale).to_le_bytes()),
                );
            }
            let bytes = Vec::from_iter(scales.iter().flat_map(|scale| scale.to_le_bytes()));
            file.set_tensor(name, dims, Format::F32 as u32, scaled);
            file.set_tensor(&name.replace(".weight", ".scale"), &[scales.len()], Format::F32 as u32, bytes);
        }
    });
}

#[test]
fn what_is_not_a_model_is_named_for_what_it_is() {
    for (key, value, phrase) in [
        ("general.architecture", "clip", "a projector"),
        ("general.type", "adapter", "a LoRA adapter"),
        ("general.architecture", "eagle3", "a draft head"),
        ("general.architecture", "gemma3n", "the nearest is gemma4"),
    ] {
        let message = refusal(&["plan", "--model", &rewrite(BYTE_MODEL, |file| file.set(key, value))], b"");
        assert!(message.contains(phrase), "{message}");
    }
}
