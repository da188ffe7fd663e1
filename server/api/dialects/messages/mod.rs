//! Anthropic's dialect: `POST /v1/messages` and its `count_tokens`.

mod read;

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::api::error::{ApiError, ErrorFormat};
use crate::api::prompt;
use crate::api::reply::Usage;
use crate::api::reply::blocks::{self, BlockWriter, ContentBlock, Transcript};
use crate::api::reply::wire::merged;
use crate::api::request::{Naming, RequestInput};
use crate::api::service::{Service, Upload};
use crate::engine::FinishReason;

pub(super) fn routes() -> Router<Arc<Service>> {
    Router::new().route("/v1/messages", post(create)).route("/v1/messages/count_tokens", post(count_tokens))
}

async fn create(State(service): State<Arc<Service>>, upload: Upload) -> Result<Response, ApiError> {
    let reply = service.start(upload, Naming::new("msg_"), read::request).await?;
    blocks::respond(MessagesWriter, reply).await
}

/// The count is that of the whole chat, whether or not it fits.
async fn count_tokens(State(service): State<Arc<Service>>, upload: Upload) -> Result<Json<Value>, ApiError> {
    let count = service.admit(upload, |model, fields| {
        let tokenizer = &model.tokenizer;
        let RequestInput::Chat(chat) = read::request(fields, &model.defaults.options)?.input else { return Ok(0) };
        let mut tokens = tokenizer.encode(&prompt::rendered(model, chat)?, true);
        tokenizer.add_bos(&mut tokens);
        Ok(tokens.len())
    });
    Ok(Json(json!({"input_tokens": count.await?.0})))
}

struct MessagesWriter;

impl BlockWriter for MessagesWriter {
    const NUMBERED: bool = false;

    fn begun(&self, transcript: &Transcript) -> Vec<Value> {
        vec![merged(json!({"type": "message_start", "message": self.whole(transcript)}), &transcript.reply.report)]
    }

    fn waiting(&self, _: &Transcript) -> Value {
        json!({"type": "ping"})
    }

    fn opened(&self, index: usize, block: &ContentBlock) -> Vec<Value> {
        let mut content = content(block);
        content.get_mut("input").into_iter().for_each(|input| *input = json!({}));
        vec![json!({"type": "content_block_start", "index": index, "content_block": content})]
    }

    fn grew(&self, index: usize, block: &ContentBlock, by: &str) -> Value {
        let delta = match block {
            ContentBlock::Reasoning(_) => json!({"type": "thinking_delta", "thinking": by}),
            ContentBlock::Text(_) => json!({"type": "text_delta", "text": by}),
            ContentBlock::Call(_) => json!({"type": "input_json_delta", "partial_json": by}),
        };
        json!({"type": "content_block_delta", "index": index, "delta": delta})
    }

    fn closed(&self, index: usize, block: &ContentBlock, _: bool) -> Vec<Value> {
        let delta = json!({"type": "signature_delta", "signature": SIGNATURE});
        let signed = json!({"type": "content_block_delta", "index": index, "delta": delta});
        let stop = json!({"type": "content_block_stop", "index": index});
        if matches!(block, ContentBlock::Reasoning(_)) { vec![signed, stop] } else { vec![stop] }
    }

    fn finished(&self, transcript: &Transcript) -> Vec<Value> {
        let delta = json!({"type": "message_delta", "delta": stop(transcript), "usage": usage(transcript.reply.usage)});
        vec![merged(delta, &transcript.reply.report), json!({"type": "message_stop"})]
    }

    fn failed(&self, error: ApiError) -> Vec<Value> {
        vec![ErrorFormat::Anthropic.body(&error)]
    }

    fn whole(&self, transcript: &Transcript) -> Value {
        let message = json!({
            "id": transcript.reply.ticket.id,
            "type": "message",
            "role": "assistant",
            "model": transcript.reply.model.name,
            "content": Value::from_iter(transcript.blocks.iter().map(content)),
            "usage": usage(transcript.reply.usage),
        });
        merged(merged(message, stop(transcript)), &transcript.reply.report)
    }
}

/// Nothing checks it, but some clients do not send reasoning back unless it has one.
const SIGNATURE: &str = "unsigned";

fn content(block: &ContentBlock) -> Value {
    match block {
        ContentBlock::Reasoning(text) => json!({"type": "thinking", "thinking": text, "signature": SIGNATURE}),
        ContentBlock::Text(text) => json!({"type": "text", "text": text}),
        ContentBlock::Call(call) => {
            json!({"type": "tool_use", "id": call.id, "name": call.name, "input": call.input().unwrap_or_default()})
        }
    }
}

fn stop(transcript: &Transcript) -> Value {
    let (reason, sequence) = match &transcript.finish {
        None => (None, None),
        Some(FinishReason::MaxTokens | FinishReason::Memory) => (Some("max_tokens"), None),
        Some(FinishReason::Window) => (Some("model_context_window_exceeded"), None),
        Some(_) if transcript.has_calls() => (Some("tool_use"), None),
        Some(FinishReason::StopString(sequence)) => (Some("stop_sequence"), Some(sequence)),
        Some(FinishReason::EndToken) => (Some("end_turn"), None),
    };
    json!({"stop_reason": reason, "stop_sequence": sequence})
}

/// Here `input_tokens` leaves out those from the cache, and clients add the two to see how full the window is.
fn usage(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    })
}
