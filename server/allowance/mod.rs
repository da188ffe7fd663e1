//! Keeps requests inside the memory that the plan gives them, as they grow.
//!
//! Each request has one [`Holding`] of the [`Allowance`], from its body's first byte to its reply's last. `work` counts
//! what preparing it takes, with the figures of `heap`.
//!
//! Requests that grow side by side could fill the allowance and then all wait for more. So only half of it is shared.
//! The other half goes whole to one request at a time, which never waits, and which ends sooner or later.

pub(crate) mod heap;
pub(crate) mod work;

use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};

use tokio::sync::Notify;

/// The last eighth of the shared half is kept for holdings up to this size.
const SMALL_BYTES: usize = 256 << 10;

pub(crate) struct Allowance {
    half: usize,
    ledger: Mutex<Ledger>,
    freed: Notify,
}

#[derive(Default)]
struct Ledger {
    shared: usize,
    exclusive_is_taken: bool,
    /// What has been given back since the heap was last trimmed.
    released: usize,
}

pub(crate) struct Holding {
    allowance: Arc<Allowance>,
    bytes: usize,
    is_exclusive: bool,
}

impl Allowance {
    pub(crate) fn new(bytes: u64) -> Arc<Allowance> {
        let half = usize::try_from(bytes / 2).unwrap_or(usize::MAX / 2);
        Arc::new(Allowance { half, ledger: Mutex::default(), freed: Notify::new() })
    }

    /// The most that one holding can have.
    pub(crate) fn limit(&self) -> usize {
        self.half
    }

    /// A holding of nothing.
    pub(crate) fn holding(self: &Arc<Self>) -> Holding {
        Holding { allowance: Arc::clone(self), bytes: 0, is_exclusive: false }
    }
}

impl Holding {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn limit(&self) -> usize {
        self.allowance.half
    }

    /// Whether others may be waiting for it, so that it must not wait for them.
    pub(crate) fn is_exclusive(&self) -> bool {
        self.is_exclusive
    }

    /// Shrinking always succeeds.
    pub(crate) fn try_resize(&mut self, bytes: usize) -> bool {
        self.try_move(bytes, true)
    }

    /// For what may be held for ever, and so must stay in the shared half.
    pub(crate) fn try_resize_shared(&mut self, bytes: usize) -> bool {
        self.try_move(bytes, false)
    }

    /// Waits for this many bytes, or for the limit if that is less.
    pub(crate) async fn resize(&mut self, bytes: usize) {
        let allowance = Arc::clone(&self.allowance);
        loop {
            let freed = pin!(allowance.freed.notified());
            if self.try_resize(bytes.min(allowance.half)) {
                return;
            }
            freed.await;
        }
    }

    fn try_move(&mut self, bytes: usize, may_be_exclusive: bool) -> bool {
        let Allowance { half, ledger, freed } = &*self.allowance;
        let mut ledger = ledger.lock().unwrap_or_else(PoisonError::into_inner);
        let shared_before = if self.is_exclusive { 0 } else { self.bytes };
        let others = ledger.shared - shared_before;
        let ceiling = if bytes <= SMALL_BYTES { *half } else { half - half / 8 };
        let is_exclusive = bytes > shared_before && others.saturating_add(bytes) > ceiling;
        let is_free = self.is_exclusive || !ledger.exclusive_is_taken;
        if is_exclusive && !(may_be_exclusive && is_free && bytes <= *half) {
            return false;
        }
        ledger.shared = others + if is_exclusive { 0 } else { bytes };
        if is_exclusive != self.is_exclusive {
            ledger.exclusive_is_taken = is_exclusive;
        }
        if bytes < self.bytes || is_exclusive != self.is_exclusive {
            freed.notify_waiters();
        }
        if self.bytes > SMALL_BYTES {
            ledger.released += self.bytes.saturating_sub(bytes);
        }
        (self.bytes, self.is_exclusive) = (bytes, is_exclusive);
        if ledger.released > half / 4 {
            ledger.released = 0;
            drop(ledger);
            heap::trim();
        }
        true
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        self.try_resize(0);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_large_request_waits_while_small_ones_pass() {
        let allowance = Allowance::new(16 << 20);
        let [mut first, mut second, mut third, mut small] = [(); 4].map(|()| allowance.holding());
        assert!(first.try_resize(7 * MIB) && second.try_resize(8 * MIB) && !second.try_resize(8 * MIB + 1));
        let mut waiting = pin!(third.resize(MIB));
        assert!(waiting.as_mut().now_or_never().is_none());
        assert!(small.try_resize(SMALL_BYTES));
        drop(second);
        assert!(waiting.now_or_never().is_some());
    }

    #[test]
    fn requests_that_grow_together_stay_inside_it_and_all_finish() {
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..200 {
            let allowance = Allowance::new(16 << 20);
            let mut growing = Vec::from_iter((0..12).map(|_| (allowance.holding(), rng.random_range(1..=8 * MIB))));
            while !growing.is_empty() {
                let grow = |(holding, goal): &mut (Holding, usize)| {
                    holding.try_resize((holding.bytes + rng.random_range(1..MIB)).min(*goal))
                };
                assert!(growing.iter_mut().map(grow).filter(|&grew| grew).count() > 0, "all are waiting");
                assert!(growing.iter().map(|(holding, _)| holding.bytes).sum::<usize>() <= 16 * MIB);
                growing.retain(|(holding, goal)| holding.bytes < *goal);
            }
            let ledger = allowance.ledger.lock().unwrap();
            assert_eq!((ledger.shared, ledger.exclusive_is_taken), (0, false));
        }
    }
}
