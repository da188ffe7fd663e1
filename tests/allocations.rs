//! Counts the allocations in whole forward passes, on every thread that takes part. The plan is exact only if there
//! are none.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use candor_kernels::KvType;

use crate::batches::KINDS;
use crate::decoder::open;
use crate::harness::fixture;
use crate::in_process::{TestModel, cpu, isolated};

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static STARTED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Set on the first thread to allocate: the test runner's, which goes about its own business meanwhile.
    static IGNORED: Cell<bool> = const { Cell::new(false) };
}

// SAFETY: the system's allocator does the work. Growing goes through `alloc`, so it is counted too.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if !STARTED.swap(true, Relaxed) {
            IGNORED.set(true);
        }
        ALLOCATIONS.fetch_add(usize::from(!IGNORED.get()), Relaxed);
        // SAFETY: passed on to the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: passed on to the caller.
        unsafe { System.dealloc(start, layout) }
    }
}

/// It means something only in a test that is [`isolated`].
pub fn allocations_in(work: impl FnOnce()) -> usize {
    IGNORED.set(false);
    let before = ALLOCATIONS.load(Relaxed);
    work();
    ALLOCATIONS.load(Relaxed) - before
}

/// Batches of every shape up to `length` tokens: prefills with and without outputs, decodes, and a mixture.
pub fn serve_a_little(test: &mut TestModel, length: usize) {
    let (most, last) = (length - 20, length - 1);
    test.forward([(0, 0..most, 0)]).unwrap();
    test.forward([(1, 0..3, 3)]).unwrap();
    test.model.logits(0..3).unwrap();
    test.forward([(0, most..last - 1, 2), (1, 3..4, 1), (2, 0..17, 0)]).unwrap();
    test.model.logits(1..3).unwrap();
    test.model.hidden_states(0..3).unwrap();
    test.forward([(0, last - 1..last, 1), (1, 4..5, 1), (2, 17..18, 1)]).unwrap();
    test.model.logits(0..3).unwrap();
    test.forward([(0, last..length, 1)]).unwrap();
    test.model.logits(0..1).unwrap();
}

#[test]
fn no_operation_allocates_on_the_cpu() {
    isolated(std::convert::identity, || {
        assert_eq!(allocations_in(|| drop(std::hint::black_box(vec![1u8; 1]))), 1);
        // The old DeepSeek file has a matrix that is made from another.
        for (name, kv) in KINDS.into_iter().chain(["deepseek-v2-lite.gguf"]).zip([KvType::F16, KvType::Q8_0].repeat(5))
        {
            // Long enough for a context to be split, and for an indexer to choose.
            let (file, length) = (open(&fixture(name)), 1100);
            for leading in [vec![], vec![(cpu(1), 1)]] {
                let mut test = TestModel::load(&file, &leading, cpu(3), kv, length).unwrap();
                assert_eq!(allocations_in(|| serve_a_little(&mut test, length)), 0, "{name}");
            }
        }
    });
}
