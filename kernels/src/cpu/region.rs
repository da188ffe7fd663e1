//! Zeroed, page-aligned memory that the system commits as it is first written, and that threads write in disjoint parts.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

use super::simd::{LINE, Simd};
use crate::DeviceError;

pub(super) const PAGE_BYTES: usize = 4096;
/// How far ahead a task that goes down some columns fetches them.
const ROWS_AHEAD: usize = 8;

pub(super) struct Region<T> {
    map: MmapRaw,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Region<T> {
    pub fn new(len: usize) -> Result<Region<T>, DeviceError> {
        let bytes = len.saturating_mul(size_of::<T>());
        let map = MmapOptions::new().len(bytes.max(1)).no_reserve_swap().map_anon().map_err(|error| {
            DeviceError(format!(
                "cannot reserve {bytes} bytes of memory: {error}; lower --ctx or raise the process's limits"
            ))
        })?;
        let map = MmapRaw::from(map);
        // Huge pages spare streaming reads their page walks. The advice may be declined.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Region { map, len, element: PhantomData })
    }

    /// A pointer to the start of `range`, which is checked.
    pub fn at(&self, range: Range<usize>) -> *mut T {
        assert!(range.start <= range.end && range.end <= self.len);
        self.map.as_mut_ptr().cast::<T>().wrapping_add(range.start)
    }

    /// # Safety
    /// Nothing else may read or write `range` while the result lives.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn part(&self, range: Range<usize>) -> &mut [T] {
        // SAFETY: the range is inside the mapping, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.at(range.clone()), range.len()) }
    }
}

impl<T: Pod> Deref for Region<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is aligned and initialized; callers of `part` promise not to overlap with this.
        unsafe { std::slice::from_raw_parts(self.at(0..self.len), self.len) }
    }
}

impl<T: Pod> DerefMut for Region<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the region is borrowed exclusively.
        unsafe { self.part(0..self.len) }
    }
}

/// A row of activations for each token.
pub(super) struct Activations {
    pub values: Region<f32>,
    pub width: usize,
}

impl Activations {
    pub fn new(len: usize) -> Result<Activations, DeviceError> {
        Ok(Activations { values: Region::new(len)?, width: 0 })
    }

    pub fn first_rows(&mut self, rows: usize) -> &mut [f32] {
        &mut self.values[..rows * self.width]
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.width..][..self.width]
    }

    /// Asks for these columns of a later row, which need not exist. The hardware does not foresee so long a stride.
    #[inline(always)]
    pub fn prefetch<S: Simd>(&self, s: S, row: usize, columns: &Range<usize>) {
        let start = self.values.at(0..0).wrapping_add((row + ROWS_AHEAD) * self.width + columns.start).cast::<u8>();
        (0..columns.len() * size_of::<f32>()).step_by(LINE).for_each(|at| s.prefetch(start.wrapping_add(at)));
    }

    /// # Safety
    /// Nothing else may read or write these columns of the row while the result lives.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn part(&self, row: usize, columns: Range<usize>) -> &mut [f32] {
        // Columns past the width would be those of the next row, which another thread may have.
        assert!(columns.end <= self.width);
        // SAFETY: passed on to the caller.
        unsafe { self.values.part(row * self.width + columns.start..row * self.width + columns.end) }
    }
}
