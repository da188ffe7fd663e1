//! Gated MLPs and mixtures of experts. Experts are picked and sorted on the device, so the host never waits to learn
//! where tokens went.

use super::driver::{DevicePtr, LaunchConfig};
use super::matmul::Slots;
use super::modules::Module;
use super::queue::{arguments, int, parameters};
use super::scratch::most_tiles;
use super::staged::{RowSource, StagedRows};
use super::state::{CudaState, Destination, Picked};
use crate::error::{Result, fail};
use crate::{Activation, ExpertGroups, GatedMlp, Input, Output, Router};

parameters! {
    struct RoutingParams {
        bias: DevicePtr,
        by_token: DevicePtr,
        experts: i32,
        used: i32,
        scoring: i32,
        normalize: i32,
        groups: [i32; 3],
        scale: f32,
    }
}

/// A launch with three words of shared memory for each expert.
fn for_experts(blocks: usize, threads: usize, experts: usize) -> LaunchConfig {
    LaunchConfig::new([blocks, 1, 1], threads).sharing(3 * experts * size_of::<f32>())
}

impl CudaState {
    /// Where a routing's lists are: each slot's expert, its weight, the slots sorted by expert, and their tiles.
    pub(super) fn route_lists(&self, Picked { experts, used }: Picked) -> Result<[DevicePtr; 4]> {
        let count = self.batch.rows() * used;
        let start = self.scratch.routes.room::<i32>(3 * (count + most_tiles(count, experts)))?;
        Ok([0, 1, 2, 3].map(|list| start.after::<i32>(list * count)))
    }

    pub(super) fn route(&mut self, x: Input, Router { logits: router, routing }: &Router) -> Result<()> {
        let (rows, experts) = (self.batch.rows(), router.weight.rows());
        let (source, x) = self.stage_input(x, 0..rows)?;
        let logits = self.scratch.router_logits.room::<f32>(rows * experts)?;
        self.multiply(x, Slots::each_row(x), &[(router, Destination { start: logits, stride: experts, add: false })])?;

        let picked = Picked { experts, used: routing.used };
        let ([parts, weights, ..], tokens) = (self.route_lists(picked)?, self.table.view(0).rows);
        let groups = routing.groups.unwrap_or(ExpertGroups { count: 1, used: 1, rated_by: 1 });
        let routing = RoutingParams {
            bias: self.weights.vector(routing.bias.as_ref())?,
            by_token: self.weights.vector(routing.by_token.as_ref())?,
            experts: int(experts),
            used: int(routing.used),
            scoring: routing.scoring as i32,
            normalize: routing.normalize.into(),
            groups: [groups.count, groups.used, groups.rated_by].map(int),
            scale: routing.scale,
        };
        (self.picked, self.staged_after) = (Some(picked), Some((source, x)));
        let config = for_experts(rows, 32, experts);
        self.queue.launch(Module::Experts, "route", config, arguments![tokens, logits, routing, parts, weights])
    }

    pub(super) fn feed_forward(
        &mut self,
        x: Input,
        dense: Option<&GatedMlp>,
        experts: Option<&GatedMlp>,
        out: Output,
    ) -> Result<()> {
        let (rows, width) = (self.batch.rows(), self.source(x.0).1);
        let ((_, x), mut out) = (self.stage_input(x, 0..rows)?, self.destination(out, width)?);
        if let Some(dense) = dense {
            self.apply_mlp(x, Slots::each_row(x), dense, out)?;
            out.add = true;
        }
        let Some(experts) = experts else { return Ok(()) };
        let Some(picked) = self.picked.filter(|picked| picked.experts <= experts.down.weight.parts()) else {
            fail!("the batch has not been routed to these experts")
        };
        let ([parts, weights, order, tiles], count) = (self.route_lists(picked)?, rows * picked.used);
        let [groups, sharing] = [most_tiles(count, picked.experts), picked.used].map(int);
        let slots = Slots { parts, order, tiles, count: int(count), heads: 1, sharing, groups };
        self.queue.launch(
            Module::Experts,
            "sort_slots",
            for_experts(usize::from(!x.few), 256, picked.experts),
            arguments![parts, slots.count, int(picked.experts), order, tiles, groups],
        )?;
        let results = self.scratch.results.room::<f32>(count * width)?;
        self.apply_mlp(x, slots, experts, Destination { start: results, stride: width, add: false })?;
        let (config, add) = (LaunchConfig::rows(rows, width, 1), i32::from(out.add));
        self.queue.launch(
            Module::Experts,
            "combine",
            config,
            arguments![results, weights, sharing, int(width), out.start, add],
        )
    }

    /// The activation is applied while the first half's results are staged for the second.
    fn apply_mlp(&mut self, x: StagedRows, slots: Slots, mlp: &GatedMlp, out: Destination) -> Result<()> {
        let (count, hidden) = (slots.count as usize, mlp.down.weight.cols());
        let (values, ups) =
            (self.scratch.gates.room::<f32>(count * hidden)?, self.scratch.ups.room::<f32>(count * hidden)?);
        let into = |start| Destination { start, stride: hidden, add: false };
        self.multiply(x, slots, &[(&mlp.gate, into(values)), (&mlp.up, into(ups))])?;
        let (activation, limit) = match mlp.activation {
            Activation::Silu => (0, 0.0),
            Activation::Gelu => (1, 0.0),
            Activation::ClampedSilu => (2, 0.0),
            Activation::BoundedSilu(limit) => (3, limit),
        };
        let (cols, stride) = (int(hidden), int(hidden));
        let source = RowSource { values, ups, cols, stride, activation, limit, ..RowSource::default() };
        let hidden = StagedRows::new(&mut self.queue, source, count, x.few, &self.scratch.hidden)?;
        self.multiply(hidden, Slots { sharing: 1, ..slots }, &[(&mlp.down, out)])
    }
}
