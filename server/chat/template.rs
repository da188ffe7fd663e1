//! The model's chat templates: where they come from, what they are shown, and how they fail.

use std::borrow::Cow;
use std::collections::HashSet;
use std::error::Error as _;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candor_models::gguf::{GgufError, Metadata};
use candor_models::tokenizer::Tokenizer;
use minijinja::{Environment, ErrorKind, Value};
use serde_json::{Value as Json, json};

use super::{Conversation, Message, Role, ToolCall, jinja};

const KEY: &str = "tokenizer.chat_template";
const TOOL_USE_KEY: &str = "tokenizer.chat_template.tool_use";
const NAME: &str = "template";
/// A rendering's work is bounded in proportion to its input, far above what published templates need.
const BASE_FUEL: u64 = 2_000_000;
const FUEL_PER_ITEM: u64 = 20_000;
const FUEL_PER_BYTE: u64 = 4;
/// Stands in for a message's text, to see whether the template writes it.
const PROBE: &str = "candorprobe";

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

struct Template {
    env: Environment<'static>,
    knows_developer: bool,
    knows_effort: bool,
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
    pub(crate) fn draft<'a>(&'a self, conversation: &'a Conversation) -> Result<Draft<'a>, TemplateError> {
        let Conversation { messages, tools, variables, reasoning_effort, add_generation_prompt } = conversation;
        let template = self.tool_use.as_ref().filter(|_| !tools.is_empty()).unwrap_or(&self.default);
        let template = template.as_ref().map_err(|reason| TemplateError::Unusable(reason.clone()))?;

        let mut converter = Converter { guard: self.guard.as_deref(), template, bytes: 0 };
        let mut context = vec![("tools", Value::from(())), ("documents", Value::from(()))];
        context.extend(variables.iter().map(|(name, value)| (name.as_str(), converter.json(value))));
        context.push(("add_generation_prompt", Value::from(*add_generation_prompt)));
        if let Some(effort) = reasoning_effort {
            if !template.knows_effort {
                return Err(TemplateError::NoPlaceFor("reasoning_effort"));
            }
            context.push(("reasoning_effort", converter.text(effort)));
        }
        let definitions: Value = tools.iter().map(|tool| converter.json(tool)).collect();
        let values = messages.iter().map(|message| converter.message(message)).collect();

        let mut env = template.env.clone();
        let items = (messages.len() + tools.len()) as u64;
        env.set_fuel(Some(BASE_FUEL + FUEL_PER_ITEM * items + FUEL_PER_BYTE * converter.bytes));
        let mut draft = Draft { env, converter, context, messages, values };
        if !tools.is_empty() {
            let without_tools = draft.render(&[]).ok();
            draft.context.push(("tools", definitions));
            if without_tools == Some(draft.render(&[])?) {
                return Err(TemplateError::NoPlaceFor("tools"));
            }
        }
        Ok(draft)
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
        let knows_developer = source.contains("'developer'") || source.contains("\"developer\"");
        let knows_effort = source.contains("reasoning_effort");
        let mut env = env.clone();
        env.add_template_owned(NAME, source)
            .map_err(|error| format!("the chat template in {origin} does not compile: {error}"))?;
        Ok(Template { env, knows_developer, knows_effort })
    }
}

/// The only way from a request's data to a template's, so no string arrives without its disguise.
#[derive(Clone, Copy)]
struct Converter<'a> {
    guard: Option<&'a Tokenizer>,
    template: &'a Template,
    bytes: u64,
}

impl Converter<'_> {
    fn text(&mut self, text: &str) -> Value {
        self.bytes += text.len() as u64;
        Value::from(&*self.guard.map_or(Cow::Borrowed(text), |guard| guard.escape(text)))
    }

    fn json(&mut self, json: &Json) -> Value {
        match json {
            Json::String(text) => self.text(text),
            Json::Array(items) => items.iter().map(|item| self.json(item)).collect(),
            Json::Object(map) => Value::from_pairs(map.iter().map(|(key, item)| (self.text(key), self.json(item)))),
            scalar => Value::from(minijinja::value::Serde(scalar)),
        }
    }

    /// Fields without a value are left out, because templates test for their presence.
    fn message(&mut self, message: &Message) -> Value {
        let role = match message.role {
            Role::Developer if !self.template.knows_developer => Role::System,
            role => role,
        };
        let mut fields = vec![("role", self.json(&json!(role))), ("content", self.text(&message.content))];
        let optional = [
            ("name", &message.name),
            ("tool_call_id", &message.tool_call_id),
            ("reasoning_content", &message.reasoning),
            ("thinking", &message.reasoning),
        ];
        fields.extend(optional.into_iter().filter_map(|(key, text)| Some((key, self.text(text.as_ref()?)))));
        if !message.tool_calls.is_empty() {
            fields.push(("tool_calls", message.tool_calls.iter().map(|call| self.call(call)).collect()));
        }
        Value::from_pairs(fields)
    }

    fn call(&mut self, call: &ToolCall) -> Value {
        let function = Value::from_pairs([("name", self.text(&call.name)), ("arguments", self.json(&call.arguments))]);
        let id = call.id.as_ref().map(|id| ("id", self.text(id)));
        Value::from_pairs(id.into_iter().chain([("type", Value::from("function")), ("function", function)]))
    }
}

/// A conversation bound to its template. Its methods take the positions of messages to leave out, in order.
pub(crate) struct Draft<'a> {
    env: Environment<'static>,
    converter: Converter<'a>,
    /// The variables other than `messages`. A later one replaces an earlier one of its name.
    context: Vec<(&'a str, Value)>,
    messages: &'a [Message],
    values: Vec<Value>,
}

impl Draft<'_> {
    /// The prompt, to be tokenized with control tokens parsed.
    pub(crate) fn render(&self, dropped: &[usize]) -> Result<String, TemplateError> {
        self.run(self.kept(dropped).map(|index| self.values[index].clone()).collect())
    }

    /// The messages whose text or tool calls the template skips without a word, as many do for a role that they do
    /// not know or a second system message. Found by rendering a numbered stand-in for each.
    pub(crate) fn skipped(&self, dropped: &[usize]) -> Vec<usize> {
        let mut converter = self.converter;
        let mut owners = Vec::new();
        let stand_ins = self.kept(dropped).map(|index| {
            let mut message = self.messages[index].clone();
            let names = message.tool_calls.iter_mut().map(|call| &mut call.name);
            for text in names.chain([&mut message.content]).filter(|text| !text.is_empty()) {
                *text = format!("{PROBE}{}_", owners.len());
                owners.push(index);
            }
            converter.message(&message)
        });
        // A template that inspects the text may refuse the stand-ins, which shows nothing about the real messages.
        let Ok(text) = self.run(stand_ins.collect()) else { return Vec::new() };
        let seen: HashSet<usize> = text.split(PROBE).filter_map(|rest| rest.split_once('_')?.0.parse().ok()).collect();
        let mut skipped: Vec<_> = (0..owners.len()).filter(|n| !seen.contains(n)).map(|n| owners[n]).collect();
        skipped.dedup();
        skipped
    }

    fn kept(&self, dropped: &[usize]) -> impl Iterator<Item = usize> {
        (0..self.messages.len()).filter(|index| dropped.binary_search(index).is_err())
    }

    fn run(&self, messages: Value) -> Result<String, TemplateError> {
        let context = Value::from_pairs(self.context.iter().cloned().chain([("messages", messages)]));
        self.env.get_template(NAME).and_then(|template| template.render(context)).map_err(|error| {
            let plain = |text: &str| self.converter.guard.map_or(text.into(), |guard| guard.unescape(text).into());
            match error.kind() {
                ErrorKind::OutOfFuel => TemplateError::Runaway,
                _ if error.source().is_some_and(|source| source.is::<jinja::Raised>()) => {
                    TemplateError::Refused(plain(error.detail().unwrap_or_default()))
                }
                _ => TemplateError::Failed(plain(&error.to_string())),
            }
        })
    }
}
