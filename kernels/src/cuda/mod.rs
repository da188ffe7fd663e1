//! The CUDA back end. The driver, NVRTC and cuBLAS are loaded at run time, so building needs no toolkit.
//!
//! [`gpus`] finds the cards. A [`Gpu`] holds what its models share: a context, and the kernels that it has compiled.
//! [`GpuWeights`] are one model's weights on it, and a [`backend`] is made over those. The back end turns each
//! operation into launches of the kernels in `kernels/`, and its `queue` replays a decode step's launches as a graph.

mod attention;
mod backend;
mod batch;
mod blas;
mod blocks;
mod check;
mod compiler;
mod compressed;
mod driver;
mod feed_forward;
mod gpu;
mod hyper_connection;
mod kv_cache;
mod matmul;
mod modules;
mod queue;
mod scratch;
mod staged;
mod state;
mod weights;

pub use backend::backend;
pub use check::CheckOutcome;
pub use compiler::compile_all;
pub use gpu::{Gpu, gpus};
pub use scratch::{FEW_ROWS, scratch_bytes, table_bytes_per_page};
pub use weights::{GpuWeights, weights_bytes};
