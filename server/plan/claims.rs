//! What a plan takes of each device, for those who keep several models in one machine's memory.

use serde::{Deserialize, Serialize};

use super::Plan;
use crate::device::MeasuredBy;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub device: String,
    /// The most that the model ever takes there.
    pub bytes: u64,
    /// What it wants left free. One margin serves every model on the device.
    pub margin_bytes: u64,
}

impl Plan {
    /// An integrated GPU's claim is on the host.
    pub(crate) fn claims(&self) -> Vec<Claim> {
        let host = &self.host().name;
        let claims = self.devices.iter().map(|device| {
            let requests = if device.name == *host { self.request_bytes - self.reserved_request_bytes } else { 0 };
            Claim {
                device: if device.measured_by == MeasuredBy::Shared { host } else { &device.name }.clone(),
                bytes: device.total_bytes() - device.margin_bytes + requests,
                margin_bytes: device.margin_bytes,
            }
        });
        claims.collect()
    }
}
