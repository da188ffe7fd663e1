//! Raw prompts, which no template touches.

use super::RawPrompt;
use super::fields::Fields;
use crate::api::error::ApiError;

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
