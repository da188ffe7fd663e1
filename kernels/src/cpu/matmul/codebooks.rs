//! The unpackers of the formats with codebooks. Each lane gathers its own row's entry, whose nibbles take the flags as
//! their top bits, and are then looked up among the levels. From there on a block is a K-quant's.

use super::block_rows::BlockRows;
use super::unpack::{
    CodeKind, GroupSink, LongFiveBits, LongSevenBits, SevenBitHalves, SmallHalves, Unpack, raised, unpackers,
};
use crate::Format;
use crate::codebook::Codebook;
use crate::cpu::simd::{Simd, ZERO};

const FLAGS: u32 = 0x8888_8888;

/// 32 weights: the scales of their halves, before those are made odd, and the nibbles of each eight.
type CodedGroup<S> = ([<S as Simd>::I; 2], [<S as Simd>::I; 4]);

const fn centre(codebook: Codebook) -> u8 {
    let mut most = 0;
    count!(at in 16 => {
        most = if codebook.levels[at] > most { codebook.levels[at] } else { most };
    });
    most as u8
}

impl<S: Simd> BlockRows<S> {
    /// `N` vectors, of four bytes each. `N` is a multiple of four.
    #[inline(always)]
    fn vectors<const N: usize>(self, at: usize) -> [S::I; N] {
        let mut all = [self.s.splat_int(0); N];
        count!(nth in N / 4 => {
            all[4 * nth..4 * nth + 4].copy_from_slice(&self.sixteen(at + 16 * nth));
        });
        all
    }

    #[inline(always)]
    fn field(self, lanes: S::I, from: usize, width: usize) -> S::I {
        self.s.and(self.s.shr(lanes, from), self.s.splat_int((1 << width) - 1))
    }

    /// The entry whose low bits are byte `nth` of `low`, and whose others are the lowest of `high`.
    #[inline(always)]
    fn entry<U: Unpack>(self, low: S::I, nth: usize, high: Option<S::I>) -> S::I {
        let s = self.s;
        let index = match high {
            Some(high) => s.or(s.pick_bytes(low, [nth as u8, ZERO, ZERO, ZERO]), s.shl(high, 8)),
            None => s.shr(low, 8 * nth),
        };
        s.gather(const { Codebook::of(U::FORMAT).entries }, index)
    }

    /// Eight nibbles, flagged by the bits of byte `nth` of `signs`. Each sum carries one bit up to a nibble's top.
    #[inline(always)]
    fn signed(self, nibbles: S::I, signs: S::I, nth: usize) -> S::I {
        let s = self.s;
        let own = s.and(s.pick_bytes(signs, [nth as u8; 4]), s.splat_int(0x8844_2211));
        s.or(nibbles, s.and(s.add_int(own, s.splat_int(0x0044_6677)), s.splat_int(FLAGS)))
    }

    /// Eight nibbles, all flagged by one bit of `flags`.
    #[inline(always)]
    fn shifted(self, nibbles: S::I, flags: S::I, bit: usize) -> S::I {
        let s = self.s;
        s.or(nibbles, s.and(s.shr_signed(s.shl(flags, 31 - bit), 31), s.splat_int(FLAGS)))
    }

    /// Gives bytes of seven signs their eighth, which makes their number even.
    #[inline(always)]
    fn with_parity(self, sevens: S::I) -> S::I {
        const ODD: [u8; 16] = [0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0];
        let s = self.s;
        s.or(sevens, s.look_up(ODD, self.bits(s.xor(sevens, s.shr(sevens, 4)), 0, 4, 0)))
    }

    /// Four bytes of signs, from the lanes' lowest 28 bits.
    #[inline(always)]
    fn packed_signs(self, lanes: S::I) -> S::I {
        let s = self.s;
        let pairs = s.or(s.and(lanes, s.splat_int(0x3fff)), s.and(s.shl(lanes, 2), s.splat_int(0x3fff_0000)));
        self.with_parity(s.add_int(pairs, s.and(pairs, s.splat_int(0x3f80_3f80))))
    }

    /// Gives the sink a whole block, whose levels are multiplied by `unit`.
    #[inline(always)]
    fn coded<U: Unpack>(self, sink: &mut impl GroupSink<S>, unit: S::F, group: impl Fn(usize) -> CodedGroup<S>) {
        let (s, centre) = (self.s, const { centre(Codebook::of(U::FORMAT)) });
        let table = const { raised(Codebook::of(U::FORMAT).levels, self::centre(Codebook::of(U::FORMAT))) };
        let mut mins = [s.splat_int(0); 8];
        for g in 0..8 {
            let (mut odd, eights) = group(g);
            let mut scales = odd;
            count!(half in 2 => {
                odd[half] = s.or(s.shl(odd[half], 1), s.splat_int(1));
                scales[half] = match S::WIDE_BYTE_SUMS {
                    true => s.float_to_bits(s.int_to_float(odd[half])),
                    false => s.or(odd[half], s.shl(odd[half], 16)),
                };
            });
            sink.group(scales, inlined!(|j: usize| s.look_up(table, self.bits(eights[j / 2], j % 2 * 4, 4, 0))));
            if const { U::CodeKind::HALVES } {
                mins[g] = s.or(odd[0], s.shl(odd[1], 16));
            } else {
                mins[g / 2] = s.or(mins[g / 2], s.shl(odd[0], g % 2 * 16));
            }
        }
        sink.end(self.units(unit, centre.into()), inlined!(|pair: usize| mins[pair]));
    }

    /// The `f16` that starts the block, times `step`.
    #[inline(always)]
    fn unit(self, step: f32) -> S::F {
        self.s.mul(self.half(self.first_four(), 0), self.s.splat(step))
    }
}

#[inline(always)]
fn four<I>(each: impl Fn(usize) -> I) -> [I; 4] {
    [each(0), each(1), each(2), each(3)]
}

unpackers! {
    IQ1_S, LongFiveBits, |s, block, sink| {
        let (low, high) = (block.vectors::<8>(2), block.sixteen(34));
        block.coded::<Self>(sink, block.unit(0.125), inlined!(|g: usize| {
            let high = s.shr(high[g / 2], g % 2 * 16);
            let eight = inlined!(|n| block.shifted(block.entry::<Self>(low[g], n, Some(s.shr(high, 3 * n))), high, 15));
            ([block.field(high, 12, 3); 2], four(eight))
        }));
    }

    IQ1_M, SmallHalves, |s, block, sink| {
        let (low, high, [_, _, first, second]) = (block.vectors::<8>(0), block.sixteen(32), block.sixteen(40));
        let tops = s.or(block.bits(first, 4, 4, 0), block.bits(second, 4, 4, 4));
        let (even, odd) = (block.field(tops, 8, 8), s.shr(tops, 24));
        let spread = inlined!(|both| s.and(s.or(both, s.shl(both, 4)), s.splat_int(0x0f0f)));
        let unit = s.mul(s.half_to_float(s.or(spread(even), s.shl(spread(odd), 4))), s.splat(0.125));
        block.coded::<Self>(sink, unit, inlined!(|g: usize| {
            let (high, scales) = (s.shr(high[g / 2], g % 2 * 16), s.shr([first, second][g / 4], g / 2 % 2 * 16 + g % 2 * 6));
            let eight = inlined!(|n| block.shifted(block.entry::<Self>(low[g], n, Some(s.shr(high, 4 * n))), high, 4 * n + 3));
            ([block.field(scales, 0, 3), block.field(scales, 3, 3)], four(eight))
        }));
    }

    IQ2_XXS, LongSevenBits, |s, block, sink| {
        let all = block.vectors::<16>(2);
        block.coded::<Self>(sink, block.unit(0.125), inlined!(|g: usize| {
            let (low, rest) = (all[2 * g], all[2 * g + 1]);
            let signs = block.packed_signs(rest);
            ([s.shr(rest, 28); 2], four(inlined!(|n| block.signed(block.entry::<Self>(low, n, None), signs, n))))
        }));
    }

    IQ2_XS, SevenBitHalves, |s, block, sink| {
        let (all, scales) = (block.vectors::<16>(2), block.sixteen(58));
        block.coded::<Self>(sink, block.unit(0.125), inlined!(|g: usize| {
            let (pairs, scales) = ([all[2 * g], all[2 * g + 1]], s.shr(scales[2 + g / 4], g % 4 * 8));
            let sevens = s.or(s.pick_bytes(pairs[0], [1, 3, ZERO, ZERO]), s.pick_bytes(pairs[1], [ZERO, ZERO, 1, 3]));
            let signs = block.with_parity(block.bits(sevens, 1, 7, 0));
            let eight = inlined!(|n: usize| block.signed(block.entry::<Self>(pairs[n / 2], n % 2 * 2, None), signs, n));
            ([block.field(scales, 0, 4), block.field(scales, 4, 4)], four(eight))
        }));
    }

    IQ2_S, SevenBitHalves, |s, block, sink| {
        let (all, last) = (block.vectors::<16>(2), block.sixteen(66));
        block.coded::<Self>(sink, block.unit(0.125), inlined!(|g: usize| {
            let (high, scales) = (s.shr(last[g / 4], g % 4 * 8), s.shr(last[2 + g / 4], g % 4 * 8));
            let eight = inlined!(|n| block.signed(block.entry::<Self>(all[g], n, Some(s.shr(high, 2 * n))), all[8 + g], n));
            ([block.field(scales, 0, 4), block.field(scales, 4, 4)], four(eight))
        }));
    }

    IQ3_XXS, LongSevenBits, |s, block, sink| {
        let all = block.vectors::<24>(2);
        block.coded::<Self>(sink, block.unit(0.25), inlined!(|g: usize| {
            let signs = block.packed_signs(all[16 + g]);
            let entry = inlined!(|n: usize| block.entry::<Self>(all[2 * g + n / 4], n % 4, None));
            let eight = inlined!(|n| block.signed(s.or(entry(2 * n), s.shl(entry(2 * n + 1), 4)), signs, n));
            ([s.shr(all[16 + g], 28); 2], four(eight))
        }));
    }

    IQ3_S, LongFiveBits, |s, block, sink| {
        let (all, signs, scales) = (block.vectors::<20>(2), block.vectors::<8>(74), block.last_four());
        block.coded::<Self>(sink, block.unit(1.0), inlined!(|g: usize| {
            let high = s.shr(all[16 + g / 4], g % 4 * 8);
            let entry = inlined!(|n: usize| block.entry::<Self>(all[2 * g + n / 4], n % 4, Some(s.shr(high, n))));
            let eight = inlined!(|n| block.signed(s.or(entry(2 * n), s.shl(entry(2 * n + 1), 4)), signs[g], n));
            ([block.field(scales, 4 * g, 4); 2], four(eight))
        }));
    }
}
