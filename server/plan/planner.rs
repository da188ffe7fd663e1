//! The rules that give the window and the number of offloaded layers.
//!
//! The window comes first. Left to itself, the plan secures a window that an agent can work in, and moves layers to the
//! CPU until that fits. Only when every layer is on a card does the window grow beyond it. So more memory never gives a
//! smaller window.

use candor_kernels::PAGE_TOKENS;

use super::inputs::{Context, GpuLayers, Planner};
use super::placement::largest_in_pages;

/// An agent's first request alone takes up to 14,000 tokens.
const SECURED_WINDOW: usize = 32_768;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Solution {
    pub window: usize,
    /// How many of the last layers are on cards.
    pub offloaded: usize,
}

/// Why the flags have no solution.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Obstacle {
    #[error(
        "{flag} {tokens} is above the model's trained window of {trained} tokens. Ask for {trained} or less, or extend \
         the model with --rope-scaling yarn --rope-scale S --yarn-orig-ctx L, which makes its trained window S x L"
    )]
    AboveTrained { flag: &'static str, tokens: usize, trained: usize },
    #[error("--ctx {tokens} is below --min-ctx {floor}; change one of them")]
    BelowFloor { tokens: usize, floor: usize },
    #[error("no GPU has room for one layer and a cache of {0} tokens")]
    NoRoomOnCards(usize),
    #[error("not enough memory")]
    Memory,
}

impl Planner<'_> {
    /// The file's scaling counts only for a number that the declared window does not reach.
    pub(super) fn trained(&self) -> usize {
        let asked = if let Context::Exactly(tokens) = self.flags.context { tokens } else { self.floor() };
        if asked > self.model.trained { self.model.scaled } else { self.model.trained }
    }

    pub(super) fn floor(&self) -> usize {
        self.flags.min_context.unwrap_or(0)
    }

    /// The window that ample memory would give.
    pub(super) fn wanted(&self) -> usize {
        match self.flags.context {
            Context::Auto | Context::Max => self.trained(),
            Context::Exactly(tokens) => tokens,
        }
    }

    /// The window below which the plan is refused.
    pub(super) fn required(&self) -> usize {
        let least = self.floor().max(PAGE_TOKENS).min(self.wanted());
        if self.flags.context == Context::Auto { least } else { self.wanted() }
    }

    /// The window that layers leave the cards for.
    pub(super) fn secured(&self) -> usize {
        self.required().max(SECURED_WINDOW).min(self.wanted())
    }

    /// The number of offloaded layers, unless the plan is to choose it.
    pub(super) fn fixed_count(&self) -> Option<usize> {
        match self.flags.gpu_layers {
            _ if self.cards.is_empty() => Some(0),
            GpuLayers::Last(count) => Some(count.min(self.model.layers)),
            GpuLayers::Auto => None,
        }
    }

    pub(super) fn solve(&self) -> Result<Solution, Obstacle> {
        let (wanted, floor, trained) = (self.wanted(), self.floor(), self.model.scaled);
        for (flag, tokens) in [("--ctx", wanted), ("--min-ctx", floor)] {
            if tokens > trained {
                return Err(Obstacle::AboveTrained { flag, tokens, trained });
            }
        }
        if wanted < floor {
            return Err(Obstacle::BelowFloor { tokens: wanted, floor });
        }
        let (secured, required) = (self.secured(), self.required());
        let all = || Some(self.model.layers).filter(|&all| self.runs(all, secured));
        // A floor need not be whole pages, so it may fit where the next page does not.
        match self.fixed_count().or_else(all) {
            Some(count) if !self.runs(count, required) => Err(Obstacle::Memory),
            Some(count) => Ok(Solution { window: self.largest_window(count, wanted).max(required), offloaded: count }),
            None if self.lacks_card() => Err(Obstacle::NoRoomOnCards(secured)),
            None => {
                let window = self.largest_split_window(secured).max(required);
                Ok(Solution { window, offloaded: self.split_for(window).ok_or(Obstacle::Memory)? })
            }
        }
    }

    /// Whether a card must be used, and none has room.
    pub(super) fn lacks_card(&self) -> bool {
        self.flags.needs_card && self.fixed_count().is_none() && self.most_offloaded(self.secured()) == 0
    }

    /// The largest window up to `most` that some split of the layers runs.
    pub(super) fn largest_split_window(&self, most: usize) -> usize {
        largest_in_pages(most, |window| self.split_for(window).is_some())
    }

    /// The most offloaded layers with which a window runs. Fewer only cost the host more, until with none at all it
    /// is spared the cards' driver.
    fn split_for(&self, window: usize) -> Option<usize> {
        let allowed = |&count: &usize| count > 0 || !self.flags.needs_card;
        [self.most_offloaded(window), 0].into_iter().filter(allowed).find(|&count| self.runs(count, window))
    }
}
