//! OpenAI's dialect: its routes, and the envelope that chat and raw completions share.

mod chat;
mod completions;
mod embeddings;
mod route;

use std::sync::Arc;

use axum::extract::State;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use candor_models::Token;
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};

pub(super) use self::embeddings::Listing;
use self::route::Route;
use crate::api::error::{ApiError, ErrorFormat};
use crate::api::metrics::Timings;
use crate::api::prompt::Report;
use crate::api::reply::wire::{self, event};
use crate::api::reply::{Part, Reply, Usage, off_thread};
use crate::api::request::{Naming, RequestId, StreamUsage, options};
use crate::api::served::Profile;
use crate::api::service::{Service, Upload};

pub(super) fn routes() -> Router<Arc<Service>> {
    Router::new()
        .route("/v1/chat/completions", post(complete::<chat::Chat>))
        .route("/v1/completions", post(complete::<completions::Completions>))
        .route("/chat/completions", post(complete::<chat::Chat>))
        .route("/v1/embeddings", post(embeddings::create))
        .route("/v1/models", get(models))
        .route("/models", get(models))
        .route("/v1/models/{*name}", get(async |State(service): State<Arc<Service>>| Json(listed(service.profile()))))
}

async fn complete<R: Route>(State(service): State<Arc<Service>>, upload: Upload) -> Result<Response, ApiError> {
    let naming = Naming::new(R::ID_PREFIX);
    let reply =
        service.start(upload, naming, |fields, defaults| R::read(fields, options::read(fields, defaults)?)).await?;
    let mut writer = OpenAiWriter { reply, created: jiff::Timestamp::now().as_second(), begun: false, next: None };
    let headers = writer.reply.report.headers();
    if writer.reply.options.stream {
        let events = stream::unfold(Some(writer), async |writer| writer?.next_event::<R>().await);
        return Ok((headers, wire::sse(events.chain(stream::iter([Event::default().data("[DONE]")])))).into_response());
    }
    let parts = writer.reply.whole().await?;
    let body = off_thread(move || {
        let json = wire::encode(writer.envelope::<R>(&parts, true, Some(usage(writer.reply.usage))));
        Ok(writer.reply.into_body(json))
    });
    Ok((headers, wire::JSON, body.await?).into_response())
}

/// A reply on its way out.
struct OpenAiWriter {
    reply: Reply,
    created: i64,
    begun: bool,
    /// A part that has been taken from the reply but not yet sent.
    next: Option<Part>,
}

#[derive(Serialize)]
struct Envelope<'a, C> {
    id: RequestId,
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

impl OpenAiWriter {
    fn envelope<'a, R: Route>(
        &'a self,
        parts: &'a [Part],
        with_report: bool,
        usage: Option<Value>,
    ) -> impl Serialize + 'a {
        let model = &self.reply.model;
        let streamed = self.reply.options.stream;
        Envelope {
            id: self.reply.ticket.id,
            object: if streamed { R::CHUNK_OBJECT } else { R::OBJECT },
            created: self.created,
            model: &model.name,
            choices: parts.iter().map(|part| R::choice(part, &self.reply.options, &model.tokenizer)).collect(),
            usage,
            timings: parts.first().map_or(self.reply.timings, |part| part.timings),
            prompt_token_ids: parts.first().filter(|_| R::ONE_PROMPT).map_or(&[], |part| &part.prompt_ids),
            report: with_report.then_some(&self.reply.report),
        }
    }

    /// The next event, and the writer again unless that was its last.
    async fn next_event<R: Route>(mut self) -> Option<(Event, Option<OpenAiWriter>)> {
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
                let so_far = (self.reply.options.stream_usage == StreamUsage::Every).then(|| counts(self.reply.usage));
                let event = event(self.envelope::<R>(&[part], with_report, so_far));
                Some((event, Some(self)))
            }
            Ok(None) if self.reply.options.stream_usage == StreamUsage::None => None,
            Ok(None) => Some((event(self.envelope::<R>(&[], false, Some(usage(self.reply.usage)))), None)),
            Err(error) => Some((event(ErrorFormat::OpenAi.body(&error)), None)),
        }
    }
}

fn counts(Usage { prompt_tokens, completion_tokens, .. }: Usage) -> Value {
    json!({
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    })
}

fn usage(usage: Usage) -> Value {
    let details = json!({
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    });
    wire::merged(counts(usage), details)
}

async fn models(State(service): State<Arc<Service>>) -> Json<Value> {
    Json(json!({"object": "list", "data": [listed(service.profile())]}))
}

/// The served window goes under every name that clients look for, and ahead of the trained one, because some take
/// the first that they meet.
pub(super) fn listed(model: Profile) -> Value {
    json!({
        "id": model.name,
        "object": "model",
        "created": model.since.as_second(),
        "owned_by": "candor",
        "root": model.path.to_string_lossy(),
        "max_model_len": model.plan.window,
        "context_length": model.plan.window,
        "max_input_tokens": model.plan.window,
        "capabilities": model.capabilities(),
        "meta": {
            "n_ctx": model.plan.window,
            "n_ctx_train": model.plan.trained,
            "n_vocab": model.tokens,
            "n_params": model.weights.parameters,
            "size": model.weights.bytes,
        },
    })
}
