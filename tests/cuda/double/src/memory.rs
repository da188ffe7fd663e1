//! Memory in which every access is checked. An address is the number of an allocation, above an offset into it, so one
//! that strays never lands in a neighbour, and one that was freed stays invalid.

use std::ops::{Deref, DerefMut};
use std::{ptr, slice};

use crate::Result;

/// What memory holds until it is written: NaN as a float or a half, and -1 as an integer.
pub const POISON: u8 = 0xff;

/// `BITS` is the width of the offset.
pub struct AddressSpace<const BITS: u32, T>(pub Vec<T>);

pub type GlobalMemory = AddressSpace<40, Mapping>;
/// For a kernel's parameters or its shared variables, whose addresses must fit 32 bits.
pub type SmallSpace<T> = AddressSpace<20, Vec<T>>;

impl<const BITS: u32, T> Default for AddressSpace<BITS, T> {
    fn default() -> Self {
        AddressSpace(Vec::new())
    }
}

impl<const BITS: u32, E, T: DerefMut<Target = [E]>> AddressSpace<BITS, T> {
    /// Where an allocation starts. None starts at null.
    pub fn address(index: usize) -> u64 {
        (index as u64 + 1) << BITS
    }

    pub fn allocation(&mut self, address: u64) -> Option<&mut T> {
        self.0.get_mut(((address >> BITS) as usize).wrapping_sub(1))
    }

    #[inline(always)]
    pub fn range(&mut self, address: u64, len: usize) -> Result<&mut [E]> {
        let offset = address as usize % (1 << BITS);
        let found = self.allocation(address).and_then(|allocation| allocation.get_mut(offset..offset + len));
        found.ok_or_else(|| refuse("out of bounds", address, len))
    }

    /// An instruction's access, which is aligned to its own size.
    #[inline(always)]
    pub fn aligned(&mut self, address: u64, len: usize) -> Result<&mut [E]> {
        if address.is_multiple_of(len as u64) {
            self.range(address, len)
        } else {
            Err(refuse("misaligned", address, len))
        }
    }
}

#[cold]
fn refuse(why: &str, address: u64, len: usize) -> String {
    format!("an access of {len} bytes at {address:#x} is {why}")
}

unsafe extern "C" {
    fn mmap(place: *mut u8, len: usize, protection: i32, flags: i32, file: i32, offset: i64) -> *mut u8;
    fn munmap(place: *mut u8, len: usize) -> i32;
}

/// Pages that the host provides only when they are touched, so that a card may be larger than the host.
pub struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: it owns its pages.
unsafe impl Send for Mapping {}

impl Mapping {
    pub const FREED: Mapping = Mapping { start: ptr::dangling_mut(), len: 0 };
    /// Beyond this, an allocation starts as zeros.
    const POISONED_BYTES: usize = 8 << 20;

    pub fn new(len: usize) -> Mapping {
        let (read_write, private_anonymous_unreserved) = (3, 0x4022);
        // SAFETY: a new mapping disturbs nothing.
        let start = unsafe { mmap(ptr::null_mut(), len, read_write, private_anonymous_unreserved, -1, 0) };
        assert_ne!(start as isize, -1, "the host has no memory");
        let mut mapping = Mapping { start, len };
        mapping[..len.min(Self::POISONED_BYTES)].fill(POISON);
        mapping
    }
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the pages are mapped until it is dropped.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

impl DerefMut for Mapping {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: nothing borrows the pages any more.
            unsafe { munmap(self.start, self.len) };
        }
    }
}
