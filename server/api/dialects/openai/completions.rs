//! `POST /v1/completions`: raw prompts, which no template touches.

use candor_models::Token;
use candor_models::tokenizer::Tokenizer;
use serde::Serialize;

use super::route::Route;
use crate::api::error::ApiError;
use crate::api::reply::{Part, logprobs};
use crate::api::request::fields::Fields;
use crate::api::request::raw::prompts;
use crate::api::request::{Options, Request, RequestInput};

const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("suffix", &[r#""""#]),
    ("add_special_tokens", &["true"]),
    ("prompt_embeds", &[]),
    ("image_data", &["[]"]),
    ("tools", &["[]"]),
    ("top_logprobs", &["0"]),
    ("n_probs", &["0"]),
];

pub(super) struct Completions;

#[derive(Serialize)]
struct CompletionChoice<'a, L> {
    index: usize,
    text: &'a str,
    logprobs: Option<L>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    prompt_token_ids: &'a [Token],
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<&'a [Token]>,
}

impl Route for Completions {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";

    fn read(fields: &Fields, options: Options) -> Result<Request, ApiError> {
        fields.refuse_unless_neutral(UNSUPPORTED)?;
        let logprobs = if fields.raw("logprobs") == Some("false") { None } else { fields.get("logprobs")? };
        let options = Options { logprobs, echo: fields.get("echo")?.unwrap_or(false), ..options };
        Ok(Request { input: RequestInput::Raw(prompts(fields)?), options })
    }

    fn choice<'a>(part: &'a Part, options: &Options, tokenizer: &'a Tokenizer) -> impl Serialize + 'a {
        CompletionChoice {
            index: part.choice,
            text: &part.delta.text,
            logprobs: (!part.scores.is_empty()).then(|| logprobs::columns(part, tokenizer)),
            finish_reason: part.finish_reason(),
            prompt_token_ids: &part.prompt_ids,
            token_ids: options.token_ids.then_some(&part.token_ids),
        }
    }
}
