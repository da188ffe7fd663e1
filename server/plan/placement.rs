//! Which layers go on which GPU, and what they cost there.
//!
//! GPUs take the last layers, in runs. Each card that is used adds a hand-over to every step, so a model gets the
//! fewest that give it the best window, and its layers are shared among those so that the pool is as large as can be.

use std::ops::Range;

use candor_kernels::cuda::table_bytes_per_page;
use candor_kernels::{Limits, PAGE_TOKENS};
use candor_models::Share;

use super::budget::{cache_bytes, largest, sum};
use super::{Device, Memory, Source};

/// Left free on a card, for graphs and cuBLAS kernels that the warm-up did not call for.
const MARGIN_BYTES: u64 = 96 << 20;

/// The value of `--gpu-layers`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum GpuLayers {
    Auto,
    /// A number above the model's layers means all of them.
    Last(usize),
}

#[derive(Clone, Debug)]
pub(crate) struct Card {
    pub name: String,
    /// Only the source counts if that is [`Source::Shared`].
    pub memory: Memory,
    /// What the context, the kernels, cuBLAS and graphs take.
    pub overhead_bytes: u64,
    pub estimated: bool,
}

impl Card {
    /// An integrated GPU keeps its estimate. Its driver counts the host's page cache as used, so merely reading the
    /// model's file would look like an overhead of that size.
    pub(crate) fn measured(&mut self, overhead_bytes: u64) {
        if self.memory.source != Source::Shared {
            (self.overhead_bytes, self.estimated) = (overhead_bytes, false);
        }
    }
}

/// Consecutive layers on one card.
#[derive(Clone, Debug)]
pub(crate) struct Run {
    pub card: Card,
    pub layers: Range<usize>,
    pub share: Share,
}

impl Run {
    pub(super) fn cost(&self, pool_pages: usize, limits: Limits) -> Device {
        let Share { weights_bytes, scratch_bytes, ref groups } = self.share;
        let tables = (pool_pages as u64).saturating_mul((groups.len() * table_bytes_per_page(limits)) as u64);
        Device {
            name: self.card.name.clone(),
            layers: self.layers.clone().collect(),
            measured_by: self.card.memory.source,
            available_bytes: self.card.memory.bytes,
            weights_bytes,
            scratch_bytes,
            reserve_bytes: sum([self.card.overhead_bytes, MARGIN_BYTES, tables]),
            reserve_is_estimate: self.card.estimated,
            kv_bytes: cache_bytes(groups, pool_pages, limits),
        }
    }

    /// Whether the card has room for a window. A budget that is shared with the host is not this run's to judge.
    pub(crate) fn holds(&self, window: usize, limits: Limits) -> bool {
        self.card.memory.source == Source::Shared || self.cost(window.div_ceil(PAGE_TOKENS), limits).fits()
    }
}

pub(crate) struct Placement<'a> {
    /// In order of preference.
    pub cards: &'a [Card],
    pub layers: usize,
    pub share: &'a dyn Fn(Range<usize>) -> Share,
    pub limits: Limits,
}

impl Placement<'_> {
    /// The runs, in the order of their layers. `auto` takes as many layers as leave room for the `required` window.
    /// A number is always placed, whether or not it fits, so that the refusal can show the arithmetic.
    pub(crate) fn place(&self, asked: GpuLayers, required: usize, wanted: usize) -> Vec<Run> {
        let placed = |runs: &[Run]| runs.first().map_or(0, |run| self.layers - run.layers.start);
        let count = match asked {
            GpuLayers::Auto => placed(&self.fill(self.cards.len(), self.layers, required)),
            GpuLayers::Last(count) => count.min(self.layers),
        };
        if count == 0 || self.cards.is_empty() {
            return Vec::new();
        }
        let most = wanted.div_ceil(PAGE_TOKENS).saturating_mul(self.limits.sequences);
        let fill = |cards, pages: usize| self.fill(cards, count, pages.saturating_mul(PAGE_TOKENS));
        let pools =
            (1..=self.cards.len()).map(|cards| (cards, largest(most, |pages| placed(&fill(cards, pages)) == count)));
        let best = pools.rev().max_by_key(|(_, pages)| wanted.div_ceil(PAGE_TOKENS).min(*pages));
        let mut runs = match best {
            Some((cards, pages @ 1..)) => fill(cards, pages),
            _ => fill(self.cards.len(), 1),
        };
        if placed(&runs) < count {
            let (card, end) = runs.first().map_or((&self.cards[0], self.layers), |run| (&run.card, run.layers.end));
            let overfull = self.run(card, self.layers - count..end);
            runs.splice(..runs.len().min(1), [overfull]);
        }
        runs
    }

    /// From the last layer back, each of the first `cards` takes as many of `count` layers as it holds beside a pool.
    fn fill(&self, cards: usize, count: usize, pool_tokens: usize) -> Vec<Run> {
        let (mut runs, mut end) = (Vec::new(), self.layers);
        for card in &self.cards[..cards] {
            let left = count - (self.layers - end);
            let taken = largest(left, |taken| self.run(card, end - taken..end).holds(pool_tokens, self.limits));
            if taken > 0 {
                runs.insert(0, self.run(card, end - taken..end));
                end -= taken;
            }
        }
        runs
    }

    fn run(&self, card: &Card, layers: Range<usize>) -> Run {
        Run { card: card.clone(), share: (self.share)(layers.clone()), layers }
    }
}
