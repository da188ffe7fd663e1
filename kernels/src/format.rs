//! The block formats that weights come in, and what their bytes mean.
//!
//! The decoders here are the plain statement of each format. They serve embedding look-ups and the
//! reference back end; the vector unpackers in `cpu/matmul` are tested against them.

use half::{bf16, f16};

use crate::codebook::Codebook;

macro_rules! formats {
    ($($name:ident = $id:literal, $weights:literal in $bytes:literal;)*) => {
        /// How a tensor's weights are stored. Variants have their GGUF names.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        pub enum Format { $($name = $id),* }

        impl Format {
            pub const ALL: &[Format] = &[$(Format::$name),*];

            pub const fn block_weights(self) -> usize {
                match self { $(Format::$name => $weights),* }
            }

            pub const fn block_bytes(self) -> usize {
                match self { $(Format::$name => $bytes),* }
            }
        }
    };
}

formats! {
    F32 = 0, 1 in 4;
    F16 = 1, 1 in 2;
    BF16 = 30, 1 in 2;
    Q8_0 = 8, 32 in 34;
    Q4_0 = 2, 32 in 18;
    Q4_1 = 3, 32 in 20;
    Q5_0 = 6, 32 in 22;
    Q5_1 = 7, 32 in 24;
    Q2_K = 10, 256 in 84;
    Q3_K = 11, 256 in 110;
    Q4_K = 12, 256 in 144;
    Q5_K = 13, 256 in 176;
    Q6_K = 14, 256 in 210;
    IQ4_NL = 20, 32 in 18;
    IQ4_XS = 23, 256 in 136;
    MXFP4 = 39, 32 in 17;
    NVFP4 = 40, 64 in 36;
    IQ1_S = 19, 256 in 50;
    IQ1_M = 29, 256 in 56;
    IQ2_XXS = 16, 256 in 66;
    IQ2_XS = 17, 256 in 74;
    IQ2_S = 22, 256 in 82;
    IQ3_XXS = 18, 256 in 98;
    IQ3_S = 21, 256 in 110;
}

/// What the sixteen codes of IQ4_NL and IQ4_XS stand for.
pub(crate) const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice what the sixteen codes of MXFP4 and NVFP4 stand for.
pub(crate) const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

impl Format {
    pub fn from_type_id(id: u32) -> Option<Format> {
        Format::ALL.iter().copied().find(|format| *format as u32 == id)
    }

    /// The size of `weights` consecutive weights, which must be whole blocks.
    pub const fn bytes_for(self, weights: usize) -> usize {
        weights / self.block_weights() * self.block_bytes()
    }

    /// Decodes whole blocks.
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        assert_eq!(bytes.len(), self.bytes_for(out.len()));
        for (block, out) in bytes.chunks_exact(self.block_bytes()).zip(out.chunks_exact_mut(self.block_weights())) {
            for (index, weight) in out.iter_mut().enumerate() {
                *weight = self.weight(block, index);
            }
        }
    }

    /// Weight `i` of one block.
    #[inline]
    fn weight(self, block: &[u8], i: usize) -> f32 {
        let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
        // Small fields are packed in runs of `run` bytes: a run's lowest bits come first, then the next ones up.
        let field = |at: usize, run: usize, bits: usize, i: usize| {
            let per_run = run * 8 / bits;
            (block[at + i / per_run * run + i % run] >> (i % per_run / run * bits)) & ((1 << bits) - 1)
        };
        let nibble = |at: usize| field(at, 16, 4, i);
        let fifth_bit = |at: usize| field(at, 1, 1, i) << 4;
        let with_six_bit_scales = |code: u8| {
            let (packed, j) = (&block[4..16], i / 32);
            let (scale, min) = match j {
                0..4 => (packed[j] & 63, packed[j + 4] & 63),
                _ => (packed[j + 4] & 15 | packed[j - 4] >> 6 << 4, packed[j + 4] >> 4 | packed[j] >> 6 << 4),
            };
            half(0) * f32::from(scale) * f32::from(code) - half(2) * f32::from(min)
        };
        let centred = |code: u8, centre: f32| f32::from(code) - centre;
        match self {
            Format::F32 => f32::from_le_bytes([block[0], block[1], block[2], block[3]]),
            Format::F16 => half(0),
            Format::BF16 => bf16::from_le_bytes([block[0], block[1]]).to_f32(),
            Format::Q8_0 => half(0) * f32::from(block[2 + i] as i8),
            Format::Q4_0 => half(0) * centred(nibble(2), 8.0),
            Format::Q4_1 => half(0) * f32::from(nibble(4)) + half(2),
            Format::Q5_0 => half(0) * centred(nibble(6) | fifth_bit(2), 16.0),
            Format::Q5_1 => half(0) * f32::from(nibble(8) | fifth_bit(4)) + half(2),
            Format::Q2_K => {
                let both = block[i / 16];
                half(80) * f32::from(both & 15) * f32::from(field(16, 32, 2, i)) - half(82) * f32::from(both >> 4)
            }
            Format::Q3_K => {
                let scale = field(96, 8, 4, i / 16) | field(104, 4, 2, i / 16) << 4;
                half(108) * centred(scale, 32.0) * centred(field(32, 32, 2, i) | field(0, 32, 1, i) << 2, 4.0)
            }
            Format::Q4_K => with_six_bit_scales(field(16, 32, 4, i)),
            Format::Q5_K => with_six_bit_scales(field(48, 32, 4, i) | field(16, 32, 1, i) << 4),
            Format::Q6_K => {
                let code = field(0, 64, 4, i) | field(128, 32, 2, i) << 4;
                half(208) * f32::from(block[192 + i / 16] as i8) * centred(code, 32.0)
            }
            Format::IQ4_NL => half(0) * f32::from(IQ4_LEVELS[usize::from(nibble(2))]),
            Format::IQ4_XS => {
                let scale = field(4, 1, 4, i / 32) | field(2, 1, 2, i / 32) << 4;
                half(0) * centred(scale, 32.0) * f32::from(IQ4_LEVELS[usize::from(nibble(8))])
            }
            Format::MXFP4 => {
                2f64.powi(i32::from(block[0]) - 128) as f32 * f32::from(FP4_LEVELS[usize::from(nibble(1))])
            }
            Format::NVFP4 => {
                // A scale is a float of four and three bits, whose NaN counts as zero.
                let scale = if block[i / 16] == 0x7f { 0 } else { u16::from(block[i / 16] & 0x7f) };
                128.0 * f16::from_bits(scale << 7).to_f32() * f32::from(FP4_LEVELS[usize::from(field(4, 8, 4, i))])
            }
            _ => self.weight_from_codebook(block, i),
        }
    }

    /// It is the block's unit, times an odd scale, times a level of one of the codebook's entries.
    fn weight_from_codebook(self, block: &[u8], i: usize) -> f32 {
        // `width` bits, counted from the lowest of byte `at`.
        let bits = |at: usize, from: usize, width: usize| {
            let bit = |nth: usize| usize::from(block[at + nth / 8] >> (nth % 8) & 1);
            (0..width).map(|nth| bit(from + nth) << nth).sum::<usize>()
        };
        // The eighth of seven signs makes their number even.
        let sign = |seven: usize| (seven | (seven.count_ones() as usize & 1) << 7) >> (i % 8) & 1;
        let (group, eight, nth) = (i / 32, i / 8, i / 8 % 4);
        let (entry, flag, scale) = match self {
            Format::IQ1_S => {
                let high = |from, width| bits(34 + 2 * group, from, width);
                (bits(2 + eight, 0, 8) | high(3 * nth, 3) << 8, high(15, 1), high(12, 3))
            }
            Format::IQ1_M => (
                bits(eight, 0, 8) | bits(32, 4 * eight, 3) << 8,
                bits(32, 4 * eight + 3, 1),
                bits(48 + i / 64 * 2, i / 16 % 4 * 3, 3),
            ),
            Format::IQ2_XXS => {
                let own = |from, width| bits(2 + 8 * group, from, width);
                (own(8 * nth, 8), sign(own(32 + 7 * nth, 7)), own(60, 4))
            }
            Format::IQ2_XS => (bits(2, 16 * eight, 9), sign(bits(2, 16 * eight + 9, 7)), bits(66, i / 16 * 4, 4)),
            Format::IQ2_S => {
                (bits(2 + eight, 0, 8) | bits(66, 2 * eight, 2) << 8, bits(34, i, 1), bits(74, i / 16 * 4, 4))
            }
            Format::IQ3_XXS => {
                (bits(2 + i / 4, 0, 8), sign(bits(66 + 4 * group, 7 * nth, 7)), bits(66 + 4 * group, 28, 4))
            }
            _ => (bits(2 + i / 4, 0, 8) | bits(66, i / 4, 1) << 8, bits(74, i, 1), bits(106, 4 * group, 4)),
        };
        let unit = match self {
            Format::IQ1_M => (0..4).map(|word| bits(48 + 2 * word, 12, 4) << (4 * word)).sum(),
            _ => bits(0, 0, 16),
        };
        let (per_entry, step) = match self {
            Format::IQ3_XXS => (4, 0.25),
            Format::IQ3_S => (4, 1.0),
            _ => (8, 0.125),
        };
        let level = Codebook::of(self).level(entry, i % per_entry, flag as u8);
        f16::from_bits(unit as u16).to_f32() * step * (2 * scale + 1) as f32 * level
    }
}
