//! The expected figures are those of published models' settings, worked out from the YaRN paper's formula.

use std::f64::consts::TAU;

use super::*;
use crate::gguf::{Metadata, Value};
use crate::{arch, explain_rope};

struct Made {
    rope: Arc<Rope>,
    trained: usize,
    scaled: usize,
    logit_factor: f64,
    warnings: String,
}

fn metadata(architecture: &str, keys: &[(&str, Value)]) -> Metadata {
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", architecture).set(&format!("{architecture}.context_length"), 40960u32);
    let shape = [("block_count", 1u32.into()), ("attention.key_length", 64u32.into())];
    for (name, value) in shape.iter().chain(keys) {
        metadata.set(&format!("{architecture}.{name}"), value.clone());
    }
    metadata
}

/// The last layer of a model that has a full one and then, if `sliding`, a sliding one.
fn make_layer(
    architecture: &str,
    keys: &[(&str, Value)],
    flags: RopeOverrides,
    dims: usize,
    sliding: bool,
) -> Result<Made> {
    let metadata = metadata(architecture, keys);
    let mut positions = Positions::read(Keys::new(&metadata)?, arch::find(architecture)?.rope, &flags)?;
    let mut rope = positions.rope(0, false, dims)?;
    if sliding {
        rope = positions.rope(1, true, dims)?;
    }
    let (trained, scaled) = (positions.trained_context(), positions.scaled_context());
    let logit_factor = positions.logit_factor();
    Ok(Made { rope, trained, scaled, logit_factor, warnings: positions.into_reports()?.1.join("\n") })
}

fn make(architecture: &str, keys: &[(&str, Value)], dims: usize) -> Made {
    make_layer(architecture, keys, RopeOverrides::default(), dims, false).unwrap()
}

fn yarn(base: f32, factor: f32, original: u32, more: &[(&'static str, f32)]) -> Vec<(&'static str, Value)> {
    let mut keys = vec![
        ("rope.freq_base", base.into()),
        ("rope.scaling.type", "yarn".into()),
        ("rope.scaling.factor", factor.into()),
        ("rope.scaling.original_context_length", original.into()),
    ];
    keys.extend(more.iter().map(|(name, value)| (*name, Value::from(*value))));
    keys
}

#[track_caller]
fn assert_near(found: f64, expected: f64) {
    assert!((found / expected - 1.0).abs() < 1e-5, "{found} is not {expected}");
}

const MULTIPLIER: &str = "rope.scaling.yarn_log_multiplier";
const ATTN_FACTOR: &str = "rope.scaling.yarn_attn_factor";

#[test]
fn published_settings_give_the_known_frequencies_and_magnitudes() {
    let fast = [("rope.scaling.yarn_beta_fast", 64.0), (ATTN_FACTOR, 1.346_573_5)];
    for (architecture, keys, dims, pair, frequency, magnitude, logit_factor) in [
        ("gpt-oss", yarn(1.5e5, 32.0, 4096, &[]), 64, 12, 6.794959e-3, 1.3465736, 1.0),
        ("laguna", yarn(5e5, 32.0, 8192, &fast), 64, 12, 4.081406e-3, 1.3465736, 1.0),
        ("laguna", yarn(5e5, 32.0, 8192, &[(ATTN_FACTOR, 1.0)]), 64, 13, 2.755782e-3, 1.3465736, 1.0),
        ("mistral4", yarn(1e4, 128.0, 8192, &[(MULTIPLIER, 0.1)]), 64, 18, 3.048268e-3, 1.0, 2.20583),
        ("mistral3", yarn(1e6, 16.0, 16384, &[(MULTIPLIER, 1.0)]), 128, 28, 1.325179e-3, 1.0, 1.0),
        ("deepseek2", yarn(1e4, 40.0, 4096, &[(MULTIPLIER, 0.1)]), 64, 16, 5.5e-3, 1.0, 1.87385),
        ("deepseek2", yarn(1e4, 40.0, 4096, &[]), 64, 16, 5.5e-3, 1.368888, 1.0),
    ] {
        let made = make(architecture, &keys, dims);
        assert_near(made.rope.frequencies[pair], frequency);
        assert_near(made.rope.magnitude, magnitude);
        assert_near(made.logit_factor, logit_factor);
        assert_eq!(made.warnings, "");
    }
}

#[test]
fn the_file_may_ask_for_a_rounded_ramp() {
    let mut keys = yarn(1.5e5, 32.0, 4096, &[]);
    keys.push(("rope.scaling.yarn_truncate", true.into()));
    assert_near(make("gpt-oss", &keys, 64).rope.frequencies[13], 4.069555e-3);
}

#[test]
fn flags_stretch_the_window_and_replace_the_files_magnitude() {
    let flags = RopeOverrides {
        scaling: Some(RopeScaling::Yarn),
        scale: Some(4.0),
        original_context: Some(32768),
        ..Default::default()
    };
    for keys in [vec![("rope.freq_base", 1e6f32.into())], yarn(1e6, 8.0, 4096, &[(ATTN_FACTOR, 1.1)])] {
        let made = make_layer("qwen3", &keys, flags, 128, false).unwrap();
        assert_eq!(made.trained, 131072);
        assert_near(made.rope.frequencies[31], 8.029597e-4);
        assert_near(made.rope.magnitude, 1.1386294);
    }
    let guessed = make_layer("qwen3", &[], RopeOverrides { original_context: None, ..flags }, 128, false).unwrap();
    assert!(guessed.warnings.contains("--yarn-orig-ctx"));
}

#[test]
fn turning_scaling_off_leaves_the_original_window() {
    let flags = RopeOverrides { scaling: Some(RopeScaling::None), ..Default::default() };
    for (keys, window) in [(yarn(1e4, 10.0, 4096, &[]), 4096), (vec![("rope.scale_linear", 4f32.into())], 10240)] {
        let made = make_layer("llama", &keys, flags, 64, false).unwrap();
        assert_eq!((made.trained, &made.rope), (window, &make("llama", &[], 64).rope));
    }
}

#[test]
fn each_reading_of_yarn_attn_factor() {
    for (stored, magnitude, warns) in
        [(1.138_629_4, 1.1386294, false), (0.878_248_9, 1.0, false), (1.0, 1.0, true), (1.3, 1.3, true)]
    {
        let keys = yarn(1e6, 4.0, 8192, &[(ATTN_FACTOR, stored)]);
        let made = make("qwen3", &keys, 128);
        assert_near(made.rope.magnitude, magnitude);
        assert_eq!(made.warnings.contains("--rope-magnitude"), warns);
        let flags = RopeOverrides { magnitude: Some(1.25), ..Default::default() };
        assert_eq!(make_layer("qwen3", &keys, flags, 128, false).unwrap().rope.magnitude, 1.25);
    }
}

#[test]
fn ollamas_spellings_mean_the_same() {
    let usual = yarn(5e5, 32.0, 8192, &[("rope.scaling.yarn_beta_fast", 64.0), ("rope.freq_base_swa", 1e4)]);
    let more =
        [("rope.scaling.beta_fast", 64.0), ("rope.swa.freq_base", 1e4), ("rope.scaling.attn_factor", 1.346_573_6)];
    for sliding in [false, true] {
        let [a, b] = [&usual, &yarn(5e5, 32.0, 8192, &more)]
            .map(|keys| make_layer("laguna", keys, RopeOverrides::default(), 64, sliding).unwrap().rope);
        assert_eq!(a.frequencies, b.frequencies);
        assert_near(a.magnitude, b.magnitude);
    }
    let untyped: Vec<_> =
        yarn(1.5e5, 32.0, 4096, &[]).into_iter().filter(|(name, _)| !name.ends_with("type")).collect();
    assert_near(make("gptoss", &untyped, 64).rope.frequencies[12], 6.794959e-3);
    for (name, value, fastest) in
        [("context_length", 131072, 0.125), ("block_count", 34, 0.125), ("block_count", 26, 1.0)]
    {
        let gemma = [(name, value.into()), ("rope.global.freq_base", 1e6f32.into())];
        assert_eq!(make("gemma3", &gemma, 64).rope.frequencies[0], fastest);
    }
}

#[test]
fn nonsense_is_refused_by_name() {
    for (name, value) in [
        ("rope.scaling.type", Value::from("spiral")),
        ("rope.scaling.type", "longrope".into()),
        ("rope.scaling.yarn_twist", 2f32.into()),
        ("rope.scaling.factor", f32::NAN.into()),
        ("rope.scaling.factor", (-2f32).into()),
        ("rope.scaling.factor", "4".into()),
        ("rope.scaling.yarn_beta_fast", 0.5f32.into()),
        ("rope.freq_base", 0f32.into()),
        ("rope.dimension_count", 66u32.into()),
        ("rope.dimension_count", 31u32.into()),
        ("context_length", 0u32.into()),
    ] {
        let keys = [yarn(1e4, 4.0, 1024, &[]), vec![(name, value)]].concat();
        let error = make_layer("llama", &keys, RopeOverrides::default(), 64, false).err().expect(name);
        assert!(error.to_string().contains(&format!("llama.{name}")), "{error}");
    }
}

#[test]
fn a_flag_that_would_do_nothing_is_refused() {
    let none = RopeOverrides::default();
    for (flags, remedy) in [
        (RopeOverrides { scaling: Some(RopeScaling::Yarn), ..none }, "--rope-scale"),
        (RopeOverrides { original_context: Some(4096), ..none }, "--rope-scaling yarn"),
        (RopeOverrides { scaling: Some(RopeScaling::None), scale: Some(2.0), ..none }, "--rope-scaling"),
        (RopeOverrides { scale: Some(0.0), ..none }, "--rope-scale"),
    ] {
        assert!(make_layer("llama", &[], flags, 64, false).err().unwrap().to_string().contains(remedy));
    }
}

#[test]
fn an_extrapolation_factor_that_is_unset_or_repeats_the_factor_leaves_the_ramp_alone() {
    for value in [-1.0, 4.0] {
        let made = make("llama", &yarn(1e4, 4.0, 1024, &[("rope.scaling.yarn_ext_factor", value)]), 64);
        assert_eq!(made.rope, make("llama", &yarn(1e4, 4.0, 1024, &[]), 64).rope);
    }
}

#[test]
fn yarn_without_a_factor_takes_it_from_the_two_lengths() {
    let (stated, derived) = (yarn(1e4, 10.0, 4096, &[]), yarn(1e4, 0.0, 4096, &[]));
    assert_eq!(make("llama", &derived, 64).rope, make("llama", &stated, 64).rope);
    let flags = RopeOverrides { original_context: Some(4096), ..Default::default() };
    let made = make_layer("llama", &yarn(1e4, 0.0, 0, &[]), flags, 64, false).unwrap();
    assert_eq!((made.trained, made.rope), (40960, make("llama", &stated, 64).rope));
}

#[test]
fn only_a_stated_original_window_is_stretched_past_the_declared_one() {
    let linear = |original| [yarn(1e4, 4.0, original, &[]), vec![("rope.scaling.type", "linear".into())]].concat();
    for (keys, scaled) in [
        (yarn(1e4, 4.0, 32768, &[]), 131072),
        (yarn(1e4, 4.0, 1024, &[]), 40960),
        (yarn(1e4, 4.0, 0, &[]), 40960),
        (yarn(1e4, 1e30, 32768, &[]), i32::MAX as usize),
        (linear(40960), 163840),
        (linear(10240), 40960),
        (linear(0), 40960),
    ] {
        let made = make("qwen3", &keys, 64);
        assert_eq!((made.trained, made.scaled), (40960, scaled));
    }
    let flags = RopeOverrides { scale: Some(2.0), ..Default::default() };
    let made = make_layer("qwen3", &yarn(1e4, 4.0, 32768, &[]), flags, 64, false).unwrap();
    assert_eq!((made.trained, made.scaled), (65536, 65536));
}

#[test]
fn a_migrated_gemma3_blob_with_ollamas_early_window_is_still_scaled() {
    for (context, layers, fastest) in [(8192u32, 34u32, 0.125), (8192, 26, 1.0), (32768, 34, 1.0)] {
        let keys = [
            ("context_length", context.into()),
            ("block_count", layers.into()),
            ("attention.layer_norm_rms_epsilon", 1e-6f32.into()),
        ];
        assert_eq!(make("gemma3", &keys, 64).rope.frequencies[0], fastest);
    }
}

#[test]
fn a_flag_settles_the_keys_that_it_replaces() {
    let none = RopeOverrides::default();
    let scaling = |kind| RopeOverrides { scaling: Some(kind), ..none };
    let retyped = |kind: &str| {
        [yarn(1e4, 4.0, 1024, &[("rope.scaling.yarn_beta_fast", 64.0)]), vec![("rope.scaling.type", kind.into())]]
            .concat()
    };
    let with = |more| yarn(1e4, 4.0, 1024, more);
    for (keys, flags) in [
        (retyped("none"), scaling(RopeScaling::None)),
        (retyped("none"), scaling(RopeScaling::Yarn)),
        (retyped("linear"), scaling(RopeScaling::Linear)),
        (with(&[("rope.scale_linear", 2.0)]), RopeOverrides { scale: Some(8.0), ..none }),
        (with(&[("rope.swa.scaling.factor", 2.0)]), RopeOverrides { scale: Some(8.0), ..none }),
        (with(&[("rope.global.freq_base", 5e5)]), RopeOverrides { base: Some(1e6), ..none }),
        (with(&[(MULTIPLIER, 1.0), (ATTN_FACTOR, 1.3)]), RopeOverrides { magnitude: Some(1.2), ..none }),
    ] {
        assert!(make_layer("llama", &keys, none, 64, false).is_err());
        assert_eq!(make_layer("llama", &keys, flags, 64, false).unwrap().warnings, "");
    }
}

#[test]
fn angles_stay_exact_at_far_positions() {
    let rope = make("llama", &[("rope.freq_base", 5e5f32.into())], 128).rope;
    let mut worst_in_f32 = 0f32;
    for position in 262100..262144 {
        for (pair, (cos, sin)) in rope.cos_sin(position).enumerate() {
            let frequency = (-(pair as f64) / 64.0 * 5e5f64.ln()).exp();
            let angle = (position as f64 * frequency).rem_euclid(TAU);
            assert!((f64::from(cos) - angle.cos()).abs() < 1e-6 && (f64::from(sin) - angle.sin()).abs() < 1e-6);
            worst_in_f32 = worst_in_f32.max(((position as f32 * frequency as f32).cos() - cos).abs());
        }
    }
    assert!(worst_in_f32 > 5e-3, "the check above must be able to tell f32 from f64");
}

#[test]
fn the_explanation_compares_the_stretched_window_with_the_declared_one() {
    let explained = |architecture, keys: &[_]| explain_rope(&metadata(architecture, keys)).join("\n");
    assert!(explained("llama", &yarn(1e4, 10.0, 4096, &[])).contains("10 x 4096 = 40960, which is the declared"));
    assert!(explained("novel", &yarn(1e4, 4.0, 32768, &[])).contains("--ctx 131072 serves"));
    assert!(explained("llama", &yarn(1e4, 4.0, 0, &[])).contains("--yarn-orig-ctx 40960 serves"));
    assert!(explained("llama", &yarn(1e4, 0.0, 4096, &[])).contains("No key states the factor"));
    assert!(explained("qwen3", &[]).contains("native window"));
}
