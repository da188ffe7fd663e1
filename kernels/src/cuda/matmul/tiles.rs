//! Launching the matmul on the tensor cores.

use super::{MatmulTarget, in_runs};
use crate::Format;
use crate::cuda::driver::{DevicePtr, LaunchConfig};
use crate::cuda::modules::Module;
use crate::cuda::queue::{arguments, int, parameters};
use crate::cuda::scratch::TILE_SLOTS;
use crate::cuda::staged::StagedRows;
use crate::cuda::state::CudaState;
use crate::error::Result;

const TILE_ROWS: usize = 128;
/// With fewer columns than this, a block of a split would spend more on its sums than on its weights.
const LEAST_COLS: usize = 256;
/// One block adds up all the splits' sums.
const MOST_SPLITS: usize = 16;

parameters! {
    pub(in crate::cuda) struct TileSlots {
        pub order: DevicePtr,
        pub tiles: DevicePtr,
        pub count: i32,
        pub heads: i32,
        pub sharing: i32,
        /// With `tiles`, how many there may be.
        pub groups: i32,
        pub first_part: i32,
        pub end_part: i32,
    }
}

impl TileSlots {
    /// Those of a matmul with a plain matrix.
    pub fn each_row(x: StagedRows) -> TileSlots {
        TileSlots { count: int(x.rows), heads: 1, sharing: 1, end_part: i32::MAX, ..TileSlots::default() }
    }

    pub(super) fn is_plain(self) -> bool {
        self.tiles == DevicePtr::NULL && self.heads == 1
    }
}

impl CudaState {
    pub(in crate::cuda) fn multiply_tiles(
        &mut self,
        x: StagedRows,
        mut slots: TileSlots,
        format: Format,
        targets: &[MatmulTarget],
    ) -> Result<()> {
        if slots.tiles == DevicePtr::NULL {
            slots.groups = slots.heads * int(((slots.count / slots.heads) as usize).div_ceil(TILE_SLOTS));
        }
        let (targets, runs) = in_runs(targets, TILE_ROWS);
        let blocks = runs * slots.groups as usize;
        // Split-K, until each multiprocessor has its two blocks.
        let splits = (self.busy_blocks / 2 / blocks.max(1)).min(x.cols / LEAST_COLS).clamp(1, MOST_SPLITS);
        let sums =
            self.scratch.panel.room::<f32>(if splits > 1 { blocks * splits * TILE_ROWS * TILE_SLOTS } else { 0 })?;
        let (config, split) = (LaunchConfig::new([blocks, splits, 1], 256), [sums, self.scratch.counters.start]);
        self.queue.launch(Module::Matmul(format), "matmul_mma", config, arguments![targets, slots, x.forms, split])
    }
}
