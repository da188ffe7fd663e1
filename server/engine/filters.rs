//! The samplers that thin out a list of candidates. None sorts it, and each leaves at least one.

use std::cmp::Ordering;

use super::logits::{Candidate, by_rank, exp};

pub(super) fn highest(candidates: &[Candidate]) -> f32 {
    candidates.iter().map(|candidate| candidate.1).fold(f32::NEG_INFINITY, f32::max)
}

pub(super) fn weigh(candidates: &[Candidate], max: f32) -> f32 {
    candidates.iter().map(|candidate| f64::from(exp(candidate.1 - max))).sum::<f64>() as f32
}

/// Keeps the fewest likeliest candidates that weigh at least `mass`. Bisecting by selection takes linear time.
pub(super) fn keep_nucleus(candidates: &mut Vec<Candidate>, max: f32, mass: f32) {
    keep_first(candidates, max, mass, by_rank);
}

fn keep_first(
    candidates: &mut Vec<Candidate>,
    max: f32,
    mut mass: f32,
    order: impl Fn(&Candidate, &Candidate) -> Ordering,
) {
    let (mut too_few, mut enough) = (0, candidates.len());
    while enough - too_few > 1 {
        let half = (enough - too_few) / 2;
        let (likelier, ..) = candidates[too_few..enough].select_nth_unstable_by(half, &order);
        let weight = weigh(likelier, max);
        if weight >= mass {
            enough = too_few + half;
        } else {
            too_few += half;
            mass -= weight;
        }
    }
    candidates.truncate(enough);
}

pub(super) fn top_k(candidates: &mut Vec<Candidate>, k: usize) {
    if k < candidates.len() {
        candidates.select_nth_unstable_by(k, by_rank);
        candidates.truncate(k);
    }
}

/// Keeps those whose surprise is nearest to the expected one, up to a share of the probability.
pub(super) fn typical(candidates: &mut Vec<Candidate>, share: f32) {
    let max = highest(candidates);
    let mass = weigh(candidates, max);
    let mean =
        candidates.iter().map(|(_, logit)| f64::from(exp(logit - max)) * f64::from(*logit)).sum::<f64>() as f32 / mass;
    keep_first(candidates, max, share * mass, |a, b| {
        (a.1 - mean).abs().total_cmp(&(b.1 - mean).abs()).then(by_rank(a, b))
    });
}

/// Keeps those within so many standard deviations of the best logit.
pub(super) fn top_n_sigma(candidates: &mut Vec<Candidate>, n: f32) {
    let mean_of = |term: &dyn Fn(f64) -> f64| {
        candidates.iter().map(|(_, logit)| term(f64::from(*logit))).sum::<f64>() / candidates.len() as f64
    };
    let mean = mean_of(&|logit| logit);
    let floor = highest(candidates) - n * mean_of(&|logit| (logit - mean).powi(2)).sqrt() as f32;
    candidates.retain(|candidate| candidate.1 >= floor);
}

/// Of those that are at least as likely as `threshold`, keeps only the least likely.
pub(super) fn exclude_top_choices(candidates: &mut Vec<Candidate>, threshold: f32) {
    let max = highest(candidates);
    let floor = max + (threshold * weigh(candidates, max)).ln();
    if let Some(last) = candidates.iter().copied().filter(|candidate| candidate.1 >= floor).max_by(by_rank) {
        candidates.retain(|candidate| by_rank(candidate, &last).is_ge());
    }
}
