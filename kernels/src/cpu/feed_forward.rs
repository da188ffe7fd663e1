//! MLPs and mixtures of experts. Tokens are sorted by expert, so that each expert's weights are read once; a
//! dense MLP is one expert that has every token.

use std::ops::Range;

use super::linear::{TokenRuns, stage_rows, staged_for};
use super::matmul::{InputForm, MatmulTile, StagedInput, TILE_ROWS, Tiling, scale_and_bias};
use super::region::{Activations, Region};
use super::rowwise::{activate, add_scaled};
use super::simd::Simd;
use super::state::{CpuState, ROWS_PER_TASK, Workspace, task_rows};
use crate::error::Result;
use crate::flat_batch::FlatBatch;
use crate::{BackendLayout, ExpertPick, Input, Mlp, Output, Routing};

/// Which tokens each part of an MLP takes. Each pair of a token and a part has a slot.
struct ExpertAssignment {
    /// For each part, where its slots end.
    ends: Vec<usize>,
    /// The parts that have any token, with their slots.
    shares: Vec<(usize, Range<usize>)>,
    /// By slot. Within a share, tokens are in order.
    tokens: Vec<u32>,
    weights: Vec<f32>,
}

impl ExpertAssignment {
    /// Gives every token to the first part.
    fn assign_all(&mut self, tokens: usize) {
        self.shares.clear();
        self.shares.push((0, 0..tokens));
        self.tokens[..tokens].iter_mut().zip(0..).for_each(|(token, row)| *token = row);
        self.weights[..tokens].fill(1.0);
    }

    /// A counting sort of the picks, of which each token has `used`.
    fn sort(&mut self, picks: &[ExpertPick], used: usize) {
        self.ends.fill(0);
        picks.iter().for_each(|pick| self.ends[pick.expert as usize] += 1);
        self.shares.clear();
        let mut next = 0;
        for (part, end) in self.ends.iter_mut().enumerate().filter(|(_, count)| **count > 0) {
            self.shares.push((part, next..next + *end));
            (*end, next) = (next, next + *end);
        }
        for (index, pick) in picks.iter().enumerate() {
            let slot = &mut self.ends[pick.expert as usize];
            (self.tokens[*slot], self.weights[*slot]) = ((index / used) as u32, pick.weight);
            *slot += 1;
        }
    }

    fn part(&self, share: usize) -> usize {
        self.shares[share].0
    }

    /// A share's part, and those of its slots whose tokens are among `rows`.
    fn share(&self, share: usize, rows: &Range<usize>) -> (usize, Range<usize>) {
        let (part, slots) = &self.shares[share];
        let slot =
            |row: usize| slots.start + self.tokens[slots.clone()].partition_point(|token| (*token as usize) < row);
        (*part, slot(rows.start)..slot(rows.end))
    }
}

pub(super) struct FeedForwardState {
    picks: Region<ExpertPick>,
    /// The picks that each row has now, and the most that it may have.
    used: usize,
    most_used: usize,
    assignment: ExpertAssignment,
    /// The values between an MLP's halves, by slot.
    hidden: Activations,
    staged_hidden: StagedInput,
}

impl FeedForwardState {
    pub fn bytes(layout: &BackendLayout, tokens: usize) -> usize {
        let slot = size_of::<ExpertPick>() + size_of::<u32>() + size_of::<f32>();
        tokens * (layout.experts_used.max(1) * slot + 2 * layout.intermediate * size_of::<f32>())
    }

    pub fn new(layout: &BackendLayout, tokens: usize) -> Result<FeedForwardState> {
        let (parts, slots) = (layout.experts.max(1), tokens * layout.experts_used.max(1));
        let (ends, shares, hidden) = (vec![0; parts], Vec::with_capacity(parts), tokens * layout.intermediate);
        Ok(FeedForwardState {
            picks: Region::new(slots)?,
            used: 0,
            most_used: layout.experts_used,
            assignment: ExpertAssignment { ends, shares, tokens: vec![0; slots], weights: vec![0.0; slots] },
            hidden: Activations::new(hidden)?,
            staged_hidden: StagedInput::new(InputForm::Floats.bytes_for(hidden), InputForm::Floats)?,
        })
    }

    pub fn picks(&self, rows: usize) -> &[ExpertPick] {
        &self.picks[..rows * self.used]
    }

    pub fn set_picks(&mut self, batch: &FlatBatch, picks: &[ExpertPick], experts: usize) -> Result<()> {
        self.used = batch.check_picks(picks, experts.min(self.assignment.ends.len()), self.most_used)?;
        self.picks[..picks.len()].copy_from_slice(picks);
        Ok(())
    }

    pub fn forget_picks(&mut self) {
        self.used = 0;
    }

    /// From the state's router logits.
    pub fn pick_experts(&mut self, state: &mut CpuState, routing: &Routing) {
        self.used = routing.used;
        let (tokens, logits, picks) = (state.batch.tokens(), &state.buffers[state.router_logits.0], &self.picks);
        state.workers.run(tokens.len().div_ceil(ROWS_PER_TASK), &|task, workspace| {
            for row in task_rows(tokens.len(), task) {
                // SAFETY: each row belongs to one task.
                let picks = unsafe { picks.part(row * routing.used..(row + 1) * routing.used) };
                routing.choose(tokens[row], logits.row(row), &mut workspace.row, picks);
            }
        });
    }

    pub fn run<S: Simd>(&mut self, s: S, state: &mut CpuState, x: Input, mlps: [Option<&Mlp>; 2], out: Output) {
        let (rows, width, [dense, experts]) = (state.batch.rows(), state.buffers[x.0.0].width, mlps);
        state.stage(s, x, 0..rows, mlps.into_iter().flatten().flat_map(Mlp::inputs).map(|linear| &linear.weight));
        if let Output::Set(buffer) = out {
            state.buffers[buffer.0].width = width;
            state.buffers[buffer.0].first_rows(rows).fill(0.0);
        }
        if let Some(dense) = dense {
            self.assignment.assign_all(rows);
            self.add_mlp(s, state, dense, out);
        }
        if let Some(experts) = experts {
            assert!(self.used > 0, "experts run after routing");
            self.assignment.sort(&self.picks[..rows * self.used], self.used);
            self.add_mlp(s, state, experts, out);
        }
    }

    /// Adds each slot's weighted result to its token's row of `out`.
    fn add_mlp<S: Simd>(&mut self, s: S, state: &mut CpuState, mlp: &Mlp, out: Output) {
        let Mlp { gate, up, down, activation } = mlp;
        let width = down.weight.cols();
        self.hidden.width = width;
        self.staged_hidden.reshape(InputForm::of::<S>(down.weight.format()), width);
        let (rows, threads, counting, floats) =
            (state.batch.rows(), state.workers.threads(), &state.counting, s.floats());
        let (inputs, hidden, assignment, out) =
            (&state.inputs, &self.hidden, &self.assignment, &state.buffers[out.buffer().0]);

        let shares = assignment.shares.len();
        let tiling = Tiling::new(shares * up.weight.rows(), rows, threads);
        let tiles = tiling.count(&up.weight);
        let runs = TokenRuns::new(rows, tiles * shares, threads);
        state.workers.run(runs.count * shares * tiles, &|task, Workspace { results, panel, .. }| {
            let (part, slots) = assignment.share(task / tiles % shares, &runs.run(task / tiles / shares));
            let (tile, tokens) = (tiling.rows(&up.weight, task % tiles), &assignment.tokens[slots.clone()]);
            let (gates, ups) = results.split_at_mut(tokens.len() * TILE_ROWS);
            let matmul = |weight| MatmulTile::new(weight, part, &tile, staged_for::<S>(inputs, weight), tokens);
            if let Some(gate) = gate {
                matmul(&gate.weight).followed_by(&up.weight, part, &tile).compute(s, gates, panel);
            }
            let (first, next) = (&gate.as_ref().unwrap_or(up).weight, task + 1);
            let (next_part, next_tile) = (assignment.part(next / tiles % shares), tiling.rows(first, next % tiles));
            matmul(&up.weight).followed_by(first, next_part, &next_tile).compute(s, ups, panel);
            vectorized!(floats, {
                for (slot, (gates, ups)) in slots.zip(gates.chunks_mut(TILE_ROWS).zip(ups.chunks_mut(TILE_ROWS))) {
                    hidden.prefetch(floats, slot, &tile);
                    if let Some(gate) = gate {
                        scale_and_bias(gates, gate, part, &tile);
                    }
                    scale_and_bias(ups, up, part, &tile);
                    activate(floats, *activation, &mut gates[..tile.len().next_multiple_of(S::LANES)], ups);
                    // SAFETY: each tile of each slot belongs to one task.
                    unsafe { hidden.part(slot, tile.clone()) }.copy_from_slice(&gates[..tile.len()]);
                }
            })
        });

        let (slots, hidden) = (assignment.shares.last().map_or(0, |(_, slots)| slots.end), &self.staged_hidden);
        stage_rows(floats, &mut state.workers, &self.hidden, 0..slots, None, &[Some(hidden)]);

        // One task adds up all of a token's experts for its tile, in a fixed order.
        let tiling = Tiling::new(down.weight.rows(), rows, threads);
        let tiles = tiling.count(&down.weight);
        let runs = TokenRuns::new(rows, tiles, threads);
        state.workers.run(runs.count * tiles, &|task, Workspace { results, panel, .. }| {
            let (tile, rows) = (tiling.rows(&down.weight, task % tiles), runs.run(task / tiles));
            for share in 0..shares {
                let (part, slots) = assignment.share(share, &rows);
                let next_tile = tiling.rows(&down.weight, (task + (share + 1) / shares) % tiles);
                let results = MatmulTile::new(&down.weight, part, &tile, hidden, &counting[slots.clone()])
                    .followed_by(&down.weight, assignment.part((share + 1) % shares), &next_tile)
                    .compute(s, results, panel);
                vectorized!(floats, {
                    for (slot, results) in slots.zip(results.chunks_mut(TILE_ROWS)) {
                        if shares == 1 {
                            out.prefetch(floats, assignment.tokens[slot] as usize, &tile);
                        }
                        scale_and_bias(results, down, part, &tile);
                        // SAFETY: each tile of each run of rows belongs to one task.
                        let sum = unsafe { out.part(assignment.tokens[slot] as usize, tile.clone()) };
                        add_scaled(sum, assignment.weights[slot], results);
                    }
                })
            }
        });
    }
}
