//! What a supervisor and its child say to each other: one line of JSON on the child's standard input, and one on its output.
//!
//! Flags and the secret go this way because a command line is for anyone to see. A child that serves ends when its input closes.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::device::Readings;
use crate::plan::Claim;

/// The hidden command that a child runs.
pub(crate) const CHILD_COMMAND: &str = "child";
/// A child answers only requests that have its secret here.
pub(crate) const SECRET_HEADER: &str = "x-candor-supervisor";

/// The flags are those of `serve`.
#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    Measure,
    Describe { flags: Vec<String>, readings: Readings },
    Fetch { flags: Vec<String>, readings: Readings },
    Serve { flags: Vec<String>, readings: Option<Readings>, secret: String },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Outcome {
    Measured(Readings),
    Described(Description),
    Fetched,
    Serving { description: Description, port: u16 },
    Failed(Failure),
}

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Failure {
    pub message: String,
    /// Whether new readings might cure it.
    pub lacks_memory: bool,
}

impl Failure {
    pub(crate) fn new(message: impl ToString) -> Failure {
        Failure { message: message.to_string(), lacks_memory: false }
    }
}

/// A model's claims on memory, and what the routes that tell of it answer.
#[derive(Serialize, Deserialize)]
pub(crate) struct Description {
    pub claims: Vec<Claim>,
    /// `/v1/context`.
    pub plan: Value,
    /// Its entries in `/v1/models`, `/api/tags` and `/api/ps`.
    pub openai: Value,
    pub tags: Value,
    pub running: Value,
    /// `/api/show`.
    pub shown: Value,
}
