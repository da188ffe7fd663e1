//! Whatever else the engine is doing, a job's reply is the one that it gets alone and without drafts.

use candor_kernels::{Limits, PAGE_TOKENS};
use candor_models::{PagePolicy, Token};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::speculation::Drafting;
use super::{FULL, MIXED, POOLED, text};
use crate::engine::simulation::{Outcome, PLAIN, Simulation, job};
use crate::engine::{Branch, CacheScope, Job, PoolSizes};

/// Runs each seed's traffic without drafts, and with one of the ways of drafting. `model` gives its groups and snapshots.
fn check_random_traffic<'a>(seeds: usize, model: impl Fn(usize) -> (&'a [PagePolicy], usize)) {
    let mut drafts = [[0; 2]; Drafting::ALL.len()];
    for seed in 0..seeds {
        let ((groups, snapshots), way) = (model(seed), seed / 3 % Drafting::ALL.len());
        assert_eq!(check_with(seed as u64, groups, snapshots, Drafting::Off), [0, 0]);
        let [accepted, rejected] = check_with(seed as u64, groups, snapshots, Drafting::ALL[way]);
        drafts[way] = [drafts[way][0] + accepted, drafts[way][1] + rejected];
    }
    assert!(drafts.as_flattened().iter().all(|count| *count > 0), "{drafts:?}");
}

/// Random jobs that branch from earlier prompts and replies arrive, and some leave, while pages are scarce. Gives the
/// drafts that were accepted, and the others.
fn check_with(seed: u64, windows: &[PagePolicy], snapshots: usize, drafting: Drafting) -> [usize; 2] {
    let mut rng = StdRng::seed_from_u64(seed);
    let window: usize = rng.random_range(40..600);
    let limits = Limits {
        batch_tokens: *[7, 48, 512].choose(&mut rng).unwrap(),
        logit_rows: 5,
        sequences: rng.random_range(1..6),
        snapshots,
        draft_tokens: 0,
    };
    let pages = window.div_ceil(PAGE_TOKENS) + [0, 0, 3, 40].choose(&mut rng).unwrap();
    let mut pool_sizes = PoolSizes::new(pages, windows.iter().copied(), limits);
    if rng.random_bool(0.4) {
        pool_sizes.groups.iter_mut().for_each(|group| group.pages = group.demand(window));
    }
    let mut busy = drafting.engine(&pool_sizes, limits, [64, 64, 512][seed as usize % 3], PLAIN);
    let (mut known, mut expected) = (vec![Vec::new()], Vec::new());
    for _ in 0..14 {
        let mut prompt: Vec<Token> = known.choose(&mut rng).unwrap().clone();
        let (cut, added) = (*[0, 2, 50, 400].choose(&mut rng).unwrap(), *[1, 3, 40, 400].choose(&mut rng).unwrap());
        prompt.truncate(prompt.len().saturating_sub(rng.random_range(0..=cut)));
        prompt.extend(text(rng.random(), rng.random_range(usize::from(prompt.is_empty())..=added)));
        prompt.truncate(window - 1);
        let kinds = [Branch::Opening, Branch::Question, Branch::Turn].into_iter().take(snapshots);
        let mut branches: Vec<_> = kinds.map(|kind| (rng.random_range(0..prompt.len()), kind)).collect();
        branches.sort_unstable();
        let job = Job {
            branches,
            window,
            score_prompt: rng.random_bool(0.1),
            scope: rng.random_bool(0.9).then(|| CacheScope::of(rng.random_bool(0.2))),
            stream: rng.random(),
            ..job(&prompt, *[0, 1, 9, 40, 200].choose(&mut rng).unwrap())
        };
        let alone =
            Simulation::with_snapshots(window, windows, 1, snapshots).complete(Job { scope: None, ..job.clone() });
        known.push([&prompt[..], &alone.tokens].concat());
        expected.push((busy.submit(job), alone));
        for _ in 0..*[0, 0, 1, 5, 60].choose(&mut rng).unwrap() {
            busy.step();
        }
        if rng.random_bool(0.15) {
            expected.swap_remove(rng.random_range(0..expected.len()));
        }
    }
    busy.drain();
    let (mut drafts, mut accepted) = (0, 0);
    for (events, alone) in expected {
        let found = Outcome::read(events);
        (drafts, accepted) = (drafts + found.stats.drafts, accepted + found.stats.accepted_drafts);
        assert_eq!((found.text, found.scores, found.finish), (alone.text, alone.scores, alone.finish), "seed {seed}");
    }
    [accepted, drafts - accepted]
}

#[test]
fn traffic_changes_no_result_with_full_attention() {
    check_random_traffic(25, |_| (FULL, 0));
}

#[test]
fn traffic_changes_no_result_with_sliding_groups() {
    let models: [&[Option<usize>]; 5] =
        [&[None, Some(100)], &[Some(32), None], &[Some(33)], &[Some(1), None, Some(150)], &[None, Some(5000)]];
    let models = models.map(|windows| windows.iter().copied().map(PagePolicy::of_tokens).collect::<Vec<_>>());
    check_random_traffic(50, |seed| (&models[seed % models.len()], 0));
}

#[test]
fn traffic_changes_no_result_with_pooled_groups() {
    check_random_traffic(40, |seed| (&POOLED[seed % 2..], 0));
}

#[test]
fn traffic_changes_no_result_with_recurrent_state() {
    check_random_traffic(120, |seed| ([FULL, FULL, MIXED, &[], POOLED][seed % 5], [1, 2, 4, 30][seed % 4]));
}
