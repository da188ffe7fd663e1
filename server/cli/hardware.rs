//! Finds the devices that the flags allow and measures them, so that the planner has only to decide.

use std::error::Error;

use candor_kernels::{Tier, default_threads};
use candor_models::tokenizer::Tokenizer;
use candor_models::{LoadedStage, ModelError};

use super::model::{DeviceKind, ModelArgs, ModelFile};
use crate::device::{CpuDevice, CudaDevice, Device};
use crate::plan::{GpuLayers, ModelFacts, Plan, Planner};

pub(super) struct Hardware<'a> {
    model: &'a ModelFile,
    facts: ModelFacts,
    host: CpuDevice<'a>,
    cards: Vec<Box<dyn Device + 'a>>,
    /// Why there are no cards, if there are none.
    no_cards: String,
}

impl<'a> Hardware<'a> {
    /// Plans without loading anything. The cards' overhead stays an estimate, and a card need not even be here.
    pub fn estimate(args: &ModelArgs, model: &'a ModelFile) -> Result<Plan, Box<dyn Error>> {
        let flags = model.flags;
        let describes_a_card =
            flags.assume_memory.is_some() && (flags.needs_card || flags.assume_host_memory.is_some());
        let hardware = Self::find(args, model, describes_a_card)?;
        let plan = hardware.planner().decide()?;
        hardware.log_placement(&plan);
        Ok(plan)
    }

    /// Plans for this machine. On a card that means checking the kernels and loading the weights, to see what is left.
    pub fn measure(args: &ModelArgs, model: &'a ModelFile) -> Result<(Self, Plan), Box<dyn Error>> {
        let mut hardware = Self::find(args, model, false)?;
        let (mut checked, mut warm) = (Vec::new(), Vec::new());
        // Each measurement may change the placement, and so bring in another card.
        let plan = loop {
            let (cards, kv) = (hardware.planner().cards_needed(), model.flags.kv);
            let outcome = if let Some(card) = cards.into_iter().find(|card| !checked.contains(card)) {
                checked.push(card);
                hardware.cards[card].check(kv)
            } else {
                let plan = hardware.planner().decide()?;
                let Some(cold) = plan.offloads.iter().find(|offload| !warm.contains(&offload.card)) else { break plan };
                warm.push(cold.card);
                hardware.cards[cold.card].warmup(cold.layers.clone(), kv, plan.limits)
            };
            if let Err(error) = outcome {
                hardware.give_up_cards(error.to_string())?;
                tracing::warn!("falling back to the CPU: {error}");
            }
        };
        hardware.log_placement(&plan);
        hardware.warn_of_assumptions(&plan);
        Ok((hardware, plan))
    }

    /// Opens the plan's devices, with this many pages in each cache group, and lets go of the others.
    pub fn open(mut self, plan: &Plan, pages: Vec<usize>) -> Result<Vec<LoadedStage>, ModelError> {
        let (on_host, kv, mut stages) = (plan.host().layers.clone(), self.model.flags.kv, Vec::new());
        if !on_host.is_empty() {
            stages.push(self.host.open(on_host, kv, plan.limits, &pages)?);
        }
        for offload in &plan.offloads {
            stages.push(self.cards[offload.card].open(offload.layers.clone(), kv, plan.limits, &pages)?);
        }
        Ok(stages)
    }

    fn find(args: &ModelArgs, model: &'a ModelFile, may_assume_card: bool) -> Result<Self, String> {
        let ModelFile { gguf, spec, flags, .. } = model;
        let facts = ModelFacts {
            layers: spec.layer_count(),
            trained: spec.trained_context(),
            scaled: spec.scaled_context(),
            logits: spec.vocab(),
            vocabulary_bytes: Tokenizer::resident_bytes(gguf.metadata()),
            bytes_in_memory: gguf.bytes_in_memory(),
            rope: spec.rope().to_vec(),
        };
        let (threads, tier) = (args.threads.unwrap_or_else(default_threads), args.cpu_tier.unwrap_or_else(Tier::best));
        // The host is measured before a card's driver has taken any of it.
        let host = CpuDevice::new(spec, threads, tier, flags.assume_host_memory.or(flags.assume_memory))?;
        let found = match (args.device, flags.gpu_layers) {
            (DeviceKind::Cpu, _) => Err("--device cpu".to_owned()),
            (_, GpuLayers::Last(0)) => Err("--gpu-layers 0".to_owned()),
            _ => CudaDevice::find(spec)
                .or_else(|error| may_assume_card.then(|| vec![CudaDevice::assumed(spec)]).ok_or(error.to_string())),
        };
        let mut hardware = Self { model, facts, host, cards: Vec::new(), no_cards: String::new() };
        match found {
            Ok(cards) => hardware.cards.extend(cards.into_iter().map(|card| Box::new(card) as Box<dyn Device>)),
            Err(cause) => hardware.give_up_cards(cause)?,
        }
        Ok(hardware)
    }

    fn give_up_cards(&mut self, cause: String) -> Result<(), String> {
        if self.model.flags.needs_card {
            return Err(format!("--device cuda: {cause}. To run without a GPU, use --device cpu"));
        }
        (self.cards, self.no_cards) = (Vec::new(), cause);
        Ok(())
    }

    fn planner(&self) -> Planner<'_> {
        Planner::new(self.model.flags, &self.facts, &self.host, self.cards.iter().map(|card| card.as_ref() as _))
    }

    fn log_placement(&self, plan: &Plan) {
        let (ModelFile { source, spec, flags, .. }, cpu) = (self.model, &self.host);
        let model = format!("{}: {}, {} layers", source.name, spec.architecture(), spec.layer_count());
        let (on_cpu, window, why) = (plan.host().layers.len(), plan.window, &self.no_cards);
        match flags.gpu_layers {
            GpuLayers::Last(1..) if self.cards.is_empty() => {
                tracing::warn!("{model}, on the CPU in spite of --gpu-layers ({why}), {cpu}");
            }
            _ if self.cards.is_empty() => tracing::info!("{model}, on the CPU ({why}), {cpu}"),
            _ if on_cpu == 0 => tracing::info!("{model}, all on GPU"),
            GpuLayers::Last(count) => {
                tracing::info!("{model}, the first {on_cpu} on the CPU (--gpu-layers {count}), {cpu}");
            }
            GpuLayers::Auto if plan.offloads.is_empty() => {
                tracing::warn!(
                    "{model}, on the CPU (no GPU has room for layers and a cache of {window} tokens), {cpu}"
                );
            }
            GpuLayers::Auto => tracing::warn!(
                "{model}, the first {on_cpu} on the CPU (GPU memory holds no more beside a cache of {window} tokens), {cpu}"
            ),
        }
    }

    fn warn_of_assumptions(&self, plan: &Plan) {
        let cards = plan.offloads.iter().map(|offload| self.cards[offload.card].memory());
        for (planned, real) in plan.devices.iter().zip(cards.chain([self.host.memory()])) {
            if let Some(flag) = planned.measured_by.assuming_flag().filter(|_| planned.available_bytes > real.bytes) {
                tracing::warn!("{flag} is more than is available here, so a full cache may exhaust memory");
            }
        }
    }
}
