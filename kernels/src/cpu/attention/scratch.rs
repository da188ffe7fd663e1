//! What one thread needs in order to attend.

use crate::cpu::kv_cache::TILE;
use crate::cpu::region::Region;
use crate::error::Result;
use crate::{BackendLayout, KvCache, KvType};

/// The most queries in a task: enough to pay for bringing a block of pages into cache.
pub(super) const TASK_QUERIES: usize = 96;
/// The pages between two updates of the online softmax.
pub(super) const BLOCK_PAGES: usize = 4;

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

    pub fn bytes(self) -> usize {
        TASK_QUERIES * (self.key + 2 * self.value) * size_of::<f32>() + self.latent
    }
}

pub(crate) struct AttentionScratch {
    pub(super) queries: Region<f32>,
    /// Each query's weighted sum of values: over the partitions so far, and over the current one.
    pub(super) sums: Region<f32>,
    pub(super) partition_sums: Region<f32>,
    pub(super) transposed: Region<u8>,
}

impl AttentionScratch {
    pub fn new(AttentionSizes { key, value, latent }: AttentionSizes) -> Result<AttentionScratch> {
        Ok(AttentionScratch {
            queries: Region::new(TASK_QUERIES * key)?,
            sums: Region::new(TASK_QUERIES * value)?,
            partition_sums: Region::new(TASK_QUERIES * value)?,
            transposed: Region::new(latent)?,
        })
    }
}
