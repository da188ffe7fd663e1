//! A matmul's input, in the forms that its kernels read.

use super::blocks::padded;
use super::driver::{DeviceBuffer, DevicePtr, LaunchConfig};
use super::modules::Module;
use super::queue::{Queue, arguments, parameters};
use super::weights::NormParams;
use crate::error::Result;

parameters! {
    pub(super) struct RowSource {
        pub values: DevicePtr,
        pub ups: DevicePtr,
        pub norm: NormParams,
        pub cols: i32,
        pub stride: i32,
        pub activation: i32,
        pub limit: f32,
    }

    pub(super) struct StagedForms {
        floats: DevicePtr,
        codes: DevicePtr,
        runs: DevicePtr,
        pub halves: DevicePtr,
        pub factors: DevicePtr,
        cols: i64,
    }
}

/// Rows that are ready for matmuls.
#[derive(Clone, Copy)]
pub(super) struct StagedRows {
    pub forms: StagedForms,
    pub rows: usize,
    pub cols: usize,
    /// Whether they come from few enough tokens for the matrix-vector kernels.
    pub few: bool,
}

impl StagedRows {
    pub fn new(
        queue: &mut Queue,
        source: RowSource,
        rows: usize,
        few: bool,
        room: &DeviceBuffer,
    ) -> Result<StagedRows> {
        let (cols, width) = (source.cols as usize, padded(source.cols as usize));
        let (count, mut forms) = (rows * width, StagedForms { cols: width as i64, ..StagedForms::default() });
        if few {
            forms.floats = room.room::<u8>(5 * count + count / 2)?;
            (forms.codes, forms.runs) = (forms.floats.after::<f32>(count), forms.floats.after::<u8>(5 * count));
            queue.launch(Module::Rows, "stage_few", LaunchConfig::rows(rows, width, 4), arguments![source, forms])?;
        } else {
            forms.halves = room.room::<u16>(count + 2 * rows)?;
            forms.factors = forms.halves.after::<u16>(count);
            queue.launch(
                Module::Rows,
                "stage_many",
                LaunchConfig::whole_rows(rows, width),
                arguments![source, forms],
            )?;
        }
        Ok(StagedRows { forms, rows, cols, few })
    }
}
