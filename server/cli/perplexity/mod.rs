//! `candor perplexity`: how well a model predicts a text, and how far other flags or another file depart from it.

mod report;

use std::error::Error;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use candor_models::Token;
use candor_models::source::{decode_text, read_input};
use candor_models::tokenizer::Tokenizer;

use self::report::{PerplexityReport, Tally};
use super::hardware::Hardware;
use super::model::{ModelArgs, ModelFile};
use super::runner::{Runner, Streams};
use super::setup::Setup;
use crate::engine::logits;
use crate::plan::Plan;
use crate::terminal::Progress;

const MOST_BYTES: u64 = 64 << 20;

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct PerplexityArgs {
    /// The text to score [default: standard input]
    #[arg(value_name = "FILE")]
    text: Option<PathBuf>,
    /// llama-perplexity's way to name it
    #[arg(short, long, hide = true, conflicts_with = "text")]
    file: Option<PathBuf>,
    /// Score the text a second time, with another model or with more flags ("-m other.gguf --kv-type q8_0"), and give the KL
    /// divergence of that run from the first
    #[arg(long, value_name = "FLAGS|MODEL", allow_hyphen_values = true)]
    against: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub model: ModelArgs,
}

impl PerplexityArgs {
    /// What to add to the command line to get that of the second run.
    pub fn against(&self) -> Result<Option<Vec<String>>, String> {
        let words = |text: &String| match text.trim_start().starts_with('-') {
            true => shlex::split(text).ok_or_else(|| format!("--against {text:?} has a quote that is not closed")),
            false => Ok(vec!["--model".to_owned(), text.clone()]),
        };
        self.against.as_ref().map(words).transpose()
    }

    fn read(&self) -> Result<String, String> {
        let path = self.text.as_deref().or(self.file.as_deref()).unwrap_or(Path::new("-"));
        let name = if path == "-" { "standard input".into() } else { path.to_string_lossy() };
        let text = read_input(path, MOST_BYTES, "score a part of it").and_then(|bytes| decode_text(&bytes));
        let text = text.map_err(|error| format!("{name}: {error}"))?;
        if text.contains("\r\n") {
            tracing::warn!("{name} has CRLF line ends, which are scored as they are; with LF the result would differ");
        }
        Ok(text)
    }
}

pub(super) fn run(args: &PerplexityArgs, against: Option<&ModelArgs>) -> Result<(), Box<dyn Error>> {
    let file = args.model.open()?;
    let other = against
        .map(ModelArgs::open)
        .transpose()
        .map_err(|error| format!("--against takes a model, or flags that begin with a dash: {error}"))?;
    let (text, tokenizer) = (args.read()?, Tokenizer::new(file.gguf.metadata())?);
    let (tokens, bos) = encode(&tokenizer, &text);
    if tokens.len() < 2 {
        return Err("the text is too short to have a token to predict; give a file, or text on standard input".into());
    }
    if let Some(other) = &other {
        let theirs = Tokenizer::new(other.gguf.metadata())?;
        if other.spec.vocab() != file.spec.vocab() || encode(&theirs, &text).0 != tokens {
            return Err("--against names a model with another vocabulary, so their predictions cannot be compared; \
                        run each by itself"
                .into());
        }
        if other.flags.context != file.flags.context {
            return Err("both runs read the same windows, so give --ctx outside --against".into());
        }
    }

    let mut runs = vec![Run::open(&args.model, file, tokens.len())?];
    if let Some((flags, other)) = against.zip(other) {
        let shares_weights = other.gguf.path() == runs[0].path;
        runs.push(Run::open(flags, other, runs[0].length)?);
        check_room(&runs[0], &runs[1], shares_weights)?;
    }
    let window = runs[runs.len() - 1].length;
    let (mut tallies, mut progress) = (vec![Tally::default(); window - 1], Progress::new(tokens.len() - 1));
    // A window opens with BOS, or else with the last token of the one before, so every token but the first is scored.
    for first in (0..tokens.len() - 1).step_by(window - 1) {
        let mut tokens = tokens[first..tokens.len().min(first + window)].to_vec();
        tokens[0] = bos.unwrap_or(tokens[0]);
        score(&mut runs, &tokens, &mut tallies, &mut progress)?;
    }
    drop(progress);

    let report = PerplexityReport::new(&tallies, runs.into_iter().map(|run| run.setup));
    let text = if args.json { serde_json::to_string_pretty(&report)? + "\n" } else { report.to_string() };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

/// The tokens of a raw prompt, and the BOS that they begin with if the model wants one.
fn encode(tokenizer: &Tokenizer, text: &str) -> (Vec<Token>, Option<Token>) {
    let mut tokens = tokenizer.encode(text, true);
    tokenizer.add_bos(&mut tokens);
    (tokens, tokenizer.bos().filter(|_| tokenizer.adds_bos()))
}

/// One model under one set of flags.
struct Run {
    runner: Runner,
    /// The tokens that it has room for.
    length: usize,
    path: PathBuf,
    plan: Plan,
    setup: Setup,
}

impl Run {
    fn open(args: &ModelArgs, mut file: ModelFile, tokens: usize) -> Result<Run, Box<dyn Error>> {
        file.flags.parallel = 1;
        let (hardware, plan) = Hardware::measure(args, &file)?;
        let (setup, length) = (hardware.setup(&plan), plan.window.min(tokens));
        let runner = Streams::open(hardware, &plan, 1, length)?.run(file.spec)?;
        Ok(Run { runner, length, path: file.gguf.path().to_owned(), plan, setup })
    }
}

/// Host memory is taken only as it is used, so the second plan has not seen what the first run will need.
fn check_room(first: &Run, second: &Run, shares_weights: bool) -> Result<(), String> {
    let working = |Run { plan, .. }: &Run| {
        let cache = plan.host().kv_bytes as f64 * second.length as f64 / plan.window as f64;
        plan.host().scratch_bytes + cache as u64
    };
    let (host, more_weights) = (first.plan.host(), if shares_weights { 0 } else { second.plan.host().weights_bytes });
    let needed = host.weights_bytes + more_weights + host.reserve_bytes + working(first) + working(second);
    if needed <= host.available_bytes {
        return Ok(());
    }
    let [needed, available] = [needed, host.available_bytes].map(|bytes| ByteSize(bytes).display().iec());
    Err(format!("the two runs need {needed} for windows of {}, and there is {available}; lower --ctx", second.length))
}

/// Adds one window to the tallies of its positions. The runs go in step, so that no distribution has to be kept.
fn score(
    runs: &mut [Run],
    tokens: &[Token],
    tallies: &mut [Tally],
    progress: &mut Progress,
) -> Result<(), Box<dyn Error>> {
    let least = |limit: fn(&Runner) -> usize| runs.iter().map(|run| limit(&run.runner)).min().unwrap_or(1);
    let (batch, rows) = (least(|runner| runner.limits.batch_tokens), least(|runner| runner.limits.logit_rows));
    for (start, inputs) in (0..).step_by(batch).zip(tokens[..tokens.len() - 1].chunks(batch)) {
        runs.iter_mut().try_for_each(|run| run.runner.forward(inputs, start, inputs.len()))?;
        for first in (0..inputs.len()).step_by(rows) {
            let outputs = first..inputs.len().min(first + rows);
            let all = runs.iter_mut().map(|run| run.runner.model.logits(outputs.clone()).map(|rows| &*rows));
            let all = all.collect::<Result<Vec<_>, _>>()?;
            if !all.iter().all(|rows| logits::all_finite(rows)) {
                return Err("the model's logits are not finite; the file is damaged, or a flag is out of range".into());
            }
            let width = all[0].len() / outputs.len();
            for (row, position) in (start + outputs.start..start + outputs.end).enumerate() {
                let each = Vec::from_iter(all.iter().map(|rows| &rows[row * width..][..width]));
                let next = tokens[position + 1];
                if next as usize >= width {
                    return Err(format!("the text has the token {next}, but the model's ids are below {width}").into());
                }
                tallies[position].record(&each, next);
            }
        }
        progress.advance(inputs.len());
    }
    Ok(())
}
