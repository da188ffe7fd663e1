//! What a window and a pool cost on each device.

use std::ops::Range;

use candor_kernels::{Limits, PAGE_TOKENS};
use candor_models::CacheGroup;
use serde::{Serialize, Serializer};

use super::inputs::Planner;
use crate::device::{MeasuredBy, Memory};
use crate::engine::PoolSizes;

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

/// Requests may also use memory that the plan leaves free, until they have this much.
const AMPLE_REQUEST_BYTES: u64 = 1 << 30;

/// The kernel's page tables take 1/512 of what they map, and are charged to the cgroup.
const PAGE_TABLE_SHARE: u64 = 512;

/// The system's available memory moves as other programs run, so this share of it is left alone.
const SYSTEM_MARGIN_SHARE: u64 = 32;

/// Consecutive layers on one of the planner's cards.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Offload {
    pub card: usize,
    pub layers: Range<usize>,
}

/// Where one device's memory goes.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct DevicePlan {
    pub name: String,
    #[serde(serialize_with = "listed")]
    pub layers: Range<usize>,
    pub measured_by: MeasuredBy,
    pub available_bytes: u64,
    pub weights_bytes: u64,
    pub scratch_bytes: u64,
    pub(super) reserve_bytes: u64,
    pub(super) reserve_is_estimate: bool,
    pub kv_bytes: u64,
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
    /// The layers that `offloads`, which are in order, leave to the host.
    pub(super) fn cpu_layers(&self, offloads: &[Offload]) -> usize {
        offloads.first().map_or(self.model.layers, |offload| offload.layers.start)
    }

    /// Where the memory goes, whether or not there is enough: on each card, and last on the host.
    pub(super) fn cost(&self, offloads: &[Offload], window: usize, pool_pages: usize) -> Vec<DevicePlan> {
        let mut devices: Vec<_> = offloads.iter().map(|offload| self.card_cost(offload, pool_pages)).collect();
        let mut host = self.host_cost(offloads, window, pool_pages);
        // Each side of a shared budget has what the other leaves.
        if let Some(shared) = devices.iter_mut().find(|device| device.measured_by == MeasuredBy::Shared) {
            shared.available_bytes = host.available_bytes.saturating_sub(host.total_bytes());
            host.available_bytes = host.available_bytes.saturating_sub(shared.total_bytes());
        }
        devices.push(host);
        devices
    }

    pub(super) fn fits(&self, offloads: &[Offload], window: usize, pool_pages: usize) -> bool {
        self.cost(offloads, window, pool_pages).iter().all(DevicePlan::fits)
    }

    pub(super) fn card_cost(&self, offload: &Offload, pool_pages: usize) -> DevicePlan {
        let (card, limits) = (self.cards[offload.card], self.limits(true));
        let footprint = self.footprint(card, offload.layers.clone(), limits);
        let Memory { bytes, measured_by } = self.card_memory(card);
        DevicePlan {
            name: card.device.name().into(),
            layers: offload.layers.clone(),
            measured_by,
            available_bytes: bytes,
            weights_bytes: footprint.weights_bytes,
            scratch_bytes: footprint.scratch_bytes,
            reserve_bytes: sum([footprint.overhead_bytes, times(pool_pages, footprint.table_bytes_per_page)]),
            reserve_is_estimate: footprint.overhead_is_estimate,
            kv_bytes: cache_bytes(&footprint.groups, pool_pages, limits),
            reserve_purpose: footprint.overhead_purpose,
            paged_bytes: 0,
        }
    }

    fn host_cost(&self, offloads: &[Offload], window: usize, pool_pages: usize) -> DevicePlan {
        let (layers, limits) = (0..self.cpu_layers(offloads), self.limits(!offloads.is_empty()));
        let footprint = self.footprint(self.host, layers.clone(), limits);
        let memory = self.host_memory(layers.end, footprint.weights_bytes);
        let kv_bytes = cache_bytes(&footprint.groups, pool_pages, limits);
        let on_host = |offload: &Offload| self.footprint(self.cards[offload.card], offload.layers.clone(), limits);
        let reserve_bytes = sum([
            PROCESS_BYTES,
            footprint.overhead_bytes,
            self.model.vocabulary_bytes,
            times(self.model.logits, SAMPLER_BYTES_PER_LOGIT),
            times(pool_pages, PAGE_TOKENS as u64 * BOOKKEEPING_BYTES_PER_TOKEN),
            self.reserved_for_requests(window),
            footprint.weights_bytes.saturating_add(kv_bytes) / PAGE_TABLE_SHARE,
            offloads.iter().map(|offload| on_host(offload).host_bytes).max().unwrap_or(0),
            if memory.measured_by == MeasuredBy::System { memory.bytes / SYSTEM_MARGIN_SHARE } else { 0 },
        ]);
        // Paged weights keep half of the memory, and whatever else the rest leaves over.
        let left_over = memory.bytes.saturating_sub(sum([footprint.scratch_bytes, reserve_bytes, kv_bytes]));
        let resident = if self.flags.page_weights { left_over.max(memory.bytes / 2) } else { u64::MAX };
        DevicePlan {
            name: self.host.device.name().into(),
            layers,
            measured_by: memory.measured_by,
            available_bytes: memory.bytes,
            weights_bytes: footprint.weights_bytes.min(resident),
            scratch_bytes: footprint.scratch_bytes,
            reserve_bytes,
            reserve_is_estimate: footprint.overhead_is_estimate,
            kv_bytes,
            reserve_purpose: footprint.overhead_purpose,
            paged_bytes: footprint.weights_bytes.saturating_sub(resident),
        }
    }

    /// The whole model's cache groups.
    pub(super) fn groups(&self) -> Vec<CacheGroup> {
        self.footprint(self.host, 0..self.model.layers, self.limits(false)).groups.clone()
    }

    /// The cache that grows with the window.
    pub(super) fn bytes_per_token(&self) -> u64 {
        let growing = self.groups().into_iter().filter(|group| group.policy.window.is_none());
        growing.map(|group| group.page_bytes / group.policy.stride as u64).sum::<u64>() / PAGE_TOKENS as u64
    }

    fn reserved_for_requests(&self, window: usize) -> u64 {
        let (least, most) = REQUEST_BYTES_PER_TOKEN;
        sum([REQUEST_BYTES, times(window, (self.bytes_per_token() / 16).clamp(least, most))])
    }

    /// What requests may use, on a host that fits.
    pub(super) fn request_bytes(&self, host: &DevicePlan, window: usize) -> u64 {
        let reserved = self.reserved_for_requests(window);
        (reserved + host.free_bytes()).min(AMPLE_REQUEST_BYTES).max(reserved)
    }
}

fn cache_bytes(groups: &[CacheGroup], pool_pages: usize, limits: Limits) -> u64 {
    let pools = PoolSizes::new(pool_pages, groups.iter().map(|group| group.policy), limits).groups;
    sum(pools.iter().zip(groups).map(|(pool, group)| times(pool.pages, group.page_bytes)))
}

fn times(count: usize, bytes: u64) -> u64 {
    (count as u64).saturating_mul(bytes)
}

/// A file or a flag may name any number, so sizes saturate.
fn sum(bytes: impl IntoIterator<Item = u64>) -> u64 {
    bytes.into_iter().fold(0, u64::saturating_add)
}
