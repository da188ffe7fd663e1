//! `POST /v1/completions`: raw prompts, which no template touches.

use candor_models::Token;
use candor_models::tokenizer::Tokenizer;
use serde::Serialize;

use super::{Route, finish_reason, logprobs};
use crate::api::error::ApiError;
use crate::api::fields::Fields;
use crate::api::reply::Part;
use crate::api::request::{Input, Options, RawPrompt, Request};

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
struct Choice<'a, L> {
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
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";

    fn read(fields: &Fields, options: Options) -> Result<Request, ApiError> {
        fields.refuse_unless_neutral(UNSUPPORTED)?;
        let logprobs = if fields.raw("logprobs") == Some("false") { None } else { fields.get("logprobs")? };
        let options = Options { logprobs, echo: fields.get("echo")?.unwrap_or(false), ..options };
        Ok(Request { input: Input::Raw(prompts(fields)?), options })
    }

    fn choice<'a>(part: &'a Part, options: &Options, tokenizer: &'a Tokenizer) -> impl Serialize + 'a {
        Choice {
            index: part.choice,
            text: &part.said.text,
            logprobs: (!part.scores.is_empty()).then(|| logprobs::columns(&part.scores, tokenizer)),
            finish_reason: finish_reason(part),
            prompt_token_ids: &part.prompt_ids,
            token_ids: options.token_ids.then_some(&part.token_ids),
        }
    }
}

/// Text, token ids, or a list of either. Its opening tells which, so that ids are read straight into four bytes each.
pub(in crate::api) fn prompts(fields: &Fields) -> Result<Vec<RawPrompt>, ApiError> {
    const NAME: &str = "prompt";
    let first_item = fields.raw(NAME).and_then(|text| text.strip_prefix('[')?.trim_start().chars().next());
    Ok(match first_item {
        None => vec![RawPrompt::Text(fields.require(NAME)?)],
        Some('"') => fields.list(NAME)?.into_iter().map(RawPrompt::Text).collect(),
        Some('[') => {
            fields.check_length(NAME)?;
            fields.get_compact::<Vec<_>>(NAME)?.into_iter().flatten().map(RawPrompt::Tokens).collect()
        }
        Some(_) => fields.get_compact(NAME)?.into_iter().map(RawPrompt::Tokens).collect(),
    })
}
