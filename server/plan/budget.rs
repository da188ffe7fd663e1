//! What a window and a pool cost on each device, and the largest that their memory pays for.

use candor_kernels::{Limits, PAGE_TOKENS};
use candor_models::{CacheGroup, Share};

use super::memory::{Memory, Source};
use super::{Device, Run};
use crate::engine::Layout;

/// The program's code, its allocator, the HTTP server and the template.
const PROCESS_BYTES: u64 = 24 << 20;
const THREAD_BYTES: u64 = 256 << 10;

/// The sampler's candidates and weights, when no filter narrows them.
const SAMPLER_BYTES_PER_LOGIT: u64 = 20;

/// For each token of the pool: the prefix tree, page tables and the running requests' own tokens.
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

/// What the CUDA driver and its libraries take on the host.
const CUDA_HOST_BYTES: u64 = 512 << 20;

/// What a model needs under one set of flags, apart from anything that depends on the window.
#[derive(Clone, Debug)]
pub(crate) struct Needs {
    /// The host has the first `cpu_layers`, and the runs have the others.
    pub host: Share,
    pub cpu_layers: usize,
    pub runs: Vec<Run>,
    /// The tokenizer and the file's header.
    pub vocabulary_bytes: u64,
    pub logits: usize,
    pub threads: usize,
    pub limits: Limits,
    /// Whether weights may be left on disk, to be read each time that they are used.
    pub page_weights: bool,
}

impl Needs {
    /// The cache that grows with the window.
    pub(super) fn bytes_per_token(&self) -> u64 {
        let shares = self.runs.iter().map(|run| &run.share).chain([&self.host]);
        let growing = shares.flat_map(|share| &share.groups).filter(|group| group.paging.window.is_none());
        growing.map(|group| group.page_bytes / group.paging.stride as u64).sum::<u64>() / PAGE_TOKENS as u64
    }

    pub(super) fn layout(&self, pool_pages: usize) -> Layout {
        Layout::new(pool_pages, self.host.groups.iter().map(|group| group.paging), self.limits)
    }

    /// Where the memory goes, whether or not there is enough: on each GPU, and last on the host, which has `memory`.
    pub(super) fn cost(&self, memory: Memory, window: usize, pool_pages: usize) -> Vec<Device> {
        let mut devices: Vec<_> = self.runs.iter().map(|run| run.cost(pool_pages, self.limits)).collect();
        let mut host = self.host_cost(memory, window, pool_pages);
        // Each side of a shared budget has what the other leaves.
        if let Some(shared) = devices.iter_mut().find(|device| device.measured_by == Source::Shared) {
            shared.available_bytes = memory.bytes.saturating_sub(host.total_bytes());
            host.available_bytes = memory.bytes.saturating_sub(shared.total_bytes());
        }
        devices.push(host);
        devices
    }

    fn host_cost(&self, memory: Memory, window: usize, pool_pages: usize) -> Device {
        let Share { weights_bytes, scratch_bytes, ref groups } = self.host;
        let kv_bytes = cache_bytes(groups, pool_pages, self.limits);
        let for_gpus = CUDA_HOST_BYTES + times(self.limits.logit_rows * self.logits, size_of::<f32>() as u64);
        let reserve_bytes = sum([
            PROCESS_BYTES,
            self.vocabulary_bytes,
            times(self.threads, THREAD_BYTES),
            times(self.logits, SAMPLER_BYTES_PER_LOGIT),
            times(pool_pages, PAGE_TOKENS as u64 * BOOKKEEPING_BYTES_PER_TOKEN),
            self.reserved_for_requests(window),
            weights_bytes.saturating_add(kv_bytes) / PAGE_TABLE_SHARE,
            if self.runs.is_empty() { 0 } else { for_gpus },
            if memory.source == Source::System { memory.bytes / SYSTEM_MARGIN_SHARE } else { 0 },
        ]);
        // Paged weights keep half of the memory, and whatever else the rest leaves over.
        let left_over = memory.bytes.saturating_sub(sum([scratch_bytes, reserve_bytes, kv_bytes]));
        let resident = if self.page_weights { left_over.max(memory.bytes / 2) } else { u64::MAX };
        Device {
            name: "cpu".into(),
            layers: (0..self.cpu_layers).collect(),
            measured_by: memory.source,
            available_bytes: memory.bytes,
            weights_bytes: weights_bytes.min(resident),
            scratch_bytes,
            reserve_bytes,
            reserve_is_estimate: false,
            kv_bytes,
        }
    }

    fn reserved_for_requests(&self, window: usize) -> u64 {
        let (least, most) = REQUEST_BYTES_PER_TOKEN;
        sum([REQUEST_BYTES, (window as u64).saturating_mul((self.bytes_per_token() / 16).clamp(least, most))])
    }

    /// What requests may use, on a host that fits.
    pub(super) fn request_bytes(&self, device: &Device, window: usize) -> u64 {
        let reserved = self.reserved_for_requests(window);
        (reserved + device.free_bytes()).min(AMPLE_REQUEST_BYTES).max(reserved)
    }

    /// The cost of a window with the smallest pool that runs it.
    pub(super) fn least_cost(&self, memory: Memory, window: usize) -> Vec<Device> {
        self.cost(memory, window, window.div_ceil(PAGE_TOKENS))
    }

    /// The largest window up to `most` that fits: `most` itself, or else whole pages. 0 if none does.
    pub(super) fn largest_window(&self, memory: Memory, most: usize) -> usize {
        let window = |pages: usize| most.min(pages.saturating_mul(PAGE_TOKENS));
        window(largest(most.div_ceil(PAGE_TOKENS), |pages| all_fit(&self.least_cost(memory, window(pages)))))
    }

    /// The least memory in which the host has room for `window`.
    pub(super) fn memory_for(&self, source: Source, window: usize) -> u64 {
        let too_little =
            |bytes: usize| !self.least_cost(Memory { bytes: bytes as u64, source }, window)[self.runs.len()].fits();
        largest(usize::MAX - 1, too_little) as u64 + 1
    }

    /// The most pages that fit beside `window`, up to a window's worth for each running request.
    pub(super) fn largest_pool(&self, memory: Memory, window: usize) -> usize {
        let most = window.div_ceil(PAGE_TOKENS).saturating_mul(self.limits.sequences);
        largest(most, |pages| all_fit(&self.cost(memory, window, pages)))
    }
}

impl Device {
    pub(super) fn total_bytes(&self) -> u64 {
        sum([self.weights_bytes, self.scratch_bytes, self.reserve_bytes, self.kv_bytes])
    }

    pub(super) fn free_bytes(&self) -> u64 {
        self.available_bytes - self.total_bytes()
    }

    pub(super) fn fits(&self) -> bool {
        self.total_bytes() <= self.available_bytes
    }

    pub(crate) fn is_gpu(&self) -> bool {
        self.name != "cpu"
    }
}

fn all_fit(devices: &[Device]) -> bool {
    devices.iter().all(Device::fits)
}

pub(super) fn cache_bytes(groups: &[CacheGroup], pool_pages: usize, limits: Limits) -> u64 {
    let pools = Layout::new(pool_pages, groups.iter().map(|group| group.paging), limits).groups;
    sum(pools.iter().zip(groups).map(|(pool, group)| times(pool.pages, group.page_bytes)))
}

fn times(count: usize, bytes: u64) -> u64 {
    (count as u64).saturating_mul(bytes)
}

/// A file or a flag may name any number, so sizes saturate.
pub(super) fn sum(bytes: impl IntoIterator<Item = u64>) -> u64 {
    bytes.into_iter().fold(0, u64::saturating_add)
}

/// The largest number up to `most` for which `holds`, given that it then holds for all smaller ones. 0 if none.
pub(super) fn largest(most: usize, holds: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, most);
    while low < high {
        let middle = low + (high - low).div_ceil(2);
        if holds(middle) { low = middle } else { high = middle - 1 }
    }
    low
}
