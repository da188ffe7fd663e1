//! What is running, and on what: all that a measurement needs to be compared with another.

use std::fmt;

use serde::Serialize;

use crate::api::WeightsSummary;

#[derive(Serialize)]
pub(super) struct Setup {
    pub version: &'static str,
    pub model: ModelSummary,
    /// The names of the devices that hold layers or experts, joined by commas.
    pub device: String,
    /// What their makers call them, in the same order.
    pub hardware: Vec<String>,
    pub threads: usize,
    pub cpu_tier: String,
    pub kv_type: String,
    pub window: usize,
}

#[derive(Serialize)]
pub(super) struct ModelSummary {
    pub name: String,
    pub architecture: String,
    #[serde(flatten)]
    pub weights: WeightsSummary,
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Setup { version, model, device, hardware, threads, cpu_tier, kv_type, .. } = self;
        let (name, formats, hardware) = (&model.name, model.weights.formats.join(","), hardware.join("; "));
        write!(
            f,
            "candor version={version} model={name:?} formats={formats} device={device} hardware={hardware:?} \
             threads={threads} cpu_tier={cpu_tier} kv_type={kv_type}"
        )
    }
}
