//! Makes room for a model: unloads idle ones, and waits for busy ones, which meanwhile take no new request.

use super::ledger::{Holder, Ledger};
use super::residents::{Resident, Residents, Standing};

/// While it lasts, some models may be draining.
struct Wait<'a>(&'a Residents);

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.0.change(|all| all.iter_mut().for_each(reopen));
    }
}

fn reopen(resident: &mut Resident) {
    if resident.standing == Standing::Draining {
        resident.standing = Standing::Open;
    }
}

fn holders<'a>(residents: impl Iterator<Item = &'a Resident>) -> Vec<Holder<'a>> {
    residents.map(|resident| (resident.entry.name(), &resident.description.claims[..])).collect()
}

/// Returns when the model fits. Only one caller at a time may wait.
pub(super) async fn make(residents: &Residents, ledger: &Ledger, wanted: Holder<'_>) {
    let name = wanted.0;
    let choose = |all: &[Resident]| {
        let loaded = holders(all.iter());
        match loaded.iter().position(|(own, _)| *own == name) {
            Some(outdated) => (vec![outdated], "its files have changed".to_owned()),
            None => {
                let why = format!("{name} needs room; {}", ledger.arithmetic(&[&loaded[..], &[wanted]].concat()));
                (ledger.in_the_way(wanted, &loaded), why)
            }
        }
    };
    remove(residents, choose).await;
    tracing::info!("loading {name}; {}", ledger.arithmetic(&[holders(residents.look().iter()), vec![wanted]].concat()));
}

/// Returns when no model is loaded.
pub(super) async fn clear(residents: &Residents, why: &str) {
    remove(residents, |all| ((0..all.len()).collect(), why.to_owned())).await;
}

/// `choose` gets the models from the one that would be missed least, and gives the places of those that must go, and why.
async fn remove(residents: &Residents, choose: impl Fn(&[Resident]) -> (Vec<usize>, String)) {
    let _wait = Wait(residents);
    let step = || {
        let mut all = residents.look();
        if all.iter().any(|resident| resident.standing == Standing::Leaving) {
            return None;
        }
        // One that has begun to drain goes on, or two busy models could take turns for ever.
        all.sort_by_key(|resident| (resident.requests > 0, resident.standing, resident.last_used));
        let (going, why) = choose(&all);
        let (are_idle, mut has_changed) = (going.iter().all(|&place| all[place].requests == 0), false);
        for (place, resident) in all.iter_mut().enumerate() {
            let before = resident.standing;
            match going.contains(&place) {
                false => reopen(resident),
                true if are_idle => resident.unload(&why),
                true => resident.standing = Standing::Draining,
            }
            if before == Standing::Open && resident.standing == Standing::Draining && resident.requests > 0 {
                tracing::info!("waiting for the requests of {} to end: {why}", resident.entry.name());
            }
            has_changed |= before != resident.standing;
        }
        has_changed.then(|| residents.changed.notify_waiters());
        going.is_empty().then_some(())
    };
    residents.until(step).await;
}
