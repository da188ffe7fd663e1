//! What a window and a pool cost on each device.

use std::ops::Range;

use candor_kernels::{Limits, PAGE_TOKENS};
use candor_models::CacheGroup;
use serde::{Serialize, Serializer};

use super::inputs::Planner;
use super::placement::Placement;
use crate::device::{Device, Footprint, MeasuredBy, Memory};
use crate::engine::{LONGEST_DRAFT, PoolSizes};

/// The program's code, its allocator, the template, the log's queue, the stacks of the threads that prepare requests,
/// and the first 128 connections.
const PROCESS_BYTES: u64 = 24 << 20;

/// The sampler's candidates and weights, when no filter narrows them.
const SAMPLER_BYTES_PER_LOGIT: u64 = 20;

/// For each token of the pool: the prefix tree, block tables and the running requests' own tokens.
const BOOKKEEPING_BYTES_PER_TOKEN: u64 = 32;

/// For the bodies of requests and their replies: a fixed part, and a sixteenth of the cache within bounds.
const REQUEST_BYTES: u64 = 24 << 20;
const REQUEST_BYTES_PER_TOKEN: (u64, u64) = (192, 1024);

/// Requests may also use memory that the plan leaves free, until they have this much: alone, and beside other models.
const AMPLE_REQUEST_BYTES: [u64; 2] = [1 << 30, 128 << 20];

/// The kernel's page tables take 1/512 of what they map, and are charged to the cgroup.
const PAGE_TABLE_SHARE: u64 = 512;

/// The system's available memory moves as other programs run, so this share of it is left alone.
const SYSTEM_MARGIN_SHARE: u64 = 32;

/// Where one device's memory goes.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct DevicePlan {
    pub name: String,
    #[serde(serialize_with = "listed")]
    pub layers: Range<usize>,
    /// The layers whose routed experts it holds. The searches, which only ask what fits, leave it empty.
    pub experts: Vec<usize>,
    pub measured_by: MeasuredBy,
    pub available_bytes: u64,
    pub weights_bytes: u64,
    pub scratch_bytes: u64,
    pub reserve_bytes: u64,
    pub(super) reserve_is_estimate: bool,
    /// The part of the reserve that is meant to stay free.
    pub(super) margin_bytes: u64,
    pub kv_bytes: u64,
    /// The part of that which is recurrent state and its snapshots.
    pub(super) state_bytes: u64,
    #[serde(skip)]
    pub(super) reserve_purpose: &'static str,
    /// Weights that do not fit and will be read from disk as they are used.
    #[serde(skip)]
    pub(super) paged_bytes: u64,
}

fn listed<S: Serializer>(layers: &Range<usize>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(layers.clone())
}

impl DevicePlan {
    pub(super) fn total_bytes(&self) -> u64 {
        sum([self.weights_bytes, self.scratch_bytes, self.reserve_bytes, self.kv_bytes])
    }

    pub(super) fn free_bytes(&self) -> u64 {
        self.available_bytes - self.total_bytes()
    }

    pub(super) fn fits(&self) -> bool {
        self.total_bytes() <= self.available_bytes
    }
}

impl Planner<'_> {
    /// Where the memory goes, whether or not there is enough: on each card, and last on the host.
    pub(super) fn cost(&self, placement: &Placement, window: usize, pool_pages: usize) -> Vec<DevicePlan> {
        let on_card =
            |(card, layers): &(usize, Range<usize>)| self.card_cost(placement, *card, layers.clone(), pool_pages);
        let mut devices: Vec<_> = placement.runs.iter().map(on_card).collect();
        let mut host = self.host_cost(placement, window, pool_pages);
        // Each side of a shared budget has what the other leaves.
        if let Some(shared) = devices.iter_mut().find(|device| device.measured_by == MeasuredBy::Shared) {
            shared.available_bytes = host.available_bytes.saturating_sub(host.total_bytes());
            host.available_bytes = host.available_bytes.saturating_sub(shared.total_bytes());
        }
        devices.push(host);
        devices
    }

    pub(super) fn fits(&self, placement: &Placement, window: usize, pool_pages: usize) -> bool {
        self.cost(placement, window, pool_pages).iter().all(DevicePlan::fits)
    }

    /// If any experts are on the host, every card has room to stream them, and the host has room to compute them for
    /// every card. Were that to depend on where the runs end, a card with more memory could make another, or the host,
    /// need more too, and so give a smaller window.
    fn host_experts_scratch(&self, placement: &Placement, footprint: &Footprint) -> u64 {
        if placement.cpu_experts.is_empty() { 0 } else { footprint.host_experts_scratch_bytes }
    }

    pub(super) fn card_cost(
        &self,
        placement: &Placement,
        card: usize,
        layers: Range<usize>,
        pool_pages: usize,
    ) -> DevicePlan {
        let (card, limits) = (self.cards[card], self.limits_with(true, pool_pages));
        let footprint = self.footprint(card, layers.clone(), limits);
        let spared = self.expert_bytes(card.device, placement.host_experts(&layers));
        let (Memory { bytes, measured_by }, tables) =
            (self.card_memory(card), times(pool_pages, footprint.table_bytes_per_page));
        DevicePlan {
            name: card.device.name().into(),
            layers,
            experts: Vec::new(),
            measured_by,
            available_bytes: bytes,
            weights_bytes: footprint.weights_bytes.saturating_sub(spared),
            scratch_bytes: sum([footprint.scratch_bytes, self.host_experts_scratch(placement, &footprint)]),
            reserve_bytes: sum([footprint.overhead_bytes, footprint.margin_bytes, tables]),
            reserve_is_estimate: footprint.overhead_is_estimate,
            margin_bytes: footprint.margin_bytes,
            kv_bytes: cache_bytes(&footprint, pool_pages, limits),
            state_bytes: state_bytes(&footprint, limits),
            reserve_purpose: footprint.overhead_purpose,
            paged_bytes: 0,
        }
    }

    fn host_cost(&self, placement: &Placement, window: usize, pool_pages: usize) -> DevicePlan {
        let layers = 0..placement.runs.first().map_or(self.model.layers, |(_, layers)| layers.start);
        let (limits, experts) = (
            self.limits_with(!placement.runs.is_empty(), pool_pages),
            placement.host_experts(&(layers.end..self.model.layers)),
        );
        let footprint = self.footprint(self.host, layers.clone(), limits);
        let weights_bytes = sum([footprint.weights_bytes, self.expert_bytes(self.host.device, experts)]);
        let scratch_bytes =
            sum([footprint.scratch_bytes, times(self.cards.len(), self.host_experts_scratch(placement, &footprint))]);
        let memory = self.host_memory(!layers.is_empty() || !experts.is_empty(), weights_bytes);
        let kv_bytes = cache_bytes(&footprint, pool_pages, limits);
        let driver = |(card, layers): &(usize, Range<usize>)| {
            self.footprint(self.cards[*card], layers.clone(), limits).host_bytes
        };
        let margin_bytes =
            if memory.measured_by == MeasuredBy::System { memory.bytes / SYSTEM_MARGIN_SHARE } else { 0 };
        let reserve_bytes = sum([
            PROCESS_BYTES,
            footprint.overhead_bytes,
            self.model.vocabulary_bytes,
            times(self.model.logits, SAMPLER_BYTES_PER_LOGIT),
            times(pool_pages, PAGE_TOKENS as u64 * BOOKKEEPING_BYTES_PER_TOKEN),
            self.reserved_for_requests(window),
            self.hidden_state_bytes(limits),
            weights_bytes.saturating_add(kv_bytes) / PAGE_TABLE_SHARE,
            placement.runs.iter().map(driver).max().unwrap_or(0),
            margin_bytes,
        ]);
        // Paged weights keep half of the memory, and whatever else the rest leaves over.
        let left_over = memory.bytes.saturating_sub(sum([scratch_bytes, reserve_bytes, kv_bytes]));
        let resident = if self.flags.page_weights { left_over.max(memory.bytes / 2) } else { u64::MAX };
        DevicePlan {
            name: self.host.device.name().into(),
            layers,
            experts: Vec::new(),
            measured_by: memory.measured_by,
            available_bytes: memory.bytes,
            weights_bytes: weights_bytes.min(resident),
            scratch_bytes,
            reserve_bytes,
            reserve_is_estimate: footprint.overhead_is_estimate,
            margin_bytes,
            kv_bytes,
            state_bytes: state_bytes(&footprint, limits),
            reserve_purpose: footprint.overhead_purpose,
            paged_bytes: weights_bytes.saturating_sub(resident),
        }
    }

    pub(super) fn expert_bytes(&self, device: &dyn Device, layers: &[usize]) -> u64 {
        sum(layers.iter().map(|&layer| device.expert_bytes(layer, self.flags.speculation.longest > 0)))
    }

    /// The whole model's cache groups.
    pub(super) fn groups(&self) -> Vec<CacheGroup> {
        self.footprint(self.host, 0..self.model.layers, self.limits(false)).groups.clone()
    }

    /// The whole model's recurrent state, for one sequence or one snapshot.
    pub(super) fn slot_bytes(&self) -> u64 {
        self.footprint(self.host, 0..self.model.layers, self.limits(false)).slot_bytes
    }

    /// The cache that grows with the window.
    pub(super) fn bytes_per_token(&self) -> u64 {
        let growing = self.groups().into_iter().filter(|group| group.policy.window.is_none());
        growing.map(|group| group.page_bytes / group.policy.stride as u64).sum::<u64>() / PAGE_TOKENS as u64
    }

    /// For a prediction layer: a batch's hidden states as they are read, gathered and joined to embeddings, and those
    /// that each sequence may have waiting. For an embedder: a batch's embeddings, and each input's sum and result.
    fn hidden_state_bytes(&self, limits: Limits) -> u64 {
        if self.model.embedder.is_some() {
            return times(limits.batch_tokens + 3 * limits.sequences, self.model.hidden_bytes);
        }
        let draft = self.model.draft.as_ref().filter(|draft| draft.is_prediction_layer && limits.draft_tokens > 0);
        let rows = 4 * limits.batch_tokens + limits.sequences * (PAGE_TOKENS + LONGEST_DRAFT + 2);
        draft.map_or(0, |_| times(rows, self.model.hidden_bytes))
    }

    pub(super) fn reserved_for_requests(&self, window: usize) -> u64 {
        let (least, most) = REQUEST_BYTES_PER_TOKEN;
        sum([REQUEST_BYTES, times(window, (self.bytes_per_token() / 16).clamp(least, most))])
    }

    /// What requests may use, on a host that fits.
    pub(super) fn request_bytes(&self, host: &DevicePlan, window: usize) -> u64 {
        let reserved = self.reserved_for_requests(window);
        (reserved + host.free_bytes()).min(AMPLE_REQUEST_BYTES[usize::from(self.flags.has_neighbours)]).max(reserved)
    }
}

fn state_bytes(footprint: &Footprint, limits: Limits) -> u64 {
    times(limits.state_slots(), footprint.slot_bytes)
}

/// With the recurrent state.
fn cache_bytes(footprint @ Footprint { groups, .. }: &Footprint, pool_pages: usize, limits: Limits) -> u64 {
    let pools = PoolSizes::new(pool_pages, groups.iter().map(|group| group.policy), limits).groups;
    let pages = pools.iter().zip(groups).map(|(pool, group)| times(pool.pages, group.page_bytes));
    sum(pages.chain([state_bytes(footprint, limits)]))
}

fn times(count: usize, bytes: u64) -> u64 {
    (count as u64).saturating_mul(bytes)
}

/// A file or a flag may name any number, so sizes saturate.
fn sum(bytes: impl IntoIterator<Item = u64>) -> u64 {
    bytes.into_iter().fold(0, u64::saturating_add)
}
