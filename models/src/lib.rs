//! Models.

pub mod gguf;
pub mod source;
pub mod tokenizer;

pub type Token = u32;
