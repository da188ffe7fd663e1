//! End-to-end tests, through the built binary.

mod bench;
mod convert;
mod engine;
mod harness;
mod hub;
mod inspect;
mod openai;
mod overflow;
mod plan;
mod templates;
mod tokenize;
