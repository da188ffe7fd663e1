//! The memory that a request's replies take before their first token. The engine counts the rest as it comes.

use crate::api::error::ApiError;
use crate::api::prompt::Prompt;
use crate::api::request::Options;
use crate::engine::{least_token_bytes, reply_limit};

/// A choice's job, its sampler and its last part.
const CHOICE_BYTES: usize = 5 << 10;
/// A token of a prompt, and the copies of its text.
const TOKEN_BYTES: usize = 16;
/// A scored token of an echoed prompt, and each of its alternatives, as numbers and then as JSON.
const ECHOED_SCORE_BYTES: (usize, usize) = (176, 36);

/// What to hold for a request that has `prepared` bytes so far. It is refused if what it is certain to need is over a
/// holding's `limit`. What it may need is no reason, because most replies end long before their ceiling.
pub(super) fn reservation(
    prompts: &[Prompt],
    options: &Options,
    window: usize,
    (prepared, limit): (usize, usize),
) -> Result<usize, ApiError> {
    let per_token = match options.logprobs {
        Some(alternatives) if options.echo => ECHOED_SCORE_BYTES.0 + alternatives * ECHOED_SCORE_BYTES.1,
        _ if options.token_ids => 2 * TOKEN_BYTES,
        _ => TOKEN_BYTES,
    };
    // A stop string has a table with a word for each of its bytes.
    let stops: usize = options.stop.iter().map(|stop| stop.len() * (1 + size_of::<usize>())).sum();
    let per_choice = CHOICE_BYTES + stops + size_of_val(&options.sampling.logit_bias[..]);
    let runs_to_the_end = options.ignore_eos && options.stop.is_empty();
    let least_tokens = if runs_to_the_end { options.max_tokens.unwrap_or(window) } else { options.min_tokens };
    let (mut at_once, mut later) = (prepared, 0);
    for Prompt { tokens, .. } in prompts {
        at_once += options.samples * (per_choice + tokens.len() * per_token);
        if !options.stream {
            later += options.samples * least_tokens.min(window - tokens.len()) * least_token_bytes(options.logprobs);
        }
    }
    let (needed, limit) = (at_once + later, reply_limit(limit));
    if needed <= limit { Ok(at_once) } else { Err(ApiError::ReplyTooLarge { needed, limit }) }
}
