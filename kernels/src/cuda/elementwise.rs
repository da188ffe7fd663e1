//! The operations that treat each row of a batch alone, and have no matrix to multiply by.

use std::ops::Range;

use super::driver::{DevicePtr, LaunchConfig};
use super::modules::Module;
use super::queue::{arguments, int};
use super::state::{CudaState, Destination};
use super::weights::Planes;
use crate::error::Result;
use crate::{Buffer, Factor, LayerNorm, Matrix, Output, RmsNorm};

impl CudaState {
    /// The table stays on the host, where it costs the cache no room. Only these tokens' rows go to the device.
    pub(super) fn embed(&mut self, gathered: &mut Vec<u8>, table: &Matrix, scale: f32, out: Buffer) -> Result<()> {
        gathered.clear();
        for token in self.batch.tokens().iter().map(|token| *token as usize) {
            gathered.extend_from_slice(table.bytes_of(0, token..token + 1));
        }
        let (rows, cols) = (self.batch.rows(), table.cols());
        let planes = Planes::at(self.scratch.panel.room::<u8>(Planes::extent(table, rows)[1])?, table, rows);
        planes.fill(&mut self.queue, table, gathered, &self.scratch.results)?;
        let (out, module) = (self.destination(Output::Set(out), cols)?.start, Module::Matmul(table.format()));
        let config = LaunchConfig::flat(rows * cols.div_ceil(32), 256);
        self.queue.launch(module, "dequantize_rows", config, arguments![planes, int(rows), int(cols), scale, out])
    }

    /// The norm's weights are cut into `groups`, which a row's runs take in turn. Each run is a row to the kernel.
    pub(super) fn rms_norm(
        &mut self,
        x: Buffer,
        rows: Range<usize>,
        (norm, groups): (&RmsNorm, usize),
        out: Destination,
    ) -> Result<()> {
        let ((x, width), len, add) = (self.source(x), norm.weight.len() / groups, i32::from(out.add));
        let (x, mut norm) = (x.after::<f32>(rows.start * width), self.weights.norm(Some(norm))?);
        norm.len = int(len);
        let config = LaunchConfig::whole_rows(rows.len() * width / len, len);
        self.queue.launch(Module::Rows, "rms_norm", config, arguments![x, norm, int(groups), out.start, add])
    }

    pub(super) fn layer_norm(&mut self, x: Buffer, LayerNorm { weight, bias, epsilon }: &LayerNorm) -> Result<()> {
        let (weight, bias) = (self.weights.vector(Some(weight))?, self.weights.vector(Some(bias))?);
        let ((x, width), epsilon) = (self.source(x), *epsilon);
        let config = LaunchConfig::whole_rows(self.batch.rows(), width);
        self.queue.launch(Module::Rows, "layer_norm", config, arguments![x, weight, bias, int(width), epsilon])
    }

    pub(super) fn multiply_values(&mut self, x: Buffer, columns: Range<usize>, by: Factor, out: Output) -> Result<()> {
        let (scalar, (gate, gates), activation) = match by {
            Factor::Scalar(weight) => (self.weights.vector(Some(weight))?, (DevicePtr::NULL, 0), 0),
            Factor::Gate(gate, activation) => (DevicePtr::NULL, self.source(gate), activation as i32),
        };
        let ((x, width), out) = (self.source(x), self.destination(out, columns.len())?);
        let (x, config) = (x.after::<f32>(columns.start), LaunchConfig::rows(self.batch.rows(), columns.len(), 1));
        let [width, cols, gates, add] = [width, columns.len(), gates, out.add.into()].map(int);
        let listed = arguments![x, width, cols, scalar, gate, gates, activation, out.start, add];
        self.queue.launch(Module::Rows, "multiply", config, listed)
    }

    pub(super) fn soft_cap(&mut self, logits: DevicePtr, count: usize, cap: f32) -> Result<()> {
        self.queue.launch(Module::Rows, "soft_cap", LaunchConfig::flat(count, 256), arguments![logits, int(count), cap])
    }
}
