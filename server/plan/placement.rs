//! Which of the offloaded layers go on which card.
//!
//! Cards take the last layers, in runs. Each card that is used adds a hand-over to every step, so a model gets the
//! fewest that hold its window, and its layers are shared among those so that the pool is as large as can be.

use std::ops::Range;

use candor_kernels::PAGE_TOKENS;

use super::inputs::{PACKED_INPUTS, Planner};
use super::planner::SECURED_WINDOW;
use super::split::Split;
use crate::device::Assignment;

/// Consecutive layers on one of the planner's cards.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Offload {
    pub card: usize,
    pub stage: Assignment,
}

/// A split, shared among the cards.
pub(super) struct Placement {
    /// Each card's run of layers, in the order of those.
    pub runs: Vec<(usize, Range<usize>)>,
    /// As [`Planner::cpu_experts`] gives them.
    pub cpu_experts: Vec<usize>,
}

impl Placement {
    fn offloaded(&self) -> usize {
        self.runs.iter().map(|(_, layers)| layers.len()).sum()
    }

    /// Those of these layers whose experts are on the host.
    pub(super) fn host_experts(&self, layers: &Range<usize>) -> &[usize] {
        let place = |bound| self.cpu_experts.partition_point(|&layer| layer < bound);
        &self.cpu_experts[place(layers.start)..place(layers.end)]
    }

    pub(super) fn offloads(&self) -> Vec<Offload> {
        let stage = |layers: &Range<usize>| Assignment {
            layers: layers.clone(),
            host_experts: self.host_experts(layers).to_vec(),
        };
        self.runs.iter().map(|(card, layers)| Offload { card: *card, stage: stage(layers) }).collect()
    }
}

impl Planner<'_> {
    /// The split with the most layers that the cards hold beside a window, given which experts they are spared.
    pub(super) fn most_offloaded(&self, n_cpu_moe: usize, window: usize) -> Split {
        let all = Split { offloaded: self.model.layers, n_cpu_moe };
        Split { offloaded: self.fill(self.cards.len(), all, pages(window)).offloaded(), n_cpu_moe }
    }

    pub(super) fn cards_hold(&self, split: Split, window: usize) -> bool {
        self.fill(self.cards.len(), split, pages(window)).offloaded() == split.offloaded
    }

    /// Whether a window runs: the cards hold their part, and the host the rest.
    pub(super) fn runs(&self, split: Split, window: usize) -> bool {
        let placement = self.fill(self.cards.len(), split, pages(window));
        placement.offloaded() == split.offloaded && self.fits(&placement, window, pages(window))
    }

    /// The largest window up to `most` that runs with a split: `most`, whole pages, or 0.
    pub(super) fn largest_window(&self, split: Split, most: usize) -> usize {
        largest_in_pages(most, |window| self.runs(split, window))
    }

    /// Places a split's layers, in their order. They are placed even if they do not fit, so that a refusal can show the
    /// arithmetic.
    pub(super) fn place(&self, split: Split, window: usize) -> Placement {
        let holds = |cards, pages| self.fill(cards, split, pages).offloaded() == split.offloaded;
        if let Some(cards) = (0..=self.cards.len()).find(|&cards| holds(cards, pages(window))) {
            return self.fill(cards, split, largest(self.most_pages(window), |pages| holds(cards, pages)));
        }
        // As evenly as the largest window that they do hold would have them.
        let mut placement =
            self.fill(self.cards.len(), split, largest(pages(window), |pages| holds(self.cards.len(), pages)));
        let first = self.model.layers - split.offloaded;
        match placement.runs.first_mut() {
            Some((_, overfull)) => overfull.start = first,
            None => placement.runs.push((0, first..self.model.layers)),
        }
        placement
    }

    /// The pool is never more than a window for each running request. An embedder's inputs take turns, and need only a
    /// page each beyond one window.
    pub(super) fn most_pages(&self, window: usize) -> usize {
        match self.model.embedder {
            Some(_) => pages(window) + PACKED_INPUTS,
            None if self.flags.has_small_pool => {
                pages(window).saturating_mul(self.flags.parallel).min(pages(window.max(SECURED_WINDOW)))
            }
            None => pages(window).saturating_mul(self.flags.parallel),
        }
    }

    /// From the last layer back, each of the first `cards` takes as many of a split's layers as it holds beside a pool.
    /// Layers that share caches go together or not at all.
    fn fill(&self, cards: usize, split: Split, pool_pages: usize) -> Placement {
        let mut placement = Placement { runs: Vec::new(), cpu_experts: self.cpu_experts(split) };
        for card in 0..cards {
            let end = self.model.layers - placement.offloaded();
            // A budget that is shared with the host is not the card's alone to judge.
            let holds = |taken| {
                self.cards[card].measured.is_shared()
                    || self.card_cost(&placement, card, end - taken..end, pool_pages).fits()
            };
            let taken = largest(split.offloaded - placement.offloaded(), holds);
            if taken >= if placement.runs.is_empty() { self.model.tied_layers } else { 1 } {
                placement.runs.insert(0, (card, end - taken..end));
            }
        }
        placement
    }
}

/// The smallest pool that runs a window.
pub(super) fn pages(window: usize) -> usize {
    window.div_ceil(PAGE_TOKENS)
}

/// As [`largest`], among `most` and the smaller windows of whole pages.
pub(super) fn largest_in_pages(most: usize, holds: impl Fn(usize) -> bool) -> usize {
    let window = |pages: usize| most.min(pages.saturating_mul(PAGE_TOKENS));
    window(largest(pages(most), |pages| holds(window(pages))))
}

/// The largest number up to `most` for which `holds`, given that it then holds for all smaller ones. 0 if none.
pub(super) fn largest(most: usize, holds: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, most);
    while low < high {
        let middle = low + (high - low).div_ceil(2);
        if holds(middle) { low = middle } else { high = middle - 1 }
    }
    low
}
