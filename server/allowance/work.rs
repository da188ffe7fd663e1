//! Runs the work that prepares a request on a thread of its own, with its memory counted, until its client leaves.
//!
//! A template or a grammar is many calls away from the request, so it finds the [`RequestMemory`] through its thread. On
//! any other thread, [`check`] and its kin succeed.

use std::cell::RefCell;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use tokio::task::{JoinError, spawn_blocking};

use super::{Holding, heap};

/// How often work that waits for memory looks again.
const RETRY: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Interrupted {
    #[error("the client has gone")]
    Cancelled,
    #[error(
        "preparing it takes over the {0} bytes that one request may use. Send less, or give the server more memory"
    )]
    OutOfMemory(usize),
}

/// A request's memory while it is being prepared.
pub(crate) struct RequestMemory {
    pub(crate) holding: Holding,
    /// How much of it is allocated.
    pub(crate) used: usize,
}

struct CurrentWork {
    memory: RequestMemory,
    /// The thread's balance when the work began.
    base: isize,
    /// It lasts while somebody waits for the result.
    awaited: Weak<()>,
}

thread_local! {
    static CURRENT: RefCell<Option<CurrentWork>> = const { RefCell::new(None) };
}

/// Takes the work from its thread even if it panics.
struct Leave;

impl Drop for Leave {
    fn drop(&mut self) {
        CURRENT.take();
    }
}

impl RequestMemory {
    /// Dropping the future cancels the work at its next check. The memory stays held until then.
    pub(crate) async fn run<T: Send + 'static>(
        self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<(T, RequestMemory), JoinError> {
        let waiting = Arc::new(());
        let awaited = Arc::downgrade(&waiting);
        let task = spawn_blocking(move || {
            let _leave = Leave;
            CURRENT.set(Some(CurrentWork { memory: self, base: heap::balance(), awaited }));
            let result = work();
            let current = CURRENT.take().expect("work does not nest");
            (result, RequestMemory { used: current.used(), holding: current.memory.holding })
        });
        task.await
    }
}

impl CurrentWork {
    fn used(&self) -> usize {
        self.memory.used.saturating_add_signed(heap::balance().wrapping_sub(self.base))
    }

    fn hold(&mut self, bytes: usize) -> Result<(), Interrupted> {
        let (holding, limit) = (self.memory.holding.bytes(), self.memory.holding.limit());
        loop {
            if self.awaited.strong_count() == 0 {
                return Err(Interrupted::Cancelled);
            } else if bytes > limit {
                return Err(Interrupted::OutOfMemory(limit));
            } else if bytes <= holding || self.memory.holding.try_resize((bytes + bytes / 8).min(limit)) {
                return Ok(());
            }
            thread::sleep(RETRY);
        }
    }
}

/// Waits until the request holds at least this much in all.
pub(crate) fn hold(bytes: usize) -> Result<(), Interrupted> {
    CURRENT.with_borrow_mut(|current| current.as_mut().map_or(Ok(()), |current| current.hold(bytes)))
}

/// Waits until the request holds what it has allocated, and this much more.
pub(crate) fn reserve(bytes: usize) -> Result<(), Interrupted> {
    hold(CURRENT.with_borrow(|current| current.as_ref().map_or(0, CurrentWork::used)).saturating_add(bytes))
}

pub(crate) fn check() -> Result<(), Interrupted> {
    reserve(0)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures_util::FutureExt;

    use super::super::Allowance;
    use super::*;

    fn memory() -> RequestMemory {
        RequestMemory { holding: Allowance::new(2 << 20).holding(), used: 0 }
    }

    #[tokio::test]
    async fn what_work_allocates_is_held_up_to_the_limit() {
        let allocate = || (vec![1u8; 600 << 10], check());
        let ((_first, verdict), memory) = memory().run(allocate).await.unwrap();
        assert!(verdict.is_ok() && (600 << 10..=memory.holding.bytes()).contains(&memory.used));
        assert_eq!(memory.run(allocate).await.unwrap().0.1, Err(Interrupted::OutOfMemory(1 << 20)));
    }

    #[tokio::test]
    async fn work_that_nobody_waits_for_is_cancelled() {
        let (sender, ended) = mpsc::channel();
        let endless = move || sender.send(std::iter::repeat_with(check).find(Result::is_err));
        assert!(memory().run(endless).now_or_never().is_none());
        assert_eq!(ended.recv().unwrap(), Some(Err(Interrupted::Cancelled)));
    }
}
