//! End-to-end tests, through the built binary.

mod convert;
mod harness;
mod hub;
mod inspect;
mod openai;
mod overflow;
mod templates;
mod tokenize;
