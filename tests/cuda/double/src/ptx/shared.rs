//! A block's shared memory. Two threads race if one writes a byte that the other reads or writes with no barrier
//! between them, and that is an error whichever came first, even within a warp.

use crate::Result;
use crate::memory::{AddressSpace, POISON, SmallSpace};

/// A thread's index, or one of these.
pub type Accessor = u16;
const NOBODY: Accessor = 0xffff;
/// Several threads, which a collective load counts as too.
pub const SEVERAL: Accessor = 0xfffe;
/// Atomic operations, which do not race with each other.
pub const ATOMIC: Accessor = 0xfffd;

pub struct SharedMemory {
    bytes: SmallSpace<u8>,
    /// Who has touched each byte since the last barrier.
    readers: SmallSpace<Accessor>,
    writers: SmallSpace<Accessor>,
}

#[inline(always)]
fn has_others(accessors: &[Accessor], own: Accessor) -> bool {
    accessors.iter().fold(false, |found, other| found | (*other != NOBODY) & (*other != own))
}

impl SharedMemory {
    pub fn new(sizes: &[usize]) -> SharedMemory {
        fn filled<T: Copy>(sizes: &[usize], value: T) -> SmallSpace<T> {
            AddressSpace(sizes.iter().map(|size| vec![value; *size]).collect())
        }
        SharedMemory { bytes: filled(sizes, POISON), readers: filled(sizes, NOBODY), writers: filled(sizes, NOBODY) }
    }

    pub fn start_block(&mut self) {
        self.bytes.0.iter_mut().for_each(|variable| variable.fill(POISON));
        self.pass_barrier();
    }

    pub fn pass_barrier(&mut self) {
        self.readers.0.iter_mut().chain(&mut self.writers.0).for_each(|variable| variable.fill(NOBODY));
    }

    #[inline(always)]
    pub fn read(&mut self, address: u64, len: usize, own: Accessor) -> Result<&mut [u8]> {
        // Addresses in shared memory have 32 bits, even in a wider register.
        let address = u64::from(address as u32);
        if has_others(self.writers.aligned(address, len)?, own) {
            return Err(race("reads what another wrote", address));
        }
        for reader in self.readers.range(address, len)? {
            *reader = if *reader == NOBODY || *reader == own { own } else { SEVERAL };
        }
        self.bytes.range(address, len)
    }

    #[inline(always)]
    pub fn write(&mut self, address: u64, len: usize, own: Accessor) -> Result<&mut [u8]> {
        let address = u64::from(address as u32);
        let writers = self.writers.aligned(address, len)?;
        if has_others(writers, own) | has_others(self.readers.range(address, len)?, own) {
            return Err(race("writes what another read or wrote", address));
        }
        writers.fill(own);
        self.bytes.range(address, len)
    }
}

#[cold]
fn race(what: &str, address: u64) -> String {
    format!("a race in shared memory at {address:#x}: a thread {what} since the last barrier")
}
