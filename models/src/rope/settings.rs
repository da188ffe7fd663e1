//! The settings that hold for a whole model: its windows, its scaling and its query temperature, from the file's keys,
//! the architecture's rules and the flags.

use candor_kernels::Temperature;

use super::ledger::KeyLedger;
use super::magnitude::{self, MAGNITUDE_KEYS};
use super::overrides::RopeOverrides;
use super::rules::{Nope, Rules};
use super::scaling::{RopeScaling, Scaling, Setting, Yarn};
use crate::error::{Result, refuse};
use crate::keys::Keys;

pub(super) const TYPE: &str = "rope.scaling.type";
pub(super) const FACTOR: &str = "rope.scaling.factor";
const ORIGINAL: &str = "rope.scaling.original_context_length";
pub(super) const FINETUNED: &str = "rope.scaling.finetuned";
const BETA_FAST: &str = "rope.scaling.yarn_beta_fast";
const BETA_SLOW: &str = "rope.scaling.yarn_beta_slow";
const EXT_FACTOR: &str = "rope.scaling.yarn_ext_factor";
const TRUNCATE: &str = "rope.scaling.yarn_truncate";
const SECTIONS: &str = "rope.dimension_sections";
const TEMPERATURE_SCALE: &str = "attention.temperature_scale";
const TEMPERATURE_LENGTH: &str = "attention.temperature_length";
const LONGEST_WINDOW: usize = i32::MAX as usize;

pub(super) struct RopeSettings {
    pub trained_context: usize,
    /// The longest window that the scaling allows. It is never below the trained one.
    pub scaled_context: usize,
    pub scaling: Scaling,
    /// Multiplies the attention logits of latent attention.
    pub logit_factor: f64,
    pub temperature: Option<Temperature>,
    pub warnings: Vec<String>,
}

impl RopeSettings {
    pub fn read(ledger: &mut KeyLedger, rules: &Rules, flags: &RopeOverrides) -> Result<RopeSettings> {
        flags.check()?;
        let keys = ledger.keys;
        let declared = keys.required_count("context_length")?;
        let mut reader = SettingsReader { keys, ledger, rules, flags, declared, notes: vec![], warnings: vec![] };
        let (kind, factor) = reader.kind_and_factor()?;
        let original = reader.original_context(kind.value)?;
        let yarn = (kind.value == RopeScaling::Yarn).then(|| reader.yarn(original.value, factor.value)).transpose()?;
        if yarn.is_none() {
            reader.settle_yarn_keys(kind);
        }
        let mut magnitude = magnitude::read(reader.ledger, rules, flags, yarn.map(|_| factor))?;
        if let Some(multiplier) = flags.attn_factor {
            magnitude.notes.push(format!("--yarn-attn-factor multiplies the magnitude by {multiplier}"));
            magnitude.value = Setting::new(magnitude.value.value * multiplier, "flag");
        }
        reader.notes.extend(magnitude.notes);
        reader.warnings.extend(magnitude.warnings);
        let temperature = reader.temperature(original.value)?;
        if rules.multimodal {
            reader.sections()?;
        }
        if let Some(finetuned) =
            reader.ledger.take(FINETUNED, Keys::flag)?.filter(|_| rules.nope != Nope::UnlessFinetuned)
        {
            reader.notes.push(format!("finetuned is {finetuned}, which describes the training and changes no angle"));
        }

        let stretched = (original.value as f64 * factor.value).round() as usize;
        let trained_context = if flags.rescale() { stretched } else { declared };
        if !(1..=LONGEST_WINDOW).contains(&trained_context) {
            refuse!(
                "--rope-scale and --yarn-orig-ctx give a window of {trained_context} tokens; choose smaller values"
            );
        }
        let scales_stated_window = kind.value != RopeScaling::None && original.source == "file";
        let scaled_context =
            if scales_stated_window { stretched.clamp(trained_context, LONGEST_WINDOW) } else { trained_context };
        let original_is_applied = yarn.is_some()
            || kind.value == RopeScaling::LongRope
            || flags.rescale()
            || scaled_context > trained_context
            || temperature.is_some_and(|temperature| temperature.length == original.value);
        if original.source == "file" && !original_is_applied && stretched != declared {
            let (kind, factor, length) = (reader.stated(kind), factor.value, keys.key("context_length"));
            let but = format!("{kind}, {} is {factor} and {length} is {declared}", keys.key(FACTOR));
            reader.ledger.conflict(ORIGINAL, &but);
        }

        let SettingsReader { notes, warnings, .. } = reader;
        let original_context = (yarn.is_some() || scales_stated_window).then_some(original);
        Ok(RopeSettings {
            trained_context,
            scaled_context,
            scaling: Scaling { kind, factor, original_context, yarn, magnitude: magnitude.value, notes },
            logit_factor: magnitude.logit_factor,
            temperature,
            warnings,
        })
    }
}

struct SettingsReader<'r, 'a> {
    keys: Keys<'a>,
    ledger: &'r mut KeyLedger<'a>,
    rules: &'r Rules,
    flags: &'r RopeOverrides,
    /// The file's `context_length`.
    declared: usize,
    notes: Vec<String>,
    warnings: Vec<String>,
}

impl SettingsReader<'_, '_> {
    /// What the file says of the scaling type, as the reason why another key has no effect.
    fn stated(&self, kind: Setting<RopeScaling>) -> String {
        match kind.source {
            "file" => format!("{} is {}", self.keys.key(TYPE), kind.value),
            _ => format!("{} is not set (which means {})", self.keys.key(TYPE), kind.value),
        }
    }

    fn kind_and_factor(&mut self) -> Result<(Setting<RopeScaling>, Setting<f64>)> {
        let (keys, flags) = (self.keys, self.flags);
        let stated_kind = match self.ledger.take(TYPE, Keys::text)?.filter(|name| !name.is_empty()) {
            Some(name) => match name.parse() {
                Ok(kind) => Some(kind),
                Err(_) if flags.scaling.is_some() => None,
                Err(_) if self.rules.long_rope && name == "longrope" => Some(RopeScaling::LongRope),
                Err(known) => {
                    refuse!("{} is {name:?}, but {known}; --rope-scaling replaces the file's choice", keys.key(TYPE))
                }
            },
            None => None,
        };
        if flags.scale.is_some() || flags.scaling == Some(RopeScaling::None) {
            self.ledger.replace(FACTOR);
        }
        let is_extended =
            self.rules.long_rope && keys.count(ORIGINAL)?.is_some_and(|original| original < self.declared);
        let long_rope = is_extended.then_some((RopeScaling::LongRope, None));
        let (implied_kind, implied_factor) = (self.rules.implied)(keys)?.or(long_rope).unzip();
        let otherwise =
            implied_factor.flatten().map_or(Setting::new(1.0, "default"), |value| Setting::new(value, "architecture"));
        let mut factor = Setting::pick(flags.scale, self.ledger.take(FACTOR, Keys::positive)?, otherwise);
        let otherwise = match implied_kind {
            Some(kind) => Setting::new(kind, "architecture"),
            None if factor.value != 1.0 => Setting::new(RopeScaling::Linear, "default"),
            None => Setting::new(RopeScaling::None, "default"),
        };
        let kind = Setting::pick(flags.scaling, stated_kind, otherwise);

        let file_has_yarn = stated_kind.or(implied_kind) == Some(RopeScaling::Yarn);
        if kind.value == RopeScaling::Yarn && file_has_yarn && factor.source == "default" {
            factor = self.factor_from_lengths()?.unwrap_or(factor);
        }
        match (kind.value, factor.value == 1.0) {
            (kind @ (RopeScaling::None | RopeScaling::LongRope), false) if factor.source == "flag" => {
                refuse!(
                    "--rope-scale has no effect while the scaling type is {kind}; add --rope-scaling yarn or linear"
                )
            }
            (RopeScaling::LongRope, _) => {
                let original = keys.required_count(ORIGINAL)?;
                if ![1.0, self.declared as f64 / original as f64].contains(&factor.value) {
                    self.ledger.conflict(FACTOR, "LongRoPE's factors are in its tensors");
                }
                factor = Setting::new(1.0, "architecture");
            }
            (RopeScaling::None, false) => {
                if kind.source == "file" && factor.source == "file" {
                    let but = format!("{} (--rope-scaling says which holds)", self.stated(kind));
                    self.ledger.conflict(FACTOR, &but);
                }
                factor = Setting::new(1.0, kind.source);
            }
            (RopeScaling::None, true) => {}
            (_, true) if kind.source == "flag" && factor.source != "flag" => {
                refuse!("--rope-scaling {} needs --rope-scale, as the file has no scaling factor", kind.value)
            }
            (RopeScaling::Yarn, true) if factor.source == "default" => {
                let (factor, original) = (keys.key(FACTOR), keys.key(ORIGINAL));
                let lack = format!("the file has neither {factor} nor {original} (--rope-scale gives the factor)");
                match kind.source {
                    "file" => self.ledger.conflict(TYPE, &lack),
                    _ => self.warnings.push(format!("nothing is scaled: the architecture has YaRN, but {lack}")),
                }
            }
            _ if !(1.0..=4096.0).contains(&factor.value) => {
                self.warnings
                    .push(format!("a RoPE scaling factor of {} is unlike any published model's", factor.value));
            }
            _ => {}
        }
        Ok((kind, factor))
    }

    /// YaRN's factor in a file that states none, as transformers works it out.
    fn factor_from_lengths(&self) -> Result<Option<Setting<f64>>> {
        let original = self.flags.original_context.or(self.keys.count(ORIGINAL)?);
        Ok(original.map(|original| Setting::new(self.declared as f64 / original as f64, "derived")))
    }

    /// The window before scaling.
    fn original_context(&mut self, kind: RopeScaling) -> Result<Setting<usize>> {
        let (keys, declared, is_yarn) = (self.keys, self.declared, kind == RopeScaling::Yarn);
        if let Some(flag) = self.flags.of_yarn().filter(|_| !is_yarn) {
            refuse!("{flag} has no effect while the scaling type is {kind}; add --rope-scaling yarn");
        }
        // A file with linear scaling declares the window after scaling.
        let file_is_linear = matches!(keys.text(TYPE)?, None | Some("linear")) && !is_yarn;
        let stretch = keys.positive(FACTOR)?.filter(|_| file_is_linear).unwrap_or(1.0);
        let unscaled = Setting::new(((declared as f64 / stretch).round() as usize).max(1), "default");
        let original = Setting::pick(self.flags.original_context, self.ledger.take(ORIGINAL, Keys::count)?, unscaled);
        if is_yarn && original.source == "default" {
            self.warnings.push(format!(
                "YaRN takes the declared {declared} tokens as the original window, as {} is missing; if the model \
                 card gives another native window, pass it as --yarn-orig-ctx",
                keys.key(ORIGINAL)
            ));
        } else if is_yarn && original.source == "file" && original.value > declared {
            let key = keys.key(ORIGINAL);
            self.warnings.push(format!("{key} is {}, more than the declared {declared}", original.value));
        }
        Ok(original)
    }

    fn yarn(&mut self, original_context: usize, factor: f64) -> Result<Yarn> {
        let mut beta = |name, flag, default| {
            let stated = self.ledger.take(name, Keys::positive);
            stated.map(|stated| Setting::pick(flag, stated, Setting::new(default, "default")))
        };
        let (beta_fast, beta_slow) =
            (beta(BETA_FAST, self.flags.beta_fast, 32.0)?, beta(BETA_SLOW, self.flags.beta_slow, 1.0)?);
        if beta_fast.value < beta_slow.value {
            refuse!(
                "{} ({}) is below {} ({}), which turns YaRN's ramp backwards; set them with --yarn-beta-fast and --yarn-beta-slow",
                self.keys.key(BETA_FAST),
                beta_fast.value,
                self.keys.key(BETA_SLOW),
                beta_slow.value
            );
        }
        let mut ramp_weight = 1.0;
        let stated = self.ledger.take(EXT_FACTOR, |keys, name| Ok(keys.metadata.float(&keys.key(name))?))?;
        let name = if self.flags.ext_factor.is_some() { "--yarn-ext-factor" } else { "yarn_ext_factor" };
        match self.flags.ext_factor.or(stated) {
            None | Some(1.0) => {}
            Some(weight @ 0.0..1.0) => {
                ramp_weight = weight;
                self.notes.push(format!("{name} gives the ramp a weight of {weight:.4}"));
            }
            // -1 is llama.cpp's "unset".
            Some(value) if value == -1.0 || value == factor => {
                self.notes.push(format!("yarn_ext_factor {value} is not a weight, and leaves the ramp as it is"));
            }
            Some(_) => self.ledger.conflict(EXT_FACTOR, "it must be a weight from 0 to 1"),
        }
        let otherwise =
            Setting::new(self.rules.round_ramp, if self.rules.round_ramp { "default" } else { "architecture" });
        let round_ramp = Setting::pick(None, self.ledger.take(TRUNCATE, Keys::flag)?, otherwise);
        Ok(Yarn { original_context, beta_fast, beta_slow, round_ramp, ramp_weight })
    }

    /// Accounts for YaRN's keys under another scaling type.
    fn settle_yarn_keys(&mut self, kind: Setting<RopeScaling>) {
        let but = format!("only YaRN reads it, and {} (--rope-scaling says which holds)", self.stated(kind));
        for name in [BETA_FAST, BETA_SLOW, EXT_FACTOR, TRUNCATE].into_iter().chain(MAGNITUDE_KEYS) {
            let neutral: &[f64] = match name {
                EXT_FACTOR => &[-1.0],
                magnitude::YARN_ATTN_FACTOR => &[1.0],
                _ => &[],
            };
            match kind.source {
                "flag" => self.ledger.replace(name),
                _ => self.ledger.expect_among(name, neutral, &but),
            }
        }
    }

    /// A token of text has the same position on each of M-RoPE's three axes, so their sections change no angle.
    fn sections(&mut self) -> Result<()> {
        // Ollama's blobs have up to three spellings, of which some leave out the fourth section.
        for key in self.keys.spellings(SECTIONS) {
            let Some(sections) = self.keys.metadata.integers(&key)? else { continue };
            if !matches!(sections[..], [_, _, _] | [_, _, _, 0]) {
                refuse!("{key} must have three sections, or a fourth that is 0; the file needs converting again");
            }
        }
        if self.keys.has(SECTIONS) {
            self.notes.push("M-RoPE's sections all turn by a token's position, since there is only text".to_owned());
        }
        self.ledger.replace(SECTIONS);
        self.ledger.take("rope.mrope_interleaved", Keys::flag).map(drop)
    }

    fn temperature(&mut self, original: usize) -> Result<Option<Temperature>> {
        let beta = self.ledger.take(TEMPERATURE_SCALE, Keys::number)?.unwrap_or(self.rules.temperature) as f32;
        if beta == 0.0 {
            let but = format!("{} is missing or zero", self.keys.key(TEMPERATURE_SCALE));
            self.ledger.expect_among(TEMPERATURE_LENGTH, &[], &but);
            return Ok(None);
        }
        let length = self.ledger.take(TEMPERATURE_LENGTH, Keys::count)?.unwrap_or(original);
        self.notes.push(format!("queries grow past position {length}, with beta {beta}"));
        Ok(Some(Temperature { beta, length }))
    }
}
