//! One unpacker for each block format. An unpacker reads the same block of several rows, one row to a lane, and gives
//! its weights to a [`Sink`] in groups of 32. What happens to them then does not depend on the format.

use crate::Format;
use crate::cpu::simd::Simd;
use crate::format::{IQ4_LEVELS, MXFP4_LEVELS};

/// How a format's codes can be summed.
pub(super) trait Codes {
    /// How many pairs of products with activations fit in a 16-bit sum.
    const CHAIN: usize;
    /// Whether each 16 weights of a group have their own scale.
    const HALVES: bool = false;
    /// Whether codes are whole signed bytes.
    const SIGNED: bool = false;
}

macro_rules! codes {
    ($($(#[$doc:meta])* $name:ident { $($constant:item)* })*) => {$(
        $(#[$doc])*
        pub(super) struct $name;
        impl Codes for $name { $($constant)* }
    )*};
}

codes! {
    /// Below 16.
    FourBits { const CHAIN: usize = 8; }
    /// Below 32.
    FiveBits { const CHAIN: usize = 4; }
    /// Below 32, in halves.
    SmallHalves { const CHAIN: usize = 4; const HALVES: bool = true; }
    /// Below 64, in halves.
    SixBitHalves { const CHAIN: usize = 2; const HALVES: bool = true; }
    SignedBytes { const CHAIN: usize = 8; const SIGNED: bool = true; }
}

pub(super) trait Sink<S: Simd> {
    /// Takes the next group. A weight is `scale · code - min`. `factors` is the scale and min of the group, or of each
    /// of its halves; `codes(j)` has the codes of weights `4j..4j + 4`, one to a byte.
    fn group(&mut self, factors: [[S::F; 2]; 2], codes: impl Fn(usize) -> S::I);
}

pub(super) trait Unpack {
    const FORMAT: Format;
    type Codes: Codes;

    fn unpack<S: Simd>(block: Block<S>, sink: &mut impl Sink<S>);
}

/// One block in each of `LANES` rows.
#[derive(Clone, Copy)]
pub(super) struct Block<S> {
    s: S,
    start: *const u8,
    stride: usize,
    bytes: usize,
}

impl<S: Simd> Block<S> {
    /// # Safety
    /// For each lane `r`, `start + r · stride` is valid for `bytes` while the block is used.
    #[inline(always)]
    pub unsafe fn new(s: S, start: *const u8, stride: usize, bytes: usize) -> Block<S> {
        Block { s, start, stride, bytes }
    }

    /// Sixteen bytes, four to a vector.
    #[inline(always)]
    fn sixteen(self, at: usize) -> [S::I; 4] {
        assert!(at + 16 <= self.bytes);
        // SAFETY: the bytes are inside the block.
        unsafe { self.s.columns(self.start.add(at), self.stride) }
    }

    #[inline(always)]
    fn thirty_two(self, at: usize) -> [S::I; 8] {
        let ([a, b, c, d], [e, f, g, h]) = (self.sixteen(at), self.sixteen(at + 16));
        [a, b, c, d, e, f, g, h]
    }

    /// The `f16` at byte `at` of a vector's lanes.
    #[inline(always)]
    fn half(self, lanes: S::I, at: usize) -> S::F {
        self.s.half_to_float(self.s.shr(lanes, 8 * at))
    }

    /// From every byte, `width` bits that start at bit `from`, moved to bit `to`.
    #[inline(always)]
    fn bits(self, bytes: S::I, from: usize, width: usize, to: usize) -> S::I {
        let s = self.s;
        let moved = if from >= to { s.shr(bytes, from - to) } else { s.shl(bytes, to - from) };
        s.and(moved, s.splat_int(0x0101_0101 * (((1 << width) - 1) << to)))
    }

    /// `width` bits of each lane that start at bit `from`, as a number.
    #[inline(always)]
    fn number(self, lanes: S::I, from: usize, width: usize) -> S::F {
        self.s.int_to_float(self.s.and(self.s.shr(lanes, from), self.s.splat_int((1 << width) - 1)))
    }

    /// Codes `4j..4j + 4` from sixteen bytes whose low nibbles come first.
    #[inline(always)]
    fn nibbles(self, bytes: [S::I; 4], j: usize) -> S::I {
        self.bits(bytes[j % 4], j / 4 * 4, 4, 0)
    }

    /// Bits `4j..4j + 4` of each lane, as bit 4 of its four bytes.
    #[inline(always)]
    fn fifth_bits(self, lanes: S::I, j: usize) -> S::I {
        let s = self.s;
        let four = s.and(s.shr(lanes, 4 * j), s.splat_int(15));
        s.and(s.mul_int(four, s.splat_int(0x0204_0810)), s.splat_int(0x1010_1010))
    }

    /// The scale and min of codes whose zero is `centre`.
    #[inline(always)]
    fn centred(self, scale: S::F, centre: f32) -> [S::F; 2] {
        [scale, self.s.mul(scale, self.s.splat(centre))]
    }

    /// Gives the sink a group of signed bytes: as they are, or raised by 128 if the tier multiplies them as bytes.
    #[inline(always)]
    fn signed(self, sink: &mut impl Sink<S>, scale: S::F, codes: impl Fn(usize) -> S::I) {
        let sign = self.s.splat_int(if S::WIDE_BYTE_SUMS { 0x8080_8080 } else { 0 });
        sink.group([self.centred(scale, 128.0); 2], inlined!(|j| self.s.xor(codes(j), sign)));
    }

    /// The scale and min of each group of a Q4_K or Q5_K block, by its number.
    #[inline(always)]
    fn six_bit_factors(self) -> impl Fn(usize) -> [[S::F; 2]; 2] {
        let (s, [units, scales, mins, rest]) = (self.s, self.sixteen(0));
        let (scale_unit, min_unit) = (self.half(units, 0), self.half(units, 2));
        let scales = [self.bits(scales, 0, 6, 0), s.or(self.bits(rest, 0, 4, 0), self.bits(scales, 6, 2, 4))];
        let mins = [self.bits(mins, 0, 6, 0), s.or(self.bits(rest, 4, 4, 0), self.bits(mins, 6, 2, 4))];
        inlined!(move |g: usize| {
            let (scale, min) = (self.number(scales[g / 4], g % 4 * 8, 8), self.number(mins[g / 4], g % 4 * 8, 8));
            [[s.mul(scale_unit, scale), s.mul(min_unit, min)]; 2]
        })
    }
}

macro_rules! unpackers {
    ($($format:ident, $codes:ident, |$s:ident, $block:ident, $sink:ident| $body:block)*) => {
        $(#[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        pub(super) struct $format;

        impl Unpack for $format {
            const FORMAT: Format = Format::$format;
            type Codes = $codes;

            #[inline(always)]
            fn unpack<S: Simd>($block: Block<S>, $sink: &mut impl Sink<S>) {
                let $s = $block.s;
                $body
            }
        })*
    };
}

unpackers! {
    Q8_0, SignedBytes, |_s, block, sink| {
        let codes = block.thirty_two(2);
        block.signed(sink, block.half(block.sixteen(0)[0], 0), inlined!(|j| codes[j]));
    }

    Q4_0, FourBits, |_s, block, sink| {
        let (scale, codes) = (block.half(block.sixteen(0)[0], 0), block.sixteen(2));
        sink.group([block.centred(scale, 8.0); 2], inlined!(|j| block.nibbles(codes, j)));
    }

    Q4_1, FourBits, |s, block, sink| {
        let (head, codes) = (block.sixteen(0)[0], block.sixteen(4));
        let factors = [block.half(head, 0), s.mul(block.half(head, 2), s.splat(-1.0))];
        sink.group([factors; 2], inlined!(|j| block.nibbles(codes, j)));
    }

    Q5_0, FiveBits, |s, block, sink| {
        let ([first, second, ..], low) = (block.sixteen(0), block.sixteen(6));
        let (factors, high) = (block.centred(block.half(first, 0), 16.0), s.or(s.shr(first, 16), s.shl(second, 16)));
        sink.group([factors; 2], inlined!(|j| s.or(block.nibbles(low, j), block.fifth_bits(high, j))));
    }

    Q5_1, FiveBits, |s, block, sink| {
        let ([head, high, ..], low) = (block.sixteen(0), block.sixteen(8));
        let factors = [block.half(head, 0), s.mul(block.half(head, 2), s.splat(-1.0))];
        sink.group([factors; 2], inlined!(|j| s.or(block.nibbles(low, j), block.fifth_bits(high, j))));
    }

    Q2_K, SmallHalves, |s, block, sink| {
        let (both, units) = (block.sixteen(0), block.sixteen(68)[3]);
        let (scale_unit, min_unit) = (block.half(units, 0), block.half(units, 2));
        let factors = inlined!(|half: usize| {
            let (lanes, bit) = (both[half / 4], half % 4 * 8);
            [s.mul(scale_unit, block.number(lanes, bit, 4)), s.mul(min_unit, block.number(lanes, bit + 4, 4))]
        });
        for run in 0..2 {
            let codes = block.thirty_two(16 + 32 * run);
            for field in 0..4 {
                let half = 8 * run + 2 * field;
                sink.group([factors(half), factors(half + 1)], inlined!(|j| block.bits(codes[j], 2 * field, 2, 0)));
            }
        }
    }

    Q3_K, SmallHalves, |s, block, sink| {
        let (high, [_, first, second, upper]) = (block.thirty_two(0), block.sixteen(92));
        let unit = block.half(block.sixteen(94)[3], 2);
        let factors = inlined!(|half: usize| {
            let lower = block.bits([first, second][half / 4 % 2], half / 8 * 4, 4, 0);
            let scale = block.number(s.or(lower, block.bits(upper, half / 4 * 2, 2, 4)), half % 4 * 8, 8);
            block.centred(s.mul(unit, s.sub(scale, s.splat(32.0))), 4.0)
        });
        for run in 0..2 {
            let low = block.thirty_two(32 + 32 * run);
            for field in 0..4 {
                let g = 4 * run + field;
                let codes = inlined!(|j: usize| s.or(block.bits(low[j], 2 * field, 2, 0), block.bits(high[j], g, 1, 2)));
                sink.group([factors(2 * g), factors(2 * g + 1)], codes);
            }
        }
    }

    Q4_K, FourBits, |_s, block, sink| {
        let factors = block.six_bit_factors();
        for run in 0..4 {
            let codes = block.thirty_two(16 + 32 * run);
            unrolled!(NIBBLE in [0, 1] {
                sink.group(factors(2 * run + NIBBLE), inlined!(|j| block.bits(codes[j], 4 * NIBBLE, 4, 0)));
            });
        }
    }

    Q5_K, FiveBits, |s, block, sink| {
        let (factors, mut high) = (block.six_bit_factors(), block.thirty_two(16));
        for run in 0..4 {
            let low = block.thirty_two(48 + 32 * run);
            unrolled!(NIBBLE in [0, 1] {
                let codes = inlined!(|j: usize| s.or(block.bits(low[j], 4 * NIBBLE, 4, 0), block.bits(high[j], NIBBLE, 1, 4)));
                sink.group(factors(2 * run + NIBBLE), codes);
            });
            for high in &mut high {
                *high = s.shr(*high, 2);
            }
        }
    }

    Q6_K, SixBitHalves, |s, block, sink| {
        let (scales, unit) = (block.sixteen(192), block.half(block.sixteen(194)[3], 2));
        for run in 0..2 {
            let low = [block.thirty_two(64 * run), block.thirty_two(64 * run + 32)];
            let high = block.thirty_two(128 + 32 * run);
            let factors = inlined!(|half: usize| {
                let scale = s.shr_signed(s.shl(scales[2 * run + half / 4], 24 - half % 4 * 8), 24);
                block.centred(s.mul(unit, s.int_to_float(scale)), 32.0)
            });
            unrolled!(G in [0, 1, 2, 3] {
                let codes = inlined!(|j: usize| s.or(block.bits(low[G % 2][j], G / 2 * 4, 4, 0), block.bits(high[j], 2 * G, 2, 4)));
                sink.group([factors(2 * G), factors(2 * G + 1)], codes);
            });
        }
    }

    IQ4_NL, SignedBytes, |s, block, sink| {
        let (scale, codes) = (block.half(block.sixteen(0)[0], 0), block.sixteen(2));
        block.signed(sink, scale, inlined!(|j| s.look_up(const { raised(IQ4_LEVELS, 0) }, block.nibbles(codes, j))));
    }

    IQ4_XS, SignedBytes, |s, block, sink| {
        let [head, lower, ..] = block.sixteen(0);
        let unit = block.half(head, 0);
        for g in 0..8 {
            let scale = s.mul_add(block.number(head, 16 + 2 * g, 2), s.splat(16.0), block.number(lower, 4 * g, 4));
            let (scale, codes) = (s.mul(unit, s.sub(scale, s.splat(32.0))), block.sixteen(8 + 16 * g));
            block.signed(sink, scale, inlined!(|j| s.look_up(const { raised(IQ4_LEVELS, 0) }, block.nibbles(codes, j))));
        }
    }

    MXFP4, FiveBits, |s, block, sink| {
        let (exponent, codes) = (s.and(block.sixteen(0)[0], s.splat_int(255)), block.sixteen(1));
        let factors = block.centred(s.mul(s.bits_to_float(s.shl(exponent, 23)), s.splat(0.5)), 12.0);
        sink.group([factors; 2], inlined!(|j| s.look_up(const { raised(MXFP4_LEVELS, 12) }, block.nibbles(codes, j))));
    }
}

const fn raised(levels: [i8; 16], by: i8) -> [u8; 16] {
    let (mut table, mut code) = ([0; 16], 0);
    while code < 16 {
        table[code] = (levels[code] + by) as u8;
        code += 1;
    }
    table
}
