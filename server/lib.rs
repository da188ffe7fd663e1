//! candor, a GGUF inference server that serves the context window it says it does.
//!
//! `cli` reads the flags, `device` measures the hardware, and `plan` turns that into a window. A request then flows one
//! way: `api` validates it, `chat` renders it and fits it to the window, `engine` generates tokens, and `output` reads
//! them as reasoning, text and tool calls. All along, the `allowance` counts its memory. The `audit` examines other
//! servers from outside, and a `supervisor` runs several models, each as such a server.

mod allowance;
mod api;
mod audit;
mod chat;
mod cli;
mod device;
mod engine;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod log_sink;
mod output;
mod plan;
mod signals;
mod supervisor;
mod terminal;

pub use cli::run;
