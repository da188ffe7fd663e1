//! Ollama's dialect: its routes, its error shape, and the lines that chat and generate both answer in.

mod models;
mod read;

use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::State;
use axum::http::Uri;
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use axum::{Json, Router};
use candor_models::Token;
use futures_util::stream;
use serde::Serialize;
use serde_json::{Value, json};

use super::error::{ApiError, Overflow};
use super::openai::{finish_reason, logprobs};
use super::reply::{Part, Reply};
use super::wire::{self, merged};
use super::{Service, off_thread};
use crate::chat::{Call, Said};

/// Clients turn features on by Ollama's version, so this is the one whose API is followed here.
const API_VERSION: &str = "0.32.0";

const MANAGEMENT: [&str; 6] = ["pull", "push", "create", "copy", "delete", "blobs/{digest}"];

pub(super) fn routes() -> Router<Arc<Service>> {
    let not_served = |why| any(async move |uri: Uri| Failure(ApiError::NotServed(uri.path().to_owned(), why)));
    let routes = Router::new()
        .route("/api/chat", post(|service, body| complete(service, Route::Chat, body)))
        .route("/api/generate", post(|service, body| complete(service, Route::Generate, body)))
        .route("/api/tags", get(models::tags))
        .route("/api/ps", get(models::running))
        .route("/api/show", post(models::show))
        .route("/api/version", get(Json(json!({"version": API_VERSION, "candor": env!("CARGO_PKG_VERSION")}))))
        .route("/api/embed", not_served("candor only generates text"))
        .route("/api/embeddings", not_served("candor only generates text"));
    let why = "candor serves the one model that it was started with. Manage models with Ollama itself, and start \
               candor with --model ollama:NAME";
    MANAGEMENT.into_iter().fold(routes, |routes, name| routes.route(&format!("/api/{name}"), not_served(why)))
}

#[derive(Clone, Copy)]
enum Route {
    Chat,
    Generate,
}

async fn complete(State(service): State<Arc<Service>>, route: Route, body: Body) -> Result<Response, Failure> {
    let read = match route {
        Route::Chat => read::chat,
        Route::Generate => read::generate,
    };
    let (request, admission) =
        service.admit(body, move |service, fields| read(fields, &service.defaults.options)).await?;
    let Some(request) = request else {
        // A request with nothing in it asks for the model to be loaded, which it always is.
        let mut line = opening(&service, route, &Part::default());
        (line["done"], line["done_reason"]) = (json!(true), json!("load"));
        return Ok(Json(line).into_response());
    };
    let arrived = admission.arrived;
    let reply = service.submit(request, admission).await?;
    let headers = reply.report.headers();
    let mut answer = Answer { reply, service, route, arrived, history: Vec::new() };
    if answer.reply.options.stream {
        let lines = stream::unfold(Some(answer), async |answer| {
            let mut answer = answer?;
            match answer.reply.next().await {
                Ok(part) => Some((answer.line(&part?), Some(answer))),
                Err(error) => Some((wire::encode(Failure(error).body()), None)),
            }
        });
        return Ok((headers, wire::lines(lines)).into_response());
    }
    let parts = answer.reply.whole().await?;
    let body = off_thread(move || {
        let json = answer.line(&parts[0]);
        Ok(answer.reply.into_body(json))
    });
    Ok((headers, wire::JSON, body.await?).into_response())
}

/// A reply on its way out. It has one choice.
struct Answer {
    reply: Reply,
    service: Arc<Service>,
    route: Route,
    arrived: Instant,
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

impl Answer {
    fn line(&mut self, part: &Part) -> Vec<u8> {
        self.history.extend(part.prompt_ids.iter().chain(&part.token_ids));
        let mut fields = opening(&self.service, self.route, part);
        let mut set = |(name, value): (&str, Value)| fields[name] = value;
        if let Some(timings) = part.timings {
            set(("done_reason", json!(finish_reason(part))));
            let figures = [
                ("total_duration", self.arrived.elapsed().as_nanos() as u64),
                ("load_duration", 0),
                ("prompt_eval_count", timings.prompt_tokens() as u64),
                ("prompt_eval_duration", timings.prompt.time.as_nanos() as u64),
                ("eval_count", timings.reply.tokens as u64),
                ("eval_duration", timings.reply.time.as_nanos() as u64),
            ];
            figures.into_iter().for_each(|(name, figure)| set((name, figure.into())));
        }
        if part.opens_choice || part.finish.is_some() {
            self.reply.report.renamed().into_iter().for_each(set);
        }
        let tokenizer = &self.service.model.tokenizer;
        wire::encode(Line {
            fields,
            logprobs: (!part.scores.is_empty()).then(|| logprobs::list(&part.scores, tokenizer, false)),
            context: if part.finish.is_some() { &self.history } else { &[] },
        })
    }
}

/// The fields that every line has.
fn opening(service: &Service, route: Route, part: &Part) -> Value {
    let Said { reasoning, text, calls } = &part.said;
    let mut said = match route {
        Route::Chat => json!({"role": "assistant", "content": text}),
        Route::Generate => json!({"response": text}),
    };
    if !reasoning.is_empty() {
        said["thinking"] = json!(reasoning);
    }
    if !calls.is_empty() {
        let call = |(index, Call { id, name, arguments }): (usize, &Call)| {
            let function = json!({"index": index, "name": name, "arguments": arguments});
            json!({"id": id, "function": function})
        };
        said["tool_calls"] = (part.earlier_calls..).zip(calls).map(call).collect();
    }
    let said = if matches!(route, Route::Chat) { json!({"message": said}) } else { said };
    let now = jiff::Timestamp::now().to_string();
    merged(json!({"model": service.model.name, "created_at": now, "done": part.finish.is_some()}), said)
}

/// An error in Ollama's shape.
pub(super) struct Failure(pub(super) ApiError);

#[derive(Serialize)]
struct ErrorBody<'a> {
    error: String,
    #[serde(flatten)]
    overflow: Option<&'a Overflow>,
}

impl Failure {
    fn body(&self) -> ErrorBody<'_> {
        let overflow = if let ApiError::Overflow(sizes) = &self.0 { Some(sizes) } else { None };
        ErrorBody { error: self.0.to_string(), overflow }
    }
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Failure {
        Failure(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        self.0.respond(self.body())
    }
}
