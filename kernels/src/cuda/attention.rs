//! The caches, storing to them and attending to them.

use std::f64::consts::TAU;
use std::sync::Arc;

use super::backend::Cuda;
use super::batch::Batch;
use super::driver::{Address, Context, Geometry, Memory};
use super::modules::{Module, Tiling};
use super::queue::{Queue, arguments, int, parameters};
use super::scratch::SPLIT_BLOCKS;
use super::weights::DeviceNorm;
use super::{Result, fail};
use crate::{Allocation, Attention, Buffer, Chunk, Norm, Output, PAGE_TOKENS, PageId, Pairing, Pooling};

/// The most blocks that share one query's context. Merging more would cost more than it saves.
const MOST_SPLITS: usize = 64;

parameters! {
    pub(super) struct Cache {
        pages: Address,
        kv_heads: i32,
        head_bytes: i32,
        ratio: i32,
        per_page: i32,
    }

    pub(super) struct Rope {
        rates: Address,
        pairs: i32,
        first: i32,
        adjacent: i32,
        magnitude: f32,
    }

    pub(super) struct Heads {
        pub values: Address,
        norm: DeviceNorm,
        count: i32,
        dim: i32,
    }

    struct Outputs {
        out: Address,
        sinks: Address,
        gate: Address,
        heads: i32,
        dim: i32,
        gates_outputs: i64,
    }
}

/// A cache of tokens or of pooled entries.
pub(super) struct Kept {
    pub attention: Attention,
    pub cache: Cache,
    pub rope: Rope,
    pub tiling: Tiling,
}

pub(super) struct Layer {
    pub tokens: Kept,
    /// For each pooling, its entries and its running softmax in each of the window's pages.
    pub pooled: Vec<(Kept, Address)>,
}

pub(super) struct Caches {
    pub layers: Vec<Layer>,
    /// The pages of each group.
    pools: Vec<usize>,
    /// Contexts are split until a launch has about this many blocks.
    pub busy_blocks: usize,
    _pages: Memory,
    _rates: Memory,
}

/// Radians per position, in the units that `heads.cu` multiplies.
fn rate(frequency: &f64) -> u64 {
    ((frequency / TAU).rem_euclid(1.0) * 2f64.powi(64)) as u64
}

impl Caches {
    pub fn new(context: &Arc<Context>, Allocation { layout, kv, pages, .. }: Allocation) -> Result<Caches> {
        let bytes = |layer: &Attention| pages[layer.group] * layer.page_bytes(kv);
        let entries =
            |pooling: &Pooling| pooling.packed_pages(pages[pooling.attention.group]) * pooling.attention.page_bytes(kv);
        let states = |layer: &Attention, pooling: &Pooling| pages[layer.group] * pooling.state_bytes();
        let pooled =
            |layer: &Attention| layer.poolings().map(|each| entries(each) + states(layer, each)).sum::<usize>();
        let all_pages = Memory::new(context, layout.attention.iter().map(|layer| bytes(layer) + pooled(layer)).sum())?;
        let all: Vec<u64> = layout.attention.iter().flat_map(|layer| layer.rope.frequencies.iter().map(rate)).collect();
        let all_rates = Memory::new(context, size_of_val(&all[..]))?;
        if !all.is_empty() {
            context.upload(all_rates.start, bytemuck::cast_slice(&all))?;
        }
        let (mut layers, mut start, mut rates) = (Vec::new(), all_pages.start, all_rates.start);
        let mut take = |bytes: usize| {
            let end = start.after::<u8>(bytes);
            std::mem::replace(&mut start, end)
        };
        for layer in &layout.attention {
            let kept = |attention: &Attention, pages: Address, ratio: usize| -> Result<Kept> {
                let (rope, head_bytes) = (&attention.rope, int(attention.page_bytes(kv) / attention.kv_heads));
                let [pairs, first] = [rope.frequencies.len(), rope.first].map(int);
                let [kv_heads, ratio, per_page] = [attention.kv_heads, ratio, PAGE_TOKENS.div_ceil(ratio)].map(int);
                let adjacent = (rope.pairing == Pairing::Adjacent).into();
                Ok(Kept {
                    attention: attention.clone(),
                    tiling: Tiling::of(attention, kv, context.card.shared_bytes)?,
                    cache: Cache { pages, kv_heads, head_bytes, ratio, per_page },
                    rope: Rope { rates, pairs, first, adjacent, magnitude: rope.magnitude as f32 },
                })
            };
            let tokens = kept(layer, take(bytes(layer)), 1)?;
            let pooled = |each: &Pooling| {
                Ok((kept(&each.attention, take(entries(each)), each.ratio)?, take(states(layer, each))))
            };
            layers.push(Layer { tokens, pooled: layer.poolings().map(pooled).collect::<Result<_>>()? });
            rates = rates.after::<u64>(layer.rope.frequencies.len());
        }
        let busy_blocks = SPLIT_BLOCKS.min(4 * context.card.multiprocessors);
        Ok(Caches { layers, pools: pages.to_vec(), busy_blocks, _pages: all_pages, _rates: all_rates })
    }

    pub fn copy_page(&self, context: &Context, group: usize, from: PageId, to: PageId) -> Result<()> {
        if from.max(to).0 as usize >= self.pools[group] {
            fail!("a page to copy is outside its pool of {} pages", self.pools[group]);
        }
        for Kept { cache, .. } in
            self.layers.iter().map(|layer| &layer.tokens).filter(|layer| layer.attention.group == group && from != to)
        {
            let bytes = (cache.kv_heads * cache.head_bytes) as usize;
            let [from, to] = [from, to].map(|page| cache.pages.after::<u8>(page.0 as usize * bytes));
            context.copy(from, to, bytes)?;
        }
        Ok(())
    }
}

impl Kept {
    pub fn store(&self, queue: &mut Queue, batch: &Batch, keys: Heads, values: Heads) -> Result<()> {
        let Kept { ref attention, tiling, cache, rope } = *self;
        let (view, rows, q8) = (batch.view(attention.group), batch.rows, i32::from(tiling.q8));
        let (geometry, width) = (Geometry::flat(rows * attention.kv_heads * tiling.width(), 128), int(tiling.width()));
        queue.launch(
            Module::Heads,
            "store",
            geometry,
            arguments![view, int(rows), keys, values, rope, cache, width, q8],
        )
    }

    /// Normalizes, rotates and scales the queries into `room`, as halves.
    pub fn prepare(&self, queue: &mut Queue, batch: &Batch, queries: Heads, room: &Memory) -> Result<Address> {
        let (Kept { attention, tiling, rope, .. }, view, rows) = (self, batch.view(0), int(batch.rows));
        let count = batch.rows * attention.heads * tiling.key;
        let (halves, scale) = (room.room::<u16>(count)?, attention.scale);
        let (beta, length) = attention.temperature.map_or((0.0, i32::MAX), |t| (t.beta, int(t.length)));
        let geometry = Geometry::flat(count, 128);
        queue.launch(
            Module::Heads,
            "prepare_queries",
            geometry,
            arguments![view, rows, queries, *rope, scale, beta, length, halves],
        )?;
        Ok(halves)
    }
}

impl Cuda {
    pub(super) fn heads(&self, buffer: Buffer, norm: Option<&Norm>, count: usize, dim: usize) -> Result<Heads> {
        Ok(Heads { values: self.source(buffer).0, norm: self.gpu.norm(norm)?, count: int(count), dim: int(dim) })
    }

    pub(super) fn store_heads(&mut self, cache: usize, keys: Buffer, values: Buffer) -> Result<()> {
        let kept @ Kept { attention, .. } = &self.caches.layers[cache].tokens;
        let keys = self.heads(keys, attention.key_norm.as_ref(), attention.kv_heads, attention.key_dim)?;
        let values = self.heads(values, None, attention.kv_heads, attention.value_dim)?;
        kept.store(&mut self.queue, &self.batch, keys, values)
    }

    pub(super) fn attend_heads(
        &mut self,
        chunks: &[Chunk],
        cache: usize,
        queries: Buffer,
        gate: Option<Buffer>,
        out: Buffer,
    ) -> Result<()> {
        let Attention { heads, kv_heads, key_dim, value_dim, .. } = self.caches.layers[cache].tokens.attention;
        let out = self.destination(Output::Set(out), heads * value_dim)?.start;
        let kept @ &Kept { ref attention, tiling, cache, .. } = &self.caches.layers[cache].tokens;
        let (batch, count) = (self.batch.view(attention.group), self.batch.rows * heads);
        let queries = self.heads(queries, attention.query_norm.as_ref(), heads, key_dim)?;
        let halves = kept.prepare(&mut self.queue, &self.batch, queries, &self.scratch.input)?;

        let (gate, gates) = gate.map_or((Address::NULL, heads), |gate| self.source(gate));
        let sinks = self.gpu.vector(attention.sinks.as_ref())?;
        let outputs = Outputs {
            out,
            sinks,
            gate,
            heads: int(heads),
            dim: int(value_dim),
            gates_outputs: (gates != heads).into(),
        };
        let tiles_of = |chunk: &Chunk| (chunk.tokens.len() * heads / kv_heads).div_ceil(tiling.queries());
        let tiles: usize = chunks.iter().map(tiles_of).sum();
        let splits = (self.caches.busy_blocks / (tiles * kv_heads).max(1)).clamp(1, MOST_SPLITS);
        let sums = self.scratch.panel.room::<f32>(if splits > 1 { count * splits * (tiling.value + 3) } else { 0 })?;
        let parts = [0, tiling.value, tiling.value + 2].map(|before| sums.after::<f32>(count * splits * before));

        let (module, window) = (Module::Attention(tiling), int(attention.window.unwrap_or(usize::MAX)));
        let geometry = Geometry::new([tiles, kv_heads, splits], 128).sharing(tiling.shared_bytes());
        self.queue.launch(module, "attend", geometry, arguments![batch, cache, halves, window, outputs, parts])?;
        let geometry = Geometry::new([if splits > 1 { count } else { 0 }, 1, 1], tiling.value.min(128));
        self.queue.launch(module, "merge", geometry, arguments![parts, int(splits), outputs])
    }
}
