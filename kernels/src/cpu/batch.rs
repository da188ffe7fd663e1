//! What every layer needs to know about the rows of the current batch.

use std::sync::Arc;

use super::region::{Region, Rows};
use crate::{Chunk, DeviceError, Layout, Rope};

pub(super) struct Batch {
    /// Each row's chunk and position.
    places: Vec<(usize, usize)>,
    pub tokens: Vec<u32>,
    /// For each rotary embedding, each row's cosines and then its sines.
    turns: Vec<(Arc<Rope>, Rows)>,
}

/// Each pair's cosine, and then each pair's sine.
pub(super) fn write_turns(rope: &Rope, position: usize, out: &mut [f32]) {
    for (pair, (cos, sin)) in rope.turns(position).enumerate() {
        (out[pair], out[pair + out.len() / 2]) = (cos, sin);
    }
}

impl Batch {
    fn ropes(layout: &Layout) -> Vec<&Arc<Rope>> {
        let mut ropes: Vec<_> = layout.attention.iter().map(|attention| &attention.rope).collect();
        ropes.sort_by_key(|rope| Arc::as_ptr(rope));
        ropes.dedup_by_key(|rope| Arc::as_ptr(rope));
        ropes
    }

    pub fn bytes_per_token(layout: &Layout) -> usize {
        let turns: usize = Batch::ropes(layout).iter().map(|rope| 2 * rope.frequencies.len()).sum();
        size_of::<(usize, usize)>() + size_of::<u32>() + turns * size_of::<f32>()
    }

    pub fn new(layout: &Layout, tokens: usize) -> Result<Batch, DeviceError> {
        let table = |rope: &Arc<Rope>| {
            let width = 2 * rope.frequencies.len();
            Ok((rope.clone(), Rows { values: Region::new(tokens * width)?, width }))
        };
        let turns = Batch::ropes(layout).into_iter().map(table).collect::<Result<_, _>>()?;
        Ok(Batch { places: Vec::with_capacity(tokens), tokens: Vec::with_capacity(tokens), turns })
    }

    pub fn set(&mut self, chunks: &[Chunk]) {
        self.places.clear();
        self.tokens.clear();
        for (index, chunk) in chunks.iter().enumerate() {
            self.places.extend(chunk.positions().map(|position| (index, position)));
            self.tokens.extend(chunk.tokens);
        }
        for (rope, table) in &mut self.turns {
            for (row, (_, position)) in table.values.chunks_mut(table.width).zip(&self.places) {
                write_turns(rope, *position, row);
            }
        }
    }

    pub fn rows(&self) -> usize {
        self.places.len()
    }

    pub fn place(&self, row: usize) -> (usize, usize) {
        self.places[row]
    }

    pub fn turns(&self, rope: &Arc<Rope>) -> &Rows {
        &self.turns.iter().find(|(known, _)| Arc::ptr_eq(known, rope)).expect("every rope is in the layout").1
    }
}
