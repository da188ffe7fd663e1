//! Rotary position embeddings: the one place that reads the context and RoPE keys, for every architecture.
//!
//! [`Positions`] folds the keys, the architecture's [`Rules`] and the user's [`RopeOverrides`] into plain frequencies
//! and a magnitude for each layer. `settings` reads what holds for the whole model, and `layers` what differs between
//! full and sliding layers. Both read through the `ledger`, which refuses a file with a key that neither accounted for.

mod config;
mod divisors;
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

use candor_kernels::{Rope, Temperature};

use crate::error::{Result, refuse};
use crate::keys::Keys;
use crate::spec::Tensors;
pub(crate) use config::RopeConfig;
use divisors::Divisors;
use layers::LayerReader;
pub(crate) use layers::rotated_dims;
use ledger::KeyLedger;
pub use magnitude::mscale;
pub use overrides::RopeOverrides;
pub use report::RopeReport;
pub(crate) use rules::{Implied, Nope, Rules};
pub use scaling::RopeScaling;
pub(crate) use scaling::Scaling;
use settings::RopeSettings;

pub(crate) struct Positions<'a> {
    layers: LayerReader<'a>,
    settings: RopeSettings,
    divisors: Option<Divisors>,
    made: Vec<(Arc<Rope>, RopeReport)>,
}

impl<'a> Positions<'a> {
    pub fn read(keys: Keys<'a>, rules: Rules, flags: &RopeOverrides) -> Result<Positions<'a>> {
        let mut ledger = KeyLedger::new(keys);
        let settings = RopeSettings::read(&mut ledger, &rules, flags)?;
        let layers = LayerReader::new(ledger, rules, *flags, settings.scaling.clone());
        Ok(Positions { layers, settings, divisors: None, made: Vec::new() })
    }

    /// Takes the tensors that bear on the angles.
    pub fn read_divisors(&mut self, tensors: &mut Tensors) -> Result<()> {
        self.divisors = Divisors::read(tensors, &self.layers.rules, &self.settings.scaling, self.layers.flags.window)?;
        Ok(())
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
    pub fn describe(&mut self, layer: usize, sliding: bool, head_dim: usize) -> Result<RopeReport> {
        self.layers.read(layer, sliding, head_dim)
    }

    /// The rotary embedding of one layer. Layers that rotate alike share it.
    pub fn rope(&mut self, layer: usize, sliding: bool, head_dim: usize) -> Result<Arc<Rope>> {
        let mut report = self.describe(layer, sliding, head_dim)?;
        let mut frequencies = self.layers.scaling(sliding).frequencies(report.base, report.dims);
        let is_exempt = frequencies.is_empty() || sliding && self.layers.rules.proportional;
        if let Some(divisors) = self.divisors.as_ref().filter(|_| !is_exempt) {
            report.notes.extend(divisors.apply(&mut frequencies)?);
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
