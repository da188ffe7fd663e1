//! The command line: one file for each subcommand, and one for each group of flags that `serve` and `plan` share.

mod bench;
mod inspect;
mod model;
mod plan;
mod sampling;
mod serve;
mod tokenize;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a model over HTTP
    Serve(serve::Args),
    /// Show the window that `serve` would choose with the same flags, without loading the weights
    Plan(plan::Args),
    /// Show and explain the context and RoPE keys of any GGUF file
    Inspect(inspect::Args),
    /// Count the tokens of standard input
    Tokenize(tokenize::Args),
    /// Measure prefill and decode speed at chosen depths
    Bench(bench::Args),
}

/// Runs the command that the process's arguments name. A refusal is one message on standard error.
pub fn run() -> ExitCode {
    let command = Cli::parse().command;
    start_logging();
    let result = match command {
        Command::Serve(args) => serve::run(args),
        Command::Plan(args) => plan::run(args),
        Command::Inspect(args) => inspect::run(args),
        Command::Tokenize(args) => tokenize::run(args),
        Command::Bench(args) => bench::run(args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn start_logging() {
    let format = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false);
    let format = if io::stderr().is_terminal() { format } else { format.with_ansi(false) };
    let ours = Targets::new().with_target("candor", Level::INFO).with_default(Level::ERROR);
    tracing_subscriber::registry().with(format).with(ours).init();
}

#[test]
fn the_flags_are_consistent() {
    <Cli as clap::CommandFactory>::command().debug_assert();
}
