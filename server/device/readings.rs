//! Every device's memory at one moment. A supervisor takes it with no model loaded and has each one planned by it, so that a
//! window does not depend on what was loaded first.

use candor_kernels::cuda::NoGpu;
use serde::{Deserialize, Serialize};

use super::cuda::{CardReading, read_cards};
use super::{Memory, cpu};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Readings {
    pub host: Memory,
    pub cards: Vec<CardReading>,
    /// Why there are no cards, and whether that is a fault.
    absence: Option<(String, bool)>,
}

impl Readings {
    pub(crate) fn take() -> Result<Readings, String> {
        // The host is measured before a card's driver has taken any of it.
        let host = cpu::measure(None)?;
        let (cards, absence) = match read_cards(&[]) {
            Ok(cards) => (cards.into_iter().map(|(reading, _)| reading).collect(), None),
            Err(cause) => (Vec::new(), Some((cause.to_string(), matches!(cause, NoGpu::Unusable(_))))),
        };
        Ok(Readings { host, cards, absence })
    }

    /// Whether some device has more than the usual drift would explain.
    pub(crate) fn is_well_above(&self, earlier: &Readings) -> bool {
        let all =
            |readings: &Readings| [readings.host.bytes, readings.cards.iter().map(|card| card.memory.bytes).sum()];
        all(self).into_iter().zip(all(earlier)).any(|(now, then)| now > then + then / 32)
    }

    pub(super) fn found_cards(&self) -> Result<Vec<CardReading>, NoGpu> {
        match self.absence.clone() {
            Some((cause, true)) => Err(NoGpu::Unusable(cause)),
            Some((cause, false)) => Err(NoGpu::Absent(cause)),
            None => Ok(self.cards.clone()),
        }
    }
}
