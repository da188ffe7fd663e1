//! What commands show a person: other people's text, and how far a long job is.

use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

const BETWEEN_LINES: Duration = Duration::from_secs(10);

/// A stranger's file or server should not be able to drive the terminal.
pub(crate) fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}

/// On standard error: a bar in a terminal, and otherwise lines in the log.
pub(crate) struct Progress {
    bar: ProgressBar,
    last_line: Instant,
}

impl Progress {
    /// For a job of so many tokens.
    pub fn new(tokens: usize) -> Progress {
        Progress::with(ProgressBar::new(tokens as u64), "{wide_bar} {pos} of {len} tokens, {eta} left")
    }

    /// For a job whose length is not known.
    pub fn spinner() -> Progress {
        let progress = Progress::with(ProgressBar::new_spinner(), "{spinner} {elapsed} {wide_msg}");
        progress.bar.enable_steady_tick(Duration::from_millis(200));
        progress
    }

    fn with(bar: ProgressBar, template: &str) -> Progress {
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        Progress { bar: bar.with_style(style).with_finish(ProgressFinish::AndClear), last_line: Instant::now() }
    }

    pub fn advance(&mut self, tokens: usize) {
        self.bar.inc(tokens as u64);
        if self.bar.is_hidden() && self.last_line.elapsed() >= BETWEEN_LINES {
            let (done, all, left) = (self.bar.position(), self.bar.length().unwrap_or(0), self.bar.eta());
            tracing::info!("{done} of {all} tokens, {} left", HumanDuration(left));
            self.last_line = Instant::now();
        }
    }

    pub fn step(&self, what: String) {
        if self.bar.is_hidden() { tracing::info!("{what}") } else { self.bar.set_message(what) }
    }
}
