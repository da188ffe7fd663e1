//! What a layer keeps of the tokens that it has seen, as data. A cache is a value of its own: any attention that is
//! given it may read it, whichever layer wrote it.
//!
//! Beside a window of tokens, DeepSeek-V4 keeps compressed entries, each of which sums up a run of tokens. An entry is
//! a softmax over its tokens, taken for each dimension alone. That can be kept running, so a page of the window's group
//! holds only the softmax after its last token. Such a page cannot be rewound: a prefix is reused in whole pages.

use std::ops::Index;
use std::sync::Arc;

use crate::error::{Result, fail};
use crate::{Attention, KvType, PAGE_TOKENS, PageId, RmsNorm, Rope, Vector};

/// Numbers a model's caches and recurrent states from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CacheId(pub usize);

/// One paged cache of keys and values.
#[derive(Clone)]
pub struct KvCache {
    pub id: CacheId,
    /// Which of a chunk's block tables addresses it.
    pub group: usize,
    pub kv_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The values are the leading `value_dim` entries of the keys, and are cached only once, as in MLA.
    pub latent: bool,
    /// The sliding window: key `j` is visible to query `p` if `|p - j|` is less than this.
    pub window: Option<usize>,
    /// Whether a query sees the later tokens of its chunk too, as in an encoder.
    pub bidirectional: bool,
    pub key_norm: Option<RmsNorm>,
    pub value_norm: Option<RmsNorm>,
    /// Rotates the keys, and the queries that read them.
    pub rope: Arc<Rope>,
    /// With one, the cache holds compressed entries in place of tokens. It is then latent, with one head.
    pub compressor: Option<Compressor>,
}

/// Makes one entry of each `ratio` tokens: `Σₜ softmax(gates + bias)ₜ · valuesₜ`, rotated as the first of them.
#[derive(Clone)]
pub struct Compressor {
    /// A divisor or a multiple of a page's tokens.
    pub ratio: usize,
    /// Whether a token has two sets of values and gates: one for the next entry, and then one for its own.
    pub overlaps: bool,
    /// The absolute position embedding, `ape`: for each place in a run, what is added to a token's gates.
    pub bias: Vector,
    /// The group whose pages hold the running softmax.
    pub state_group: usize,
}

/// The entries that compressed attention sees beside its window.
#[derive(Clone)]
pub struct CompressedKv {
    pub entries: KvCache,
    /// Without one, a query sees every finished entry.
    pub indexer: Option<Indexer>,
}

/// The lightning indexer, which picks a token's entries: the `top_k` by `Σₕ weightₕ · relu(queryₕ · key)`. Of equal
/// scores, the earlier entry wins.
#[derive(Clone)]
pub struct Indexer {
    pub queries: Attention,
    pub keys: KvCache,
    pub top_k: usize,
}

impl CompressedKv {
    /// The entries, and then the indexer's keys if there are any.
    pub fn caches(&self) -> impl Iterator<Item = &KvCache> {
        [&self.entries].into_iter().chain(self.indexer.as_ref().map(|indexer| &indexer.keys))
    }
}

impl KvCache {
    /// Keeps every token's key and value, each `dim` wide, in the first group.
    pub fn plain(id: CacheId, kv_heads: usize, dim: usize, rope: Arc<Rope>) -> KvCache {
        KvCache {
            id,
            group: 0,
            kv_heads,
            key_dim: dim,
            value_dim: dim,
            latent: false,
            window: None,
            bidirectional: false,
            key_norm: None,
            value_norm: None,
            rope,
            compressor: None,
        }
    }

    /// The tokens in an entry.
    pub fn ratio(&self) -> usize {
        self.compressor.as_ref().map_or(1, |compressor| compressor.ratio)
    }

    /// Only the last of each so many entries of the group's block table is a page: no entry ends in the others.
    pub fn stride(&self) -> usize {
        self.ratio().div_ceil(PAGE_TOKENS)
    }

    /// What it takes of each page of its group.
    pub fn page_bytes(&self, kv: KvType) -> usize {
        self.entries_per_page() * self.packed_page_bytes(kv) / PAGE_TOKENS
    }

    /// What it takes of each page of a compressor's `state_group`: a peak, a total and a sum for each gate.
    pub fn state_bytes(&self) -> usize {
        3 * self.compressor_width() * size_of::<f32>()
    }

    /// The values, and the gates, that a token brings to the compressor.
    pub fn compressor_width(&self) -> usize {
        self.compressor.as_ref().map_or(0, |compressor| self.key_dim * (1 + usize::from(compressor.overlaps)))
    }

    pub(crate) fn entries_per_page(&self) -> usize {
        PAGE_TOKENS.div_ceil(self.ratio())
    }

    /// Back ends pack entries as they do tokens, 32 to a page. This many such pages hold a pool of `pages`.
    pub(crate) fn packed_pages(&self, pages: usize) -> usize {
        (pages * self.entries_per_page()).div_ceil(PAGE_TOKENS)
    }

    pub(crate) fn packed_page_bytes(&self, kv: KvType) -> usize {
        self.kv_heads * self.head_bytes(kv)
    }

    /// A packed page holds each head's keys and values in tiles of 32 tokens by 32 dimensions.
    pub(crate) fn head_bytes(&self, kv: KvType) -> usize {
        let value_tiles = if self.latent { 0 } else { self.value_dim.div_ceil(32) };
        self.key_dim.div_ceil(32) * kv.keys.tile_bytes() + value_tiles * kv.values.tile_bytes()
    }

    /// The packed page and the slot of an entry whose last token is in `page`.
    pub(crate) fn cell_in(&self, page: PageId, entry: usize) -> (PageId, usize) {
        let cell = page.0 as usize * self.entries_per_page() + entry % self.entries_per_page();
        (PageId((cell / PAGE_TOKENS) as u32), cell % PAGE_TOKENS)
    }

    /// The packed page and the slot of a sequence's entry.
    pub(crate) fn cell(&self, block_tables: &[Vec<PageId>], entry: usize) -> (PageId, usize) {
        self.cell_in(block_tables[self.group][((entry + 1) * self.ratio() - 1) / PAGE_TOKENS], entry)
    }

    /// The entries that are finished once the token at `position` is in.
    pub(crate) fn finished(&self, position: usize) -> usize {
        (position + 1) / self.ratio()
    }

    pub(crate) fn first_visible(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }

    /// How many tokens after its own a query may see.
    pub(crate) fn lookahead(&self) -> usize {
        if self.bidirectional { self.window.map_or(usize::MAX, |window| window - 1) } else { 0 }
    }

    /// Where what a query sees ends, in a chunk that ends at `chunk_end`.
    pub(crate) fn visible_end(&self, position: usize, chunk_end: usize) -> usize {
        chunk_end.min((position + 1).saturating_add(self.lookahead()))
    }

    /// The shapes that kernels rely on to keep their threads apart.
    pub(crate) fn check(&self) -> Result<()> {
        let ratio = self.ratio();
        let aligned = ratio > 0 && (ratio.is_multiple_of(PAGE_TOKENS) || PAGE_TOKENS.is_multiple_of(ratio));
        let compressible = self.latent && self.kv_heads == 1 && self.key_dim.is_multiple_of(32);
        if !aligned
            || (self.compressor.is_some() && !compressible)
            || (self.latent && self.value_dim > self.key_dim)
            || (self.bidirectional && self.compressor.is_some())
            || self.window == Some(0)
        {
            fail!("cache {} has a shape that the kernels do not take", self.id.0);
        }
        Ok(())
    }
}

/// What a back end has made for each cache of its layout.
pub(crate) struct ByCacheId<T>(Vec<Option<T>>);

impl<T> ByCacheId<T> {
    pub fn new(caches: &[KvCache], mut make: impl FnMut(&KvCache) -> Result<T>) -> Result<ByCacheId<T>> {
        let mut all = Vec::new();
        for cache in caches {
            all.resize_with(all.len().max(cache.id.0 + 1), || None);
            all[cache.id.0] = Some(make(cache)?);
        }
        Ok(ByCacheId(all))
    }

    pub fn get(&self, cache: &KvCache) -> Result<&T> {
        match self.0.get(cache.id.0) {
            Some(Some(made)) => Ok(made),
            _ => fail!("cache {} is not on this device", cache.id.0),
        }
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().flatten()
    }
}

impl<T> Index<&KvCache> for ByCacheId<T> {
    type Output = T;

    fn index(&self, cache: &KvCache) -> &T {
        self.get(cache).expect("the layout has every cache that is used")
    }
}
