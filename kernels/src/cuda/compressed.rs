//! Compressed attention: pooling tokens into entries, choosing a token's entries, and attending to them.

use super::attention::{Cache, Heads, Kept, Layer};
use super::backend::Cuda;
use super::batch::View;
use super::driver::{Address, Geometry};
use super::modules::Module;
use super::queue::{arguments, int, parameters};
use super::scratch::SCORING_BLOCKS;
use super::{Result, fail};
use crate::{Buffer, Output};

const THREADS: usize = 128;

parameters! {
    struct Pooling {
        values: Address,
        gates: Address,
        bias: Address,
        states: Address,
        dim: i32,
        width: i32,
    }

    struct Shelf {
        batch: View,
        cache: Cache,
        dim: i32,
        q8: i32,
    }

    struct Choices {
        ranks: Address,
        top: i32,
        window: i32,
    }
}

impl Cuda {
    fn shelf(&self, Kept { attention, cache, tiling, .. }: &Kept) -> Shelf {
        Shelf {
            batch: self.batch.view(attention.group),
            cache: *cache,
            dim: int(attention.key_dim),
            q8: tiling.q8.into(),
        }
    }

    pub(super) fn pool_tokens(&mut self, chunks: usize, cache: usize, index: usize, x: [Buffer; 2]) -> Result<()> {
        let Layer { tokens, pooled } = &self.caches.layers[cache];
        let Some(pooling) = tokens.attention.poolings().nth(index) else { fail!("a layer lacks pooling {index}") };
        let ((kept, states), dim) = (&pooled[index], pooling.attention.key_dim);
        let ([values, gates], bias) = (x.map(|buffer| self.source(buffer).0), self.gpu.vector(Some(&pooling.bias))?);
        let inputs = Pooling { values, gates, bias, states: *states, dim: int(dim), width: int(pooling.width()) };
        let (batch, out) =
            (self.batch.view(tokens.attention.group), self.scratch.panel.room::<f32>(self.batch.rows * dim)?);
        let geometry = Geometry::new([chunks, dim.div_ceil(THREADS), 1], THREADS);
        self.queue.launch(Module::Compressed, "pool", geometry, arguments![batch, inputs, int(pooling.ratio), out])?;
        let mut entries = self.heads(x[0], pooling.attention.key_norm.as_ref(), 1, dim)?;
        entries.values = out;
        kept.store(&mut self.queue, &self.batch, entries, Heads::default())
    }

    /// Gives the ranks of each row's `top` best entries.
    fn choose_entries(&mut self, cache: usize, top: usize, [queries, weights]: [Buffer; 2]) -> Result<Address> {
        let (kept, rows) = (&self.caches.layers[cache].pooled[1].0, self.batch.rows);
        let queries = self.heads(queries, None, kept.attention.heads, kept.attention.key_dim)?;
        let queries = kept.prepare(&mut self.queue, &self.batch, queries, &self.scratch.input)?;
        let (keys, weights, heads) = (self.shelf(kept), self.source(weights).0, int(kept.attention.heads));
        let parts = (SCORING_BLOCKS / rows).max(1);
        let ranks = self.scratch.panel.room::<u64>(rows * (parts + 1) * top)?;
        let geometry = |parts| Geometry::new([rows, parts, 1], THREADS).sharing((2 * top + THREADS) * size_of::<u64>());
        self.queue.launch(
            Module::Compressed,
            "score_entries",
            geometry(parts),
            arguments![keys, queries, weights, heads, int(top), ranks],
        )?;
        if parts == 1 {
            return Ok(ranks);
        }
        let merged = ranks.after::<u64>(rows * parts * top);
        self.queue.launch(
            Module::Compressed,
            "merge_choices",
            geometry(1),
            arguments![ranks, int(parts), int(top), merged],
        )?;
        Ok(merged)
    }

    pub(super) fn attend_entries(
        &mut self,
        cache: usize,
        queries: Buffer,
        index: [Buffer; 2],
        out: Buffer,
    ) -> Result<()> {
        let top = self.caches.layers[cache].tokens.attention.indexer().map(|indexer| indexer.top);
        let ranks = top.map_or(Ok(Address::NULL), |top| self.choose_entries(cache, top, index))?;
        let out = self.destination(Output::Set(out), self.source(queries).1)?.start;
        let Layer { tokens: kept @ Kept { attention, rope, .. }, pooled } = &self.caches.layers[cache];
        let queries = self.heads(queries, attention.query_norm.as_ref(), attention.heads, attention.key_dim)?;
        let queries = kept.prepare(&mut self.queue, &self.batch, queries, &self.scratch.input)?;

        let top = if pooled.is_empty() { 0 } else { int(top.unwrap_or(usize::MAX)) };
        let choices = Choices { ranks, top, window: int(attention.window.unwrap_or(usize::MAX)) };
        let (tokens, pooled) =
            (self.shelf(kept), pooled.first().map_or(Shelf::default(), |(kept, _)| self.shelf(kept)));
        let shared = THREADS * 2 * size_of::<Address>() + (2 * THREADS + attention.key_dim) * size_of::<f32>();
        let geometry = Geometry::new([self.batch.rows, attention.heads, 1], THREADS).sharing(shared);
        let sinks = self.gpu.vector(attention.sinks.as_ref())?;
        self.queue.launch(
            Module::Compressed,
            "attend_entries",
            geometry,
            arguments![tokens, pooled, choices, queries, sinks, *rope, out],
        )
    }
}
