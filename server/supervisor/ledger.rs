//! The arithmetic of several models in one machine's memory: whether one more fits, and which must go if it does not.

use std::collections::BTreeMap;

use crate::device::Readings;
use crate::plan::{Claim, size};

const HOST: &str = "cpu";

/// The command line's flags on memory, which are for all models together.
#[derive(Clone, Copy)]
pub(crate) struct Budget {
    pub limit: Option<u64>,
    pub assumed: Option<u64>,
    pub assumed_host: Option<u64>,
    pub uses_cards: bool,
}

pub(super) struct Ledger {
    capacities: BTreeMap<String, u64>,
    most_models: usize,
}

/// A loaded model's name and claims.
pub(super) type Holder<'a> = (&'a str, &'a [Claim]);

impl Ledger {
    pub(super) fn new(readings: &Readings, budget: Budget, most_models: usize) -> Ledger {
        let described = |bytes: u64| budget.assumed.unwrap_or(bytes).min(budget.limit.unwrap_or(u64::MAX));
        let cards = readings.cards.iter().filter(|card| !card.memory.is_shared());
        let mut capacities = BTreeMap::from_iter(cards.map(|card| (card.name.clone(), described(card.memory.bytes))));
        let host = match (budget.uses_cards && !capacities.is_empty(), budget.assumed_host) {
            (true, assumed) => assumed.unwrap_or(readings.host.bytes),
            (false, Some(assumed)) => assumed.min(budget.limit.unwrap_or(u64::MAX)),
            (false, None) => described(readings.host.bytes),
        };
        capacities.insert(HOST.into(), host);
        Ledger { capacities, most_models }
    }

    /// What each of the models takes of a device, and the margin.
    fn terms<'a>(device: &str, models: &[Holder<'a>]) -> (Vec<(&'a str, u64)>, u64) {
        let there = |claims: &'a [Claim]| claims.iter().filter(|claim| claim.device == device);
        let margin = models.iter().flat_map(|(_, claims)| there(claims)).map(|claim| claim.margin_bytes).max();
        let sums = models.iter().map(|&(name, claims)| (name, there(claims).map(|claim| claim.bytes).sum()));
        (sums.filter(|&(_, bytes)| bytes > 0).collect(), margin.unwrap_or(0))
    }

    /// A model's plan is what it may have alone, so on a device that it has to itself it always fits.
    fn holds(&self, models: &[Holder]) -> bool {
        let fits = |(device, capacity): (&String, &u64)| {
            let (terms, margin) = Ledger::terms(device, models);
            terms.len() < 2 || terms.iter().map(|(_, bytes)| bytes).sum::<u64>() + margin <= *capacity
        };
        models.len() <= self.most_models && self.capacities.iter().all(fits)
    }

    /// The places of those that must go for `wanted` to fit. `loaded` begins with the one that would be missed least.
    pub(super) fn in_the_way(&self, wanted: Holder, loaded: &[Holder]) -> Vec<usize> {
        let (mut staying, mut going) = (vec![wanted], Vec::new());
        for (place, &model) in loaded.iter().enumerate().rev() {
            staying.push(model);
            if !self.holds(&staying) {
                staying.pop();
                going.push(place);
            }
        }
        going
    }

    /// `cpu: a 4.00 GiB + b 1.00 GiB + margin 0.25 GiB = 5.25 GiB of 8.00 GiB`, for each device that they use.
    pub(super) fn arithmetic(&self, models: &[Holder]) -> String {
        let line = |(device, &capacity): (&String, &u64)| {
            let (terms, margin) = Ledger::terms(device, models);
            let total = terms.iter().map(|(_, bytes)| bytes).sum::<u64>() + margin;
            let named = String::from_iter(terms.iter().map(|&(name, bytes)| format!("{name} {} + ", size(bytes))));
            (total > 0)
                .then(|| format!("{device}: {named}margin {} = {} of {}", size(margin), size(total), size(capacity)))
        };
        let count = (models.len() > self.most_models)
            .then(|| format!("{} models of --models-max {}", models.len(), self.most_models));
        Vec::from_iter(self.capacities.iter().filter_map(line).chain(count)).join("; ")
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    fn ledger(most_models: usize) -> Ledger {
        Ledger { capacities: [(HOST.into(), 100), ("cuda0".into(), 24)].into(), most_models }
    }

    fn claims(card: u64, host: u64) -> Vec<Claim> {
        let all = [("cuda0", card), (HOST, host)].into_iter().filter(|&(_, bytes)| bytes > 0);
        all.map(|(device, bytes)| Claim { device: device.into(), bytes, margin_bytes: 1 }).collect()
    }

    #[test]
    fn the_least_used_goes_unless_that_would_not_help() {
        let [embedder, chat, on_host, wanted] = [claims(1, 1), claims(11, 2), claims(0, 50), claims(12, 2)];
        let loaded: [Holder; 3] = [("on_host", &on_host), ("embedder", &embedder), ("chat", &chat)];
        assert_eq!(ledger(9).in_the_way(("new", &wanted), &loaded), [1]);
        assert_eq!(ledger(9).in_the_way(("new", &claims(20, 2)), &loaded), [2]);
        assert_eq!(ledger(3).in_the_way(("new", &claims(1, 1)), &loaded), [0]);
        assert_eq!(
            ledger(9).arithmetic(&loaded[1..]),
            "cpu: embedder 1 B + chat 2 B + margin 1 B = 4 B of 100 B; cuda0: embedder 1 B + chat 11 B + margin 1 B = 13 B of 24 B"
        );
    }

    #[test]
    fn what_stays_fits_and_nothing_goes_that_could_stay() {
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..500 {
            let (ledger, count) = (ledger(rng.random_range(1..6)), rng.random_range(1..7));
            let all = Vec::from_iter((0..count).map(|_| claims(rng.random_range(0..24), rng.random_range(1..60))));
            let models = Vec::from_iter(all.iter().map(|claims| ("m", &claims[..])));
            let going = ledger.in_the_way(models[0], &models[1..]);
            let stay = |back: Option<usize>| {
                let stays = |place: &usize| *place == 0 || back == Some(place - 1) || !going.contains(&(place - 1));
                ledger.holds(&Vec::from_iter((0..count).filter(stays).map(|place| models[place])))
            };
            assert!(stay(None) && going.iter().all(|&place| !stay(Some(place))));
        }
    }
}
