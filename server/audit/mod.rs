//! Examines a server from outside, through its API or its log.
//!
//! An `endpoint` carries requests, and `discovery` reads what the server says of itself. `chat` asks it things.
//! `window` runs a `search` for the longest prompt that is served whole, by the server's own counts or else by
//! `recall`. `rope` compares its log-probabilities with candor's, and `log` reads its log. The `report` says what was
//! found, with the `advice` for that server.
//!
//! A false accusation is the worst result, so whatever is not clear is reported as unknown.

mod advice;
mod chat;
mod discovery;
mod endpoint;
mod log;
mod recall;
mod report;
mod rope;
mod search;
mod window;

pub(crate) use self::chat::ChatClient;
pub(crate) use self::discovery::Advertisement;
pub(crate) use self::endpoint::Endpoint;
pub(crate) use self::log::LogFindings;
pub(crate) use self::recall::grid;
pub(crate) use self::report::AuditReport;
pub(crate) use self::rope::{LocalModel, examine_rope};
pub(crate) use self::window::measure;

/// The error says why the audit cannot go on, and what to do about it.
pub(crate) type Result<T> = std::result::Result<T, String>;
