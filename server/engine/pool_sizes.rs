//! How many pages a sequence needs in each cache group. The plan sizes the pools with the same arithmetic that
//! the cache spends them by.

use candor_kernels::{Limits, PAGE_TOKENS};
use candor_models::PagePolicy;

/// Tokens kept behind a sliding window, so that a prompt that departs from the last one a little before its end
/// (a reply that the template renders differently, say) can still resume there.
pub(super) const REWIND: usize = 128;

/// Sliding windows kept for the prefix cache beyond those of the running requests: a conversation's shared opening,
/// the end of its last prompt and the end of its last reply.
const CACHED_WINDOWS: usize = 3;

/// The sizes of the page pools.
#[derive(Clone, Debug)]
pub(crate) struct PoolSizes {
    /// How many pages' worth of tokens the cache knows at most. A group that keeps every token has as many.
    pub pages: usize,
    pub groups: Vec<PoolSize>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct PoolSize {
    pub policy: PagePolicy,
    pub pages: usize,
}

impl PoolSizes {
    /// Pools in which any sequence of up to `pages` pages runs.
    pub(crate) fn new(pages: usize, groups: impl Iterator<Item = PagePolicy>, limits: Limits) -> Self {
        let size = |PagePolicy { window, stride, .. }| {
            let Some(window) = window else { return pages / stride };
            let windows = sliding_pages(window).saturating_mul(limits.sequences + CACHED_WINDOWS);
            pages.min(windows.saturating_add(limits.batch_tokens.div_ceil(PAGE_TOKENS)))
        };
        Self { pages, groups: groups.map(|policy| PoolSize { policy, pages: size(policy) }).collect() }
    }
}

/// The most pages that a window and its rewind can touch.
fn sliding_pages(window: usize) -> usize {
    window.saturating_add(REWIND).div_ceil(PAGE_TOKENS) + 1
}

impl PoolSize {
    /// The first page that the token at `position` attends to.
    pub(super) fn first_visible(self, position: usize) -> usize {
        self.policy.window.map_or(0, |window| (position + 1).saturating_sub(window) / PAGE_TOKENS)
    }

    /// The first page that a sequence holds when its next token is at `position`.
    pub(super) fn first_held(self, position: usize) -> usize {
        self.first_visible(position.saturating_sub(REWIND))
    }

    /// The pages that a sequence must be able to hold in order to reach a length of `tokens`.
    pub(super) fn demand(self, tokens: usize) -> usize {
        self.pages_among(tokens.div_ceil(PAGE_TOKENS)).min(self.policy.window.map_or(usize::MAX, sliding_pages))
    }

    /// How many of this many entries of a block table need a page.
    pub(super) fn pages_among(self, entries: usize) -> usize {
        entries / self.policy.stride
    }

    /// The longest block table that needs no more than `pages`.
    pub(super) fn entries_for(self, pages: usize) -> usize {
        (pages + 1) * self.policy.stride - 1
    }

    /// Whether entry `index` of a page table needs a page.
    pub(super) fn needs_page(self, index: usize) -> bool {
        (index + 1).is_multiple_of(self.policy.stride)
    }
}
