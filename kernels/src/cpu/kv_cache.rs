//! One paged KV cache.
//!
//! A page holds, for each head, tiles of 32 tokens by 32 dimensions: first the keys', then the values'. A tile is 32
//! lines of 32 elements, laid out so that attention multiplies a line by one broadcast number: a key tile has a line
//! for each dimension, a value tile a line for each token. A `q8_0` tile ends with a scale for each token. Latent
//! attention keeps value tiles only, and transposes them for use as keys.

use half::f16;

use super::region::Region;
use super::rowwise::quantize;
use super::simd::Simd;
use crate::error::Result;
use crate::{Allocation, KvCache, KvType, PAGE_TOKENS, PageId};

pub(super) const TILE: usize = 32;
const _: () = assert!(PAGE_TOKENS == TILE);
/// Where a `q8_0` tile's scales are.
pub(super) const SCALES: usize = TILE * TILE;

/// A compressor's running softmax for a tile of gates, in powers of two: peaks, totals and weighted sums of values.
pub(super) type CompressorState = [[f32; TILE]; 3];

pub(super) struct CpuKvCache {
    /// Kernels take every size from this, and none from what an operation is given.
    pub spec: KvCache,
    pub kv: KvType,
    /// Which of the RoPE tables has its angles.
    pub rope_table: usize,
    bytes: Region<u8>,
    /// With a compressor: for each page of its state's group, a state for each tile of gates.
    pub states: Region<CompressorState>,
}

impl CpuKvCache {
    pub fn new(spec: &KvCache, rope_table: usize, Allocation { kv, pages, .. }: Allocation) -> Result<CpuKvCache> {
        let bytes = Region::new(spec.packed_pages(pages[spec.group]) * spec.packed_page_bytes(kv))?;
        let state_pages = spec.compressor.as_ref().map_or(0, |compressor| pages[compressor.state_group]);
        let states = Region::new(state_pages * spec.compressor_width() / TILE)?;
        Ok(CpuKvCache { spec: spec.clone(), kv, rope_table, bytes, states })
    }

    pub fn copy_page(&mut self, from: PageId, to: PageId) {
        let size = self.spec.packed_page_bytes(self.kv);
        self.bytes.copy_within(from.0 as usize * size..(from.0 as usize + 1) * size, to.0 as usize * size);
    }

    /// The first of a head's tiles in a page.
    pub fn head(&self, page: PageId, head: usize) -> *mut u8 {
        let size = self.spec.tiles_per_head() * self.kv.tile_bytes();
        let start = (page.0 as usize * self.spec.kv_heads + head) * size;
        self.bytes.at(start..start + size)
    }

    /// Writes one token's values, which are whole tiles wide, to the tiles from `first_tile` on: as a line of each, or
    /// `as_keys` across their lines. What is stored is finite, so a masked-out token can never spoil a sum.
    ///
    /// # Safety
    /// Nothing else reads or writes this token's place in the head meanwhile.
    #[inline(always)]
    pub unsafe fn write<S: Simd>(&self, s: S, at: KvSlot, first_tile: usize, values: &mut [f32], as_keys: bool) {
        assert!(at.slot < TILE && first_tile + values.len() / TILE <= self.spec.tiles_per_head());
        for values in values.chunks_exact_mut(S::LANES) {
            s.set(values, s.min(s.max(s.get(values), s.splat(f16::MIN.into())), s.splat(f16::MAX.into())));
        }
        let (first, stride) = if as_keys { (at.slot, TILE) } else { (at.slot * TILE, 1) };
        let head = self.head(at.page, at.head);
        for (tile, values) in values.as_chunks::<TILE>().0.iter().enumerate() {
            // SAFETY: the tile is the head's, and every element written below is this token's in that tile.
            unsafe {
                let tile = head.add((first_tile + tile) * self.kv.tile_bytes());
                if self.kv == KvType::F16 {
                    let mut halves = [0u16; TILE];
                    for lane in (0..TILE).step_by(S::LANES) {
                        s.store_f16(halves.as_mut_ptr().add(lane), s.get(&values[lane..]));
                    }
                    for (index, half) in halves.into_iter().enumerate() {
                        tile.cast::<u16>().add(first + index * stride).write(half);
                    }
                } else {
                    let (steps, step) = quantize(values, 127.0);
                    for (index, steps) in steps.into_iter().enumerate() {
                        tile.add(first + index * stride).write(steps as u8);
                    }
                    tile.add(SCALES).cast::<f16>().add(at.slot).write(f16::from_f32(step));
                }
            }
        }
    }

    /// Decodes one token of a latent cache that has one head.
    #[inline(always)]
    pub fn read_latent<S: Simd>(&self, s: S, page: PageId, slot: usize, out: &mut [f32]) {
        assert!(slot < TILE && out.len() == self.spec.tiles_per_head() * TILE);
        let head = self.head(page, 0);
        for (tile, out) in out.as_chunks_mut::<TILE>().0.iter_mut().enumerate() {
            let tile = head.wrapping_add(tile * self.kv.tile_bytes());
            for lane in (0..TILE).step_by(S::LANES) {
                // SAFETY: the tile is the head's, and the line and its scale are in it.
                let values = unsafe {
                    if self.kv == KvType::F16 {
                        s.load_f16(tile.cast::<u16>().add(slot * TILE + lane))
                    } else {
                        let step = s.half_to_float(s.splat_int(tile.add(SCALES).cast::<u16>().add(slot).read().into()));
                        s.mul(s.load_i8(tile.add(slot * TILE + lane).cast()), step)
                    }
                };
                s.set(&mut out[lane..], values);
            }
        }
    }

    /// A latent page's tiles, as key tiles.
    #[inline(always)]
    pub fn transpose(&self, page: PageId, out: &mut [u8]) {
        let size = self.kv.tile_bytes();
        // SAFETY: `head` has checked this range, and nothing writes to a cache while it is attended to.
        let tiles = unsafe { std::slice::from_raw_parts(self.head(page, 0), self.spec.tiles_per_head() * size) };
        for (tile, out) in tiles.chunks_exact(size).zip(out.chunks_exact_mut(size)) {
            if self.kv == KvType::F16 {
                transpose::<u16>(bytemuck::cast_slice(tile), bytemuck::cast_slice_mut(out));
            } else {
                transpose(tile, out);
                out[SCALES..].copy_from_slice(&tile[SCALES..]);
            }
        }
    }
}

#[inline(always)]
fn transpose<T: Copy>(tile: &[T], out: &mut [T]) {
    let (tile, out) = (&tile[..TILE * TILE], &mut out[..TILE * TILE]);
    for line in 0..TILE {
        for index in 0..TILE {
            out[line * TILE + index] = tile[index * TILE + line];
        }
    }
}

/// Where one head of one token is kept.
#[derive(Clone, Copy)]
pub(super) struct KvSlot {
    pub page: PageId,
    pub head: usize,
    pub slot: usize,
}
