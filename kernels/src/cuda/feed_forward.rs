//! Gated networks. Experts are chosen and sorted on the device, so the host never waits to learn where tokens went.

use super::Result;
use super::backend::Cuda;
use super::driver::{Address, Geometry};
use super::modules::Module;
use super::products::{Destination, Slots, Source, Staged};
use super::queue::{arguments, int, parameters};
use super::scratch::most_tiles;
use crate::{Activation, Experts, FeedForward, Gated, Groups, Input, Output};

parameters! {
    struct Routing {
        bias: Address,
        by_token: Address,
        experts: i32,
        used: i32,
        scoring: i32,
        normalize: i32,
        groups: [i32; 3],
        scale: f32,
    }
}

impl Cuda {
    pub(super) fn run_feed_forward(&mut self, x: Input, network: &FeedForward, out: Output) -> Result<()> {
        let (rows, width) = (self.batch.rows, self.source(x.0).1);
        let (x, mut out) = (self.stage_input(x, 0..rows)?, self.destination(out, width)?);
        if let Some(dense) = &network.dense {
            self.apply_gated(x, x.each_row(), dense, out)?;
            out.add = true;
        }
        let Some(experts) = &network.experts else { return Ok(()) };
        let (slots, weights) = self.route(x, experts)?;
        let results = self.scratch.results.room::<f32>(slots.count as usize * width)?;
        self.apply_gated(x, slots, &experts.networks, Destination { start: results, stride: width, add: false })?;
        let (geometry, add) = (Geometry::rows(rows, width, 1), i32::from(out.add));
        self.queue.launch(
            Module::Experts,
            "combine",
            geometry,
            arguments![results, weights, slots.sharing, int(width), out.start, add],
        )
    }

    /// Gives the slots of the batch's choices, and their weights.
    fn route(&mut self, x: Staged, Experts { router, routing, .. }: &Experts) -> Result<(Slots, Address)> {
        let (rows, experts) = (self.batch.rows, router.weight.rows());
        let logits = self.scratch.router_logits.room::<f32>(rows * experts)?;
        self.multiply(x, x.each_row(), &[(router, Destination { start: logits, stride: experts, add: false })])?;

        let count = rows * routing.used;
        let tile_count = most_tiles(count, experts);
        let parts = self.scratch.routes.room::<i32>(3 * (count + tile_count))?;
        let [weights, order, tiles] = [1, 2, 3].map(|list| parts.after::<i32>(list * count));
        let groups = routing.groups.unwrap_or(Groups { count: 1, used: 1, rated_by: 1 });
        let routing = Routing {
            bias: self.gpu.vector(routing.bias.as_ref())?,
            by_token: self.gpu.vector(routing.by_token.as_ref())?,
            experts: int(experts),
            used: int(routing.used),
            scoring: routing.scoring as i32,
            normalize: routing.normalize.into(),
            groups: [groups.count, groups.used, groups.rated_by].map(int),
            scale: routing.scale,
        };
        let geometry = |blocks, threads| Geometry::new([blocks, 1, 1], threads).sharing(3 * experts * size_of::<f32>());
        let tokens = self.batch.view(0).rows;
        self.queue.launch(
            Module::Experts,
            "route",
            geometry(rows, 32),
            arguments![tokens, logits, routing, parts, weights],
        )?;
        let (count, groups) = (int(count), int(tile_count));
        if !x.few {
            let experts = routing.experts;
            self.queue.launch(
                Module::Experts,
                "sort_slots",
                geometry(1, 256),
                arguments![parts, count, experts, order, tiles, groups],
            )?;
        }
        Ok((Slots { parts, order, tiles, count, heads: 1, sharing: routing.used, groups }, weights))
    }

    /// The activation is applied while the first half's results are staged for the second.
    fn apply_gated(&mut self, x: Staged, slots: Slots, network: &Gated, out: Destination) -> Result<()> {
        let (count, hidden) = (slots.count as usize, network.down.weight.cols());
        let (values, ups) =
            (self.scratch.gates.room::<f32>(count * hidden)?, self.scratch.ups.room::<f32>(count * hidden)?);
        let into = |start| Destination { start, stride: hidden, add: false };
        self.multiply(x, slots, &[(&network.gate, into(values)), (&network.up, into(ups))])?;
        let (activation, limit) = match network.activation {
            Activation::Silu => (0, 0.0),
            Activation::Gelu => (1, 0.0),
            Activation::ClampedSilu => (2, 0.0),
            Activation::BoundedSilu(limit) => (3, limit),
        };
        let (cols, stride) = (int(hidden), int(hidden));
        let source = Source { values, ups, cols, stride, activation, limit, ..Source::default() };
        let hidden = Staged::new(&mut self.queue, source, count, x.few, &self.scratch.hidden)?;
        self.multiply(hidden, Slots { sharing: 1, ..slots }, &[(&network.down, out)])
    }
}
