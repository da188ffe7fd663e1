//! When drafts are made and how far they go, on a model whose steps take a set time.

use candor_kernels::{Limits, PAGE_TOKENS};
use candor_models::PagePolicy;

use super::{FULL, MIXED, POOLED, text};
use crate::engine::forward::{DraftShape, Forward};
use crate::engine::simulation::{Behaviour, END, FakeModel, Outcome, PLAIN, Simulation, job, limits};
use crate::engine::{FinishReason, Job, PoolSizes, Sampling, Speculation};

const DEFAULT: Speculation = Speculation { lookup: true, is_fixed: false, longest: 16, least_probability: 0.0 };
const REPEATING: Behaviour = Behaviour { repeats: true, ..PLAIN };

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Drafting {
    Off,
    Lookup,
    /// With the target's weights or others, its pass's milliseconds, and a fixed length of draft if it has one.
    Model {
        is_twin: bool,
        cost: u64,
        fixed: Option<usize>,
    },
    PredictionLayer,
}

const TWIN: Drafting = Drafting::Model { is_twin: true, cost: 10, fixed: Some(5) };

impl Drafting {
    pub const ALL: [Drafting; 5] = [
        Drafting::Lookup,
        TWIN,
        Drafting::Model { is_twin: false, cost: 10, fixed: Some(40) },
        Drafting::Model { is_twin: true, cost: 5, fixed: None },
        Drafting::PredictionLayer,
    ];

    pub fn engine(self, pool_sizes: &PoolSizes, limits: Limits, beside: usize, behaviour: Behaviour) -> Simulation {
        let speculation = match self {
            Drafting::Off => Speculation::OFF,
            Drafting::Model { fixed: Some(length), .. } => Speculation { is_fixed: true, longest: length, ..DEFAULT },
            _ => DEFAULT,
        };
        let limits = Limits { draft_tokens: speculation.draft_tokens(limits.sequences), ..limits };
        let rewinds = !limits.has_state() && pool_sizes.groups.iter().all(|group| group.policy.rewinds);
        let draft = |hidden_size, weights, cost| {
            let model = FakeModel::new(pool_sizes, limits, Behaviour { weights, cost: (cost, 0), ..behaviour });
            // It has no end token, which the jobs ban.
            (DraftShape { vocab: END as usize, hidden_size, rewinds }, Box::new(model))
        };
        let mut model = FakeModel::new(pool_sizes, limits, behaviour);
        model.draft = match self {
            Drafting::Model { is_twin, cost, .. } => Some(draft(0, u64::from(!is_twin), cost)),
            // A real one has only keys and values.
            Drafting::PredictionLayer => {
                Some(draft(2, 0, 5)).map(|(shape, model)| (DraftShape { rewinds: true, ..shape }, model))
            }
            _ => None,
        };
        Simulation::of(model, pool_sizes, limits, beside, speculation)
    }

    fn on(self, groups: &[PagePolicy], limits: Limits, behaviour: Behaviour) -> Simulation {
        self.engine(&PoolSizes::new(8192 / PAGE_TOKENS, groups.iter().copied(), limits), limits, 64, behaviour)
    }

    /// How many times as fast as without drafts so many replies are written: by a new engine, and once more.
    fn speedups(self, behaviour: Behaviour, replies: u64) -> [f64; 2] {
        let [plain, own] = [Drafting::Off, self].map(|drafting| {
            let mut engine = drafting.on(FULL, limits(replies as usize), behaviour);
            [0, replies].map(|first| {
                let start = engine.0.model.now();
                let _jobs =
                    Vec::from_iter((first..first + replies).map(|nth| engine.submit(greedy(&text(nth, 3), 250))));
                engine.drain();
                engine.0.model.now() - start
            })
        });
        [0, 1].map(|round| plain[round].div_duration_f64(own[round]))
    }
}

fn greedy(prompt: &[u32], max_tokens: usize) -> Job {
    Job { sampling: Sampling { temperature: 0.0, ..Sampling::default() }, ..job(prompt, max_tokens) }
}

#[test]
fn a_draft_model_sees_what_the_target_sees_even_from_the_cache() {
    for (groups, snapshots) in [(FULL, 0), (MIXED, 0), (POOLED, 0), (FULL, 4)] {
        let (mut engine, mut prompt) = (TWIN.on(groups, Limits { snapshots, ..limits(2) }, PLAIN), text(1, 700));
        for turn in 0..4 {
            let Outcome { tokens, stats, .. } = engine.complete(greedy(&prompt, 97));
            assert!(
                [stats.drafts, stats.accepted_drafts] == [80; 2] && (turn == 0 || stats.cached_tokens > 600),
                "{stats:?}"
            );
            prompt.extend([tokens, text(turn, 9)].concat());
        }
    }
}

#[test]
fn drafts_end_before_the_window_and_max_tokens_do() {
    for (window, max_tokens, finish) in [(41, 100, FinishReason::Window), (100, 38, FinishReason::MaxTokens)] {
        let mut engine = Drafting::Lookup.on(FULL, limits(1), REPEATING);
        let outcome = engine.complete(Job { window, ..greedy(&[1, 2, 3], max_tokens) });
        assert_eq!((outcome.finish, outcome.tokens.len()), (Some(finish), 38));
        let furthest = engine.passes().iter().flatten().map(|(start, length)| start + length).max();
        assert!(furthest == Some(40) && outcome.stats.accepted_drafts > 20, "{:?}", engine.passes());
    }
}

#[test]
fn drafts_after_a_stop_string_are_neither_sent_nor_cached() {
    let mut engine = Drafting::Lookup.on(FULL, limits(1), REPEATING);
    let prompt = Vec::from_iter((0..60).map(|nth| nth % 6));
    let outcome = engine.complete(Job { stop: vec!["e".into()], ..greedy(&prompt, 100) });
    assert_eq!((&*outcome.text, outcome.stats.accepted_drafts, outcome.stats.drafts), ("abcd", 3, 16));
    let longer = Vec::from_iter((0..90).map(|nth| nth % 6));
    assert_eq!(engine.complete(greedy(&longer, 1)).stats.cached_tokens, 64);
}

#[test]
fn lookup_gains_where_replies_repeat_and_backs_off_where_they_do_not() {
    let dear_rows = |behaviour| Behaviour { cost: (100, 60), ..behaviour };
    assert!(
        Drafting::Lookup.speedups(REPEATING, 1)[0] > 7.0 && Drafting::Lookup.speedups(dear_rows(REPEATING), 1)[0] > 2.0
    );
    for (behaviour, replies) in [(PLAIN, 1), (dear_rows(PLAIN), 1), (PLAIN, 16), (dear_rows(PLAIN), 16)] {
        // The first replies pay for finding out what a row costs.
        let [first, later] = Drafting::Lookup.speedups(behaviour, replies);
        assert!(first > 0.96 && later > 0.98, "{first} and {later} with {replies} replies at {:?}", behaviour.cost);
    }
}

#[test]
fn a_draft_model_is_used_only_while_it_pays() {
    let speedup = |is_twin, cost| Drafting::Model { is_twin, cost, fixed: None }.speedups(PLAIN, 1)[0];
    let found = [speedup(true, 10), speedup(false, 30), speedup(true, 130)];
    assert!(found[0] > 2.0 && found[1] > 0.96 && found[2] > 0.93, "{found:?}");
}

#[test]
fn no_drafts_slow_a_prompt() {
    let mut engine = Drafting::Lookup.on(FULL, limits(2), REPEATING);
    let _stream = engine.submit(greedy(&[0, 1, 2, 3, 4, 5, 0, 1, 2], 500));
    (0..3).for_each(|_| _ = engine.step());
    let _long = engine.submit(job(&text(1, 640), 1));
    (0..11).for_each(|_| _ = engine.step());
    let lengths = Vec::from_iter(engine.passes().iter().map(|chunks| chunks[0].1));
    assert!(lengths[2] > 4 && lengths[3..13] == [1; 10] && lengths[13] > 4, "{lengths:?}");
}
