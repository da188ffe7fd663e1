//! Every key that speaks of RoPE is applied, agrees with what is applied, or stops the load. `inspect` says the same.

use candor_models::gguf::Value;
use candor_models::{RopeOverrides, Spec, explain_rope};

use crate::decoder::open;
use crate::harness::{TempFile, candor, fixture, refusal, rewrite};

/// A reference case with these keys of its architecture set.
fn with(case: &str, keys: &[(&str, Value)]) -> TempFile {
    let model = fixture(&format!("{case}.gguf"));
    let plain = open(&model);
    let architecture = plain.metadata().string("general.architecture").unwrap().unwrap();
    rewrite(&model, |file| {
        keys.iter().fold(file, |file, (name, value)| file.set(&format!("{architecture}.{name}"), value.clone()))
    })
}

/// The RoPE settings as the plan shows them, or the refusal.
#[track_caller]
fn settings(model: &str) -> Result<serde_json::Value, String> {
    let file = open(model);
    let (spec, explained) = (Spec::read(&file, &RopeOverrides::default()), explain_rope(file.metadata()).join("\n"));
    assert_eq!(explained.contains("would refuse"), spec.is_err(), "{explained}");
    spec.map(|spec| serde_json::to_value(spec.rope()).unwrap()).map_err(|error| error.to_string())
}

#[test]
fn an_unusual_value_of_any_key_changes_the_settings_or_is_refused_by_name() {
    let under = |prefix: &str, names: &str, value: Value| {
        names.split_whitespace().map(|name| (format!("{prefix}{name}"), value.clone())).collect::<Vec<_>>()
    };
    let keys = [
        under("rope.", "freq_base freq_base_swa global.freq_base local.freq_base swa.freq_base", 3e4f32.into()),
        under("rope.", "dimension_count_swa swa.dimension_count", 16u32.into()),
        under("rope.", "partial_rotary_factor swa.partial_rotary_factor scaling_beta", 0.375f32.into()),
        under("rope.", "scale_linear scaling.factor swa.scaling.factor scaling.alpha", 3f32.into()),
        under("rope.", "swa.scaling.type", "longrope".into()),
        under("rope.scaling.", "beta_fast beta_slow yarn_beta_fast yarn_beta_slow", 5f32.into()),
        under("rope.scaling.", "attn_factor yarn_attn_factor mscale mscale_all_dim yarn_log_multiplier", 0.7f32.into()),
        under("rope.scaling.", "extrapolation_factor", 0.5f32.into()),
        under("rope.scaling.", "yarn_ext_factor", 7f32.into()),
        under("rope.scaling.", "original_context_length", 300u32.into()),
        under("rope.scaling.", "finetuned yarn_truncate", true.into()),
        under("attention.", "temperature_scale", 0.3f32.into()),
        under("attention.", "temperature_length compress_rope_freq_base rope_pattern", 300u32.into()),
        under("", "mrope_sections partial_rotary_factor yarn_mscale rope_theta", 2f32.into()),
    ]
    .concat();
    for case in "llama2 llama3 llama-linear qwen2-yarn gemma3 gpt-oss laguna-xs mistral3 mistral4 deepseek4".split(' ')
    {
        let usual = settings(&with(case, &[])).unwrap();
        for (name, value) in &keys {
            match settings(&with(case, &[(name, value.clone())])) {
                Ok(changed) => assert_ne!(changed, usual, "{case} ignores {name}"),
                Err(refusal) => assert!(refusal.contains(name), "{case}, {name}: {refusal}"),
            }
        }
    }
}

#[test]
fn a_key_that_loses_is_named_with_the_one_that_it_loses_to() {
    let slides = ("attention.sliding_window", Value::U32(64));
    let all_slide = ("attention.sliding_window_pattern", Value::from(vec![true; 6]));
    let no_lengths = [("rope.scaling.factor", 0f32.into()), ("rope.scaling.original_context_length", 0u32.into())];
    for (case, keys, loser, winner) in [
        ("llama-linear", vec![("rope.scale_linear", 2f32.into())], "scale_linear is 2", "scaling.factor is 4"),
        ("llama-linear", vec![("rope.scaling.type", "none".into())], "scaling.factor is 4", "scaling.type is none"),
        ("gpt-oss", vec![("rope.scaling.type", "linear".into())], "yarn_beta_fast is 32", "scaling.type is linear"),
        ("gpt-oss", vec![("rope.swa.scaling.type", "none".into())], "swa.scaling.type is none", "type (yarn)"),
        ("gemma3", vec![("rope.swa.scaling.type", "linear".into())], "swa.scaling.type is linear", "does not scale"),
        ("gemma3", vec![all_slide], "scaling.factor is 8", "every layer slides"),
        ("llama2", vec![("rope.partial_rotary_factor", 0.5f32.into())], "factor is 0.5", "dimension_count is 64"),
        ("llama2", vec![("rope.freq_base_swa", 5e5f32.into())], "freq_base_swa is 500000", "no layer slides"),
        ("llama2", vec![slides, ("rope.freq_base_swa", 5e5f32.into())], "freq_base is 10000", "freq_base_swa"),
        ("mistral3", vec![("rope.scaling.yarn_attn_factor", 1.5f32.into())], "multiplier is 1", "yarn_attn_factor"),
        ("qwen2-yarn", no_lengths.to_vec(), "scaling.type is yarn", "neither qwen2.rope.scaling.factor"),
    ] {
        let model = with(case, &keys);
        let message = settings(&model).unwrap_err();
        assert!([loser, winner, "--allow-unknown-rope-keys"].iter().all(|part| message.contains(part)), "{message}");
        let allowed = Spec::read(&open(&model), &RopeOverrides { allow_unknown_keys: true, ..Default::default() });
        assert!(allowed.unwrap().warnings().iter().any(|warning| warning.contains(loser)), "{loser}");
    }
}

#[test]
fn a_key_that_agrees_or_is_unset_changes_nothing() {
    for (case, name, value) in [
        ("llama-linear", "rope.scale_linear", Value::U32(4)),
        ("llama2", "rope.partial_rotary_factor", 1f32.into()),
        ("llama2", "rope.freq_base_swa", 1e4f32.into()),
        ("llama2", "rope.scaling.original_context_length", 4096u32.into()),
        ("llama2", "rope.scaling.type", "".into()),
        ("llama2", "rope.scaling.factor", 0f32.into()),
        ("llama2", "rope.scaling.beta_fast", 0f32.into()),
        ("llama2", "rope.scaling.yarn_log_multiplier", 0f32.into()),
        ("llama2", "vision.rope.freq_base", 100f32.into()),
        ("llama2", "properties", "of another kind".into()),
        ("gpt-oss", "rope.swa.scaling.type", "yarn".into()),
        ("gpt-oss", "rope.swa.scaling.factor", 32f32.into()),
        ("deepseek4", "rope.freq_base_swa", 1e4f32.into()),
    ] {
        assert_eq!(settings(&with(case, &[(name, value)])), settings(&with(case, &[])), "{name}");
    }
    // Ollama writes a sliding base into every gemma3 file, even if no layer slides.
    let all_full = with("gemma3", &[("attention.sliding_window_pattern", vec![false; 6].into())]);
    assert_eq!(settings(&all_full).unwrap()[0]["layers"].as_array().unwrap().len(), 6);
    assert!(Spec::read(&open(&all_full), &RopeOverrides::default()).unwrap().warnings().is_empty());
}

#[test]
fn a_key_under_another_prefix_must_repeat_the_files_own() {
    for key in ["llama.rope.scaling.factor", "rope.scaling.factor"] {
        let stating = |factor: f32| settings(&rewrite(&fixture("qwen2-yarn.gguf"), |file| file.set(key, factor)));
        assert!(stating(8.0).is_ok() && stating(2.0).unwrap_err().contains(key));
    }
}

#[test]
fn a_flag_that_reaches_no_layer_is_refused() {
    let model = with("llama2", &[("attention.sliding_window", 64u32.into()), ("rope.freq_base_swa", 1e4f32.into())]);
    assert!(refusal(&["plan", "--model", &model, "--rope-freq-base", "500000"], b"").contains("no effect"));
}

#[test]
fn an_unknown_key_is_a_warning_with_the_flag() {
    let model = with("llama2", &[("rope.yarn_mscale", 1f32.into())]);
    let output = candor(&["plan", "--model", &model, "--allow-unknown-rope-keys"], b"");
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success() && text.contains("llama.rope.yarn_mscale"), "{text}");
}

#[test]
fn a_sliding_window_between_the_declared_and_the_scaled_window_still_slides() {
    let model = with("gpt-oss", &[("context_length", 100u32.into())]);
    let spec = Spec::read(&open(&model), &RopeOverrides::default()).unwrap();
    assert_eq!((spec.trained_context(), spec.scaled_context()), (100, 131072));
    assert!(spec.cache_groups(candor_kernels::KvType::F16).iter().any(|group| group.policy.window == Some(128)));
}

#[test]
fn a_files_own_factor_allows_a_window_beyond_its_declared_one() {
    let model = with("gpt-oss", &[("context_length", 4096u32.into())]);
    let plan = candor(&["plan", "--model", &model, "--ctx", "131072", "--json"], b"");
    assert_eq!(serde_json::from_slice::<serde_json::Value>(&plan.stdout).unwrap()["window"], 131_072);
    assert!(refusal(&["plan", "--model", &model, "--ctx", "131073"], b"").contains("trained window of 131072"));
}
