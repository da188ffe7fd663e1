//! Gated networks. Tokens are sorted by expert, so that each expert's weights are read once; a dense network is one
//! expert that has every token.

use std::ops::Range;

use super::product::{Form, Product, TILE_ROWS, add_bias, tile_count, tile_rows};
use super::project::{ROWS_PER_TASK, TokenRuns, stage_rows, task_rows};
use super::region::Region;
use super::rowwise::{activate, add_scaled};
use super::simd::Simd;
use super::{Cpu, Workspace};
use crate::routing::Choice;
use crate::{DeviceError, Experts, FeedForward, Gated, Input, Layout, Output};

/// Which tokens each part of a network takes. Each pair of a token and a part has a slot.
pub(super) struct Assignment {
    choices: Region<Choice>,
    /// For each part, where its slots end.
    ends: Vec<usize>,
    /// The parts that have any token, with their slots.
    shares: Vec<(usize, Range<usize>)>,
    /// By slot. Within a share, tokens are in order.
    tokens: Vec<u32>,
    weights: Vec<f32>,
}

impl Assignment {
    pub const BYTES_PER_SLOT: usize = size_of::<Choice>() + size_of::<u32>() + size_of::<f32>();

    pub fn new(layout: &Layout, tokens: usize) -> Result<Assignment, DeviceError> {
        let (parts, slots) = (layout.experts.max(1), tokens * layout.experts_used.max(1));
        let (ends, shares) = (vec![0; parts], Vec::with_capacity(parts));
        Ok(Assignment { choices: Region::new(slots)?, ends, shares, tokens: vec![0; slots], weights: vec![0.0; slots] })
    }

    /// A counting sort of the first `used` choices of each token.
    fn sort(&mut self, tokens: usize, used: usize) {
        let choices = &self.choices[..tokens * used];
        self.ends.fill(0);
        choices.iter().for_each(|choice| self.ends[choice.expert as usize] += 1);
        self.shares.clear();
        let mut next = 0;
        for (part, end) in self.ends.iter_mut().enumerate().filter(|(_, count)| **count > 0) {
            self.shares.push((part, next..next + *end));
            (*end, next) = (next, next + *end);
        }
        for (index, choice) in choices.iter().enumerate() {
            let slot = &mut self.ends[choice.expert as usize];
            (self.tokens[*slot], self.weights[*slot]) = ((index / used) as u32, choice.weight);
            *slot += 1;
        }
    }

    /// A share's part, and those of its slots whose tokens are among `rows`.
    fn share(&self, share: usize, rows: &Range<usize>) -> (usize, Range<usize>) {
        let (part, slots) = &self.shares[share];
        let slot =
            |row: usize| slots.start + self.tokens[slots.clone()].partition_point(|token| (*token as usize) < row);
        (*part, slot(rows.start)..slot(rows.end))
    }
}

impl<S: Simd> Cpu<S> {
    pub(super) fn run_feed_forward(&mut self, x: Input, network: &FeedForward, out: Output) {
        let (rows, width) = (self.batch.rows(), self.buffers[x.0.0].width);
        let networks = network.dense.iter().chain(network.experts.iter().map(|experts| &experts.networks));
        let first_halves = networks.flat_map(|network| [&network.gate, &network.up]);
        let readers = first_halves.chain(network.experts.iter().map(|experts| &experts.router));
        self.stage(x, 0..rows, readers.map(|linear| &linear.weight));
        if let Output::Set(buffer) = out {
            self.buffers[buffer.0].width = width;
            self.buffers[buffer.0].values[..rows * width].fill(0.0);
        }
        if let Some(dense) = &network.dense {
            self.assignment.choices[..rows].fill(Choice { expert: 0, weight: 1.0 });
            self.assignment.sort(rows, 1);
            self.add_gated(dense, out);
        }
        if let Some(experts) = &network.experts {
            self.route(experts);
            self.add_gated(&experts.networks, out);
        }
    }

    fn route(&mut self, experts: &Experts) {
        let (rows, used) = (self.batch.rows(), experts.routing.used);
        self.apply(rows, &[(&experts.router, Output::Set(self.router_logits))]);
        let (logits, choices, batch) = (&self.buffers[self.router_logits.0], &self.assignment.choices, &self.batch);
        self.pool.run(rows.div_ceil(ROWS_PER_TASK), |task, workspace| {
            for row in task_rows(rows, task) {
                // SAFETY: each row belongs to one task.
                let chosen = unsafe { choices.part(row * used..(row + 1) * used) };
                experts.routing.choose(batch.tokens[row], logits.row(row), &mut workspace.row, chosen);
            }
        });
        self.assignment.sort(rows, used);
    }

    /// Adds each slot's weighted result to its token's row of `out`.
    fn add_gated(&mut self, network: &Gated, out: Output) {
        let Gated { gate, up, down, activation } = network;
        let width = down.weight.cols();
        (self.hidden.width, self.staged_hidden.cols) = (width, width);
        self.staged_hidden.form = Form::of::<S>(down.weight.format());
        let (s, rows, threads, counting) = (self.s, self.batch.rows(), self.pool.threads(), &self.counting);
        let (inputs, hidden, assignment, out) =
            (&self.inputs, &self.hidden, &self.assignment, &self.buffers[out.buffer().0]);

        let (tiles, shares) = (tile_count(&gate.weight), assignment.shares.len());
        let runs = TokenRuns::new(rows, tiles * shares, threads);
        self.pool.run(runs.count * shares * tiles, |task, Workspace { results, panel, .. }| {
            let (part, slots) = assignment.share(task / tiles % shares, &runs.run(task / tiles / shares));
            let (tile, tokens) = (task % tiles, &assignment.tokens[slots.clone()]);
            let (gates, ups) = results.split_at_mut(tokens.len() * TILE_ROWS);
            for (linear, results) in [(gate, &mut *gates), (up, &mut *ups)] {
                Product::new(&linear.weight, part, tile, inputs.for_weights::<S>(&linear.weight), tokens)
                    .compute(s, results, panel);
            }
            let columns = tile_rows(&gate.weight, tile);
            vectorized!(s, {
                for (slot, (gates, ups)) in slots.zip(gates.chunks_mut(TILE_ROWS).zip(ups.chunks_mut(TILE_ROWS))) {
                    add_bias(gates, gate, part, tile);
                    add_bias(ups, up, part, tile);
                    activate(s, *activation, gates, ups);
                    // SAFETY: each tile of each slot belongs to one task.
                    unsafe { hidden.part(slot, columns.clone()) }.copy_from_slice(&gates[..columns.len()]);
                }
            })
        });

        let (slots, hidden) = (assignment.shares.last().map_or(0, |(_, slots)| slots.end), &self.staged_hidden);
        stage_rows(s, &mut self.pool, &self.hidden, 0..slots, None, std::iter::once(hidden));

        // One task adds up all of a token's experts for its tile, in a fixed order.
        let tiles = tile_count(&down.weight);
        let runs = TokenRuns::new(rows, tiles, threads);
        self.pool.run(runs.count * tiles, |task, Workspace { results, panel, .. }| {
            let (tile, rows) = (task % tiles, runs.run(task / tiles));
            for (part, slots) in (0..shares).map(|share| assignment.share(share, &rows)) {
                let results =
                    Product::new(&down.weight, part, tile, hidden, &counting[slots.clone()]).compute(s, results, panel);
                vectorized!(s, {
                    for (slot, results) in slots.zip(results.chunks_mut(TILE_ROWS)) {
                        add_bias(results, down, part, tile);
                        // SAFETY: each tile of each run of rows belongs to one task.
                        let sum = unsafe { out.part(assignment.tokens[slot] as usize, tile_rows(&down.weight, tile)) };
                        add_scaled(sum, assignment.weights[slot], results);
                    }
                })
            }
        });
    }
}
