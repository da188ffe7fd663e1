//! `POST /v1/chat/completions`.

use candor_models::Token;
use candor_models::tokenizer::Tokenizer;
use serde::Serialize;
use serde_json::{Value, json};

use super::route::Route;
use crate::api::error::ApiError;
use crate::api::reply::{Part, logprobs};
use crate::api::request::chat::{Content, alternatives, conversation};
use crate::api::request::fields::Fields;
use crate::api::request::{Options, Request, RequestInput, tools};
use crate::chat::Role;

pub(super) struct Chat;

#[derive(Serialize)]
struct ChatChoice<'a, L> {
    index: usize,
    #[serde(flatten)]
    delta: ChatBody<'a>,
    logprobs: Option<L>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<&'a [Token]>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum ChatBody<'a> {
    Message(AssistantMessage<'a>),
    Delta(AssistantMessage<'a>),
}

#[derive(Serialize)]
struct AssistantMessage<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<Role>,
    /// The inner `None` is the `null` of a message that has only calls.
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<Option<&'a str>>,
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning_content: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Value>,
}

impl Route for Chat {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const OPENS_UNSCORED: bool = true;
    const ONE_PROMPT: bool = true;

    fn read(fields: &Fields, options: Options) -> Result<Request, ApiError> {
        let mut options = Options { logprobs: alternatives(fields)?, ..options };
        tools::choice(fields)?.demand(fields, &mut options.output)?;
        Ok(Request { input: RequestInput::Chat(conversation(fields, Content::Required)?), options })
    }

    fn choice<'a>(part: &'a Part, options: &Options, tokenizer: &'a Tokenizer) -> impl Serialize + 'a {
        let delta = &part.delta;
        let calls = (part.earlier_calls..).zip(&delta.calls).map(|(index, call)| {
            let function = json!({"name": call.name, "arguments": call.arguments});
            let mut call = json!({"id": call.id, "type": "function", "function": function});
            if options.stream {
                call["index"] = index.into();
            }
            call
        });
        let more = (!delta.arguments.is_empty())
            .then(|| json!({"index": part.earlier_calls - 1, "function": {"arguments": delta.arguments}}));
        let content = (!delta.text.is_empty() || delta.calls.is_empty()).then_some(&*delta.text);
        let has_called = part.earlier_calls + delta.calls.len() > 0;
        let text = AssistantMessage {
            role: part.opens_choice.then_some(Role::Assistant),
            content: (part.opens_choice || !delta.text.is_empty()).then_some(content),
            reasoning_content: &delta.reasoning,
            tool_calls: more.into_iter().chain(calls).collect(),
        };
        ChatChoice {
            index: part.choice,
            delta: if options.stream { ChatBody::Delta(text) } else { ChatBody::Message(text) },
            logprobs: (!part.scores.is_empty()).then(|| logprobs::rows(&part.scores, tokenizer)),
            finish_reason: part
                .finish_reason()
                .map(|reason| if reason == "stop" && has_called { "tool_calls" } else { reason }),
            token_ids: options.token_ids.then_some(&part.token_ids),
        }
    }
}
