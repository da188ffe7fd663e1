//! What gives a model's replies their structure: the control tokens that are spelled out for the parser, and the
//! constraints that hold a reply to a schema.

use std::sync::{Arc, OnceLock};

use candor_models::Token;
use candor_models::tokenizer::Tokenizer;

use crate::allowance::heap;
use crate::api::error::ApiError;
use crate::chat::Templates;
use crate::engine::{Constraint, GrammarCompiler};
use crate::output::{GrammarError, OutputFormat};

pub(in crate::api) struct Structure {
    pub(in crate::api) markers: Arc<[Token]>,
    tokenizer: Arc<Tokenizer>,
    vocabulary: usize,
    /// It indexes the whole vocabulary, so it is built by the first request that needs it.
    compiler: OnceLock<Result<GrammarCompiler, String>>,
}

impl Structure {
    pub(in crate::api) fn new(tokenizer: Arc<Tokenizer>, vocabulary: usize, templates: &Templates) -> Structure {
        Structure { markers: templates.markers(&tokenizer).into(), tokenizer, vocabulary, compiler: OnceLock::new() }
    }

    /// With the names of the tools whose schemas had to be loosened.
    pub(in crate::api) fn constraint(
        &self,
        format: &OutputFormat,
    ) -> Result<(Option<Arc<Constraint>>, Vec<String>), ApiError> {
        let retry = |error| match format.loosened(|one| self.compile(one).map(drop))? {
            (looser, names) if !names.is_empty() => Ok((self.compile(&looser)?, names)),
            _ => Err(error),
        };
        self.compile(format).map(|constraint| (constraint, Vec::new())).or_else(retry).map_err(|error| match error {
            GrammarError::Unenforceable(cause) => ApiError::unenforceable(format.demanding_field(), &cause),
            GrammarError::Interrupted(interrupted) => interrupted.into(),
        })
    }

    fn compile(&self, format: &OutputFormat) -> Result<Option<Arc<Constraint>>, GrammarError> {
        let Some(grammar) = format.grammar()? else { return Ok(None) };
        let tokenizer = &self.tokenizer;
        let printed =
            |token| if self.markers.contains(&token) { tokenizer.spelling(token) } else { tokenizer.piece(token) };
        let build = || GrammarCompiler::new((0..self.vocabulary as Token).map(printed), tokenizer.end_tokens());
        let compiler = heap::uncounted(|| self.compiler.get_or_init(build)).as_ref();
        let compiler = compiler.map_err(|cause| GrammarError::Unenforceable(cause.clone()))?;
        Ok(Some(Arc::new(compiler.compile(grammar)?)))
    }
}
