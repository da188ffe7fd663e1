//! `POST /completion`: raw prompts, answered with one object for each choice.

use std::sync::Arc;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use candor_models::Token;
use futures_util::stream;
use serde::Serialize;
use serde_json::{Value, json};

use super::status::settings;
use crate::api::error::{ApiError, ErrorFormat};
use crate::api::prompt::Report;
use crate::api::reply::wire::{self, event};
use crate::api::reply::{Part, Reply, logprobs, off_thread};
use crate::api::request::fields::Fields;
use crate::api::request::{Naming, Options, Request, RequestInput, options, raw};
use crate::api::service::{Service, Upload};
use crate::engine::FinishReason;

const UNSUPPORTED: &[(&str, &[&str])] = &[("image_data", &["[]"]), ("system_prompt", &[r#""""#])];

#[derive(Serialize)]
struct CompletionChunk<'a, L> {
    index: usize,
    content: &'a str,
    tokens: &'a [Token],
    stop: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    completion_probabilities: Option<L>,
    #[serde(flatten)]
    ending: Option<Value>,
    #[serde(flatten)]
    report: Option<&'a Report>,
}

pub(super) async fn complete(State(service): State<Arc<Service>>, upload: Upload) -> Result<Response, ApiError> {
    let mut reply = service.start(upload, Naming::new("cmpl-"), read).await?;
    if reply.options.stream {
        let events = stream::unfold(Some(reply), async |reply| {
            let mut reply = reply?;
            match reply.next().await {
                Ok(part) => {
                    let event = event(piece(&part?, &reply));
                    Some((event, Some(reply)))
                }
                Err(error) => Some((event(ErrorFormat::OpenAi.body(&error)), None)),
            }
        });
        return Ok(wire::sse(events));
    }
    let parts = reply.whole().await?;
    let body = off_thread(move || {
        let json = match &parts[..] {
            [only] => wire::encode(piece(only, &reply)),
            _ => wire::encode(logprobs::List(parts.iter().map(|part| piece(part, &reply)))),
        };
        Ok(reply.into_body(json))
    });
    Ok((wire::JSON, body.await?).into_response())
}

fn read(fields: &Fields, defaults: &Options) -> Result<Request, ApiError> {
    fields.refuse_unless_neutral(UNSUPPORTED)?;
    let options = options::read(fields, defaults)?;
    let options = Options {
        logprobs: fields.get("n_probs")?.filter(|&alternatives| alternatives > 0),
        token_ids: options.stream || fields.get("return_tokens")?.unwrap_or(false),
        ..options
    };
    Ok(Request { input: RequestInput::Raw(raw::prompts(fields)?), options })
}

fn piece<'a>(part: &'a Part, reply: &'a Reply) -> impl Serialize + 'a {
    let model = &reply.model;
    let ending = part.finish.as_ref().zip(part.timings).map(|(finish, timings)| {
        let (stop_type, stopping_word) = match finish {
            FinishReason::EndToken => ("eos", ""),
            FinishReason::StopString(word) => ("word", word.as_str()),
            FinishReason::MaxTokens | FinishReason::Window | FinishReason::Memory => ("limit", ""),
        };
        json!({
            "id": reply.ticket.id,
            "model": model.name,
            "tokens_predicted": timings.reply.tokens,
            "tokens_evaluated": timings.prompt_tokens(),
            "tokens_cached": timings.cached,
            "truncated": matches!(finish, FinishReason::Window | FinishReason::Memory),
            "stop_type": stop_type,
            "stopping_word": stopping_word,
            "generation_settings": settings(&reply.options, model.plan.window),
            "timings": timings,
        })
    });
    CompletionChunk {
        index: part.choice,
        content: &part.delta.text,
        tokens: &part.token_ids,
        stop: ending.is_some(),
        completion_probabilities: (!part.scores.is_empty())
            .then(|| logprobs::list(&part.scores, &model.tokenizer, true)),
        report: (part.opens_choice || ending.is_some()).then_some(&reply.report),
        ending,
    }
}
