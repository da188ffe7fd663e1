//! Loading one block of several rows, one row to a lane.

use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

use super::prefetch::{IS_PACED, Prefetcher};
use crate::cpu::simd::{LINE, Simd};

/// One block in each of `LANES` rows.
#[derive(Clone, Copy)]
pub(super) struct BlockRows<S> {
    pub s: S,
    start: *const u8,
    stride: usize,
    bytes: usize,
    prefetcher: Option<Prefetcher>,
}

impl<S: Simd> BlockRows<S> {
    /// # Safety
    /// For each lane `r`, `start + r · stride` is valid for `bytes` while the block is used.
    #[inline(always)]
    pub unsafe fn new(s: S, start: *const u8, stride: usize, bytes: usize) -> BlockRows<S> {
        BlockRows { s, start, stride, bytes, prefetcher: None }
    }

    /// With a prefetcher, each line's worth that is loaded fetches a line for later.
    ///
    /// # Safety
    /// It is at the start of such a block.
    #[inline(always)]
    pub unsafe fn fetching(self, prefetcher: Option<Prefetcher>) -> BlockRows<S> {
        BlockRows { prefetcher, ..self }
    }

    /// Sixteen bytes from `first` on, of which those in `used` count towards fetching.
    #[inline(always)]
    fn columns(self, first: usize, used: Range<usize>) -> [S::I; 4] {
        assert!(first + 16 <= self.bytes && used.end <= self.bytes);
        let fetch = inlined!(|quarter: usize| {
            let at = used.start + 4 * quarter;
            if let Some(prefetcher) = self.prefetcher
                && at < used.end
                && (4 * quarter * S::LANES).is_multiple_of(LINE)
            {
                // SAFETY: the byte is inside the block.
                unsafe { prefetcher.fetch(self.s, at * S::LANES) };
                if IS_PACED {
                    // Or the compiler gathers the fetches into a burst.
                    compiler_fence(Ordering::SeqCst);
                }
            }
        });
        // SAFETY: the bytes are inside the block.
        unsafe { self.s.columns(self.start.add(first), self.stride, fetch) }
    }

    #[inline(always)]
    pub fn first_four(self) -> S::I {
        self.columns(0, 0..4)[0]
    }

    #[inline(always)]
    pub fn last_four(self) -> S::I {
        self.columns(self.bytes - 16, self.bytes - 4..self.bytes)[3]
    }

    /// Sixteen bytes, four to a vector.
    #[inline(always)]
    pub fn sixteen(self, at: usize) -> [S::I; 4] {
        self.columns(at, at..at + 16)
    }

    #[inline(always)]
    pub fn thirty_two(self, at: usize) -> [S::I; 8] {
        let ([a, b, c, d], [e, f, g, h]) = (self.sixteen(at), self.sixteen(at + 16));
        [a, b, c, d, e, f, g, h]
    }
}
