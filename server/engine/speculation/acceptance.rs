//! How often one reply's guesses have been right, by what they rested on.
//!
//! A guess is judged by the token that the reply goes on with, whether or not it was verified. So a lookup that has
//! backed off notices at no cost when it would pay again.

use std::collections::HashMap;

use candor_models::Token;

/// What a rate is taken to be at first counts as this many guesses.
const PRIOR_GUESSES: f32 = 5.0;
/// What is left of the earlier guesses' weight at each new one.
const MEMORY: f32 = 0.97;
/// The rates of a lookup at first, each from so many matched tokens on.
const LOOKUP_RATES: [(usize, f32); 7] = [(1, 0.14), (2, 0.33), (3, 0.55), (4, 0.7), (6, 0.8), (9, 0.88), (16, 0.95)];
const CONTESTED_SHARE: f32 = 0.75;
/// A draft model's own probabilities are told apart in this many steps.
pub(super) const CONFIDENCES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Evidence {
    /// The model may join the last of the text that a grammar forces to what follows it.
    Forced {
        is_last: bool,
    },
    Lookup {
        matched: usize,
        is_contested: bool,
    },
    /// Of a draft model or a prediction layer. With no confidence, it stands for all its guesses.
    Model {
        confidence: Option<usize>,
    },
}

impl Evidence {
    pub const ANY_MODEL: Evidence = Evidence::Model { confidence: None };

    /// That which it is counted under, and the rate at first.
    fn class(self) -> (Evidence, f32) {
        let rate = match self {
            Evidence::Forced { is_last } => {
                if is_last {
                    0.5
                } else {
                    0.9
                }
            }
            Evidence::Lookup { matched, is_contested } => {
                let (matched, rate) = LOOKUP_RATES[LOOKUP_RATES[1..].partition_point(|(least, _)| *least <= matched)];
                let share = if is_contested { CONTESTED_SHARE } else { 1.0 };
                return (Evidence::Lookup { matched, is_contested }, share * rate);
            }
            Evidence::Model { confidence } => confidence.map_or(0.75, |step| (step as f32 + 0.7) / CONFIDENCES as f32),
        };
        (self, rate)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Guess {
    pub token: Token,
    pub evidence: Evidence,
}

#[derive(Default)]
pub(super) struct Acceptance {
    /// For each class, the guesses that were right, and all of them.
    classes: HashMap<Evidence, (f32, f32)>,
    /// Of all lookups, those that were right, and those that should have been at the first rates.
    lookups: (f32, f32),
}

impl Acceptance {
    /// The chance that a guess is right, if those before it are.
    pub fn rate(&self, evidence: Evidence) -> f32 {
        let (class, mut prior) = evidence.class();
        if matches!(class, Evidence::Lookup { .. }) {
            // Where matches have been accidents, so are likely to be those of a class that has yet to come up.
            let trust = ((self.lookups.0 + 1.0) / (self.lookups.1 + 1.0)).min(1.0).powi(2);
            prior = trust * prior / (trust * prior + 1.0 - prior);
        }
        let (right, all) = self.classes.get(&class).copied().unwrap_or_default();
        (right + PRIOR_GUESSES * prior) / (all + PRIOR_GUESSES)
    }

    /// For each guess, the chance that it and all before it are right.
    pub fn chances(&self, guesses: &[Guess]) -> Vec<f32> {
        let next = |chance: &mut f32, guess: &Guess| {
            *chance *= self.rate(guess.evidence);
            Some(*chance)
        };
        guesses.iter().scan(1.0, next).collect()
    }

    /// Judges guesses by the `tokens` that came, up to the first that was wrong.
    pub fn learn(&mut self, guesses: &[Guess], tokens: &[Token]) {
        for (&Guess { token, evidence }, &came) in guesses.iter().zip(tokens) {
            let of_model = matches!(evidence, Evidence::Model { .. }).then_some(Evidence::ANY_MODEL);
            for class in of_model.into_iter().chain([evidence.class().0]) {
                let (right, all) = self.classes.entry(class).or_default();
                (*right, *all) = (MEMORY * *right + f32::from(token == came), MEMORY * *all + 1.0);
            }
            if let (Evidence::Lookup { .. }, prior) = evidence.class() {
                self.lookups = (MEMORY * self.lookups.0 + f32::from(token == came), MEMORY * self.lookups.1 + prior);
            }
            if token != came {
                break;
            }
        }
    }
}
