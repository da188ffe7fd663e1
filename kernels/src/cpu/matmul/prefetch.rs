//! Fetching the next rows of weights, in sequence, at the pace at which these are multiplied.
//!
//! Prefetches are not enough: a CPU may drop those that it has no room for, as Zen 5 does. So a byte of each line is also
//! loaded, a while after its prefetch, which holds the arithmetic back to memory's pace.

use super::tile::MatmulTile;
use crate::Format;
use crate::cpu::simd::Simd;

/// The bytes between a line's prefetch and its load. With half as many, the load often waits.
const LEAD: usize = 8 << 10;
/// Whether lines are loaded too, and fetches are held in their places. That takes instructions, and is only known to pay on x86.
pub(super) const IS_PACED: bool = cfg!(target_arch = "x86_64");
/// Stands in where no rows follow. It is as large as any block in each of the most lanes.
static NOTHING: [u8; 256 * 16] = [0; _];

/// Goes through as many bytes as a vector's rows have.
#[derive(Clone, Copy)]
pub(super) struct Prefetcher {
    next: *const u8,
    /// For each 32 columns.
    step: usize,
}

impl Prefetcher {
    /// Of 32 columns in a vector's rows.
    pub const fn group_bytes<S: Simd>(format: Format) -> usize {
        assert!(S::LANES * format.block_bytes() <= NOTHING.len());
        S::LANES * format.bytes_for(256) / 8
    }

    /// For the time that the vector of rows from `row` on takes.
    #[inline(always)]
    pub fn after<S: Simd>(matmul: &MatmulTile, row: usize, group_bytes: usize) -> Prefetcher {
        let own = matmul.weights.get((row + S::LANES) * matmul.row_bytes..).filter(|rest| !rest.is_empty());
        match own.unwrap_or(matmul.following).get(..S::LANES * matmul.row_bytes) {
            Some(next) => Prefetcher { next: next.as_ptr(), step: group_bytes },
            None => Prefetcher { next: NOTHING.as_ptr(), step: 0 },
        }
    }

    /// # Safety
    /// `at` is within the bytes that the rest of the current block has in a vector's rows.
    #[inline(always)]
    pub unsafe fn fetch<S: Simd>(self, s: S, at: usize) {
        if IS_PACED {
            // SAFETY: passed on to the caller.
            unsafe { self.next.add(at).read_volatile() };
        }
        s.prefetch(self.next.wrapping_add(LEAD + at));
    }

    /// Moves on by 32 columns.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.next = self.next.wrapping_add(self.step);
    }
}
