//! A matmul's input, in the form that its weights are multiplied with.

use bytemuck::{Pod, Zeroable};

use crate::cpu::region::Region;
use crate::cpu::rowwise::{quantize, round_to_bytes};
use crate::cpu::simd::{SHIFTER, Simd};
use crate::{DeviceError, Format};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum InputForm {
    Floats,
    Q8,
    Q8K,
    Q12,
}

/// 32 activations as bytes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct BlockQ8 {
    pub steps: [i8; 32],
    pub step: f32,
    /// Of the rounded values, for the weights' min, and of the first 16 of them.
    pub sum: f32,
    pub half_sum: f32,
    /// What to start a sum of products from, with codes whose zero is 128. Read as a float, the sum is then the true
    /// one plus [`SHIFTER`], which saves converting it and taking off the codes' zero.
    pub start: u32,
}

/// 256 activations as bytes, for K-quants and the formats with codebooks.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct BlockQ8K {
    pub steps: [i8; 256],
    pub step: f32,
    /// The sums of each 32 steps and of each 16, for the weights' mins.
    pub group_sums: [i16; 8],
    pub half_sums: [i16; 16],
}

/// 32 activations as 12-bit numbers, for 8-bit weights on tiers whose byte products would overflow. Each four are in
/// the order 0, 2, 1, 3, to meet the weights' even bytes and then their odd ones.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct BlockQ12 {
    pub steps: [i16; 32],
    /// A 256th of the step, as the weights are multiplied in a word's high byte.
    pub step: f32,
}

impl InputForm {
    pub const ALL: [InputForm; 4] = [InputForm::Floats, InputForm::Q8, InputForm::Q8K, InputForm::Q12];

    pub fn of<S: Simd>(weights: Format) -> InputForm {
        match weights {
            Format::F32 | Format::F16 | Format::BF16 => InputForm::Floats,
            Format::Q8_0 | Format::IQ4_NL | Format::IQ4_XS if !S::WIDE_BYTE_SUMS => InputForm::Q12,
            Format::IQ4_XS => InputForm::Q8,
            _ if weights.block_weights() == 256 => InputForm::Q8K,
            _ => InputForm::Q8,
        }
    }

    pub fn bytes_for(self, values: usize) -> usize {
        match self {
            InputForm::Floats => values * size_of::<f32>(),
            InputForm::Q8 => values.div_ceil(32) * size_of::<BlockQ8>(),
            InputForm::Q8K => values.div_ceil(256) * size_of::<BlockQ8K>(),
            InputForm::Q12 => values.div_ceil(32) * size_of::<BlockQ12>(),
        }
    }
}

pub(crate) struct StagedInput {
    bytes: Region<u8>,
    pub form: InputForm,
    pub cols: usize,
}

impl StagedInput {
    pub fn new(bytes: usize, form: InputForm) -> Result<StagedInput, DeviceError> {
        Ok(StagedInput { bytes: Region::new(bytes)?, form, cols: 0 })
    }

    /// The start of a whole row.
    pub(super) fn row(&self, row: u32) -> *const u8 {
        let stride = self.form.bytes_for(self.cols);
        self.bytes.at(row as usize * stride..(row as usize + 1) * stride)
    }

    /// # Safety
    /// Nothing else reads or writes the row meanwhile.
    #[inline(always)]
    pub unsafe fn write(&self, row: usize, values: &[f32]) {
        let stride = self.form.bytes_for(self.cols);
        // SAFETY: passed on to the caller.
        let out = unsafe { self.bytes.part(row * stride..(row + 1) * stride) };
        match self.form {
            InputForm::Floats => out.copy_from_slice(bytemuck::cast_slice(values)),
            InputForm::Q8 => {
                for (out, values) in bytemuck::cast_slice_mut::<_, BlockQ8>(out).iter_mut().zip(values.as_chunks().0) {
                    out.step = round_to_bytes(values, &mut out.steps);
                    let (half_sum, sum) = (sum(&out.steps[..16]), sum(&out.steps));
                    (out.sum, out.half_sum) = (f32::from(sum) * out.step, f32::from(half_sum) * out.step);
                    out.start = SHIFTER.to_bits().wrapping_add_signed(-128 * i32::from(sum));
                }
            }
            InputForm::Q8K => {
                for (out, values) in bytemuck::cast_slice_mut::<_, BlockQ8K>(out).iter_mut().zip(values.as_chunks().0) {
                    out.step = round_to_bytes(values, &mut out.steps);
                    for (group, steps) in out.steps.as_chunks::<32>().0.iter().enumerate() {
                        let halves = [sum(&steps[..16]), sum(&steps[16..])];
                        out.half_sums[2 * group..][..2].copy_from_slice(&halves);
                        out.group_sums[group] = halves[0] + halves[1];
                    }
                }
            }
            InputForm::Q12 => {
                for (out, values) in bytemuck::cast_slice_mut::<_, BlockQ12>(out).iter_mut().zip(values.as_chunks().0) {
                    let (steps, step) = quantize::<32>(values, 2047.0);
                    for (out, [a, b, c, d]) in out.steps.as_chunks_mut().0.iter_mut().zip(steps.as_chunks().0) {
                        *out = [*a as i16, *c as i16, *b as i16, *d as i16];
                    }
                    out.step = step / 256.0;
                }
            }
        }
    }
}

#[inline(always)]
fn sum(steps: &[i8]) -> i16 {
    let mut sum = 0;
    for steps in steps {
        sum += i16::from(*steps);
    }
    sum
}
