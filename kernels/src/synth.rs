//! Synthetic weights in any format, for checks and benchmarks.

use half::{bf16, f16};

use crate::{Format, Matrix};

/// A seeded random number generator (SplitMix64).
pub struct SynthRng(pub u64);

impl SynthRng {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// Uniform, with mean 0 and variance 1.
    pub fn value(&mut self) -> f32 {
        self.next() as i32 as f32 / i32::MAX as f32 * 3f32.sqrt()
    }

    pub fn values(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.value()).collect()
    }

    /// Blocks in which every code and packed scale is random, and weights are about `size` in magnitude.
    pub fn blocks(&mut self, format: Format, weights: usize, size: f32) -> Vec<u8> {
        // Where a block's f16 units are, each with the typical magnitude of what it multiplies.
        let units: &[(usize, f32)] = match format {
            Format::F32 | Format::F16 | Format::BF16 | Format::MXFP4 | Format::NVFP4 | Format::IQ1_M => &[],
            Format::Q8_0 | Format::IQ4_NL => &[(0, 70.0)],
            Format::Q4_0 => &[(0, 5.0)],
            Format::Q5_0 => &[(0, 9.0)],
            Format::Q4_1 => &[(0, 12.0), (2, 1.5)],
            Format::Q5_1 => &[(0, 25.0), (2, 1.5)],
            Format::Q2_K => &[(80, 23.0), (82, 12.0)],
            Format::Q3_K => &[(108, 43.0)],
            Format::Q4_K => &[(0, 450.0), (2, 52.0)],
            Format::Q5_K => &[(0, 930.0), (2, 52.0)],
            Format::Q6_K => &[(208, 1370.0)],
            Format::IQ4_XS => &[(0, 1250.0)],
            Format::IQ1_S => &[(0, 7.0)],
            Format::IQ2_XXS | Format::IQ2_XS | Format::IQ2_S => &[(0, 52.0)],
            Format::IQ3_XXS | Format::IQ3_S => &[(0, 145.0)],
        };
        let mut bytes = vec![0; format.bytes_for(weights)];
        for block in bytes.chunks_mut(format.block_bytes()) {
            block.chunks_mut(8).for_each(|eight| eight.copy_from_slice(&self.next().to_le_bytes()[..eight.len()]));
            for (at, typical) in units {
                block[*at..at + 2].copy_from_slice(&f16::from_f32(self.value() * size / typical).to_le_bytes());
            }
            match format {
                Format::F32 => block.copy_from_slice(&(self.value() * size).to_le_bytes()),
                Format::F16 => block.copy_from_slice(&f16::from_f32(self.value() * size).to_le_bytes()),
                Format::BF16 => block.copy_from_slice(&bf16::from_f32(self.value() * size).to_le_bytes()),
                Format::MXFP4 => block[0] = (125.5 + size.log2() + self.value()) as u8,
                Format::NVFP4 => block[..4]
                    .fill_with(|| (f16::from_f32((0.4 + 0.15 * self.value()) * size / 256.0).to_bits() >> 7) as u8),
                Format::IQ1_M => {
                    let unit = f16::from_f32(self.value() * size / 7.0).to_bits();
                    for (word, high) in block[49..].iter_mut().step_by(2).enumerate() {
                        *high = *high & 15 | ((unit >> (4 * word)) as u8) << 4;
                    }
                }
                _ => {}
            }
        }
        bytes
    }

    /// A matrix that keeps the size of what it multiplies.
    pub fn matrix(&mut self, format: Format, shape @ [parts, rows, cols]: [usize; 3]) -> Matrix {
        Matrix::new(format, shape, self.blocks(format, parts * rows * cols, (cols as f32).powf(-0.5)).into())
    }
}
