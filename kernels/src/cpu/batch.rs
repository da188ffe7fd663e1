//! What every layer needs to know about the rows of the current batch.

use std::sync::Arc;

use super::region::{Region, Rows};
use crate::{Chunk, DeviceError, Layout, Rope};

pub(super) struct Batch {
    /// Each row's chunk and position.
    places: Vec<(usize, usize)>,
    /// For each rotary embedding, each row's cosines and then its sines.
    turns: Vec<(Arc<Rope>, Rows)>,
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
        size_of::<(usize, usize)>() + turns * size_of::<f32>()
    }

    pub fn new(layout: &Layout, tokens: usize) -> Result<Batch, DeviceError> {
        let table = |rope: &Arc<Rope>| {
            let width = 2 * rope.frequencies.len();
            Ok((rope.clone(), Rows { values: Region::new(tokens * width)?, width }))
        };
        let turns = Batch::ropes(layout).into_iter().map(table).collect::<Result<_, _>>()?;
        Ok(Batch { places: Vec::with_capacity(tokens), turns })
    }

    pub fn set(&mut self, chunks: &[Chunk]) {
        self.places.clear();
        for (index, chunk) in chunks.iter().enumerate() {
            self.places.extend(chunk.positions().map(|position| (index, position)));
        }
        for (rope, table) in &mut self.turns {
            for (row, (_, position)) in table.values.chunks_mut(table.width).zip(&self.places) {
                for (pair, (cos, sin)) in rope.turns(*position).enumerate() {
                    (row[pair], row[pair + table.width / 2]) = (cos, sin);
                }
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
