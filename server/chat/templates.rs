//! A model's chat templates: where they come from, and which one a chat gets.

use std::sync::Arc;

use candor_models::Token;
use candor_models::gguf::{GgufError, Metadata};
use candor_models::tokenizer::Tokenizer;
use minijinja::Environment;

use super::conversation::Conversation;
use super::renderer::Renderer;
use super::template::{Template, TemplateError};
use super::{builtin, jinja, probe};

const KEY: &str = "tokenizer.chat_template";
const TOOL_USE_KEY: &str = "tokenizer.chat_template.tool_use";

/// The templates of one model. One that is missing or broken holds the reason, because raw prompts still work.
pub(crate) struct Templates {
    default: Result<Template, String>,
    tool_use: Option<Result<Template, String>>,
    /// The text of the default one, for clients that ask.
    pub(crate) source: Option<String>,
    /// Disguises control-token spellings in the request's text. `None` under `--parse-special`.
    guard: Option<Arc<Tokenizer>>,
}

impl Templates {
    /// `chosen` is where the user's own template comes from, and its text or its name.
    pub(crate) fn load(
        metadata: &Metadata,
        tokenizer: &Arc<Tokenizer>,
        chosen: Option<(String, String)>,
        parse_special: bool,
    ) -> Result<Templates, TemplateError> {
        let guard = (!parse_special).then(|| Arc::clone(tokenizer));
        let env = environment(metadata, tokenizer)?;
        if let Some((origin, source)) = chosen {
            let template = compile(&env, &origin, &source);
            return Ok(Templates {
                default: Ok(template.map_err(TemplateError::Unusable)?),
                tool_use: None,
                source: Some(builtin::named(source.trim()).unwrap_or(source)),
                guard,
            });
        }
        let stored = |key| metadata.string(key).map(|found| found.map(|source| compile(&env, key, source)));
        let implied = metadata.get(KEY).is_none().then(|| builtin::implied(metadata, tokenizer)).flatten();
        let origin = |name| {
            format!("the built-in {name}, as the file has none, and its architecture and vocabulary are that family's")
        };
        let default = stored(KEY)?.or_else(|| implied.map(|name| compile(&env, &origin(name), name)));
        let default = default.unwrap_or_else(|| Err("the model file has no chat template".to_owned()));
        if let Err(reason) = &default {
            tracing::warn!("chat requests will be refused: {}", TemplateError::Unusable(reason.clone()));
        }
        Ok(Templates {
            default,
            tool_use: stored(TOOL_USE_KEY)?,
            source: metadata.string(KEY)?.map(str::to_owned).or_else(|| builtin::named(implied?)),
            guard,
        })
    }

    /// For a model that has no chats.
    pub(crate) fn none() -> Templates {
        Templates { default: Err("this is an embedding model".into()), tool_use: None, source: None, guard: None }
    }

    /// Chooses the template, as transformers does, and converts the conversation once for any number of renderings.
    pub(crate) fn renderer(&self, conversation: Conversation) -> Result<Renderer<'_>, TemplateError> {
        let template = self.tool_use.as_ref().filter(|_| !conversation.tools.is_empty()).unwrap_or(&self.default);
        let template = template.as_ref().map_err(|reason| TemplateError::Unusable(reason.clone()))?;
        Renderer::new(template, self.guard.as_deref(), conversation).with_tools_shown()
    }

    /// Whether the model can be given tools, and its calls be read.
    pub(crate) fn calls_tools(&self) -> bool {
        let template = self.tool_use.as_ref().unwrap_or(&self.default);
        let has_syntax = template.as_ref().is_ok_and(|template| template.syntax.has_calls());
        self.renderer(probe::sample()).is_ok_and(|renderer| has_syntax || renderer.describes_tools())
    }

    pub(crate) fn reasons(&self) -> bool {
        self.default.as_ref().is_ok_and(|template| template.syntax.reasons())
    }

    /// The control tokens that mark reasoning or tool calls. A chat's reply must spell them out to be parsed.
    pub(crate) fn markers(&self, tokenizer: &Tokenizer) -> Vec<Token> {
        let templates = self.default.iter().chain(self.tool_use.iter().flatten());
        let markers = templates.flat_map(|template| template.syntax.with_calls().markers());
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

fn compile(env: &Environment<'static>, origin: &str, source: &str) -> Result<Template, String> {
    // A converter that read the template's file as plain UTF-8 has left its byte order mark in the model.
    let mut source = jinja::normalize(source.trim_start_matches('\u{feff}'));
    let text = source.trim();
    if text.is_empty() {
        return Err(format!("the chat template in {origin} is empty"));
    }
    // Without a tag it would give every chat the same prompt.
    if !["{{", "{%"].iter().any(|tag| text.contains(tag)) {
        let unknown = || format!("the chat template in {origin} is neither Jinja nor one of {}", builtin::names());
        source = builtin::named(text).ok_or_else(unknown)?;
    }
    let template = Template::compile(env, &source);
    let mut template = template.map_err(|error| format!("the chat template in {origin} does not compile: {error}"))?;
    probe::examine(&mut template, &source);
    tracing::info!("chat template from {origin}; {}", template.syntax);
    Ok(template)
}
