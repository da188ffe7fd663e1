//! Ollama's dialect: its routes, and the lines that chat and generate both answer in.

mod embed;
pub(super) mod models;
mod read;

use std::sync::Arc;

use axum::extract::State;
use axum::http::Uri;
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use axum::{Json, Router};
use candor_models::Token;
use futures_util::stream;
use serde::Serialize;
use serde_json::{Value, json};

use crate::api::error::{ApiError, ErrorFormat};
use crate::api::prompt;
use crate::api::reply::wire::{self, merged};
use crate::api::reply::{Part, Reply, logprobs, off_thread};
use crate::api::request::{Naming, Request};
use crate::api::served::{Profile, ServedModel};
use crate::api::service::{Service, Upload};
use crate::output::{Call, Delta};

/// Clients turn features on by Ollama's version, so this is the one whose API is followed here.
const API_VERSION: &str = "0.32.0";

const MANAGEMENT: [&str; 6] = ["pull", "push", "create", "copy", "delete", "blobs/{digest}"];

pub(super) fn routes() -> Router<Arc<Service>> {
    let list = |entry: fn(Profile) -> Value| {
        get(async move |State(service): State<Arc<Service>>| Json(json!({"models": [entry(service.profile())]})))
    };
    let why = "candor serves the one model that it was started with. Manage models with Ollama itself, and start \
               candor with --model ollama:NAME";
    server_routes(why)
        .route("/api/chat", post(|service, upload| complete(service, Endpoint::Chat, upload)))
        .route("/api/generate", post(|service, upload| complete(service, Endpoint::Generate, upload)))
        .route("/api/tags", list(models::listed))
        .route("/api/ps", list(models::running))
        .route("/api/show", post(async |State(service): State<Arc<Service>>| Json(models::shown(service.profile()))))
        .route("/api/embed", post(embed::many))
        .route("/api/embeddings", post(embed::one))
}

/// Those that are about no model. `why` is told to whoever would manage models.
pub(in crate::api) fn server_routes<S: Clone + Send + Sync + 'static>(why: &'static str) -> Router<S> {
    let not_served = async move |uri: Uri| ApiError::NotServed(uri.path().to_owned(), why);
    let version = Json(json!({"version": API_VERSION, "candor": env!("CARGO_PKG_VERSION")}));
    let routes = Router::new().route("/api/version", get(version));
    MANAGEMENT.into_iter().fold(routes, |routes, name| routes.route(&format!("/api/{name}"), any(not_served)))
}

#[derive(Clone, Copy)]
enum Endpoint {
    Chat,
    Generate,
}

impl Endpoint {
    fn naming(self) -> Naming {
        let (prefix, chat_field, chat_advice) = match self {
            Endpoint::Chat => (
                "chatcmpl-",
                "messages",
                "Shorten the chat, or set truncate to true to have its oldest messages dropped.",
            ),
            Endpoint::Generate => {
                ("cmpl-", "prompt", "Shorten the prompt, or what goes before it in system and context.")
            }
        };
        Naming { chat_field, chat_advice, ..Naming::new(prefix) }
    }
}

async fn complete(State(service): State<Arc<Service>>, route: Endpoint, upload: Upload) -> Result<Response, ApiError> {
    let read = match route {
        Endpoint::Chat => read::chat,
        Endpoint::Generate => read::generate,
    };
    let ((input, options), admission) = service.admit(upload, move |model, fields| read(fields, model)).await?;
    let Some(input) = input else {
        prompt::window_not_granted(&service.model, options.window);
        // A request with nothing in it asks for the model to be loaded, which it always is.
        let mut line = opening(&service.model, route, &Part::default());
        (line["done"], line["done_reason"]) = (json!(true), json!("load"));
        return Ok(Json(line).into_response());
    };
    let reply = service.submit(Request { input, options }, route.naming(), admission).await?;
    let headers = reply.report.headers();
    let mut writer = OllamaWriter { reply, route, history: Vec::new() };
    if writer.reply.options.stream {
        let lines = stream::unfold(Some(writer), async |writer| {
            let mut writer = writer?;
            match writer.reply.next().await {
                Ok(part) => Some((writer.line(&part?), Some(writer))),
                Err(error) => Some((wire::encode(ErrorFormat::Ollama.body(&error)), None)),
            }
        });
        return Ok((headers, wire::lines(lines)).into_response());
    }
    let parts = writer.reply.whole().await?;
    let body = off_thread(move || {
        let json = writer.line(&parts[0]);
        Ok(writer.reply.into_body(json))
    });
    Ok((headers, wire::JSON, body.await?).into_response())
}

/// A reply on its way out. It has one choice.
struct OllamaWriter {
    reply: Reply,
    route: Endpoint,
    /// The tokens so far, which generate gives back for the next turn to continue from.
    history: Vec<Token>,
}

#[derive(Serialize)]
struct Line<'a, L> {
    #[serde(flatten)]
    fields: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<L>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    context: &'a [Token],
}

impl OllamaWriter {
    fn line(&mut self, part: &Part) -> Vec<u8> {
        self.history.extend(part.prompt_ids.iter().chain(&part.token_ids));
        let mut fields = opening(&self.reply.model, self.route, part);
        let mut set = |(name, value): (&str, Value)| fields[name] = value;
        if let Some(timings) = part.timings {
            set(("id", json!(self.reply.ticket.id)));
            set(("done_reason", json!(part.finish_reason())));
            let figures = [
                ("total_duration", self.reply.ticket.arrived.elapsed().as_nanos() as u64),
                ("load_duration", 0),
                ("prompt_eval_count", timings.prompt_tokens() as u64),
                ("prompt_eval_cached_count", timings.cached as u64),
                ("prompt_eval_duration", timings.prompt.time.as_nanos() as u64),
                ("eval_count", timings.reply.tokens as u64),
                ("eval_duration", timings.reply.time.as_nanos() as u64),
            ];
            figures.into_iter().for_each(|(name, figure)| set((name, figure.into())));
        }
        if part.opens_choice || part.finish.is_some() {
            self.reply.report.renamed().into_iter().for_each(set);
        }
        let tokenizer = &self.reply.model.tokenizer;
        wire::encode(Line {
            fields,
            logprobs: (!part.scores.is_empty()).then(|| logprobs::list(&part.scores, tokenizer, false)),
            context: if part.finish.is_some() { &self.history } else { &[] },
        })
    }
}

/// The fields that every line has.
fn opening(model: &ServedModel, route: Endpoint, part: &Part) -> Value {
    let Delta { reasoning, text, calls, .. } = &part.delta;
    let mut delta = match route {
        Endpoint::Chat => json!({"role": "assistant", "content": text}),
        Endpoint::Generate => json!({"response": text}),
    };
    if !reasoning.is_empty() {
        delta["thinking"] = json!(reasoning);
    }
    if !calls.is_empty() {
        let call = |(index, call): (usize, &Call)| {
            let function = json!({"index": index, "name": call.name, "arguments": call.input()});
            json!({"id": call.id, "function": function})
        };
        delta["tool_calls"] = (part.earlier_calls..).zip(calls).map(call).collect();
    }
    let delta = if matches!(route, Endpoint::Chat) { json!({"message": delta}) } else { delta };
    let now = jiff::Timestamp::now().to_string();
    merged(json!({"model": model.name, "created_at": now, "done": part.finish.is_some()}), delta)
}
