//! The CUDA back end. The driver, NVRTC and cuBLAS are loaded at run time, so building needs no toolkit.
//!
//! [`gpus`] finds the cards. A [`Gpu`] holds what outlasts a back end: its context, the kernels that it has compiled
//! and the weights that a [`Manifest`] has put on it. The back end turns each operation into launches of the kernels
//! in `kernels/`, and its `queue` replays a decode step's launches as a graph.

mod attention;
mod backend;
mod batch;
mod blas;
mod check;
mod compiler;
mod compressed;
mod driver;
mod feed_forward;
mod gpu;
mod modules;
mod products;
mod queue;
mod scratch;
mod streams;
mod weights;

pub use check::Outcome;
pub use compiler::compile_all;
pub use gpu::{Gpu, gpus};
pub use scratch::{scratch_bytes, table_bytes_per_page};
pub use weights::Manifest;

type Result<T> = std::result::Result<T, crate::DeviceError>;

/// Returns a [`crate::DeviceError`] with a formatted message.
macro_rules! fail {
    ($($message:tt)*) => { return Err($crate::DeviceError(format!($($message)*))) };
}
use fail;

/// Batches of up to this many rows are bound by reading the weights. They use the matrix-vector kernels, and graphs.
pub const FEW_ROWS: usize = 8;

/// Rows are padded to whole units of 32 values.
fn padded(width: usize) -> usize {
    width.next_multiple_of(32)
}
