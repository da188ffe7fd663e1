//! What the engine is doing, as it publishes it after every step for others to read.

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

/// The pages of all the cache's pools together. Those that are neither in use nor cached are free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PageCounts {
    pub total: usize,
    pub in_use: usize,
    pub cached: usize,
}
