//! Whether the server is working for a connection or waiting on it, which decides whether it may be closed.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

/// How long a connection is safe while the server waits for its first request, for its next, and for more of a body.
const FIRST_REQUEST_GRACE: Duration = Duration::from_secs(1);
const NEXT_REQUEST_GRACE: Duration = Duration::from_millis(250);
const BODY_GRACE: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub(in crate::api) struct Activity(Arc<(Mutex<WorkCount>, Notify)>);

struct WorkCount {
    /// The server waits while this is not above zero.
    work: isize,
    safe_until: Instant,
}

impl Default for WorkCount {
    fn default() -> WorkCount {
        WorkCount { work: 0, safe_until: Instant::now() + FIRST_REQUEST_GRACE }
    }
}

/// A change to the work for a connection, which is undone when this is dropped.
pub(super) struct Busy {
    activity: Activity,
    work: isize,
    grace: Duration,
}

impl Activity {
    fn count(&self) -> MutexGuard<'_, WorkCount> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add(&self, work: isize, grace: Duration) {
        let mut count = self.count();
        *count = WorkCount { work: count.work + work, safe_until: Instant::now() + grace };
    }

    fn change(&self, work: isize, grace: Duration) -> Busy {
        self.add(work, grace);
        Busy { activity: self.clone(), work, grace }
    }

    /// For the time of a request.
    pub(super) fn busy(&self) -> Busy {
        self.change(1, NEXT_REQUEST_GRACE)
    }

    /// For a delay of the server's own before the first request.
    pub(super) async fn busy_with<T>(&self, delay: impl Future<Output = T>) -> T {
        let _busy = self.change(1, FIRST_REQUEST_GRACE);
        delay.await
    }

    /// For a request that waits for its client.
    pub(in crate::api) async fn receiving<T>(&self, chunk: impl Future<Output = T>) -> T {
        let _paused = self.change(-1, BODY_GRACE);
        chunk.await
    }

    /// From when it may be closed, unless it is busy.
    pub(super) fn closable_from(&self) -> Option<Instant> {
        let count = self.count();
        (count.work <= 0).then_some(count.safe_until)
    }

    pub(super) fn dismiss(&self) {
        self.add(1, Duration::ZERO);
        self.0.1.notify_one();
    }

    pub(super) async fn dismissed(&self) {
        self.0.1.notified().await;
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.activity.add(-self.work, self.grace);
    }
}
