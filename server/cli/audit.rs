//! `candor audit`: the window that any server really gives, what it does beyond it, and how it reads a file's keys.

use std::error::Error;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use candor_models::tokenizer::Tokenizer;
use candor_models::{RopeReport, Token};
use clap::{Args, FromArgMatches};
use tracing::subscriber::NoSubscriber;

use super::hardware::Hardware;
use super::model::{ModelArgs, from_one_to};
use super::runner::Streams;
use super::window::tokens;
use crate::audit::{self, Advertisement, AuditReport, ChatClient, Endpoint, LocalModel, LogFindings};
use crate::terminal::{Progress, printable};

pub(super) const EXIT_STATUS: &str = "The exit status is 1 for a silent overflow, a window under what is advertised or \
    expected, ignored RoPE keys or a truncation in the log, and 2 if the audit could not be made.";

#[derive(clap::Args)]
pub(super) struct AuditArgs {
    /// A server that speaks OpenAI's or Ollama's API, such as localhost:11434
    #[arg(required_unless_present = "log")]
    url: Option<String>,
    /// The model's name on that server [default: its only one, or the one that is loaded]
    #[arg(short, long, value_name = "NAME", requires = "url")]
    model: Option<String>,
    /// Fail if the window is shorter than this
    #[arg(long, value_name = "N", value_parser = tokens, requires = "url")]
    expect: Option<usize>,
    /// Search no further than this many tokens [default: twice what the server claims]
    #[arg(long, value_name = "N", value_parser = tokens, requires = "url")]
    ceiling: Option<usize>,
    /// The GGUF that the server has loaded, as a path or ollama:NAME, to see whether it applies the RoPE keys
    #[arg(long, value_name = "MODEL", requires = "url")]
    file: Option<String>,
    /// Plant facts at several depths of several lengths, and show which the model finds
    #[arg(long, requires = "url")]
    recall: bool,
    /// Read a log of Ollama or llama-server; - is standard input
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// The server's key
    #[arg(long, value_name = "KEY", requires = "url")]
    api_key: Option<String>,
    /// How long to wait for a reply, beside ten times the slowest one so far
    #[arg(long, default_value_t = 90, value_name = "SECONDS", value_parser = from_one_to(1 << 20))]
    timeout: usize,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: AuditArgs) -> Result<ExitCode, Box<dyn Error>> {
    if args.expect.zip(args.ceiling).is_some_and(|(expected, ceiling)| expected > ceiling) {
        return Err("--expect is above --ceiling, so it could not be checked; raise --ceiling".into());
    }
    let timeout = Duration::from_secs(args.timeout as u64);
    let endpoint = args.url.as_ref().map(|url| Endpoint::new(url, args.api_key.clone(), timeout)).transpose()?;
    let report = examine(&args, endpoint.as_ref()).map_err(|why| printable(&why))?;
    let text = if args.json { serde_json::to_string_pretty(&report)? + "\n" } else { printable(&report.to_string()) };
    io::stdout().write_all(text.as_bytes())?;
    Ok(report.exit_status().into())
}

fn examine<'a>(args: &'a AuditArgs, endpoint: Option<&'a Endpoint>) -> audit::Result<AuditReport<'a>> {
    // The files come first: a mistake in one should not wait for the search, whose own overflows are no finding.
    let log = args.log.as_deref().map(LogFindings::read).transpose()?;
    let file = args.file.as_deref().map(AuditedFile::open).transpose().map_err(|error| format!("--file: {error}"))?;
    let report =
        AuditReport { endpoint, expected: args.expect, file: args.file.as_deref(), log, ..AuditReport::default() };
    let Some(endpoint) = endpoint else {
        let server = report.log.as_ref().map(LogFindings::advertisement).unwrap_or_default();
        return Ok(AuditReport { server, ..report });
    };

    let (model, progress) = (Advertisement::read(endpoint, args.model.as_deref())?.model, Progress::spinner());
    let chat = ChatClient::open(endpoint, model.clone(), &progress)?;
    // Now that the model is loaded, the server may know more.
    let mut server = Advertisement::read(endpoint, model.as_deref())?;
    server.trained = server.trained.or(file.as_ref().map(|file| file.trained));
    let window = audit::measure(&chat, &server, args.expect, args.ceiling)?;
    let rope = file.map(|file| audit::examine_rope(&chat, &server, &file, window.measured)).transpose()?;
    let recall = args.recall.then(|| audit::grid(&chat, &window)).transpose()?;
    Ok(AuditReport { server, window: Some(window), rope, recall, ..report })
}

struct AuditedFile<'a> {
    name: &'a str,
    tokenizer: Tokenizer,
    rope: Vec<RopeReport>,
    trained: usize,
}

impl<'a> AuditedFile<'a> {
    fn open(name: &'a str) -> Result<AuditedFile<'a>, Box<dyn Error>> {
        let file = flags(name, &[])?.open()?;
        let (rope, trained) = (file.spec.rope().to_vec(), file.spec.trained_context());
        Ok(AuditedFile { name, tokenizer: Tokenizer::new(file.gguf.metadata())?, rope, trained })
    }
}

/// The server under audit has the GPU and much of the memory.
fn flags(name: &str, more: &[String]) -> Result<ModelArgs, clap::Error> {
    let model = format!("--model={name}");
    let usual = ["audit", &model, "--device=cpu", "--page-weights", "--parallel=1"];
    let command = ModelArgs::augment_args(clap::Command::new("audit"));
    ModelArgs::from_arg_matches(
        &command.try_get_matches_from(usual.into_iter().chain(more.iter().map(String::as_str)))?,
    )
}

impl LocalModel for AuditedFile<'_> {
    fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    fn rope(&self) -> &[RopeReport] {
        &self.rope
    }

    fn logits(
        &self,
        more: &[String],
        tokens: &[Token],
        after: &[usize],
        visit: &mut dyn FnMut(&[f32]),
    ) -> audit::Result<()> {
        let run = || -> Result<(), Box<dyn Error>> {
            let args = flags(self.name, more)?;
            let file = args.open()?;
            let (hardware, plan) = Hardware::measure(&args, &file)?;
            let (mut runner, mut start) = (Streams::open(hardware, &plan, 1, tokens.len())?.run(file.spec)?, 0);
            for &end in after {
                runner.prefill(&tokens[start..end], start)?;
                visit(runner.model.logits(0..1)?);
                start = end;
            }
            Ok(())
        };
        tracing::subscriber::with_default(NoSubscriber::default(), run).map_err(|error| format!("--file: {error}"))
    }
}
