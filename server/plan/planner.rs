//! The rules that give the window, and choose among the splits that hold it.
//!
//! The window comes first. Left to itself, the plan secures a window that an agent can work in, and moves experts and then
//! layers to the CPU until that fits. Only when it has moved nothing does the window grow beyond it. So more memory
//! never gives a smaller window.

use candor_kernels::PAGE_TOKENS;

use super::inputs::{Context, GpuLayers, Planner};
use super::placement::largest_in_pages;
use super::split::Split;

/// An agent's first request alone takes up to 14,000 tokens.
pub(super) const SECURED_WINDOW: usize = 32_768;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Solution {
    pub window: usize,
    pub split: Split,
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
    #[error(
        "--gpu-layers {count} would part the last {tied} layers, which share caches and must be on one device; use \
         auto, 0, or at least {tied}"
    )]
    PartsTiedLayers { count: usize, tied: usize },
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

    /// The window that experts and layers leave the cards for.
    pub(super) fn secured(&self) -> usize {
        self.required().max(SECURED_WINDOW).min(self.wanted())
    }

    /// The split that the flags give, unless the plan is to choose it.
    pub(super) fn fixed_split(&self) -> Option<Split> {
        match self.flags.gpu_layers {
            _ if self.cards.is_empty() => Some(Split::of_layers(0)),
            GpuLayers::Last(count) => Some(Split::of_layers(count.min(self.model.layers))),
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
        let (count, tied) = (self.fixed_split().map_or(0, |split| split.offloaded), self.model.tied_layers);
        if (1..tied).contains(&count) {
            return Err(Obstacle::PartsTiedLayers { count, tied });
        }
        let (secured, required) = (self.secured(), self.required());
        let all = || Some(Split::of_layers(self.model.layers)).filter(|&all| self.runs(all, secured));
        // A floor need not be whole pages, so it may fit where the next page does not.
        match self.fixed_split().or_else(all) {
            Some(split) if !self.runs(split, required) => Err(Obstacle::Memory),
            Some(split) => Ok(Solution { window: self.largest_window(split, wanted).max(required), split }),
            None if self.lacks_card() => Err(Obstacle::NoRoomOnCards(secured)),
            None => {
                let window = self.largest_split_window(secured).max(required);
                Ok(Solution { window, split: self.split_for(window).ok_or(Obstacle::Memory)? })
            }
        }
    }

    /// Whether a card must be used, and none has room.
    pub(super) fn lacks_card(&self) -> bool {
        self.flags.needs_card && self.fixed_split().is_none() && self.splits(self.secured())[0].offloaded == 0
    }

    /// The largest window up to `most` that some split runs.
    pub(super) fn largest_split_window(&self, most: usize) -> usize {
        largest_in_pages(most, |window| self.split_for(window).is_some())
    }

    /// The fastest split with which a window runs. Moving more than the cards need only costs the host more, until with
    /// no layer on a card it is spared their driver.
    fn split_for(&self, window: usize) -> Option<Split> {
        let allowed = |split: &Split| split.offloaded > 0 || !self.flags.needs_card;
        self.splits(window)
            .into_iter()
            .chain([Split::of_layers(0)])
            .filter(allowed)
            .find(|&split| self.runs(split, window))
    }
}
