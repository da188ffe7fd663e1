//! What one thread needs for compressed attention.

use crate::BackendLayout;
use crate::cpu::region::Region;
use crate::error::Result;

/// The heads that are worked on together.
pub(super) const HEADS: usize = 16;
/// The entries that are decoded together.
pub(super) const BLOCK: usize = 32;

/// A value for each head.
pub(super) type HeadLanes = [f32; HEADS];

/// An entry and its score, as a number that is less for the better of two.
pub(super) type Rank = u64;

#[derive(Clone, Copy)]
pub(crate) struct CompressedSizes {
    /// Of the widest entry.
    dim: usize,
    /// The lines of a token's queries: of all of an indexer's heads, or of one set of attention's.
    queries: usize,
    ranks: usize,
}

impl CompressedSizes {
    pub fn of(layout: &BackendLayout) -> CompressedSizes {
        let dim = layout.most(|cache| if cache.latent { cache.key_dim } else { 0 });
        let queries = dim.max(layout.indexer_heads.div_ceil(HEADS) * layout.indexer_dim);
        CompressedSizes { dim, queries, ranks: 2 * layout.indexer_top_k + BLOCK }
    }

    pub fn bytes(self) -> usize {
        (self.queries + self.dim) * size_of::<HeadLanes>()
            + BLOCK * self.dim * size_of::<f32>()
            + self.ranks * size_of::<Rank>()
    }
}

pub(crate) struct CompressedScratch {
    pub(super) queries: Region<HeadLanes>,
    pub(super) sums: Region<HeadLanes>,
    pub(super) block: Region<f32>,
    pub(super) ranks: Region<Rank>,
}

impl CompressedScratch {
    pub fn new(CompressedSizes { dim, queries, ranks }: CompressedSizes) -> Result<CompressedScratch> {
        let (block, ranks) = (Region::new(BLOCK * dim)?, Region::new(ranks)?);
        Ok(CompressedScratch { queries: Region::new(queries)?, sums: Region::new(dim)?, block, ranks })
    }
}
