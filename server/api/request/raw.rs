//! Raw prompts, which no template touches.

use super::RawPrompt;
use super::fields::Fields;
use crate::api::error::ApiError;

pub(in crate::api) fn prompts(fields: &Fields) -> Result<Vec<RawPrompt>, ApiError> {
    inputs(fields, "prompt")
}

/// Text, token ids, or a list of either. Its opening tells which, so that ids are read straight into four bytes each.
pub(super) fn inputs(fields: &Fields, name: &str) -> Result<Vec<RawPrompt>, ApiError> {
    let first_item = fields.raw(name).and_then(|text| text.strip_prefix('[')?.trim_start().chars().next());
    Ok(match first_item {
        None => vec![RawPrompt::Text(fields.require(name)?)],
        Some('"') => fields.list(name)?.into_iter().map(RawPrompt::Text).collect(),
        Some('[') => {
            fields.check_length(name)?;
            fields.get_compact::<Vec<_>>(name)?.into_iter().flatten().map(RawPrompt::Tokens).collect()
        }
        Some(_) => fields.get_compact(name)?.into_iter().map(RawPrompt::Tokens).collect(),
    })
}
