//! NVIDIA's cards: finding them, reading their memory, and measuring what running on them costs.

use std::cmp::Reverse;
use std::ops::Range;

use bytesize::ByteSize;
use candor_kernels::cuda::{self, FEW_ROWS, Gpu, GpuWeights, HostExperts, NoGpu};
use candor_kernels::{Allocation, DeviceError, KvType, Limits, Mlp, WeightSet};
use candor_models::{LoadedStage, ModelError, Spec};
use serde::{Deserialize, Serialize};

use super::margin::Margin;
use super::{Assignment, CpuBackends, Device, Footprint, MeasuredBy, Memory, Readings};

/// A card decodes each matrix once for a pass, so it gains from a larger batch than the CPU.
const BATCH_TOKENS: usize = 1024;
/// Reading the weights is most of a small step on a card, so few prompt tokens waste it. Half a batch shares that cost
/// out, and at 5,000 tokens a second would keep running replies waiting for a tenth of a second.
const PREFILL_BESIDE_DECODES: usize = 512;

/// The driver reports free memory only to a context, so it cannot say what the context took. Of what is in use then,
/// up to this much is taken to be candor's own. That matters only to `--memory-limit` and the margin.
const CONTEXT_BYTES: u64 = 640 << 20;
/// Until it is measured: the kernels, graphs and any cuBLAS.
const ESTIMATED_BYTES: u64 = 192 << 20;
/// What the driver and its libraries take on the host.
const HOST_BYTES: u64 = 512 << 20;

pub(crate) struct CudaDevice<'a> {
    spec: &'a Spec,
    name: String,
    /// None for a card that is not open, or of another machine, which can only be planned for.
    gpu: Option<Gpu>,
    memory: Memory,
    free_bytes: u64,
    /// What the context, the kernels, graphs and any cuBLAS take.
    overhead_bytes: u64,
    estimated: bool,
    margin: Margin,
    host: CpuBackends,
    /// What each layer's expert matrices take here, and what streaming any of them in takes: without the draft's, and with.
    expert_bytes: Vec<[u64; 2]>,
    streaming_bytes: [u64; 2],
    /// The weights of the stage that was last opened, which stay on the card after a warm-up.
    loaded: Option<(Assignment, GpuWeights)>,
}

/// A card as it was found.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CardReading {
    pub name: String,
    /// What is free, and what the context is taken to have.
    pub memory: Memory,
    context_bytes: u64,
    margin: Margin,
}

/// `only` has the names of the cards that may be used, or none for all.
fn allowed<T>(mut cards: Vec<T>, only: &[String], name: impl Fn(&T) -> String) -> Result<Vec<T>, NoGpu> {
    let names = Vec::from_iter(cards.iter().map(|card| name(card).to_uppercase()));
    if let Some(absent) = only.iter().find(|name| !names.contains(name)) {
        return Err(NoGpu::Absent(format!("there is no {absent} among {}", names.join(", "))));
    }
    cards.retain(|card| only.is_empty() || only.contains(&name(card).to_uppercase()));
    Ok(cards)
}

fn free_and_total(gpu: &Gpu) -> Result<(u64, u64), NoGpu> {
    gpu.memory().map_err(|error| NoGpu::Unusable(format!("{error}; check the card with nvidia-smi")))
}

pub(super) fn read_cards(only: &[String]) -> Result<Vec<(CardReading, Gpu)>, NoGpu> {
    let read = |gpu: Gpu| {
        let (free, total) = free_and_total(&gpu)?;
        let [shown_free, shown_total] = [free, total].map(|bytes| ByteSize(bytes).display().iec());
        tracing::info!("{gpu}, {shown_free} free of {shown_total}");
        let used = total.saturating_sub(free);
        let context_bytes = CONTEXT_BYTES.min(used);
        // An integrated GPU's desktop is among the host's other programs.
        let margin = match gpu.is_integrated() {
            true => Margin::default(),
            false => Margin { drives_display: gpu.drives_display(), others_bytes: used - context_bytes },
        };
        tracing::info!("{}: {margin}", gpu.name());
        let measured_by = if gpu.is_integrated() { MeasuredBy::Shared } else { MeasuredBy::Driver };
        let memory = Memory { bytes: free + context_bytes, measured_by };
        Ok((CardReading { name: gpu.name(), memory, context_bytes, margin }, gpu))
    };
    allowed(cuda::gpus()?, only, Gpu::name)?.into_iter().map(read).collect()
}

impl<'a> CudaDevice<'a> {
    /// The cards that work, the one with the most free memory first, or else why there is none. Those of `earlier`
    /// readings are not open.
    pub(crate) fn find(
        spec: &'a Spec,
        host: &CpuBackends,
        only: &[String],
        earlier: Option<&Readings>,
    ) -> Result<Vec<Self>, NoGpu> {
        let mut found: Vec<_> = match earlier {
            Some(readings) => {
                let cards = allowed(readings.found_cards()?, only, |card| card.name.clone())?;
                cards.into_iter().map(|reading| (reading, None)).collect()
            }
            None => read_cards(only)?.into_iter().map(|(reading, gpu)| (reading, Some(gpu))).collect(),
        };
        found.sort_by_key(|(card, _)| (card.memory.is_shared(), Reverse(card.memory.bytes - card.context_bytes)));
        // An integrated GPU is slower than any other, so it is used only if it is the only kind.
        found.truncate(found.iter().filter(|(card, _)| !card.memory.is_shared()).count().max(1));
        let device = |(CardReading { name, memory, context_bytes, margin }, gpu)| Self {
            name,
            gpu,
            memory,
            free_bytes: memory.bytes,
            overhead_bytes: context_bytes + ESTIMATED_BYTES,
            margin,
            ..Self::assumed(spec, host)
        };
        Ok(found.into_iter().map(device).collect())
    }

    /// Opens the cards of earlier readings, and notes what other models have left free on them.
    pub(crate) fn reopen(cards: &mut [Self]) -> Result<(), NoGpu> {
        let gpus = cuda::gpus()?;
        for card in cards {
            let gpu = gpus.iter().find(|gpu| gpu.name() == card.name);
            let gpu = gpu
                .ok_or_else(|| NoGpu::Unusable(format!("{} cannot be opened; check it with nvidia-smi", card.name)))?;
            tracing::info!("{gpu}");
            if !card.memory.is_shared() {
                card.free_bytes = free_and_total(gpu)?.0 + (card.overhead_bytes - ESTIMATED_BYTES);
            }
            card.gpu = Some(gpu.clone());
        }
        Ok(())
    }

    /// A card that is not here, whose memory a flag gives.
    pub(crate) fn assumed(spec: &'a Spec, host: &CpuBackends) -> Self {
        let layers = 0..spec.layer_count();
        let bytes =
            |layer, with_draft| cuda::weights_bytes(&WeightSet::matrices_of(&stacks(spec, [layer], with_draft)));
        Self {
            spec,
            name: "cuda0".into(),
            gpu: None,
            memory: Memory { bytes: 0, measured_by: MeasuredBy::Driver },
            free_bytes: 0,
            overhead_bytes: CONTEXT_BYTES + ESTIMATED_BYTES,
            estimated: true,
            margin: Margin::default(),
            host: host.clone(),
            expert_bytes: layers
                .clone()
                .map(|layer| [false, true].map(|with_draft| bytes(layer, with_draft)))
                .collect(),
            streaming_bytes: [false, true]
                .map(|with_draft| cuda::streaming_bytes(&stacks(spec, layers.clone(), with_draft)) as u64),
            loaded: None,
        }
    }

    fn gpu(&self) -> Result<&Gpu, DeviceError> {
        self.gpu.as_ref().ok_or_else(|| DeviceError(format!("{} is assumed, and not on this machine", self.name)))
    }

    /// Takes all but `accounted_bytes` of the card's memory to be overhead, unless an earlier measurement found
    /// more: the plan may return to the placement that it was made with.
    ///
    /// An integrated GPU keeps its estimate. Its driver counts the host's page cache as used, so merely reading the
    /// model's file would look like an overhead of that size.
    fn measured(&mut self, accounted_bytes: u64) {
        if !self.memory.is_shared() {
            let earlier = if self.estimated { 0 } else { self.overhead_bytes };
            self.overhead_bytes = self.free_bytes.saturating_sub(accounted_bytes).max(earlier);
            self.estimated = false;
        }
    }
}

impl Device for CudaDevice<'_> {
    fn name(&self) -> &str {
        &self.name
    }

    fn product(&self) -> String {
        self.gpu.as_ref().map(Gpu::to_string).unwrap_or_default()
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

    fn footprint(&self, layers: Range<usize>, kv: KvType, limits: Limits) -> Footprint {
        let stage = self.spec.stage_with(layers, limits.draft_tokens > 0);
        let groups = stage.cache_groups(kv);
        Footprint {
            weights_bytes: cuda::weights_bytes(&stage.needs.weights),
            scratch_bytes: cuda::scratch_bytes(&stage.needs.layout, limits) as u64,
            host_experts_scratch_bytes: self.streaming_bytes[usize::from(limits.draft_tokens > 0)],
            streaming_rows: cuda::streaming_rows(&stage.needs.layout),
            slot_bytes: stage.needs.layout.slot_bytes() as u64,
            overhead_bytes: self.overhead_bytes,
            margin_bytes: self.margin.bytes(),
            overhead_is_estimate: self.estimated,
            overhead_purpose: "the context, kernels and graphs",
            table_bytes_per_page: (groups.len() * cuda::table_bytes_per_page(limits)) as u64,
            host_bytes: HOST_BYTES + (limits.logit_rows * stage.needs.layout.output_width * size_of::<f32>()) as u64,
            groups,
        }
    }

    fn expert_bytes(&self, layer: usize, with_draft: bool) -> u64 {
        self.expert_bytes[layer][usize::from(with_draft)]
    }

    fn check(&mut self, kv: KvType) -> Result<(), ModelError> {
        self.gpu()?.check_model(&self.spec.stage(0..self.spec.layer_count()).needs, kv)?;
        self.measured(self.gpu()?.memory()?.0);
        Ok(())
    }

    fn warmup(&mut self, stage: &Assignment, kv: KvType, limits: Limits) -> Result<(), ModelError> {
        let Footprint { weights_bytes, scratch_bytes, groups, slot_bytes, .. } =
            self.footprint(stage.layers.clone(), kv, limits);
        // Each size of decode up to this becomes a graph.
        let pages = LoadedStage::warmup_pages(limits, FEW_ROWS);
        let mut loaded = self.open(stage, kv, limits, &vec![pages; groups.len()])?;
        loaded.warmup(self.spec, limits, FEW_ROWS)?;

        let on_host = stacks(self.spec, stage.host_experts.clone(), true);
        let weights_bytes = weights_bytes - cuda::weights_bytes(&WeightSet::matrices_of(&on_host));
        let scratch_bytes = scratch_bytes + cuda::streaming_bytes(&on_host) as u64;
        let cache_bytes: u64 = groups.iter().map(|group| group.page_bytes * pages as u64).sum();
        let state_bytes = slot_bytes * limits.state_slots() as u64;
        self.measured(self.gpu()?.memory()?.0 + weights_bytes + scratch_bytes + cache_bytes + state_bytes);
        Ok(())
    }

    fn open(
        &mut self,
        stage: &Assignment,
        kv: KvType,
        limits: Limits,
        pages: &[usize],
    ) -> Result<LoadedStage, ModelError> {
        // What the warm-up measured now and then changes the placement. Its weights are then freed first.
        let kept = self.loaded.take().filter(|(loaded, _)| loaded == stage);
        LoadedStage::new(self.spec, stage.layers.clone(), |needs| {
            let stacks = stacks(self.spec, stage.host_experts.clone(), true);
            let weights = match kept {
                Some((_, weights)) => weights,
                None => GpuWeights::load(self.gpu()?, &needs.weights.without_matrices_of(&stacks))?,
            };
            let layout = &cuda::host_experts_layout(&needs.layout);
            let backend = (!stacks.is_empty()).then(|| self.host.open(Allocation { layout, limits, kv, pages: &[] }));
            let host = backend.transpose()?.map(|backend| HostExperts { stacks, backend });
            let (_, weights) = self.loaded.insert((stage.clone(), weights));
            cuda::backend(weights, Allocation { layout: &needs.layout, limits, kv, pages }, host)
        })
    }
}

/// The experts of those of the layers that have any.
fn stacks(spec: &Spec, layers: impl IntoIterator<Item = usize>, with_draft: bool) -> Vec<Mlp> {
    layers.into_iter().flat_map(|layer| spec.expert_stacks(layer, with_draft)).cloned().collect()
}
