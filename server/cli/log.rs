//! Where the log goes, and in what form.

use std::error::Error;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::panic;
use std::path::PathBuf;
use std::sync::Arc;

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::prelude::*;

use crate::log_sink::LogSink;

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

/// The log, once it has started. Dropping it writes what is still queued.
pub(super) struct Log {
    stderr: Arc<LogSink>,
    file: Option<Arc<LogSink>>,
    format: LogFormat,
}

impl LogArgs {
    /// A child's supervisor reads its log, and writes it as the flags say.
    pub const OF_CHILD: LogArgs = LogArgs { log_format: LogFormat::Json, log_file: None };

    /// Only a server that has its port writes to the file, and prefers dropping a line to waiting.
    pub fn start(&self, is_serving: bool) -> Result<Log, String> {
        #[cfg(unix)]
        let copy = std::os::fd::AsFd::as_fd(&io::stderr()).try_clone_to_owned();
        #[cfg(windows)]
        let copy = std::os::windows::io::AsHandle::as_handle(&io::stderr()).try_clone_to_owned();
        let stderr = copy.and_then(|copy| LogSink::new(copy.into(), is_serving));
        let stderr = stderr.map_err(|cause| format!("standard error: {cause}"))?;
        let open = |path: &PathBuf| {
            let file = File::options().append(true).create(true).open(path).and_then(|file| LogSink::new(file, true));
            file.map_err(|cause| format!("--log-file {}: {cause}", path.display()))
        };
        let file = self.log_file.as_ref().filter(|_| is_serving).map(open).transpose()?;
        let writer = match &file {
            Some(file) => BoxMakeWriter::new(Arc::clone(&stderr).and(Arc::clone(file))),
            None => BoxMakeWriter::new(Arc::clone(&stderr)),
        };
        let lines = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
        let lines = match self.log_format {
            LogFormat::Json => lines.json().flatten_event(true).boxed(),
            LogFormat::Text if io::stderr().is_terminal() && file.is_none() => lines.boxed(),
            LogFormat::Text => lines.with_ansi(false).boxed(),
        };
        let ours = Targets::new().with_target("candor", Level::INFO).with_default(Level::ERROR);
        tracing_subscriber::registry().with(lines).with(ours).init();
        if is_serving {
            panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
        }
        Ok(Log { stderr, file, format: self.log_format })
    }
}

impl Log {
    /// Says why the command has failed: as an entry, if anything but a person at standard error reads the log.
    pub fn refuse(&self, error: &dyn Error) {
        if self.format == LogFormat::Json || self.file.is_some() {
            tracing::error!("{error}");
        } else {
            _ = (&*self.stderr).write_all(format!("error: {error}\n").as_bytes());
        }
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.file.iter().chain([&self.stderr]).for_each(|sink| _ = (&**sink).flush());
    }
}
