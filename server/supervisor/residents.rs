//! The loaded models: who is using each, and when it goes.

use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::catalog::CatalogEntry;
use super::child::{Child, ChildAddress};
use super::keep_alive::KeepAlive;
use super::locked;
use super::protocol::Description;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Standing {
    /// Its process is ending.
    Leaving,
    /// It takes no new request, since another model waits for its memory.
    Draining,
    Open,
}

#[derive(Clone)]
pub(crate) struct Resident {
    pub entry: CatalogEntry,
    pub description: Arc<Description>,
    pub(super) process: u32,
    address: ChildAddress,
    pub(super) requests: usize,
    pub(super) last_used: Instant,
    pub(super) keep_alive: KeepAlive,
    pub(super) standing: Standing,
}

impl Resident {
    /// When it goes if no more requests come. The time starts when the last one ends.
    pub(crate) fn expires(&self) -> Option<Instant> {
        self.keep_alive.0.map(|time| if self.requests > 0 { Instant::now() } else { self.last_used } + time)
    }

    pub(super) fn unload(&mut self, why: &str) {
        if self.standing != Standing::Leaving {
            tracing::info!("unloading {}: {why}", self.entry.name());
            self.standing = Standing::Leaving;
        }
    }
}

#[derive(Default)]
pub(super) struct Residents {
    all: Mutex<Vec<Resident>>,
    pub(super) changed: Notify,
}

/// Keeps a model loaded until it is dropped.
pub(crate) struct Lease {
    residents: Arc<Residents>,
    process: u32,
    pub address: ChildAddress,
}

impl Residents {
    pub(super) fn look(&self) -> MutexGuard<'_, Vec<Resident>> {
        locked(&self.all)
    }

    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Vec<Resident>) -> T) -> T {
        let result = change(&mut self.look());
        self.changed.notify_waiters();
        result
    }

    fn change_one(&self, process: u32, change: impl FnOnce(&mut Resident)) {
        self.change(|all| all.iter_mut().find(|resident| resident.process == process).map(change));
    }

    pub(super) async fn until<T>(&self, mut found: impl FnMut() -> Option<T>) -> T {
        loop {
            let changed = pin!(self.changed.notified());
            match found() {
                Some(found) => return found,
                None => changed.await,
            }
        }
    }

    /// If the model is loaded and open. A `keep_alive` holds until another request gives one.
    pub(super) fn lease(self: &Arc<Self>, entry: &CatalogEntry, keep_alive: Option<KeepAlive>) -> Option<Lease> {
        let mut all = self.look();
        let resident =
            all.iter_mut().find(|resident| resident.entry == *entry && resident.standing == Standing::Open)?;
        resident.requests += 1;
        resident.keep_alive = keep_alive.unwrap_or(resident.keep_alive);
        Some(Lease { residents: Arc::clone(self), process: resident.process, address: resident.address.clone() })
    }

    /// The way to a loaded model, for a look that does not keep it.
    pub(super) fn address(&self, entry: &CatalogEntry) -> Option<ChildAddress> {
        let all = self.look();
        let resident = all.iter().find(|resident| resident.entry == *entry && resident.standing != Standing::Leaving);
        resident.map(|resident| resident.address.clone())
    }

    pub(super) fn add(
        self: &Arc<Self>,
        entry: CatalogEntry,
        (child, address, description): (Child, ChildAddress, Arc<Description>),
        keep_alive: KeepAlive,
    ) -> Lease {
        let (process, name, last_used) = (child.id(), entry.name().to_owned(), Instant::now());
        let lease = Lease { residents: Arc::clone(self), process, address: address.clone() };
        let standing = Standing::Open;
        self.change(|all| {
            all.push(Resident { entry, description, process, address, requests: 1, last_used, keep_alive, standing })
        });
        tokio::spawn(Arc::clone(self).attend(name, child));
        lease
    }

    /// Owns a child until it ends, or is to.
    async fn attend(self: Arc<Self>, name: String, mut child: Child) {
        let process = child.id();
        loop {
            let changed = pin!(self.changed.notified());
            let Ok(expiry) = self.review(process) else { break };
            tokio::select! {
                status = child.ended() => {
                    let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
                    tracing::error!("the process of {name} has ended ({status}); the next request for it starts another");
                    break;
                }
                () = changed => {}
                () = sleep_until(expiry.unwrap_or_else(Instant::now)), if expiry.is_some() => {}
            }
        }
        self.change_one(process, |resident| resident.standing = Standing::Leaving);
        if let Err(error) = child.stop().await {
            tracing::error!("cannot stop the process of {name}: {error}");
        }
        self.change(|all| all.retain(|resident| resident.process != process));
    }

    /// When an idle model goes, or an error if that is now.
    fn review(&self, process: u32) -> Result<Option<Instant>, Standing> {
        let mut all = self.look();
        let resident = all.iter_mut().find(|resident| resident.process == process).ok_or(Standing::Leaving)?;
        let expiry = resident.expires().filter(|_| resident.requests == 0);
        if expiry.is_some_and(|expiry| expiry <= Instant::now()) {
            resident.unload(&format!(
                "it is idle, and its keep_alive of {:?} is over",
                resident.keep_alive.0.unwrap_or_default()
            ));
        }
        if resident.standing == Standing::Leaving { Err(Standing::Leaving) } else { Ok(expiry) }
    }
}

impl Lease {
    /// For a child that no longer answers.
    pub(crate) fn give_up(self) {
        self.residents.change_one(self.process, |resident| resident.unload("it does not answer"));
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.residents.change_one(self.process, |resident| {
            resident.requests -= 1;
            resident.last_used = Instant::now();
        });
    }
}
