//! What gives a model's replies their structure: the control tokens that are spelled out for the parser, and the
//! constraints that hold a reply to a schema.

use std::sync::{Arc, OnceLock};

use candor_models::Token;

use super::Served;
use super::error::ApiError;
use crate::chat::{Expected, Templates};
use crate::engine::{Compiler, Constraint};

pub(super) struct Structure {
    pub(super) markers: Arc<[Token]>,
    /// It indexes the whole vocabulary, so it is built by the first request that needs it.
    compiler: OnceLock<Result<Compiler, String>>,
}

impl Structure {
    pub(super) fn new(model: &Served, templates: &Templates) -> Structure {
        Structure { markers: templates.markers(&model.tokenizer).into(), compiler: OnceLock::new() }
    }

    pub(super) fn constraint(&self, model: &Served, expected: &Expected) -> Result<Option<Constraint>, ApiError> {
        let refuse = |cause: &str| ApiError::field(expected.demanding_field(), format!("cannot be enforced: {cause}"));
        let Some(grammar) = expected.grammar().map_err(|cause| refuse(&cause.0))? else { return Ok(None) };
        let tokenizer = &model.tokenizer;
        let printed =
            |token| if self.markers.contains(&token) { tokenizer.spelling(token) } else { tokenizer.piece(token) };
        let build = || Compiler::new((0..model.vocabulary as Token).map(printed), tokenizer.end_tokens());
        let compiler = self.compiler.get_or_init(build).as_ref().map_err(|cause| refuse(cause))?;
        compiler.compile(grammar.whole, grammar.direct).map(Some).map_err(|cause| refuse(&cause))
    }
}
