//! OpenAI's Responses dialect, without stored state: `POST /v1/responses`.

mod read;

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::response::Response;
use axum::routing::post;
use futures_util::stream;
use serde_json::{Value, json};

use self::read::ResponseEcho;
use crate::allowance::heap;
use crate::api::error::{ApiError, ErrorFormat};
use crate::api::reply::blocks::{self, BlockWriter, ContentBlock, Transcript};
use crate::api::reply::wire::{self, merged};
use crate::api::request::fields::Fields;
use crate::api::request::{Naming, RequestId};
use crate::api::served::ServedModel;
use crate::api::service::{Service, Upload};

/// A stream repeats the request's tools and instructions in three of its events.
const ECHO_COPIES: usize = 3;

pub(super) fn routes() -> Router<Arc<Service>> {
    Router::new().route("/v1/responses", post(create)).route("/responses", post(create))
}

async fn create(State(service): State<Arc<Service>>, upload: Upload) -> Result<Response, ApiError> {
    let read = |model: &ServedModel, fields: &Fields| {
        let (request, echo) = read::request(fields, &model.defaults.options)?;
        heap::add((ECHO_COPIES * json!(echo.echoed).to_string().len()) as isize);
        Ok((request, echo))
    };
    let ((request, echo), admission) = service.admit(upload, read).await?;
    let streamed = request.options.stream;
    let (naming, created) =
        (Naming { chat_field: "input", ..Naming::new("resp_") }, jiff::Timestamp::now().as_second());
    let writer = ResponsesWriter { id: naming.id, created, model: service.model.name.clone(), echo };
    match service.submit(request, naming, admission).await {
        Ok(reply) => blocks::respond(writer, reply).await,
        // Codex compacts its chat when a stream fails this way, and takes a 400 for a bad request.
        Err(error @ ApiError::Overflow(_)) if streamed => {
            let created = json!({"type": "response.created", "response": writer.response("in_progress")});
            let events = [created].into_iter().chain(writer.failed(error)).enumerate();
            Ok(wire::sse(stream::iter(events.map(blocks::event::<ResponsesWriter>))))
        }
        Err(error) => Err(error),
    }
}

struct ResponsesWriter {
    id: RequestId,
    created: i64,
    model: String,
    echo: ResponseEcho,
}

impl ResponsesWriter {
    /// A response with no output yet.
    fn response(&self, status: &str) -> Value {
        let response = json!({
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "error": null,
            "incomplete_details": null,
            "output": [],
            "usage": null,
            "store": false,
        });
        merged(response, self.echo.echoed.clone())
    }

    fn item_id(&self, index: usize, block: &ContentBlock) -> String {
        let prefix = match block {
            ContentBlock::Reasoning(_) => "rs",
            ContentBlock::Text(_) => "msg",
            ContentBlock::Call(_) => "fc",
        };
        format!("{prefix}_{}_{index}", self.id.with_prefix(""))
    }

    fn item(&self, index: usize, block: &ContentBlock, status: &str) -> Value {
        let done = status != "in_progress";
        let content = Vec::from_iter(part(block).filter(|_| done));
        let item = match block {
            ContentBlock::Reasoning(_) => json!({"type": "reasoning", "summary": [], "content": content}),
            ContentBlock::Text(_) => json!({"type": "message", "role": "assistant", "content": content}),
            ContentBlock::Call(call) => {
                let arguments = if done { &call.arguments } else { "" };
                let item = json!({"type": "function_call", "call_id": call.id, "arguments": arguments});
                merged(item, self.echo.naming(&call.name))
            }
        };
        merged(item, json!({"id": self.item_id(index, block), "status": status}))
    }

    /// An event about the inside of an item.
    fn within(&self, index: usize, block: &ContentBlock, r#type: &str, fields: Value) -> Value {
        let mut event =
            json!({"type": format!("response.{type}"), "item_id": self.item_id(index, block), "output_index": index});
        if !matches!(block, ContentBlock::Call(_)) {
            event["content_index"] = 0.into();
        }
        merged(event, fields)
    }
}

fn part(block: &ContentBlock) -> Option<Value> {
    match block {
        ContentBlock::Reasoning(text) => Some(json!({"type": "reasoning_text", "text": text})),
        ContentBlock::Text(text) => {
            Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}))
        }
        ContentBlock::Call(_) => None,
    }
}

/// An event that carries the whole response.
fn lifecycle(r#type: &str, response: Value, transcript: &Transcript) -> Value {
    merged(json!({"type": format!("response.{type}"), "response": response}), &transcript.reply.report)
}

impl BlockWriter for ResponsesWriter {
    const NUMBERED: bool = true;

    fn begun(&self, transcript: &Transcript) -> Vec<Value> {
        let response = merged(self.response("in_progress"), &transcript.reply.report);
        vec![lifecycle("created", response, transcript), self.waiting(transcript)]
    }

    fn waiting(&self, _: &Transcript) -> Value {
        json!({"type": "response.in_progress", "response": self.response("in_progress")})
    }

    fn opened(&self, index: usize, block: &ContentBlock) -> Vec<Value> {
        let item = self.item(index, block, "in_progress");
        let mut events = vec![json!({"type": "response.output_item.added", "output_index": index, "item": item})];
        events.extend(part(block).map(|part| self.within(index, block, "content_part.added", json!({"part": part}))));
        events
    }

    fn grew(&self, index: usize, block: &ContentBlock, by: &str) -> Value {
        let (r#type, fields) = match block {
            ContentBlock::Reasoning(_) => ("reasoning_text.delta", json!({"delta": by})),
            ContentBlock::Text(_) => ("output_text.delta", json!({"delta": by, "logprobs": []})),
            ContentBlock::Call(_) => ("function_call_arguments.delta", json!({"delta": by})),
        };
        self.within(index, block, r#type, fields)
    }

    fn closed(&self, index: usize, block: &ContentBlock, is_cut_off: bool) -> Vec<Value> {
        let item = self.item(index, block, status(is_cut_off));
        let (r#type, fields) = match block {
            ContentBlock::Reasoning(text) => ("reasoning_text.done", json!({"text": text})),
            ContentBlock::Text(text) => ("output_text.done", json!({"text": text, "logprobs": []})),
            ContentBlock::Call(_) => {
                ("function_call_arguments.done", json!({"name": item["name"], "arguments": item["arguments"]}))
            }
        };
        let mut events = vec![self.within(index, block, r#type, fields)];
        events.extend(part(block).map(|part| self.within(index, block, "content_part.done", json!({"part": part}))));
        events.push(json!({"type": "response.output_item.done", "output_index": index, "item": item}));
        events
    }

    fn finished(&self, transcript: &Transcript) -> Vec<Value> {
        vec![lifecycle(status(transcript.is_cut_off()), self.whole(transcript), transcript)]
    }

    /// OpenAI's clients raise an exception at the first event, and Codex reads the second.
    fn failed(&self, error: ApiError) -> Vec<Value> {
        let mut error = ErrorFormat::OpenAi.body(&error)["error"].take();
        if error["code"].is_null() {
            error["code"] = "server_error".into();
        }
        let (code, message, param) = (&error["code"], &error["message"], &error["param"]);
        vec![
            json!({"type": "error", "code": code, "message": message, "param": param, "error": error}),
            json!({"type": "response.failed", "response": merged(self.response("failed"), json!({"error": error}))}),
        ]
    }

    fn whole(&self, transcript: &Transcript) -> Value {
        let (usage, status) = (transcript.reply.usage, status(transcript.is_cut_off()));
        let output = transcript
            .blocks
            .iter()
            .enumerate()
            .map(|(index, block)| self.item(index, block, self::status(transcript.is_unfinished(index))));
        let outcome = json!({
            "output": Value::from_iter(output),
            "incomplete_details": (status == "incomplete").then(|| json!({"reason": "max_output_tokens"})),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        });
        merged(merged(self.response(status), outcome), &transcript.reply.report)
    }
}

fn status(is_cut_off: bool) -> &'static str {
    if is_cut_off { "incomplete" } else { "completed" }
}
