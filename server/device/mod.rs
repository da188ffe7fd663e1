//! The places where a model's layers can run, behind one trait, so that the plan and the commands name none of them.
//!
//! A [`Device`] is hardware seen from one model: it says how much memory is free and what a range of that model's
//! layers would take, and it opens a back end for them. Several may share a card or the host's threads.

mod cgroup;
mod cpu;
mod cuda;
mod memory;

use std::ops::Range;

use candor_kernels::{KvType, Limits};
use candor_models::{CacheGroup, LoadedStage, ModelError};

pub(crate) use cpu::CpuDevice;
pub(crate) use cuda::CudaDevice;
pub(crate) use memory::{MeasuredBy, Memory};

/// The methods that take `&self` measure nothing and change nothing, which keeps the plan a pure function.
pub(crate) trait Device {
    /// `cpu`, `cuda0` and so on.
    fn name(&self) -> &str;

    /// What was free for this process when the device was found.
    fn memory(&self) -> Memory;

    /// The most tokens in one forward pass that it gains from.
    fn batch_tokens(&self) -> usize;

    fn footprint(&self, layers: Range<usize>, kv: KvType, limits: Limits) -> Footprint;

    /// Compares what the model's kernels compute here with the reference. The overhead is then mostly known.
    fn check(&mut self, _kv: KvType) -> Result<(), ModelError> {
        Ok(())
    }

    /// Runs these layers on the largest batches, to measure the rest of the overhead.
    fn warmup(&mut self, _layers: Range<usize>, _kv: KvType, _limits: Limits) -> Result<(), ModelError> {
        Ok(())
    }

    /// `pages` has the size of each cache group's pool.
    fn open(
        &mut self,
        layers: Range<usize>,
        kv: KvType,
        limits: Limits,
        pages: &[usize],
    ) -> Result<LoadedStage, ModelError>;
}

/// What some layers take on a device. None of it depends on the window.
#[derive(Clone, Debug, Default)]
pub(crate) struct Footprint {
    pub weights_bytes: u64,
    pub scratch_bytes: u64,
    /// The model's cache groups, with what a page of each takes in these layers.
    pub groups: Vec<CacheGroup>,
    /// What the device's runtime takes, and a margin.
    pub overhead_bytes: u64,
    pub overhead_is_estimate: bool,
    /// What the overhead is for, in words that follow "reserve for".
    pub overhead_purpose: &'static str,
    /// What block tables take there for each page of the pool.
    pub table_bytes_per_page: u64,
    /// What the device's driver takes on the host, however many such devices are used.
    pub host_bytes: u64,
}
