//! What differs between the two routes that generate text.

use candor_models::tokenizer::Tokenizer;
use serde::Serialize;

use crate::api::error::ApiError;
use crate::api::reply::Part;
use crate::api::request::fields::Fields;
use crate::api::request::{Options, Request};

pub(super) trait Route: 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    /// Whether a streamed choice's first event must have no log-probabilities. OpenAI's client counts those of a chat
    /// twice.
    const OPENS_UNSCORED: bool = false;
    /// Whether all choices have the same prompt, whose ids then go beside them.
    const ONE_PROMPT: bool = false;

    /// Reads the input, and the options that are this route's own.
    fn read(fields: &Fields, options: Options) -> Result<Request, ApiError>;

    fn choice<'a>(part: &'a Part, options: &Options, tokenizer: &'a Tokenizer) -> impl Serialize + 'a;
}
