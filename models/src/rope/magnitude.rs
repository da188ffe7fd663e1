//! The factor on cosines and sines, which is transformers' `attention_factor` and llama.cpp's `mscale`. Four keys bear on
//! it, and converters disagree on what two of them mean.

use super::ledger::KeyLedger;
use super::overrides::RopeOverrides;
use super::rules::Rules;
use super::scaling::Setting;
use crate::error::Result;
use crate::keys::Keys;

const ATTN_FACTOR: &str = "rope.scaling.attn_factor";
const LOG_MULTIPLIER: &str = "rope.scaling.yarn_log_multiplier";
const MSCALE: &str = "rope.scaling.mscale";
pub(super) const YARN_ATTN_FACTOR: &str = "rope.scaling.yarn_attn_factor";
/// Those that only YaRN reads.
pub(super) const MAGNITUDE_KEYS: [&str; 3] = [LOG_MULTIPLIER, MSCALE, YARN_ATTN_FACTOR];

pub(super) struct Magnitude {
    pub value: Setting<f64>,
    /// Multiplies the attention logits of latent attention.
    pub logit_factor: f64,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
    /// The keys that `value` rests on so far.
    basis: Vec<&'static str>,
}

/// `yarn` is the scaling factor, if YaRN is on.
pub(super) fn read(
    ledger: &mut KeyLedger,
    rules: &Rules,
    flags: &RopeOverrides,
    yarn: Option<Setting<f64>>,
) -> Result<Magnitude> {
    let value = Setting::new(1.0, "default");
    let mut magnitude = Magnitude { value, logit_factor: 1.0, notes: vec![], warnings: vec![], basis: vec![] };
    let mut mscale_all_dim = None;
    if let Some(factor) = yarn {
        mscale_all_dim = ledger.take(LOG_MULTIPLIER, Keys::positive)?.map(|k| if rules.latent { k / 0.1 } else { k });
        magnitude.logit_factor =
            mscale_all_dim.filter(|_| rules.latent).map_or(1.0, |k| mscale(factor.value, k).powi(2));
    }
    if magnitude.logit_factor != 1.0 {
        let by = magnitude.logit_factor;
        magnitude.notes.push(format!("attention logits are multiplied by {by:.4}, from yarn_log_multiplier"));
    }
    if let Some(value) = flags.magnitude {
        MAGNITUDE_KEYS.into_iter().chain([ATTN_FACTOR]).for_each(|name| ledger.replace(name));
        return Ok(Magnitude { value: Setting::new(value, "flag"), ..magnitude });
    }

    // A stored magnitude was worked out for the file's own scaling.
    let scaling_is_the_files = yarn.map_or(flags.scaling.is_none(), |factor| factor.source != "flag");
    if let Some(factor) = yarn {
        magnitude.derive(ledger, rules, factor.value, mscale_all_dim)?;
        match ledger.take(YARN_ATTN_FACTOR, Keys::positive)? {
            Some(stored) if scaling_is_the_files => magnitude.interpret(ledger, rules, factor.value, stored),
            Some(_) => magnitude.discard("yarn_attn_factor"),
            None => {}
        }
    }
    match (ledger.take(ATTN_FACTOR, Keys::positive)?, (rules.attn_factor_is_final)(ledger.keys)) {
        (Some(stored), true) if scaling_is_the_files => {
            magnitude.notes.push("attn_factor is read as the final magnitude, as Ollama writes it".to_owned());
            magnitude.set(ledger, ATTN_FACTOR, stored);
        }
        (Some(_), true) => magnitude.discard("attn_factor"),
        (Some(_), _) if rules.long_rope && flags.scaling.is_some() => magnitude.discard("attn_factor"),
        (None | Some(1.0), _) => {}
        (Some(multiplier), false) => {
            magnitude.notes.push(format!("attn_factor multiplies the magnitude by {multiplier:.4}"));
            magnitude.value = Setting::new(magnitude.value.value * multiplier, "file");
        }
    }
    let value = magnitude.value.value;
    if !(0.25..=4.0).contains(&value) {
        magnitude
            .warnings
            .push(format!("a RoPE magnitude of {value} is unlike any published model's; see --rope-magnitude"));
    }
    Ok(magnitude)
}

impl Magnitude {
    /// YaRN's own magnitude, before any stored one.
    fn derive(&mut self, ledger: &mut KeyLedger, rules: &Rules, factor: f64, all_dim: Option<f64>) -> Result<()> {
        let Some(all_dim) = all_dim else {
            ledger.expect_among(
                MSCALE,
                &[1.0],
                &format!("it has no effect without {}", ledger.keys.key(LOG_MULTIPLIER)),
            );
            self.value = match rules.yarn_grows {
                true => Setting::new(mscale(factor, 1.0), "derived"),
                false => Setting::new(1.0, "architecture"),
            };
            return Ok(());
        };
        let stated = ledger.take(MSCALE, Keys::positive)?;
        let numerator = stated.unwrap_or(if rules.latent { all_dim } else { 1.0 });
        self.value = Setting::new(mscale(factor, numerator) / mscale(factor, all_dim), "derived");
        // In latent attention the multiplier also scales the logits, so it is applied whatever the magnitude is.
        self.basis.extend(stated.map(|_| MSCALE).into_iter().chain((!rules.latent).then_some(LOG_MULTIPLIER)));
        Ok(())
    }

    /// Converters write two things as `yarn_attn_factor`: the final magnitude, or a multiplier on the usual one.
    fn interpret(&mut self, ledger: &mut KeyLedger, rules: &Rules, factor: f64, stored: f64) {
        let (plain, usual) = (mscale(factor, 1.0), self.value.value);
        let (value, reading) = if alike(stored, plain) || alike(stored, usual) {
            (usual, "the usual magnitude for this factor, and is applied once")
        } else if alike(stored, 1.0) && rules.unit_attn_factor_is_neutral {
            (usual, "read as a neutral multiplier, as this architecture writes it")
        } else if alike(stored, 1.0 / plain) {
            (1.0, "read as a multiplier that cancels the usual magnitude")
        } else {
            self.warnings.push(format!(
                "{} ({stored:.4}) is read as the final magnitude, as transformers reads it; llama.cpp would use \
                 {plain:.4}, and so does --rope-magnitude {plain:.4}",
                ledger.keys.key(YARN_ATTN_FACTOR)
            ));
            (stored, "read as the final magnitude")
        };
        self.notes.push(format!("yarn_attn_factor {stored:.4} is {reading}"));
        self.set(ledger, YARN_ATTN_FACTOR, value);
    }

    /// Takes the magnitude that the key `name` states. The keys that gave another one have then lost to it.
    fn set(&mut self, ledger: &mut KeyLedger, name: &'static str, value: f64) {
        if !alike(value, self.value.value) {
            let but = format!("{} makes the magnitude {value:.4} (--rope-magnitude sets it)", ledger.keys.key(name));
            self.basis.drain(..).for_each(|loser| ledger.conflict(loser, &but));
        }
        self.basis.push(name);
        self.value = Setting::new(value, "file");
    }

    fn discard(&mut self, name: &str) {
        self.notes.push(format!("{name} belongs to the file's own factor, and is not used"));
    }
}

/// YaRN's `1 + 0.1 · k · ln(factor)`.
pub fn mscale(factor: f64, k: f64) -> f64 {
    1.0 + 0.1 * k * factor.max(1.0).ln()
}

/// Configurations round a magnitude to a few digits.
fn alike(a: f64, b: f64) -> bool {
    (a - b).abs() < 1e-4
}
