//! The GPUs that a plan may use: finding them, reading their memory, and measuring what running on them costs.

use std::cmp::Reverse;

use bytesize::ByteSize;
use candor_kernels::cuda::{self, Gpu};
use candor_kernels::{DeviceError, KvType, Limits};
use candor_models::{Device, ModelError, Spec};

use crate::plan::{Card, Memory, Plan, Run, Source};

/// The driver reports free memory only to a context, so it cannot say what the context took. Of what is in use then,
/// up to this much is taken to be candor's own. That matters only to `--memory-limit`.
const CONTEXT_BYTES: u64 = 640 << 20;
/// Until it is measured: the kernels, cuBLAS and graphs.
const ESTIMATED_BYTES: u64 = 192 << 20;

/// Empty when the model is to run on the CPU.
#[derive(Default)]
pub(super) struct Gpus {
    /// The one with the most free memory comes first.
    pub cards: Vec<Card>,
    /// Each card, with the memory that it has for this process.
    opened: Vec<(Gpu, u64)>,
}

impl Gpus {
    /// `reading` gives what the memory flags make of a card's memory.
    pub fn find(reading: impl Fn(Memory) -> Memory) -> Result<Gpus, DeviceError> {
        let mut found = Vec::new();
        for gpu in cuda::gpus()? {
            let (free, total) = gpu.memory()?;
            let [shown_free, shown_total] = [free, total].map(|bytes| ByteSize(bytes).display().iec());
            tracing::info!("{gpu}, {shown_free} free of {shown_total}");
            found.push((gpu, free, CONTEXT_BYTES.min(total.saturating_sub(free))));
        }
        found.sort_by_key(|(gpu, free, _)| (gpu.is_integrated(), Reverse(*free)));
        let mut gpus = Gpus::default();
        // An integrated GPU is slower than any other, so it is used only if it is the only kind.
        for (gpu, free, context) in found {
            if gpu.is_integrated() && !gpus.cards.is_empty() {
                break;
            }
            let memory = match gpu.is_integrated() {
                true => Memory { bytes: 0, source: Source::Shared },
                false => reading(Memory { bytes: free + context, source: Source::Driver }),
            };
            gpus.cards.push(Card {
                name: gpu.name(),
                memory,
                overhead_bytes: context + ESTIMATED_BYTES,
                estimated: true,
            });
            gpus.opened.push((gpu, free + context));
        }
        Ok(gpus)
    }

    /// A card that is not here, to plan for another machine.
    pub fn assumed(memory: Memory) -> Gpus {
        let card =
            Card { name: "cuda0".into(), memory, overhead_bytes: CONTEXT_BYTES + ESTIMATED_BYTES, estimated: true };
        Gpus { cards: vec![card], opened: Vec::new() }
    }

    /// Lets go of the cards that have no run, and checks the model's kernels on the others. That loads the kernels and
    /// cuBLAS, so most of the overhead is known before any weight is placed for good.
    pub fn check(&mut self, runs: &[Run], spec: &Spec, kv: KvType) -> Result<(), ModelError> {
        let used = |name: &str| runs.iter().any(|run| run.card.name == name);
        self.cards.retain(|card| used(&card.name));
        self.opened.retain(|(gpu, _)| used(&gpu.name()));
        for (card, (gpu, available)) in self.cards.iter_mut().zip(&self.opened) {
            spec.check(gpu, kv)?;
            card.measured(available.saturating_sub(gpu.memory()?.0));
        }
        Ok(())
    }

    /// Puts the runs' weights on their cards, warms them up, and measures the overhead again.
    pub fn rehearse(&mut self, runs: &mut [Run], spec: &Spec, kv: KvType, limits: Limits) -> Result<(), ModelError> {
        for (card, (gpu, available)) in self.cards.iter_mut().zip(&self.opened) {
            gpu.unload();
            if let Some(run) = runs.iter_mut().find(|run| run.card.name == card.name) {
                card.measured(available.saturating_sub(spec.rehearse(gpu, run.layers.clone(), kv, limits)?));
                run.card = card.clone();
            }
        }
        Ok(())
    }

    /// Each run's device and number of layers.
    pub fn devices(&self, runs: &[Run]) -> Vec<(Device, usize)> {
        let opened = |run: &Run| self.opened.iter().find(|(gpu, _)| gpu.name() == run.card.name);
        runs.iter().filter_map(|run| Some((Device::Cuda(opened(run)?.0.clone()), run.layers.len()))).collect()
    }
}

/// The lines that scripts written for llama-server look for.
pub(super) fn log_offload(plan: &Plan, layers: usize) {
    let gpus = || plan.devices.iter().filter(|device| device.is_gpu());
    tracing::info!("offloaded {}/{layers} layers to GPU", gpus().map(|device| device.layers.len()).sum::<usize>());
    for device in gpus() {
        for (kind, bytes) in
            [("model", device.weights_bytes), ("KV", device.kv_bytes), ("compute", device.scratch_bytes)]
        {
            tracing::info!("{} {kind} buffer size = {:.2} MiB", device.name.to_uppercase(), bytes as f64 / 1048576.0);
        }
    }
}
