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
pub(super) struct Args {
    /// Lines for people, or one JSON object for each
    #[arg(long, value_enum, default_value_t, value_name = "FORMAT")]
    log_format: Format,
    /// Write the log to this file as well as to standard error
    #[arg(long, value_name = "FILE")]
    log_file: Option<PathBuf>,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

impl Args {
    pub fn start(&self) -> Result<(), String> {
        let writer = match &self.log_file {
            Some(path) => {
                let file = File::create(path).map_err(|cause| format!("--log-file {}: {cause}", path.display()))?;
                BoxMakeWriter::new(io::stderr.and(Arc::new(file)))
            }
            None => BoxMakeWriter::new(io::stderr),
        };
        // A log that cannot be written must not stop the server, and complaining of it on standard error would.
        let lines = tracing_subscriber::fmt::layer().log_internal_errors(false).with_writer(writer).with_target(false);
        let lines = match self.log_format {
            Format::Json => lines.json().flatten_event(true).boxed(),
            Format::Text if io::stderr().is_terminal() && self.log_file.is_none() => lines.boxed(),
            Format::Text => lines.with_ansi(false).boxed(),
        };
        let ours = Targets::new().with_target("candor", Level::INFO).with_default(Level::ERROR);
        tracing_subscriber::registry().with(lines).with(ours).init();
        Ok(())
    }

    /// Whether something other than a person at standard error reads the log, and so needs a refusal in it.
    pub fn is_collected(&self) -> bool {
        self.log_format == Format::Json || self.log_file.is_some()
    }
}
