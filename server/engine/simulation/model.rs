//! A stand-in model for the engine's tests. Its pages really hold what was written to them and its logits depend on
//! every entry in view, so a page or a state that is stale, shared wrongly or copied late changes the reply.

use std::ops::Range;
use std::time::{Duration, Instant};

use candor_kernels::{Chunk, Limits, PAGE_TOKENS};
use candor_models::{PagePolicy, Token};

use crate::engine::PoolSizes;
use crate::engine::cache::CacheCopy;
use crate::engine::forward::{DraftShape, Fault, Forward, ModelRole};
use crate::engine::generation::TokenTable;

/// Tokens 0 to 6 print as `a` to `g`. The eighth logit is padding.
pub const END: Token = 6;
const WIDTH: usize = 8;

/// Tokens that make the model misbehave.
pub const NAN: Token = 100;
pub const ERROR: Token = 101;
pub const PANIC: Token = 102;

pub struct Letters;

impl TokenTable for Letters {
    fn size(&self) -> usize {
        WIDTH - 1
    }

    fn piece(&self, token: Token) -> &[u8] {
        &b"abcdefg"[token as usize..][..1]
    }

    fn end_tokens(&self) -> &[Token] {
        &[END]
    }
}

pub struct FakeModel {
    limits: Limits,
    /// Each group with its pages' contents.
    groups: Vec<(PagePolicy, Vec<u64>)>,
    /// The recurrent state in each slot: a hash of all the tokens that it has taken in.
    states: Vec<u64>,
    outputs: Vec<[f32; WIDTH]>,
    /// For each output, its position from 1 and its token.
    hidden: Vec<[f32; 2]>,
    /// Each sequence's drafts in the last pass that had any, with where they start.
    drafts: Vec<(usize, Vec<Token>)>,
    pub behaviour: Behaviour,
    /// It has caches and states of its own, under the same pages and slots.
    pub draft: Option<(DraftShape, Box<FakeModel>)>,
    clock: (Instant, Duration),
    /// The start and length of each chunk of each forward pass.
    pub passes: Vec<Vec<(usize, usize)>>,
}

pub const PLAIN: Behaviour = Behaviour { weights: 0, repeats: false, cost: (100, 3) };

#[derive(Clone, Copy)]
pub struct Behaviour {
    /// Two models agree only if this is the same.
    pub weights: u64,
    /// Whether the likeliest token depends only on the last one, so that replies repeat themselves.
    pub repeats: bool,
    /// What a pass takes, and what each of its rows adds, in milliseconds.
    pub cost: (u64, u64),
}

fn mix(a: u64, b: u64) -> u64 {
    (a.rotate_left(23) ^ b).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Where a token is kept, if its place in the table has a page. A page that cannot be rewound has only its last token.
fn cell(chunk: &Chunk, group: usize, policy: PagePolicy, position: usize) -> Option<usize> {
    let (index, slot) = (position / PAGE_TOKENS, if policy.rewinds { position % PAGE_TOKENS } else { 0 });
    (index + 1).is_multiple_of(policy.stride).then(|| chunk.block_tables[group][index].0 as usize * PAGE_TOKENS + slot)
}

impl FakeModel {
    pub fn new(pool_sizes: &PoolSizes, limits: Limits, behaviour: Behaviour) -> Self {
        FakeModel {
            limits,
            groups: pool_sizes.groups.iter().map(|group| (group.policy, vec![0; group.pages * PAGE_TOKENS])).collect(),
            states: vec![0; limits.state_slots()],
            outputs: Vec::new(),
            hidden: Vec::new(),
            drafts: vec![(0, Vec::new()); limits.sequences],
            behaviour,
            draft: None,
            clock: (Instant::now(), Duration::ZERO),
            passes: Vec::new(),
        }
    }

    fn of(&mut self, role: ModelRole) -> &mut FakeModel {
        if role == ModelRole::Draft { &mut self.draft.as_mut().unwrap().1 } else { self }
    }

    /// A group that cannot be rewound takes in no drafts.
    fn store(&mut self, chunk: &Chunk, only_unrewindable: bool) {
        let certain = chunk.positions().end - chunk.drafts;
        for (position, &token) in (chunk.start..).zip(chunk.tokens) {
            for (group, (policy, cells)) in self.groups.iter_mut().enumerate() {
                if if policy.rewinds { only_unrewindable } else { position >= certain } {
                    continue;
                }
                // As in a deep model, an entry depends on those before it, even on those now out of view.
                let before = position.checked_sub(1).filter(|_| policy.window != Some(1));
                let before = before.and_then(|before| cell(chunk, group, *policy, before));
                if let Some(cell) = cell(chunk, group, *policy, position) {
                    cells[cell] = mix(before.map_or(1, |before| cells[before]), u64::from(token));
                }
            }
        }
    }

    /// Gives the state after each token, and keeps that before the drafts.
    fn recur(&mut self, chunk: &Chunk) -> Vec<u64> {
        let (mut state, mut after) = (self.states[chunk.sequence], Vec::new());
        for (position, &token) in (chunk.start..).zip(chunk.tokens) {
            if self.limits.has_state() {
                state = mix(if position == 0 { 1 } else { state }, u64::from(token));
            }
            if position < chunk.positions().end - chunk.drafts {
                self.states[chunk.sequence] = state;
            }
            after.push(state);
        }
        after
    }

    fn forward(&mut self, chunks: &[Chunk]) -> Result<(), Fault> {
        assert!((1..=self.limits.sequences).contains(&chunks.len()));
        assert!(chunks.iter().all(|chunk| !chunk.tokens.is_empty()));
        let holds_once = |sequence| chunks.iter().filter(|chunk| chunk.sequence == sequence).count() == 1;
        assert!(chunks.iter().all(|chunk| chunk.sequence < self.limits.sequences && holds_once(chunk.sequence)));
        assert!(chunks.iter().map(|chunk| chunk.tokens.len()).sum::<usize>() <= self.limits.batch_tokens);
        assert!(chunks.iter().map(|chunk| chunk.drafts).sum::<usize>() <= self.limits.draft_tokens);
        self.passes.push(chunks.iter().map(|chunk| (chunk.start, chunk.tokens.len())).collect());
        // What a draft finds in a group that cannot be rewound is gone after the pass.
        let mut seen = self.groups.clone();
        for chunk in chunks {
            assert!(!chunk.tokens.contains(&PANIC));
            if chunk.tokens.contains(&ERROR) {
                return Err("the device is lost".into());
            }
            self.store(chunk, false);
            std::mem::swap(&mut seen, &mut self.groups);
            self.store(&Chunk { drafts: 0, ..*chunk }, false);
            std::mem::swap(&mut seen, &mut self.groups);
        }
        (self.outputs, self.hidden) = Default::default();
        for chunk in chunks {
            let (end, certain) = (chunk.positions().end, chunk.tokens.len() - chunk.drafts);
            self.drafts[chunk.sequence] = (chunk.start + certain, chunk.tokens[certain..].to_vec());
            let tokens = (chunk.start..).zip(chunk.tokens).zip(self.recur(chunk));
            for ((position, &token), state) in tokens.filter(|((position, _), _)| *position >= end - chunk.outputs) {
                let sees_all = mix(state ^ self.behaviour.weights, view(&seen, chunk, position));
                let mut row = mix(sees_all, sees_all >> 32).to_le_bytes().map(|byte| f32::from(byte) / 64.0);
                if self.behaviour.repeats {
                    row[(token as usize + 1) % END as usize] += 8.0;
                }
                if chunk.tokens.contains(&NAN) {
                    row[3] = f32::NAN;
                }
                self.outputs.push(row);
                self.hidden.push([position as f32 + 1.0, token as f32]);
            }
        }
        Ok(())
    }
}

fn view(groups: &[(PagePolicy, Vec<u64>)], chunk: &Chunk, position: usize) -> u64 {
    groups.iter().enumerate().fold(1, |hash, (group, (policy, cells))| {
        let first = policy.window.map_or(0, |window| (position + 1).saturating_sub(window));
        // Later tokens of the batch may have changed the last page of a group that cannot be rewound.
        let end = if policy.rewinds { position + 1 } else { (position + 1) / PAGE_TOKENS * PAGE_TOKENS };
        let seen = (first..end).filter_map(|seen| cell(chunk, group, *policy, seen));
        seen.fold(hash, |hash, cell| mix(hash, cells[cell]))
    })
}

impl Forward for FakeModel {
    fn draft_shape(&self) -> Option<DraftShape> {
        self.draft.as_ref().map(|(shape, _)| *shape)
    }

    fn copy(&mut self, copy: CacheCopy) -> Result<(), Fault> {
        match copy {
            CacheCopy::Page { group, from, to } => {
                let from = from.0 as usize * PAGE_TOKENS;
                self.groups[group].1.copy_within(from..from + PAGE_TOKENS, to.0 as usize * PAGE_TOKENS);
            }
            CacheCopy::State { from, to } => self.states[to.0] = self.states[from.0],
        }
        self.draft.as_mut().map_or(Ok(()), |(_, draft)| draft.copy(copy))
    }

    fn run(&mut self, role: ModelRole, chunks: &[Chunk], hidden: &[f32]) -> Result<(), Fault> {
        let (tokens, width) = (
            Vec::from_iter(chunks.iter().flat_map(Chunk::positions)),
            self.draft_shape().map_or(0, |shape| shape.hidden_size),
        );
        assert_eq!(hidden.len(), if role == ModelRole::Draft { tokens.len() * width } else { 0 });
        // Each token comes with the hidden state of the one before it, unless that was cached.
        assert!(hidden.chunks(2).zip(&tokens).all(|(hidden, position)| [*position as f32, 0.0].contains(&hidden[0])));
        assert!(hidden.chunks(2).filter(|hidden| hidden[0] == 0.0).count() <= chunks.len());
        let (pass, row) = self.of(role).behaviour.cost;
        self.clock.1 += Duration::from_millis(pass + row * tokens.len() as u64);
        self.of(role).forward(chunks)
    }

    fn logits(&mut self, role: ModelRole, outputs: Range<usize>) -> Result<&mut [f32], Fault> {
        assert!(outputs.len() <= self.limits.logit_rows);
        Ok(self.of(role).outputs[outputs].as_flattened_mut())
    }

    fn hidden_states(&mut self, role: ModelRole, outputs: Range<usize>) -> Result<&[f32], Fault> {
        assert!(outputs.len() <= self.limits.logit_rows);
        Ok(self.of(role).hidden[outputs].as_flattened())
    }

    fn accept_drafts(&mut self, chunks: &[Chunk]) -> Result<(), Fault> {
        (self.outputs, self.hidden) = Default::default();
        for chunk in chunks {
            let (start, drafts) = &self.drafts[chunk.sequence];
            assert!(chunk.start == *start && drafts.starts_with(chunk.tokens));
            self.store(chunk, true);
            self.recur(chunk);
        }
        Ok(())
    }

    fn now(&self) -> Instant {
        self.clock.0 + self.clock.1
    }
}
