//! One unpacker for each block format. An unpacker reads the same block of several rows, one row to a lane, and gives
//! its weights to a [`GroupSink`] in groups of 32. What happens to them then does not depend on the format.

use super::block_rows::BlockRows;
use crate::Format;
use crate::cpu::simd::{SHIFTER, Simd, ZERO};
use crate::format::{FP4_LEVELS, IQ4_LEVELS};

/// What makes all of [`FP4_LEVELS`] positive.
pub(super) const FP4_CENTRE: u8 = 12;

/// How a format's codes can be summed.
pub(super) trait CodeKind {
    /// Kinds that are summed alike on tiers with wide byte sums, and on the others, name the same one here. They then
    /// share the code that multiplies a panel.
    type Wide: CodeKind;
    type Narrow: CodeKind;

    /// How many pairs of products with activations fit in a 16-bit sum.
    const CHAIN: usize;
    /// Whether blocks are a K-quant's: eight groups, with whole numbers for scales.
    const LONG: bool = false;
    /// Whether each half of a group has its own scale, and in a K-quant its own min.
    const HALVES: bool = false;
    const MIN_PAIRS: usize = if Self::HALVES { 8 } else { 4 };
    /// Whether codes are whole signed bytes.
    const SIGNED: bool = false;
    /// Whether small blocks have no min, so that the unpacker calls [`BlockRows::centred`].
    const CENTRED: bool = false;
}

macro_rules! codes {
    ($($name:ident like $wide:ident, $narrow:ident { $($constant:item)* })*) => {$(
        pub(super) struct $name;
        impl CodeKind for $name { type Wide = $wide; type Narrow = $narrow; $($constant)* }
    )*};
}

codes! {
    FourBits like FourBits, FourBits { const CHAIN: usize = 8; }
    FiveBits like FourBits, FiveBits { const CHAIN: usize = 4; }
    CentredFourBits like CentredFourBits, FourBits { const CHAIN: usize = 8; const CENTRED: bool = true; }
    CentredFiveBits like CentredFourBits, FiveBits { const CHAIN: usize = 4; const CENTRED: bool = true; }
    SignedBytes like CentredFourBits, SignedBytes {
        const CHAIN: usize = 8; const SIGNED: bool = true; const CENTRED: bool = true;
    }
    LongFourBits like LongFourBits, LongFourBits { const CHAIN: usize = 8; const LONG: bool = true; }
    LongFiveBits like LongFourBits, LongFiveBits { const CHAIN: usize = 4; const LONG: bool = true; }
    SmallHalves like SmallHalves, SmallHalves {
        const CHAIN: usize = 4; const LONG: bool = true; const HALVES: bool = true;
    }
    SixBitHalves like SmallHalves, SixBitHalves {
        const CHAIN: usize = 2; const LONG: bool = true; const HALVES: bool = true;
    }
    LongSevenBits like LongFourBits, LongSevenBits { const CHAIN: usize = 1; const LONG: bool = true; }
    SevenBitHalves like SmallHalves, SevenBitHalves {
        const CHAIN: usize = 1; const LONG: bool = true; const HALVES: bool = true;
    }
    ShortHalves like ShortHalves, ShortHalves { const CHAIN: usize = 4; const HALVES: bool = true; }
}

/// Takes weights in order, 32 at a time. `codes(j)` has the codes of weights `4j..4j + 4`, one to a byte.
pub(super) trait GroupSink<S: Simd> {
    /// A weight is `scale · code - min`, unless these come from [`BlockRows::centred`] or are two halves' scales.
    fn short(&mut self, scale_and_min: [S::F; 2], codes: impl Fn(usize) -> S::I);

    /// A group of a K-quant, with the scale of each half as [`BlockRows::scale`] gives it.
    fn group(&mut self, scales: [S::I; 2], codes: impl Fn(usize) -> S::I);

    /// Follows eight groups, in which a weight is `units[0] · scale · code - units[1] · min`. `mins(p)` has mins `2p`
    /// and `2p + 1` as 16-bit words.
    fn end(&mut self, units: [S::F; 2], mins: impl Fn(usize) -> S::I);
}

pub(super) trait Unpack {
    const FORMAT: Format;
    type CodeKind: CodeKind;

    fn unpack<S: Simd>(block: BlockRows<S>, sink: &mut impl GroupSink<S>);
}

#[inline(always)]
pub(super) const fn raised(levels: [i8; 16], centre: u8) -> [u8; 16] {
    let mut table = [0; 16];
    count!(at in 16 => {
        table[at] = centre.wrapping_add_signed(levels[at]);
    });
    table
}

type EightBytes<S> = [<S as Simd>::I; 2];

impl<S: Simd> BlockRows<S> {
    /// The `f16` at byte `at` of a vector's lanes.
    #[inline(always)]
    pub fn half(self, lanes: S::I, at: usize) -> S::F {
        self.s.half_to_float(self.s.shr(lanes, 8 * at))
    }

    /// From every byte, `width` bits that start at bit `from`, moved to bit `to`.
    #[inline(always)]
    pub fn bits(self, bytes: S::I, from: usize, width: usize, to: usize) -> S::I {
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

    /// The units of a K-quant whose codes have their zero at `centre`.
    #[inline(always)]
    pub fn units(self, unit: S::F, centre: f32) -> [S::F; 2] {
        [unit, self.s.mul(unit, self.s.splat(centre))]
    }

    /// Gives the sink a group whose codes have their zero at `centre`. Tiers with wide byte sums get every such format
    /// alike: codes stretched to have their zero at 128 (or to be signed), and in place of a min what takes [`SHIFTER`] out of a sum.
    #[inline(always)]
    fn centred(self, sink: &mut impl GroupSink<S>, scale: S::F, centre: u8, codes: impl Fn(usize) -> S::I) {
        let s = self.s;
        if const { S::WIDE_BYTE_SUMS } {
            let (scale, stretch) = (s.mul(scale, s.splat(f32::from(centre) / 128.0)), centre.leading_zeros() as usize);
            let signs = s.splat_int(if S::SIGNED_CODES { 0x8080_8080 } else { 0 });
            sink.short(self.units(scale, -SHIFTER), inlined!(|j| s.xor(s.shl(codes(j), stretch), signs)));
        } else {
            sink.short(self.units(scale, centre.into()), codes);
        }
    }

    /// The same for codes that stand for `levels`. Without wide byte sums, those are raised by `narrow_centre`.
    #[inline(always)]
    fn looked_up(
        self,
        sink: &mut impl GroupSink<S>,
        scale: S::F,
        levels: [i8; 16],
        narrow_centre: u8,
        bytes: [S::I; 4],
    ) {
        let centre = if S::WIDE_BYTE_SUMS { 128 } else { narrow_centre };
        let table = raised(levels, centre);
        self.centred(sink, scale, centre, inlined!(|j| self.s.look_up(table, self.nibbles(bytes, j))));
    }

    /// Two bytes of each lane as 16-bit words.
    #[inline(always)]
    fn words(self, lanes: S::I, bytes: [usize; 2], signed: bool) -> S::I {
        let [first, second] = [bytes[0] as u8, bytes[1] as u8];
        match signed {
            true => self.s.lower_signed_bytes(self.s.pick_bytes(lanes, [ZERO, first, ZERO, second])),
            false => self.s.pick_bytes(lanes, [first, ZERO, second, ZERO]),
        }
    }

    /// Byte `index` of the vectors' lanes, as the tier multiplies sums by it: a float, or the same word twice.
    #[inline(always)]
    fn scale(self, bytes: &[S::I], index: usize, signed: bool) -> S::I {
        let (s, lanes, byte) = (self.s, bytes[index / 4], index % 4);
        if const { !S::WIDE_BYTE_SUMS } {
            return self.words(lanes, [byte, byte], signed);
        }
        s.float_to_bits(s.int_to_float(s.shr_signed(s.shl(lanes, 24 - 8 * byte), 24)))
    }

    /// Bytes `2 · pair` and `2 · pair + 1` of the vectors' lanes.
    #[inline(always)]
    fn pair(self, bytes: &[S::I], pair: usize, signed: bool) -> S::I {
        self.words(bytes[pair / 2], [pair % 2 * 2, pair % 2 * 2 + 1], signed)
    }

    /// The units of a Q4_K or Q5_K block, then its scales and its mins.
    #[inline(always)]
    fn six_bit_head(self) -> ([S::F; 2], [EightBytes<S>; 2]) {
        let (s, [units, scales, mins, rest]) = (self.s, self.sixteen(0));
        (
            [self.half(units, 0), self.half(units, 2)],
            [
                [self.bits(scales, 0, 6, 0), s.or(self.bits(rest, 0, 4, 0), self.bits(scales, 6, 2, 4))],
                [self.bits(mins, 0, 6, 0), s.or(self.bits(rest, 4, 4, 0), self.bits(mins, 6, 2, 4))],
            ],
        )
    }
}

macro_rules! unpackers {
    ($($format:ident, $codes:ident, |$s:ident, $block:ident, $sink:ident| $body:block)*) => {
        $(#[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        pub(super) struct $format;

        impl Unpack for $format {
            const FORMAT: Format = Format::$format;
            type CodeKind = $codes;

            #[inline(always)]
            fn unpack<S: Simd>($block: BlockRows<S>, $sink: &mut impl GroupSink<S>) {
                let $s = $block.s;
                $body
            }
        })*
    };
}
pub(super) use unpackers;

unpackers! {
    Q8_0, SignedBytes, |s, block, sink| {
        let (codes, centre) = (block.thirty_two(2), if S::WIDE_BYTE_SUMS { 128 } else { 0 });
        let raised = inlined!(|j: usize| s.xor(codes[j], s.splat_int(u32::from_le_bytes([centre; 4]))));
        block.centred(sink, block.half(block.first_four(), 0), centre, raised);
    }

    Q4_0, CentredFourBits, |_s, block, sink| {
        let (scale, codes) = (block.half(block.first_four(), 0), block.sixteen(2));
        block.centred(sink, scale, 8, inlined!(|j| block.nibbles(codes, j)));
    }

    Q4_1, FourBits, |s, block, sink| {
        let (head, codes) = (block.first_four(), block.sixteen(4));
        let factors = [block.half(head, 0), s.mul(block.half(head, 2), s.splat(-1.0))];
        sink.short(factors, inlined!(|j| block.nibbles(codes, j)));
    }

    Q5_0, CentredFiveBits, |s, block, sink| {
        let ([first, second, ..], low) = (block.sixteen(0), block.sixteen(6));
        let (scale, high) = (block.half(first, 0), s.or(s.shr(first, 16), s.shl(second, 16)));
        block.centred(sink, scale, 16, inlined!(|j| s.or(block.nibbles(low, j), block.fifth_bits(high, j))));
    }

    Q5_1, FiveBits, |s, block, sink| {
        let ([head, high, ..], low) = (block.sixteen(0), block.sixteen(8));
        let factors = [block.half(head, 0), s.mul(block.half(head, 2), s.splat(-1.0))];
        sink.short(factors, inlined!(|j| s.or(block.nibbles(low, j), block.fifth_bits(high, j))));
    }

    Q2_K, SmallHalves, |_s, block, sink| {
        let (mut scales, units) = (block.sixteen(0), block.last_four());
        let mut mins = scales;
        for (scales, mins) in scales.iter_mut().zip(&mut mins) {
            (*scales, *mins) = (block.bits(*scales, 0, 4, 0), block.bits(*mins, 4, 4, 0));
        }
        for run in 0..2 {
            let codes = block.thirty_two(16 + 32 * run);
            for g in 4 * run..4 * run + 4 {
                let scales = [block.scale(&scales, 2 * g, false), block.scale(&scales, 2 * g + 1, false)];
                sink.group(scales, inlined!(|j| block.bits(codes[j], g % 4 * 2, 2, 0)));
            }
        }
        sink.end([block.half(units, 0), block.half(units, 2)], inlined!(|pair| block.pair(&mins, pair, false)));
    }

    Q3_K, SmallHalves, |s, block, sink| {
        let (high, [_, first, second, upper]) = (block.thirty_two(0), block.sixteen(92));
        let mut scales = [first, second, first, second];
        for (index, scales) in scales.iter_mut().enumerate() {
            let raised = s.or(block.bits(*scales, index / 2 * 4, 4, 0), block.bits(upper, 2 * index, 2, 4));
            // Takes 32 from each byte without a borrow between them.
            *scales = s.xor(s.add_int(raised, s.splat_int(0x6060_6060)), s.splat_int(0x8080_8080));
        }
        for run in 0..2 {
            let low = block.thirty_two(32 + 32 * run);
            for g in 4 * run..4 * run + 4 {
                let codes = inlined!(|j: usize| s.or(block.bits(low[j], g % 4 * 2, 2, 0), block.bits(s.shr(high[j], g), 0, 1, 2)));
                sink.group([block.scale(&scales, 2 * g, true), block.scale(&scales, 2 * g + 1, true)], codes);
            }
        }
        sink.end(block.units(block.half(block.last_four(), 2), 4.0), inlined!(|pair| block.pair(&scales, pair, true)));
    }

    Q4_K, LongFourBits, |_s, block, sink| {
        let (units, [scales, mins]) = block.six_bit_head();
        unrolled!(RUN in [0, 1, 2, 3] {
            let codes = block.thirty_two(16 + 32 * RUN);
            unrolled!(NIBBLE in [0, 1] {
                let scale = block.scale(&scales, 2 * RUN + NIBBLE, false);
                sink.group([scale; 2], inlined!(|j| block.bits(codes[j], 4 * NIBBLE, 4, 0)));
            });
        });
        sink.end(units, inlined!(|pair| block.pair(&mins, pair, false)));
    }

    Q5_K, LongFiveBits, |s, block, sink| {
        let ((units, [scales, mins]), mut high) = (block.six_bit_head(), block.thirty_two(16));
        for run in 0..4 {
            let low = block.thirty_two(48 + 32 * run);
            unrolled!(NIBBLE in [0, 1] {
                let codes = inlined!(|j: usize| s.or(block.bits(low[j], 4 * NIBBLE, 4, 0), block.bits(high[j], NIBBLE, 1, 4)));
                sink.group([block.scale(&scales, 2 * run + NIBBLE, false); 2], codes);
            });
            for high in &mut high {
                *high = s.shr(*high, 2);
            }
        }
        sink.end(units, inlined!(|pair| block.pair(&mins, pair, false)));
    }

    Q6_K, SixBitHalves, |s, block, sink| {
        let scales = block.sixteen(192);
        for run in 0..2 {
            let low = [block.thirty_two(64 * run), block.thirty_two(64 * run + 32)];
            let (high, scales) = (block.thirty_two(128 + 32 * run), &scales[2 * run..]);
            unrolled!(G in [0, 1, 2, 3] {
                let codes = inlined!(|j: usize| s.or(block.bits(low[G % 2][j], G / 2 * 4, 4, 0), block.bits(high[j], 2 * G, 2, 4)));
                sink.group([block.scale(scales, 2 * G, true), block.scale(scales, 2 * G + 1, true)], codes);
            });
        }
        sink.end(block.units(block.half(block.last_four(), 2), 32.0), inlined!(|pair| block.pair(&scales, pair, true)));
    }

    IQ4_NL, SignedBytes, |_s, block, sink| {
        block.looked_up(sink, block.half(block.first_four(), 0), IQ4_LEVELS, 0, block.sixteen(2));
    }

    IQ4_XS, SignedBytes, |s, block, sink| {
        let [head, lower, ..] = block.sixteen(0);
        let unit = block.half(head, 0);
        for g in 0..8 {
            let scale = s.mul_add(block.number(head, 16 + 2 * g, 2), s.splat(16.0), block.number(lower, 4 * g, 4));
            block.looked_up(sink, s.mul(unit, s.sub(scale, s.splat(32.0))), IQ4_LEVELS, 0, block.sixteen(8 + 16 * g));
        }
    }

    MXFP4, CentredFiveBits, |s, block, sink| {
        let power = s.bits_to_float(s.shl(s.and(block.first_four(), s.splat_int(255)), 23));
        block.looked_up(sink, s.mul(power, s.splat(0.5)), FP4_LEVELS, FP4_CENTRE, block.sixteen(1));
    }

    NVFP4, ShortHalves, |s, block, sink| {
        let (bytes, table) = (block.first_four(), const { raised(FP4_LEVELS, FP4_CENTRE) });
        // Scales of 0x7f count as zero. Only they carry into a top bit that was clear.
        let low = block.bits(bytes, 0, 7, 0);
        let nans = block.bits(s.and(s.add_int(low, s.splat_int(0x0101_0101)), s.xor(bytes, s.splat_int(!0))), 7, 1, 0);
        let bytes = s.xor(low, s.mul_int(nans, s.splat_int(0x7f)));
        let scale = inlined!(|nth: u8| {
            s.mul(s.half_to_float(s.shr(s.pick_bytes(bytes, [ZERO, nth, ZERO, ZERO]), 1)), s.splat(128.0))
        });
        unrolled!(G in [0, 1] {
            let codes = block.sixteen(4 + 16 * G);
            let levels = inlined!(|j: usize| s.look_up(table, block.bits(codes[j / 4 * 2 + j % 2], j / 2 % 2 * 4, 4, 0)));
            sink.short([scale(2 * G as u8), scale(2 * G as u8 + 1)], levels);
        });
    }
}
