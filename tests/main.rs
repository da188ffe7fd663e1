//! End-to-end tests, through the built binary.

mod convert;
mod harness;
mod hub;
mod inspect;
mod tokenize;
