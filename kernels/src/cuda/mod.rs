//! The CUDA back end. It needs only NVIDIA's driver, which is loaded at run time: the kernels are in the binary, as PTX.
//!
//! [`gpus`] finds the cards. A [`Gpu`] holds what its models share: a context, and the kernels that it has loaded.
//! [`GpuWeights`] are one model's weights on it, and a [`backend`] is made over those, with any [`HostExperts`] that
//! found no room there. The back end turns each operation into launches of the kernels in `kernels/`, and its `queue`
//! replays a decode step's launches as a graph.

mod attention;
mod backend;
mod batch;
mod blas;
mod blocks;
mod check;
mod compressed;
mod discovery;
mod drafts;
mod driver;
mod elementwise;
mod feed_forward;
mod gpu;
mod host_experts;
mod hyper_connection;
mod kv_cache;
mod matmul;
mod modules;
mod queue;
mod recurrent;
mod scratch;
mod staged;
mod state;
mod weights;

pub use backend::backend;
pub use check::CheckOutcome;
pub use discovery::{NoGpu, gpus};
pub use gpu::Gpu;
pub use host_experts::{HostExperts, host_experts_layout, streaming_bytes, streaming_rows};
pub use scratch::{FEW_ROWS, scratch_bytes, table_bytes_per_page};
pub use weights::{GpuWeights, weights_bytes};
