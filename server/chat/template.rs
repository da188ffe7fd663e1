//! One chat template, what is known of its habits, and how it can fail.

use std::path::PathBuf;

use candor_models::gguf::GgufError;
use minijinja::Environment;

use super::conversation::{Conversation, Role};
use super::rearrange::Gaps;
use crate::allowance::work::Interrupted;
use crate::output::Syntax;

pub(super) const NAME: &str = "template";
/// The variables that turn reasoning on and off, each with the text that shows that a template reads it.
const SWITCHES: [(&str, &str); 2] = [("enable_thinking", "enable_thinking"), ("thinking", "not thinking is defined")];

#[derive(Debug, thiserror::Error)]
pub(crate) enum TemplateError {
    #[error("cannot read --chat-template-file {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: std::io::Error },
    #[error(transparent)]
    Metadata(#[from] GgufError),
    #[error("{0}. Start the server with a working --chat-template-file, or send raw prompts to /v1/completions")]
    Unusable(String),
    #[error("the chat template refused these messages: {0}")]
    Refused(String),
    #[error("the chat template was stopped because it did too much work on these messages")]
    Runaway,
    #[error("the chat template failed on these messages: {0}")]
    Failed(String),
    #[error(transparent)]
    Interrupted(#[from] Interrupted),
}

/// Says the same thing in a way that more templates take.
pub(super) type Repair = fn(&mut Conversation);

pub(super) struct Template {
    pub(super) env: Environment<'static>,
    pub(super) knows_developer: bool,
    pub(super) knows_effort: bool,
    /// The variable that turns reasoning on and off.
    pub(super) switch: Option<&'static str>,
    pub(super) syntax: Syntax,
    /// Whether it refuses a message with several tool calls.
    pub(super) single_call: bool,
    /// How it ends the model's turn, if it does so after a call that came with a remark, and then opens no other.
    pub(super) dead_end: Option<String>,
    pub(super) gaps: Gaps,
    /// The roles whose content it reads only as a list of parts.
    pub(super) content_in_parts: Vec<Role>,
    /// The roles whose `name` it writes.
    pub(super) shows_names: Vec<Role>,
    /// Whether it reads past reasoning only as a part of the content, as Mistral's do.
    pub(super) reasoning_in_parts: bool,
    pub(super) repairs: Vec<Repair>,
}

impl Template {
    /// A template that has yet to be probed.
    pub(super) fn compile(env: &Environment<'static>, source: &str) -> Result<Template, minijinja::Error> {
        let mut env = env.clone();
        env.add_template_owned(NAME, source.to_owned())?;
        Ok(Template {
            env,
            knows_developer: source.contains("'developer'") || source.contains("\"developer\""),
            knows_effort: source.contains("reasoning_effort"),
            switch: SWITCHES.into_iter().find(|(_, sign)| source.contains(sign)).map(|(variable, _)| variable),
            syntax: Syntax::default(),
            single_call: false,
            dead_end: None,
            gaps: Gaps::default(),
            content_in_parts: Vec::new(),
            shows_names: Vec::new(),
            reasoning_in_parts: false,
            repairs: Vec::new(),
        })
    }
}
