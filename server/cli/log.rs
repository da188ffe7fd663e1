//! Where the log goes, and in what form.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::sync::Arc;

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::prelude::*;

#[derive(clap::Args, Default)]
#[group(skip)]
#[command(next_help_heading = "Log")]
pub(super) struct LogArgs {
    /// Lines for people, or one JSON object for each
    #[arg(long, value_enum, default_value_t, value_name = "FORMAT")]
    log_format: LogFormat,
    /// Append the server's log to this file as well as writing it to standard error
    #[arg(long, value_name = "FILE")]
    log_file: Option<PathBuf>,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum LogFormat {
    #[default]
    Text,
    Json,
}

impl LogArgs {
    /// Tells whether something other than a person at standard error reads the log, and so needs a refusal in it.
    pub fn start(&self, with_file: bool) -> Result<bool, String> {
        let path = self.log_file.as_ref().filter(|_| with_file);
        let writer = match path {
            Some(path) => {
                let file = File::options().append(true).create(true).open(path);
                let file = file.map_err(|cause| format!("--log-file {}: {cause}", path.display()))?;
                BoxMakeWriter::new(io::stderr.and(Arc::new(file)))
            }
            None => BoxMakeWriter::new(io::stderr),
        };
        // A log that cannot be written must not stop the server, and complaining of it on standard error would.
        let lines = tracing_subscriber::fmt::layer().log_internal_errors(false).with_writer(writer).with_target(false);
        let lines = match self.log_format {
            LogFormat::Json => lines.json().flatten_event(true).boxed(),
            LogFormat::Text if io::stderr().is_terminal() && path.is_none() => lines.boxed(),
            LogFormat::Text => lines.with_ansi(false).boxed(),
        };
        let ours = Targets::new().with_target("candor", Level::INFO).with_default(Level::ERROR);
        tracing_subscriber::registry().with(lines).with(ours).init();
        Ok(self.log_format == LogFormat::Json || path.is_some())
    }
}
