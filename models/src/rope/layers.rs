//! The settings that differ between full and sliding layers: the base, the rotated dimensions, and whether they scale.

use super::ledger::KeyLedger;
use super::overrides::RopeOverrides;
use super::report::RopeReport;
use super::rules::{Nope, Rules};
use super::scaling::{RopeScaling, Scaling, Setting};
use super::settings::{FACTOR, FINETUNED, TYPE};
use crate::error::{Result, refuse};
use crate::gguf::Value;
use crate::keys::Keys;

/// The keys for the rotated dimensions of full and of sliding layers: as a count, and as a fraction of the head.
const DIMS: [[&str; 2]; 2] = [
    ["rope.dimension_count", "rope.partial_rotary_factor"],
    ["rope.dimension_count_swa", "rope.swa.partial_rotary_factor"],
];
const PATTERN: &str = "attention.rope_pattern";
const SLIDING_BASE: &str = "rope.freq_base_swa";
const SLIDING_TYPE: &str = "rope.swa.scaling.type";
const SLIDING_FACTOR: &str = "rope.swa.scaling.factor";

pub(super) struct LayerReader<'a> {
    pub rules: Rules,
    pub flags: RopeOverrides,
    ledger: KeyLedger<'a>,
    /// These two are for full layers, then for sliding ones.
    scalings: [Scaling; 2],
    seen: [Option<LayerGeometry>; 2],
}

#[derive(Clone, Copy)]
struct LayerGeometry {
    base: Setting<f64>,
    dims: usize,
    head_dim: usize,
}

impl<'a> LayerReader<'a> {
    pub fn new(ledger: KeyLedger<'a>, rules: Rules, flags: RopeOverrides, scaling: Scaling) -> LayerReader<'a> {
        let sliding = if rules.scale_sliding_layers { scaling.clone() } else { Scaling::none("architecture") };
        LayerReader { rules, flags, ledger, scalings: [scaling, sliding], seen: [None; 2] }
    }

    pub fn scaling(&self, sliding: bool) -> &Scaling {
        &self.scalings[usize::from(sliding)]
    }

    fn rotates(&mut self, layer: usize) -> Result<Setting<bool>> {
        if let Some(listed) = self.ledger.keys.layer_entry(PATTERN, layer)? {
            self.ledger.replace(PATTERN);
            return Ok(Setting::new(listed != 0, "file"));
        }
        Ok(match self.rules.nope {
            Nope::UnlessFinetuned => Setting::new(self.ledger.keys.flag(FINETUNED)? != Some(false), "file"),
            Nope::LastOf(period) => Setting::new(!(layer + 1).is_multiple_of(period), "architecture"),
            nope => Setting::new(nope == Nope::NoLayer, "architecture"),
        })
    }

    pub fn read(&mut self, layer: usize, sliding: bool, head_dim: usize) -> Result<RopeReport> {
        if let Setting { value: false, source } = self.rotates(layer)? {
            return Ok(RopeReport { is_learned: self.rules.nope == Nope::Learned, ..RopeReport::unrotated(source) });
        }
        let (base, dims) = (self.base(sliding)?, self.dims(sliding, head_dim)?);
        self.seen[usize::from(sliding)] = Some(LayerGeometry { base, dims: dims.value, head_dim });
        Ok(RopeReport::new(base, dims, self.scaling(sliding)))
    }

    /// A clause for each key that is not applied, now that every layer has been read.
    pub fn finish(mut self) -> Result<Vec<String>> {
        self.settle_sliding_scaling();
        match self.seen {
            [Some(full), None] => self.settle_without_sliding_layers(full),
            [None, Some(sliding)] => self.settle_without_full_layers(sliding)?,
            [_, Some(sliding)] => {
                let but = format!("{} is the base of sliding layers", self.ledger.keys.key(self.rules.base_keys[1]));
                self.ledger.expect_among(SLIDING_BASE, &[sliding.base.value], &but);
            }
            [None, None] => self.settle_without_rope()?,
        }
        Ok(self.ledger.unapplied())
    }

    fn base(&mut self, sliding: bool) -> Result<Setting<f64>> {
        let name = self.rules.base_keys[usize::from(sliding)];
        if let Some(base) = self.flags.base.filter(|_| !sliding) {
            self.ledger.replace(name);
            return Ok(Setting::new(base, "flag"));
        }
        match (self.ledger.take(name, Keys::number)?, sliding, self.rules.sliding_base) {
            (Some(base), ..) if base <= 1.0 => {
                refuse!("{} is {base}, but must be above 1; see --rope-freq-base", self.ledger.keys.key(name))
            }
            (Some(base), ..) => Ok(Setting::new(base, "file")),
            (None, false, _) => Ok(Setting::new(self.rules.base, "default")),
            (None, true, Some(base)) => Ok(Setting::new(base, "architecture")),
            (None, true, None) => self.base(false),
        }
    }

    fn dims(&mut self, sliding: bool, head_dim: usize) -> Result<Setting<usize>> {
        let [count, fraction] = DIMS[usize::from(sliding)];
        let counted = self.ledger.take(count, Keys::count)?;
        let from_fraction = self.ledger.take(fraction, Keys::positive)?.map(|part| rotated_dims(part, head_dim));
        let (dims, name) = match (counted, from_fraction) {
            (Some(dims), _) => (Setting::new(dims, "file"), count),
            (None, Some(dims)) => (Setting::new(dims, "file"), fraction),
            (None, None) if sliding => return self.dims(false, head_dim),
            (None, None) => (Setting::new(head_dim, "default"), "attention.key_length"),
        };
        let key = self.ledger.keys.key(name);
        if dims.value > head_dim || dims.value == 0 || dims.value % 2 == 1 {
            refuse!(
                "{key} gives {} rotated dimensions, but RoPE rotates an even number of a head's {head_dim}; the file \
                 needs converting again",
                dims.value
            );
        }
        if from_fraction.is_some_and(|other| other != dims.value) {
            self.ledger.conflict(fraction, &format!("{key} is {} of a head's {head_dim}", dims.value));
        }
        Ok(dims)
    }

    /// Sliding layers are scaled as the others are, or not at all, so their own keys can only agree.
    fn settle_sliding_scaling(&mut self) {
        if self.flags.rescale() && self.rules.scale_sliding_layers {
            return [SLIDING_TYPE, SLIDING_FACTOR].into_iter().for_each(|name| self.ledger.replace(name));
        }
        let (keys, Scaling { kind, factor, .. }) = (self.ledger.keys, &self.scalings[1]);
        let but = match self.rules.scale_sliding_layers {
            true => format!(
                "sliding layers follow {} ({}) and {} ({})",
                keys.key(TYPE),
                kind.value,
                keys.key(FACTOR),
                factor.value
            ),
            false => format!("{} does not scale its sliding layers", keys.architecture),
        };
        // With a factor of 1 every type gives the same angles. Ollama writes "linear".
        let unit_factor = matches!(keys.positive(SLIDING_FACTOR), Ok(Some(1.0)));
        let is_applied = |stated: RopeScaling| {
            stated == kind.value || factor.value == 1.0 && (stated == RopeScaling::None || unit_factor)
        };
        let agrees = |value: &Value| matches!(value, Value::String(name) if name.is_empty() || name.parse().is_ok_and(is_applied));
        self.ledger.expect(SLIDING_TYPE, agrees, &but);
        self.ledger.expect_among(SLIDING_FACTOR, &[factor.value], &but);
    }

    fn settle_without_sliding_layers(&mut self, full: LayerGeometry) {
        let (mut bases, mut dims) = (vec![full.base.value], vec![full.dims]);
        if full.base.source == "flag" {
            bases.extend(self.ledger.keys.positive(self.rules.base_keys[0]).ok().flatten());
        }
        // Where sliding layers have plain RoPE, converters write its defaults even for a model that has no such layer.
        if !self.rules.scale_sliding_layers {
            bases.push(self.rules.sliding_base.unwrap_or(self.rules.base));
            dims.push(full.head_dim);
        }
        let but = format!("by {} no layer slides", self.ledger.keys.key("attention.sliding_window"));
        for name in [self.rules.base_keys[1], SLIDING_BASE] {
            self.ledger.expect_among(name, &bases, &but);
        }
        self.expect_dims(true, &dims, full.head_dim, &but);
    }

    fn settle_without_full_layers(&mut self, sliding: LayerGeometry) -> Result<()> {
        let (keys, flags) = (self.ledger.keys, self.flags);
        if flags.base.is_some() && sliding.base.source != "flag" {
            refuse!("--rope-freq-base has no effect, as every layer slides and has a base of its own; leave it out");
        }
        let but = format!("every layer slides, with {} at {}", keys.key(self.rules.base_keys[1]), sliding.base.value);
        for name in [self.rules.base_keys[0], SLIDING_BASE] {
            self.ledger.expect_among(name, &[sliding.base.value], &but);
        }
        let but = format!("every layer slides, with {} at {}", keys.key(DIMS[1][0]), sliding.dims);
        self.expect_dims(false, &[sliding.dims], sliding.head_dim, &but);
        if self.rules.scale_sliding_layers {
            return Ok(());
        }
        self.reject_scaling(&format!("every layer slides, and {} does not scale its sliding layers", keys.architecture))
    }

    /// Converters write a base and dimensions for such a model too.
    fn settle_without_rope(&mut self) -> Result<()> {
        if self.flags.base.is_some() {
            refuse!("--rope-freq-base has no effect, as no layer has RoPE; leave it out");
        }
        [self.rules.base_keys[0], DIMS[0][0]].into_iter().for_each(|name| self.ledger.replace(name));
        self.reject_scaling("no layer has RoPE")
    }

    /// For when no layer is scaled, whatever the keys and the flags ask for.
    fn reject_scaling(&mut self, but: &str) -> Result<()> {
        let Scaling { factor, magnitude, .. } = self.scalings[0];
        if factor.value != 1.0 || magnitude.value != 1.0 {
            if self.flags.rescale() || self.flags.magnitude.is_some() {
                refuse!("the RoPE flags have no effect, as {but}; leave them out");
            }
            let scaling_keys =
                self.ledger.keys.names().filter(|name| name.starts_with("rope.scal") && *name != FINETUNED);
            scaling_keys.for_each(|name| self.ledger.conflict(name, but));
        }
        Ok(())
    }

    fn expect_dims(&mut self, sliding: bool, dims: &[usize], head_dim: usize, but: &str) {
        let [count, fraction] = DIMS[usize::from(sliding)];
        self.ledger.expect_among(count, &dims.iter().map(|dims| *dims as f64).collect::<Vec<_>>(), but);
        let agrees = |part: f64| part == 0.0 || dims.contains(&rotated_dims(part, head_dim));
        self.ledger.expect(fraction, |value| value.as_float().is_some_and(agrees), but);
    }
}

/// The whole pairs in a fraction of a head. An f32 may lie just below the fraction that it stands for.
pub(crate) fn rotated_dims(fraction: f64, head_dim: usize) -> usize {
    (fraction * head_dim as f64 + 1e-3) as usize / 2 * 2
}
