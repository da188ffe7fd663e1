//! Drafts with a draft model or a prediction layer, and keeps it up with the tokens that the target has computed.
//!
//! It writes to the sequences' own pages. While it does not draft it may lag, but only within a sequence's last page,
//! which no other sequence has yet. So it takes a prompt along with the target, and a reply at least once for each page.

use std::ops::Range;

use candor_kernels::{Chunk, Limits, PAGE_TOKENS};
use candor_models::Token;

use super::acceptance::{CONFIDENCES, Evidence, Guess};
use crate::engine::forward::{DraftShape, Fault, Forward, ModelRole};
use crate::engine::logits;

/// How far it has come in one running sequence.
#[derive(Clone, Default)]
struct Progress {
    computed: usize,
    /// For a prediction layer: the target's hidden states from the last computed token's on.
    hidden: Vec<f32>,
}

/// One sequence's draft, as it grows by a token with each pass.
pub(super) struct GrowingDraft<'a> {
    /// Of all the sequence's tokens. Its pages have room for the draft.
    pub whole: Chunk<'a>,
    pub guesses: Vec<Guess>,
    /// What the model gave its last guess. It is 0 if the model has none to offer.
    pub probability: f32,
    /// A prediction layer's own hidden state, from which it goes on.
    hidden: Vec<f32>,
}

impl<'a> GrowingDraft<'a> {
    pub fn new(whole: Chunk<'a>) -> GrowingDraft<'a> {
        GrowingDraft { whole, guesses: Vec::new(), probability: 1.0, hidden: Vec::new() }
    }
}

pub(super) struct ModelDrafter {
    shape: DraftShape,
    limits: Limits,
    /// The tokens that it may guess.
    vocabulary: usize,
    /// By [`Chunk::sequence`].
    progress: Vec<Progress>,
}

impl ModelDrafter {
    pub fn new(shape: DraftShape, limits: Limits, vocabulary: usize) -> ModelDrafter {
        let progress = vec![Progress::default(); limits.sequences];
        ModelDrafter { shape, limits, vocabulary: vocabulary.min(shape.vocab), progress }
    }

    pub fn reads_hidden_states(&self) -> bool {
        self.shape.hidden_size > 0
    }

    /// A sequence starts, or resumes from the cache. That has no hidden states, so zeros stand in for the one before.
    pub fn begin(&mut self, sequence: usize, position: usize) {
        self.progress[sequence] = Progress { computed: position, hidden: vec![0.0; self.shape.hidden_size] };
    }

    /// Keeps the hidden states of some outputs of the target's last run, which are a sequence's next tokens.
    pub fn read(&mut self, model: &mut impl Forward, sequence: usize, outputs: Range<usize>) -> Result<(), Fault> {
        let hidden = &mut self.progress[sequence].hidden;
        hidden.reserve_exact(outputs.len() * self.shape.hidden_size);
        for first in outputs.clone().step_by(self.limits.logit_rows) {
            hidden.extend(
                model.hidden_states(ModelRole::Target, first..outputs.end.min(first + self.limits.logit_rows))?,
            );
        }
        Ok(())
    }

    /// Whether a page that it has yet to fill would be whole with so many tokens.
    pub fn lags_by_a_page(&self, sequence: usize, tokens: usize) -> bool {
        self.progress[sequence].computed / PAGE_TOKENS < tokens / PAGE_TOKENS
    }

    /// Takes in a sequence's tokens up to `end`.
    pub fn catch_up(&mut self, model: &mut impl Forward, whole: Chunk, end: usize) -> Result<(), Fault> {
        while self.progress[whole.sequence].computed < end {
            let (start, tokens, hidden) =
                self.advance(whole, end.min(self.progress[whole.sequence].computed + self.limits.batch_tokens));
            model.run(ModelRole::Draft, &[Chunk { tokens: &tokens, start, outputs: 0, ..whole }], &hidden)?;
        }
        Ok(())
    }

    /// Counts the tokens up to `end` as computed, and gives their start, them, and the hidden states that they read.
    fn advance(&mut self, whole: Chunk, end: usize) -> (usize, Vec<Token>, Vec<f32>) {
        let Progress { computed, hidden } = &mut self.progress[whole.sequence];
        let start = std::mem::replace(computed, end);
        // The target may have more tokens than its draft model. Any other stands in for such a one.
        let known = |token: &Token| if (*token as usize) < self.shape.vocab { *token } else { 0 };
        let later = hidden.split_off((end - start) * self.shape.hidden_size);
        (start, whole.tokens[start..end].iter().map(known).collect(), std::mem::replace(hidden, later))
    }

    /// Adds a guess to each draft. They are equally long, and few enough for one batch.
    pub fn pass(&mut self, model: &mut impl Forward, drafts: &mut [&mut GrowingDraft]) -> Result<(), Fault> {
        let (share, mut inputs, mut hidden) = (self.limits.batch_tokens / drafts.len(), Vec::new(), Vec::new());
        for GrowingDraft { whole, guesses, hidden: own, .. } in drafts.iter().map(|draft| &**draft) {
            let length = whole.tokens.len();
            if guesses.is_empty() {
                if length - self.progress[whole.sequence].computed > share {
                    self.catch_up(model, *whole, length - 1)?;
                }
                let (start, tokens, read) = self.advance(*whole, length);
                hidden.extend(read);
                inputs.push((start, tokens, 0));
            } else {
                // A state that cannot be rewound stays where the draft starts, so it goes through all the guesses again.
                let first = if self.shape.rewinds { guesses.len() - 1 } else { 0 };
                hidden.extend(own);
                inputs.push((
                    length + first,
                    guesses[first..].iter().map(|guess| guess.token).collect(),
                    guesses.len() - first,
                ));
            }
        }
        let chunks = drafts.iter().zip(&inputs).map(|(draft, (start, tokens, drafts))| Chunk {
            tokens,
            start: *start,
            outputs: 1,
            drafts: *drafts,
            ..draft.whole
        });
        model.run(ModelRole::Draft, &chunks.collect::<Vec<_>>(), &hidden)?;
        for (first, drafts) in (0..).step_by(self.limits.logit_rows).zip(drafts.chunks_mut(self.limits.logit_rows)) {
            let (count, outputs) = (drafts.len(), first..first + drafts.len());
            let rows = model.logits(ModelRole::Draft, outputs.clone())?;
            for (draft, row) in drafts.iter_mut().zip(rows.chunks_exact(rows.len() / count)) {
                let best = likeliest(&row[..self.vocabulary.min(row.len())]);
                draft.probability = best.map_or(0.0, |(_, probability)| probability);
                let confidence = Some(((draft.probability * CONFIDENCES as f32) as usize).min(CONFIDENCES - 1));
                draft.guesses.extend(best.map(|(token, _)| Guess { token, evidence: Evidence::Model { confidence } }));
            }
            if self.reads_hidden_states() {
                let rows = model.hidden_states(ModelRole::Draft, outputs)?.chunks_exact(self.shape.hidden_size);
                drafts.iter_mut().zip(rows).for_each(|(draft, row)| row.clone_into(&mut draft.hidden));
            }
        }
        Ok(())
    }
}

/// A token and its probability.
fn likeliest(row: &[f32]) -> Option<(Token, f32)> {
    let (token, max) = *logits::top(row, 1).first().filter(|_| logits::all_finite(row))?;
    Some((token, logits::mass(row, max, 1.0).recip()))
}
