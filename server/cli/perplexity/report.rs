//! Sums over the scored tokens, and how they are shown: overall, and by position in the window.

use std::fmt;

use candor_models::Token;
use serde::Serialize;

use crate::cli::setup::Setup;
use crate::engine::logits;

const MOST_ROWS: usize = 16;
const BAR_WIDTH: f64 = 32.0;

/// Sums over some tokens. The pairs are of the first run and the second.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    tokens: usize,
    loss: [f64; 2],
    squared_loss: [f64; 2],
    divergence: f64,
    same_top: usize,
}

impl Tally {
    /// `rows` has each run's logits for the position that `token` fills.
    pub fn record(&mut self, rows: &[&[f32]], token: Token) {
        let scores = Vec::from_iter(rows.iter().map(|row| logits::score(row, row.len(), token, rows.len() - 1)));
        for (run, score) in scores.iter().enumerate() {
            self.loss[run] -= f64::from(score.logprob);
            self.squared_loss[run] += f64::from(score.logprob).powi(2);
        }
        if let [first, second] = rows {
            self.divergence += logits::divergence(first, second);
            self.same_top += usize::from(scores[0].top[0].0 == scores[1].top[0].0);
        }
        self.tokens += 1;
    }

    fn sum(tallies: &[Tally]) -> Tally {
        let pair = |of: fn(&Tally) -> [f64; 2]| [0, 1].map(|run| tallies.iter().map(|tally| of(tally)[run]).sum());
        Tally {
            tokens: tallies.iter().map(|tally| tally.tokens).sum(),
            loss: pair(|tally| tally.loss),
            squared_loss: pair(|tally| tally.squared_loss),
            divergence: tallies.iter().map(|tally| tally.divergence).sum(),
            same_top: tallies.iter().map(|tally| tally.same_top).sum(),
        }
    }

    fn perplexity(&self, run: usize) -> Perplexity {
        let count = self.tokens as f64;
        let mean = self.loss[run] / count;
        let variance = (self.squared_loss[run] / count - mean * mean).max(0.0);
        Perplexity { perplexity: mean.exp(), standard_error: mean.exp() * (variance / (count - 1.0).max(1.0)).sqrt() }
    }

    fn figures(&self, setup: Option<Setup>, has_second: bool) -> Figures {
        let count = self.tokens as f64;
        let (kl_divergence, same_top_token) = (self.divergence / count, self.same_top as f64 / count);
        let against = has_second.then(|| Comparison { own: self.perplexity(1), kl_divergence, same_top_token, setup });
        Figures { tokens: self.tokens, own: self.perplexity(0), against }
    }
}

#[derive(Serialize)]
struct Perplexity {
    perplexity: f64,
    standard_error: f64,
}

#[derive(Serialize)]
struct Comparison {
    #[serde(flatten)]
    own: Perplexity,
    /// The mean, in nats.
    kl_divergence: f64,
    /// The share of positions at which the runs agree on the likeliest token.
    same_top_token: f64,
    #[serde(flatten)]
    setup: Option<Setup>,
}

#[derive(Serialize)]
struct Figures {
    tokens: usize,
    #[serde(flatten)]
    own: Perplexity,
    #[serde(skip_serializing_if = "Option::is_none")]
    against: Option<Comparison>,
}

/// The tokens that have between `from` and `to` others before them in their window.
#[derive(Serialize)]
struct Stretch {
    from: usize,
    to: usize,
    #[serde(flatten)]
    figures: Figures,
}

#[derive(Serialize)]
pub(super) struct PerplexityReport {
    #[serde(flatten)]
    overall: Figures,
    windows: usize,
    by_position: Vec<Stretch>,
    #[serde(flatten)]
    setup: Option<Setup>,
}

impl PerplexityReport {
    /// There is a tally for each position but a window's first, and a setup for each run.
    pub fn new(tallies: &[Tally], mut setups: impl Iterator<Item = Setup>) -> PerplexityReport {
        let (setup, second) = (setups.next(), setups.next());
        let (has_second, width) = (second.is_some(), tallies.len().div_ceil(MOST_ROWS).next_power_of_two());
        let stretch = |(from, part): (usize, &[Tally])| Stretch {
            from,
            to: from + part.len() - 1,
            figures: Tally::sum(part).figures(None, has_second),
        };
        PerplexityReport {
            overall: Tally::sum(tallies).figures(second, has_second),
            windows: tallies[0].tokens,
            by_position: (1..).step_by(width).zip(tallies.chunks(width)).map(stretch).collect(),
            setup,
        }
    }
}

impl fmt::Display for Perplexity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:.4} ± {:.4}", self.perplexity, self.standard_error)
    }
}

/// The bars show the divergence if there is a second run, and otherwise the logarithm of the perplexity.
impl fmt::Display for PerplexityReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (Figures { tokens, own, against }, windows) = (&self.overall, self.windows);
        writeln!(
            f,
            "perplexity {own} over {tokens} tokens in {windows} window{}",
            if windows == 1 { "" } else { "s" }
        )?;
        let mut heading = format!("{:>17}{:>12}", "positions", "perplexity");
        if let Some(Comparison { own, kl_divergence, same_top_token, .. }) = against {
            let same = 100.0 * same_top_token;
            writeln!(f, "against    {own}, KL divergence {kl_divergence:.6}, same top token {same:.1}%")?;
            heading += &format!("{:>12}{:>11}", "against", "KL");
        }
        writeln!(f, "\n{heading}")?;
        let height = |Stretch { figures, .. }: &Stretch| {
            figures.against.as_ref().map_or(figures.own.perplexity.ln(), |against| against.kl_divergence)
        };
        let tallest = self.by_position.iter().map(height).fold(f64::MIN_POSITIVE, f64::max);
        for stretch in &self.by_position {
            let mut line = format!("{:>8} - {:<6}{:>12.3}", stretch.from, stretch.to, stretch.figures.own.perplexity);
            if let Some(against) = &stretch.figures.against {
                line += &format!("{:>12.3}{:>11.6}", against.own.perplexity, against.kl_divergence);
            }
            let bar = "█".repeat((height(stretch) / tallest * BAR_WIDTH).round() as usize);
            writeln!(f, "{}", format!("{line}  {bar}").trim_end())?;
        }
        Ok(())
    }
}
