//! End-to-end tests, through the built binary.

mod harness;
