//! The caches, storing to them and attending to them.

use std::f64::consts::TAU;
use std::sync::Arc;

use super::backend::Cuda;
use super::driver::{Address, Context, Geometry, Memory};
use super::modules::{Module, Tiling};
use super::queue::{arguments, int, parameters};
use super::scratch::SPLIT_BLOCKS;
use super::weights::DeviceNorm;
use super::{Result, fail};
use crate::{Allocation, Attention, Buffer, Chunk, Norm, Output, PageId, Pairing};

/// The most blocks that share one query's context. Merging more would cost more than it saves.
const MOST_SPLITS: usize = 64;

parameters! {
    struct Cache {
        pages: Address,
        kv_heads: i32,
        head_bytes: i32,
    }

    struct Rope {
        rates: Address,
        pairs: i32,
        first: i32,
        adjacent: i32,
        magnitude: f32,
    }

    struct Heads {
        values: Address,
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

struct Layer {
    attention: Attention,
    tiling: Tiling,
    cache: Cache,
    rope: Rope,
}

pub(super) struct Caches {
    layers: Vec<Layer>,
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
        let all_pages = Memory::new(context, layout.attention.iter().map(bytes).sum())?;
        let all: Vec<u64> = layout.attention.iter().flat_map(|layer| layer.rope.frequencies.iter().map(rate)).collect();
        let all_rates = Memory::new(context, size_of_val(&all[..]))?;
        if !all.is_empty() {
            context.upload(all_rates.start, bytemuck::cast_slice(&all))?;
        }
        let (mut layers, mut start, mut rates) = (Vec::new(), all_pages.start, all_rates.start);
        for layer in &layout.attention {
            let (rope, head_bytes) = (&layer.rope, int(layer.page_bytes(kv) / layer.kv_heads));
            let [pairs, first] = [rope.frequencies.len(), rope.first].map(int);
            let adjacent = (rope.pairing == Pairing::Adjacent).into();
            layers.push(Layer {
                attention: layer.clone(),
                tiling: Tiling::of(layer, kv, context.card.shared_bytes)?,
                cache: Cache { pages: start, kv_heads: int(layer.kv_heads), head_bytes },
                rope: Rope { rates, pairs, first, adjacent, magnitude: rope.magnitude as f32 },
            });
            (start, rates) = (start.after::<u8>(bytes(layer)), rates.after::<u64>(rope.frequencies.len()));
        }
        let busy_blocks = SPLIT_BLOCKS.min(4 * context.card.multiprocessors);
        Ok(Caches { layers, pools: pages.to_vec(), busy_blocks, _pages: all_pages, _rates: all_rates })
    }

    pub fn copy_page(&self, context: &Context, group: usize, from: PageId, to: PageId) -> Result<()> {
        if from.max(to).0 as usize >= self.pools[group] {
            fail!("a page to copy is outside its pool of {} pages", self.pools[group]);
        }
        for Layer { cache, .. } in self.layers.iter().filter(|layer| layer.attention.group == group && from != to) {
            let bytes = (cache.kv_heads * cache.head_bytes) as usize;
            let [from, to] = [from, to].map(|page| cache.pages.after::<u8>(page.0 as usize * bytes));
            context.copy(from, to, bytes)?;
        }
        Ok(())
    }
}

impl Cuda {
    fn heads(&self, buffer: Buffer, norm: Option<&Norm>, count: usize, dim: usize) -> Result<Heads> {
        Ok(Heads { values: self.source(buffer).0, norm: self.gpu.norm(norm)?, count: int(count), dim: int(dim) })
    }

    pub(super) fn store_heads(&mut self, cache: usize, keys: Buffer, values: Buffer) -> Result<()> {
        let Layer { ref attention, tiling, cache, rope } = self.caches.layers[cache];
        let keys = self.heads(keys, attention.key_norm.as_ref(), attention.kv_heads, attention.key_dim)?;
        let values = self.heads(values, None, attention.kv_heads, attention.value_dim)?;
        let (batch, rows, q8) = (self.batch.view(attention.group), self.batch.rows, i32::from(tiling.q8));
        let (geometry, width) = (Geometry::flat(rows * attention.kv_heads * tiling.width(), 128), int(tiling.width()));
        self.queue.launch(
            Module::Heads,
            "store",
            geometry,
            arguments![batch, int(rows), keys, values, rope, cache, width, q8],
        )
    }

    pub(super) fn attend_heads(
        &mut self,
        chunks: &[Chunk],
        cache: usize,
        queries: Buffer,
        gate: Option<Buffer>,
        out: Buffer,
    ) -> Result<()> {
        let Attention { heads, kv_heads, key_dim, value_dim, .. } = self.caches.layers[cache].attention;
        let out = self.destination(Output::Set(out), heads * value_dim)?.start;
        let Layer { ref attention, tiling, cache, rope } = self.caches.layers[cache];
        let (batch, rows, count) = (self.batch.view(attention.group), int(self.batch.rows), self.batch.rows * heads);

        let queries = self.heads(queries, attention.query_norm.as_ref(), heads, key_dim)?;
        let (halves, scale) = (self.scratch.input.room::<u16>(count * tiling.key)?, attention.scale);
        let (beta, length) = attention.temperature.map_or((0.0, i32::MAX), |t| (t.beta, int(t.length)));
        let geometry = Geometry::flat(count * tiling.key, 128);
        self.queue.launch(
            Module::Heads,
            "prepare_queries",
            geometry,
            arguments![batch, rows, queries, rope, scale, beta, length, halves],
        )?;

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
