//! RoPE as a `config.json` of transformers states it.

use serde_json::{Map, Value};

use super::magnitude::mscale;

/// One block of RoPE settings.
pub(crate) struct RopeConfig {
    pub kind: String,
    /// All but the type.
    pub settings: Map<String, Value>,
}

impl RopeConfig {
    /// The base of a configuration that states none.
    pub const USUAL_BASE: f64 = 10_000.0;

    /// From `rope_parameters` and the older `rope_scaling`. People add the old block to new files by hand, so it goes
    /// on top.
    pub fn new(parameters: Option<&Map<String, Value>>, scaling: Option<&Map<String, Value>>) -> RopeConfig {
        let mut settings = parameters.cloned().unwrap_or_default();
        if let Some(scaling) = scaling.filter(|scaling| !scaling.is_empty()) {
            settings.retain(|key, _| key == "rope_theta");
            settings.extend(scaling.clone());
        }
        let kind = settings.get("rope_type").or(settings.get("type")).and_then(Value::as_str).unwrap_or("default");
        let kind = kind.to_owned();
        settings.retain(|key, _| key != "rope_type" && key != "type");
        RopeConfig { kind, settings }
    }

    pub fn number(&self, name: &str) -> Option<f64> {
        self.settings.get(name)?.as_f64()
    }

    /// What YaRN multiplies cosines and sines by.
    pub fn yarn_magnitude(&self, factor: f64) -> f64 {
        match ["attention_factor", "mscale", "mscale_all_dim"].map(|name| self.number(name)) {
            [Some(magnitude), ..] => magnitude,
            [None, Some(over), Some(under)] if over != 0.0 && under != 0.0 => {
                mscale(factor, over) / mscale(factor, under)
            }
            _ => mscale(factor, 1.0) * self.number("attn_factor").unwrap_or(1.0),
        }
    }
}
