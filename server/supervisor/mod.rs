//! Serves several models, each in a `child` process, so that a fault or a CUDA context ends with its model.
//!
//! The `catalog` has the models that may be named, and `residents` those that are loaded. Memory is measured with none
//! loaded, and every model is planned on that reading as if it were alone. The `ledger` adds the plans up, and `room` is
//! made for the next by unloading others. This process itself opens no model and no card.

pub(crate) mod catalog;
mod child;
mod keep_alive;
mod ledger;
pub(crate) mod protocol;
mod residents;
mod room;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures_util::future::join_all;
use tokio::sync::{OnceCell, Semaphore};

use self::catalog::{Catalog, CatalogEntry};
pub(crate) use self::child::{Child, ChildAddress, Relay, loopback_client};
pub(crate) use self::keep_alive::KeepAlive;
pub(crate) use self::ledger::Budget;
use self::ledger::Ledger;
use self::protocol::{Description, Failure};
pub(crate) use self::residents::{Lease, Resident};
use self::residents::{Residents, Standing};
use self::room::{Room, Turn};
use crate::device::Readings;

/// For the bodies of requests that have yet to reach a child. Half of it is the longest.
pub(crate) const BODIES_BYTES: u64 = 64 << 20;
const DESCRIBED_AT_ONCE: usize = 4;

pub(crate) struct Supervision {
    pub catalog: Catalog,
    pub budget: Budget,
    pub most_models: usize,
    pub keep_alive: KeepAlive,
}

pub(crate) type Described = Result<Arc<Description>, Failure>;

pub(crate) struct Supervisor {
    settings: Supervision,
    knowledge: Mutex<Knowledge>,
    residents: Arc<Residents>,
    room: Room,
    is_stopping: AtomicBool,
    loading: Mutex<Option<String>>,
    describers: Semaphore,
}

/// The readings, and the descriptions that were made on them, by name.
struct Knowledge {
    readings: Readings,
    descriptions: HashMap<String, (CatalogEntry, Arc<OnceCell<Described>>)>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Knowledge {
    async fn measure() -> Result<Knowledge, Failure> {
        let mut readings = Child::measure().await?;
        readings.host.bytes = readings.host.bytes.saturating_sub(BODIES_BYTES);
        Ok(Knowledge { readings, descriptions: HashMap::new() })
    }
}

impl Supervisor {
    pub(crate) async fn start(settings: Supervision) -> Result<Arc<Supervisor>, Failure> {
        Ok(Arc::new(Supervisor {
            settings,
            knowledge: Mutex::new(Knowledge::measure().await?),
            residents: Arc::default(),
            room: Room::default(),
            is_stopping: AtomicBool::default(),
            loading: Mutex::default(),
            describers: Semaphore::new(DESCRIBED_AT_ONCE),
        }))
    }

    pub(crate) async fn entries(self: &Arc<Self>) -> Result<Vec<CatalogEntry>, Failure> {
        let this = Arc::clone(self);
        let entries = tokio::task::spawn_blocking(move || this.settings.catalog.entries()).await;
        let entries = entries.map_err(Failure::new)?.map_err(Failure::new)?;
        self.release(|name| entries.iter().all(|entry| entry.name() != name), "it has been removed");
        Ok(entries)
    }

    async fn flags_for(self: &Arc<Self>, entry: &CatalogEntry) -> Result<Vec<String>, Failure> {
        let catalog = &self.settings.catalog;
        let all = if catalog.presets.is_empty() { Vec::new() } else { self.entries().await? };
        Ok(catalog.flags_for(&entry.listed, &all))
    }

    fn readings(&self) -> Readings {
        locked(&self.knowledge).readings.clone()
    }

    /// What a model is, or would be if it were loaded.
    pub(crate) async fn describe(self: &Arc<Self>, entry: &CatalogEntry) -> Described {
        let cell = {
            let descriptions = &mut locked(&self.knowledge).descriptions;
            descriptions.retain(|name, (known, _)| name != entry.name() || known == entry);
            Arc::clone(&descriptions.entry(entry.name().into()).or_insert_with(|| (entry.clone(), Arc::default())).1)
        };
        let ask = async || {
            let _permit = self.describers.acquire().await;
            Child::describe(entry.name(), self.flags_for(entry).await?, self.readings()).await.map(Arc::new)
        };
        cell.get_or_init(ask).await.clone()
    }

    /// As [`Self::describe`], for a request that names the model: the cause of an earlier failure may have been put right.
    pub(crate) async fn describe_again(self: &Arc<Self>, entry: &CatalogEntry) -> Described {
        let has_failed =
            |name: &str, cell: &OnceCell<Described>| name == entry.name() && cell.get().is_some_and(Result::is_err);
        locked(&self.knowledge).descriptions.retain(|name, (_, cell)| !has_failed(name, cell));
        self.describe(entry).await
    }

    pub(crate) async fn describe_all(self: &Arc<Self>) -> Result<Vec<(CatalogEntry, Described)>, Failure> {
        let entries = self.entries().await?;
        let descriptions = join_all(entries.iter().map(|entry| self.describe(entry))).await;
        Ok(entries.into_iter().zip(descriptions).collect())
    }

    /// In the order of their names.
    pub(crate) fn loaded(&self) -> Vec<Resident> {
        let mut loaded = self.residents.look().clone();
        loaded.retain(|resident| resident.standing != Standing::Leaving);
        loaded.sort_by(|one, other| one.entry.name().cmp(other.entry.name()));
        loaded
    }

    pub(crate) fn is_loading(&self, entry: &CatalogEntry) -> bool {
        locked(&self.loading).as_deref() == Some(entry.name())
    }

    pub(crate) fn address(&self, entry: &CatalogEntry) -> Option<ChildAddress> {
        self.residents.address(entry)
    }

    /// If the model is loaded, and no other waits for its memory.
    pub(crate) fn try_lease(&self, entry: &CatalogEntry, keep_alive: Option<KeepAlive>) -> Option<Lease> {
        self.residents.lease(entry, keep_alive)
    }

    /// Loads the model if need be, which may mean waiting for others' requests to end.
    pub(crate) async fn lease(
        self: &Arc<Self>,
        entry: &CatalogEntry,
        keep_alive: Option<KeepAlive>,
    ) -> Result<Lease, Failure> {
        let mut has_measured = false;
        loop {
            let prepared = tokio::select! {
                biased;
                lease = self.residents.until(|| self.try_lease(entry, keep_alive)) => return Ok(lease),
                prepared = self.prepare(entry) => prepared,
            };
            let (failure, was_planned) = match prepared {
                // A load goes on if its client leaves, or one that takes longer than the client waits would never end.
                Ok(turn) => match tokio::spawn(Arc::clone(self).load(entry.clone(), keep_alive, turn)).await {
                    Ok(Ok(lease)) => return Ok(lease),
                    Ok(Err(failure)) => (failure, true),
                    Err(panic) => (Failure::new(panic), true),
                },
                Err(failure) => (failure, false),
            };
            if has_measured || !failure.lacks_memory || !self.measure_again(&failure, was_planned).await? {
                tracing::error!("cannot load {}: {failure}", entry.name());
                return Err(failure);
            }
            has_measured = true;
        }
    }

    /// Returns when the model is on disk, and there is room for it.
    async fn prepare(self: &Arc<Self>, entry: &CatalogEntry) -> Result<Turn, Failure> {
        let mut description = self.describe_again(entry).await?;
        if entry.may_need_download() {
            Child::fetch(entry.name(), self.flags_for(entry).await?, self.readings()).await?;
        }
        loop {
            let ledger = Ledger::new(&self.readings(), self.settings.budget, self.settings.most_models);
            let turn = self.room.make(&self.residents, &ledger, (entry.name(), &description.claims)).await;
            // Memory may have been measured again during the wait.
            let latest = self.describe(entry).await?;
            if self.is_stopping() {
                return Err(Failure::new("the server is stopping"));
            } else if Arc::ptr_eq(&latest, &description) {
                let loaded = self.residents.look();
                let all = [room::holders(&loaded), vec![(entry.name(), &latest.claims)]].concat();
                tracing::info!("loading {}; {}", entry.name(), ledger.arithmetic(&all));
                return Ok(turn);
            }
            description = latest;
        }
    }

    /// Gives whether there are new readings. For a model that did not fit even alone, none is unloaded, and only more will do.
    async fn measure_again(&self, failure: &Failure, was_planned: bool) -> Result<bool, Failure> {
        if !was_planned && !self.residents.look().is_empty() {
            return Ok(false);
        }
        let _turn = self.room.clear(&self.residents, &format!("memory is measured again for a model: {failure}")).await;
        let knowledge = Knowledge::measure().await?;
        let is_taken = was_planned || knowledge.readings.is_well_above(&self.readings());
        if is_taken {
            tracing::warn!("free memory has changed and has been measured again, so any model's window may differ");
            *locked(&self.knowledge) = knowledge;
        }
        Ok(is_taken)
    }

    async fn load(
        self: Arc<Self>,
        entry: CatalogEntry,
        keep_alive: Option<KeepAlive>,
        _turn: Turn,
    ) -> Result<Lease, Failure> {
        let flags = self.flags_for(&entry).await?;
        *locked(&self.loading) = Some(entry.name().into());
        let served = Child::serve(entry.name(), flags, Some(self.readings()), Relay::All).await;
        *locked(&self.loading) = None;
        // On a card, the real plan has measurements in place of estimates.
        let (child, address, description) = served?;
        let description = Arc::new(description);
        let known = (entry.clone(), Arc::new(OnceCell::from(Ok(Arc::clone(&description)))));
        locked(&self.knowledge).descriptions.insert(entry.name().into(), known);
        Ok(self.residents.add(entry, (child, address, description), keep_alive.unwrap_or(self.settings.keep_alive)))
    }

    /// Has the models of some names go as soon as they are idle.
    pub(crate) fn release(&self, is_chosen: impl Fn(&str) -> bool, why: &str) {
        self.residents.change(|all| {
            for resident in all.iter_mut().filter(|resident| is_chosen(resident.entry.name())) {
                resident.keep_alive = KeepAlive::ZERO;
                (resident.requests == 0).then(|| resident.unload(why));
            }
        });
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::Relaxed)
    }

    /// Stops every child, busy or not.
    pub(crate) async fn shut_down(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
        self.residents.change(|all| all.iter_mut().for_each(|resident| resident.unload("the server is stopping")));
        self.residents.until(|| self.residents.look().is_empty().then_some(())).await;
    }
}
