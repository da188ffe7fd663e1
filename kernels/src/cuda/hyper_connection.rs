//! Hyper-connections: the weighted sum that a layer reads of the residual's streams, and its update to them.

use super::driver::{DevicePtr, LaunchConfig};
use super::modules::Module;
use super::queue::{arguments, int, parameters};
use super::state::CudaState;
use crate::error::Result;
use crate::{Buffer, HcWeights, Output};

parameters! {
    struct HcParams {
        scale: DevicePtr,
        base: DevicePtr,
        hc_mult: i32,
        count: i32,
        iterations: i32,
        epsilon: f32,
    }
}

impl CudaState {
    pub(super) fn hc_pre(&mut self, residual: Buffer, mixes: Buffer, weights: &HcWeights, out: Buffer) -> Result<()> {
        let ((residual, all), (mixes, count), rows) = (self.source(residual), self.source(mixes), self.batch.rows());
        let (module, width) = (Module::HyperConnection, all / weights.hc_mult);
        let params = HcParams {
            scale: self.weights.vector(Some(&weights.scale))?,
            base: self.weights.vector(Some(&weights.base))?,
            hc_mult: int(weights.hc_mult),
            count: int(count),
            iterations: int(weights.sinkhorn_iterations),
            epsilon: weights.epsilon,
        };
        self.queue.launch(module, "hc_sinkhorn", LaunchConfig::flat(rows, 32), arguments![mixes, int(rows), params])?;
        let (out, config) = (self.destination(Output::Set(out), width)?.start, LaunchConfig::rows(rows, width, 1));
        self.queue.launch(module, "hc_pre", config, arguments![residual, mixes, params, int(width), out])
    }

    pub(super) fn hc_post(&mut self, x: Buffer, mixes: Option<Buffer>, hc_mult: usize, residual: Buffer) -> Result<()> {
        let ((x, width), mixes) = (self.source(x), mixes.map_or(DevicePtr::NULL, |mixes| self.source(mixes).0));
        let residual = self.destination(Output::Set(residual), hc_mult * width)?.start;
        let (module, config) = (Module::HyperConnection, LaunchConfig::rows(self.batch.rows(), width, 1));
        self.queue.launch(module, "hc_post", config, arguments![x, mixes, int(hc_mult), int(width), residual])
    }
}
