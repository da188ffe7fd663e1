//! Fetching later weights at the pace at which earlier ones are multiplied.

use std::ops::Range;

use super::tile::MatmulTile;
use crate::cpu::simd::{LINE, Simd};

/// Memory is read faster in a few streams than in one, as the hardware runs ahead in each.
const STREAMS: usize = 4;
/// Weights are asked for so many bytes before they are used, or a tile before if that is less.
const LEAD: usize = 16 << 10;

/// Goes through a run of bytes in streams, which take turns.
pub(super) struct Prefetcher {
    next: *const u8,
    end: *const u8,
    stream_bytes: usize,
}

impl Prefetcher {
    /// While these rows of a tile are read: for as many rows, a whole number of such runs further on.
    #[inline(always)]
    pub fn after(matmul: &MatmulTile, rows: Range<usize>) -> Prefetcher {
        let bytes = rows.len() * matmul.row_bytes;
        let at = rows.start * matmul.row_bytes + LEAD.next_multiple_of(bytes).min(matmul.weights.len());
        let next = match at.checked_sub(matmul.weights.len()) {
            Some(beyond) => matmul.following.wrapping_add(beyond),
            None => matmul.weights[at..].as_ptr(),
        };
        Prefetcher { next, end: next.wrapping_add(bytes), stream_bytes: bytes / STREAMS }
    }

    /// `bytes` must be a constant. Given a loop or a branch here, the compiler moves the arithmetic between two calls to
    /// after them both, and the burst of fetches that is left stalls it.
    #[inline(always)]
    pub fn fetch<S: Simd>(&mut self, s: S, bytes: usize) {
        unrolled!(NTH in [0, 1, 2, 3, 4, 5, 6, 7, 8] {
            if NTH * LINE < bytes {
                s.prefetch(self.next.wrapping_add(NTH * LINE));
            }
        });
        let following = self.next.wrapping_add(self.stream_bytes);
        let first = following.wrapping_sub(STREAMS * self.stream_bytes).wrapping_add(bytes);
        self.next = std::hint::select_unpredictable(following < self.end, following, first);
    }
}
