//! The arithmetic of a decoder.
//!
//! A model is described with [`Matrix`] and [`Vector`] views of its file, gathered into [`Linear`],
//! [`Attention`] and [`FeedForward`]. A [`Backend`] applies those to a batch of [`Chunk`]s. [`cpu`] makes a
//! back end for one [`Tier`] of vector instructions, and [`cuda`] one for a GPU; [`Reference`] is the slow one that they
//! are tested against.

mod backend;
mod batch;
mod compression;
pub mod cpu;
pub mod cuda;
mod format;
mod layers;
mod noise;
mod reference;
mod routing;
mod streams;
mod weights;

pub use backend::{Allocation, Backend, Buffer, DeviceError, Input, Layout, Output};
pub use batch::{Chunk, KvType, Limits, PAGE_TOKENS, PageId};
pub use compression::{Compression, Indexer, Pooling};
pub use cpu::{Tier, default_threads};
pub use format::Format;
pub use layers::{Activation, Attention, Experts, FeedForward, Gated, Linear, Norm, Pairing, Rope, Temperature};
pub use noise::Noise;
pub use reference::Reference;
pub use routing::{Groups, Routing, Scoring};
pub use streams::{Gating, MOST_STREAMS};
pub use weights::{Matrix, Vector};
