//! `candor bench`: how fast the model itself runs, with no HTTP, scheduler or sampler around it.

use std::error::Error;
use std::io::{self, Write};
use std::ops::Range;
use std::time::Instant;

use candor_kernels::{Chunk, Limits, PAGE_TOKENS, PageId};
use candor_models::{Model, ModelError, PagePolicy, Token};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde::Serialize;

use super::hardware::Hardware;
use super::model::{ModelArgs, from_one_to};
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
    /// Print a line of JSON for each measurement
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Serialize)]
struct Measurement {
    work: &'static str,
    depth: usize,
    streams: usize,
    /// Over all streams.
    tokens_per_second: f64,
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

    // Each stream has a run of pages in each group, which a sliding group goes round and round.
    let length = (deepest + timed).div_ceil(PAGE_TOKENS);
    let ring = |window: usize| (window + plan.limits.batch_tokens).div_ceil(PAGE_TOKENS) + 1;
    let groups = || plan.pool_sizes.groups.iter().map(|group| group.policy);
    let run = |group: PagePolicy| group.window.map_or(length, ring).min(length).div_ceil(group.stride);
    let table = |stream: usize, group: PagePolicy| {
        (0..length).map(|page| PageId((stream * run(group) + page / group.stride % run(group)) as u32)).collect()
    };
    let stages = hardware.open(&plan, groups().map(|group| run(group) * streams).collect())?;
    let mut bench = Bench {
        tables: (0..streams).map(|stream| groups().map(|group| table(stream, group)).collect()).collect(),
        limits: plan.limits,
        vocab: file.spec.vocab() as Token,
        random: StdRng::seed_from_u64(0),
        model: Model::new(file.spec, stages)?,
    };

    let mut out = io::stdout();
    if !args.json {
        writeln!(out, "{:8}{:>8}{:>9}{:>11}", "", "depth", "streams", "tokens/s")?;
    }
    // An untimed batch brings the weights into memory.
    bench.prefill(0..timed.min(bench.limits.batch_tokens))?;
    let mut filled = 0;
    for depth in depths {
        bench.fill(std::mem::replace(&mut filled, depth)..depth)?;
        let mut measure = |work, streams, tokens, run: &mut dyn FnMut() -> Result<(), ModelError>| {
            let tokens_per_second = (streams * tokens) as f64 / median_seconds(args.rounds, run)?;
            let line = match args.json {
                true => serde_json::to_string(&Measurement { work, depth, streams, tokens_per_second })?,
                false => format!("{work:8}{depth:>8}{streams:>9}{tokens_per_second:>11.1}"),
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

fn median_seconds(rounds: usize, run: &mut dyn FnMut() -> Result<(), ModelError>) -> Result<f64, ModelError> {
    let time = |_| {
        let start = Instant::now();
        run().map(|()| start.elapsed())
    };
    let mut times = (0..rounds).map(time).collect::<Result<Vec<_>, _>>()?;
    times.sort();
    Ok(times[rounds / 2].as_secs_f64())
}

struct Bench {
    model: Model,
    limits: Limits,
    vocab: Token,
    /// Tokens are random, so that experts are chosen as evenly as real text chooses them.
    random: StdRng,
    /// For each stream, a block table for each cache group.
    tables: Vec<Vec<Vec<PageId>>>,
}

impl Bench {
    fn tokens(&mut self, count: usize) -> Vec<Token> {
        (0..count).map(|_| self.random.random_range(0..self.vocab)).collect()
    }

    /// Runs the first stream over these positions, with logits for the last.
    fn prefill(&mut self, positions: Range<usize>) -> Result<(), ModelError> {
        for start in positions.clone().step_by(self.limits.batch_tokens) {
            let tokens = self.tokens(self.limits.batch_tokens.min(positions.end - start));
            let outputs = usize::from(start + tokens.len() == positions.end);
            self.model.forward(&[Chunk {
                sequence: 0,
                tokens: &tokens,
                start,
                block_tables: &self.tables[0],
                outputs,
            }])?;
            if outputs > 0 {
                self.model.logits(0..outputs)?;
            }
        }
        Ok(())
    }

    /// Gives every stream keys and values at these positions: its own copy, so that each is read from memory.
    fn fill(&mut self, positions: Range<usize>) -> Result<(), ModelError> {
        self.prefill(positions.clone())?;
        let pages = positions.start / PAGE_TOKENS..positions.end.div_ceil(PAGE_TOKENS);
        for tables in &self.tables[1..] {
            for (group, (from, to)) in self.tables[0].iter().zip(tables).enumerate() {
                pages.clone().try_for_each(|page| self.model.copy_page(group, from[page], to[page]))?;
            }
        }
        Ok(())
    }

    fn decode(&mut self, streams: usize, positions: Range<usize>) -> Result<(), ModelError> {
        for start in positions {
            let tokens = self.tokens(streams);
            let each = tokens.chunks(1).zip(&self.tables).enumerate();
            let chunks: Vec<_> = each
                .map(|(sequence, (tokens, block_tables))| Chunk { sequence, tokens, start, block_tables, outputs: 1 })
                .collect();
            self.model.forward(&chunks)?;
            for first in (0..streams).step_by(self.limits.logit_rows) {
                self.model.logits(first..streams.min(first + self.limits.logit_rows))?;
            }
        }
        Ok(())
    }
}
