//! Carries a request's events from the engine to its client, and counts the memory that its replies take.
//!
//! All the jobs of a request share one channel and one [`Holding`]. They pause while the client is behind or the
//! holding cannot grow, and end if it never could.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::job::Event;
use crate::allowance::Holding;

/// A request pauses with this much unread, and goes on once half of it has been read.
const MAX_UNREAD_BYTES: usize = 128 << 10;
/// A holding stays one or two of these ahead, so that it is seldom resized.
const GRANULE_BYTES: usize = 16 << 10;

/// The most that a request's replies may keep under a holding's limit.
pub(crate) fn reply_limit(limit: usize) -> usize {
    limit.saturating_sub(MAX_UNREAD_BYTES + 2 * GRANULE_BYTES)
}

struct Account {
    /// `None` once the client's side has taken it back.
    holding: Option<Holding>,
    /// What stays until the request's end, or until a job gives it back.
    kept: usize,
    unread: usize,
    is_behind: bool,
}

/// The client's side. Dropping it cancels the jobs.
pub(crate) struct Events {
    /// A job's position in its request, its event, and what that counts for until it is read.
    receiver: UnboundedReceiver<(usize, Event, usize)>,
    account: Arc<Mutex<Account>>,
}

/// One job's side.
pub(super) struct Outbox {
    job: usize,
    sender: UnboundedSender<(usize, Event, usize)>,
    account: Arc<Mutex<Account>>,
}

/// An outbox for each of so many jobs. What `holding` has now counts as kept.
pub(super) fn open(jobs: usize, holding: Holding) -> (Vec<Outbox>, Events) {
    let (sender, receiver) = unbounded_channel();
    let account = Account { kept: holding.bytes(), holding: Some(holding), unread: 0, is_behind: false };
    let account = Arc::new(Mutex::new(account));
    let outboxes = (0..jobs).map(|job| Outbox { job, sender: sender.clone(), account: Arc::clone(&account) });
    (outboxes.collect(), Events { receiver, account })
}

fn lock(account: &Mutex<Account>) -> MutexGuard<'_, Account> {
    account.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Events {
    /// The next event and the position of its job, or `None` when every job has ended.
    pub(crate) async fn next(&mut self) -> Option<(usize, Event)> {
        let (job, event, bytes) = self.receiver.recv().await?;
        lock(&self.account).unread -= bytes;
        Some((job, event))
    }

    pub(crate) fn into_holding(self) -> Holding {
        lock(&self.account).holding.take().expect("only this takes it")
    }
}

impl Outbox {
    pub fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }

    /// `bytes` count until the event is read.
    pub fn send(&self, event: Event, bytes: usize) {
        lock(&self.account).unread += bytes;
        // A client that has gone is noticed between steps.
        _ = self.sender.send((self.job, event, bytes));
    }

    /// Counts memory that the job has come to use, or has freed.
    pub fn keep(&self, bytes: isize) {
        let mut account = lock(&self.account);
        account.kept = account.kept.saturating_add_signed(bytes);
    }

    /// Whether the request has all the memory that it ever can.
    pub fn is_full(&self) -> bool {
        let account = lock(&self.account);
        account.holding.as_ref().is_some_and(|holding| account.kept > reply_limit(holding.limit()))
    }

    /// Makes room for another step, and says whether the job may take it.
    pub fn make_room(&self) -> bool {
        let Account { holding: Some(holding), kept, unread, is_behind } = &mut *lock(&self.account) else {
            return true;
        };
        *is_behind = *unread > if *is_behind { MAX_UNREAD_BYTES / 2 } else { MAX_UNREAD_BYTES };
        let needed = (*kept + *unread + GRANULE_BYTES).min(holding.limit());
        // An exclusive holding returns to the shared half as soon as it fits there.
        let is_right = (needed..=needed + 2 * GRANULE_BYTES).contains(&holding.bytes()) && !holding.is_exclusive();
        let has_room = is_right || holding.try_resize((needed + GRANULE_BYTES).min(holding.limit()));
        (has_room || needed <= holding.bytes()) && !*is_behind
    }
}
