//! Where a sequence's chunks must end, so that snapshots of its recurrent state can be taken there.

use std::collections::BTreeMap;

use candor_kernels::PAGE_TOKENS;

use super::job::Branch;

/// A snapshot costs a copy and perhaps a step, which fewer tokens than this do not pay for.
const LEAST_GAIN: usize = PAGE_TOKENS;

/// The reasons for one snapshot.
#[derive(Clone, Copy, Default)]
pub(super) struct Stop {
    pub branch: Option<Branch>,
    /// If another request parts from this one here, the tokens that the snapshot spares it.
    pub fork_tokens: usize,
}

/// By position. The first has been reached: it is the start, or has a snapshot.
pub(super) struct Stops(BTreeMap<usize, Stop>);

impl Stops {
    /// For a sequence that resumes at `start`. A branch that is just past another stop is served by that one.
    pub fn new(start: usize, branches: &[(usize, Branch)]) -> Stops {
        let mut stops = Stops(BTreeMap::from([(start, Stop::default())]));
        for &(position, branch) in branches.iter().filter(|(position, _)| *position >= start) {
            let stop = stops.serving(position);
            stop.branch = stop.branch.max(Some(branch));
        }
        stops
    }

    /// The stop at a position that is not before the first, or one a little earlier.
    fn serving(&mut self, position: usize) -> &mut Stop {
        let near = self.0.range(position.saturating_sub(LEAST_GAIN - 1)..=position).next_back();
        self.0.entry(near.map_or(position, |(near, _)| *near)).or_default()
    }

    /// Adds the place where another request parts from this one, unless `computed` tokens have passed it.
    pub fn add_fork(&mut self, position: usize, computed: usize) {
        let gain = position.saturating_sub(self.reached().0);
        if position > computed && gain >= LEAST_GAIN {
            self.serving(position).fork_tokens = gain;
        }
    }

    pub fn reached(&self) -> (usize, Stop) {
        self.0.first_key_value().map(|(position, stop)| (*position, *stop)).expect("the first stop stays")
    }

    pub fn next(&self) -> Option<usize> {
        self.0.keys().nth(1).copied()
    }

    /// The stop that a sequence of so many tokens has just come to, if it has.
    pub fn arrive(&mut self, computed: usize) -> Option<Stop> {
        (self.next() == Some(computed)).then(|| {
            self.0.pop_first();
            self.reached().1
        })
    }

    /// Whether a snapshot after so many tokens would pay.
    pub fn is_worth_taking(&self, computed: usize) -> bool {
        computed >= self.reached().0 + LEAST_GAIN
    }
}
