//! The RoPE settings in force for a group of layers, as the plan shows them.

use std::collections::BTreeMap;
use std::fmt;

use super::scaling::{RopeScaling, Scaling, Setting};

#[derive(Clone, Debug, serde::Serialize)]
pub struct RopeReport {
    pub layers: Vec<usize>,
    #[serde(rename = "type")]
    pub kind: RopeScaling,
    pub base: f64,
    pub dims: usize,
    pub factor: f64,
    pub original_context: Option<usize>,
    pub beta_fast: Option<f64>,
    pub beta_slow: Option<f64>,
    pub ramp_rounded: Option<bool>,
    pub magnitude: f64,
    /// `flags` if any setting came from one, or else `file`.
    pub source: &'static str,
    /// Where each setting came from: `flag`, `file`, `architecture`, `derived` or `default`.
    pub sources: BTreeMap<&'static str, &'static str>,
    pub notes: Vec<String>,
    /// Whether the model has an embedding for each position, in place of RoPE.
    #[serde(rename = "learned_positions", skip_serializing_if = "std::ops::Not::not")]
    pub is_learned: bool,
}

impl RopeReport {
    /// For layers that have no position embedding.
    pub(super) fn unrotated(source: &'static str) -> RopeReport {
        RopeReport::new(Setting::new(0.0, source), Setting::new(0, source), &Scaling::none(source))
    }

    pub(super) fn new(base: Setting<f64>, dims: Setting<usize>, scaling: &Scaling) -> RopeReport {
        let Scaling { kind, factor, original_context, yarn, magnitude, .. } = *scaling;
        let mut sources = BTreeMap::from([
            ("type", kind.source),
            ("base", base.source),
            ("dims", dims.source),
            ("factor", factor.source),
            ("magnitude", magnitude.source),
        ]);
        sources.extend(original_context.map(|original| ("original_context", original.source)));
        if let Some(yarn) = yarn {
            sources.extend([
                ("beta_fast", yarn.beta_fast.source),
                ("beta_slow", yarn.beta_slow.source),
                ("ramp_rounded", yarn.round_ramp.source),
            ]);
        }
        RopeReport {
            layers: Vec::new(),
            kind: kind.value,
            base: base.value,
            dims: dims.value,
            factor: factor.value,
            original_context: original_context.map(|original| original.value),
            beta_fast: yarn.map(|yarn| yarn.beta_fast.value),
            beta_slow: yarn.map(|yarn| yarn.beta_slow.value),
            ramp_rounded: yarn.map(|yarn| yarn.round_ramp.value),
            magnitude: magnitude.value,
            source: if sources.values().any(|source| *source == "flag") { "flags" } else { "file" },
            sources,
            notes: scaling.notes.clone(),
            is_learned: false,
        }
    }
}

/// One line, in which settings are grouped by their source.
impl fmt::Display for RopeReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.is_learned {
            return f.write_str("none, as each position has a learned embedding");
        } else if self.dims == 0 {
            return write!(f, "no position embedding ({})", self.sources["dims"]);
        }
        let number = |value: f64| ((value * 1e4).round() / 1e4).to_string();
        let settings = [
            ("type", Some(self.kind.to_string())),
            ("factor", matches!(self.kind, RopeScaling::Linear | RopeScaling::Yarn).then(|| number(self.factor))),
            ("original_context", self.original_context.map(|tokens| tokens.to_string())),
            ("base", Some(number(self.base))),
            ("dims", Some(self.dims.to_string())),
            ("beta_fast", self.beta_fast.map(number)),
            ("beta_slow", self.beta_slow.map(number)),
            ("ramp_rounded", self.ramp_rounded.filter(|rounded| !rounded).map(|rounded| rounded.to_string())),
            ("magnitude", (self.kind == RopeScaling::Yarn || self.magnitude != 1.0).then(|| number(self.magnitude))),
        ];
        let group = |source: &str| {
            let from_source = settings.iter().filter(|(name, _)| self.sources.get(name) == Some(&source));
            let shown: Vec<_> =
                from_source.filter_map(|(name, value)| Some(format!("{name}={}", value.as_ref()?))).collect();
            (!shown.is_empty()).then(|| format!("{} ({source})", shown.join(" ")))
        };
        let groups: Vec<_> =
            ["flag", "file", "architecture", "derived", "default"].into_iter().filter_map(group).collect();
        f.write_str(&groups.join(", "))
    }
}
