//! Rotary position embeddings: the one place that reads the context and RoPE keys, for every architecture.
//!
//! [`Positions`] folds the keys, the architecture's [`Rules`] and the user's [`RopeOverrides`] into plain frequencies
//! and a magnitude for each layer. `settings` reads what holds for the whole model, and `layers` what differs between
//! full and sliding layers. Both read through the `ledger`, which refuses a file with a key that neither accounted for.

mod layers;
mod ledger;
mod magnitude;
mod overrides;
mod report;
mod rules;
mod scaling;
mod settings;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use candor_kernels::{Rope, Temperature, Vector};

use crate::error::{Result, refuse};
use crate::keys::Keys;
use layers::LayerReader;
use ledger::KeyLedger;
pub use overrides::RopeOverrides;
pub use report::RopeReport;
pub(crate) use rules::{Implied, Rules};
pub use scaling::RopeScaling;
pub(crate) use scaling::Scaling;
use settings::RopeSettings;

/// Converters write proportional RoPE as divisors of 1e30 for the pairs that do not turn.
const STOPPING_DIVISOR: f32 = 1e20;

pub(crate) struct Positions<'a> {
    layers: LayerReader<'a>,
    settings: RopeSettings,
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
        let mut ledger = KeyLedger::new(keys);
        let settings = RopeSettings::read(&mut ledger, &rules, flags)?;
        let layers = LayerReader::new(ledger, rules, *flags, settings.scaling.clone());
        Ok(Positions { layers, settings, divisors, made: Vec::new() })
    }

    pub fn trained_context(&self) -> usize {
        self.settings.trained_context
    }

    /// The longest window that may be served: the trained one, or the file's factor times its original window.
    pub fn scaled_context(&self) -> usize {
        self.settings.scaled_context
    }

    pub fn logit_factor(&self) -> f64 {
        self.settings.logit_factor
    }

    pub fn temperature(&self) -> Option<Temperature> {
        self.settings.temperature
    }

    pub fn warnings(&self) -> &[String] {
        &self.settings.warnings
    }

    /// The scaling of full layers.
    pub fn scaling(&self) -> &Scaling {
        &self.settings.scaling
    }

    /// The settings of a layer, before any tensor bears on them.
    pub fn describe(&mut self, sliding: bool, head_dim: usize) -> Result<RopeReport> {
        self.layers.read(sliding, head_dim)
    }

    /// The rotary embedding of one layer. Layers that rotate alike share it.
    pub fn rope(&mut self, layer: usize, sliding: bool, head_dim: usize) -> Result<Arc<Rope>> {
        let mut report = self.describe(sliding, head_dim)?;
        let mut frequencies = self.layers.scaling(sliding).frequencies(report.base, report.dims);
        if let Some(divisors) = self.divisors.as_ref().filter(|_| !(sliding && self.layers.rules.proportional)) {
            if divisors.len() != frequencies.len() || !divisors.iter().all(|divisor| *divisor > 0.0) {
                refuse!(
                    "rope_freqs.weight must hold {} positive numbers; the file needs converting again",
                    frequencies.len()
                );
            }
            frequencies.iter_mut().zip(divisors.iter()).for_each(|(frequency, by)| *frequency /= f64::from(*by));
            let (stopped, turning): (Vec<f32>, Vec<f32>) = divisors.iter().partition(|by| **by >= STOPPING_DIVISOR);
            let most = turning.into_iter().fold(0.0, f32::max);
            if most != 1.0 || stopped.is_empty() {
                report.notes.push(format!("the file's rope_freqs tensor divides the frequencies by up to {most}"));
            }
            if !stopped.is_empty() {
                let (stopped, all) = (stopped.len(), divisors.len());
                report.notes.push(format!("the file's rope_freqs tensor leaves {stopped} of {all} pairs unrotated"));
            }
        }
        let rules = &self.layers.rules;
        let first = if rules.rotates_end { head_dim - report.dims } else { 0 };
        let rope = Rope { frequencies, magnitude: report.magnitude, style: rules.style, first };
        let index = self.made.iter().position(|(made, _)| **made == rope).unwrap_or_else(|| {
            self.made.push((Arc::new(rope), report));
            self.made.len() - 1
        });
        self.made[index].1.layers.push(layer);
        Ok(self.made[index].0.clone())
    }

    /// What each group of layers was given, and the warnings. Refuses a file with a key that no layer was given.
    pub fn into_reports(self) -> Result<(Vec<RopeReport>, Vec<String>)> {
        let allowed = self.layers.flags.allow_unknown_keys;
        let (unapplied, mut warnings) = (self.layers.finish()?, self.settings.warnings);
        if !(unapplied.is_empty() || allowed) {
            refuse!(
                "{}; so candor cannot promise that positions are encoded as the model was trained. Correct the file, \
                 or pass --allow-unknown-rope-keys to serve it without {}",
                unapplied.join("; "),
                if unapplied.len() == 1 { "that key" } else { "those keys" }
            );
        }
        warnings.extend(unapplied.iter().map(|clause| format!("{clause}; it is not applied")));
        Ok((self.made.into_iter().map(|(_, report)| report).collect(), warnings))
    }
}
