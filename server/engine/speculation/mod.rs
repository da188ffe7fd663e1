//! Speculative decoding: guesses at a reply's next tokens are computed in the same step as its last one.
//!
//! Guesses come from a `lookup` in the sequence, from its grammar, or from a draft `model`. The [`Speculator`] makes
//! drafts of those that pay, by their `acceptance` so far and the measured `cost` of a step. The worker samples each
//! row as it would without them and stops at the first difference, so no reply depends on anything here.

mod acceptance;
mod cost;
mod lookup;
mod model;
mod settings;

use std::ops::Range;
use std::time::Duration;

use candor_kernels::Limits;
use candor_models::Token;

use super::forward::{Fault, Forward};
use super::generation::Generation;
use super::scheduler::Scheduler;
use super::step::{Phase, ScheduledChunk};
use acceptance::{Acceptance, Evidence, Guess};
use cost::StepCost;
use model::{GrowingDraft, ModelDrafter};
pub(crate) use settings::{LONGEST_DRAFT, Speculation};

/// The share of the time that goes to trying a draft model that has not been paying.
const TRIAL_SHARE: f32 = 0.01;

/// What is known of one reply's guesses.
#[derive(Default)]
struct Record {
    acceptance: Acceptance,
    /// This step's, from each source.
    guesses: Vec<Vec<Guess>>,
    /// The steps since the draft model last guessed wrong.
    steps_since_miss: usize,
}

pub(super) struct Speculator {
    settings: Speculation,
    limits: Limits,
    cost: StepCost,
    drafter: Option<ModelDrafter>,
    /// By [`ScheduledChunk::id`].
    records: Vec<Record>,
}

impl Speculator {
    pub fn new(settings: Speculation, limits: Limits, model: &impl Forward, vocabulary: usize) -> Speculator {
        let drafter = model.draft_shape().map(|shape| ModelDrafter::new(shape, limits, vocabulary));
        let records = (0..limits.sequences).map(|_| Record::default()).collect();
        Speculator { settings, limits, cost: StepCost::new(), drafter, records }
    }

    /// Whether every token of a step must be an output.
    pub fn reads_hidden_states(&self) -> bool {
        self.drafter.as_ref().is_some_and(ModelDrafter::reads_hidden_states)
    }

    /// Adds drafts to a step. Beside a prompt, which keeps the arithmetic busy, none pays.
    pub fn draft(
        &mut self,
        model: &mut impl Forward,
        scheduler: &mut Scheduler<Generation>,
        chunks: &mut [ScheduledChunk],
    ) -> Result<(), Fault> {
        for work in chunks.iter().filter(|work| work.is_first) {
            self.records[work.id] = Record::default();
            self.drafter.iter_mut().for_each(|drafter| drafter.begin(work.id, work.positions.start));
        }
        let has_prompt = chunks.iter().any(|work| work.phase == Phase::Prefill);
        let rows: usize = chunks.iter().map(|work| work.positions.len()).sum();
        let most = self.limits.draft_tokens.min(self.limits.batch_tokens - rows);
        if most == 0 || (has_prompt && !self.settings.is_fixed) {
            return Ok(());
        }
        let room = Vec::from_iter(chunks.iter().map(|work| scheduler.reserve(work, self.settings.longest.min(most))));
        let mut guesses =
            Vec::from_iter(chunks.iter().zip(&room).map(|(work, room)| self.look_up(scheduler, work, *room)));
        let spent = self.ask_model(model, scheduler, chunks, (&room, most), &mut guesses)?;
        let lengths = match self.settings.is_fixed {
            true => guesses.iter().map(Vec::len).collect(),
            false => self.cost.best_lengths(&self.chances(chunks, &guesses), most, spent).0,
        };
        let mut left = most;
        for ((work, guesses), length) in chunks.iter_mut().zip(guesses).zip(lengths) {
            work.add_drafts(guesses.iter().take(length.min(left)).map(|guess| guess.token));
            left -= work.drafts().len();
        }
        Ok(())
    }

    fn chances(&self, chunks: &[ScheduledChunk], guesses: &[Vec<Guess>]) -> Vec<Vec<f32>> {
        chunks.iter().zip(guesses).map(|(work, guesses)| self.records[work.id].acceptance.chances(guesses)).collect()
    }

    /// The guesses that cost nothing: what the grammar forces, or else what came after such tokens before.
    fn look_up(&mut self, scheduler: &mut Scheduler<Generation>, work: &ScheduledChunk, most: usize) -> Vec<Guess> {
        if !self.settings.lookup || most == 0 {
            return Vec::new();
        }
        let sequence = scheduler.sequence(work);
        let (forced, found) = (sequence.generation.forced_tokens(most + 1), lookup::guesses(&sequence.tokens, most));
        let record = &mut self.records[work.id];
        let guess = |(token, nth): (&Token, usize)| Guess {
            token: *token,
            evidence: Evidence::Forced { is_last: nth == forced.len() },
        };
        let mut guesses = Vec::from_iter(forced.iter().zip(1..=most).map(guess));
        // A lookup that agrees with the grammar goes on from there, and knows how the last token was spelled before.
        let agreed = guesses.iter().zip(&found).take_while(|(forced, found)| forced.token == found.token).count();
        if agreed == guesses.len() || (agreed > 0 && agreed + 1 == forced.len()) {
            guesses.splice(agreed.., found[agreed..].iter().copied());
        }
        record.guesses.push(guesses.clone());
        guesses
    }

    /// Replaces the guesses that the draft model is likely to better, for as many passes as pay. Gives their cost.
    fn ask_model(
        &mut self,
        model: &mut impl Forward,
        scheduler: &Scheduler<Generation>,
        chunks: &[ScheduledChunk],
        (room, most): (&[usize], usize),
        guesses: &mut [Vec<Guess>],
    ) -> Result<f32, Fault> {
        if self.drafter.is_none() {
            return Ok(0.0);
        }
        let mut drafts = Vec::from_iter(chunks.iter().map(|work| GrowingDraft::new(scheduler.whole(work))));
        let (mut growing, mut spent) = (Vec::from_iter(room.iter().map(|room| *room > 0)), 0.0);
        for length in 1.. {
            // Whatever is fed to the model again must fit a batch.
            growing.iter_mut().filter(|is| **is).skip(most / length).for_each(|is| *is = false);
            if !self.settings.is_fixed {
                self.stop_where_it_does_not_pay(chunks, (guesses, &drafts), &mut growing, (most, spent));
            }
            let mut asked =
                Vec::from_iter(drafts.iter_mut().zip(&growing).filter(|(_, is)| **is).map(|(draft, _)| draft));
            let (Some(drafter), false) = (&mut self.drafter, asked.is_empty()) else { break };
            let start = model.now();
            drafter.pass(model, &mut asked)?;
            self.cost.note_pass(model.now() - start);
            spent += self.cost.of_pass();
            for (nth, is_growing) in growing.iter_mut().enumerate().filter(|(_, is)| **is) {
                let GrowingDraft { guesses: own, probability, .. } = &drafts[nth];
                let is_sure = *probability > 0.0 && *probability >= self.settings.least_probability;
                *is_growing = is_sure && length < room[nth];
                let acceptance = &self.records[chunks[nth].id].acceptance;
                let worth = |guesses: &[Guess]| acceptance.chances(guesses).iter().sum::<f32>();
                if is_sure && (self.settings.is_fixed || worth(own) >= worth(&guesses[nth])) {
                    guesses[nth].clone_from(own);
                }
            }
        }
        chunks.iter().zip(drafts).for_each(|(work, draft)| self.records[work.id].guesses.push(draft.guesses));
        Ok(spent)
    }

    /// Stops the drafts that are unlikely to better a good lookup, and all of them unless one more pass pays or the
    /// model is due for another try.
    fn stop_where_it_does_not_pay(
        &self,
        chunks: &[ScheduledChunk],
        (guesses, drafts): (&[Vec<Guess>], &[GrowingDraft]),
        growing: &mut [bool],
        (most, spent): (usize, f32),
    ) {
        let (now, pass) = (self.chances(chunks, guesses), self.cost.of_pass());
        let (mut hoped, mut is_due) = (now.clone(), false);
        for (nth, is_growing) in growing.iter_mut().enumerate().filter(|(_, is)| **is) {
            let Record { acceptance, steps_since_miss, .. } = &self.records[chunks[nth].id];
            let (mut own, rate) = (acceptance.chances(&drafts[nth].guesses), acceptance.rate(Evidence::ANY_MODEL));
            let is_lookup_poor = now[nth].first() < Some(&0.5);
            is_due |= own.is_empty() && is_lookup_poor && *steps_since_miss as f32 * TRIAL_SHARE >= pass;
            own.push(own.last().unwrap_or(&1.0) * rate);
            *is_growing = is_lookup_poor || own.first() >= now[nth].first();
            if *is_growing {
                hoped[nth] = own;
            }
        }
        let rate = |chances: &[Vec<f32>], spent: f32| self.cost.best_lengths(chances, most, spent).1;
        if !is_due && rate(&hoped, spent + pass) <= rate(&now, spent) {
            growing.fill(false);
        }
    }

    /// Takes in the hidden states of a chunk's positions that are kept, while they can still be read.
    pub fn read(
        &mut self,
        model: &mut impl Forward,
        work: &ScheduledChunk,
        outputs: Range<usize>,
    ) -> Result<(), Fault> {
        self.drafter.as_mut().map_or(Ok(()), |drafter| drafter.read(model, work.id, outputs))
    }

    /// Takes in how long the target's part of a step took.
    pub fn note(&mut self, chunks: &[ScheduledChunk], time: Duration) {
        match chunks.iter().all(|work| work.phase == Phase::Decode) {
            true => self.cost.note_step(chunks.len(), chunks.iter().map(|work| work.positions.len()).sum(), time),
            false => self.cost.skip_step(),
        }
    }

    /// Learns from the tokens that a chunk gave. The draft model catches up if others may come to use its pages.
    pub fn follow(
        &mut self,
        model: &mut impl Forward,
        scheduler: &mut Scheduler<Generation>,
        work: &ScheduledChunk,
        kept: usize,
    ) -> Result<(), Fault> {
        let (record, sequence) = (&mut self.records[work.id], scheduler.sequence(work));
        let (came, is_over) = (&sequence.tokens[work.known..], sequence.generation.is_over());
        record.steps_since_miss += 1;
        for guesses in record.guesses.drain(..) {
            record.acceptance.learn(&guesses, came);
            if let Some(Guess { token, evidence: Evidence::Model { .. } }) = guesses.first() {
                record.steps_since_miss *= usize::from(came.first() == Some(token));
            }
        }
        let end = work.positions.start + kept;
        let must = |drafter: &&mut ModelDrafter| {
            is_over || work.phase == Phase::Prefill || drafter.lags_by_a_page(work.id, end)
        };
        self.drafter.as_mut().filter(must).map_or(Ok(()), |drafter| drafter.catch_up(model, scheduler.whole(work), end))
    }
}
