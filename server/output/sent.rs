//! Hands a block's calls on, and keeps track of those that were streamed before the block was whole.

use rand::Rng;
use rand::distr::Alphanumeric;

use super::call::Call;
use super::delta::Delta;

#[derive(Default)]
pub(super) struct SentCalls {
    /// How many the reply has had, with any that were left out.
    pub count: usize,
    /// How many of those are the present block's, and the arguments that have gone out for the last.
    of_block: usize,
    arguments: String,
}

impl SentCalls {
    pub fn has_begun_block(&self) -> bool {
        self.of_block > 0
    }

    /// Sends what is new in a block's calls so far, up to the reply's `most`th. False if they do not go on from what has
    /// been sent.
    pub fn send(&mut self, calls: Vec<Call>, most: usize, delta: &mut Delta) -> bool {
        let mut calls = calls.into_iter().skip(self.of_block.saturating_sub(1));
        if self.has_begun_block() {
            let Some(last) = calls.next().filter(|last| last.arguments.starts_with(&self.arguments)) else {
                return false;
            };
            if self.count <= most {
                delta.continue_call(&last.arguments[self.arguments.len()..]);
            }
            self.arguments = last.arguments;
        }
        for call in calls {
            (self.count, self.of_block, self.arguments) = (self.count + 1, self.of_block + 1, call.arguments.clone());
            let id = "call_".chars().chain(rand::rng().sample_iter(Alphanumeric).take(24).map(char::from)).collect();
            delta.calls.extend((self.count <= most).then_some(Call { id, ..call }));
        }
        true
    }

    pub fn end_block(&mut self) {
        *self = SentCalls { count: self.count, ..SentCalls::default() };
    }
}
