//! The host: its memory, which is the smaller of what the system and the cgroups leave, and its threads.

use std::cell::OnceCell;
use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use candor_kernels::{
    Allocation, Backend, BackendLayout, DeviceError, KvType, Limits, Linear, Mlp, ThreadPool, Tier, cpu, cuda,
};
use candor_models::{LoadedStage, ModelError, Spec};
use sysinfo::{CpuRefreshKind, RefreshKind, System};

use super::{Assignment, Device, Footprint, MeasuredBy, Memory, Readings, cgroup};

/// The CPU kernels gain nothing from a larger batch.
const BATCH_TOKENS: usize = 512;
/// A step takes time in proportion to its prompt tokens, and running replies get one token for each step.
const PREFILL_BESIDE_DECODES: usize = 64;
const THREAD_BYTES: u64 = 256 << 10;

/// Makes the host's back ends: that of its own layers, and one for each card's experts. They share one pool of threads,
/// which starts with the first of them.
#[derive(Clone)]
pub(crate) struct CpuBackends {
    pub(crate) threads: usize,
    pub(crate) tier: Tier,
    pool: Rc<OnceCell<ThreadPool>>,
}

impl CpuBackends {
    pub(crate) fn new(threads: usize, tier: Tier) -> Self {
        Self { threads, tier, pool: Rc::default() }
    }

    pub(super) fn open(&self, allocation: Allocation) -> Result<Box<dyn Backend>, DeviceError> {
        let pool = self.pool.get().cloned().map_or_else(|| ThreadPool::new(self.threads), Ok)?;
        cpu::backend(self.tier, self.pool.get_or_init(|| pool), allocation)
    }
}

pub(crate) struct CpuDevice<'a> {
    spec: &'a Spec,
    pub(crate) backends: CpuBackends,
    memory: Memory,
    free_bytes: u64,
    /// That of a back end which runs the experts of any of a card's layers.
    experts_layout: BackendLayout,
}

/// `assumed` stands in on a system whose memory cannot be measured.
pub(super) fn measure(assumed: Option<u64>) -> Result<Memory, String> {
    let bytes = match sysinfo::System::new() {
        Ok(mut system) => {
            system.refresh_memory();
            system.available_memory()
        }
        Err(cause) => assumed
            .ok_or(format!("cannot measure the available memory ({cause}); state it with --assume-host-memory"))?,
    };
    let headroom = cgroup::headroom(Path::new("/")).unwrap_or_else(|cgroup::HiddenCgroup| {
        tracing::warn!("this process's cgroup is not mounted here. If it limits memory, say so with --memory-limit");
        None
    });
    Ok(Memory { bytes, measured_by: MeasuredBy::System }.capped(headroom, MeasuredBy::Cgroup))
}

impl<'a> CpuDevice<'a> {
    pub(crate) fn new(
        spec: &'a Spec,
        backends: CpuBackends,
        assumed: Option<u64>,
        earlier: Option<&Readings>,
    ) -> Result<Self, String> {
        let now = measure(assumed)?;
        let experts_layout = cuda::host_experts_layout(&spec.stage(0..spec.layer_count()).needs.layout);
        let memory = earlier.map_or(now, |readings| readings.host);
        Ok(Self { spec, backends, memory, free_bytes: now.bytes, experts_layout })
    }
}

impl Device for CpuDevice<'_> {
    fn name(&self) -> &str {
        "cpu"
    }

    fn product(&self) -> String {
        let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
        system.ok().and_then(|system| Some(system.cpus().first()?.brand().trim().to_owned())).unwrap_or_default()
    }

    fn memory(&self) -> Memory {
        self.memory
    }

    fn free_bytes(&self) -> u64 {
        self.free_bytes
    }

    fn batch_tokens(&self) -> usize {
        BATCH_TOKENS
    }

    fn prefill_beside_decodes(&self) -> usize {
        PREFILL_BESIDE_DECODES
    }

    /// The host keeps the embeddings even when it has no layer.
    fn footprint(&self, layers: Range<usize>, kv: KvType, limits: Limits) -> Footprint {
        let (spec, threads, drafts) = (self.spec, self.backends.threads, limits.draft_tokens > 0);
        let stage = spec.stage_with(layers.clone(), drafts);
        let specs = [spec].into_iter().chain(spec.draft().filter(|_| drafts));
        let (part, scratch) = (stage.needs.weights.bytes(), cpu::scratch_bytes(&stage.needs.layout, limits, threads));
        let whole = layers.len() == spec.layer_count();
        Footprint {
            weights_bytes: match whole {
                true => specs.map(Spec::weights_bytes).sum(),
                false => specs.map(Spec::host_weights_bytes).sum::<u64>() + part,
            },
            scratch_bytes: if layers.is_empty() { 0 } else { scratch as u64 },
            host_experts_scratch_bytes: cpu::scratch_bytes(&self.experts_layout, limits, threads) as u64,
            groups: stage.cache_groups(kv),
            slot_bytes: stage.needs.layout.slot_bytes() as u64,
            overhead_bytes: threads as u64 * THREAD_BYTES,
            overhead_purpose: "the program and requests",
            ..Footprint::default()
        }
    }

    fn expert_bytes(&self, layer: usize, with_draft: bool) -> u64 {
        let bytes = |linear: &Linear| linear.weight.size_bytes() + linear.bias.as_deref().map_or(0, size_of_val);
        self.spec.expert_stacks(layer, with_draft).flat_map(Mlp::linears).map(bytes).sum::<usize>() as u64
    }

    fn open(
        &mut self,
        stage: &Assignment,
        kv: KvType,
        limits: Limits,
        pages: &[usize],
    ) -> Result<LoadedStage, ModelError> {
        LoadedStage::new(self.spec, stage.layers.clone(), |needs| {
            self.backends.open(Allocation { layout: &needs.layout, limits, kv, pages })
        })
    }
}

impl fmt::Display for CpuDevice<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "threads={} tier={}", self.backends.threads, self.backends.tier)
    }
}
