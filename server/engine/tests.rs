//! The scheduler, the cache and the replies together, on the simulated model.

use candor_kernels::{Limits, PAGE_TOKENS};
use candor_models::{PagePolicy, Token};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::scheduler::{Commit, Phase, Scheduler, Sequence};
use super::simulation::{END, ERROR, NAN, Outcome, PANIC, Simulation, job};
use super::stats::PageCounts;
use super::{CacheScope, Engine, Event, FinishReason, Job, PoolSizes};

const FULL: &[PagePolicy] = &[PagePolicy::of_tokens(None)];
const MIXED: &[PagePolicy] = &[PagePolicy::of_tokens(None), PagePolicy::of_tokens(Some(100))];
const POOLED: &[PagePolicy] = &[
    PagePolicy { window: None, stride: 1, rewinds: false },
    PagePolicy { window: None, stride: 4, rewinds: false },
    PagePolicy { window: Some(128), stride: 1, rewinds: false },
];

fn text(seed: u64, length: usize) -> Vec<Token> {
    let mut rng = StdRng::seed_from_u64(seed);
    (0..length).map(|_| rng.random_range(0..END)).collect()
}

/// Random jobs that branch from earlier prompts and replies arrive, and some leave, while pages are scarce.
fn check_random_traffic(seed: u64, windows: &[PagePolicy]) {
    let mut rng = StdRng::seed_from_u64(seed);
    let window: usize = rng.random_range(40..600);
    let limits = Limits {
        batch_tokens: *[7, 48, 512].choose(&mut rng).unwrap(),
        logit_rows: 5,
        sequences: rng.random_range(1..6),
    };
    let pages = window.div_ceil(PAGE_TOKENS) + [0, 0, 3, 40].choose(&mut rng).unwrap();
    let mut pool_sizes = PoolSizes::new(pages, windows.iter().copied(), limits);
    if rng.random_bool(0.4) {
        pool_sizes.groups.iter_mut().for_each(|group| group.pages = group.demand(window));
    }
    let mut busy = Simulation::with(&pool_sizes, limits);
    let (mut known, mut expected) = (vec![Vec::new()], Vec::new());
    for _ in 0..14 {
        let mut prompt: Vec<Token> = known.choose(&mut rng).unwrap().clone();
        let (cut, added) = (*[0, 2, 50, 400].choose(&mut rng).unwrap(), *[1, 3, 40, 400].choose(&mut rng).unwrap());
        prompt.truncate(prompt.len().saturating_sub(rng.random_range(0..=cut)));
        prompt.extend(text(rng.random(), rng.random_range(usize::from(prompt.is_empty())..=added)));
        prompt.truncate(window - 1);
        let job = Job {
            window,
            score_prompt: rng.random_bool(0.1),
            scope: rng.random_bool(0.9).then(|| CacheScope::of(rng.random_bool(0.2))),
            stream: rng.random(),
            ..job(&prompt, *[0, 1, 9, 40, 200].choose(&mut rng).unwrap())
        };
        let alone = Simulation::new(window, windows, 1).complete(Job { scope: None, ..job.clone() });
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
    for (events, alone) in expected {
        let found = Outcome::read(events);
        assert_eq!((found.text, found.scores, found.finish), (alone.text, alone.scores, alone.finish), "seed {seed}");
    }
}

#[test]
fn traffic_changes_no_result_with_full_attention() {
    (0..25).for_each(|seed| check_random_traffic(seed, FULL));
}

#[test]
fn traffic_changes_no_result_with_sliding_groups() {
    let models: [&[Option<usize>]; 5] =
        [&[None, Some(100)], &[Some(32), None], &[Some(33)], &[Some(1), None, Some(150)], &[None, Some(5000)]];
    let models = models.map(|windows| windows.iter().copied().map(PagePolicy::of_tokens).collect::<Vec<_>>());
    (0..50).for_each(|seed| check_random_traffic(seed, &models[seed as usize % models.len()]));
}

#[test]
fn traffic_changes_no_result_with_pooled_groups() {
    (0..40).for_each(|seed| check_random_traffic(seed, &POOLED[seed as usize % 2..]));
}

#[test]
fn pages_that_cannot_be_rewound_are_reused_whole() {
    let mut engine = Simulation::new(1024, POOLED, 1);
    let [first, second] = [(); 2].map(|()| engine.complete(job(&text(1, 1001), 1)));
    assert_eq!((second.stats.cached_tokens, second.scores), (992, first.scores));
}

#[test]
fn a_repeated_prompt_recomputes_one_token_even_in_a_full_pool() {
    for (windows, length) in [(FULL, 4096), (FULL, 4127), (MIXED, 4096), (MIXED, 4097)] {
        let mut engine = Simulation::new(4128, windows, 4);
        let first = engine.complete(job(&text(1, length), 1));
        let second = engine.complete(job(&text(1, length), 1));
        assert_eq!((first.stats.cached_tokens, second.stats.cached_tokens), (0, length - 1));
        assert_eq!((engine.computed_tokens(), second.scores), (length + 1, first.scores));
    }
}

#[test]
fn a_growing_chat_keeps_hitting_despite_side_requests_and_edited_endings() {
    for (windows, parallel) in [(FULL, 1), (MIXED, 1), (MIXED, 4)] {
        let mut engine = Simulation::new(6144, windows, parallel);
        let (mut prompt, mut known) = (text(0, 600), 0);
        for turn in 1..13 {
            let outcome = engine.complete(job(&prompt, 300));
            assert!(outcome.stats.cached_tokens >= known, "turn {turn}: {:?} of {known}", outcome.stats);
            match turn % 3 {
                0 => prompt.extend(&outcome.tokens[..299]),
                1 => prompt.extend(&outcome.tokens[..200]),
                _ => prompt.truncate(prompt.len() - 20),
            }
            known = prompt.len();
            prompt.extend(text(turn, 70));
            engine.complete(job(&text(100 + turn, 1500), 20));
        }
    }
}

/// One loop follows another, as after a compaction, and each reply comes back rewritten from its first token.
#[test]
fn a_tool_loop_outlasts_many_side_requests_in_a_sliding_group() {
    let mut engine = Simulation::new(32768, MIXED, 1);
    for session in [1000, 2000, 3000, 4000] {
        let mut prompt = text(session, 2000);
        for turn in 1..6 {
            let cached = engine.complete(job(&prompt, 200)).stats.cached_tokens;
            assert!(turn < 3 || cached >= prompt.len() - 300, "turn {turn} of {session}: {cached}");
            prompt.extend(text(session + turn, 300));
            (0..6).for_each(|side| _ = engine.complete(job(&text(session + 10 * turn + side, 600), 5)));
        }
    }
}

#[test]
fn a_sliding_group_learns_where_prompts_fork() {
    let mut engine = Simulation::new(16384, MIXED, 1);
    let cached = [1, 2, 3, 4].map(|user| {
        let prompt = [text(0, 1000), vec![user], text(user.into(), 2500)].concat();
        engine.complete(job(&prompt, 1)).stats.cached_tokens
    });
    assert_eq!(cached[2..], [1000, 1000]);
}

#[test]
fn concurrent_jobs_share_one_prefill_and_its_pages() {
    for windows in [FULL, MIXED] {
        let mut engine = Simulation::new(2600, windows, 4);
        let choices = [(); 4].map(|()| engine.submit(job(&text(1, 2000), 10)));
        engine.drain();
        assert_eq!(choices.map(|events| Outcome::read(events).stats.cached_tokens), [0, 1999, 1999, 1999]);
        assert!(engine.passes().iter().any(|chunks| chunks.len() == 4));
    }
}

#[test]
fn scopes_share_nothing_and_never_wait_for_each_other() {
    let mut engine = Simulation::new(4096, MIXED, 4);
    let of = |owner: u8, length| Job { scope: Some(CacheScope::of(owner)), ..job(&text(1, length), 1) };
    let _together = [1, 2].map(|owner| engine.submit(of(owner, 200)));
    engine.drain();
    assert_eq!((engine.passes()[0].len(), engine.computed_tokens()), (2, 400));
    let cached = [(3, 5), (4, 200), (1, 200), (3, 200)].map(|(owner, length)| engine.complete(of(owner, length)));
    assert_eq!(cached.map(|outcome| outcome.stats.cached_tokens), [0, 0, 199, 5]);
}

#[test]
fn a_long_prefill_does_not_freeze_a_stream() {
    let mut engine = Simulation::new(8192, FULL, 4);
    let _stream = engine.submit(job(&[1], 11));
    engine.step();
    let _long = engine.submit(job(&text(1, 2000), 1));
    engine.drain();
    for (step, chunks) in engine.passes()[1..11].iter().enumerate() {
        assert_eq!(chunks, &[(step + 1, 1), (step * 64, 64)]);
    }
    assert_eq!(engine.passes()[11], [(640, 512)]);
}

#[test]
fn short_prompts_pass_a_long_one_without_starving_it() {
    let mut engine = Simulation::new(8192, FULL, 4);
    let long = engine.submit(job(&text(0, 2048), 1));
    let short: Vec<_> = (1..60).map(|seed| engine.submit(job(&text(seed, 200), 1))).collect();
    engine.step();
    assert!(!short[0].is_empty() && long.is_empty());
    (0..19).for_each(|_| engine.step());
    assert!(!long.is_empty() && short[58].is_empty());
}

#[test]
fn a_busy_pool_preempts_without_thrashing() {
    for windows in [FULL, MIXED] {
        let mut engine = Simulation::new(1536, windows, 4);
        let jobs = [0, 1, 2, 3, 4, 5].map(|token| engine.submit(job(&[token; 400], 600)));
        engine.drain();
        assert_eq!(jobs.map(|events| Outcome::read(events).tokens.len()), [600; 6]);
        let recomputed = engine.computed_tokens() - 6 * 999;
        assert!((1..6 * 999).contains(&recomputed), "{recomputed}");
    }
}

#[test]
fn a_dropped_receiver_stops_the_work_whether_queued_or_prefilling() {
    let mut engine = Simulation::new(4096, FULL, 1);
    let jobs = [1, 2].map(|seed| engine.submit(job(&text(seed, 3000), 100)));
    engine.step();
    drop(jobs);
    engine.drain();
    assert_eq!(engine.computed_tokens(), 512);
    assert_eq!(engine.complete(job(&text(1, 3000), 1)).stats.cached_tokens, 512);
}

#[test]
fn each_way_to_finish_is_reported() {
    let mut engine = Simulation::new(512, FULL, 1);
    let free = engine.complete(job(&[1, 2], 200));
    assert_eq!((free.finish, free.text.len()), (Some(FinishReason::MaxTokens), 200));
    assert!(free.tokens.iter().all(|&token| token < END), "neither the end token nor padding is drawn");

    let cut = engine.complete(Job { window: 10, ..job(&[1, 2], 200) });
    assert_eq!((cut.finish, &cut.text[..]), (Some(FinishReason::Window), &free.text[..8]));

    let stop = &free.text[50..54];
    let stopped = engine.complete(Job { stop: vec![stop.into()], ..job(&[1, 2], 200) });
    assert_eq!(stopped.finish, Some(FinishReason::StopString(stop.into())));
    assert_eq!(stopped.text, free.text[..free.text.find(stop).unwrap()]);

    let ended = engine.complete(Job { ignore_eos: false, ..job(&[1, 2], 200) });
    assert_eq!((ended.finish, ended.tokens.last()), (Some(FinishReason::EndToken), Some(&END)));
    assert_eq!(ended.text.len(), ended.tokens.len() - 1);
}

#[test]
fn nothing_ends_a_reply_before_its_least_length() {
    let mut engine = Simulation::new(512, FULL, 1);
    let free = engine.complete(job(&[1, 2], 200));
    let ended = engine.complete(Job { ignore_eos: false, min_tokens: 100, ..job(&[1, 2], 200) });
    assert_eq!((ended.finish, &ended.text[..100]), (Some(FinishReason::EndToken), &free.text[..100]));

    let stopped = engine.complete(Job { stop: vec!["a".into()], min_tokens: 100, ..job(&[1, 2], 200) });
    assert!(free.text[..100].contains('a'));
    assert_eq!(stopped.text, free.text[..100 + free.text[100..].find('a').unwrap()]);
}

#[test]
fn the_stats_follow_jobs_and_their_pages() {
    let mut engine = Simulation::new(512, FULL, 1);
    let stats = engine.0.stats.clone();
    let _jobs = [1, 2].map(|seed| engine.submit(job(&text(seed, 70), 3)));
    (0..2).for_each(|_| engine.step());
    let busy = stats.lock().unwrap().clone();
    assert_eq!((busy.running, busy.waiting, busy.pages), (vec![70], 1, PageCounts { total: 16, in_use: 3, cached: 0 }));
    engine.drain();
    let idle = stats.lock().unwrap().clone();
    assert_eq!((idle.running.len(), idle.waiting, idle.pages), (0, 0, PageCounts { total: 16, in_use: 0, cached: 6 }));
    assert_eq!((idle.steps, idle.prefilled, idle.decoded), (6, 140, 4));
}

#[test]
fn scoring_a_reply_as_a_prompt_gives_the_scores_that_it_was_generated_with() {
    let mut engine = Simulation::new(1024, MIXED, 1);
    let generated = engine.complete(job(&[3], 700));
    let echoed = engine.complete(Job { score_prompt: true, ..job(&[&[3], &generated.tokens[..]].concat(), 0) });
    assert_eq!((echoed.scores, echoed.tokens.len()), (generated.scores, 0));
}

#[test]
fn non_finite_logits_fail_only_their_own_job() {
    let mut engine = Simulation::new(512, FULL, 2);
    let mut bad = engine.submit(job(&[1, NAN], 5));
    assert_eq!(engine.complete(job(&[1, 2], 5)).tokens.len(), 5);
    assert!(matches!(bad.try_recv(), Ok(Event::Failed(message)) if message.contains("not finite")));
    assert_eq!(engine.complete(job(&[1, 3], 1)).stats.cached_tokens, 1);
}

#[test]
fn what_gave_non_finite_logits_is_not_cached() {
    let mut engine = Simulation::new(512, FULL, 1);
    let _bad = engine.submit(job(&[&text(1, 40)[..], &[NAN]].concat(), 5));
    engine.drain();
    assert_eq!(engine.complete(job(&text(1, 40), 1)).stats.cached_tokens, 0);
}

#[test]
fn a_commit_keeps_any_number_of_positions_and_tokens() {
    let limits = Limits { batch_tokens: 512, logit_rows: 5, sequences: 1 };
    let mut scheduler = Scheduler::new(&PoolSizes::new(8, MIXED.iter().copied(), limits), limits);
    let scope = Some(CacheScope::default());
    scheduler.add(Sequence { tokens: text(1, 70), next_output: 69, max_len: 200, scope, generation: () });
    for (phase, positions, kept, accepted) in [
        (Phase::Prefill, 0..70, 10, 0),
        (Phase::Prefill, 10..70, 60, 3),
        (Phase::Decode, 70..73, 1, 0),
        (Phase::Decode, 71..73, 2, 40),
        (Phase::Decode, 73..113, 40, 1),
        (Phase::Decode, 113..114, 0, 0),
    ] {
        let step = scheduler.schedule();
        let [chunk] = &step.chunks[..] else { panic!("{step:?}") };
        assert_eq!((chunk.phase, &chunk.positions), (phase, &positions));
        scheduler.commit(chunk, Commit { kept, accepted: text(2, accepted) });
        scheduler.audit();
    }
}

#[test]
fn a_fault_fails_every_job_and_the_health_check() {
    for (token, cause) in [(ERROR, "the device is lost"), (PANIC, "an internal error")] {
        let engine = Engine::spawn(Simulation::new(512, FULL, 1).0).unwrap();
        assert!(matches!(engine.submit(job(&[1], 0)).blocking_recv(), Some(Event::Done { .. })));
        assert!(engine.is_healthy());
        let queued = [token, 1].map(|token| engine.submit(job(&[token], 1)));
        for mut events in queued.into_iter().chain(std::iter::once_with(|| engine.submit(job(&[2], 1)))) {
            assert!(matches!(events.blocking_recv(), Some(Event::Failed(message)) if message.contains(cause)));
            assert!(!engine.is_healthy());
        }
    }
}
