//! Each sampler gives the distribution that it defines.

use candor_models::Token;
use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::engine::filters::{keep_nucleus, weigh};
use crate::engine::logits::{Candidate, by_rank};
use crate::engine::sampler::Sampler;
use crate::engine::{SamplerKind, Sampling};

fn unfiltered() -> Sampling {
    Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: Some(7), ..Sampling::default() }
}

fn in_order(letters: &str) -> Sampling {
    Sampling { order: SamplerKind::order_of_letters(letters).unwrap(), ..unfiltered() }
}

fn greedy() -> Sampling {
    Sampling { temperature: 0.0, ..Sampling::default() }
}

fn draws(settings: Sampling, logits: &[f32], count: usize) -> Vec<Token> {
    let (mut sampler, mut logits) = (Sampler::new(settings), logits.to_vec());
    (0..count).map(|_| sampler.sample(&mut logits, &[], &[], &|_| &[]).unwrap()).collect()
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
        (Sampling { typical_p: 0.3, ..unfiltered() }, [0.5, 0.25, 0.0, 0.0]),
        (Sampling { typical_p: 0.2, ..unfiltered() }, [0.0, 0.25, 0.0, 0.0]),
        (Sampling { top_n_sigma: 0.25, ..unfiltered() }, [0.5, 0.25, 0.0, 0.0]),
        (Sampling { xtc_probability: 1.0, xtc_threshold: 0.2, ..unfiltered() }, [0.0, 0.25, 0.15, 0.1]),
        (Sampling { xtc_probability: 0.5, xtc_threshold: 0.12, ..unfiltered() }, [0.25, 0.125, 0.375, 0.25]),
        (Sampling { min_p: 0.2, temperature: 0.5, ..in_order("tm") }, [0.25, 0.0625, 0.0, 0.0]),
        (Sampling { top_k: 3, top_p: 0.8, ..in_order("pk") }, [0.5, 0.25, 0.15, 0.0]),
        (Sampling { top_k: 1, temperature: 0.5, ..in_order("t") }, [0.25, 0.0625, 0.0225, 0.01]),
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
    let settings =
        Sampling { repeat_penalty: 2.0, presence_penalty: 0.5, frequency_penalty: 0.25, repeat_last_n: 3, ..greedy() };
    let mut sampler = Sampler::new(settings);
    let mut adjusted = |history| {
        let mut logits = [4.0, -4.0, 4.0];
        sampler.adjust(&mut logits, history, &|_| &[]);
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
            let token = Sampler::new(Sampling { logit_bias, ..base.clone() }).sample(&mut logits, &[], &[], &|_| &[]);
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
