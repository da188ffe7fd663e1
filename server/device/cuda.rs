//! NVIDIA's cards: finding them, reading their memory, and measuring what running on them costs.

use std::cmp::Reverse;
use std::ops::Range;

use bytesize::ByteSize;
use candor_kernels::cuda::{self, FEW_ROWS, Gpu, GpuWeights};
use candor_kernels::{Allocation, DeviceError, KvType, Limits};
use candor_models::{LoadedStage, ModelError, Spec};

use super::{Device, Footprint, MeasuredBy, Memory};

/// A card decodes each matrix once for a pass, so it gains from a larger batch than the CPU.
const BATCH_TOKENS: usize = 1024;

/// The driver reports free memory only to a context, so it cannot say what the context took. Of what is in use then,
/// up to this much is taken to be candor's own. That matters only to `--memory-limit`.
const CONTEXT_BYTES: u64 = 640 << 20;
/// Until it is measured: the kernels, cuBLAS and graphs.
const ESTIMATED_BYTES: u64 = 192 << 20;
/// Left free, for graphs and cuBLAS kernels that the warm-up did not call for.
const MARGIN_BYTES: u64 = 96 << 20;
/// What the driver and its libraries take on the host.
const HOST_BYTES: u64 = 512 << 20;

pub(crate) struct CudaDevice<'a> {
    spec: &'a Spec,
    name: String,
    /// None for a card of another machine, which can only be planned for.
    gpu: Option<Gpu>,
    memory: Memory,
    /// What the context, the kernels, cuBLAS and graphs take.
    overhead_bytes: u64,
    estimated: bool,
    /// The weights of the layers that were last opened, which stay on the card after a warm-up.
    loaded: Option<(Range<usize>, GpuWeights)>,
}

impl<'a> CudaDevice<'a> {
    /// The cards that work, the one with the most free memory first, or else why there is none.
    pub(crate) fn find(spec: &'a Spec) -> Result<Vec<Self>, DeviceError> {
        let mut found = Vec::new();
        for gpu in cuda::gpus().map_err(|none| DeviceError(none.to_string()))? {
            let (free, total) = gpu.memory()?;
            let [shown_free, shown_total] = [free, total].map(|bytes| ByteSize(bytes).display().iec());
            tracing::info!("{gpu}, {shown_free} free of {shown_total}");
            let context = CONTEXT_BYTES.min(total.saturating_sub(free));
            let measured_by = if gpu.is_integrated() { MeasuredBy::Shared } else { MeasuredBy::Driver };
            let (name, memory) = (gpu.name(), Memory { bytes: free + context, measured_by });
            let overhead_bytes = context + ESTIMATED_BYTES;
            found.push((free, Self { name, gpu: Some(gpu), memory, overhead_bytes, ..Self::assumed(spec) }));
        }
        found.sort_by_key(|(free, card)| (card.memory.is_shared(), Reverse(*free)));
        // An integrated GPU is slower than any other, so it is used only if it is the only kind.
        found.truncate(found.iter().filter(|(_, card)| !card.memory.is_shared()).count().max(1));
        Ok(found.into_iter().map(|(_, card)| card).collect())
    }

    /// A card that is not here, whose memory a flag gives.
    pub(crate) fn assumed(spec: &'a Spec) -> Self {
        Self {
            spec,
            name: "cuda0".into(),
            gpu: None,
            memory: Memory { bytes: 0, measured_by: MeasuredBy::Driver },
            overhead_bytes: CONTEXT_BYTES + ESTIMATED_BYTES,
            estimated: true,
            loaded: None,
        }
    }

    fn gpu(&self) -> Result<&Gpu, DeviceError> {
        self.gpu.as_ref().ok_or_else(|| DeviceError(format!("{} is assumed, and not on this machine", self.name)))
    }

    /// Takes all but `accounted_bytes` of the card's memory to be overhead.
    ///
    /// An integrated GPU keeps its estimate. Its driver counts the host's page cache as used, so merely reading the
    /// model's file would look like an overhead of that size.
    fn measured(&mut self, accounted_bytes: u64) {
        if !self.memory.is_shared() {
            (self.overhead_bytes, self.estimated) = (self.memory.bytes.saturating_sub(accounted_bytes), false);
        }
    }
}

impl Device for CudaDevice<'_> {
    fn name(&self) -> &str {
        &self.name
    }

    fn memory(&self) -> Memory {
        self.memory
    }

    fn batch_tokens(&self) -> usize {
        BATCH_TOKENS
    }

    fn footprint(&self, layers: Range<usize>, kv: KvType, limits: Limits) -> Footprint {
        let stage = self.spec.stage(layers);
        let groups = stage.cache_groups(kv);
        Footprint {
            weights_bytes: cuda::weights_bytes(&stage.needs.weights),
            scratch_bytes: cuda::scratch_bytes(&stage.needs.layout, limits) as u64,
            overhead_bytes: self.overhead_bytes + MARGIN_BYTES,
            overhead_is_estimate: self.estimated,
            overhead_purpose: "the context, cuBLAS and graphs",
            table_bytes_per_page: (groups.len() * cuda::table_bytes_per_page(limits)) as u64,
            host_bytes: HOST_BYTES + (limits.logit_rows * self.spec.vocab() * size_of::<f32>()) as u64,
            groups,
        }
    }

    fn check(&mut self, kv: KvType) -> Result<(), ModelError> {
        self.gpu()?.check_model(&self.spec.stage(0..self.spec.layer_count()).needs, kv)?;
        self.measured(self.gpu()?.memory()?.0);
        Ok(())
    }

    fn warmup(&mut self, layers: Range<usize>, kv: KvType, limits: Limits) -> Result<(), ModelError> {
        let Footprint { weights_bytes, scratch_bytes, groups, .. } = self.footprint(layers.clone(), kv, limits);
        // Each size of decode up to this becomes a graph.
        let pages = LoadedStage::warmup_pages(limits, FEW_ROWS);
        let mut stage = self.open(layers, kv, limits, &vec![pages; groups.len()])?;
        stage.warmup(self.spec, limits, FEW_ROWS)?;
        let cache_bytes: u64 = groups.iter().map(|group| group.page_bytes * pages as u64).sum();
        self.measured(self.gpu()?.memory()?.0 + weights_bytes + scratch_bytes + cache_bytes);
        Ok(())
    }

    fn open(
        &mut self,
        layers: Range<usize>,
        kv: KvType,
        limits: Limits,
        pages: &[usize],
    ) -> Result<LoadedStage, ModelError> {
        // What the warm-up measured now and then takes the room of a layer. Its weights are then freed first.
        let kept = self.loaded.take().filter(|(loaded, _)| *loaded == layers);
        LoadedStage::new(self.spec, layers.clone(), |needs| {
            let weights = match kept {
                Some((_, weights)) => weights,
                None => GpuWeights::load(self.gpu()?, &needs.weights)?,
            };
            let (_, weights) = self.loaded.insert((layers, weights));
            cuda::backend(weights, Allocation { layout: &needs.layout, limits, kv, pages }, None)
        })
    }
}
