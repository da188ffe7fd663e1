//! Counts the memory of connections, and closes one when a newer one needs its room.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::task::yield_now;
use tokio::time::sleep;

use super::activity::Activity;
use crate::allowance::Holding;

const RETRY: Duration = Duration::from_millis(10);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub(super) enum SeatKind {
    /// Every connection has one.
    Socket,
    /// One that has sent anything has this too.
    Buffers,
}

/// For each kind: its bytes, with the kernel's, and how many of it the plan has room for outside the allowance.
const COSTS: [(usize, usize); 2] = [(4 << 10, 256), (44 << 10, 128)];

#[derive(Clone, Copy)]
pub(super) enum Shortage {
    Memory,
    Descriptors,
}

#[derive(Default)]
pub(in crate::api) struct Seats {
    seating: Mutex<Seating>,
    /// Those that wait for a kind of seat do so in order, and only the first looks for room.
    queues: [tokio::sync::Mutex<()>; 2],
}

#[derive(Default)]
struct Seating {
    /// There is none until the model has a plan.
    holding: Option<Holding>,
    taken: [HashMap<u64, Activity>; 2],
    next_id: u64,
    warned: [Option<Instant>; 2],
}

pub(super) struct Seat {
    seats: Arc<Seats>,
    kind: SeatKind,
    id: u64,
    activity: Activity,
}

impl Seating {
    /// Connections last as long as their clients like, so they get half of the shared memory at most.
    fn hold(&mut self) -> bool {
        let beyond_plan = |(taken, (bytes, planned)): (&HashMap<_, _>, _)| taken.len().saturating_sub(planned) * bytes;
        let bytes: usize = self.taken.iter().zip::<[(usize, usize); 2]>(COSTS).map(beyond_plan).sum();
        match &mut self.holding {
            Some(holding) => bytes <= holding.limit() / 2 && holding.try_resize_shared(bytes),
            None => bytes == 0,
        }
    }
}

impl Seats {
    fn seating(&self) -> MutexGuard<'_, Seating> {
        self.seating.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lets connections beyond the plan's use the allowance.
    pub(in crate::api) fn draw_on(&self, holding: Holding) {
        self.seating().holding = Some(holding);
    }

    pub(super) async fn take(self: &Arc<Self>, kind: SeatKind) -> Seat {
        let _first = self.queues[kind as usize].lock().await;
        loop {
            let (seat, fits) = {
                let (mut seating, activity) = (self.seating(), Activity::default());
                let id = seating.next_id;
                seating.next_id += 1;
                seating.taken[kind as usize].insert(id, activity.clone());
                (Seat { seats: Arc::clone(self), kind, id, activity }, seating.hold())
            };
            if fits {
                return seat;
            }
            drop(seat);
            self.make_room(Shortage::Memory).await;
        }
    }

    /// Closes the connection that has kept the server waiting longest, or waits a little if none may be closed.
    pub(super) async fn make_room(&self, shortage: Shortage) {
        let closable = {
            let Seating { taken: [open, _], warned, .. } = &mut *self.seating();
            if warned[shortage as usize].is_none_or(|warned| warned.elapsed() > WARNING_INTERVAL) {
                warned[shortage as usize] = Some(Instant::now());
                let (what, remedy) = match shortage {
                    Shortage::Memory => ("memory for connections", "give the server more memory"),
                    Shortage::Descriptors => ("file descriptors", "raise the limit on open files (ulimit -n)"),
                };
                let open = open.len();
                tracing::warn!(
                    "out of {what} with {open} open: idle connections are closed, and new ones wait; {remedy}"
                );
            }
            let waiting = open.values().filter_map(|activity| Some((activity.closable_from()?, activity)));
            let longest = waiting.min_by_key(|&(from, _)| from).filter(|&(from, _)| from <= Instant::now());
            longest.map(|(_, activity)| activity.dismiss())
        };
        if closable.is_some() { yield_now().await } else { sleep(RETRY).await }
    }
}

impl Seat {
    pub(super) fn activity(&self) -> &Activity {
        &self.activity
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut seating = self.seats.seating();
        seating.taken[self.kind as usize].remove(&self.id);
        seating.hold();
    }
}
