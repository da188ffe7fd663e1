//! The caches on a device. `cache.cuh` describes their pages.

use std::f64::consts::TAU;
use std::sync::Arc;

use super::blocks::padded;
use super::driver::{CudaContext, DeviceBuffer, DevicePtr};
use super::queue::{int, parameters};
use crate::error::{Result, fail};
use crate::kv_cache::ByCacheId;
use crate::{Allocation, KvCache, PageId, RopeStyle};

parameters! {
    pub(super) struct CacheParams {
        pages: DevicePtr,
        kv_heads: i32,
        head_bytes: i32,
        ratio: i32,
        per_page: i32,
        pub width: i32,
        key_width: i32,
        formats: [i32; 2],
    }

    pub(super) struct RopeParams {
        rates: DevicePtr,
        pairs: i32,
        first: i32,
        interleaved: i32,
        magnitude: f32,
    }
}

/// One cache, as kernels take it.
#[derive(Clone, Copy)]
pub(super) struct CudaKvCache {
    pub params: CacheParams,
    pub rope: RopeParams,
    pub spreads_keys: i32,
    /// A compressor's running softmax in each page of its state's group.
    pub states: DevicePtr,
}

pub(super) struct CudaCaches {
    caches: ByCacheId<CudaKvCache>,
    /// The caches of tokens, each with its group.
    copied: Vec<(usize, CacheParams)>,
    /// The pages of each group.
    pools: Vec<usize>,
    _pages: DeviceBuffer,
    _rates: DeviceBuffer,
}

/// Radians per position, in the units that `heads.cuh` multiplies.
fn rate(frequency: &f64) -> u64 {
    ((frequency / TAU).rem_euclid(1.0) * 2f64.powi(64)) as u64
}

impl CudaCaches {
    pub fn new(context: &Arc<CudaContext>, Allocation { layout, kv, pages, .. }: Allocation) -> Result<CudaCaches> {
        let entry_bytes = |cache: &KvCache| cache.packed_pages(pages[cache.group]) * cache.packed_page_bytes(kv);
        let bytes = |cache: &KvCache| {
            let state_pages = cache.compressor.as_ref().map_or(0, |compressor| pages[compressor.state_group]);
            entry_bytes(cache) + state_pages * cache.state_bytes()
        };
        let all_pages = DeviceBuffer::new(context, layout.caches.iter().map(bytes).sum())?;
        let all: Vec<u64> = layout.caches.iter().flat_map(|cache| cache.rope.frequencies.iter().map(rate)).collect();
        let all_rates = DeviceBuffer::new(context, size_of_val(&all[..]))?;
        if !all.is_empty() {
            context.upload(all_rates.start, bytemuck::cast_slice(&all))?;
        }
        let (mut start, mut rates, mut copied) = (all_pages.start, all_rates.start, Vec::new());
        let caches = ByCacheId::new(&layout.caches, |cache| {
            let (rope, head_bytes) = (&cache.rope, int(cache.packed_page_bytes(kv) / cache.kv_heads));
            let [pairs, first] = [rope.frequencies.len(), rope.first].map(int);
            let [kv_heads, ratio, per_page] = [cache.kv_heads, cache.ratio(), cache.entries_per_page()].map(int);
            let interleaved = (rope.style == RopeStyle::Interleaved).into();
            let width = int(padded(cache.key_dim) + if cache.latent { 0 } else { padded(cache.value_dim) });
            let (key_width, formats) = (int(padded(cache.key_dim)), [kv.keys as i32, kv.values as i32]);
            let made = CudaKvCache {
                params: CacheParams { pages: start, kv_heads, head_bytes, ratio, per_page, width, key_width, formats },
                spreads_keys: kv.spreads_keys(cache).into(),
                rope: RopeParams { rates, pairs, first, interleaved, magnitude: rope.magnitude as f32 },
                states: start.after::<u8>(entry_bytes(cache)),
            };
            copied.extend(cache.compressor.is_none().then_some((cache.group, made.params)));
            (start, rates) = (start.after::<u8>(bytes(cache)), rates.after::<u64>(rope.frequencies.len()));
            Ok(made)
        })?;
        Ok(CudaCaches { caches, copied, pools: pages.to_vec(), _pages: all_pages, _rates: all_rates })
    }

    pub fn get(&self, cache: &KvCache) -> Result<CudaKvCache> {
        self.caches.get(cache).copied()
    }

    pub fn copy_page(&self, context: &CudaContext, group: usize, from: PageId, to: PageId) -> Result<()> {
        if from.max(to).0 as usize >= self.pools[group] {
            fail!("a page to copy is outside its pool of {} pages", self.pools[group]);
        }
        for (_, cache) in self.copied.iter().filter(|(own, _)| *own == group && from != to) {
            let bytes = (cache.kv_heads * cache.head_bytes) as usize;
            let [from, to] = [from, to].map(|page| cache.pages.after::<u8>(page.0 as usize * bytes));
            context.copy(from, to, bytes)?;
        }
        Ok(())
    }
}
