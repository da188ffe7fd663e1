//! Everything that a plan depends on, and what the memory flags make of each device's reading.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::rc::Rc;

use candor_kernels::{KvType, Limits, PAGE_TOKENS};
use candor_models::{Embedder, RopeReport};
use serde::Serialize;

use crate::device::{Device, Footprint, MeasuredBy, Memory};
use crate::engine::Speculation;

pub(crate) const USUAL_PARALLEL: usize = 4;

/// The most rows of logits that exist at once.
const LOGIT_ROWS: usize = 32;

/// The inputs that an embedder takes in one pass, unless each needs a recurrent state, and the hidden states that it reads
/// at once.
pub(super) const PACKED_INPUTS: usize = 64;
const HIDDEN_ROWS: usize = 256;

/// The snapshots of recurrent state that come before the window, beside one for each running request: a conversation's
/// opening, its last question, and the end of its last reply.
const SECURED_SNAPSHOTS: usize = 3;

/// The value of `--ctx`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Context {
    Auto,
    Max,
    Exactly(usize),
}

/// The value of `--gpu-layers`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum GpuLayers {
    Auto,
    /// A number above the model's layers means all of them.
    Last(usize),
}

/// Where a flag puts a layer's experts, while the layer is on a card.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ExpertsOn {
    Cpu,
    Gpu,
}

#[derive(Clone, Debug)]
pub(crate) struct PlanFlags {
    pub context: Context,
    pub min_context: Option<usize>,
    pub gpu_layers: GpuLayers,
    /// By layer. The plan places those that are not here.
    pub experts: BTreeMap<usize, ExpertsOn>,
    /// Whether a plan must have a layer on a card.
    pub needs_card: bool,
    pub kv: KvType,
    pub parallel: usize,
    pub speculation: Speculation,
    /// Whether weights may be left on disk, to be read each time that they are used.
    pub page_weights: bool,
    /// Whether other models may want the memory that the window does not need.
    pub has_neighbours: bool,
    /// Whether the pool stops at one window, or at the secured one.
    pub has_small_pool: bool,
    pub memory_limit: Option<u64>,
    pub assume_memory: Option<u64>,
    pub assume_host_memory: Option<u64>,
}

#[derive(Debug)]
pub(crate) struct ModelFacts {
    pub layers: usize,
    /// How many of the last must be on one device.
    pub tied_layers: usize,
    pub layer_kinds: LayerKinds,
    /// Those that have routed experts, in order.
    pub expert_layers: Vec<usize>,
    /// The window that the file or the RoPE flags declare.
    pub trained: usize,
    /// The window that RoPE's scaling reaches. It is larger in a file that was given YaRN and kept its old length.
    pub scaled: usize,
    pub logits: usize,
    /// The tokenizer and the file's header.
    pub vocabulary_bytes: u64,
    /// What the model's files take on a file system such as tmpfs.
    pub bytes_in_memory: u64,
    pub rope: Vec<RopeReport>,
    pub draft: Option<DraftFacts>,
    pub embedder: Option<Embedder>,
    /// Of a hidden state.
    pub hidden_bytes: u64,
}

/// A draft model or a prediction layer. The device with the last layer holds it, and counts it with that layer.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct DraftFacts {
    /// Its file's name.
    pub file: String,
    pub is_prediction_layer: bool,
    pub weights_bytes: u64,
}

/// How many layers have no cache of their own.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LayerKinds {
    pub recurrent: usize,
    /// They read another layer's.
    pub sharing: usize,
}

/// A device, with a reading of its memory that a remedy may suppose to be another.
#[derive(Clone, Copy)]
pub(super) struct MeasuredDevice<'a> {
    pub device: &'a dyn Device,
    pub measured: Memory,
}

type FootprintKey<'a> = (&'a str, Range<usize>, KvType, [usize; 3]);

#[derive(Clone)]
pub(crate) struct Planner<'a> {
    pub(super) flags: PlanFlags,
    pub(super) model: &'a ModelFacts,
    pub(super) host: MeasuredDevice<'a>,
    /// In order of preference.
    pub(super) cards: Vec<MeasuredDevice<'a>>,
    /// Snapshots beyond the secured ones. They are added once the window is settled.
    spare_snapshots: usize,
    /// The searches ask for the same few again and again.
    footprints: Rc<RefCell<HashMap<FootprintKey<'a>, Rc<Footprint>>>>,
}

impl<'a> Planner<'a> {
    pub(crate) fn new(
        flags: PlanFlags,
        model: &'a ModelFacts,
        host: &'a dyn Device,
        cards: impl IntoIterator<Item = &'a dyn Device>,
    ) -> Self {
        let measured = |device: &'a dyn Device| MeasuredDevice { device, measured: device.memory() };
        let cards = cards.into_iter().map(measured).collect();
        Self { flags, model, host: measured(host), cards, spare_snapshots: 0, footprints: Rc::default() }
    }

    pub(super) fn with_spare_snapshots(&self, spare_snapshots: usize) -> Self {
        Self { spare_snapshots, ..self.clone() }
    }

    /// The batches of a model that has layers on a card, or none.
    pub(super) fn limits(&self, offloaded: bool) -> Limits {
        let fastest = self.cards.first().filter(|_| offloaded).unwrap_or(&self.host);
        let (embeds, has_state) = (self.model.embedder.is_some(), self.model.layer_kinds.recurrent > 0);
        let sequences = self.flags.parallel.max(if embeds && !has_state { PACKED_INPUTS } else { 1 });
        let snapshots = match self.model.layer_kinds.recurrent {
            0 => 0,
            _ => sequences + SECURED_SNAPSHOTS + self.spare_snapshots,
        };
        Limits {
            batch_tokens: fastest.device.batch_tokens(),
            logit_rows: if embeds { HIDDEN_ROWS.max(sequences) } else { LOGIT_ROWS },
            sequences,
            snapshots,
            draft_tokens: self.flags.speculation.draft_tokens(sequences),
        }
    }

    pub(super) fn is_encoder(&self) -> bool {
        self.model.embedder.is_some_and(|embedder| embedder.bidirectional)
    }

    /// The same beside a pool. An encoder's batch must hold the longest input that the pool does.
    pub(super) fn limits_with(&self, offloaded: bool, pool_pages: usize) -> Limits {
        let (limits, longest) = (self.limits(offloaded), self.wanted().min(pool_pages.saturating_mul(PAGE_TOKENS)));
        Limits { batch_tokens: limits.batch_tokens.max(if self.is_encoder() { longest } else { 0 }), ..limits }
    }

    pub(super) fn footprint(&self, on: MeasuredDevice<'a>, layers: Range<usize>, limits: Limits) -> Rc<Footprint> {
        let kv = self.flags.kv;
        let key = (on.device.name(), layers.clone(), kv, [limits.batch_tokens, limits.sequences, limits.draft_tokens]);
        let mut known = self.footprints.borrow_mut();
        Rc::clone(known.entry(key).or_insert_with(|| Rc::new(on.device.footprint(layers, kv, limits))))
    }

    /// Whether there is a card with memory of its own, which is then what `--assume-memory` describes.
    pub(super) fn has_discrete_card(&self) -> bool {
        self.cards.iter().any(|card| !card.measured.is_shared())
    }

    pub(super) fn card_memory(&self, card: MeasuredDevice) -> Memory {
        if card.measured.is_shared() {
            return card.measured;
        }
        self.limited(assumed(self.flags.assume_memory, MeasuredBy::AssumeMemory).unwrap_or(card.measured))
    }

    /// `--memory-limit` is about the memory that holds layers or their experts. A reading has already lost the weights
    /// that are on tmpfs, and the plan is about to charge for them.
    pub(super) fn host_memory(&self, computes: bool, weights_bytes: u64) -> Memory {
        let (only_memory, mut measured) = (!self.has_discrete_card(), self.host.measured);
        measured.bytes = measured.bytes.saturating_add(weights_bytes.min(self.model.bytes_in_memory));
        let memory = assumed(self.flags.assume_host_memory, MeasuredBy::AssumeHostMemory)
            .or(assumed(self.flags.assume_memory.filter(|_| only_memory), MeasuredBy::AssumeMemory))
            .unwrap_or(measured);
        if computes || only_memory { self.limited(memory) } else { memory }
    }

    fn limited(&self, memory: Memory) -> Memory {
        memory.capped(self.flags.memory_limit, MeasuredBy::MemoryLimit)
    }
}

fn assumed(bytes: Option<u64>, measured_by: MeasuredBy) -> Option<Memory> {
    bytes.map(|bytes| Memory { bytes, measured_by })
}
