//! The host: its memory, which is the smaller of what the system and the cgroups leave, and its threads.

use std::fmt;
use std::ops::Range;
use std::path::Path;

use candor_kernels::{Allocation, KvType, Limits, ThreadPool, Tier, cpu};
use candor_models::{LoadedStage, ModelError, Spec};

use super::{Device, Footprint, MeasuredBy, Memory, cgroup};

/// The CPU kernels gain nothing from a larger batch.
const BATCH_TOKENS: usize = 512;
const THREAD_BYTES: u64 = 256 << 10;

pub(crate) struct CpuDevice<'a> {
    spec: &'a Spec,
    threads: usize,
    tier: Tier,
    memory: Memory,
}

impl<'a> CpuDevice<'a> {
    /// `assumed` stands in on a system whose memory cannot be measured.
    pub(crate) fn new(spec: &'a Spec, threads: usize, tier: Tier, assumed: Option<u64>) -> Result<Self, String> {
        let bytes = match sysinfo::System::new() {
            Ok(mut system) => {
                system.refresh_memory();
                system.available_memory()
            }
            Err(cause) => assumed
                .ok_or(format!("cannot measure the available memory ({cause}); state it with --assume-host-memory"))?,
        };
        let system = Memory { bytes, measured_by: MeasuredBy::System };
        let headroom = cgroup::headroom(Path::new("/")).unwrap_or_else(|cgroup::HiddenCgroup| {
            tracing::warn!(
                "this process's cgroup is not mounted here. If it limits memory, say so with --memory-limit"
            );
            None
        });
        Ok(Self { spec, threads, tier, memory: system.capped(headroom, MeasuredBy::Cgroup) })
    }
}

impl Device for CpuDevice<'_> {
    fn name(&self) -> &str {
        "cpu"
    }

    fn memory(&self) -> Memory {
        self.memory
    }

    fn batch_tokens(&self) -> usize {
        BATCH_TOKENS
    }

    /// The host keeps the embeddings even when it has no layer.
    fn footprint(&self, layers: Range<usize>, kv: KvType, limits: Limits) -> Footprint {
        let (spec, stage) = (self.spec, self.spec.stage(layers.clone()));
        let (part, scratch) =
            (stage.needs.weights.bytes(), cpu::scratch_bytes(&stage.needs.layout, limits, self.threads));
        let whole = layers.len() == spec.layer_count();
        Footprint {
            weights_bytes: if whole { spec.weights_bytes() } else { spec.host_weights_bytes() + part },
            scratch_bytes: if layers.is_empty() { 0 } else { scratch as u64 },
            groups: stage.cache_groups(kv),
            overhead_bytes: self.threads as u64 * THREAD_BYTES,
            overhead_purpose: "the program and requests",
            ..Footprint::default()
        }
    }

    fn open(
        &mut self,
        layers: Range<usize>,
        kv: KvType,
        limits: Limits,
        pages: &[usize],
    ) -> Result<LoadedStage, ModelError> {
        LoadedStage::new(self.spec, layers, |needs| {
            let allocation = Allocation { layout: &needs.layout, limits, kv, pages };
            cpu::backend(self.tier, &ThreadPool::new(self.threads)?, allocation)
        })
    }
}

impl fmt::Display for CpuDevice<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "threads={} tier={}", self.threads, self.tier)
    }
}
