//! candor, a GGUF inference server that serves the context window it says it does.
//!
//! `cli` reads the flags, `device` measures the hardware, and `plan` turns that into a window. A request then flows one
//! way: `api` validates it, `chat` renders it and fits it to the window, `engine` generates tokens, and `output` reads
//! them as reasoning, text and tool calls.

mod api;
mod chat;
mod cli;
mod device;
mod engine;
mod output;
mod plan;

pub use cli::run;
