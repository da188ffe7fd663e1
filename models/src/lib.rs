//! Models.

pub mod gguf;
