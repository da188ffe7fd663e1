//! How rows are cut up on a device.

use crate::{Format, Matrix};

/// Rows are padded to whole units of 32 values.
pub(super) fn padded(width: usize) -> usize {
    width.next_multiple_of(32)
}

/// A format's blocks as the device holds them. `formats.cuh` gives the reason.
#[derive(Clone, Copy)]
pub(super) struct DeviceBlocks {
    pub weights: usize,
    pub body: usize,
    pub rest: usize,
    /// Where the body starts in a block of the file.
    pub body_at: usize,
}

impl DeviceBlocks {
    pub fn of(format: Format) -> DeviceBlocks {
        let weights = format.block_weights().max(32);
        let (bytes, rest) = (format.bytes_for(weights), format.bytes_for(weights) % 16);
        let body_at = match format {
            Format::Q2_K | Format::Q3_K | Format::Q6_K | Format::IQ1_M => 0,
            Format::IQ2_XS | Format::IQ3_S => 2,
            _ => rest,
        };
        DeviceBlocks { weights, body: bytes - rest, rest, body_at }
    }

    pub fn per_row(self, matrix: &Matrix) -> usize {
        matrix.cols().div_ceil(self.weights)
    }
}
