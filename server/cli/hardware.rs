//! Finds the devices that the flags allow and measures them, so that the planner has only to decide.

use std::error::Error;

use candor_kernels::cuda::NoGpu;
use candor_kernels::{Tier, cpu, default_threads};
use candor_models::gguf::Gguf;
use candor_models::tokenizer::Tokenizer;
use candor_models::{LoadedStage, ModelError, Spec};

use super::model::{DeviceKind, ModelArgs, ModelFile};
use super::setup::{ModelSummary, Setup};
use crate::api::WeightsSummary;
use crate::device::{Assignment, CpuBackends, CpuDevice, CudaDevice, Device};
use crate::plan::{DraftFacts, GpuLayers, LayerKinds, ModelFacts, Plan, Planner, size};

/// The memory of a supervisor's readings is no longer there.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct MemoryGone(String);

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// If the flags describe a card, there need be none.
    Estimate {
        describes_a_card: bool,
    },
    Run,
}

pub(super) struct Hardware<'a> {
    model: &'a ModelFile,
    facts: ModelFacts,
    host: CpuDevice<'a>,
    cards: Vec<Box<dyn Device + 'a>>,
    /// Why there are no cards, if there are none.
    no_cards: NoGpu,
}

impl<'a> Hardware<'a> {
    /// Plans without loading anything. The cards' overhead stays an estimate, and a card need not even be here.
    pub fn estimate(args: &ModelArgs, model: &'a ModelFile) -> Result<Plan, Box<dyn Error>> {
        let flags = &model.flags;
        let describes_a_card =
            flags.assume_memory.is_some() && (flags.needs_card || flags.assume_host_memory.is_some());
        let hardware = Self::find(args, model, Purpose::Estimate { describes_a_card })?;
        let plan = hardware.planner().decide()?;
        hardware.log_placement(&plan);
        hardware.log_expert_flags(&plan);
        Ok(plan)
    }

    /// Plans for this machine. On a card that means checking the kernels and loading the weights, to see what is left.
    pub fn measure(args: &ModelArgs, model: &'a ModelFile) -> Result<(Self, Plan), Box<dyn Error>> {
        let mut hardware = Self::find(args, model, Purpose::Run)?;
        if args.readings.is_some() {
            hardware.check_room(&hardware.planner().decide()?)?;
        }
        let (mut checked, mut warm) = (Vec::new(), Vec::new());
        // Each measurement may change the placement, and so bring in another card or call for another warm-up.
        let plan = loop {
            let (cards, kv) = (hardware.planner().cards_needed(), model.flags.kv);
            let outcome = if let Some(card) = cards.into_iter().find(|card| !checked.contains(card)) {
                checked.push(card);
                hardware.cards[card]
                    .check(kv)
                    .map_err(|error| (error, "`candor check-gpu` tests every kernel on the card"))
            } else {
                let plan = hardware.planner().decide()?;
                let Some(cold) = plan.offloads.iter().find(|offload| !warm.contains(*offload)) else { break plan };
                warm.push(cold.clone());
                let remedy = "If the card ran out of memory, --memory-limit leaves more of it free";
                hardware.cards[cold.card].warmup(&cold.stage, kv, plan.limits).map_err(|error| (error, remedy))
            };
            if let Err((error, remedy)) = outcome {
                hardware.give_up_cards(NoGpu::Unusable(format!("{error}. {remedy}")))?;
                tracing::warn!("falling back to the CPU: {error}");
            }
        };
        if args.readings.is_some() {
            hardware.check_room(&plan)?;
        }
        hardware.log_placement(&plan);
        hardware.log_expert_flags(&plan);
        hardware.warn_of_assumptions(&plan);
        tracing::info!("{}", hardware.setup(&plan));
        Ok((hardware, plan))
    }

    pub fn setup(&self, plan: &Plan) -> Setup {
        let ModelFile { source, gguf, spec, flags, .. } = self.model;
        let host_works = !plan.host().layers.is_empty() || !plan.host_experts.layers.is_empty();
        let cards = plan.offloads.iter().map(|offload| self.cards[offload.card].as_ref());
        let devices = Vec::from_iter(cards.chain(host_works.then_some(&self.host as &dyn Device)));
        let (name, architecture) = (source.name.clone(), spec.architecture().to_owned());
        Setup {
            version: env!("CARGO_PKG_VERSION"),
            model: ModelSummary { name, architecture, weights: WeightsSummary::of(gguf) },
            device: Vec::from_iter(devices.iter().map(|device| device.name())).join(","),
            hardware: devices.iter().map(|device| device.product()).collect(),
            threads: self.host.backends.threads,
            cpu_tier: self.host.backends.tier.to_string(),
            kv_type: flags.kv.to_string(),
            window: plan.window,
        }
    }

    /// Opens the plan's devices, with this many pages in each cache group, and lets go of the others.
    pub fn open(mut self, plan: &Plan, pages: Vec<usize>) -> Result<Vec<LoadedStage>, ModelError> {
        let (layers, kv, mut stages) = (plan.host().layers.clone(), self.model.flags.kv, Vec::new());
        if !layers.is_empty() {
            stages.push(self.host.open(&Assignment { layers, host_experts: Vec::new() }, kv, plan.limits, &pages)?);
        }
        for offload in &plan.offloads {
            stages.push(self.cards[offload.card].open(&offload.stage, kv, plan.limits, &pages)?);
        }
        Ok(stages)
    }

    fn find(args: &ModelArgs, model: &'a ModelFile, purpose: Purpose) -> Result<Self, Box<dyn Error>> {
        let ModelFile { gguf, draft, spec, flags, .. } = model;
        let recurrent = spec.recurrent_layers() + spec.draft().map_or(0, Spec::recurrent_layers);
        let facts = ModelFacts {
            layers: spec.layer_count(),
            tied_layers: spec.tied_layers(),
            layer_kinds: LayerKinds { recurrent, sharing: spec.sharing_layers() },
            expert_layers: (0..spec.layer_count()).filter(|&layer| spec.experts(layer).is_some()).collect(),
            trained: spec.trained_context(),
            scaled: spec.scaled_context(),
            logits: if spec.embedder().is_some() { 0 } else { spec.vocab() },
            embedder: spec.embedder(),
            hidden_bytes: (spec.hidden_size() * size_of::<f32>()) as u64,
            vocabulary_bytes: Tokenizer::resident_bytes(gguf.metadata()),
            bytes_in_memory: gguf.bytes_in_memory() + draft.as_ref().map_or(0, Gguf::bytes_in_memory),
            rope: spec.rope().to_vec(),
            draft: spec.draft().map(|own| DraftFacts {
                file: draft.as_ref().unwrap_or(gguf).path().file_name().unwrap_or_default().display().to_string(),
                is_prediction_layer: own.is_prediction_layer(),
                weights_bytes: own.weights_bytes(),
            }),
        };
        let backends =
            CpuBackends::new(args.threads.unwrap_or_else(default_threads), checked_tier(args.cpu_tier, spec)?);
        let earlier = args.readings.as_ref();
        // The host is measured before a card's driver has taken any of it.
        let host = CpuDevice::new(spec, backends.clone(), flags.assume_host_memory.or(flags.assume_memory), earlier)?;
        let may_assume_card = purpose == Purpose::Estimate { describes_a_card: true };
        let mut found = match (&args.device, flags.gpu_layers) {
            (DeviceKind::Cpu, _) => Err(NoGpu::Absent("--device cpu".into())),
            (_, GpuLayers::Last(0)) => Err(NoGpu::Absent("--gpu-layers 0".into())),
            _ => {
                let only = if let DeviceKind::Cuda(names) = &args.device { &names[..] } else { &[] };
                CudaDevice::find(spec, &backends, only, earlier)
                    .or_else(|error| may_assume_card.then(|| vec![CudaDevice::assumed(spec, &backends)]).ok_or(error))
            }
        };
        if let (Ok(cards), Some(_), Purpose::Run) = (&mut found, earlier, purpose) {
            CudaDevice::reopen(cards).map_err(|cause| MemoryGone(cause.to_string()))?;
        }
        let mut hardware = Self { model, facts, host, cards: Vec::new(), no_cards: NoGpu::Absent(String::new()) };
        match found {
            Ok(cards) => hardware.cards.extend(cards.into_iter().map(|card| Box::new(card) as Box<dyn Device>)),
            Err(cause) => hardware.give_up_cards(cause)?,
        }
        Ok(hardware)
    }

    /// For a plan that is made on earlier readings.
    fn check_room(&self, plan: &Plan) -> Result<(), MemoryGone> {
        let cards = plan.offloads.iter().map(|offload| self.cards[offload.card].free_bytes());
        for ((device, claim), free) in plan.devices.iter().zip(plan.claims()).zip(cards.chain([self.host.free_bytes()]))
        {
            let free = free + if device.name == plan.host().name { self.facts.bytes_in_memory } else { 0 };
            if claim.bytes > free && device.measured_by.assuming_flag().is_none() {
                let (name, needed, free) = (&device.name, size(claim.bytes), size(free));
                return Err(MemoryGone(format!("it needs {needed} on {name}, and only {free} is free now")));
            }
        }
        Ok(())
    }

    fn give_up_cards(&mut self, cause: NoGpu) -> Result<(), String> {
        if self.model.flags.needs_card {
            return Err(format!("--device cuda: {cause}. To run without a GPU, use --device cpu"));
        }
        (self.cards, self.no_cards) = (Vec::new(), cause);
        Ok(())
    }

    fn planner(&self) -> Planner<'_> {
        Planner::new(
            self.model.flags.clone(),
            &self.facts,
            &self.host,
            self.cards.iter().map(|card| card.as_ref() as _),
        )
    }

    fn log_placement(&self, plan: &Plan) {
        let (ModelFile { source, spec, flags, .. }, cpu) = (self.model, &self.host);
        let model = format!("{}: {}, {} layers", source.name, spec.architecture(), spec.layer_count());
        let (window, why, experts) = (plan.window, &self.no_cards, &plan.host_experts);
        let on_cpu = match (plan.host().layers.len(), experts.layers.len()) {
            (layers, 0) => format!("the first {layers}"),
            (0, experts) => format!("the experts of {experts}"),
            (layers, experts) => format!("the first {layers} and the experts of {experts} more"),
        };
        let all_offloaded = plan.host().layers.is_empty();
        match flags.gpu_layers {
            GpuLayers::Last(1..) if self.cards.is_empty() => {
                tracing::warn!("{model}, on the CPU in spite of --gpu-layers ({why}), {cpu}");
            }
            _ if matches!(why, NoGpu::Unusable(_)) => tracing::warn!("{model}, on the CPU ({why}), {cpu}"),
            _ if self.cards.is_empty() => tracing::info!("{model}, on the CPU ({why}), {cpu}"),
            _ if all_offloaded && experts.layers.is_empty() => tracing::info!("{model}, all on GPU"),
            _ if all_offloaded && experts.moved == 0 => {
                tracing::info!("{model}, {on_cpu} on the CPU (as the flags ask), {cpu}")
            }
            GpuLayers::Last(count) => tracing::info!("{model}, {on_cpu} on the CPU (--gpu-layers {count}), {cpu}"),
            GpuLayers::Auto if plan.offloads.is_empty() => {
                tracing::warn!(
                    "{model}, on the CPU (no GPU has room for layers and a cache of {window} tokens), {cpu}"
                );
            }
            GpuLayers::Auto => tracing::warn!(
                "{model}, {on_cpu} on the CPU (GPU memory holds no more beside a cache of {window} tokens), {cpu}"
            ),
        }
    }

    fn log_expert_flags(&self, plan: &Plan) {
        let rules = &self.model.expert_rules;
        if plan.offloads.is_empty() {
            return rules.words().for_each(|words| tracing::info!("{words} has no effect: no layer is on a GPU"));
        }
        let devices = plan.devices.iter().map(|device| (&*device.name, &device.layers, &*device.experts));
        rules.warnings(&devices.collect::<Vec<_>>()).iter().for_each(|warning| tracing::warn!("{warning}"));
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

/// The tier that was asked for or else the fastest, if it computes the model's formats as the reference does.
fn checked_tier(asked: Option<Tier>, spec: &Spec) -> Result<Tier, String> {
    let (needs, mut fault) = (spec.stage(0..spec.layer_count()).needs, String::new());
    for tier in Tier::available().filter(|tier| asked.is_none_or(|asked| asked == *tier)) {
        match cpu::check(tier, &needs) {
            Ok(()) => return Ok(tier),
            Err(error) => fault = error.to_string(),
        }
        tracing::warn!("not using this CPU's {tier} instructions: {fault}");
    }
    Err(format!("{fault}. Try another --cpu-tier, and check the CPU's clock and memory"))
}
