//! RoPE scaling as plain settings that each remember their source, and the frequencies that follow from them.

use std::f64::consts::TAU;
use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RopeScaling {
    None,
    Linear,
    Yarn,
    /// Tensors give a factor for each pair, so no flag can ask for it.
    LongRope,
}

impl FromStr for RopeScaling {
    type Err = String;

    fn from_str(name: &str) -> Result<RopeScaling, String> {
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
            RopeScaling::LongRope => "longrope",
        })
    }
}

/// A setting, and where it came from: `flag`, `file`, `architecture`, `derived` or `default`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Setting<T> {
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
pub(crate) struct Yarn {
    pub original_context: usize,
    pub beta_fast: Setting<f64>,
    pub beta_slow: Setting<f64>,
    pub round_ramp: Setting<bool>,
    pub ramp_weight: f64,
}

#[derive(Clone)]
pub(crate) struct Scaling {
    pub kind: Setting<RopeScaling>,
    pub factor: Setting<f64>,
    /// The window before scaling, where it has an effect.
    pub original_context: Option<Setting<usize>>,
    pub yarn: Option<Yarn>,
    pub magnitude: Setting<f64>,
    /// What the other fields do not show, such as how the magnitude was arrived at.
    pub notes: Vec<String>,
}

impl Scaling {
    pub fn none(source: &'static str) -> Scaling {
        let one = Setting::new(1.0, source);
        Scaling {
            kind: Setting::new(RopeScaling::None, source),
            factor: one,
            original_context: None,
            yarn: None,
            magnitude: one,
            notes: Vec::new(),
        }
    }

    /// Radians per position for each pair.
    pub fn frequencies(&self, base: f64, dims: usize) -> Vec<f64> {
        let frequency = |pair: f64| {
            let unscaled = self.yarn.map_or(0.0, |yarn| yarn.extrapolation(base, dims as f64, pair));
            base.powf(-2.0 * pair / dims as f64) * (unscaled + (1.0 - unscaled) / self.factor.value)
        };
        (0..dims / 2).map(|pair| frequency(pair as f64)).collect()
    }
}

impl Yarn {
    /// How much of a pair's frequency is left unscaled: all of it for pairs that make over `beta_fast` rotations in the
    /// original window, none for those under `beta_slow`, and a linear ramp in between.
    fn extrapolation(&self, base: f64, dims: f64, pair: f64) -> f64 {
        let correction_dim =
            |rotations: f64| dims * (self.original_context as f64 / (TAU * rotations)).ln() / (2.0 * base.ln());
        let (low, high) = (correction_dim(self.beta_fast.value), correction_dim(self.beta_slow.value));
        let (low, high) = if self.round_ramp.value { (low.floor(), high.ceil()) } else { (low, high) };
        let (low, high) = (low.max(0.0), high.min(dims - 1.0));
        self.ramp_weight * (1.0 - ((pair - low) / (high - low).max(0.001)).clamp(0.0, 1.0))
    }
}
