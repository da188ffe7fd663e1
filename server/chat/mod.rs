//! From a conversation to the text of a prompt.
//!
//! Every dialect reads its request into a [`Conversation`]. [`Templates`] binds that to a `template` in a `renderer`,
//! which renders any subset of the messages, and [`trim()`] chooses the subset when all of them are too long, with
//! a [`Survey`] of their lengths if rendering them all takes much `fuel`. `probe` finds out what a template needs, and
//! `rearrange`, `turns` and `tool_prompt` make up for what it has no place for.
//! `jinja` and `python` make it render as it does in transformers.

mod builtin;
mod conversation;
mod fuel;
mod jinja;
mod probe;
mod python;
mod rearrange;
mod renderer;
mod survey;
mod template;
mod templates;
mod tool_prompt;
mod trim;
mod turns;

pub(crate) use conversation::{Conversation, Ending, Message, Role, Thinking, ToolCall};
pub(crate) use renderer::Renderer;
pub(crate) use survey::Survey;
pub(crate) use template::TemplateError;
pub(crate) use templates::Templates;
pub(crate) use trim::{Room, Truncation, trim};
