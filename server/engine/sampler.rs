//! Chooses the next token from a row of logits, without ever sorting the vocabulary.

use std::collections::HashMap;

use candor_models::Token;
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::job::Sampling;
use super::logits::{self, Candidate, by_rank, exp};

const BLOCK: usize = 1024;
/// How many draws may miss the nucleus before it is listed.
const TRIES: usize = 6;

pub(super) struct Sampler {
    settings: Sampling,
    rng: StdRng,
    /// How often each token occurs among the last `repeat_last_n` of the first `counted`.
    counts: HashMap<Token, u32>,
    counted: usize,
}

impl Sampler {
    pub fn new(settings: Sampling) -> Self {
        let rng = StdRng::seed_from_u64(settings.seed.unwrap_or_else(rand::random));
        Self { settings, rng, counts: HashMap::new(), counted: 0 }
    }

    /// The token to follow `history`, or none if all are banned. `logits` are finite, and are left as they were.
    pub fn sample(&mut self, logits: &mut [f32], history: &[Token], banned: &[Token]) -> Option<Token> {
        let mut originals = self.adjust(logits, history);
        for &token in banned {
            if let Some(logit) = logits.get_mut(token as usize) {
                originals.push((token, std::mem::replace(logit, f32::NEG_INFINITY)));
            }
        }
        let token = self.choose(logits);
        for (token, logit) in originals.into_iter().rev() {
            logits[token as usize] = logit;
        }
        token
    }

    /// Applies the penalties and the bias, and returns what it overwrote.
    fn adjust(&mut self, logits: &mut [f32], history: &[Token]) -> Vec<Candidate> {
        let Sampling { repeat_penalty, presence_penalty, frequency_penalty, .. } = self.settings;
        if (repeat_penalty, presence_penalty, frequency_penalty) != (1.0, 0.0, 0.0) {
            self.count(history);
        }
        let mut originals = Vec::new();
        let mut change = |token: Token, to: &dyn Fn(f32) -> f32| {
            if let Some(logit) = logits.get_mut(token as usize) {
                originals.push((token, *logit));
                *logit = to(*logit).min(f32::MAX);
            }
        };
        for (&token, &count) in &self.counts {
            change(token, &|logit| {
                let damped = if logit > 0.0 { logit / repeat_penalty } else { logit * repeat_penalty };
                (damped - presence_penalty - frequency_penalty * count as f32).max(f32::MIN)
            });
        }
        for &(token, bias) in &self.settings.logit_bias {
            change(token, &|logit| logit + bias.min(f32::MAX));
        }
        originals
    }

    fn count(&mut self, history: &[Token]) {
        for position in self.counted..history.len() {
            *self.counts.entry(history[position]).or_default() += 1;
            if let Some(expired) = position.checked_sub(self.settings.repeat_last_n).map(|old| history[old])
                && let Some(count) = self.counts.remove(&expired).filter(|&count| count > 1)
            {
                self.counts.insert(expired, count - 1);
            }
        }
        self.counted = history.len();
    }

    fn choose(&mut self, logits: &[f32]) -> Option<Token> {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.settings;
        if temperature < f32::MIN_POSITIVE {
            return logits::top(logits, 1).first().map(|best| best.0);
        }
        let scale = temperature.recip();
        let (max, mut candidates) = if (1..logits.len()).contains(&top_k) {
            let mut best = logits::top(logits, top_k);
            let max = best.iter().map(|candidate| candidate.1).reduce(f32::max)?;
            if top_p < 1.0 {
                let mass = weigh(&best, max);
                keep_nucleus(&mut best, max, top_p * mass);
            }
            (max, best)
        } else {
            let max = Some(logits::max(logits)).filter(|max| max.is_finite())?;
            (max, self.unranked_candidates(logits, max, scale)?)
        };
        candidates.retain(|candidate| candidate.1 >= max + min_p.ln());
        // In order of id, a rounding error that swaps two ranks does not change what a seed draws.
        candidates.sort_unstable_by_key(|candidate| candidate.0);
        let weights: Vec<f32> = candidates.iter().map(|candidate| exp((candidate.1 - max) * scale)).collect();
        self.draw(&weights).map(|index| candidates[index].0)
    }

    /// The tokens to draw from when top-k is off.
    fn unranked_candidates(&mut self, logits: &[f32], max: f32, scale: f32) -> Option<Vec<Candidate>> {
        let Sampling { top_p, min_p, .. } = self.settings;
        if min_p > 0.0 {
            let mut candidates = logits::above(logits, (max + min_p.min(1.0).ln()).next_down());
            if top_p < 1.0 {
                keep_nucleus(&mut candidates, max, top_p * logits::mass(logits, max, 1.0));
            }
            return Some(candidates);
        }
        let masses: Vec<f32> = logits.chunks(BLOCK).map(|block| logits::mass(block, max, scale)).collect();
        if top_p >= 1.0 {
            return Some(vec![self.draw_any(logits, &masses, max, scale)?]);
        }
        // A flat distribution has a large nucleus, which is slow to list. A draw from all tokens that lands in it is a
        // fair draw from it, and one that does not shows that it holds only likelier tokens.
        let nucleus = top_p * if scale == 1.0 { masses.iter().sum() } else { logits::mass(logits, max, 1.0) };
        let mut floor = f32::NEG_INFINITY;
        for _ in 0..TRIES {
            let drawn = self.draw_any(logits, &masses, max, scale)?;
            if drawn.1 >= floor && logits::mass_before(logits, max, drawn) < nucleus {
                return Some(vec![drawn]);
            }
            floor = floor.max(drawn.1);
        }
        let mut candidates = logits::above(logits, floor.next_down());
        keep_nucleus(&mut candidates, max, nucleus);
        Some(candidates)
    }

    /// Draws from all tokens: a block by its mass, and then a token in it.
    fn draw_any(&mut self, logits: &[f32], masses: &[f32], max: f32, scale: f32) -> Option<Candidate> {
        let first = self.draw(masses)? * BLOCK;
        let weights: Vec<f32> = logits[first..].iter().take(BLOCK).map(|logit| exp((logit - max) * scale)).collect();
        let token = first + self.draw(&weights)?;
        Some((token as Token, logits[token]))
    }

    fn draw(&mut self, weights: &[f32]) -> Option<usize> {
        let target = self.rng.random::<f64>() * weights.iter().copied().map(f64::from).sum::<f64>();
        let mut sum = 0.0;
        weights.iter().position(|&weight| {
            sum += f64::from(weight);
            sum > target
        })
    }
}

fn weigh(candidates: &[Candidate], max: f32) -> f32 {
    candidates.iter().map(|candidate| f64::from(exp(candidate.1 - max))).sum::<f64>() as f32
}

/// Keeps the fewest likeliest candidates that weigh at least `mass`. Bisecting by selection takes linear time.
fn keep_nucleus(candidates: &mut Vec<Candidate>, max: f32, mut mass: f32) {
    let (mut too_few, mut enough) = (0, candidates.len());
    while enough - too_few > 1 {
        let half = (enough - too_few) / 2;
        let (likelier, ..) = candidates[too_few..enough].select_nth_unstable_by(half, by_rank);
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

#[cfg(test)]
mod tests {
    use super::*;

    fn unfiltered() -> Sampling {
        Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: Some(7), ..Sampling::default() }
    }

    fn greedy() -> Sampling {
        Sampling { temperature: 0.0, ..Sampling::default() }
    }

    fn draws(settings: Sampling, logits: &[f32], count: usize) -> Vec<Token> {
        let (mut sampler, mut logits) = (Sampler::new(settings), logits.to_vec());
        (0..count).map(|_| sampler.sample(&mut logits, &[], &[]).unwrap()).collect()
    }

    #[test]
    fn each_filter_gives_the_distribution_that_it_defines() {
        // Spread over two blocks, and not in order of probability.
        let tokens = [1030, 3, 1099, 500];
        let mut logits = vec![-60.0; 1100];
        for (token, probability) in tokens.into_iter().zip([0.5f32, 0.25, 0.15, 0.1]) {
            logits[token] = probability.ln() + 3.0;
        }
        let cases = [
            (unfiltered(), [0.5, 0.25, 0.15, 0.1]),
            (Sampling { temperature: 0.5, ..unfiltered() }, [0.25, 0.0625, 0.0225, 0.01]),
            (Sampling { top_k: 2, ..unfiltered() }, [0.5, 0.25, 0.0, 0.0]),
            (Sampling { top_p: 0.8, ..unfiltered() }, [0.5, 0.25, 0.15, 0.0]),
            (Sampling { top_p: 0.7, temperature: 2.0, ..unfiltered() }, [0.707, 0.5, 0.0, 0.0]),
            (Sampling { top_p: 0.7, min_p: 0.1, ..unfiltered() }, [0.5, 0.25, 0.0, 0.0]),
            (Sampling { top_p: 0.0, ..unfiltered() }, [1.0, 0.0, 0.0, 0.0]),
            (Sampling { min_p: 0.25, ..unfiltered() }, [0.5, 0.25, 0.15, 0.0]),
            (Sampling { min_p: 1.0, ..unfiltered() }, [1.0, 0.0, 0.0, 0.0]),
            // Top-p is a share of what top-k left, and temperature comes after both.
            (Sampling { top_k: 3, top_p: 0.8, temperature: 2.0, ..unfiltered() }, [0.707, 0.5, 0.0, 0.0]),
        ];
        for (settings, weights) in cases {
            let drawn = draws(settings.clone(), &logits, 1500);
            for (token, weight) in tokens.into_iter().zip(weights) {
                let share = drawn.iter().filter(|&&drawn| drawn as usize == token).count() as f64 / 1500.0;
                let format = weight / weights.iter().sum::<f64>();
                assert!((share - format).abs() < 0.04 && (share == 0.0) == (weight == 0.0), "{settings:?}: {share}");
            }
        }
    }

    #[test]
    fn the_nucleus_is_what_a_sort_gives() {
        let mut rng = StdRng::seed_from_u64(3);
        for _ in 0..200 {
            let mut all: Vec<Candidate> =
                (0..rng.random_range(1..99)).map(|id| (id, rng.random_range(-5.0..0.0))).collect();
            let mass = rng.random::<f32>() * weigh(&all, 0.0);
            let mut kept = all.clone();
            keep_nucleus(&mut kept, 0.0, mass);
            kept.sort_by(by_rank);
            all.sort_by(by_rank);
            assert_eq!(kept, all[..(1..).find(|&count| weigh(&all[..count], 0.0) >= mass).unwrap()]);
        }
    }

    #[test]
    fn the_nucleus_of_equal_tokens_is_the_first_ones() {
        let mut drawn = draws(Sampling { top_p: 0.35, ..unfiltered() }, &[1.0; 10], 200);
        drawn.sort_unstable();
        drawn.dedup();
        assert_eq!(drawn, [0, 1, 2, 3]);
    }

    #[test]
    fn a_seed_repeats_and_another_differs() {
        let seeded = |seed| draws(Sampling { seed, ..Sampling::default() }, &[0.0; 50], 30);
        assert_eq!(seeded(Some(1)), seeded(Some(1)));
        assert_ne!(seeded(Some(1)), seeded(Some(2)));
        assert_ne!(seeded(None), seeded(None));
    }

    #[test]
    fn penalties_look_at_the_latest_tokens() {
        let settings = Sampling {
            repeat_penalty: 2.0,
            presence_penalty: 0.5,
            frequency_penalty: 0.25,
            repeat_last_n: 3,
            ..greedy()
        };
        let mut sampler = Sampler::new(settings);
        let mut adjusted = |history| {
            let mut logits = [4.0, -4.0, 4.0];
            sampler.adjust(&mut logits, history);
            logits
        };
        assert_eq!(adjusted(&[2, 0, 0, 1]), [1.0, -8.75, 4.0]);
        assert_eq!(adjusted(&[2, 0, 0, 1, 2]), [1.25, -8.75, 1.25]);
    }

    #[test]
    fn bias_steers_and_bans_but_leaves_the_logits_alone() {
        let ban = f32::NEG_INFINITY;
        for base in [greedy(), Sampling::default(), unfiltered(), Sampling { top_k: 2, ..unfiltered() }] {
            let sample = |logit_bias| {
                let mut logits = [90.0, 0.0, 1.0];
                let token = Sampler::new(Sampling { logit_bias, ..base.clone() }).sample(&mut logits, &[], &[]);
                assert_eq!(logits, [90.0, 0.0, 1.0]);
                token
            };
            assert_eq!(sample(vec![(1, 100.0), (1, 100.0)]), Some(1));
            assert_eq!(sample(vec![(1, f32::INFINITY)]), Some(1));
            assert_eq!(sample(vec![(0, ban), (1, ban), (1, f32::INFINITY)]), Some(2));
            assert_eq!(sample(vec![(0, ban), (1, ban), (2, ban)]), None);
        }
    }

    #[test]
    fn extreme_temperatures_still_give_a_token() {
        for temperature in [1e-44, 1e-37, 1e38] {
            let settings = Sampling { temperature, logit_bias: vec![(0, f32::NEG_INFINITY)], ..unfiltered() };
            assert_eq!(draws(settings, &[5.0, 1.0], 20), [1; 20]);
        }
    }
}
