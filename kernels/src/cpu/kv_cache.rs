//! One paged KV cache.
//!
//! A page holds, for each head, tiles of 32 tokens by 32 dimensions: first the keys', then the values'. A tile is 32
//! lines of 32 elements, laid out so that attention multiplies a line by one broadcast number: a key tile has a line
//! for each dimension, a value tile a line for each token. A quantized tile ends with a scale for each token, and
//! in `q4_0` a byte has dimensions `d` and `d + 16`. Latent attention keeps value tiles only, and transposes them for use
//! as keys.

use half::{bf16, f16};

use super::region::Region;
use super::rowwise::quantize;
use super::simd::Simd;
use crate::error::Result;
use crate::{Allocation, KvCache, KvFormat, KvType, PAGE_TOKENS, PageId};

pub(super) const TILE: usize = 32;
const _: () = assert!(PAGE_TOKENS == TILE);
const HALF: usize = TILE / 2;

/// Where a quantized tile's scales are.
pub(super) const fn scales_at(format: KvFormat) -> usize {
    TILE * TILE * format.bits() / 8
}

/// Some lanes of a tile's line, without their scales.
///
/// # Safety
/// `tile` is one in this format, of keys or else of values, and the line and the lanes are within it.
#[inline(always)]
pub(super) unsafe fn load_line<S: Simd>(
    s: S,
    format: KvFormat,
    tile: *const u8,
    of_keys: bool,
    line: usize,
    lane: usize,
) -> S::F {
    // SAFETY: the caller's.
    unsafe {
        match format {
            KvFormat::F16 => s.load_f16(tile.cast::<u16>().add(line * TILE + lane)),
            KvFormat::Bf16 => s.load_bf16(tile.cast::<u16>().add(line * TILE + lane)),
            KvFormat::Q8_0 => s.int_to_float(s.load_bytes(tile.add(line * TILE + lane).cast())),
            KvFormat::Q4_0 => {
                let (at, dim) =
                    if of_keys { (line % HALF * TILE + lane, line) } else { (line * HALF + lane % HALF, lane) };
                let bytes = s.load_bytes(tile.add(at).cast());
                s.int_to_float(if dim < HALF { s.shr_signed(s.shl(bytes, 28), 28) } else { s.shr_signed(bytes, 4) })
            }
        }
    }
}

/// The Hadamard transform of each tile of a head, which keeps its length.
#[inline(always)]
pub(super) fn spread(head: &mut [f32]) {
    for tile in head.as_chunks_mut::<TILE>().0 {
        for distance in [1, 2, 4, 8, 16] {
            let sign = |at: usize| if at & distance == 0 { 1.0 } else { -1.0 };
            *tile =
                std::array::from_fn(|at| (tile[at ^ distance] + sign(at) * tile[at]) * std::f32::consts::FRAC_1_SQRT_2);
        }
    }
}

/// Two codes in each byte, and their step. The value that is furthest from zero gets the code -8.
#[inline(always)]
fn to_nibbles(values: &[f32; TILE]) -> ([u8; HALF], f16) {
    let extreme =
        values.iter().fold(0.0, |extreme: f32, &value| if value.abs() > extreme.abs() { value } else { extreme });
    let step = f16::from_f32(extreme / -8.0);
    let per_step = if step.to_f32() == 0.0 { 0.0 } else { step.to_f32().recip() };
    let code = |at: usize| (values[at] * per_step + 8.5).clamp(0.0, 15.0) as u8 ^ 8;
    (std::array::from_fn(|at| code(at) | code(at + HALF) << 4), step)
}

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
        let size = self.spec.head_bytes(self.kv);
        let start = (page.0 as usize * self.spec.kv_heads + head) * size;
        self.bytes.at(start..start + size)
    }

    /// The bytes of a head's key tiles, which its value tiles follow.
    pub fn key_bytes(&self) -> usize {
        self.spec.key_dim.div_ceil(TILE) * self.kv.keys.tile_bytes()
    }

    pub fn value_format(&self) -> KvFormat {
        if self.spec.latent { self.kv.keys } else { self.kv.values }
    }

    /// Writes one token's key or else its value, which is whole tiles wide. What is stored is finite, so a masked-out
    /// token can never spoil a sum.
    ///
    /// # Safety
    /// Nothing else reads or writes this token's place in the head meanwhile.
    #[inline(always)]
    pub unsafe fn write<S: Simd>(&self, s: S, at: KvSlot, values: &mut [f32], is_key: bool) {
        let (format, start) = if is_key { (self.kv.keys, 0) } else { (self.kv.values, self.key_bytes()) };
        assert!(at.slot < TILE && start + values.len() / TILE * format.tile_bytes() <= self.spec.head_bytes(self.kv));
        if is_key && self.kv.spreads_keys(&self.spec) {
            spread(values);
        }
        let largest = if format == KvFormat::Bf16 { 1e18 } else { f16::MAX.into() };
        for values in values.chunks_exact_mut(S::LANES) {
            s.set(values, s.min(s.max(s.get(values), s.splat(-largest)), s.splat(largest)));
        }
        let line = if format == KvFormat::Q4_0 { HALF } else { TILE };
        let (first, stride) = if is_key && !self.spec.latent { (at.slot, TILE) } else { (at.slot * line, 1) };
        let head = self.head(at.page, at.head);
        for (tile, values) in values.as_chunks::<TILE>().0.iter().enumerate() {
            // SAFETY: the tile is the head's, and every element written below is this token's in that tile.
            unsafe {
                let tile = head.add(start + tile * format.tile_bytes());
                let write_bytes = |bytes: &[u8], step: f16| {
                    bytes.iter().enumerate().for_each(|(index, byte)| tile.add(first + index * stride).write(*byte));
                    tile.add(scales_at(format)).cast::<f16>().add(at.slot).write(step);
                };
                match format {
                    KvFormat::F16 | KvFormat::Bf16 => {
                        let mut halves = [0u16; TILE];
                        if format == KvFormat::Bf16 {
                            halves = values.map(|value| bf16::from_f32(value).to_bits());
                        } else {
                            for lane in (0..TILE).step_by(S::LANES) {
                                s.store_f16(halves.as_mut_ptr().add(lane), s.get(&values[lane..]));
                            }
                        }
                        for (index, half) in halves.into_iter().enumerate() {
                            tile.cast::<u16>().add(first + index * stride).write(half);
                        }
                    }
                    KvFormat::Q8_0 => {
                        let (steps, step) = quantize(values, 127.0);
                        write_bytes(&steps.map(|steps| steps as u8), f16::from_f32(step));
                    }
                    KvFormat::Q4_0 => {
                        let (bytes, step) = to_nibbles(values);
                        write_bytes(&bytes, step);
                    }
                }
            }
        }
    }

    /// Decodes one token of a latent cache that has one head.
    #[inline(always)]
    pub fn read_latent<S: Simd>(&self, s: S, page: PageId, slot: usize, out: &mut [f32]) {
        let (head, format) = (self.head(page, 0), self.kv.keys);
        assert!(slot < TILE && self.spec.latent && out.len() == self.spec.key_dim.next_multiple_of(TILE));
        for (tile, out) in out.as_chunks_mut::<TILE>().0.iter_mut().enumerate() {
            let tile = head.wrapping_add(tile * format.tile_bytes());
            for lane in (0..TILE).step_by(S::LANES) {
                // SAFETY: the tile is the head's, and the line and its scale are in it.
                let values = unsafe {
                    let codes = load_line(s, format, tile, false, slot, lane);
                    if format.bits() == 16 {
                        codes
                    } else {
                        let step = tile.add(scales_at(format)).cast::<u16>().add(slot).read();
                        s.mul(codes, s.half_to_float(s.splat_int(step.into())))
                    }
                };
                s.set(&mut out[lane..], values);
            }
        }
    }

    /// A latent page's tiles, as key tiles.
    #[inline(always)]
    pub fn transpose(&self, page: PageId, out: &mut [u8]) {
        let (format, size) = (self.kv.keys, self.kv.keys.tile_bytes());
        // SAFETY: `head` has checked this range, and nothing writes to a cache while it is attended to.
        let tiles = unsafe { std::slice::from_raw_parts(self.head(page, 0), self.key_bytes()) };
        for (tile, out) in tiles.chunks_exact(size).zip(out.chunks_exact_mut(size)) {
            match format.bits() {
                16 => transpose::<u16, TILE>(bytemuck::cast_slice(tile), bytemuck::cast_slice_mut(out)),
                8 => transpose::<u8, TILE>(tile, out),
                _ => transpose::<u8, HALF>(tile, out),
            }
            out[scales_at(format)..].copy_from_slice(&tile[scales_at(format)..]);
        }
    }
}

#[inline(always)]
fn transpose<T: Copy, const LINES: usize>(tile: &[T], out: &mut [T]) {
    let (tile, out) = (&tile[..LINES * TILE], &mut out[..LINES * TILE]);
    for line in 0..LINES {
        for index in 0..TILE {
            out[line * TILE + index] = tile[index * LINES + line];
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
