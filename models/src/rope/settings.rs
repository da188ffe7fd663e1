//! From the file's context and RoPE keys, the architecture's rules and the flags, to one set of settings that each
//! remember where they came from.

use std::fmt;
use std::str::FromStr;

use candor_kernels::Temperature;

use super::{RopeOverrides, Rules};
use crate::error::{Result, refuse};
use crate::keys::Keys;

/// Every `rope.*` key that candor understands, by its usual name.
const UNDERSTOOD: &[&str] = &[
    "rope.dimension_count",
    "rope.dimension_count_swa",
    "rope.freq_base",
    "rope.freq_base_swa",
    "rope.partial_rotary_factor",
    "rope.scaling.attn_factor",
    "rope.scaling.factor",
    "rope.scaling.finetuned",
    "rope.scaling.mscale",
    "rope.scaling.original_context_length",
    "rope.scaling.type",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_ext_factor",
    "rope.scaling.yarn_log_multiplier",
    "rope.scaling.yarn_truncate",
    "rope.swa.partial_rotary_factor",
    "rope.swa.scaling.factor",
    "rope.swa.scaling.type",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RopeScaling {
    None,
    Linear,
    Yarn,
}

impl FromStr for RopeScaling {
    type Err = String;

    fn from_str(name: &str) -> std::result::Result<RopeScaling, String> {
        match name {
            "none" | "default" => Ok(RopeScaling::None),
            "linear" => Ok(RopeScaling::Linear),
            "yarn" => Ok(RopeScaling::Yarn),
            _ => Err("the scaling types are none, linear and yarn".to_owned()),
        }
    }
}

impl fmt::Display for RopeScaling {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            RopeScaling::None => "none",
            RopeScaling::Linear => "linear",
            RopeScaling::Yarn => "yarn",
        })
    }
}

/// A setting, and where it came from: `flag`, `file`, `architecture`, `derived` or `default`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Setting<T> {
    pub value: T,
    pub source: &'static str,
}

impl<T> Setting<T> {
    pub fn new(value: T, source: &'static str) -> Setting<T> {
        Setting { value, source }
    }

    pub fn pick(flag: Option<T>, file: Option<T>, otherwise: Setting<T>) -> Setting<T> {
        flag.map(|value| Setting::new(value, "flag"))
            .or(file.map(|value| Setting::new(value, "file")))
            .unwrap_or(otherwise)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Yarn {
    pub original_context: Setting<usize>,
    pub beta_fast: Setting<f64>,
    pub beta_slow: Setting<f64>,
    pub round_ramp: Setting<bool>,
    pub ramp_weight: f64,
}

#[derive(Clone)]
pub(super) struct Scaling {
    pub kind: Setting<RopeScaling>,
    pub factor: Setting<f64>,
    pub yarn: Option<Yarn>,
    pub magnitude: Setting<f64>,
    /// How the magnitude was arrived at.
    pub notes: Vec<String>,
}

impl Scaling {
    pub fn none(source: &'static str) -> Scaling {
        let one = Setting::new(1.0, source);
        Scaling {
            kind: Setting::new(RopeScaling::None, source),
            factor: one,
            yarn: None,
            magnitude: one,
            notes: Vec::new(),
        }
    }
}

pub(super) struct Settings {
    pub trained_context: usize,
    pub scaling: Scaling,
    /// Multiplies the attention logits of latent attention.
    pub logit_factor: f64,
    pub temperature: Option<Temperature>,
    pub warnings: Vec<String>,
}

/// YaRN's magnitude for a scaling factor, `1 + 0.1 · k · ln(factor)`.
fn growth(factor: f64, k: f64) -> f64 {
    1.0 + 0.1 * k * factor.max(1.0).ln()
}

pub(super) fn unknown_keys(keys: Keys) -> Vec<String> {
    let understood = |name: &str| UNDERSTOOD.contains(&Keys::usual(name)) || !Keys::usual(name).starts_with("rope.");
    keys.names().filter(|name| !understood(name)).map(|name| keys.key(name)).collect()
}

impl Settings {
    pub fn read(keys: Keys, rules: &Rules, flags: &RopeOverrides) -> Result<Settings> {
        let mut reader = Reader { keys, rules, flags, warnings: Vec::new() };
        reader.check_flags()?;
        reader.check_keys()?;
        let declared = keys.required_count("context_length")?;
        let (kind, factor) = reader.kind_and_factor()?;
        let original = reader.original_context(declared, kind.value)?;
        let yarn = if kind.value == RopeScaling::Yarn { Some(reader.yarn(original, factor.value)?) } else { None };

        let k = keys.positive("rope.scaling.yarn_log_multiplier")?.map(|k| if rules.latent { k / 0.1 } else { k });
        let mut notes = Vec::new();
        let magnitude = reader.magnitude(yarn.map(|_| factor), k, &mut notes)?;
        let logit_factor =
            k.filter(|_| rules.latent && yarn.is_some()).map_or(1.0, |k| growth(factor.value, k).powi(2));
        if logit_factor != 1.0 {
            notes.push(format!("attention logits are multiplied by {logit_factor:.4}, from yarn_log_multiplier"));
        }
        let beta = keys.number("attention.temperature_scale")?.unwrap_or(rules.temperature);
        let length = keys.count("attention.temperature_length")?.unwrap_or(original.value);
        let temperature = (beta > 0.0).then_some(Temperature { beta: beta as f32, length });
        if temperature.is_some() {
            notes.push(format!("queries grow past position {length}, with beta {}", beta as f32));
        }

        let rescaled = flags.scaling.is_some() || flags.scale.is_some() || flags.original_context.is_some();
        let trained_context = if rescaled { (original.value as f64 * factor.value).round() as usize } else { declared };
        if !(1..=i32::MAX as usize).contains(&trained_context) {
            refuse!(
                "--rope-scale and --yarn-orig-ctx give a window of {trained_context} tokens; choose smaller values"
            );
        }
        let scaling = Scaling { kind, factor, yarn, magnitude, notes };
        Ok(Settings { trained_context, scaling, logit_factor, temperature, warnings: reader.warnings })
    }
}

struct Reader<'a> {
    keys: Keys<'a>,
    rules: &'a Rules,
    flags: &'a RopeOverrides,
    warnings: Vec<String>,
}

impl Reader<'_> {
    fn check_flags(&self) -> Result<()> {
        let RopeOverrides { scale, base, magnitude, original_context, .. } = *self.flags;
        let original_context = original_context.map(|tokens| tokens as f64);
        for (flag, value, floor) in [
            ("--rope-scale", scale, 0.0),
            ("--rope-freq-base", base, 1.0),
            ("--rope-magnitude", magnitude, 0.0),
            ("--yarn-orig-ctx", original_context, 0.0),
        ] {
            if value.is_some_and(|value| !(value.is_finite() && value > floor)) {
                refuse!("{flag} must be a number above {floor}");
            }
        }
        Ok(())
    }

    fn check_keys(&mut self) -> Result<()> {
        let keys = self.keys;
        let unknown = unknown_keys(keys).join(", ");
        if !unknown.is_empty() {
            if !self.flags.allow_unknown_keys {
                refuse!(
                    "candor does not understand {unknown}, so it cannot promise that positions are encoded as the \
                     model was trained; --allow-unknown-rope-keys serves the model without it"
                );
            }
            self.warnings.push(format!("not understood, and not applied: {unknown}"));
        }
        for name in keys.names().filter(|name| name.starts_with("rope.") && Keys::usual(name) != *name) {
            let (used, other) = (keys.key(Keys::usual(name)), keys.key(name));
            if keys.metadata.float(&used)? != keys.metadata.float(&other)? {
                self.warnings.push(format!("{used} and {other} disagree; the first is used"));
            }
        }
        if keys.positive("rope.swa.scaling.factor")?.is_some_and(|factor| factor != 1.0) {
            refuse!(
                "{} scales the sliding layers on their own, which candor does not do",
                keys.key("rope.swa.scaling.factor")
            );
        }
        Ok(())
    }

    fn kind_and_factor(&mut self) -> Result<(Setting<RopeScaling>, Setting<f64>)> {
        let (keys, flags) = (self.keys, self.flags);
        let (kind_key, factor_key) = (keys.key("rope.scaling.type"), keys.key("rope.scaling.factor"));
        let stated = match keys.text("rope.scaling.type")?.filter(|name| !name.is_empty()) {
            Some(name) if flags.scaling.is_none() => match name.parse() {
                Ok(kind) => Some(kind),
                Err(known) => refuse!("{kind_key} is {name:?}, but {known}; --rope-scaling replaces the file's choice"),
            },
            _ => None,
        };
        let implied = (self.rules.implied)(keys)?;
        let otherwise = implied
            .and_then(|(_, factor)| factor)
            .map_or(Setting::new(1.0, "default"), |factor| Setting::new(factor, "architecture"));
        let factor = Setting::pick(flags.scale, keys.positive("rope.scaling.factor")?, otherwise);
        let otherwise = match implied {
            Some((kind, _)) => Setting::new(kind, "architecture"),
            None if factor.value != 1.0 => Setting::new(RopeScaling::Linear, "default"),
            None => Setting::new(RopeScaling::None, "default"),
        };
        let kind = Setting::pick(flags.scaling, stated, otherwise);

        if kind.value != RopeScaling::Yarn && kind.source != "flag" {
            let idle = keys.names().filter(|name| Keys::usual(name).starts_with("rope.scaling.yarn_"));
            for name in idle.filter(|name| matches!(keys.positive(name), Ok(Some(_)))) {
                self.warnings.push(format!("{} has no effect, as the scaling type is {}", keys.key(name), kind.value));
            }
        }
        match (kind.value, factor.value == 1.0) {
            (RopeScaling::None, false) if factor.source == "flag" => {
                refuse!("--rope-scale has no effect while the scaling type is none; add --rope-scaling yarn or linear")
            }
            (RopeScaling::None, false) => {
                if kind.source != "flag" {
                    self.warnings
                        .push(format!("{factor_key} is {}, but {kind_key} is none: nothing is scaled", factor.value));
                }
                return Ok((kind, Setting::new(1.0, kind.source)));
            }
            (RopeScaling::None, true) => {}
            (_, true) if kind.source == "flag" && factor.source != "flag" => {
                refuse!("--rope-scaling {} needs --rope-scale, as the file has no scaling factor", kind.value)
            }
            (RopeScaling::Yarn, true) if factor.source == "default" => {
                self.warnings.push(format!("the scaling type is yarn, but {factor_key} is missing: nothing is scaled"));
            }
            _ if !(1.0..=4096.0).contains(&factor.value) => {
                self.warnings
                    .push(format!("a RoPE scaling factor of {} is unlike any published model's", factor.value));
            }
            _ => {}
        }
        Ok((kind, factor))
    }

    /// The window before scaling.
    fn original_context(&mut self, declared: usize, kind: RopeScaling) -> Result<Setting<usize>> {
        let (keys, name) = (self.keys, "rope.scaling.original_context_length");
        let is_yarn = kind == RopeScaling::Yarn;
        if self.flags.original_context.is_some() && !is_yarn {
            refuse!("--yarn-orig-ctx has no effect while the scaling type is {kind}; add --rope-scaling yarn");
        }
        // A file with linear scaling declares the window after scaling.
        let file_is_linear = matches!(keys.text("rope.scaling.type")?, None | Some("linear")) && !is_yarn;
        let stretch = keys.positive("rope.scaling.factor")?.filter(|_| file_is_linear).unwrap_or(1.0);
        let unscaled = Setting::new(((declared as f64 / stretch).round() as usize).max(1), "default");
        let original = Setting::pick(self.flags.original_context, keys.count(name)?, unscaled);
        if is_yarn && original.source == "default" {
            self.warnings.push(format!(
                "YaRN takes the declared {declared} tokens as the original window, as {} is missing; if the model \
                 card gives another native window, pass it as --yarn-orig-ctx",
                keys.key(name)
            ));
        } else if is_yarn && original.source == "file" && original.value > declared {
            self.warnings.push(format!("{} is {}, more than the declared {declared}", keys.key(name), original.value));
        }
        Ok(original)
    }

    fn yarn(&mut self, original_context: Setting<usize>, factor: f64) -> Result<Yarn> {
        let keys = self.keys;
        let beta =
            |name, default| keys.positive(name).map(|file| Setting::pick(None, file, Setting::new(default, "default")));
        let (beta_fast, beta_slow) =
            (beta("rope.scaling.yarn_beta_fast", 32.0)?, beta("rope.scaling.yarn_beta_slow", 1.0)?);
        if beta_fast.value < beta_slow.value {
            refuse!(
                "{} ({}) is below yarn_beta_slow ({}), which turns YaRN's ramp backwards; the file needs converting again",
                keys.key("rope.scaling.yarn_beta_fast"),
                beta_fast.value,
                beta_slow.value
            );
        }
        let key = keys.key("rope.scaling.yarn_ext_factor");
        let ramp_weight = match keys.metadata.float(&key)? {
            Some(weight) if (0.0..=1.0).contains(&weight) => weight,
            Some(weight) => {
                let hint = if weight == factor { " (it repeats the scaling factor)" } else { "" };
                self.warnings.push(format!("{key} is {weight}{hint}, but it is a weight from 0 to 1; 1 is used"));
                1.0
            }
            None => 1.0,
        };
        let otherwise =
            Setting::new(self.rules.round_ramp, if self.rules.round_ramp { "default" } else { "architecture" });
        let round_ramp = Setting::pick(None, keys.flag("rope.scaling.yarn_truncate")?, otherwise);
        Ok(Yarn { original_context, beta_fast, beta_slow, round_ramp, ramp_weight })
    }

    /// The factor on cosine and sine. `yarn` is the scaling factor if YaRN is on; `k` is `mscale_all_dim`.
    fn magnitude(
        &mut self,
        yarn: Option<Setting<f64>>,
        k: Option<f64>,
        notes: &mut Vec<String>,
    ) -> Result<Setting<f64>> {
        if let Some(value) = self.flags.magnitude {
            return Ok(Setting::new(value, "flag"));
        }
        let keys = self.keys;
        let factor_is_the_files = yarn.is_some_and(|factor| factor.source != "flag");
        let mut magnitude = Setting::new(1.0, "default");
        if let Some(Setting { value: factor, .. }) = yarn {
            let numerator = keys.positive("rope.scaling.mscale")?.or(k.filter(|_| self.rules.latent)).unwrap_or(1.0);
            magnitude = match k {
                Some(k) => Setting::new(growth(factor, numerator) / growth(factor, k), "derived"),
                None if self.rules.yarn_grows => Setting::new(growth(factor, 1.0), "derived"),
                None => Setting::new(1.0, "architecture"),
            };
            let usual = magnitude.value;
            match keys.positive("rope.scaling.yarn_attn_factor")? {
                Some(stored) if factor_is_the_files => magnitude = self.stored_magnitude(stored, factor, usual, notes),
                Some(_) => notes.push("yarn_attn_factor belongs to the file's own factor, and is not used".to_owned()),
                None => {}
            }
        }
        // Ollama's Laguna blobs, known by their spelling of the sliding keys, store the final magnitude here.
        let is_final = keys.has("rope.swa.freq_base") || keys.has("rope.swa.dimension_count");
        match keys.positive("rope.scaling.attn_factor")? {
            Some(stored) if is_final && factor_is_the_files => {
                notes.push("attn_factor is read as the final magnitude, as Ollama writes it".to_owned());
                magnitude = Setting::new(stored, "file");
            }
            Some(multiplier) if !is_final && multiplier != 1.0 => {
                notes.push(format!("attn_factor multiplies the magnitude by {multiplier:.4}"));
                magnitude = Setting::new(magnitude.value * multiplier, "file");
            }
            _ => {}
        }
        if !(0.25..=4.0).contains(&magnitude.value) {
            let value = magnitude.value;
            self.warnings
                .push(format!("a RoPE magnitude of {value} is unlike any published model's; see --rope-magnitude"));
        }
        Ok(magnitude)
    }

    /// Converters write two things as `yarn_attn_factor`: the final magnitude, or a multiplier on the usual one.
    fn stored_magnitude(&mut self, stored: f64, factor: f64, usual: f64, notes: &mut Vec<String>) -> Setting<f64> {
        let plain = growth(factor, 1.0);
        let is = |value: f64| (stored - value).abs() < 1e-4;
        let (value, reading) = if is(plain) || is(usual) {
            (usual, "the usual magnitude for this factor, and is applied once")
        } else if is(1.0) && self.rules.unit_attn_factor_is_neutral {
            (plain, "read as a neutral multiplier, as this architecture writes it")
        } else if is(1.0 / plain) {
            (1.0, "read as a multiplier that cancels the usual magnitude")
        } else {
            self.warnings.push(format!(
                "{} ({stored:.4}) is read as the final magnitude, as transformers reads it; llama.cpp would use \
                 {plain:.4}, and so does --rope-magnitude {plain:.4}",
                self.keys.key("rope.scaling.yarn_attn_factor")
            ));
            (stored, "read as the final magnitude")
        };
        notes.push(format!("yarn_attn_factor {stored:.4} is {reading}"));
        Setting::new(value, "file")
    }
}
