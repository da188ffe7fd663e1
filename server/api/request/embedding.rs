//! The one request for embeddings or scores that every dialect produces.

use super::fields::Fields;
use super::options::overflow_policy;
use super::raw::inputs;
use super::{OnOverflow, RawPrompt};
use crate::api::error::ApiError;

/// Fields that change the result on other servers, with the values at which they do not.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("truncate_prompt_tokens", &[]),
    ("max_tokens_per_doc", &[]),
    ("max_chunks_per_doc", &[]),
    ("truncation_direction", &[r#""right""#, r#""Right""#]),
    ("add_special_tokens", &["true"]),
    ("prompt_name", &[]),
    ("instruction", &[]),
    ("embd_normalize", &["2", "-1"]),
];

pub(in crate::api) struct EmbeddingRequest {
    /// The field that holds the inputs, and whether that is a list of them.
    pub field: &'static str,
    pub is_list: bool,
    pub inputs: Vec<RawPrompt>,
    /// With one, the inputs are documents to be scored.
    pub query: Option<String>,
    /// The window that the request asks for.
    pub window: Option<usize>,
    /// `None` takes the server's policy.
    pub on_overflow: Option<OnOverflow>,
    /// How this dialect asks for truncation.
    pub remedy: &'static str,
    /// Keeps only so many leading values of each vector.
    pub dimensions: Option<usize>,
    /// `None` does as the model says.
    pub normalizes: Option<bool>,
    pub cache_salt: Option<String>,
}

impl EmbeddingRequest {
    /// With the texts or token ids in `field`.
    pub fn read(fields: &Fields, field: &'static str) -> Result<EmbeddingRequest, ApiError> {
        let after_bracket = fields.raw(field).and_then(|json| json.strip_prefix('['));
        let is_list = after_bracket.is_some_and(|rest| rest.trim_start().starts_with(['"', '[']));
        let inputs = if after_bracket.is_some_and(|rest| rest.trim_start() == "]") {
            Vec::new()
        } else {
            inputs(fields, field)?
        };
        Ok(EmbeddingRequest { is_list, ..EmbeddingRequest::of(fields, field, inputs)? })
    }

    /// With inputs that the dialect has read from the list in `field`.
    pub fn of(fields: &Fields, field: &'static str, inputs: Vec<RawPrompt>) -> Result<EmbeddingRequest, ApiError> {
        fields.refuse_unless_neutral(UNSUPPORTED)?;
        let truncate = fields.get("truncate")?.map(OnOverflow::truncating);
        let normalizes = fields.get::<i8>("embd_normalize")?.map(|norm| norm == 2);
        Ok(EmbeddingRequest {
            field,
            is_list: true,
            inputs,
            query: None,
            window: None,
            on_overflow: overflow_policy(fields)?.or(truncate),
            remedy: "truncation to auto",
            dimensions: fields.get("dimensions")?,
            normalizes: fields.get("normalize")?.or(normalizes),
            cache_salt: fields.get("cache_salt")?,
        })
    }
}
