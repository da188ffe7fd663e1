//! A product's input, in the form that its weights are multiplied with.

use bytemuck::{Pod, Zeroable};

use crate::cpu::region::Region;
use crate::cpu::rowwise::quantize;
use crate::cpu::simd::Simd;
use crate::{DeviceError, Format};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    Floats,
    Bytes,
    Words,
}

/// 32 activations as bytes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Bytes {
    pub steps: [i8; 32],
    pub step: f32,
    /// The sums of the first sixteen values, of the last sixteen, and of all, for the weights' minimums.
    pub sums: [f32; 3],
}

/// 32 activations as 12-bit numbers, for 8-bit weights on tiers whose byte products would overflow. Each four are in
/// the order 0, 2, 1, 3, to meet the weights' even bytes and then their odd ones.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Words {
    pub steps: [i16; 32],
    /// A 256th of the step, as the weights are multiplied in a word's high byte.
    pub step: f32,
}

impl Form {
    pub const ALL: [Form; 3] = [Form::Floats, Form::Bytes, Form::Words];

    pub fn of<S: Simd>(weights: Format) -> Form {
        match weights {
            Format::F32 | Format::F16 | Format::BF16 => Form::Floats,
            Format::Q8_0 | Format::IQ4_NL | Format::IQ4_XS if !S::WIDE_BYTE_SUMS => Form::Words,
            _ => Form::Bytes,
        }
    }

    pub fn bytes_for(self, values: usize) -> usize {
        match self {
            Form::Floats => values * size_of::<f32>(),
            Form::Bytes => values.div_ceil(32) * size_of::<Bytes>(),
            Form::Words => values.div_ceil(32) * size_of::<Words>(),
        }
    }
}

pub(crate) struct Staged {
    bytes: Region<u8>,
    pub form: Form,
    pub cols: usize,
}

impl Staged {
    pub fn new(bytes: usize, form: Form) -> Result<Staged, DeviceError> {
        Ok(Staged { bytes: Region::new(bytes)?, form, cols: 0 })
    }

    /// The start of a whole row.
    pub(super) fn row(&self, row: u32) -> *const u8 {
        let stride = self.form.bytes_for(self.cols);
        self.bytes.at(row as usize * stride..(row as usize + 1) * stride)
    }

    /// Writes values to a row from column `start`. Unless they stay floats, both are multiples of 32.
    ///
    /// # Safety
    /// Nothing else reads or writes those columns of the row meanwhile.
    #[inline(always)]
    pub unsafe fn write(&self, row: usize, start: usize, values: &[f32]) {
        let at = row * self.form.bytes_for(self.cols) + self.form.bytes_for(start);
        // SAFETY: passed on to the caller.
        let out = unsafe { self.bytes.part(at..at + self.form.bytes_for(values.len())) };
        match self.form {
            Form::Floats => out.copy_from_slice(bytemuck::cast_slice(values)),
            Form::Bytes => {
                for (out, values) in bytemuck::cast_slice_mut::<_, Bytes>(out).iter_mut().zip(values.as_chunks().0) {
                    let (steps, step) = quantize(values, 127.0);
                    let (mut first, mut second) = (0i32, 0i32);
                    for i in 0..16 {
                        (first, second) = (first.wrapping_add(steps[i]), second.wrapping_add(steps[i + 16]));
                    }
                    for (out, steps) in out.steps.iter_mut().zip(steps) {
                        *out = steps as i8;
                    }
                    (out.step, out.sums) =
                        (step, [first as f32 * step, second as f32 * step, (first as f32 + second as f32) * step]);
                }
            }
            Form::Words => {
                for (out, values) in bytemuck::cast_slice_mut::<_, Words>(out).iter_mut().zip(values.as_chunks().0) {
                    let (steps, step) = quantize(values, 2047.0);
                    for (out, [a, b, c, d]) in out.steps.as_chunks_mut().0.iter_mut().zip(steps.as_chunks().0) {
                        *out = [*a as i16, *c as i16, *b as i16, *d as i16];
                    }
                    out.step = step / 256.0;
                }
            }
        }
    }
}
