//! The model's chat templates: where they come from, what each can do, and how they fail.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use candor_models::Token;
use candor_models::gguf::{GgufError, Metadata};
use candor_models::tokenizer::Tokenizer;
use minijinja::Environment;

use super::draft::Draft;
use super::probe::{self, Repair};
use super::reply::Syntax;
use super::{Conversation, jinja};

const KEY: &str = "tokenizer.chat_template";
const TOOL_USE_KEY: &str = "tokenizer.chat_template.tool_use";
pub(super) const NAME: &str = "template";
/// The variables that turn reasoning on and off, each with the text that shows that a template reads it.
const SWITCHES: [(&str, &str); 2] = [("enable_thinking", "enable_thinking"), ("thinking", "not thinking is defined")];

#[derive(Debug, thiserror::Error)]
pub(crate) enum TemplateError {
    #[error("cannot read --chat-template-file {}: {cause}. It must be a Jinja template in UTF-8", path.display())]
    Unreadable { path: PathBuf, cause: std::io::Error },
    #[error(transparent)]
    Metadata(#[from] GgufError),
    #[error("{0}. Start the server with a working --chat-template-file, or send raw prompts to /v1/completions")]
    Unusable(String),
    #[error("the chat template has no place for {0}, so the model would never see that field. Leave it out")]
    NoPlaceFor(&'static str),
    #[error("the chat template refused these messages: {0}")]
    Refused(String),
    #[error("the chat template was stopped because it did too much work on these messages")]
    Runaway,
    #[error("the chat template failed on these messages: {0}")]
    Failed(String),
}

/// The templates of one model. One that is missing or broken holds the reason, because raw prompts still work.
pub(crate) struct Templates {
    default: Result<Template, String>,
    tool_use: Option<Result<Template, String>>,
    /// Disguises control-token spellings in the request's text. `None` under `--parse-special`.
    guard: Option<Arc<Tokenizer>>,
}

pub(super) struct Template {
    pub(super) env: Environment<'static>,
    pub(super) knows_developer: bool,
    pub(super) knows_effort: bool,
    /// The variable that turns reasoning on and off.
    pub(super) switch: Option<&'static str>,
    pub(super) syntax: Syntax,
    /// Whether it refuses a message with several tool calls.
    pub(super) single_call: bool,
    /// Whether it skips or refuses any system message but one at the start.
    pub(super) folds_instructions: bool,
    /// Whether it reads past reasoning only as a part of the content, as Mistral's do.
    pub(super) reasoning_in_parts: bool,
    pub(super) repairs: Vec<Repair>,
}

impl Templates {
    pub(crate) fn load(
        metadata: &Metadata,
        tokenizer: &Arc<Tokenizer>,
        file: Option<&Path>,
        parse_special: bool,
    ) -> Result<Templates, TemplateError> {
        let guard = (!parse_special).then(|| Arc::clone(tokenizer));
        let env = environment(metadata, tokenizer)?;
        if let Some(path) = file {
            let source = std::fs::read_to_string(path)
                .map_err(|cause| TemplateError::Unreadable { path: path.to_owned(), cause })?;
            let template = Template::compile(&env, &path.display().to_string(), &source);
            return Ok(Templates { default: Ok(template.map_err(TemplateError::Unusable)?), tool_use: None, guard });
        }
        let compile = |key| metadata.string(key).map(|found| found.map(|source| Template::compile(&env, key, source)));
        let default = compile(KEY)?.unwrap_or_else(|| Err("the model file has no chat template".to_owned()));
        if let Err(reason) = &default {
            tracing::warn!("chat requests will be refused: {}", TemplateError::Unusable(reason.clone()));
        }
        Ok(Templates { default, tool_use: compile(TOOL_USE_KEY)?, guard })
    }

    /// Chooses the template, as transformers does, and converts the conversation once for any number of renderings.
    pub(crate) fn draft(&self, conversation: Conversation) -> Result<Draft<'_>, TemplateError> {
        let template = self.tool_use.as_ref().filter(|_| !conversation.tools.is_empty()).unwrap_or(&self.default);
        let template = template.as_ref().map_err(|reason| TemplateError::Unusable(reason.clone()))?;
        let draft = Draft::new(template, self.guard.as_deref(), conversation);
        draft.check().map(|()| draft)
    }

    /// Whether the model can be given tools, and its calls be read.
    pub(crate) fn calls_tools(&self) -> bool {
        let template = self.tool_use.as_ref().unwrap_or(&self.default);
        template.as_ref().is_ok_and(|template| template.syntax.has_calls()) && self.draft(probe::sample()).is_ok()
    }

    pub(crate) fn reasons(&self) -> bool {
        self.default.as_ref().is_ok_and(|template| template.syntax.reasons())
    }

    /// The control tokens that mark reasoning or tool calls. A chat's reply must spell them out to be parsed.
    pub(crate) fn markers(&self, tokenizer: &Tokenizer) -> Vec<Token> {
        let templates = self.default.iter().chain(self.tool_use.iter().flatten());
        let markers = templates.flat_map(|template| template.syntax.markers());
        let mut tokens: Vec<_> = markers.flat_map(|marker| tokenizer.markers_in(marker)).collect();
        tokens.retain(|&token| tokenizer.piece(token).is_empty() && !tokenizer.end_tokens().contains(&token));
        tokens
    }
}

/// The environment that this model's templates share, with its special tokens as variables.
fn environment(metadata: &Metadata, tokenizer: &Tokenizer) -> Result<Environment<'static>, GgufError> {
    let mut env = jinja::environment();
    let id = |key| metadata.integer(key).map(|id| id.and_then(|id| id.try_into().ok()));
    let specials = [
        ("bos_token", tokenizer.bos()),
        ("eos_token", tokenizer.eos()),
        ("unk_token", id("tokenizer.ggml.unknown_token_id")?),
        ("pad_token", id("tokenizer.ggml.padding_token_id")?),
    ];
    for (name, token) in specials {
        if let Some(token) = token {
            env.add_global(name, String::from_utf8_lossy(tokenizer.spelling(token)).into_owned());
        }
    }
    Ok(env)
}

impl Template {
    fn compile(env: &Environment<'static>, origin: &str, source: &str) -> Result<Template, String> {
        if source.starts_with('\u{feff}') {
            tracing::warn!("{origin} starts with a byte order mark, which is left out of prompts");
        }
        let source = jinja::normalize(source.trim_start_matches('\u{feff}'));
        if source.trim().is_empty() {
            return Err(format!("the chat template in {origin} is empty"));
        }
        let mut template = Template {
            env: env.clone(),
            knows_developer: source.contains("'developer'") || source.contains("\"developer\""),
            knows_effort: source.contains("reasoning_effort"),
            switch: SWITCHES.into_iter().find(|(_, sign)| source.contains(sign)).map(|(variable, _)| variable),
            syntax: Syntax::default(),
            single_call: false,
            folds_instructions: false,
            reasoning_in_parts: false,
            repairs: Vec::new(),
        };
        let compiled = template.env.add_template_owned(NAME, source.clone());
        compiled.map_err(|error| format!("the chat template in {origin} does not compile: {error}"))?;
        probe::examine(&mut template, &source);
        tracing::info!("chat template from {origin}; {}", template.syntax);
        Ok(template)
    }
}
