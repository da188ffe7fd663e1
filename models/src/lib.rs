//! From a model's name to its logits or its embeddings.
//!
//! [`source`] turns a name into a file, which [`gguf`] maps. From that file come a [`tokenizer::Tokenizer`] and a
//! [`Spec`], which describes every layer and what it costs without touching a weight. A [`PipelineStage`] is what
//! some of its layers need of a device, and a [`Model`] is a spec with a [`LoadedStage`] for each device.

mod agreement;
mod arch;
mod decoder;
mod draft;
mod error;
mod explain;
pub mod gguf;
mod keys;
mod model;
mod reader;
mod rope;
pub mod source;
mod spec;
mod stage;
pub mod tokenizer;

pub use agreement::{Agreement, compare_with_config};
pub use arch::architectures;
pub use draft::{has_prediction_layer, is_only_prediction_layer};
pub use error::ModelError;
pub use explain::explain_rope;
pub use model::{DraftModel, LoadedStage, Model};
pub use rope::{RopeOverrides, RopeReport, RopeScaling, mscale};
pub use spec::{CacheGroup, Embedder, PagePolicy, Pooling, Spec};
pub use stage::PipelineStage;

pub type Token = u32;
