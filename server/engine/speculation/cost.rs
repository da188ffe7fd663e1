//! What a decode step costs by its rows, as the engine finds while it runs, and how many drafts pay at that cost.
//!
//! Depth and the machine's other work change a step's time far more than a row does. So the curve is learnt only from
//! the ratio of one step's time to that of the step before it.

use std::array::from_fn;
use std::time::Duration;

/// The curve has a point at 1, 2, 4 and so on rows.
const POINTS: usize = 11;
/// At first, each further row is taken to cost this share of a step.
const ROW_SHARE: f32 = 0.06;
/// Variances of logarithms: of a rise at first and at least, and of the ratio of two steps' times.
const FIRST_DOUBT: f32 = 0.04;
const LEAST_DOUBT: f32 = 0.0008;
const NOISE: f32 = 0.015;
/// A step that was held up counts as no further off than so many standard deviations.
const OUTLIER: f32 = 2.0;
/// A row must pay even if its chance is less by this. Chances are estimates, and those that are too high get chosen.
const MARGIN: f32 = 0.04;
/// Twice the rows cost at least this much more, as a logarithm. That keeps guesses with little chance out of a step.
const LEAST_RISE: f32 = 0.03;
/// With each step the curve goes this far back to its first shape, so that a size which seemed dear is tried again.
const FORGETTING: f32 = 0.001;
/// How far a measurement moves a mean time.
const TIME_GAIN: f32 = 0.2;

pub(super) struct StepCost {
    /// The logarithm of each point's cost over that of the point before it.
    rises: [f32; POINTS],
    doubts: [f32; POINTS],
    /// The last step's sequences, rows and seconds.
    last: Option<(usize, usize, f32)>,
    /// Of a step with one row, and of one pass of a draft model.
    unit_seconds: Option<f32>,
    pass_seconds: Option<f32>,
}

fn first_rise(point: usize) -> f32 {
    let cost = |point: usize| 1.0 + ROW_SHARE * ((1 << point) - 1) as f32;
    (cost(point + 1) / cost(point)).ln()
}

/// How much of a rise lies below so many rows.
fn share_below(point: usize, rows: usize) -> f32 {
    (rows as f32 / (1 << point) as f32 - 1.0).clamp(0.0, 1.0)
}

fn blend(mean: &mut Option<f32>, seconds: f32) {
    *mean = Some(mean.map_or(seconds, |mean| mean + TIME_GAIN * (seconds.min(2.0 * mean) - mean)));
}

impl StepCost {
    pub fn new() -> StepCost {
        StepCost {
            rises: from_fn(first_rise),
            doubts: [FIRST_DOUBT; POINTS],
            last: None,
            unit_seconds: None,
            pass_seconds: None,
        }
    }

    /// In steps of one row.
    pub fn of_rows(&self, rows: usize) -> f32 {
        self.rises.iter().enumerate().map(|(point, rise)| share_below(point, rows) * rise).sum::<f32>().exp()
    }

    /// The same for a pass of the draft model. It is free until both have been timed.
    pub fn of_pass(&self) -> f32 {
        self.pass_seconds.zip(self.unit_seconds).map_or(0.0, |(pass, unit)| pass / unit)
    }

    pub fn note_pass(&mut self, time: Duration) {
        blend(&mut self.pass_seconds, time.as_secs_f32());
    }

    /// Takes in a step of decodes alone.
    pub fn note_step(&mut self, sequences: usize, rows: usize, time: Duration) {
        let seconds = time.as_secs_f32().max(f32::MIN_POSITIVE);
        let before = self.last.replace((sequences, rows, seconds));
        if let Some((_, earlier, its_seconds)) = before.filter(|last| last.0 == sequences && last.1 != rows) {
            let error = (seconds / its_seconds * self.of_rows(earlier) / self.of_rows(rows)).ln();
            // A rise takes the more of the error, the less is known of it, as in a Kalman filter.
            let shares: [f32; POINTS] = from_fn(|point| share_below(point, rows) - share_below(point, earlier));
            let doubt: f32 = shares.iter().zip(self.doubts).map(|(share, doubt)| share * share * doubt).sum();
            let limit = OUTLIER * (NOISE + doubt).sqrt();
            for ((rise, own), share) in self.rises.iter_mut().zip(&mut self.doubts).zip(shares) {
                let gain = *own * share / (NOISE + doubt);
                *rise = (*rise + gain * error.clamp(-limit, limit)).max(LEAST_RISE);
                *own = (*own * (1.0 - gain * share)).max(LEAST_DOUBT);
            }
        }
        self.rises.iter_mut().enumerate().for_each(|(point, rise)| *rise += FORGETTING * (first_rise(point) - *rise));
        let unit = seconds / self.of_rows(rows);
        blend(&mut self.unit_seconds, unit);
    }

    /// A step that was not timed has come between.
    pub fn skip_step(&mut self) {
        self.last = None;
    }

    /// The lengths of draft, with no more than `most` tokens in all, that give the most tokens for their cost, and how
    /// many they give for each unit of it. `chances` has a falling list for each of the step's sequences, and `spent`
    /// is what drafting has cost.
    pub fn best_lengths(&self, chances: &[Vec<f32>], most: usize, spent: f32) -> (Vec<usize>, f32) {
        let of_sequence =
            |(sequence, own): (usize, &Vec<f32>)| Vec::from_iter(own.iter().map(|chance| (*chance, sequence)));
        let mut rows = Vec::from_iter(chances.iter().enumerate().flat_map(of_sequence));
        rows.sort_by(|a, b| b.0.total_cmp(&a.0));
        let rate = |tokens: f32, drafts: usize| tokens / (spent + self.of_rows(chances.len() + drafts));
        let mut tokens = chances.len() as f32;
        let mut best = (0, rate(tokens, 0));
        for (drafts, (chance, _)) in (1..=most).zip(&rows) {
            tokens += chance - MARGIN;
            best = if rate(tokens, drafts) > best.1 { (drafts, rate(tokens, drafts)) } else { best };
        }
        let mut lengths = vec![0; chances.len()];
        rows[..best.0].iter().for_each(|(_, sequence)| lengths[*sequence] += 1);
        (lengths, best.1)
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn a_curve_is_learnt_through_noise_and_a_drifting_pace() {
        let curves: [fn(f32) -> f32; 3] =
            [|rows| 1.0 + 0.03 * rows, |rows| 1.0 + 0.4 * rows, |rows| rows.min(2.0) + 0.04 * rows];
        for curve in curves {
            let (mut rng, mut cost) = (StdRng::seed_from_u64(1), StepCost::new());
            for step in 0..600 {
                let (rows, held_up) = ([1, 1, 2, 3, 5, 9, 17][rng.random_range(0..7)], rng.random_bool(0.03));
                let pace = (1.0 + step as f32 / 300.0) * rng.random_range(0.95..1.05) * if held_up { 5.0 } else { 1.0 };
                cost.note_step(1, rows, Duration::from_secs_f32(0.02 * pace * curve(rows as f32)));
            }
            for rows in [2, 4, 8, 16] {
                let (found, real) = (cost.of_rows(rows), curve(rows as f32) / curve(1.0));
                assert!((found / real - 1.0).abs() < 0.15, "{rows} rows cost {real}, not {found}");
            }
        }
    }

    #[test]
    fn rows_go_to_the_likeliest_guesses_while_they_pay() {
        let (cost, falling) = (StepCost::new(), |rate: f32| Vec::from_iter((1..=16).map(|nth| rate.powi(nth))));
        let lengths =
            |rates: &[f32], most| cost.best_lengths(&Vec::from_iter(rates.iter().copied().map(falling)), most, 0.0).0;
        assert_eq!([0.03, 0.5, 0.99].map(|rate| lengths(&[rate], 32)[0]), [0, 2, 16]);
        assert_eq!(lengths(&[0.03, 0.99], 10), [0, 10]);
        assert_eq!(lengths(&[0.5; 32], 32), [0; 32]);
    }
}
