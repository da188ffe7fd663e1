//! OpenAI's dialect: its routes, its error shape, and the envelope that chat and raw completions share.

mod chat;
mod completions;
mod logprobs;
mod options;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, Uri};
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use axum::routing::{get, post};
use axum::{Json, Router};
use candor_models::tokenizer::Tokenizer;
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};

use super::error::{ApiError, Overflow};
use super::fields::Fields;
use super::reply::{Part, Reply, Usage};
use super::report::Report;
use super::request::{Options, Request};
use super::{Service, off_thread};
use crate::engine::Finish;

/// A comment goes out after this much silence, so that no proxy gives up on a long prefill or a queue.
const KEEP_ALIVE: Duration = Duration::from_secs(10);
const STRING_KEYS: &str = "every key in a reply is a string";

pub(super) fn routes() -> Router<Arc<Service>> {
    Router::new()
        .route("/v1/chat/completions", post(complete::<chat::Chat>))
        .route("/v1/completions", post(complete::<completions::Completions>))
        .route("/v1/models", get(async |service| Json(json!({"object": "list", "data": [model(service).await.0]}))))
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

    /// Reads the input, and the options that are this route's own.
    fn read(fields: &Fields, options: Options) -> Result<Request, ApiError>;

    fn choice<'a>(part: &'a Part, streamed: bool, tokenizer: &'a Tokenizer) -> impl Serialize + 'a;
}

async fn complete<R: Route>(State(service): State<Arc<Service>>, body: Body) -> Result<Response, Failure> {
    let reply = service.start(body, |fields, defaults| R::read(fields, options::read(fields, defaults)?)).await?;
    let id = format!("{}-{:032x}", R::ID_PREFIX, rand::random::<u128>());
    let mut answer =
        Answer { reply, service, id, created: jiff::Timestamp::now().as_second(), begun: false, next: None };
    let headers = answer.reply.report.headers();
    if answer.reply.options.stream {
        let events = stream::unfold(Some(answer), async |answer| answer?.next_event::<R>().await);
        let events = events.chain(stream::iter([Event::default().data("[DONE]")])).map(Ok::<_, Infallible>);
        return Ok((headers, Sse::new(events).keep_alive(KeepAlive::new().interval(KEEP_ALIVE))).into_response());
    }
    let parts = answer.reply.whole().await?;
    let body = off_thread(move || {
        let json = serde_json::to_vec(&answer.envelope::<R>(&parts, true, true)).expect(STRING_KEYS);
        Ok(answer.reply.into_body(json))
    });
    Ok((headers, [(CONTENT_TYPE, "application/json")], body.await?).into_response())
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
            choices: parts.iter().map(|part| R::choice(part, streamed, &model.tokenizer)).collect(),
            usage: with_usage.then(|| usage(self.reply.usage)),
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
                    let opening = Part { choice: part.choice, opens_choice: true, ..Part::default() };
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

fn event(data: impl Serialize) -> Event {
    Event::default().json_data(data).expect(STRING_KEYS)
}

fn usage(Usage { prompt_tokens, cached_tokens, completion_tokens }: Usage) -> Value {
    json!({
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    })
}

fn finish_reason(part: &Part) -> Option<&'static str> {
    part.finish.as_ref().map(|finish| match finish {
        Finish::EndToken | Finish::StopString(_) => "stop",
        Finish::MaxTokens | Finish::Window => "length",
    })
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
        "meta": {"n_ctx": model.plan.window, "n_ctx_train": model.plan.trained, "n_vocab": model.tokenizer.len()},
    }))
}

pub(super) async fn no_route(uri: Uri) -> Response {
    Failure(ApiError::NoRoute(uri.path().to_owned())).into_response()
}

pub(super) async fn wrong_method(method: Method, uri: Uri) -> Response {
    Failure(ApiError::WrongMethod(method, uri.path().to_owned())).into_response()
}

/// An error in OpenAI's shape.
struct Failure(ApiError);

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
    fn body(&self) -> Value {
        let (r#type, code, overflow) = match &self.0 {
            ApiError::Overflow(sizes) => ("exceed_context_size_error", Some("context_length_exceeded"), Some(sizes)),
            ApiError::Internal(_) => ("server_error", None, None),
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
        (self.0.status(), Json(self.body())).into_response()
    }
}
