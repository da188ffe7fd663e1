//! Chooses the next token from a row of logits, without ever sorting the vocabulary.

use std::collections::HashMap;

use candor_models::Token;
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::dry::{self, Pieces};
use super::filters::{self, keep_nucleus, weigh};
use super::logits::{self, Candidate, exp};
use super::sampling::SamplerKind::{self, Dry, MinP, Penalties, Temperature, TopK, TopNSigma, TopP, Typical, Xtc};
use super::sampling::Sampling;

const BLOCK: usize = 1024;
/// How many draws may miss the nucleus before it is listed.
const TRIES: usize = 6;

#[derive(Clone, Copy)]
struct Penalty {
    factor: f32,
    amount: f32,
}

impl Penalty {
    fn applied(self, logit: f32) -> f32 {
        let damped = if logit > 0.0 { logit / self.factor } else { logit * self.factor };
        (damped - self.amount).clamp(f32::MIN, f32::MAX)
    }
}

pub(super) struct Sampler {
    /// A sampler that is not in their order is off.
    settings: Sampling,
    /// The samplers that have an effect. So many of them at the start only change some logits.
    active: Vec<SamplerKind>,
    leading: usize,
    rng: StdRng,
    /// How often each token occurs among the last `repeat_last_n` of the first `counted`.
    counts: HashMap<Token, u32>,
    counted: usize,
}

impl Sampler {
    pub fn new(mut settings: Sampling) -> Self {
        let (rng, active) = (StdRng::seed_from_u64(settings.seed.unwrap_or_else(rand::random)), settings.active());
        for (kind, setting, off) in [
            (Temperature, &mut settings.temperature, 1.0),
            (TopP, &mut settings.top_p, 1.0),
            (MinP, &mut settings.min_p, 0.0),
        ] {
            *setting = if active.contains(&kind) { *setting } else { off };
        }
        settings.top_k *= usize::from(active.contains(&TopK));
        let leading = active.iter().take_while(|kind| matches!(kind, Penalties | Dry)).count();
        Self { settings, active, leading, rng, counts: HashMap::new(), counted: 0 }
    }

    /// The token to follow `history`, or none if all are banned. `logits` are finite, and are left as they were.
    pub fn sample(&mut self, logits: &mut [f32], history: &[Token], banned: &[Token], piece: Pieces) -> Option<Token> {
        let mut originals = self.adjust(logits, history, piece);
        for &token in banned {
            if let Some(logit) = logits.get_mut(token as usize) {
                originals.push((token, std::mem::replace(logit, f32::NEG_INFINITY)));
            }
        }
        let rest = &self.active[self.leading..];
        let token = match rest.is_sorted() && rest.iter().all(|kind| matches!(kind, TopK | TopP | MinP | Temperature)) {
            true => self.choose(logits),
            false => self.choose_step_by_step(logits, history, piece),
        };
        for (token, logit) in originals.into_iter().rev() {
            logits[token as usize] = logit;
        }
        token
    }

    /// Applies the leading penalties and the bias, and returns what it overwrote.
    pub(super) fn adjust(&mut self, logits: &mut [f32], history: &[Token], piece: Pieces) -> Vec<Candidate> {
        let mut originals = Vec::new();
        let mut change = |token: Token, to: &dyn Fn(f32) -> f32| {
            if let Some(logit) = logits.get_mut(token as usize).filter(|logit| logit.is_finite()) {
                originals.push((token, *logit));
                *logit = to(*logit).min(f32::MAX);
            }
        };
        for index in 0..self.leading {
            for (token, penalty) in self.penalties(self.active[index], history, piece) {
                change(token, &|logit| penalty.applied(logit));
            }
        }
        for &(token, bias) in &self.settings.logit_bias {
            change(token, &|logit| logit + bias.min(f32::MAX));
        }
        originals
    }

    fn penalties(&mut self, kind: SamplerKind, history: &[Token], piece: Pieces) -> Vec<(Token, Penalty)> {
        if kind == Dry {
            let amounts = dry::penalties(&self.settings, history, piece).into_iter();
            return amounts.map(|(token, amount)| (token, Penalty { factor: 1.0, amount })).collect();
        }
        self.count(history);
        let Sampling { repeat_penalty: factor, presence_penalty, frequency_penalty, .. } = self.settings;
        let penalty = |count: u32| Penalty { factor, amount: presence_penalty + frequency_penalty * count as f32 };
        self.counts.iter().map(|(&token, &count)| (token, penalty(count))).collect()
    }

    /// For any samplers in any order. It lists every token, unless top-k comes first.
    fn choose_step_by_step(&mut self, logits: &[f32], history: &[Token], piece: Pieces) -> Option<Token> {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.settings;
        let mut candidates = match self.active[self.leading] {
            TopK => logits::top(logits, top_k.min(logits.len())),
            _ => logits::above(logits, f32::NEG_INFINITY),
        };
        for index in self.leading..self.active.len() {
            let (max, list) = (Some(filters::highest(&candidates)).filter(|max| max.is_finite())?, &mut candidates);
            match self.active[index] {
                kind @ (Penalties | Dry) => {
                    let penalties: HashMap<_, _> = self.penalties(kind, history, piece).into_iter().collect();
                    list.iter_mut().for_each(|(token, logit)| {
                        *logit = penalties.get(token).map_or(*logit, |penalty| penalty.applied(*logit))
                    });
                }
                TopNSigma => filters::top_n_sigma(list, self.settings.top_n_sigma),
                TopK => filters::top_k(list, top_k),
                Typical => filters::typical(list, self.settings.typical_p),
                TopP => keep_nucleus(list, max, top_p * weigh(list, max)),
                MinP => list.retain(|candidate| candidate.1 >= max + min_p.ln()),
                Xtc if self.rng.random::<f32>() >= self.settings.xtc_probability => {}
                Xtc => filters::exclude_top_choices(list, self.settings.xtc_threshold),
                Temperature if temperature < f32::MIN_POSITIVE => filters::top_k(list, 1),
                Temperature => {
                    list.iter_mut().for_each(|(_, logit)| *logit = ((*logit - max) / temperature).max(f32::MIN))
                }
            }
        }
        self.draw_among(candidates, 1.0)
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

    /// For top-k, top-p, min-p and temperature, in that order.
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
        self.draw_among(candidates, scale)
    }

    fn draw_among(&mut self, mut candidates: Vec<Candidate>, scale: f32) -> Option<Token> {
        let max = filters::highest(&candidates);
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
