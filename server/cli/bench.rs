//! `candor bench`: how fast the model itself runs, with no HTTP, scheduler or sampler around it.

use std::error::Error;
use std::io::{self, Write};
use std::ops::Range;
use std::time::Instant;

use candor_kernels::{Chunk, PAGE_TOKENS};
use candor_models::{ModelError, Token};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde::Serialize;

use super::hardware::Hardware;
use super::model::{ModelArgs, from_one_to};
use super::runner::{Runner, Streams};
use super::setup::Setup;
use super::window::tokens;

const USUAL_DEPTHS: [usize; 2] = [0, 4096];

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct BenchArgs {
    /// How many tokens are in the cache when timing starts [default: 0, and 4096 if the window allows]
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = tokens)]
    depths: Vec<usize>,
    /// The tokens in a timed prompt
    #[arg(long, default_value_t = 512, value_name = "N", value_parser = from_one_to(1 << 20))]
    prefill: usize,
    /// The tokens in a timed reply. It is timed alone, and as one of --parallel streams
    #[arg(long, default_value_t = 64, value_name = "N", value_parser = from_one_to(1 << 20))]
    decode: usize,
    /// Report the median of this many runs
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = from_one_to(1000))]
    rounds: usize,
    /// Print a line of JSON for each measurement, with what it ran on
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Serialize)]
struct Measurement<'a> {
    work: &'static str,
    depth: usize,
    streams: usize,
    /// Those that each stream was timed on.
    tokens: usize,
    /// The median, over all streams.
    tokens_per_second: f64,
    spread: Spread,
    #[serde(flatten)]
    setup: &'a Setup,
}

/// In tokens a second.
#[derive(Serialize)]
struct Spread {
    min: f64,
    max: f64,
    rounds: Vec<f64>,
}

pub(super) fn run(args: BenchArgs) -> Result<(), Box<dyn Error>> {
    let file = args.model.open()?;
    let (hardware, plan) = Hardware::measure(&args.model, &file)?;
    let (streams, timed) = (plan.limits.sequences, args.prefill.max(args.decode));
    let room = plan.window.min(plan.pool_sizes.pages / streams * PAGE_TOKENS);
    let mut depths = args.depths;
    if depths.is_empty() {
        depths.extend(USUAL_DEPTHS.into_iter().filter(|depth| *depth == 0 || depth + timed <= room));
    }
    depths.sort_unstable();
    depths.dedup();
    let deepest = depths[depths.len() - 1];
    if deepest.saturating_add(timed) > room {
        return Err(format!(
            "a depth of {deepest} and {timed} timed tokens do not fit: each of {streams} streams has room for {room}; \
             lower --depths, --prefill, --decode or --parallel, and see `candor plan` for what limits the window"
        )
        .into());
    }

    let setup = hardware.setup(&plan);
    let (opened, vocab) = (Streams::open(hardware, &plan, streams, deepest + timed)?, file.spec.vocab() as Token);
    let mut bench = Bench { runner: opened.run(file.spec)?, vocab, random: StdRng::seed_from_u64(0) };

    let mut out = io::stdout();
    if !args.json {
        writeln!(out, "{:8}{:>8}{:>9}{:>11}{:>10}{:>10}", "", "depth", "streams", "tokens/s", "slowest", "fastest")?;
    }
    // An untimed batch brings the weights into memory.
    bench.prefill(0..timed.min(bench.runner.limits.batch_tokens))?;
    let mut filled = 0;
    for depth in depths {
        bench.fill(std::mem::replace(&mut filled, depth)..depth)?;
        let mut measure = |work, streams, tokens, run: &mut dyn FnMut() -> Result<(), ModelError>| {
            let rounds = rates(args.rounds, streams * tokens, run)?;
            let mut sorted = rounds.clone();
            sorted.sort_by(f64::total_cmp);
            let (min, max) = (sorted[0], sorted[args.rounds - 1]);
            let median = sorted[(args.rounds - 1) / 2].midpoint(sorted[args.rounds / 2]);
            let spread = Spread { min, max, rounds };
            let line = match args.json {
                true => serde_json::to_string(&Measurement {
                    work,
                    depth,
                    streams,
                    tokens,
                    tokens_per_second: median,
                    spread,
                    setup: &setup,
                })?,
                false => format!("{work:8}{depth:>8}{streams:>9}{median:>11.1}{min:>10.1}{max:>10.1}"),
            };
            Ok::<(), Box<dyn Error>>(writeln!(out, "{line}")?)
        };
        measure("prefill", 1, args.prefill, &mut || bench.prefill(depth..depth + args.prefill))?;
        for streams in [1].into_iter().chain((streams > 1).then_some(streams)) {
            measure("decode", streams, args.decode, &mut || bench.decode(streams, depth..depth + args.decode))?;
        }
    }
    Ok(())
}

fn rates(
    rounds: usize,
    tokens: usize,
    run: &mut dyn FnMut() -> Result<(), ModelError>,
) -> Result<Vec<f64>, ModelError> {
    let rate = |_| {
        let start = Instant::now();
        run().map(|()| tokens as f64 / start.elapsed().as_secs_f64())
    };
    (0..rounds).map(rate).collect()
}

struct Bench {
    runner: Runner,
    vocab: Token,
    /// Tokens are random, so that experts are chosen as evenly as real text chooses them.
    random: StdRng,
}

impl Bench {
    fn tokens(&mut self, count: usize) -> Vec<Token> {
        (0..count).map(|_| self.random.random_range(0..self.vocab)).collect()
    }

    /// Runs the first stream over these positions, with logits for the last.
    fn prefill(&mut self, positions: Range<usize>) -> Result<(), ModelError> {
        let tokens = self.tokens(positions.len());
        self.runner.prefill(&tokens, positions.start)?;
        if !tokens.is_empty() {
            self.runner.model.logits(0..1)?;
        }
        Ok(())
    }

    /// Gives every stream keys and values at these positions: its own copy, so that each is read from memory.
    fn fill(&mut self, positions: Range<usize>) -> Result<(), ModelError> {
        self.prefill(positions.clone())?;
        let pages = positions.start / PAGE_TOKENS..positions.end.div_ceil(PAGE_TOKENS);
        for tables in &self.runner.tables[1..] {
            for (group, (from, to)) in self.runner.tables[0].iter().zip(tables).enumerate() {
                pages.clone().try_for_each(|page| self.runner.model.copy_page(group, from[page], to[page]))?;
            }
        }
        Ok(())
    }

    fn decode(&mut self, streams: usize, positions: Range<usize>) -> Result<(), ModelError> {
        for start in positions {
            let tokens = self.tokens(streams);
            let each = tokens.chunks(1).zip(&self.runner.tables).enumerate();
            let chunks: Vec<_> = each
                .map(|(sequence, (tokens, block_tables))| Chunk {
                    sequence,
                    tokens,
                    start,
                    block_tables,
                    outputs: 1,
                    drafts: 0,
                })
                .collect();
            self.runner.model.forward(&chunks)?;
            for first in (0..streams).step_by(self.runner.limits.logit_rows) {
                self.runner.model.logits(first..streams.min(first + self.runner.limits.logit_rows))?;
            }
        }
        Ok(())
    }
}
