//! The scheduler, the cache and the replies together, on the simulated model.

use candor_models::{PagePolicy, Token};
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::scheduler::{Scheduler, Sequence};
use super::simulation::{END, ERROR, NAN, Outcome, PANIC, Simulation, ample, job, limits, sent};
use super::stats::PageCounts;
use super::step::Phase;
use super::{CacheScope, Engine, Event, FinishReason, Job, PoolSizes};
use crate::allowance::Allowance;

mod recurrent;
mod sampler;
mod speculation;
mod traffic;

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
    let limits = limits(4);
    for beside in [64, 256] {
        let mut engine = Simulation::with(&PoolSizes::new(256, FULL.iter().copied(), limits), limits, beside);
        let _stream = engine.submit(job(&[1], 11));
        engine.step();
        let _long = engine.submit(job(&text(1, 4000), 1));
        engine.drain();
        for (step, chunks) in engine.passes()[1..11].iter().enumerate() {
            assert_eq!(chunks, &[(step + 1, 1), (step * beside, beside)]);
        }
        assert_eq!(engine.passes()[11], [(10 * beside, 512)]);
    }
}

#[test]
fn short_prompts_pass_a_long_one_without_starving_it() {
    let mut engine = Simulation::new(8192, FULL, 4);
    let mut long = engine.submit(job(&text(0, 2048), 1));
    let mut short: Vec<_> = (1..60).map(|seed| engine.submit(job(&text(seed, 200), 1))).collect();
    engine.step();
    assert!(!sent(&mut short[0]).is_empty() && sent(&mut long).is_empty());
    (0..19).for_each(|_| _ = engine.step());
    assert!(!sent(&mut long).is_empty() && sent(&mut short[58]).is_empty());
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
    (0..2).for_each(|_| _ = engine.step());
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
    assert!(matches!(&sent(&mut bad)[..], [(0, Event::Failed(message))] if message.contains("not finite")));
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
    let limits = limits(1);
    let mut scheduler = Scheduler::new(&PoolSizes::new(8, MIXED.iter().copied(), limits), limits, 64);
    let scope = Some(CacheScope::default());
    let (tokens, branches) = (text(1, 70), Vec::new());
    scheduler.add(vec![Sequence {
        tokens,
        branches,
        next_output: 69,
        max_len: 200,
        scope,
        is_paused: false,
        generation: (),
    }]);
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
        scheduler.sequence(chunk).tokens.extend(text(2, accepted));
        scheduler.commit(chunk, kept);
        scheduler.audit();
    }
}

#[test]
fn many_choices_give_way_to_a_later_request() {
    let mut engine = Simulation::new(4096, MIXED, 4);
    let alone = engine.complete(job(&[1], 100));
    let mut many = engine.submit_all(vec![job(&[1], 100); 12], ample());
    (0..5).for_each(|_| _ = engine.step());
    assert_eq!(engine.passes().last().unwrap().len(), 4);
    let later = engine.submit(job(&[2], 1));
    engine.step();
    assert_eq!(sent(&mut { later }).len(), 2);
    engine.drain();
    assert!(Outcome::of_each::<12>(sent(&mut many)).iter().all(|choice| choice.scores == alone.scores));
}

#[test]
fn requests_take_turns_at_a_single_slot() {
    let mut engine = Simulation::new(512, FULL, 1);
    let _both =
        [3, 5].map(|length| engine.submit_all(vec![Job { scope: None, ..job(&text(1, length), 1) }; 3], ample()));
    engine.drain();
    assert_eq!(Vec::from_iter(engine.passes().iter().map(|chunks| chunks[0].1)), [3, 5, 3, 5, 3, 5]);
}

#[test]
fn a_stream_that_is_not_read_pauses_and_gives_up_its_slot() {
    let mut engine = Simulation::new(2048, MIXED, 1);
    let alone = engine.complete(job(&[1], 1500));
    let mut slow = engine.submit(Job { stream: true, ..job(&[1], 1500) });
    engine.drain();
    assert_eq!(engine.complete(job(&text(1, 2000), 5)).tokens.len(), 5);
    let mut events = sent(&mut slow);
    assert!((100..1000).contains(&events.len()), "{}", events.len());
    while !engine.0.scheduler.is_idle() {
        engine.drain();
        events.extend(sent(&mut slow));
    }
    assert_eq!(Outcome::of_each::<1>(events)[0].scores, alone.scores);
}

#[test]
fn a_reply_waits_for_memory_that_others_hold_and_ends_at_its_own_limit() {
    let (mut engine, allowance) = (Simulation::new(4096, FULL, 1), Allowance::new(1 << 20));
    let mut others = [(); 2].map(|()| allowance.holding());
    assert!(others[0].try_resize(448 << 10) && others[1].try_resize(512 << 10));
    let events = engine.submit_all(vec![Job { logprobs: Some(5), ..job(&[1], 4000) }], allowance.holding());
    engine.drain();
    assert!(engine.computed_tokens() < 100 && !engine.0.scheduler.is_idle());
    drop(others);
    engine.drain();
    let outcome = Outcome::read(events);
    assert_eq!(outcome.finish, Some(FinishReason::Memory));
    assert!((430..600).contains(&outcome.tokens.len()), "{}", outcome.tokens.len());
    assert!(allowance.holding().try_resize_shared(448 << 10), "all has been given back");
}

/// Requests with several choices are read by fits and starts, in little memory and few pages.
#[test]
fn pauses_and_turns_change_no_result() {
    for seed in 0..12 {
        let mut rng = StdRng::seed_from_u64(seed);
        let (windows, allowance) = ([FULL, MIXED, POOLED][seed as usize % 3], Allowance::new(900 << 10));
        let mut busy = Simulation::new(640, windows, rng.random_range(1..6));
        let mut requests = Vec::from_iter((0..5).map(|_| {
            let prompt = [text(0, rng.random_range(0..99)), text(rng.random(), rng.random_range(1..99))].concat();
            let job = Job { stream: rng.random(), ..job(&prompt, rng.random_range(0..300)) };
            let alone = Simulation::new(640, windows, 1).complete(job.clone());
            (Some(busy.submit_all(vec![job; 3], allowance.holding())), Vec::new(), alone)
        }));
        for _ in 0..5000 {
            let (events, seen, _) = &mut requests[rng.random_range(0..5)];
            seen.extend(events.iter_mut().flat_map(sent));
            events.take_if(|_| seen.iter().filter(|(_, event)| matches!(event, Event::Done { .. })).count() == 3);
            _ = (0..rng.random_range(0..600)).take_while(|_| busy.step()).count();
        }
        for (_, seen, alone) in requests {
            assert!(Outcome::of_each::<3>(seen).iter().all(|choice| choice.scores == alone.scores), "seed {seed}");
        }
    }
}

#[tokio::test]
async fn a_fault_fails_every_job_and_the_health_check() {
    for (token, cause) in [(ERROR, "the device is lost"), (PANIC, "an internal error")] {
        let engine = Engine::spawn(Simulation::new(512, FULL, 1).0).unwrap();
        let submit = |token, max_tokens| engine.submit(vec![job(&[token], max_tokens)], ample());
        assert!(matches!(submit(1, 0).next().await, Some((0, Event::Done { .. }))));
        assert!(engine.is_healthy());
        for mut events in [submit(token, 1), submit(1, 1)].into_iter().chain(std::iter::once_with(|| submit(2, 1))) {
            assert!(matches!(events.next().await, Some((0, Event::Failed(message))) if message.contains(cause)));
            assert!(!engine.is_healthy());
        }
        assert!(engine.stopped().await.contains(cause));
    }
}
