//! Quantizing to Q8_0. A block is an f16 scale, its largest magnitude over 127, and 32 values in units of that scale.

use candor_kernels::Format;
use half::f16;

const BLOCK: usize = Format::Q8_0.block_weights();

/// Appends the blocks for `values`, which must fill whole ones.
pub(super) fn quantize(values: &[f32], out: &mut Vec<u8>) {
    for block in values.as_chunks::<BLOCK>().0 {
        let scale = block.iter().fold(0f32, |largest, value| largest.max(value.abs())) / 127.0;
        // As in ggml, values are multiplied by the inverse of the scale before that is rounded to f16.
        let inverse = if scale == 0.0 { 0.0 } else { scale.recip() };
        out.extend(f16::from_f32(scale).to_le_bytes());
        out.extend(block.map(|value| (value * inverse).round() as i8 as u8));
    }
}
