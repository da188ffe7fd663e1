//! Reading and adding to several residual streams.

use super::Result;
use super::backend::Cuda;
use super::driver::{Address, Geometry};
use super::modules::Module;
use super::queue::{arguments, int, parameters};
use crate::{Buffer, Output};

parameters! {
    struct Gating {
        scales: Address,
        bias: Address,
        streams: i32,
        count: i32,
        rounds: i32,
        epsilon: f32,
    }
}

impl Cuda {
    pub(super) fn collapse_streams(
        &mut self,
        streams: Buffer,
        gates: Buffer,
        gating: &crate::Gating,
        out: Buffer,
    ) -> Result<()> {
        let ((streams, all), (gates, count), rows) = (self.source(streams), self.source(gates), self.batch.rows);
        let width = all / gating.streams;
        let gating = Gating {
            scales: self.gpu.vector(Some(&gating.scales))?,
            bias: self.gpu.vector(Some(&gating.bias))?,
            streams: int(gating.streams),
            count: int(count),
            rounds: int(gating.rounds),
            epsilon: gating.epsilon,
        };
        self.queue.launch(
            Module::Streams,
            "open_gates",
            Geometry::flat(rows, 32),
            arguments![gates, int(rows), gating],
        )?;
        let (out, geometry) = (self.destination(Output::Set(out), width)?.start, Geometry::rows(rows, width, 1));
        self.queue.launch(Module::Streams, "collapse", geometry, arguments![streams, gates, gating, int(width), out])
    }

    pub(super) fn expand_streams(
        &mut self,
        x: Buffer,
        gates: Option<Buffer>,
        count: usize,
        streams: Buffer,
    ) -> Result<()> {
        let ((x, width), gates) = (self.source(x), gates.map_or(Address::NULL, |gates| self.source(gates).0));
        let streams = self.destination(Output::Set(streams), count * width)?.start;
        let geometry = Geometry::rows(self.batch.rows, width, 1);
        self.queue.launch(Module::Streams, "expand", geometry, arguments![x, gates, int(count), int(width), streams])
    }
}
