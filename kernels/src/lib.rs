//! The arithmetic of a decoder.
//!
//! A model is described with [`Matrix`] and [`Vector`] views of its file, gathered into [`Linear`], [`Attention`],
//! [`KvCache`], [`Scan`] and [`Mlp`]. A [`Backend`] applies those to a batch of [`Chunk`]s. [`cpu`] makes a
//! back end for one [`Tier`] of vector instructions, and [`cuda`] one for a GPU; [`Reference`] is the slow one that they
//! are tested against. A [`Recorder`] computes nothing: it notes the [`BackendNeeds`] that the others are made from.

mod backend;
mod batch;
mod codebook;
pub mod cpu;
pub mod cuda;
mod drafts;
mod error;
mod flat_batch;
mod format;
mod hyper_connection;
mod kv_cache;
mod kv_type;
mod layers;
mod layout;
mod recorder;
mod recurrent;
mod reference;
mod routing;
mod synth;
mod weights;

pub use backend::{Backend, Buffer, Factor, Input, Output};
pub use batch::{Chunk, Limits, PAGE_TOKENS, PageId};
pub use cpu::{ThreadPool, Tier, default_threads};
pub use drafts::DraftInput;
pub use error::DeviceError;
pub use format::Format;
pub use hyper_connection::{HcWeights, MAX_HC_MULT};
pub use kv_cache::{CacheId, CompressedKv, Compressor, Indexer, KvCache};
pub use kv_type::{KvFormat, KvType};
pub use layers::{
    Activation, Attention, GateActivation, LayerNorm, Linear, Mlp, RmsNorm, Rope, RopeStyle, Temperature,
};
pub use layout::{Allocation, BackendLayout};
pub use recorder::{BackendNeeds, Recorder};
pub use recurrent::{CausalConv, MAX_CONV_KERNEL, RecurrentState, Scan, ScanRule, StateSlot};
pub use reference::Reference;
pub use routing::{ExpertGroups, ExpertPick, Router, Routing, Scoring};
pub use synth::SynthRng;
pub use weights::{Matrix, Vector, WeightSet};
