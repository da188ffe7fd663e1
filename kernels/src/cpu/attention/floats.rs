//! Attention's two matmuls in `f32`, for a cache of any type.

use super::scratch::{MOST_QUERIES, tile_queries};
use crate::KvFormat;
use crate::cpu::kv_cache::{TILE, load_line, scales_at};
use crate::cpu::simd::{Simd, with_const};

/// Tiles to multiply by, each with one to fetch meanwhile.
#[derive(Clone, Copy)]
pub(super) struct KvTiles<'a> {
    pub starts: &'a [(*const u8, *const u8)],
    /// From each start, this many tiles follow one another.
    pub run: usize,
    /// Added to both pointers.
    pub offset: usize,
}

/// Multiplies each row of `a` by the tiles' lines, into 32 values of each row of `out`. Products with `KEYS` replace
/// what is there; products with values are added to it.
#[inline(always)]
pub(super) fn matmul<S: Simd, const KEYS: bool>(
    s: S,
    format: KvFormat,
    a: &[f32],
    a_width: usize,
    tiles: KvTiles,
    out: &mut [f32],
    out_width: usize,
) {
    assert!(tiles.starts.len() * tiles.run * TILE <= a_width);
    macro_rules! with_rows {
        ($rows:expr) => {
            match format {
                KvFormat::F16 => matmul_rows::<S, 0, KEYS, { $rows }>(s, a, a_width, tiles, out, out_width),
                KvFormat::Bf16 => matmul_rows::<S, 1, KEYS, { $rows }>(s, a, a_width, tiles, out, out_width),
                KvFormat::Q8_0 => matmul_rows::<S, 2, KEYS, { $rows }>(s, a, a_width, tiles, out, out_width),
                KvFormat::Q4_0 => matmul_rows::<S, 3, KEYS, { $rows }>(s, a, a_width, tiles, out, out_width),
            }
        };
    }
    if const { S::TILES_IN_REGISTERS } {
        with_const!(M = a.len() / a_width, in [1, 2, 3, 4, 5, 6, 7, 8] up to tile_queries::<S>() => with_rows!(M))
    } else {
        with_rows!(MOST_QUERIES)
    }
}

/// `a` has `M` rows or, on a tier whose tiles are not in registers, up to so many.
#[inline(never)]
fn matmul_rows<S: Simd, const FORMAT: usize, const KEYS: bool, const M: usize>(
    s: S,
    a: &[f32],
    a_width: usize,
    tiles: KvTiles,
    out: &mut [f32],
    out_width: usize,
) {
    vectorized!(s, {
        let (format, tile_bytes) = const { (KvFormat::ALL[FORMAT], KvFormat::ALL[FORMAT].tile_bytes()) };
        let is_scaled = const { KvFormat::ALL[FORMAT].bits() < 16 };
        // Few queries take a whole line at once, to have enough independent sums.
        let vectors = if M <= 2 { TILE / S::LANES } else { 2 };
        for first in (0..TILE).step_by(vectors * S::LANES) {
            let mut sums = [[s.splat(0.0); 4]; M];
            let sums = &mut sums[..if S::TILES_IN_REGISTERS { M } else { a.len() / a_width }];
            if !KEYS {
                for (m, sums) in sums.iter_mut().enumerate() {
                    for (v, sum) in sums[..vectors].iter_mut().enumerate() {
                        *sum = s.get(&out[m * out_width + first + v * S::LANES..]);
                    }
                }
            }
            let mut a = a.as_ptr();
            for &(start, ahead) in tiles.starts {
                for offset in (0..tiles.run).map(|tile| tiles.offset + tile * tile_bytes) {
                    // SAFETY: the caller's tiles are a head's, and `a` has 32 numbers in each row for each of them.
                    unsafe {
                        let (tile, mut scales) = (start.add(offset), [0.0; TILE]);
                        if is_scaled {
                            for lane in (0..TILE).step_by(S::LANES) {
                                s.set(
                                    &mut scales[lane..],
                                    s.load_f16(tile.add(scales_at(format)).cast::<u16>().add(lane)),
                                );
                            }
                        }
                        for line in 0..TILE {
                            s.prefetch(ahead.wrapping_add(offset + line * (tile_bytes / TILE)));
                            let mut elements = [s.splat(0.0); 4];
                            for (v, elements) in elements[..vectors].iter_mut().enumerate() {
                                let lane = first + v * S::LANES;
                                *elements = load_line(s, format, tile, KEYS, line, lane);
                                if is_scaled {
                                    let scale =
                                        if KEYS { s.load(scales.as_ptr().add(lane)) } else { s.splat(scales[line]) };
                                    *elements = s.mul(*elements, scale);
                                }
                            }
                            for (m, sums) in sums.iter_mut().enumerate() {
                                let factor = s.splat(a.add(m * a_width + line).read());
                                for (sum, elements) in sums[..vectors].iter_mut().zip(elements) {
                                    *sum = s.mul_add(factor, elements, *sum);
                                }
                            }
                        }
                    }
                    a = a.wrapping_add(TILE);
                }
            }
            for (m, sums) in sums.iter().enumerate() {
                for (v, sum) in sums[..vectors].iter().enumerate() {
                    s.set(&mut out[m * out_width + first + v * S::LANES..], *sum);
                }
            }
        }
    })
}
