//! Shows how far a long job is, on standard error: as a bar in a terminal, and as a line now and then in a log.

use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

const BETWEEN_LINES: Duration = Duration::from_secs(10);

pub(super) struct Progress {
    bar: ProgressBar,
    last_line: Instant,
}

impl Progress {
    pub fn new(tokens: usize) -> Progress {
        let style = ProgressStyle::with_template("{wide_bar} {pos} of {len} tokens, {eta} left");
        let bar = ProgressBar::new(tokens as u64).with_style(style.expect("the template is valid"));
        Progress { bar: bar.with_finish(ProgressFinish::AndClear), last_line: Instant::now() }
    }

    pub fn advance(&mut self, tokens: usize) {
        self.bar.inc(tokens as u64);
        if self.bar.is_hidden() && self.last_line.elapsed() >= BETWEEN_LINES {
            let (done, all, left) = (self.bar.position(), self.bar.length().unwrap_or(0), self.bar.eta());
            tracing::info!("{done} of {all} tokens, {} left", HumanDuration(left));
            self.last_line = Instant::now();
        }
    }
}
