//! Compressed attention, as data. Beside a window of tokens, queries see entries that each sum up a run of tokens.
//!
//! An entry is a softmax over its tokens, taken for each dimension alone. That can be kept running, so a page of the
//! window's group holds only the softmax after its last token. Such a page cannot be rewound: a prefix is reused in
//! whole pages.

use crate::{Attention, Chunk, KvType, PAGE_TOKENS, PageId, Vector};

#[derive(Clone)]
pub struct Compression {
    pub entries: Pooling,
    /// Without one, a query sees every finished entry.
    pub indexer: Option<Indexer>,
}

/// Chooses a token's entries. An entry's score is a weighted sum, over the indexer's heads, of the positive products of
/// query and key. Of equal scores, the earlier entry wins.
#[derive(Clone)]
pub struct Indexer {
    pub keys: Pooling,
    pub top: usize,
}

/// Makes one entry of each `ratio` tokens, which is rotated as the first of them.
#[derive(Clone)]
pub struct Pooling {
    /// How entries are normalized, rotated, kept and read. It is latent, with one head of keys.
    pub attention: Attention,
    /// A divisor or a multiple of a page's tokens.
    pub ratio: usize,
    /// Whether a token has two sets of values and gates: one for the next entry, and then one for its own.
    pub overlaps: bool,
    /// For each place in a run, what is added to a token's gates.
    pub bias: Vector,
}

impl Pooling {
    /// The values, and the gates, that a token brings.
    pub fn width(&self) -> usize {
        self.attention.key_dim * (1 + usize::from(self.overlaps))
    }

    /// Only the last of each so many entries of the group's page table is a page: no entry ends in the others.
    pub fn stride(&self) -> usize {
        self.ratio.div_ceil(PAGE_TOKENS)
    }

    pub fn page_bytes(&self, kv: KvType) -> usize {
        self.per_page() * self.attention.page_bytes(kv) / PAGE_TOKENS
    }

    /// What the running softmax takes in each page of the window's group: a peak, a total and a sum for each gate.
    pub fn state_bytes(&self) -> usize {
        3 * self.width() * size_of::<f32>()
    }

    pub(crate) fn per_page(&self) -> usize {
        PAGE_TOKENS.div_ceil(self.ratio)
    }

    /// Back ends keep entries as they keep tokens. This many such pages hold a pool of `pages`.
    pub(crate) fn packed_pages(&self, pages: usize) -> usize {
        (pages * self.per_page()).div_ceil(PAGE_TOKENS)
    }

    /// The packed page and the slot of a sequence's entry.
    pub(crate) fn cell(&self, chunk: &Chunk, entry: usize) -> (PageId, usize) {
        let page = chunk.pages[self.attention.group][((entry + 1) * self.ratio - 1) / PAGE_TOKENS];
        let cell = page.0 as usize * self.per_page() + entry % self.per_page();
        (PageId((cell / PAGE_TOKENS) as u32), cell % PAGE_TOKENS)
    }

    /// The entries that are finished once the token at `position` is in.
    pub(crate) fn finished(&self, position: usize) -> usize {
        (position + 1) / self.ratio
    }
}

impl Attention {
    /// The entries' pooling and then the indexer's, as far as this layer has them.
    pub fn poolings(&self) -> impl Iterator<Item = &Pooling> {
        (self.compression.iter())
            .flat_map(|layer| [&layer.entries].into_iter().chain(layer.indexer.as_ref().map(|indexer| &indexer.keys)))
    }

    pub(crate) fn indexer(&self) -> Option<&Indexer> {
        self.compression.as_ref()?.indexer.as_ref()
    }
}
