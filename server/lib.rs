//! candor, a GGUF inference server that serves the context window it says it does.
//!
//! `cli` reads the flags, `device` measures the hardware, and `plan` turns that into a window. A request then flows one
//! way: `api` validates it, `chat` renders it and fits it to the window, and `engine` answers with a stream of events.

mod api;
mod chat;
mod cli;
mod device;
mod engine;
mod output;
mod plan;

pub use cli::run;
