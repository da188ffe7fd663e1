//! HTTP. The folders are the stages of a request, and each uses only those before it.
//!
//! | Stage | Does |
//! |---|---|
//! | `connection` | Accepts connections, within their memory, and hands their requests to a router. |
//! | `access` | Decides who gets in. Like `error`, it works before a model has loaded. |
//! | `request` | Reads a body into the one `Request`, with the fields that dialects share. |
//! | `served` | Holds the model, its templates and its `metrics`. |
//! | `prompt` | Renders, tokenizes and fits a request, and reports what that cost it. |
//! | `reply` | Merges the engine's events into one stream of parts, and carries them to the client. |
//! | `service` | Takes a request through those stages, within the queue and the memory for requests. |
//! | `dialects` | Each API's routes and shapes. They hold no policy, so the promises are kept in one place. |
//! | `proxy` | A supervisor's routes, in place of the stages from `request` on. |
//! | `server` | Puts all that together at an `address`, for a `life` that ends on a signal or a fault. |

mod access;
mod address;
mod connection;
mod dialects;
mod error;
mod life;
mod metrics;
mod prompt;
mod proxy;
mod reply;
mod request;
mod served;
mod server;
mod service;

pub(crate) use served::{LoadedModel, PlannedModel, WeightsSummary};
pub(crate) use server::{ApiArgs, serve, serve_as_child, supervise};
