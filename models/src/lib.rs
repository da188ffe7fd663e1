//! From a model's name to its logits.
//!
//! [`source`] turns a name into a file, which [`gguf`] maps. From that file come a [`tokenizer::Tokenizer`] and a
//! [`Spec`], which describes every layer and what it costs without touching a weight. [`Model`] is a spec with its
//! layers placed on devices.

mod arch;
mod decoder;
mod error;
mod explain;
pub mod gguf;
mod keys;
mod model;
mod rope;
mod share;
pub mod source;
mod spec;
pub mod tokenizer;

pub use arch::architectures;
pub use error::ModelError;
pub use explain::explain_rope;
pub use model::{Device, Model, Setup};
pub use rope::{RopeOverrides, RopeReport, RopeScaling};
pub use share::Share;
pub use spec::{CacheGroup, Paging, Spec};

pub type Token = u32;
