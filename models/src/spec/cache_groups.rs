//! Sorting a model's caches into groups, each with one pool of pages and one block table for each sequence.

use candor_kernels::{KvCache, KvType};

use super::layer::Layer;

/// How a cache group spends pages on a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PagePolicy {
    /// The sliding window, or none if the group keeps everything.
    pub window: Option<usize>,
    /// Only the last of each so many entries of a block table needs a page.
    pub stride: usize,
    /// Whether a page that has gone further can stand in for its first tokens.
    pub rewinds: bool,
}

impl PagePolicy {
    /// For a group that keeps each token by itself.
    pub const fn of_tokens(window: Option<usize>) -> PagePolicy {
        PagePolicy { window, stride: 1, rewinds: true }
    }
}

/// Caches that spend pages alike, and so share a block table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheGroup {
    pub policy: PagePolicy,
    /// What one page takes, over all the group's layers.
    pub page_bytes: u64,
}

/// What a page of each of the model's groups takes in some of its caches.
pub(crate) fn cache_groups(policies: &[PagePolicy], caches: &[KvCache], kv: KvType) -> Vec<CacheGroup> {
    let mut groups: Vec<_> = policies.iter().map(|&policy| CacheGroup { policy, page_bytes: 0 }).collect();
    for cache in caches {
        groups[cache.group].page_bytes += cache.page_bytes(kv) as u64;
        if let Some(compressor) = &cache.compressor {
            groups[compressor.state_group].page_bytes += cache.state_bytes() as u64;
        }
    }
    groups
}

/// Gives each cache its group, and returns the groups. Those that keep everything come first.
pub(crate) fn assign_groups<'a>(layers: impl IntoIterator<Item = &'a mut Layer>) -> Vec<PagePolicy> {
    let mut layers: Vec<_> = layers.into_iter().filter_map(Layer::self_attn_mut).collect();
    let caches: Vec<_> = layers.iter_mut().flat_map(|self_attn| self_attn.caches_mut()).collect();
    let rewinds = caches.iter().all(|cache| cache.compressor.is_none());
    // An encoder has all its tokens at once, whatever its window.
    let window = |cache: &KvCache| cache.window.filter(|_| !cache.bidirectional);
    let policy = |cache: &KvCache| PagePolicy { window: window(cache), stride: cache.stride(), rewinds };
    let mut groups: Vec<_> = caches.iter().map(|cache| policy(cache)).collect();
    groups.sort();
    groups.dedup();
    let number = |cache: &KvCache| groups.partition_point(|group| *group < policy(cache));
    for self_attn in layers {
        // A compressor's state goes with the layer's own tokens.
        let state_group = number(&self_attn.cache);
        for cache in self_attn.caches_mut() {
            cache.group = number(cache);
            cache.compressor.iter_mut().for_each(|compressor| compressor.state_group = state_group);
        }
    }
    groups
}
