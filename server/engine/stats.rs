//! What the engine is doing, as it publishes it after every step for others to read.

use std::sync::{Mutex, PoisonError};

use super::scheduler::Scheduler;
use super::step::{Phase, ScheduledChunk};

#[derive(Clone, Debug, Default)]
pub(crate) struct EngineStats {
    /// How many tokens each running job has in the cache.
    pub running: Vec<usize>,
    pub waiting: usize,
    pub pages: PageCounts,
    /// Forward passes so far, and the jobs in them.
    pub steps: u64,
    pub jobs_stepped: u64,
    /// Tokens so far that were computed in each phase.
    pub prefilled: u64,
    pub decoded: u64,
}

impl EngineStats {
    /// Shows the present state, and counts the work that is about to run.
    pub(super) fn publish<R>(stats: &Mutex<EngineStats>, scheduler: &Scheduler<R>, work: &[ScheduledChunk]) {
        let mut stats = stats.lock().unwrap_or_else(PoisonError::into_inner);
        scheduler.describe(&mut stats);
        stats.steps += u64::from(!work.is_empty());
        stats.jobs_stepped += work.len() as u64;
        for work in work {
            match work.phase {
                Phase::Prefill => stats.prefilled += work.positions.len() as u64,
                Phase::Decode => stats.decoded += work.positions.len() as u64,
            }
        }
    }
}

/// The pages of all the cache's pools together. Those that are neither in use nor cached are free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PageCounts {
    pub total: usize,
    pub in_use: usize,
    pub cached: usize,
}
