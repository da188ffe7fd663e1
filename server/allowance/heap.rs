//! Counts what each thread allocates, because neither the grammar library nor the template engine can say what it holds.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// What malloc adds to a block, with its rounding.
const OVERHEAD_BYTES: isize = 16;

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

thread_local! {
    /// The bytes that this thread has allocated, less those that it has freed.
    static BALANCE: Cell<isize> = const { Cell::new(0) };
    #[cfg(test)]
    static PEAK: Cell<isize> = const { Cell::new(0) };
}

// SAFETY: the system's allocator does the work, and the count neither allocates nor panics.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        add(layout.size() as isize + OVERHEAD_BYTES);
        // SAFETY: passed on to the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        add(layout.size() as isize + OVERHEAD_BYTES);
        // SAFETY: passed on to the caller.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        add(size as isize - layout.size() as isize);
        // SAFETY: passed on to the caller.
        unsafe { System.realloc(start, layout, size) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        add(-(layout.size() as isize) - OVERHEAD_BYTES);
        // SAFETY: passed on to the caller.
        unsafe { System.dealloc(start, layout) }
    }
}

pub(super) fn balance() -> isize {
    BALANCE.get()
}

/// Counts bytes as this thread's, such as those that another has allocated for it.
pub(crate) fn add(bytes: isize) {
    BALANCE.set(BALANCE.get().wrapping_add(bytes));
    #[cfg(test)]
    PEAK.set(PEAK.get().max(BALANCE.get()));
}

/// What `work` gives, and how many more bytes are allocated after it than before.
pub(crate) fn growth<T>(work: impl FnOnce() -> T) -> (T, isize) {
    let before = balance();
    (work(), balance().wrapping_sub(before))
}

/// What `work` gives, and the most that it had allocated at once.
#[cfg(test)]
pub(crate) fn peak<T>(work: impl FnOnce() -> T) -> (T, usize) {
    let before = balance();
    PEAK.set(before);
    (work(), (PEAK.get() - before) as usize)
}

/// For what has a line of its own in the plan, and is only built by the first request that needs it.
pub(crate) fn uncounted<T>(work: impl FnOnce() -> T) -> T {
    let (result, bytes) = growth(work);
    add(-bytes);
    result
}

/// Makes what one thread frees available to all. glibc would give each an arena, and keep up to 64 MiB free in it.
pub(crate) fn share_between_threads() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (setting, value) in
        [(libc::M_ARENA_MAX, 1), (libc::M_MMAP_THRESHOLD, 2 << 20), (libc::M_TRIM_THRESHOLD, 4 << 20)]
    {
        // SAFETY: it takes any values.
        unsafe { libc::mallopt(setting, value) };
    }
}

/// Returns free pages to the system. Large blocks are mapped apart, and so could not have reused them.
pub(super) fn trim() {
    // SAFETY: it has no requirements.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    let _ = unsafe { libc::malloc_trim(0) };
}

#[test]
fn growth_is_what_stays_allocated() {
    let (kept, bytes) = growth(|| {
        drop(vec![1u8; 5000]);
        let mut kept = vec![0u8; 100];
        kept.reserve_exact(900);
        (kept, uncounted(|| vec![0u8; 7000]))
    });
    assert_eq!(bytes, 1000 + OVERHEAD_BYTES);
    assert_eq!(growth(|| drop(kept.0)).1, -bytes);
}
