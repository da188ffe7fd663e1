//! Makes room for a model: unloads idle ones, and waits for busy ones, which meanwhile take no new request.

use std::sync::Arc;

use tokio::sync::{Mutex, OwnedMutexGuard};

use super::ledger::{Holder, Ledger};
use super::residents::{Resident, Residents, Standing};

#[derive(Default)]
pub(super) struct Room {
    /// Those that need others to go wait here, in the order in which they came.
    queue: Mutex<()>,
    door: Arc<Mutex<()>>,
}

/// While it is held, no other model loads.
pub(super) type Turn = OwnedMutexGuard<()>;

/// The places of the models that must go, and why. It is given them from the one that would be missed least.
type Choice<'a> = &'a (dyn Fn(&[Resident]) -> (Vec<usize>, String) + Sync);

impl Room {
    /// Returns when the model fits. One for which nothing has to go passes the queue.
    pub(super) async fn make(&self, residents: &Residents, ledger: &Ledger, wanted: Holder<'_>) -> Turn {
        let choose = |all: &[Resident]| {
            let (loaded, name) = (holders(all), wanted.0);
            match loaded.iter().position(|(own, _)| *own == name) {
                Some(outdated) => (vec![outdated], "its files have changed".to_owned()),
                None => {
                    let why = format!("{name} needs room; {}", ledger.arithmetic(&[&loaded[..], &[wanted]].concat()));
                    (ledger.in_the_way(wanted, &loaded), why)
                }
            }
        };
        let fits = || choose(&residents.look()).0.is_empty();
        let pass = async {
            loop {
                residents.until(|| fits().then_some(())).await;
                let turn = Arc::clone(&self.door).lock_owned().await;
                if fits() {
                    return turn;
                }
            }
        };
        tokio::select! { biased; turn = pass => turn, turn = self.remove(residents, &choose) => turn }
    }

    /// Returns when no model is loaded.
    pub(super) async fn clear(&self, residents: &Residents, why: &str) -> Turn {
        self.remove(residents, &|all| ((0..all.len()).collect(), why.to_owned())).await
    }

    async fn remove(&self, residents: &Residents, choose: Choice<'_>) -> Turn {
        let _first = self.queue.lock().await;
        let eviction = Eviction { residents, choose };
        residents.until(|| eviction.step(Standing::Draining)).await;
        // Taken before any goes, or its next request would load it again.
        let turn = Arc::clone(&self.door).lock_owned().await;
        residents.until(|| eviction.step(Standing::Leaving)).await;
        turn
    }
}

pub(super) fn holders(residents: &[Resident]) -> Vec<Holder<'_>> {
    residents.iter().map(|resident| (resident.entry.name(), &resident.description.claims[..])).collect()
}

/// While it lasts, some models may be draining.
struct Eviction<'a> {
    residents: &'a Residents,
    choose: Choice<'a>,
}

impl Eviction<'_> {
    /// Takes the chosen models towards being idle and draining, or towards having left. Gives something once they are.
    fn step(&self, goal: Standing) -> Option<()> {
        let mut all = self.residents.look();
        if all.iter().any(|resident| resident.standing == Standing::Leaving) {
            return None;
        }
        // One that has begun to drain goes on, or two busy models could take turns for ever.
        all.sort_by_key(|resident| (resident.requests > 0, resident.standing, resident.last_used));
        let (going, why) = (self.choose)(&all);
        let (are_idle, mut has_changed) = (going.iter().all(|&place| all[place].requests == 0), false);
        for (place, resident) in all.iter_mut().enumerate() {
            let before = resident.standing;
            match going.contains(&place) {
                false => resident.standing = Standing::Open,
                true if are_idle && goal == Standing::Leaving => resident.unload(&why),
                true => resident.standing = Standing::Draining,
            }
            if before == Standing::Open && resident.standing == Standing::Draining && resident.requests > 0 {
                tracing::info!("waiting for the requests of {} to end: {why}", resident.entry.name());
            }
            has_changed |= before != resident.standing;
        }
        has_changed.then(|| self.residents.changed.notify_waiters());
        (going.is_empty() || (are_idle && goal == Standing::Draining)).then_some(())
    }
}

impl Drop for Eviction<'_> {
    fn drop(&mut self) {
        let is_draining = |resident: &&mut Resident| resident.standing == Standing::Draining;
        self.residents
            .change(|all| all.iter_mut().filter(is_draining).for_each(|resident| resident.standing = Standing::Open));
    }
}
