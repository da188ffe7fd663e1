//! `POST /completion`: raw prompts, answered with one object for each choice.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use candor_models::Token;
use futures_util::stream;
use serde::Serialize;
use serde_json::{Value, json};

use super::status::settings;
use crate::api::error::ApiError;
use crate::api::fields::Fields;
use crate::api::openai::{Failure, completions, logprobs, options};
use crate::api::reply::{Part, Reply};
use crate::api::report::Report;
use crate::api::request::{Input, Options, Request};
use crate::api::wire::{self, event};
use crate::api::{Served, Service, off_thread};
use crate::engine::Finish;

const UNSUPPORTED: &[(&str, &[&str])] = &[("image_data", &["[]"]), ("system_prompt", &[r#""""#])];

#[derive(Serialize)]
struct Piece<'a, L> {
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

pub(super) async fn complete(State(service): State<Arc<Service>>, body: Body) -> Result<Response, Failure> {
    let mut reply = service.start(body, read).await?;
    if reply.options.stream {
        let events = stream::unfold(Some((reply, service)), async |state| {
            let (mut reply, service) = state?;
            match reply.next().await {
                Ok(part) => {
                    let event = event(piece(&part?, &reply, &service.model));
                    Some((event, Some((reply, service))))
                }
                Err(error) => Some((event(Failure(error).body()), None)),
            }
        });
        return Ok(wire::sse(events));
    }
    let parts = reply.whole().await?;
    let body = off_thread(move || {
        let json = match &parts[..] {
            [only] => wire::encode(piece(only, &reply, &service.model)),
            _ => wire::encode(logprobs::List(parts.iter().map(|part| piece(part, &reply, &service.model)))),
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
    Ok(Request { input: Input::Raw(completions::prompts(fields)?), options })
}

fn piece<'a>(part: &'a Part, reply: &'a Reply, model: &'a Served) -> impl Serialize + 'a {
    let ending = part.finish.as_ref().zip(part.timings).map(|(finish, timings)| {
        let (stop_type, stopping_word) = match finish {
            Finish::EndToken => ("eos", ""),
            Finish::StopString(word) => ("word", word.as_str()),
            Finish::MaxTokens | Finish::Window => ("limit", ""),
        };
        json!({
            "model": model.name,
            "tokens_predicted": timings.reply.tokens,
            "tokens_evaluated": timings.prompt_tokens(),
            "tokens_cached": timings.cached,
            "truncated": *finish == Finish::Window,
            "stop_type": stop_type,
            "stopping_word": stopping_word,
            "generation_settings": settings(&reply.options, model.plan.window),
            "timings": timings,
        })
    });
    Piece {
        index: part.choice,
        content: &part.said.text,
        tokens: &part.token_ids,
        stop: ending.is_some(),
        completion_probabilities: (!part.scores.is_empty())
            .then(|| logprobs::list(&part.scores, &model.tokenizer, true)),
        report: (part.opens_choice || ending.is_some()).then_some(&reply.report),
        ending,
    }
}
