//! The pieces that attention is cut into, and what one thread needs in order to attend.

use std::ops::Range;

use super::words::WordTiles;
use crate::cpu::kv_cache::TILE;
use crate::cpu::region::Region;
use crate::cpu::simd::Simd;
use crate::error::Result;
use crate::{BackendLayout, KvCache, KvType};

/// The most queries in a task: enough to pay for bringing a block of pages into cache.
pub(super) const TASK_QUERIES: usize = 96;
/// The pages between two updates of the online softmax.
pub(super) const BLOCK_PAGES: usize = 4;
pub(super) const BLOCK_TOKENS: usize = BLOCK_PAGES * TILE;
pub(super) const MOST_QUERIES: usize = 8;

/// The queries in a tile. Six by two sums, two lines and a broadcast fit in AVX2's registers.
pub(super) const fn tile_queries<S: Simd>() -> usize {
    if S::LANES == 16 { MOST_QUERIES } else { 6 }
}

/// Cuts queries into tiles of nearly one size.
pub(super) fn query_tiles<S: Simd>(queries: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let tiles = queries.len().div_ceil(tile_queries::<S>());
    let start = move |tile: usize| queries.start + queries.len() * tile / tiles;
    (0..tiles).map(move |tile| start(tile)..start(tile + 1))
}

/// The padded widths of the widest key and value, and the bytes of the largest block of latent pages.
#[derive(Clone, Copy)]
pub(crate) struct AttentionSizes {
    key: usize,
    pub(super) value: usize,
    latent: usize,
}

impl AttentionSizes {
    pub fn of(layout: &BackendLayout) -> AttentionSizes {
        let most =
            |size: fn(&KvCache) -> usize| layout.most(|cache| if cache.compressor.is_none() { size(cache) } else { 0 });
        AttentionSizes {
            key: most(|cache| cache.key_dim.next_multiple_of(TILE)),
            value: most(|cache| cache.value_dim.next_multiple_of(TILE)),
            latent: most(|cache| if cache.latent { BLOCK_PAGES * cache.page_bytes(KvType::F16) } else { 0 }),
        }
    }

    fn words(self) -> usize {
        WordTiles::<true>::room(self.key) + WordTiles::<false>::room(self.value)
    }

    pub fn bytes(self) -> usize {
        let floats = TASK_QUERIES * (self.key + 2 * self.value) + MOST_QUERIES * BLOCK_TOKENS + self.words();
        floats * size_of::<f32>() + self.latent
    }
}

pub(crate) struct AttentionScratch {
    pub(super) queries: Region<f32>,
    /// Each query's weighted sum of values: over the partitions so far, and over the current one.
    pub(super) sums: Region<f32>,
    pub(super) partition_sums: Region<f32>,
    pub(super) block: BlockScratch,
}

/// For one block of pages.
pub(super) struct BlockScratch {
    /// Latent pages, as keys.
    pub transposed: Region<u8>,
    /// Of one tile of queries.
    pub scores: Region<f32>,
    /// For the keys' [`WordTiles`], and then the values'.
    pub words: Region<f32>,
}

impl AttentionScratch {
    pub fn new(sizes @ AttentionSizes { key, value, latent }: AttentionSizes) -> Result<AttentionScratch> {
        Ok(AttentionScratch {
            queries: Region::new(TASK_QUERIES * key)?,
            sums: Region::new(TASK_QUERIES * value)?,
            partition_sums: Region::new(TASK_QUERIES * value)?,
            block: BlockScratch {
                transposed: Region::new(latent)?,
                scores: Region::new(MOST_QUERIES * BLOCK_TOKENS)?,
                words: Region::new(sizes.words())?,
            },
        })
    }
}
