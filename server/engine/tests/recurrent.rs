//! Where snapshots of recurrent state are taken, and which of them last.

use candor_models::Token;

use super::{FULL, text};
use crate::engine::scheduler::{Scheduler, Sequence};
use crate::engine::simulation::{NAN, Outcome, Simulation, ample, job, limits, sent};
use crate::engine::{Branch, CacheScope, Job, PoolSizes};

const OPENING: usize = 1000;
/// The tokens with which a template starts the model's turn.
const TURN: usize = 5;

/// With the fewest snapshots that a plan gives.
fn engine(pool_tokens: usize, parallel: usize) -> Simulation {
    Simulation::with_snapshots(pool_tokens, FULL, parallel, parallel + 3)
}

fn chat(prompt: &[Token], last: Branch, max_tokens: usize) -> Job {
    Job { branches: vec![(OPENING, Branch::Opening), (prompt.len() - TURN, last)], ..job(prompt, max_tokens) }
}

fn raw(prompt: &[Token], max_tokens: usize) -> Job {
    Job { branches: vec![(prompt.len() - TURN, Branch::Turn)], ..job(prompt, max_tokens) }
}

/// A prompt's first tokens, and then others that differ at once.
fn parting(prompt: &[Token], shared: usize, more: usize) -> Vec<Token> {
    let first = prompt.get(shared).map_or(0, |token| (token + 1) % 6);
    [&prompt[..shared], &[first], &text((shared + more) as u64, more - 1)].concat()
}

#[test]
fn an_agent_that_rewrites_replies_resumes_at_each_turn_question_and_opening() {
    for parallel in [1, 4] {
        let (mut engine, mut prompt, mut sides) = (engine(65536, parallel), text(0, 1400), 100..);
        let (mut expected, opening) = (0, prompt.clone());
        for _ in 0..4 {
            let question = prompt.len() - TURN;
            for turn in 0..8 {
                let outcome =
                    engine.complete(chat(&prompt, if turn == 0 { Branch::Question } else { Branch::Turn }, 60));
                assert_eq!(outcome.stats.cached_tokens, expected, "turn {turn} after {question}");
                expected = prompt.len() - TURN;
                prompt = parting(&prompt, expected + 2, 400);
                engine.complete(raw(&text(sides.next().unwrap(), 90), 10));
            }
            // The template drops the reasoning of every turn since the question.
            (prompt, expected) = (parting(&prompt, question + 2, 1500), question);
        }
        let fresh = engine.complete(chat(&parting(&opening, OPENING + 1, 50), Branch::Question, 1));
        assert_eq!(fresh.stats.cached_tokens, OPENING);
    }
}

#[test]
fn a_request_that_branches_off_a_conversation_does_not_take_its_place() {
    let (mut engine, mut prompt) = (engine(65536, 4), text(0, 5000));
    (100..120).for_each(|seed| _ = engine.complete(raw(&text(seed, 90), 40)));
    for turn in 0..6 {
        let outcome = engine.complete(chat(&prompt, Branch::Question, 60));
        assert!(
            turn == 0 || outcome.stats.cached_tokens >= prompt.len() - 300 - TURN,
            "turn {turn}: {:?}",
            outcome.stats
        );
        let shared = prompt.len() - 2;
        engine.complete(chat(&parting(&prompt, shared, 200), Branch::Question, 60));
        engine.complete(raw(&text(200 + turn, 90), 40));
        prompt = [&prompt[..], &text(300 + turn, 300)].concat();
    }
}

#[test]
fn a_reply_that_comes_back_unchanged_is_not_computed_again() {
    let (mut engine, prompt) = (engine(4096, 1), text(1, 1100));
    let reply = engine.complete(chat(&prompt, Branch::Question, 100)).tokens;
    let next = [prompt, reply, text(2, 50)].concat();
    assert_eq!(engine.complete(chat(&next, Branch::Turn, 1)).stats.cached_tokens, 1199);
}

#[test]
fn a_snapshot_is_taken_where_a_lookup_left_the_tree() {
    let (mut engine, document) = (engine(16384, 1), text(1, 3000));
    let cached =
        [40, 90, 300, 10].map(|more| engine.complete(raw(&parting(&document, 2000, more), 40)).stats.cached_tokens);
    assert_eq!(cached[..2], [0, 0]);
    assert!(cached[2..].iter().all(|cached| (2000..2010).contains(cached)), "{cached:?}");
}

#[test]
fn choices_and_prompts_that_arrive_together_share_one_prefill() {
    for length in [2000, 530] {
        let mut engine = engine(8192, 4);
        let mut events = engine.submit_all(vec![raw(&text(1, length), 10); 4], ample());
        engine.drain();
        let cached = Outcome::of_each(sent(&mut events)).map(|choice| choice.stats.cached_tokens);
        assert_eq!(cached, [0, length - TURN, length - TURN, length - TURN]);
    }
    let mut engine = engine(8192, 4);
    let asked = [0, 1, 2].map(|token| engine.submit(raw(&[text(1, 2000), vec![token; 100]].concat(), 1)));
    engine.drain();
    assert_eq!(asked.map(|events| Outcome::read(events).stats.cached_tokens), [0, 2000, 2000]);
}

#[test]
fn a_cancelled_prefill_is_resumed() {
    let mut engine = engine(4096, 1);
    let cancelled = engine.submit(raw(&text(1, 3000), 1));
    (0..3).for_each(|_| _ = engine.step());
    drop(cancelled);
    assert_eq!(engine.complete(raw(&text(1, 3000), 1)).stats.cached_tokens, 1536);
}

#[test]
fn a_preempted_sequence_resumes_from_a_snapshot() {
    let mut engine = engine(4096, 2);
    let mut many = engine.submit_all(vec![raw(&text(1, 500), 200); 2], ample());
    (0..100).for_each(|_| _ = engine.step());
    assert_eq!(engine.complete(job(&[1], 1)).tokens.len(), 1);
    let [first, second] = Outcome::of_each(sent(&mut many));
    assert_eq!((first.scores, engine.computed_tokens()), (second.scores, 699 + TURN + 199 + 1));
    assert!(engine.passes().iter().any(|chunks| chunks.len() == 2 && chunks.contains(&(0, 1))));
}

#[test]
fn an_idle_conversation_gives_way_in_the_end() {
    let mut engine = engine(1 << 20, 1);
    let mut after = |first: u64, sides: u64| {
        engine.complete(raw(&text(0, 2000), 1));
        (first..first + sides).for_each(|seed| _ = engine.complete(raw(&text(seed, 100), 1)));
        engine.complete(raw(&text(0, 2000), 1)).stats.cached_tokens
    };
    assert_eq!([after(100, 40), after(200, 100)], [2000 - TURN, 0]);
}

#[test]
fn a_state_that_gave_non_finite_logits_is_not_kept() {
    let (mut engine, prompt) = (engine(4096, 1), text(1, 512));
    let _bad = engine.submit(job(&[&prompt[..], &[NAN]].concat(), 5));
    engine.drain();
    assert_eq!(engine.complete(job(&[&prompt[..], &[1]].concat(), 1)).stats.cached_tokens, 0);
}

#[test]
fn a_commit_that_keeps_part_of_a_chunk_goes_back_to_the_last_snapshot() {
    let limits = candor_kernels::Limits { snapshots: 4, ..limits(1) };
    let mut scheduler = Scheduler::new(&PoolSizes::new(8, FULL.iter().copied(), limits), limits, 64);
    let (tokens, branches, scope) = (text(1, 100), vec![(40, Branch::Turn)], Some(CacheScope::default()));
    let sequence =
        Sequence { tokens, branches, next_output: 99, max_len: 200, scope, is_paused: false, generation: () };
    scheduler.add(vec![sequence]);
    for (positions, kept) in [(0..40, 40), (40..100, 20), (40..100, 60)] {
        let step = scheduler.schedule();
        assert_eq!(step.chunks[0].positions, positions);
        scheduler.commit(&step.chunks[0], kept);
    }
}
