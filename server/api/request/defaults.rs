//! What a request gets when it does not say: a flag's value, or else what Ollama's store keeps with the model.

use candor_models::source::{Stored, read_text};
use serde_json::{Map, Value};

use super::{Options, StreamUsage};
use crate::chat::{Conversation, Message, Role};
use crate::engine::Sampling;
use crate::output::{OutputOptions, Schema};

type Variables = Map<String, Value>;

#[derive(clap::Args)]
#[group(skip)]
pub(in crate::api) struct DefaultsArgs {
    /// The longest reply, for a request that sets none; -1 is until the window ends [default: -1]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    max_tokens: Option<i64>,
    /// Text that ends a reply, for a request that gives none. May be repeated
    #[arg(long, value_name = "TEXT")]
    stop: Vec<String>,
    /// Ban the end tokens, unless a request says otherwise
    #[arg(long)]
    ignore_eos: bool,
    /// Bypass the prefix cache, unless a request says otherwise
    #[arg(long)]
    no_cache_prompt: bool,
    /// Variables for the chat template, as a JSON object. A request's own replace them
    #[arg(long, value_name = "JSON", value_parser = variables)]
    chat_template_kwargs: Vec<Variables>,
    /// Whether reasoning gets a field of its own or stays in the reply's text, unless a request says
    #[arg(long, value_enum, default_value = "auto", value_name = "FORMAT")]
    reasoning_format: ReasoningFormat,
    /// End a reply's reasoning after so many tokens, unless a request says; 0 turns it off [default: -1, no limit]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..))]
    reasoning_budget: Option<i64>,
    /// A grammar in GBNF for the replies to requests that give no format
    #[arg(long, value_name = "GBNF", overrides_with = "grammar_file")]
    grammar: Option<String>,
    /// The same from a file
    #[arg(long, value_name = "FILE", value_parser = |path: &str| read_text(path.as_ref()))]
    grammar_file: Option<String>,
}

/// The names are llama-server's.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub(in crate::api) enum ReasoningFormat {
    #[value(alias = "deepseek")]
    #[serde(alias = "deepseek")]
    Auto,
    None,
}

pub(in crate::api) struct Defaults {
    pub(in crate::api) options: Options,
    pub(in crate::api) system: Option<String>,
    variables: Variables,
}

impl Defaults {
    pub(in crate::api) fn new(args: DefaultsArgs, sampling: Sampling, stored: &Stored) -> Defaults {
        let options = Options {
            samples: 1,
            max_tokens: args.max_tokens.or(stored.num_predict).and_then(|tokens| tokens.try_into().ok()),
            min_tokens: 0,
            sampling,
            output: OutputOptions {
                inline_reasoning: args.reasoning_format == ReasoningFormat::None,
                schema: args
                    .grammar_file
                    .or(args.grammar)
                    .map(|gbnf| Schema { field: "--grammar", value: gbnf.into() }),
                ..OutputOptions::default()
            },
            reasoning_budget: args.reasoning_budget.and_then(|tokens| tokens.try_into().ok()),
            stop: if args.stop.is_empty() { stored.stop.clone() } else { args.stop },
            ignore_eos: args.ignore_eos,
            logprobs: None,
            echo: false,
            token_ids: false,
            history: Vec::new(),
            use_cache: !args.no_cache_prompt,
            cache_salt: None,
            window: None,
            on_overflow: None,
            stream: false,
            stream_usage: StreamUsage::None,
        };
        let switch = (args.reasoning_budget == Some(0)).then(|| ("enable_thinking".to_owned(), false.into()));
        let variables = switch.into_iter().chain(args.chat_template_kwargs.into_iter().flatten()).collect();
        Defaults { options, system: stored.system.clone(), variables }
    }

    /// Adds what a chat leaves out.
    pub(in crate::api) fn complete(&self, chat: &mut Conversation) {
        let is_set = |name| name == "enable_thinking" && chat.thinking.enabled.is_some();
        for (name, value) in self.variables.iter().filter(|(name, _)| !is_set(name.as_str())) {
            chat.variables.entry(name).or_insert_with(|| value.clone());
        }
        let has_own = chat.messages.first().is_some_and(|first| matches!(first.role, Role::System | Role::Developer));
        if let Some(content) = self.system.clone().filter(|_| !has_own) {
            chat.messages.insert(0, Message { role: Role::System, content, ..Message::default() });
        }
    }
}

/// The first of these template variables that the server sets itself.
pub(in crate::api) fn reserved_variable(variables: &Variables) -> Option<&'static str> {
    ["messages", "tools", "add_generation_prompt"].into_iter().find(|name| variables.contains_key(*name))
}

fn variables(text: &str) -> Result<Variables, String> {
    let variables = serde_json::from_str(text).map_err(|error| format!("expected a JSON object: {error}"))?;
    reserved_variable(&variables).map_or(Ok(variables), |name| Err(format!("{name} is for a request to set")))
}
