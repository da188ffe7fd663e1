//! The command line: one file for each subcommand, and one for each group of flags that `serve` and `plan` share.
//! Before any of them, `llama` puts a command line that was written for llama-server into candor's words.

mod audit;
mod bench;
mod check_gpu;
mod child;
mod embedding;
mod experts;
mod hardware;
mod inspect;
mod key_override;
mod list;
mod llama;
mod log;
mod model;
mod perplexity;
mod plan;
mod pull;
mod rm;
mod run;
mod runner;
mod sampling;
mod serve;
mod setup;
mod several;
mod speculation;
mod synth;
mod tokenize;
mod window;

use std::env;
use std::error::Error;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::allowance::heap;
use crate::signals;
use crate::supervisor::protocol::CHILD_COMMAND;

const EXAMPLES: &str = "\
Examples:
  candor serve --model hf:HuggingFaceTB/SmolLM2-135M-Instruct
  candor serve --port 11434                   (every model of Ollama's, in its place)
  candor run qwen3:8b
  candor plan --model model.gguf --assume-memory 24GiB
  candor audit localhost:11434
  candor -m model.gguf -c 0 -ngl 99 -fa on    (llama-server's flags need no command)";

#[derive(Parser)]
#[command(version, about, after_help = EXAMPLES, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a model over HTTP or, without --model, all that are on this machine
    #[command(mut_arg("model", |model| model.required(false)))]
    #[command(after_help = "llama-server's flags and LLAMA_ARG_* variables are taken too: see docs/switching.md.")]
    Serve(several::SeveralArgs),
    /// Chat with a model in the terminal
    Run(run::RunArgs),
    /// Show the models that `serve` has without --model, and the window that each would get
    #[command(mut_arg("model", |model| model.required(false).hide(true)))]
    List(list::ListArgs),
    /// Show the window that `serve` would choose with the same flags, without loading the weights
    Plan(plan::PlanArgs),
    /// Measure the window that any server really gives, and what it does with a longer prompt
    #[command(after_help = audit::EXIT_STATUS)]
    Audit(audit::AuditArgs),
    /// Download a hub model, and print where its file is
    Pull(pull::PullArgs),
    /// Delete what `pull` or `serve` has downloaded of a hub model
    Rm(rm::RmArgs),
    /// Show and explain the context and RoPE keys of any GGUF file
    Inspect(inspect::InspectArgs),
    /// Count the tokens of standard input
    Tokenize(tokenize::TokenizeArgs),
    /// Measure prefill and decode speed at chosen depths
    Bench(bench::BenchArgs),
    /// Measure how well a model predicts a text, overall and by position in the window
    Perplexity(perplexity::PerplexityArgs),
    /// Write a model with a real one's shape and random weights, to measure speed without a download
    Synth(synth::SynthArgs),
    /// Compare every CUDA kernel with the CPU reference, on each GPU
    CheckGpu,
    /// Print a script that makes a shell complete candor's commands and flags
    Completions { shell: Shell },
    /// Do what a supervisor says on standard input. The name is for lists of processes
    #[command(hide = true, name = CHILD_COMMAND)]
    Child { name: String },
}

/// Runs the command that the process's arguments name. A refusal is one message on standard error, and under `--json`
/// also an object on standard output.
pub fn run() -> ExitCode {
    let mut log = None;
    let error = match start(&mut log) {
        Ok(status) => return status,
        Err(error) => error,
    };
    let misuse = error.downcast_ref::<clap::Error>();
    if env::args_os().any(|word| word == "--json") && misuse.is_none_or(clap::Error::use_stderr) {
        let message = misuse.map_or_else(|| error.to_string(), complaint);
        _ = writeln!(io::stdout(), "{}", serde_json::json!({"error": {"message": message}}));
    }
    match (misuse, log) {
        (Some(misuse), _) => misuse.exit(),
        (None, Some(log)) => log.refuse(&*error),
        (None, None) => eprintln!("error: {error}"),
    }
    // To the audit, 1 is a finding.
    if env::args_os().nth(1).is_some_and(|command| command == "audit") { ExitCode::from(2) } else { ExitCode::FAILURE }
}

fn start(started_log: &mut Option<log::Log>) -> Result<ExitCode, Box<dyn Error>> {
    let variables = env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let translation = llama::translate(env::args_os().collect(), &variables.collect())?;
    let mut command = Cli::try_parse_from(&translation.args)?.command;
    let (log, listener) = match &mut command {
        Command::Child { .. } => return child::run(started_log),
        Command::Serve(args) => {
            let listener = args.bind();
            (&args.serve.log, Some(listener))
        }
        Command::Plan(plan) => (&plan.serve.log, None),
        _ => (&log::LogArgs::default(), None),
    };
    match listener {
        Some(_) => heap::share_between_threads(),
        None => signals::obey_as_first_process()?,
    }
    // The log file is a running server's until this one has shown, by taking the port, that there is none.
    *started_log = Some(log.start(matches!(listener, Some(Ok(_))))?);
    translation.notes.iter().for_each(|note| tracing::info!("{note}"));
    let done = match command {
        Command::Serve(args) => several::run(args, &translation.args, listener.expect("a server binds")?),
        Command::Run(args) => run::run(args),
        Command::List(args) => list::run(args, &translation.args),
        Command::Rm(args) => rm::run(args),
        Command::Child { .. } => unreachable!("it has run"),
        Command::Plan(args) => plan::run(args),
        Command::Audit(args) => return audit::run(args),
        Command::Pull(args) => pull::run(args),
        Command::Inspect(args) => return inspect::run(args),
        Command::Tokenize(args) => tokenize::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Perplexity(args) => {
            let second = args.against()?.map(|more| second_run(&translation.args, more)).transpose()?;
            perplexity::run(&args, second.as_ref())
        }
        Command::Synth(args) => synth::run(args),
        Command::CheckGpu => check_gpu::run(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "candor", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
    };
    done.map(|()| ExitCode::SUCCESS)
}

/// The flags of a `perplexity` command with `more` after them.
fn second_run(args: &[OsString], more: Vec<String>) -> Result<model::ModelArgs, String> {
    let flags = args.iter().take_while(|word| *word != "--").cloned();
    match Cli::try_parse_from(flags.chain(more.into_iter().map(OsString::from))) {
        Ok(Cli { command: Command::Perplexity(second) }) => Ok(second.model),
        Ok(_) => unreachable!("the command is the same"),
        Err(error) => Err(format!("--against: {}", complaint(&error))),
    }
}

/// Reads flags of `serve` that are in candor's words.
fn serve_args(flags: &[impl AsRef<str>]) -> Result<serve::ServeArgs, String> {
    match Cli::try_parse_from(["candor", "serve"].into_iter().chain(flags.iter().map(AsRef::as_ref))) {
        Ok(Cli { command: Command::Serve(args) }) => Ok(args.serve),
        Ok(_) => unreachable!("the command is the same"),
        Err(error) => Err(complaint(&error)),
    }
}

/// What clap has found wrong, without its account of the usage.
fn complaint(error: &clap::Error) -> String {
    let text = error.to_string();
    text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default().to_owned()
}

#[cfg(any(test, fuzzing))]
pub(crate) fn serve_without_a_log(flags: &[&str], listener: std::net::TcpListener) -> Result<(), Box<dyn Error>> {
    serve::run(serve_args(flags)?, listener)
}

#[test]
fn the_flags_are_consistent() {
    Cli::command().debug_assert();
}
