//! RoPE's cos and sin for the rows of the current batch, worked out once for all the layers that rotate alike.

use super::region::Activations;
use crate::error::Result;
use crate::flat_batch::FlatBatch;
use crate::{BackendLayout, KvCache, Rope};

/// For each set of angles, each row's cosines and then its sines.
pub(super) struct RopeTables(Vec<(Rope, Activations)>);

/// Each pair's cosine, and then each pair's sine.
pub(super) fn write_cos_sin(rope: &Rope, position: usize, out: &mut [f32]) {
    for (pair, (cos, sin)) in rope.cos_sin(position).enumerate() {
        (out[pair], out[pair + out.len() / 2]) = (cos, sin);
    }
}

fn same_angles(a: &Rope, b: &Rope) -> bool {
    let bits = bytemuck::cast_slice::<f64, u64>;
    a.magnitude.to_bits() == b.magnitude.to_bits() && bits(&a.frequencies) == bits(&b.frequencies)
}

fn distinct(layout: &BackendLayout) -> Vec<&Rope> {
    let mut ropes: Vec<&Rope> = Vec::new();
    for cache in &layout.caches {
        if !ropes.iter().any(|known| same_angles(known, &cache.rope)) {
            ropes.push(&cache.rope);
        }
    }
    ropes
}

impl RopeTables {
    pub fn bytes(layout: &BackendLayout, tokens: usize) -> usize {
        distinct(layout).iter().map(|rope| tokens * 2 * rope.frequencies.len() * size_of::<f32>()).sum()
    }

    pub fn new(layout: &BackendLayout, tokens: usize) -> Result<RopeTables> {
        let table = |rope: &Rope| {
            let width = 2 * rope.frequencies.len();
            Ok((rope.clone(), Activations { width, ..Activations::new(tokens * width)? }))
        };
        distinct(layout).into_iter().map(table).collect::<Result<_>>().map(RopeTables)
    }

    /// The number of the table for one of the layout's caches.
    pub fn index(&self, cache: &KvCache) -> usize {
        self.0.iter().position(|(known, _)| same_angles(known, &cache.rope)).expect("the layout has the cache")
    }

    pub fn set(&mut self, batch: &FlatBatch) {
        for (rope, table) in &mut self.0 {
            for row in 0..batch.rows() {
                write_cos_sin(rope, batch.place(row).1, &mut table.values[row * table.width..][..table.width]);
            }
        }
    }

    pub fn cos_sin(&self, index: usize) -> &Activations {
        &self.0[index].1
    }
}
