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
    /// The same, followed by its [`Remainders`].
    Q8Refined,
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

impl BlockQ8 {
    #[inline(always)]
    fn set(&mut self, values: &[f32; 32]) {
        self.step = round_to_bytes(values, &mut self.steps);
        let (half_sum, sum) = (sum(&self.steps[..16]), sum(&self.steps));
        (self.sum, self.half_sum) = (f32::from(sum) * self.step, f32::from(half_sum) * self.step);
        self.start = SHIFTER.to_bits().wrapping_add_signed(-128 * i32::from(sum));
    }
}

/// Where a row has more than its [`BlockQ8`]s: a bit for each, and a place for a second block with what rounding left
/// of it. The bits say which of those places are used.
#[derive(Clone, Copy)]
pub(super) struct Remainders {
    blocks: usize,
}

impl Remainders {
    pub const WORD_BLOCKS: usize = u32::BITS as usize;
    /// A block has a remainder if its step is so many times the geometric mean of its row's. In SmolLM2 that is
    /// about one in twenty, and they cause most of the error.
    const OUTLIER: f32 = 3.5;

    pub fn of(values: usize) -> Remainders {
        Remainders { blocks: values.div_ceil(32) }
    }

    pub fn words(self) -> usize {
        self.blocks.div_ceil(Self::WORD_BLOCKS)
    }

    fn row_bytes(self) -> usize {
        2 * self.blocks * size_of::<BlockQ8>() + self.words() * size_of::<u32>()
    }

    /// # Safety
    /// `row` is a whole one, and `word` is below [`Self::words`].
    #[inline(always)]
    pub unsafe fn marks(self, row: *const u8, word: usize) -> u32 {
        // SAFETY: the caller's.
        unsafe { row.cast::<BlockQ8>().add(self.blocks).cast::<u32>().add(word).read() }
    }

    #[inline(always)]
    pub fn block(self, row: *const u8, block: usize) -> *const BlockQ8 {
        row.wrapping_add(self.words() * size_of::<u32>()).cast::<BlockQ8>().wrapping_add(self.blocks + block)
    }

    #[inline(always)]
    fn write(self, blocks: &[BlockQ8], values: &[[f32; 32]], out: &mut [u8]) {
        let (marks, remainders) = out.split_at_mut(self.words() * size_of::<u32>());
        let (marks, remainders): (&mut [u32], &mut [BlockQ8]) =
            (bytemuck::cast_slice_mut(marks), bytemuck::cast_slice_mut(remainders));
        // A float's bits go as its logarithm does.
        let logarithms = || blocks.iter().map(|block| u64::from(block.step.to_bits())).filter(|bits| *bits > 0);
        let typical =
            f32::from_bits(logarithms().sum::<u64>().checked_div(logarithms().count() as u64).unwrap_or(0) as u32);
        marks.fill(0);
        for (nth, block) in blocks.iter().enumerate() {
            if block.step > Self::OUTLIER * typical {
                let mut left = values[nth];
                for (left, steps) in left.iter_mut().zip(block.steps) {
                    *left -= f32::from(steps) * block.step;
                }
                remainders[nth].set(&left);
                marks[nth / Self::WORD_BLOCKS] |= 1 << (nth % Self::WORD_BLOCKS);
            }
        }
    }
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
    pub const ALL: [InputForm; 5] =
        [InputForm::Floats, InputForm::Q8, InputForm::Q8Refined, InputForm::Q8K, InputForm::Q12];

    pub fn of<S: Simd>(weights: Format) -> InputForm {
        match weights {
            Format::F32 | Format::F16 | Format::BF16 => InputForm::Floats,
            Format::Q8_0 | Format::IQ4_NL | Format::IQ4_XS if !S::WIDE_BYTE_SUMS => InputForm::Q12,
            Format::Q8_0 => InputForm::Q8Refined,
            Format::IQ4_XS => InputForm::Q8,
            _ if weights.block_weights() == 256 => InputForm::Q8K,
            _ => InputForm::Q8,
        }
    }

    pub fn bytes_for(self, values: usize) -> usize {
        match self {
            InputForm::Floats => values * size_of::<f32>(),
            InputForm::Q8 => values.div_ceil(32) * size_of::<BlockQ8>(),
            InputForm::Q8Refined => Remainders::of(values).row_bytes(),
            InputForm::Q8K => values.div_ceil(256) * size_of::<BlockQ8K>(),
            InputForm::Q12 => values.div_ceil(32) * size_of::<BlockQ12>(),
        }
    }
}

pub(crate) struct StagedInput {
    bytes: Region<u8>,
    pub(super) form: InputForm,
    pub(super) cols: usize,
    row_bytes: usize,
}

impl StagedInput {
    pub fn new(bytes: usize, form: InputForm) -> Result<StagedInput, DeviceError> {
        Ok(StagedInput { bytes: Region::new(bytes)?, form, cols: 0, row_bytes: 0 })
    }

    pub fn form(&self) -> InputForm {
        self.form
    }

    pub fn reshape(&mut self, form: InputForm, cols: usize) {
        (self.form, self.cols, self.row_bytes) = (form, cols, form.bytes_for(cols));
    }

    /// The start of a whole row.
    #[inline(always)]
    pub(super) fn row(&self, row: u32) -> *const u8 {
        self.bytes.at(row as usize * self.row_bytes..(row as usize + 1) * self.row_bytes)
    }

    /// # Safety
    /// Nothing else reads or writes the row meanwhile.
    #[inline(always)]
    pub unsafe fn write(&self, row: usize, values: &[f32]) {
        // SAFETY: passed on to the caller.
        let out = unsafe { self.bytes.part(row * self.row_bytes..(row + 1) * self.row_bytes) };
        match self.form {
            InputForm::Floats => out.copy_from_slice(bytemuck::cast_slice(values)),
            InputForm::Q8 | InputForm::Q8Refined => {
                let (blocks, rest) = out.split_at_mut(InputForm::Q8.bytes_for(self.cols));
                let (blocks, values) = (bytemuck::cast_slice_mut::<_, BlockQ8>(blocks), values.as_chunks().0);
                for (block, values) in blocks.iter_mut().zip(values) {
                    block.set(values);
                }
                if self.form == InputForm::Q8Refined {
                    Remainders::of(self.cols).write(blocks, values, rest);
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
