//! Passes over a row of logits. A row has some 150,000 of them and is read for every token, so each pass is written
//! in independent lanes without branches or library calls, which the compiler turns into vector code on any target.

use std::cmp::Ordering;

use candor_models::Token;

use super::job::Logprobs;

const LANES: usize = 16;

/// A token and its logit.
pub(super) type Candidate = (Token, f32);

/// Likelier first, and the lower id among equals.
pub(super) fn by_rank(a: &Candidate, b: &Candidate) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

#[inline(always)]
fn fold_lanes(logits: &[f32], start: f32, step: impl Fn(f32, f32) -> f32) -> [f32; LANES] {
    let mut lanes = [start; LANES];
    let (blocks, rest) = logits.as_chunks::<LANES>();
    for block in blocks {
        for (lane, &logit) in lanes.iter_mut().zip(block) {
            *lane = step(*lane, logit);
        }
    }
    for (lane, &logit) in lanes.iter_mut().zip(rest) {
        *lane = step(*lane, logit);
    }
    lanes
}

pub(crate) fn all_finite(logits: &[f32]) -> bool {
    // Zero times an infinity or a NaN is a NaN.
    fold_lanes(logits, 0.0, |sum, logit| sum + logit * 0.0) == [0.0; LANES]
}

pub(super) fn max(logits: &[f32]) -> f32 {
    let lanes = fold_lanes(logits, f32::NEG_INFINITY, |best, logit| if logit > best { logit } else { best });
    lanes.into_iter().fold(f32::NEG_INFINITY, f32::max)
}

/// The sum of `exp((logit - max) * scale)`.
pub(super) fn mass(logits: &[f32], max: f32, scale: f32) -> f32 {
    sum(logits, |logit| exp((logit - max) * scale))
}

/// The sum of `exp(logit - max)` over the tokens that rank before this one.
pub(super) fn mass_before(logits: &[f32], max: f32, (token, own): Candidate) -> f32 {
    let above = |logits, floor: f32| sum(logits, |logit| exp(logit - max) * f32::from(logit > floor));
    let (lower_ids, higher_ids) = logits.split_at(token as usize);
    above(lower_ids, own.next_down()) + above(higher_ids, own)
}

#[inline(always)]
fn sum(logits: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    // Summing in blocks keeps the long tail from being rounded away against the few large terms.
    let block = |block| fold_lanes(block, 0.0, |sum, logit| sum + term(logit)).iter().sum::<f32>();
    logits.chunks(1024).map(|logits| f64::from(block(logits))).sum::<f64>() as f32
}

/// `e^x` for `x <= 0`, to a few parts in a million, and exactly 0 below about -88.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits; 127 is the exponent's bias.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    let power = x * std::f32::consts::LOG2_E;
    let power = if power > -127.0 { power } else { -127.0 };
    let rounded = power + ROUNDER;
    let r = (power - (rounded - ROUNDER)) * std::f32::consts::LN_2;
    let series = 1.0 + r * (1.0 + r * (1.0 / 2.0 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0)))));
    series * f32::from_bits(rounded.to_bits() << 23)
}

/// Visits, in order of id, each token whose logit is above a floor, which `visit` returns and so may raise.
fn scan(logits: &[f32], mut floor: f32, mut visit: impl FnMut(Candidate) -> f32) {
    let (blocks, rest) = logits.as_chunks::<{ 2 * LANES }>();
    let mut look = |index: usize, block: &[f32], floor: &mut f32| {
        for (token, &logit) in ((index * 2 * LANES) as Token..).zip(block) {
            if logit > *floor {
                *floor = visit((token, logit));
            }
        }
    };
    for (index, block) in blocks.iter().enumerate() {
        if block.iter().fold(false, |any, &logit| any | (logit > floor)) {
            look(index, block, &mut floor);
        }
    }
    look(blocks.len(), rest, &mut floor);
}

/// The tokens whose logits are above `floor`, in order of id.
pub(super) fn above(logits: &[f32], floor: f32) -> Vec<Candidate> {
    let mut found = Vec::new();
    scan(logits, floor, |candidate| {
        found.push(candidate);
        floor
    });
    found
}

/// The `k` likeliest tokens that are not banned, in no particular order.
pub(super) fn top(logits: &[f32], k: usize) -> Vec<Candidate> {
    let mut best = Vec::new();
    if k == 0 {
        return best;
    }
    let cut = |best: &mut Vec<Candidate>| {
        let last = best.select_nth_unstable_by(k - 1, by_rank).1.1;
        best.truncate(k);
        last
    };
    let mut floor = f32::NEG_INFINITY;
    scan(logits, floor, |candidate| {
        best.push(candidate);
        if best.len() / 2 >= k {
            floor = cut(&mut best);
        }
        floor
    });
    if best.len() > k {
        cut(&mut best);
    }
    best
}

/// Scores `token` and the likeliest `alternatives` among the first `vocabulary` ids. Any logits beyond those are
/// padding: they are part of the model's distribution, but name no token.
pub(crate) fn score(logits: &[f32], vocabulary: usize, token: Token, alternatives: usize) -> Logprobs {
    let max = max(logits);
    let log_mass = mass(logits, max, 1.0).ln();
    let logprob = |logit: f32| (logit - max - log_mass).max(f32::MIN);
    let mut best = top(&logits[..vocabulary], alternatives);
    best.sort_unstable_by(by_rank);
    Logprobs {
        logprob: logprob(logits[token as usize]),
        top: best.iter().map(|&(token, logit)| (token, logprob(logit))).collect(),
    }
}

/// The Kullback-Leibler divergence of `other`'s distribution from that of `logits`, in nats.
pub(crate) fn divergence(logits: &[f32], other: &[f32]) -> f64 {
    let [(max, mass), (other_max, other_mass)] = [logits, other].map(|row| (max(row), mass(row, max(row), 1.0)));
    let block = |(own, other): (&[f32], &[f32])| {
        let mut terms = [0.0; 1024];
        for (term, (own, other)) in terms.iter_mut().zip(own.iter().zip(other)) {
            *term = exp(own - max) * ((own - max) - (other - other_max));
        }
        f64::from(sum(&terms, |term| term))
    };
    let gap: f64 = logits.chunks(1024).zip(other.chunks(1024)).map(block).sum();
    (gap / f64::from(mass) + (f64::from(other_mass) / f64::from(mass)).ln()).max(0.0)
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn exp_is_accurate_and_reaches_zero() {
        for x in (0..80_000).map(|step| step as f32 * -0.001) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 1e-5, "{x}");
        }
        assert_eq!([exp(0.0), exp(-100.0), exp(f32::MIN), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0, 0.0]);
    }

    #[test]
    fn a_non_finite_logit_is_found_anywhere() {
        assert!(all_finite(&[f32::MAX, f32::MIN, -0.0].repeat(13)));
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            for place in 0..39 {
                let mut logits = [1.0; 39];
                logits[place] = bad;
                assert!(!all_finite(&logits));
            }
        }
    }

    #[test]
    fn top_agrees_with_a_sort_even_among_ties() {
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..200 {
            let logits: Vec<f32> = (0..rng.random_range(1..400)).map(|_| rng.random_range(-40..40) as f32).collect();
            let k = [0, 1, 2, 40, 399, usize::MAX][rng.random_range(0..6)];
            let mut format: Vec<Candidate> = (0..).zip(logits.iter().copied()).collect();
            format.sort_by(by_rank);
            format.truncate(k);
            let mut found = top(&logits, k);
            found.sort_by(by_rank);
            assert_eq!(found, format);
        }
    }

    #[test]
    fn divergence_matches_double_precision() {
        let mut rng = StdRng::seed_from_u64(3);
        let own: Vec<f32> = (0..5000).map(|_| rng.random_range(-8.0..8.0)).collect();
        let other: Vec<f32> = own.iter().map(|logit| logit + rng.random_range(2.0..3.0)).collect();
        let [p, q] = [&own, &other].map(|row| {
            let mass: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
            Vec::from_iter(row.iter().map(|&logit| f64::from(logit).exp() / mass))
        });
        let exact: f64 = p.iter().zip(q).map(|(p, q)| p * (p / q).ln()).sum();
        assert!((divergence(&own, &other) - exact).abs() < 1e-5 && exact > 0.01);
        assert_eq!(divergence(&own, &own), 0.0);
    }

    #[test]
    fn scores_match_double_precision_and_never_name_padding() {
        let mut rng = StdRng::seed_from_u64(2);
        let mut logits: Vec<f32> = (0..150_001).map(|_| rng.random_range(-8.0..4.0)).collect();
        (logits[7], logits[150_000]) = (17.0, 18.0);
        let log_sum = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        let scored = score(&logits, 150_000, 9, 1);
        assert!((f64::from(scored.logprob) - (f64::from(logits[9]) - log_sum)).abs() < 1e-5);
        assert_eq!(scored.top, [(7, score(&logits, 150_000, 7, 0).logprob)]);
    }
}
