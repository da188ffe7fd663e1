//! The expected figures are those of published models' settings, worked out from the YaRN paper's formula.

use super::*;
use crate::arch;
use crate::gguf::{Metadata, Value};

struct Made {
    rope: Arc<Rope>,
    trained: usize,
    logit_factor: f64,
    warnings: String,
}

fn metadata(architecture: &str, keys: &[(&str, Value)]) -> Metadata {
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", architecture).set(&format!("{architecture}.context_length"), 40960u32);
    for (name, value) in keys {
        metadata.set(&format!("{architecture}.{name}"), value.clone());
    }
    metadata
}

fn make_layer(
    architecture: &str,
    keys: &[(&str, Value)],
    flags: RopeOverrides,
    dims: usize,
    sliding: bool,
) -> Result<Made> {
    let metadata = metadata(architecture, keys);
    let mut positions = Positions::read(Keys::new(&metadata)?, arch::find(architecture)?.rope, &flags, None)?;
    let rope = positions.rope(0, sliding, dims)?;
    let (trained, logit_factor) = (positions.trained_context(), positions.logit_factor());
    Ok(Made { rope, trained, logit_factor, warnings: positions.into_reports().1.join("\n") })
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
fn doubtful_values_are_warned_about() {
    let made = make("llama", &yarn(1e4, 4.0, 1024, &[("rope.scaling.yarn_ext_factor", 4.0)]), 64);
    assert!(made.warnings.contains("llama.rope.scaling.yarn_ext_factor"));
    assert_eq!(made.rope, make("llama", &yarn(1e4, 4.0, 1024, &[]), 64).rope);
    let off = [("rope.scaling.type", "none".into()), ("rope.scaling.factor", 4f32.into())];
    assert!(make("llama", &off, 64).warnings.contains("nothing is scaled"));
    assert!(make("llama", &[(ATTN_FACTOR, 1.2f32.into())], 64).warnings.contains("has no effect"));
    let flags = RopeOverrides { allow_unknown_keys: true, ..Default::default() };
    let made = make_layer("llama", &[("rope.yarn_mscale", 1f32.into())], flags, 64, false).unwrap();
    assert!(made.warnings.contains("llama.rope.yarn_mscale"));
}

#[test]
fn angles_stay_exact_at_far_positions() {
    let rope = make("llama", &[("rope.freq_base", 5e5f32.into())], 128).rope;
    let mut worst_in_f32 = 0f32;
    for position in 262100..262144 {
        for (pair, (cos, sin)) in rope.turns(position).enumerate() {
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
    assert!(explained("novel", &yarn(1e4, 4.0, 32768, &[])).contains("--rope-scale 4 --yarn-orig-ctx 32768"));
    assert!(explained("qwen3", &[]).contains("native window"));
}
