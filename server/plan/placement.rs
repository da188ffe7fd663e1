//! Which of the offloaded layers go on which card.
//!
//! Cards take the last layers, in runs. Each card that is used adds a hand-over to every step, so a model gets the
//! fewest that hold its window, and its layers are shared among those so that the pool is as large as can be.

use candor_kernels::PAGE_TOKENS;

use super::cost::Offload;
use super::inputs::Planner;

impl Planner<'_> {
    /// The most layers that the cards hold beside a window.
    pub(super) fn most_offloaded(&self, window: usize) -> usize {
        offloaded(&self.fill(self.cards.len(), self.model.layers, pages(window)))
    }

    /// Whether a window runs with this many layers on the cards and the others on the host.
    pub(super) fn runs(&self, count: usize, window: usize) -> bool {
        let offloads = self.fill(self.cards.len(), count, pages(window));
        offloaded(&offloads) == count && self.fits(&offloads, window, pages(window))
    }

    /// The largest window up to `most` that runs with `count` layers on the cards: `most`, whole pages, or 0.
    pub(super) fn largest_window(&self, count: usize, most: usize) -> usize {
        largest_in_pages(most, |window| self.runs(count, window))
    }

    /// Places `count` layers, in their order. They are placed even if they do not fit, so that a refusal can show the
    /// arithmetic.
    pub(super) fn place(&self, count: usize, window: usize) -> Vec<Offload> {
        let holds = |cards, pages| offloaded(&self.fill(cards, count, pages)) == count;
        if let Some(cards) = (0..=self.cards.len()).find(|&cards| holds(cards, pages(window))) {
            return self.fill(cards, count, largest(self.most_pages(window), |pages| holds(cards, pages)));
        }
        // As evenly as the largest window that they do hold would have them.
        let mut offloads =
            self.fill(self.cards.len(), count, largest(pages(window), |pages| holds(self.cards.len(), pages)));
        match offloads.first_mut() {
            Some(overfull) => overfull.layers.start = self.model.layers - count,
            None => offloads.push(Offload { card: 0, layers: self.model.layers - count..self.model.layers }),
        }
        offloads
    }

    /// The pool is never more than a window for each running request.
    pub(super) fn most_pages(&self, window: usize) -> usize {
        pages(window).saturating_mul(self.flags.parallel)
    }

    /// From the last layer back, each of the first `cards` takes as many of `count` layers as it holds beside a pool.
    fn fill(&self, cards: usize, count: usize, pool_pages: usize) -> Vec<Offload> {
        let (mut offloads, mut end) = (Vec::new(), self.model.layers);
        for card in 0..cards {
            let last = |taken| Offload { card, layers: end - taken..end };
            // A budget that is shared with the host is not the card's alone to judge.
            let holds =
                |taken| self.cards[card].measured.is_shared() || self.card_cost(&last(taken), pool_pages).fits();
            let taken = largest(count - offloaded(&offloads), holds);
            if taken > 0 {
                offloads.insert(0, last(taken));
                end -= taken;
            }
        }
        offloads
    }
}

fn offloaded(offloads: &[Offload]) -> usize {
    offloads.iter().map(|offload| offload.layers.len()).sum()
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
