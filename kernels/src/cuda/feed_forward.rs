//! MLPs and mixtures of experts. Experts are picked and sorted on the device, so the host never waits to learn
//! where tokens went.

use super::driver::{DevicePtr, LaunchConfig};
use super::matmul::{TileSlots, VectorSlots};
use super::modules::Module;
use super::queue::{arguments, int, parameters};
use super::scratch::{FEW_ROWS, most_tiles};
use super::staged::{RowSource, StagedRows, WantedForms};
use super::state::{CudaState, Destination, Picked};
use crate::error::{Result, fail};
use crate::{ExpertGroups, Input, Mlp, Output, Router};

parameters! {
    struct RoutingParams {
        bias: DevicePtr,
        by_token: DevicePtr,
        normalize: i64,
        experts: i32,
        used: i32,
        scoring: i32,
        groups: [i32; 3],
        logit_scale: f32,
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
        let (source, logits) = (self.row_source(x, 0)?, self.scratch.router_logits.room::<f32>(rows * experts)?);
        let projection = [(router, Destination { start: logits, stride: experts, add: false })];
        // A router is so small that each of a few tokens may as well read it for itself.
        if rows <= FEW_ROWS && self.fits_vector(source, 1, router) {
            self.multiply_vectors((source, rows), VectorSlots::PLAIN, &projection)?;
        } else {
            let x = self.stage_input(source, rows, WantedForms { bytes: true, halves: true })?;
            self.multiply(x, TileSlots::each_row(x), &projection)?;
            self.staged_after = Some((source, x));
        }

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
            logit_scale: routing.logit_scale,
            scale: routing.scale,
        };
        self.picked = Some(picked);
        let config = for_experts(rows, 32, experts);
        self.queue.launch(Module::Experts, "route", config, arguments![tokens, logits, routing, parts, weights])
    }

    fn picked_among(&self, experts: &Mlp) -> Result<Picked> {
        match self.picked.filter(|picked| picked.experts <= experts.down.weight.parts()) {
            Some(picked) => Ok(picked),
            None => fail!("the batch has not been routed to these experts"),
        }
    }

    pub(super) fn feed_forward(
        &mut self,
        x: Input,
        dense: Option<&Mlp>,
        experts: Option<&Mlp>,
        out: Output,
    ) -> Result<()> {
        let picked = experts.map(|experts| self.picked_among(experts)).transpose()?;
        if let Some(routed) = experts.zip(picked).filter(|(experts, _)| self.is_on_host(&experts.down.weight)) {
            match self.streams() {
                true => self.note_needed_experts()?,
                false => return self.feed_forward_on_host(x, dense, routed, out),
            }
        }
        let (rows, source) = (self.batch.rows(), self.row_source(x, 0)?);
        let (mlps, mut out) = ([(dense, None), (experts, picked)], self.destination(out, source.cols as usize)?);

        // The input may be the output, so all that reads it comes first.
        let mut started = [None; 2];
        for (index, (mlp, picked)) in mlps.into_iter().enumerate() {
            let room = self.scratch.activated.start.after::<u8>(index * self.scratch.activated.bytes / 2);
            started[index] = mlp.map_or(Ok(None), |mlp| self.start_as_vectors(source, mlp, picked, room))?;
        }
        let in_tiles = mlps.iter().zip(&started).filter_map(|((mlp, _), started)| mlp.filter(|_| started.is_none()));
        let wanted = self.wanted_forms(rows, in_tiles.flat_map(Mlp::inputs));
        let staged = (wanted.bytes || wanted.halves).then(|| self.stage_input(source, rows, wanted)).transpose()?;

        for ((mlp, picked), started) in mlps.into_iter().zip(started) {
            let Some(mlp) = mlp else { continue };
            match (started, staged, picked) {
                (Some((hidden, slots)), ..) => self.multiply_vectors((hidden, rows), slots, &[(&mlp.down, out)])?,
                (None, Some(x), Some(picked)) => self.apply_experts(x, picked, mlp, out)?,
                (None, Some(x), None) => self.apply_mlp(x, TileSlots::each_row(x), mlp, out)?,
                (None, None, _) => unreachable!("the input is staged for an MLP that is not started"),
            }
            out.add = true;
        }
        Ok(())
    }

    /// If the matrix-vector kernels suit an MLP, runs its first half into `room`, and gives what the second reads.
    fn start_as_vectors(
        &mut self,
        x: RowSource,
        Mlp { gate, up, down, activation }: &Mlp,
        picked: Option<Picked>,
        room: DevicePtr,
    ) -> Result<Option<(RowSource, VectorSlots)>> {
        let (rows, hidden) = (self.batch.rows(), RowSource::plain(room, down.weight.cols()));
        let (most, used) = picked.map_or((1, 1), |picked| (FEW_ROWS, picked.used));
        let fits = self.fits_vector(x, 1, up) && self.fits_vector(hidden, used, down);
        if rows > most || !fits || gate.as_ref().is_some_and(|gate| gate.weight.format() != up.weight.format()) {
            return Ok(None);
        }
        self.scratch.activated.room::<f32>(2 * rows * used * down.weight.cols())?;
        let [parts, weights, ..] = picked.map_or(Ok([DevicePtr::NULL; 4]), |picked| self.route_lists(picked))?;
        let slots = VectorSlots { parts, used: int(used), ..VectorSlots::PLAIN };
        let into = Destination { start: room, stride: down.weight.cols(), add: false };
        let gated = VectorSlots { gating: (*activation).into(), ..slots };
        let both = [(gate.as_ref().unwrap_or(up), into), (up, into)];
        self.multiply_vectors((x, rows), gated, &both[usize::from(gate.is_none())..])?;
        Ok(Some((hidden, VectorSlots { weights, ..slots })))
    }

    fn apply_experts(&mut self, x: StagedRows, picked: Picked, experts: &Mlp, out: Destination) -> Result<()> {
        let ([parts, weights, order, tiles], count) = (self.route_lists(picked)?, x.rows * picked.used);
        let [groups, sharing] = [most_tiles(count, picked.experts), picked.used].map(int);
        let slots = TileSlots { order, tiles, count: int(count), sharing, groups, ..TileSlots::each_row(x) };
        self.queue.launch(
            Module::Experts,
            "sort_slots",
            for_experts(1, 256, picked.experts),
            arguments![parts, slots.count, int(picked.experts), order, tiles, groups],
        )?;
        let results = self.scratch.results.room::<f32>(count * x.cols)?;
        self.apply_mlp(x, slots, experts, Destination { start: results, stride: x.cols, add: false })?;
        let (config, add) = (LaunchConfig::rows(x.rows, x.cols, 1), i32::from(out.add));
        self.queue.launch(
            Module::Experts,
            "combine",
            config,
            arguments![results, weights, sharing, int(x.cols), out.start, add],
        )
    }

    /// The activation is applied while the first half's results are staged for the second.
    fn apply_mlp(&mut self, x: StagedRows, slots: TileSlots, mlp: &Mlp, out: Destination) -> Result<()> {
        let (count, hidden) = (slots.count as usize, mlp.down.weight.cols());
        let (gates, ups) =
            (self.scratch.gates.room::<f32>(count * hidden)?, self.scratch.ups.room::<f32>(count * hidden)?);
        let into = |start| Destination { start, stride: hidden, add: false };
        let both = [(mlp.gate.as_ref().unwrap_or(&mlp.up), into(gates)), (&mlp.up, into(ups))];
        let used = &both[usize::from(mlp.gate.is_none())..];
        self.multiply(x, slots, used)?;
        let (source, gated) = ((RowSource::plain(used[0].1.start, hidden), count), Some((ups, mlp.activation.into())));
        let wanted = self.wanted_forms(count, [&mlp.down]);
        let hidden = StagedRows::new(&mut self.queue, source, gated, wanted, &self.scratch.hidden)?;
        self.multiply(hidden, TileSlots { sharing: 1, ..slots }, &[(&mlp.down, out)])
    }
}
