//! What stays on the host when the cards cannot hold a model beside its window.
//!
//! A token reads a few of a layer's experts but all of its attention and cache, so experts leave the cards first, from
//! the first layer on. Whole layers follow only when no experts are left to move.

use std::cmp::Reverse;

use super::inputs::{ExpertsOn, Planner};
use super::placement::largest;

/// The work of the cards together, and so that of the host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Split {
    /// How many of the last layers are on cards.
    pub offloaded: usize,
    /// The `--n-cpu-moe` that the plan adds to the user's flags.
    pub n_cpu_moe: usize,
}

impl Split {
    /// With the experts where the flags put them.
    pub(super) fn of_layers(offloaded: usize) -> Split {
        Split { offloaded, n_cpu_moe: 0 }
    }
}

impl Planner<'_> {
    /// The layers whose experts are to be on the host, offloaded or not. With no layer on a card there are none.
    pub(super) fn cpu_experts(&self, split: Split) -> Vec<usize> {
        let on_cpu =
            |layer: &usize| self.flags.experts.get(layer).map_or(*layer < split.n_cpu_moe, |on| *on == ExpertsOn::Cpu);
        self.model.expert_layers.iter().copied().filter(|_| split.offloaded > 0).filter(on_cpu).collect()
    }

    /// How many of the offloaded layers have their experts on the host.
    pub(super) fn host_expert_count(&self, split: Split) -> usize {
        self.cpu_experts(split).into_iter().filter(|layer| layer + split.offloaded >= self.model.layers).count()
    }

    /// Greater for the faster of two splits.
    pub(super) fn rank(&self, split: Split) -> (usize, Reverse<usize>) {
        (split.offloaded, Reverse(self.host_expert_count(split)))
    }

    /// Two splits that the cards hold beside a window, the faster first: one that moves experts, and one that moves
    /// only whole layers. The second needs no memory for streaming and none for a further CPU back end, so it is the
    /// faster if the experts are tiny, and it may fit a host that the first does not.
    pub(super) fn splits(&self, window: usize) -> [Split; 2] {
        let all = self.model.layers;
        let whole = self.most_offloaded(0, window);
        if whole.offloaded == all || self.model.expert_layers.is_empty() {
            return [whole; 2];
        }
        let moved = self.fewest_experts_moved(all, window).unwrap_or_else(|| self.most_offloaded(all, window));
        if self.rank(moved) > self.rank(whole) { [moved, whole] } else { [whole, moved] }
    }

    /// The least `--n-cpu-moe` with which the cards hold so many layers beside a window.
    pub(super) fn fewest_experts_moved(&self, offloaded: usize, window: usize) -> Option<Split> {
        let holds = |n_cpu_moe| self.cards_hold(Split { offloaded, n_cpu_moe }, window);
        // The first experts to move cost each card the memory for streaming, which may be more than they free. All
        // later ones only free memory, so the search is sound once none at all has been ruled out.
        if holds(0) {
            return Some(Split::of_layers(offloaded));
        }
        let all = self.model.layers;
        holds(all).then(|| Split { offloaded, n_cpu_moe: largest(all, |n_cpu_moe| !holds(n_cpu_moe)) + 1 })
    }

    /// The most tokens of prompts in a step that running replies wait for: the cards' figure, as far as the CPU's part
    /// of such a step takes no longer than it would with the whole model.
    pub(super) fn prefill_beside_decodes(&self, split: Split) -> usize {
        let (all, on_cpu) = (self.model.layers, self.host.device.prefill_beside_decodes());
        let Some(&card) = self.cards.first().filter(|_| split.offloaded > 0) else { return on_cpu };
        let on_card = card.device.prefill_beside_decodes();
        let beside = |cpu_layers| (on_cpu * all).checked_div(cpu_layers).map_or(on_card, |tokens| tokens.min(on_card));
        let computed = beside(all - split.offloaded + self.host_expert_count(split));
        // Streaming the experts takes as long for few tokens as for many, so a step that does may as well be large.
        if computed < self.streaming_rows() { computed } else { beside(all - split.offloaded) }
    }

    /// The fewest tokens in a batch for which experts on the host are streamed to the cards.
    pub(super) fn streaming_rows(&self) -> usize {
        self.cards
            .first()
            .map_or(0, |&card| self.footprint(card, 0..self.model.layers, self.limits(true)).streaming_rows)
    }
}
