//! Launching the matrix-vector kernels, which normalize and round their input by themselves.

use super::{Projection, in_runs};
use crate::cuda::blocks::padded;
use crate::cuda::driver::{DevicePtr, LaunchConfig};
use crate::cuda::modules::Module;
use crate::cuda::queue::{arguments, parameters};
use crate::cuda::staged::{Gating, RowSource};
use crate::cuda::state::CudaState;
use crate::error::Result;
use crate::{Format, Linear};

const THREADS: usize = 512;

parameters! {
    pub(in crate::cuda) struct VectorSlots {
        pub parts: DevicePtr,
        /// If these are set, each token's slots are added up with them.
        pub weights: DevicePtr,
        pub heads: i32,
        pub used: i32,
        /// If this has a gate, two projections are a gate and its up, and only the first is written.
        pub gating: Gating,
        pub runs: i64,
    }
}

impl VectorSlots {
    /// Those of a matmul with a plain matrix.
    pub const PLAIN: VectorSlots = VectorSlots {
        parts: DevicePtr::NULL,
        weights: DevicePtr::NULL,
        heads: 1,
        used: 1,
        gating: Gating::NONE,
        runs: 0,
    };
}

/// A float for each warp, and then the input: floats, or 16 bytes with two floats.
fn shared_bytes(source: RowSource, joined: usize, format: Format) -> usize {
    let values = joined * padded(source.cols as usize);
    4 * (THREADS / 32) + if format.block_weights() == 1 { 4 * values } else { values / 16 * 24 }
}

impl CudaState {
    /// Whether the kernels can take `joined` rows of this source at once.
    pub(in crate::cuda) fn fits_vector(&self, source: RowSource, joined: usize, linear: &Linear) -> bool {
        let most = self.weights.gpu().context().properties.shared_bytes;
        [0, source.cols].contains(&source.norm.len) && shared_bytes(source, joined, linear.weight.format()) <= most
    }

    /// The projections share a launch, and none writes to the source. Where slots are added up, `rows` counts tokens.
    pub(in crate::cuda) fn multiply_vectors(
        &mut self,
        (source, rows): (RowSource, usize),
        slots: VectorSlots,
        projections: &[Projection],
    ) -> Result<()> {
        let (matrix, used) = (&projections[0].0.weight, slots.used as usize);
        let (targets, pairs) = in_runs(&self.targets(projections, source.cols as usize)?[..projections.len()], 2);
        let runs = if slots.gating.has_gate() { matrix.rows() } else { pairs };
        let (name, joined, tasks) = match slots.weights {
            DevicePtr::NULL => ("matmul_vec", 1, runs * used),
            _ => ("matmul_combine", used, runs),
        };
        // A block takes a whole multiprocessor.
        let blocks = (self.busy_blocks / 4 / rows.max(1)).clamp(1, tasks.max(1));
        let config =
            LaunchConfig::new([blocks, rows, 1], THREADS).sharing(shared_bytes(source, joined, matrix.format()));
        let slots = VectorSlots { runs: runs as i64, ..slots };
        self.queue.launch(Module::Matmul(matrix.format()), name, config, arguments![targets, slots, source])
    }
}
