//! Positions: the one place that reads the context and RoPE keys, for every architecture.
//!
//! [`Positions`] folds the keys, the architecture's [`Rules`] and the user's [`RopeOverrides`] into plain
//! frequencies and a magnitude. Attention cannot be described without its result, so no key can be forgotten.

mod explain;
mod report;
mod settings;
#[cfg(test)]
mod tests;

use std::f64::consts::TAU;
use std::sync::Arc;

use candor_kernels::{Pairing, Rope, Temperature, Vector};

use crate::error::{Result, refuse};
use crate::keys::Keys;
pub use explain::explain_rope;
pub use report::RopeReport;
pub use settings::RopeScaling;
use settings::{Scaling, Setting, Settings};

/// The flags that replace a file's RoPE keys.
#[derive(Clone, Copy, Debug, Default)]
pub struct RopeOverrides {
    pub scaling: Option<RopeScaling>,
    pub scale: Option<f64>,
    pub original_context: Option<usize>,
    pub base: Option<f64>,
    pub magnitude: Option<f64>,
    pub allow_unknown_keys: bool,
}

/// A scaling type, perhaps with its factor, that holds though no key states it.
pub(crate) type Implied = Option<(RopeScaling, Option<f64>)>;

/// What an architecture knows about positions that its files do not say.
#[derive(Clone, Copy)]
pub(crate) struct Rules {
    pub pairing: Pairing,
    pub base: f64,
    /// The base of sliding layers, if not that of the others.
    pub sliding_base: Option<f64>,
    /// The keys of the two bases.
    pub base_keys: [&'static str; 2],
    pub scale_sliding_layers: bool,
    /// Whether the rotated values are a head's last, and not its first.
    pub rotates_end: bool,
    /// Whether YaRN's magnitude grows with the factor, unless a key says otherwise.
    pub yarn_grows: bool,
    /// Whether the ends of YaRN's ramp are rounded outwards to whole pairs.
    pub round_ramp: bool,
    pub implied: fn(Keys) -> Result<Implied>,
    pub unit_attn_factor_is_neutral: bool,
    /// Latent attention stores a tenth of `mscale_all_dim`, and applies it to the logits.
    pub latent: bool,
    /// The beta of query scaling; zero for none.
    pub temperature: f64,
}

impl Rules {
    pub const fn paired(pairing: Pairing) -> Rules {
        Rules {
            pairing,
            base: 1e4,
            sliding_base: None,
            base_keys: ["rope.freq_base", "rope.freq_base_swa"],
            scale_sliding_layers: true,
            rotates_end: false,
            yarn_grows: true,
            round_ramp: true,
            implied: |_| Ok(None),
            unit_attn_factor_is_neutral: false,
            latent: false,
            temperature: 0.0,
        }
    }
}

pub(crate) struct Positions<'a> {
    keys: Keys<'a>,
    rules: Rules,
    settings: Settings,
    base_flag: Option<f64>,
    /// The tensor `rope_freqs`, whose entries divide the frequencies.
    divisors: Option<Vector>,
    made: Vec<(Arc<Rope>, RopeReport)>,
}

impl<'a> Positions<'a> {
    pub fn read(
        keys: Keys<'a>,
        rules: Rules,
        flags: &RopeOverrides,
        divisors: Option<Vector>,
    ) -> Result<Positions<'a>> {
        let settings = Settings::read(keys, &rules, flags)?;
        Ok(Positions { keys, rules, settings, base_flag: flags.base, divisors, made: Vec::new() })
    }

    pub fn trained_context(&self) -> usize {
        self.settings.trained_context
    }

    pub fn logit_factor(&self) -> f64 {
        self.settings.logit_factor
    }

    pub fn temperature(&self) -> Option<Temperature> {
        self.settings.temperature
    }

    /// The rotary embedding of one layer. Layers that turn alike share it.
    pub fn rope(&mut self, layer: usize, sliding: bool, head_dim: usize) -> Result<Arc<Rope>> {
        let (base, dims) = (self.base(sliding)?, self.dims(sliding, head_dim)?);
        let unscaled = Scaling::none("architecture");
        let scaling = if sliding && !self.rules.scale_sliding_layers { &unscaled } else { &self.settings.scaling };
        let mut report = RopeReport::new(base, dims, scaling);
        let mut frequencies = frequencies(base.value, dims.value, scaling);
        if let Some(divisors) = &self.divisors {
            if divisors.len() != frequencies.len() || !divisors.iter().all(|divisor| *divisor > 0.0) {
                refuse!(
                    "rope_freqs.weight must hold {} positive numbers; the file needs converting again",
                    frequencies.len()
                );
            }
            frequencies.iter_mut().zip(divisors.iter()).for_each(|(frequency, by)| *frequency /= f64::from(*by));
            let most = divisors.iter().copied().fold(0.0, f32::max);
            report.notes.push(format!("the file's rope_freqs tensor divides the frequencies by up to {most}"));
        }
        let first = if self.rules.rotates_end { head_dim - dims.value } else { 0 };
        let rope = Rope { frequencies, magnitude: scaling.magnitude.value, pairing: self.rules.pairing, first };
        let index = self.made.iter().position(|(made, _)| **made == rope).unwrap_or_else(|| {
            self.made.push((Arc::new(rope), report));
            self.made.len() - 1
        });
        self.made[index].1.layers.push(layer);
        Ok(self.made[index].0.clone())
    }

    /// What each group of layers was given, and the warnings.
    pub fn into_reports(self) -> (Vec<RopeReport>, Vec<String>) {
        (self.made.into_iter().map(|(_, report)| report).collect(), self.settings.warnings)
    }

    fn base(&self, sliding: bool) -> Result<Setting<f64>> {
        let stated = |name: &str| match self.keys.number(name)? {
            Some(base) if base <= 1.0 => {
                refuse!("{} is {base}, but must be above 1; see --rope-freq-base", self.keys.key(name))
            }
            base => Ok(base),
        };
        let file = if self.base_flag.is_some() { None } else { stated(self.rules.base_keys[0])? };
        let full = Setting::pick(self.base_flag, file, Setting::new(self.rules.base, "default"));
        if !sliding {
            return Ok(full);
        }
        let otherwise = self.rules.sliding_base.map_or(full, |base| Setting::new(base, "architecture"));
        Ok(Setting::pick(None, stated(self.rules.base_keys[1])?, otherwise))
    }

    fn dims(&self, sliding: bool, head_dim: usize) -> Result<Setting<usize>> {
        let sliding_names = ("rope.dimension_count_swa", "rope.swa.partial_rotary_factor");
        let names = [sliding_names, ("rope.dimension_count", "rope.partial_rotary_factor")];
        let mut dims = Setting::new(head_dim, "default");
        let mut name = "attention.key_length";
        for (count, share) in names.into_iter().skip(usize::from(!sliding)) {
            let from_share = self.keys.positive(share)?.map(|share| (share * head_dim as f64) as usize);
            if let Some(stated) = self.keys.count(count)?.or(from_share) {
                (dims, name) = (Setting::new(stated, "file"), count);
                break;
            }
        }
        if dims.value > head_dim || dims.value == 0 || dims.value % 2 == 1 {
            let (key, dims) = (self.keys.key(name), dims.value);
            refuse!(
                "{key} is {dims}, but RoPE turns an even number of a head's {head_dim} values; the file needs converting again"
            );
        }
        Ok(dims)
    }
}

/// Radians per position for each pair.
fn frequencies(base: f64, dims: usize, scaling: &Scaling) -> Vec<f64> {
    let dims_f = dims as f64;
    // YaRN leaves fast pairs as they are, slows the slow ones by the whole factor, and ramps in between.
    let unscaled_share = |pair: f64| {
        let Some(yarn) = scaling.yarn else { return 0.0 };
        let pair_turning =
            |turns: f64| dims_f * (yarn.original_context.value as f64 / (TAU * turns)).ln() / (2.0 * base.ln());
        let (low, high) = (pair_turning(yarn.beta_fast.value), pair_turning(yarn.beta_slow.value));
        let (low, high) = if yarn.round_ramp.value { (low.floor(), high.ceil()) } else { (low, high) };
        let (low, high) = (low.max(0.0), high.min(dims_f - 1.0));
        yarn.ramp_weight * (1.0 - ((pair - low) / (high - low).max(0.001)).clamp(0.0, 1.0))
    };
    let frequency = |pair: f64| {
        let share = unscaled_share(pair);
        base.powf(-2.0 * pair / dims_f) * (share + (1.0 - share) / scaling.factor.value)
    };
    (0..dims / 2).map(|pair| frequency(pair as f64)).collect()
}
