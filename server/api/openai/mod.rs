//! OpenAI's dialect: its routes, its error shape, and the envelope that chat and raw completions share.

pub(super) mod chat;
pub(super) mod completions;
pub(super) mod logprobs;
pub(super) mod options;
pub(super) mod tools;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use candor_models::Token;
use candor_models::tokenizer::Tokenizer;
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};

use super::error::{ApiError, Overflow};
use super::fields::Fields;
use super::reply::{Part, Reply, Usage};
use super::report::Report;
use super::request::{Options, Request};
use super::timings::Timings;
use super::wire::{self, event};
use super::{Service, off_thread};
use crate::engine::Finish;

pub(super) fn routes() -> Router<Arc<Service>> {
    Router::new()
        .route("/v1/chat/completions", post(complete::<chat::Chat>))
        .route("/v1/completions", post(complete::<completions::Completions>))
        .route("/chat/completions", post(complete::<chat::Chat>))
        .route("/v1/models", get(models))
        .route("/models", get(models))
        .route("/v1/models/{*name}", get(model))
}

/// What differs between the two routes that generate text.
trait Route: 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    /// Whether a streamed choice's first event must have no log-probabilities. OpenAI's client counts those of a chat
    /// twice.
    const OPENS_UNSCORED: bool = false;
    /// Whether all choices have the same prompt, whose ids then go beside them.
    const ONE_PROMPT: bool = false;

    /// Reads the input, and the options that are this route's own.
    fn read(fields: &Fields, options: Options) -> Result<Request, ApiError>;

    fn choice<'a>(part: &'a Part, options: &Options, tokenizer: &'a Tokenizer) -> impl Serialize + 'a;
}

async fn complete<R: Route>(State(service): State<Arc<Service>>, body: Body) -> Result<Response, Failure> {
    let reply = service.start(body, |fields, defaults| R::read(fields, options::read(fields, defaults)?)).await?;
    let id = format!("{}-{:032x}", R::ID_PREFIX, rand::random::<u128>());
    let mut answer =
        Answer { reply, service, id, created: jiff::Timestamp::now().as_second(), begun: false, next: None };
    let headers = answer.reply.report.headers();
    if answer.reply.options.stream {
        let events = stream::unfold(Some(answer), async |answer| answer?.next_event::<R>().await);
        return Ok((headers, wire::sse(events.chain(stream::iter([Event::default().data("[DONE]")])))).into_response());
    }
    let parts = answer.reply.whole().await?;
    let body = off_thread(move || {
        let json = wire::encode(answer.envelope::<R>(&parts, true, true));
        Ok(answer.reply.into_body(json))
    });
    Ok((headers, wire::JSON, body.await?).into_response())
}

/// A reply on its way out.
struct Answer {
    reply: Reply,
    service: Arc<Service>,
    id: String,
    created: i64,
    begun: bool,
    /// A part that has been taken from the reply but not yet sent.
    next: Option<Part>,
}

#[derive(Serialize)]
struct Envelope<'a, C> {
    id: &'a str,
    object: &'a str,
    created: i64,
    model: &'a str,
    choices: Vec<C>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Timings>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    prompt_token_ids: &'a [Token],
    #[serde(flatten)]
    report: Option<&'a Report>,
}

impl Answer {
    fn envelope<'a, R: Route>(&'a self, parts: &'a [Part], with_report: bool, with_usage: bool) -> impl Serialize + 'a {
        let model = &self.service.model;
        let streamed = self.reply.options.stream;
        Envelope {
            id: &self.id,
            object: if streamed { R::CHUNK_OBJECT } else { R::OBJECT },
            created: self.created,
            model: &model.name,
            choices: parts.iter().map(|part| R::choice(part, &self.reply.options, &model.tokenizer)).collect(),
            usage: with_usage.then(|| usage(self.reply.usage)),
            timings: parts.first().map_or(self.reply.timings, |part| part.timings),
            prompt_token_ids: parts.first().filter(|_| R::ONE_PROMPT).map_or(&[], |part| &part.prompt_ids),
            report: with_report.then_some(&self.reply.report),
        }
    }

    /// The next event, and the answer again unless that was its last.
    async fn next_event<R: Route>(mut self) -> Option<(Event, Option<Answer>)> {
        let next = match self.next.take() {
            Some(part) => Ok(Some(part)),
            None => self.reply.next().await,
        };
        match next {
            Ok(Some(mut part)) => {
                if R::OPENS_UNSCORED && part.opens_choice && !part.scores.is_empty() {
                    let prompt_ids = std::mem::take(&mut part.prompt_ids);
                    let opening = Part { choice: part.choice, opens_choice: true, prompt_ids, ..Part::default() };
                    self.next = Some(Part { opens_choice: false, ..part });
                    part = opening;
                }
                let with_report = !self.begun || part.finish.is_some();
                self.begun = true;
                let event = event(self.envelope::<R>(&[part], with_report, false));
                Some((event, Some(self)))
            }
            Ok(None) => self.reply.options.stream_usage.then(|| (event(self.envelope::<R>(&[], false, true)), None)),
            Err(error) => Some((event(Failure(error).body()), None)),
        }
    }
}

fn usage(Usage { prompt_tokens, cached_tokens, completion_tokens, .. }: Usage) -> Value {
    json!({
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    })
}

pub(super) fn finish_reason(part: &Part) -> Option<&'static str> {
    part.finish.as_ref().map(|finish| match finish {
        Finish::EndToken | Finish::StopString(_) => "stop",
        Finish::MaxTokens | Finish::Window => "length",
    })
}

async fn models(service: State<Arc<Service>>) -> Json<Value> {
    Json(json!({"object": "list", "data": [model(service).await.0]}))
}

/// The served window goes under every name that clients look for, and ahead of the trained one, because some take
/// the first that they meet.
async fn model(State(service): State<Arc<Service>>) -> Json<Value> {
    let model = &service.model;
    Json(json!({
        "id": model.name,
        "object": "model",
        "created": service.started.as_second(),
        "owned_by": "candor",
        "root": model.path.to_string_lossy(),
        "max_model_len": model.plan.window,
        "context_length": model.plan.window,
        "meta": {
            "n_ctx": model.plan.window,
            "n_ctx_train": model.plan.trained,
            "n_vocab": model.tokenizer.len(),
            "n_params": model.weights.parameters,
            "size": model.weights.bytes,
        },
    }))
}

/// An error in OpenAI's shape.
pub(super) struct Failure(pub(super) ApiError);

#[derive(Serialize)]
struct ErrorBody<'a> {
    message: String,
    r#type: &'a str,
    code: Option<&'a str>,
    param: Option<&'a str>,
    #[serde(flatten)]
    overflow: Option<&'a Overflow>,
}

impl Failure {
    pub(super) fn body(&self) -> Value {
        let (r#type, code, overflow) = match &self.0 {
            ApiError::Overflow(sizes) => ("exceed_context_size_error", Some("context_length_exceeded"), Some(sizes)),
            ApiError::Internal(_) => ("server_error", None, None),
            ApiError::Unauthorized => ("authentication_error", Some("invalid_api_key"), None),
            ApiError::Foreign { .. } => ("permission_error", None, None),
            ApiError::NotServed(..) => ("not_supported_error", None, None),
            error if error.status().is_server_error() => ("unavailable_error", None, None),
            _ => ("invalid_request_error", None, None),
        };
        json!({"error": ErrorBody { message: self.0.to_string(), r#type, code, param: self.0.param(), overflow }})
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
