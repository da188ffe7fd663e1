//! End-to-end tests, through the built binary.

mod harness;
mod convert;
mod hub;
mod inspect;
mod tokenize;
