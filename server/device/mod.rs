//! The places where a model's layers can run, behind one trait, so that the plan and the commands name none of them.
//!
//! A [`Device`] is hardware seen from one model: it says how much memory is free and what a range of that model's
//! layers would take, and it opens a back end for them. Several may share a card or the host's threads.

mod cgroup;
mod cpu;
mod cuda;
mod margin;
mod memory;
mod readings;

use std::ops::Range;

use candor_kernels::{KvType, Limits};
use candor_models::{CacheGroup, LoadedStage, ModelError};

pub(crate) use cpu::{CpuBackends, CpuDevice};
pub(crate) use cuda::CudaDevice;
pub(crate) use memory::{MeasuredBy, Memory};
pub(crate) use readings::Readings;

/// The methods that take `&self` measure nothing and change nothing, which keeps the plan a pure function.
pub(crate) trait Device {
    /// `cpu`, `cuda0` and so on.
    fn name(&self) -> &str;

    /// What its maker calls it.
    fn product(&self) -> String;

    /// What a plan may count on: what was free when the device was found, or in a supervisor's [`Readings`].
    fn memory(&self) -> Memory;

    /// What was free when the device was found, whatever the plan counts on.
    fn free_bytes(&self) -> u64 {
        self.memory().bytes
    }

    /// The most tokens in one forward pass that it gains from.
    fn batch_tokens(&self) -> usize;

    /// The most tokens of prompts in a step that running replies wait for, if the whole model is here.
    fn prefill_beside_decodes(&self) -> usize;

    /// With the layers' experts and, if the limits allow drafts, with the draft that the last layer brings.
    fn footprint(&self, layers: Range<usize>, kv: KvType, limits: Limits) -> Footprint;

    /// What a card saves, or the host spends, when one layer's experts are on the host and the rest of it on a card.
    fn expert_bytes(&self, layer: usize, with_draft: bool) -> u64;

    /// Compares what the model's kernels compute here with the reference. The overhead is then mostly known.
    fn check(&mut self, _kv: KvType) -> Result<(), ModelError> {
        Ok(())
    }

    /// Runs a stage on the largest batches, to measure the rest of the overhead.
    fn warmup(&mut self, _stage: &Assignment, _kv: KvType, _limits: Limits) -> Result<(), ModelError> {
        Ok(())
    }

    /// `pages` has the size of each cache group's pool.
    fn open(
        &mut self,
        stage: &Assignment,
        kv: KvType,
        limits: Limits,
        pages: &[usize],
    ) -> Result<LoadedStage, ModelError>;
}

/// What one device is given to run.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Assignment {
    pub layers: Range<usize>,
    /// Those of a card's layers whose experts stay on the host.
    pub host_experts: Vec<usize>,
}

/// What some layers take on a device. None of it depends on the window.
#[derive(Clone, Debug, Default)]
pub(crate) struct Footprint {
    pub weights_bytes: u64,
    pub scratch_bytes: u64,
    /// The further scratch that any of the model's experts on the host may take: on a card, to stream them in; on the
    /// host, to compute them for one card.
    pub host_experts_scratch_bytes: u64,
    /// The fewest tokens in a batch for which a card streams such experts in.
    pub streaming_rows: usize,
    /// The model's cache groups, with what a page of each takes in these layers.
    pub groups: Vec<CacheGroup>,
    /// What these layers' recurrent state takes for one sequence, or in one snapshot.
    pub slot_bytes: u64,
    /// What the device's runtime takes.
    pub overhead_bytes: u64,
    /// What is left free beyond that.
    pub margin_bytes: u64,
    pub overhead_is_estimate: bool,
    /// What the overhead is for, in words that follow "reserve for".
    pub overhead_purpose: &'static str,
    /// What block tables take there for each page of the pool.
    pub table_bytes_per_page: u64,
    /// What the device's driver takes on the host, however many such devices are used.
    pub host_bytes: u64,
}
