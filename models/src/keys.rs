//! An architecture's own keys, by their usual names: without the prefix, and whichever way the file spells them.

use crate::error::{Result, refuse};
use crate::gguf::Metadata;

/// Usual names, each with another spelling: the legacy one, one family's, or the one in Ollama's blobs.
const SPELLINGS: &[(&str, &str)] = &[
    ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"),
    ("attention.temperature_scale", "rope.scaling_beta"),
    ("rope.dimension_count_swa", "rope.swa.dimension_count"),
    ("rope.dimension_sections", "mrope_sections"),
    ("rope.dimension_sections", "rope.mrope_section"),
    ("rope.freq_base", "rope.global.freq_base"),
    ("rope.freq_base_swa", "rope.local.freq_base"),
    ("rope.freq_base_swa", "rope.swa.freq_base"),
    ("rope.scaling.factor", "rope.scale_linear"),
    ("rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast"),
    ("rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow"),
    ("rope.scaling.yarn_ext_factor", "rope.scaling.extrapolation_factor"),
    ("rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim"),
];

#[derive(Clone, Copy)]
pub(crate) struct Keys<'a> {
    pub metadata: &'a Metadata,
    pub architecture: &'a str,
}

impl<'a> Keys<'a> {
    pub fn new(metadata: &'a Metadata) -> Result<Keys<'a>> {
        match metadata.string("general.architecture")? {
            Some(architecture) => Ok(Keys { metadata, architecture }),
            None => {
                refuse!("general.architecture is missing, so this is not a whole model; convert or download it again")
            }
        }
    }

    /// The names of this architecture's keys, as spelled.
    pub fn names(self) -> impl Iterator<Item = &'a str> {
        self.metadata.keys().filter_map(move |key| key.strip_prefix(self.architecture)?.strip_prefix('.'))
    }

    /// The whole keys under which a file may have `name`, the usual one first.
    pub fn spellings(self, name: &str) -> impl Iterator<Item = String> {
        let others = SPELLINGS.iter().filter(move |(usual, _)| *usual == name).map(|(_, other)| *other);
        [name].into_iter().chain(others).map(move |name| format!("{}.{name}", self.architecture))
    }

    /// The whole key under which the file has `name`, or would have it.
    pub fn key(self, name: &str) -> String {
        let found = self.spellings(name).find(|key| self.metadata.get(key).is_some());
        found.unwrap_or_else(|| format!("{}.{name}", self.architecture))
    }

    pub fn has(self, name: &str) -> bool {
        self.metadata.get(&self.key(name)).is_some()
    }

    pub fn flag(self, name: &str) -> Result<Option<bool>> {
        Ok(self.metadata.boolean(&self.key(name))?)
    }

    pub fn text(self, name: &str) -> Result<Option<&'a str>> {
        Ok(self.metadata.string(&self.key(name))?)
    }

    /// A finite number that is not negative.
    pub fn number(self, name: &str) -> Result<Option<f64>> {
        let key = self.key(name);
        match self.metadata.float(&key)? {
            Some(value) if !(value.is_finite() && value >= 0.0) => {
                refuse!(
                    "{key} is {value}, but must be a finite number that is not negative; the file needs converting again"
                )
            }
            value => Ok(value),
        }
    }

    /// A number for which converters write zero when they mean "unset".
    pub fn positive(self, name: &str) -> Result<Option<f64>> {
        Ok(self.number(name)?.filter(|value| *value > 0.0))
    }

    /// A count, where zero means "unset".
    pub fn count(self, name: &str) -> Result<Option<usize>> {
        let key = self.key(name);
        checked_count(&key, self.metadata.integer(&key)?)
    }

    /// A head's `attention.key_length` or `attention.value_length`, which sliding layers may have their own of.
    pub fn head_length(self, name: &str, sliding: bool) -> Result<Option<usize>> {
        Ok(self.count(&format!("{name}_swa"))?.filter(|_| sliding).or(self.count(name)?))
    }

    /// A count that the file gives once, or as an array with an entry for each layer.
    pub fn layer_count(self, name: &str, layer: usize) -> Result<Option<usize>> {
        match self.layer_entry(name, layer)? {
            Some(entry) => checked_count(&self.key(name), Some(entry)),
            None => self.count(name),
        }
    }

    /// A number that the file gives once or for each layer, where zero means "unset".
    pub fn layer_positive(self, name: &str, layer: usize) -> Result<Option<f64>> {
        let key = self.key(name);
        if !self.metadata.get(&key).is_some_and(|value| value.is_array()) {
            return self.positive(name);
        }
        match self.metadata.floats(&key)?.unwrap_or_default().get(layer) {
            Some(entry) => Ok(Some(*entry).filter(|entry| *entry > 0.0)),
            None => refuse!("{key} has no entry for layer {layer}; the file needs converting again"),
        }
    }

    /// A layer's entry, if `name` is an array.
    pub fn layer_entry(self, name: &str, layer: usize) -> Result<Option<u64>> {
        let key = self.key(name);
        if !self.metadata.get(&key).is_some_and(|value| value.is_array()) {
            return Ok(None);
        }
        match self.metadata.integers(&key)?.unwrap_or_default().get(layer) {
            Some(entry) => Ok(Some(*entry)),
            None => refuse!("{key} has no entry for layer {layer}; the file needs converting again"),
        }
    }

    pub fn required<T>(self, name: &str, value: Option<T>) -> Result<T> {
        match value {
            Some(value) => Ok(value),
            None => refuse!("{} is missing or zero; the file needs converting again", self.key(name)),
        }
    }

    pub fn required_count(self, name: &str) -> Result<usize> {
        self.required(name, self.count(name)?)
    }
}

/// Counts are kept to 31 bits, so that the product of two cannot overflow.
fn checked_count(key: &str, value: Option<u64>) -> Result<Option<usize>> {
    match value {
        Some(value) if value > i32::MAX as u64 => {
            refuse!("{key} is {value}, which no model has; the file needs converting again")
        }
        value => Ok(value.filter(|value| *value > 0).map(|value| value as usize)),
    }
}
