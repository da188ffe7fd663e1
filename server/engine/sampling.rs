//! The settings that say how the next token is chosen, under llama-server's names and with its defaults.

use std::ops::RangeInclusive;
use std::sync::Arc;

use candor_models::Token;

use self::SamplerKind::{Dry, MinP, Penalties, Temperature, TopK, TopNSigma, TopP, Typical, Xtc};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Sampling {
    /// The samplers that apply, after the bias, each once.
    pub order: Vec<SamplerKind>,
    /// 0 always takes the likeliest token.
    pub temperature: f32,
    /// 0 is off.
    pub top_k: usize,
    /// 1 is off.
    pub top_p: f32,
    /// 0 is off.
    pub min_p: f32,
    /// 1 is off.
    pub typical_p: f32,
    /// 0 or less is off.
    pub top_n_sigma: f32,
    /// 0 is off.
    pub xtc_probability: f32,
    pub xtc_threshold: f32,
    /// 1 is off.
    pub repeat_penalty: f32,
    /// How many of the latest tokens, the prompt's included, the three penalties look at.
    pub repeat_last_n: usize,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// 0 is off.
    pub dry_multiplier: f32,
    pub dry_base: f32,
    pub dry_allowed_length: usize,
    pub dry_penalty_last_n: usize,
    pub dry_sequence_breakers: Arc<[String]>,
    pub seed: Option<u64>,
    /// Negative infinity bans a token.
    pub logit_bias: Vec<(Token, f32)>,
}

/// A number among the settings.
pub(crate) struct SamplingField<T> {
    /// In a request. Its flag has hyphens.
    pub name: &'static str,
    /// In a file, after `general.sampling.`
    pub key: Option<&'static str>,
    /// Of a count, the end is what -1 stands for.
    pub valid: RangeInclusive<T>,
    pub field: fn(&mut Sampling) -> &mut T,
    read: fn(&Sampling) -> T,
}

impl<T> SamplingField<T> {
    pub(crate) fn get(&self, sampling: &Sampling) -> T {
        (self.read)(sampling)
    }
}

macro_rules! field {
    ($name:ident, $key:expr, $valid:expr) => {
        SamplingField {
            name: stringify!($name),
            key: $key,
            valid: $valid,
            field: |all| &mut all.$name,
            read: |all| all.$name,
        }
    };
}

impl Sampling {
    pub(crate) const REALS: [SamplingField<f32>; 12] = [
        field!(temperature, Some("temp"), 0.0..=100.0),
        field!(top_p, Some("top_p"), 0.0..=1.0),
        field!(min_p, Some("min_p"), 0.0..=1.0),
        field!(repeat_penalty, Some("penalty_repeat"), 0.01..=100.0),
        field!(presence_penalty, None, -100.0..=100.0),
        field!(frequency_penalty, None, -100.0..=100.0),
        field!(typical_p, None, 0.0..=1.0),
        field!(top_n_sigma, None, -1.0..=100.0),
        field!(xtc_probability, Some("xtc_probability"), 0.0..=1.0),
        field!(xtc_threshold, Some("xtc_threshold"), 0.0..=1.0),
        field!(dry_multiplier, None, 0.0..=100.0),
        field!(dry_base, None, 0.0..=100.0),
    ];
    /// A count may be any number. The end of its range is what -1 stands for.
    pub(crate) const COUNTS: [SamplingField<usize>; 4] = [
        field!(top_k, Some("top_k"), 0..=0),
        field!(repeat_last_n, Some("penalty_last_n"), 0..=usize::MAX),
        field!(dry_allowed_length, None, 0..=usize::MAX),
        field!(dry_penalty_last_n, None, 0..=usize::MAX),
    ];

    /// The samplers that have an effect, in order.
    pub(super) fn active(&self) -> Vec<SamplerKind> {
        let is_on = |kind: &SamplerKind| match kind {
            Penalties => (self.repeat_penalty, self.presence_penalty, self.frequency_penalty) != (1.0, 0.0, 0.0),
            Dry => self.dry_multiplier > 0.0,
            TopNSigma => self.top_n_sigma > 0.0,
            TopK => self.top_k > 0,
            Typical => self.typical_p < 1.0,
            TopP => self.top_p < 1.0,
            MinP => self.min_p > 0.0,
            Xtc => self.xtc_probability > 0.0 && self.xtc_threshold <= 0.5,
            Temperature => self.temperature != 1.0,
        };
        self.order.iter().copied().filter(is_on).collect()
    }
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            order: SamplerKind::NAMES.iter().map(|(kind, ..)| *kind).collect(),
            temperature: 0.8,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            typical_p: 1.0,
            top_n_sigma: -1.0,
            xtc_probability: 0.0,
            xtc_threshold: 0.1,
            repeat_penalty: 1.0,
            repeat_last_n: 64,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            dry_multiplier: 0.0,
            dry_base: 1.75,
            dry_allowed_length: 2,
            dry_penalty_last_n: 64,
            dry_sequence_breakers: ["\n", ":", "\"", "*"].map(String::from).into(),
            seed: None,
            logit_bias: Vec::new(),
        }
    }
}

/// In their usual order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SamplerKind {
    Penalties,
    Dry,
    TopNSigma,
    TopK,
    Typical,
    TopP,
    MinP,
    Xtc,
    Temperature,
}

impl SamplerKind {
    /// Each with its name, its letter, and its other names.
    const NAMES: [(SamplerKind, &str, &[&str]); 9] = [
        (Penalties, "penalties", &["e"]),
        (Dry, "dry", &["d"]),
        (TopNSigma, "top_n_sigma", &["s"]),
        (TopK, "top_k", &["k"]),
        (Typical, "typ_p", &["y", "typ", "typical", "typical_p"]),
        (TopP, "top_p", &["p", "nucleus"]),
        (MinP, "min_p", &["m"]),
        (Xtc, "xtc", &["x"]),
        (Temperature, "temperature", &["t", "temp"]),
    ];
    /// Those of samplers that are off unless a setting which is refused turns them on.
    const OFF: [&str; 5] = ["adaptive_p", "a", "tfs_z", "f", ""];

    pub(crate) fn name(self) -> &'static str {
        Self::NAMES[self as usize].1
    }

    pub(crate) fn order<'a>(names: impl Iterator<Item = &'a str>) -> Result<Vec<SamplerKind>, String> {
        let mut order = Vec::new();
        for name in
            names.map(|name| name.trim().to_lowercase().replace('-', "_")).filter(|name| !Self::OFF.contains(&&**name))
        {
            match Self::NAMES.iter().find(|(_, usual, others)| *usual == name || others.contains(&&*name)) {
                Some((kind, ..)) if !order.contains(kind) => order.push(*kind),
                _ => {
                    return Err(format!(
                        "must name each of {} once at most",
                        Self::NAMES.map(|(_, name, _)| name).join(", ")
                    ));
                }
            }
        }
        Ok(order)
    }

    pub(crate) fn order_of_letters(letters: &str) -> Result<Vec<SamplerKind>, String> {
        Self::order(letters.split_inclusive(|_| true))
    }
}
