//! A matmul's input, and the forms in which the tensor cores take it.

use super::blocks::padded;
use super::driver::{DeviceBuffer, DevicePtr, LaunchConfig};
use super::modules::Module;
use super::queue::{Queue, arguments, int, parameters};
use super::weights::NormParams;
use crate::Activation;
use crate::error::Result;

/// With no more rows than this, several blocks share each.
const SHARED_ROWS: usize = 32;

parameters! {
    pub(super) struct RowSource {
        pub values: DevicePtr,
        pub norm: NormParams,
        pub cols: i32,
        pub stride: i32,
    }

    pub(super) struct Gating {
        activation: i32,
        limit: f32,
    }

    pub(super) struct StagedForms {
        codes: DevicePtr,
        scales: DevicePtr,
        pub halves: DevicePtr,
        pub factors: DevicePtr,
        cols: i64,
    }
}

impl RowSource {
    /// Rows that follow each other, with no norm.
    pub fn plain(values: DevicePtr, cols: usize) -> RowSource {
        RowSource { values, norm: NormParams::default(), cols: int(cols), stride: int(cols) }
    }
}

impl Gating {
    pub const NONE: Gating = Gating { activation: 0, limit: 0.0 };

    pub fn has_gate(self) -> bool {
        (1..=4).contains(&self.activation)
    }
}

impl From<Activation> for Gating {
    fn from(activation: Activation) -> Gating {
        let (activation, limit) = match activation {
            Activation::Silu => (1, 0.0),
            Activation::Gelu => (2, 0.0),
            Activation::ClampedSilu => (3, 0.0),
            Activation::BoundedSilu(limit) => (4, limit),
            Activation::SquaredRelu => (5, 0.0),
            Activation::ErfGelu => (6, 0.0),
        };
        Gating { activation, limit }
    }
}

/// Which forms some matmuls need.
#[derive(Clone, Copy, Default)]
pub(super) struct WantedForms {
    pub bytes: bool,
    pub halves: bool,
}

/// Rows that are ready for the tensor cores.
#[derive(Clone, Copy)]
pub(super) struct StagedRows {
    pub forms: StagedForms,
    pub rows: usize,
    pub cols: usize,
}

impl StagedRows {
    /// With `gated`, the source has the gates of an MLP, and these are its `ups`.
    pub fn new(
        queue: &mut Queue,
        (source, rows): (RowSource, usize),
        gated: Option<(DevicePtr, Gating)>,
        wanted: WantedForms,
        room: &DeviceBuffer,
    ) -> Result<StagedRows> {
        let (cols, width) = (source.cols as usize, padded(source.cols as usize));
        let (count, mut forms) = (rows * width, StagedForms { cols: width as i64, ..StagedForms::default() });
        let start = room.room::<u8>(3 * count + count / 4 + 4 * rows)?;
        if wanted.bytes {
            (forms.codes, forms.scales) = (start.after::<u16>(count), start.after::<u8>(3 * count));
        }
        if wanted.halves {
            (forms.halves, forms.factors) = (start, start.after::<u8>(3 * count + count / 4));
        }
        let config = if rows <= SHARED_ROWS {
            LaunchConfig::rows(rows, width, 4)
        } else {
            LaunchConfig::whole_rows(rows, width)
        };
        let (ups, gating) = gated.unwrap_or_default();
        queue.launch(Module::Rows, "stage", config, arguments![source, ups, gating, forms])?;
        Ok(StagedRows { forms, rows, cols })
    }

    pub fn has(&self, wanted: WantedForms) -> bool {
        let has = |form: DevicePtr| form != DevicePtr::NULL;
        wanted.bytes <= has(self.forms.codes) && wanted.halves <= has(self.forms.halves)
    }
}
