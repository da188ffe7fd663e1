//! The plan's rules, on made-up models and devices.

mod dense;
mod experts;
mod hybrids;
mod properties;

use std::collections::BTreeMap;
use std::ops::Range;

use candor_kernels::{KvType, Limits};
use candor_models::{CacheGroup, LoadedStage, ModelError, PagePolicy};

use super::decision::Refusal;
use super::planner::Solution;
use super::{Context, ExpertsOn, GpuLayers, LayerKinds, ModelFacts, Plan, PlanFlags, Planner};
use crate::device::{Assignment, Device, Footprint, MeasuredBy, Memory};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// A model, a machine and flags.
#[derive(Clone, Debug)]
struct Case {
    layers: usize,
    trained: usize,
    scaled: usize,
    /// With the layer's experts.
    layer_bytes: u64,
    /// What each layer's experts take: 0 in a dense one.
    expert_bytes: Vec<u64>,
    bytes_in_memory: u64,
    /// Each cache group's sliding window, and what a token takes in one layer of it, in f16.
    groups: Vec<(Option<usize>, u64)>,
    /// What each layer's recurrent state takes in a slot.
    slot_bytes: u64,
    tied_layers: usize,
    host: Memory,
    cards: Vec<Memory>,
    flags: PlanFlags,
}

struct FakeDevice<'a> {
    case: &'a Case,
    name: String,
    memory: Memory,
}

impl Device for FakeDevice<'_> {
    fn product(&self) -> String {
        String::new()
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn memory(&self) -> Memory {
        self.memory
    }

    fn batch_tokens(&self) -> usize {
        if self.name == "cpu" { 512 } else { 1024 }
    }

    fn prefill_beside_decodes(&self) -> usize {
        if self.name == "cpu" { 64 } else { 512 }
    }

    fn expert_bytes(&self, layer: usize, _: bool) -> u64 {
        self.case.expert_bytes[layer]
    }

    fn footprint(&self, layers: Range<usize>, kv: KvType, _: Limits) -> Footprint {
        let (count, on_card) = (layers.len() as u64, u64::from(self.name != "cpu"));
        let group = |&(window, bytes): &(Option<usize>, u64)| CacheGroup {
            policy: PagePolicy::of_tokens(window),
            page_bytes: count * bytes * (kv.keys.tile_bytes() + kv.values.tile_bytes()) as u64 / 128,
        };
        Footprint {
            weights_bytes: count * self.case.layer_bytes,
            scratch_bytes: 100 * MIB,
            host_experts_scratch_bytes: if self.name == "cpu" { 80 * MIB } else { 160 * MIB },
            streaming_rows: 256,
            groups: self.case.groups.iter().map(group).collect(),
            slot_bytes: count * self.case.slot_bytes,
            overhead_bytes: on_card * 604 * MIB,
            margin_bytes: on_card * 96 * MIB,
            table_bytes_per_page: on_card * 16,
            host_bytes: on_card * 512 * MIB,
            ..Footprint::default()
        }
    }

    fn open(&mut self, _: &Assignment, _: KvType, _: Limits, _: &[usize]) -> Result<LoadedStage, ModelError> {
        unreachable!("planning opens nothing")
    }
}

/// A dense model with the sizes of Qwen3-30B-A3B at four bits, on a host with this much memory.
fn qwen(gib: u64) -> Case {
    Case {
        layers: 48,
        trained: 262_144,
        scaled: 262_144,
        layer_bytes: 17 * GIB / 48,
        expert_bytes: vec![0; 48],
        bytes_in_memory: 0,
        groups: vec![(None, 2048)],
        slot_bytes: 0,
        tied_layers: 1,
        host: Memory { bytes: gib * GIB, measured_by: MeasuredBy::System },
        cards: Vec::new(),
        flags: PlanFlags {
            speculation: crate::engine::Speculation::OFF,
            context: Context::Auto,
            min_context: None,
            gpu_layers: GpuLayers::Auto,
            experts: BTreeMap::new(),
            needs_card: false,
            kv: KvType::F16,
            parallel: 4,
            page_weights: false,
            has_neighbours: false,
            has_small_pool: false,
            memory_limit: None,
            assume_memory: None,
            assume_host_memory: None,
        },
    }
}

impl Case {
    fn on_cards(self, mib: &[u64]) -> Case {
        let card = |mib: &u64| Memory { bytes: mib * MIB, measured_by: MeasuredBy::Driver };
        Case { cards: mib.iter().map(card).collect(), ..self }
    }

    /// With these flags added to the command, as a user would add them.
    fn with(&self, added: &str) -> Case {
        let (mut case, mut words) = (self.clone(), added.split_whitespace());
        let flags = &mut case.flags;
        while let Some(flag) = words.next() {
            let value = if flag == "--page-weights" { "" } else { words.next().unwrap() };
            let (number, bytes) = (|| value.parse().unwrap(), || value.parse::<bytesize::ByteSize>().unwrap().0);
            match (flag, value) {
                ("--ctx", "auto") => flags.context = Context::Auto,
                ("--ctx", "max") => flags.context = Context::Max,
                ("--ctx", _) => flags.context = Context::Exactly(number()),
                ("--min-ctx", _) => flags.min_context = Some(number()),
                ("--gpu-layers", "auto") => flags.gpu_layers = GpuLayers::Auto,
                ("--gpu-layers", _) => flags.gpu_layers = GpuLayers::Last(number()),
                ("--n-cpu-moe", _) => {
                    (0..number()).for_each(|layer| _ = flags.experts.entry(layer).or_insert(ExpertsOn::Cpu))
                }
                ("--device", "cuda") => flags.needs_card = true,
                ("--kv-type", _) => flags.kv = value.parse().unwrap(),
                ("--parallel", _) => flags.parallel = number(),
                ("--page-weights", _) => flags.page_weights = true,
                ("--memory-limit", _) => flags.memory_limit = Some(bytes()),
                ("--assume-memory", _) => flags.assume_memory = Some(bytes()),
                ("--assume-host-memory", _) => flags.assume_host_memory = Some(bytes()),
                _ => panic!("{flag} is no flag, in {added}"),
            }
        }
        case
    }

    fn expert_layers(&self) -> Vec<usize> {
        (0..self.layers).filter(|&layer| self.expert_bytes[layer] > 0).collect()
    }

    fn planned<T>(&self, ask: impl FnOnce(&Planner) -> T) -> T {
        let Case { layers, trained, scaled, .. } = *self;
        let facts = ModelFacts {
            draft: None,
            embedder: None,
            hidden_bytes: 0,
            layers,
            tied_layers: self.tied_layers,
            layer_kinds: LayerKinds { recurrent: if self.slot_bytes > 0 { layers } else { 0 }, sharing: 0 },
            expert_layers: self.expert_layers(),
            trained,
            scaled,
            logits: 151_936,
            vocabulary_bytes: 60 * MIB,
            bytes_in_memory: self.bytes_in_memory,
            rope: Vec::new(),
        };
        let device = |name, memory| FakeDevice { case: self, name, memory };
        let cards: Vec<_> = self.cards.iter().enumerate().map(|(n, card)| device(format!("cuda{n}"), *card)).collect();
        ask(&Planner::new(
            self.flags.clone(),
            &facts,
            &device("cpu".into(), self.host),
            cards.iter().map(|card| card as _),
        ))
    }

    fn decide(&self) -> Result<Plan, Refusal> {
        self.planned(|planner| planner.decide())
    }

    fn plan(&self) -> Plan {
        self.decide().unwrap()
    }

    fn refusal(&self) -> String {
        self.decide().err().expect("a refusal").to_string()
    }

    /// The window, the offloaded layers, and how many of those have their experts on the host; zeros for a refusal.
    fn solution(&self) -> (usize, usize, usize) {
        self.planned(|planner| match planner.solve() {
            Ok(Solution { window, split }) => (window, split.offloaded, planner.host_expert_count(split)),
            Err(_) => (0, 0, 0),
        })
    }

    /// The window and the offloaded layers.
    fn outcome(&self) -> (usize, usize) {
        let (window, offloaded, _) = self.solution();
        (window, offloaded)
    }
}
