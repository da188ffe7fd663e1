//! A conversation bound to its template: what the template is shown, and the prompts that it makes of that.

use std::borrow::Cow;
use std::collections::HashSet;
use std::error::Error as _;
use std::sync::Arc;

use candor_models::tokenizer::Tokenizer;
use minijinja::{ErrorKind, Value};
use serde_json::{Value as Json, json};

use super::conversation::{Conversation, Ending, Message, Role, Thinking, ToolCall};
use super::fuel::Fuel;
use super::template::{NAME, Template, TemplateError};
use super::tool_prompt::tool_prompt;
use super::trim::CutPoints;
use super::{jinja, python};
use crate::allowance::work::{self, Interrupted};
use crate::output::{OutputFormat, OutputOptions, Start};

/// Stands in for a message's text, to see whether and where the template writes it.
const PROBE: &str = "candorprobe";

fn probing_question() -> Message {
    Message { role: Role::User, content: PROBE.into(), ..Message::default() }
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
            Json::Number(number) => python::number(number),
            Json::Bool(flag) => Value::from(*flag),
            Json::Null => Value::from(()),
        }
    }

    /// Fields without a value are left out, because templates test for their presence.
    fn message(&mut self, message: &Message) -> Value {
        let role = match message.role {
            Role::Developer if !self.template.knows_developer => Role::System,
            role => role,
        };
        let content = match message.reasoning.as_ref().filter(|_| self.template.reasoning_in_parts) {
            Some(reasoning) if role == Role::Assistant => self.json(&json!([
                {"type": "thinking", "thinking": reasoning},
                {"type": "text", "text": message.content},
            ])),
            _ if self.template.content_in_parts.contains(&if role.instructs() { Role::System } else { role }) => {
                self.json(&json!([{"type": "text", "text": message.content}]))
            }
            _ => self.text(&message.content),
        };
        let mut fields = vec![("role", self.json(&json!(role))), ("content", content)];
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

/// Its methods take the positions, among [`Self::messages`], of those to leave out, in order.
pub(crate) struct Renderer<'a> {
    converter: Converter<'a>,
    conversation: Conversation,
    /// The variables other than `messages`. A later one replaces an earlier one of its name.
    context: Vec<(Value, Value)>,
    values: Vec<Value>,
    describes_tools: bool,
}

impl<'a> Renderer<'a> {
    pub(super) fn new(template: &'a Template, guard: Option<&'a Tokenizer>, mut conversation: Conversation) -> Self {
        template.repairs.iter().for_each(|repair| repair(&mut conversation));
        if let Some(last) = conversation.messages.last_mut().filter(|_| conversation.ending == Ending::Continued) {
            last.content += PROBE;
        }
        let Conversation { messages, tools, variables, thinking, ending, .. } = &conversation;
        let mut converter = Converter { guard, template, bytes: 0 };
        let mut context = vec![("documents", Value::from(()))];
        context.extend(template.switch.zip(thinking.enabled.map(Value::from)));
        context.extend(variables.iter().map(|(name, value)| (name.as_str(), converter.json(value))));
        context.push(("add_generation_prompt", Value::from(*ending == Ending::NewTurn)));
        context.extend(thinking.effort.as_ref().map(|effort| ("reasoning_effort", converter.text(effort))));
        let definitions = tools.iter().map(|tool| converter.json(tool));
        context.push(("tools", if tools.is_empty() { Value::from(()) } else { definitions.collect() }));
        let context = context.into_iter().map(|(name, value)| (Value::from(name), value)).collect();
        let values = messages.iter().map(|message| converter.message(message)).collect();
        Renderer { converter, conversation, context, values, describes_tools: false }
    }

    /// Describes the tools in the system prompt, unless the template shows them.
    pub(super) fn with_tools_shown(mut self) -> Result<Self, TemplateError> {
        let shows_tools = |dropped: &[usize]| {
            let messages = self.shown(dropped);
            let without = self.run(messages.clone(), Some(("tools", ().into())), Fuel::Full);
            self.run(messages, None, Fuel::Full).map(|with| without.ok() != Some(with))
        };
        // The shortest form of the chat nearly always settles it.
        let is_shown = || shows_tools(CutPoints::new(self.messages()).most()).or_else(|_| shows_tools(&[]));
        if self.conversation.tools.is_empty() || is_shown()? {
            return Ok(self);
        }
        let Conversation { messages, tools, .. } = &mut self.conversation;
        if !messages.first().is_some_and(|first| first.role.instructs()) {
            messages.insert(0, Message { role: Role::System, ..Message::default() });
            self.values.insert(0, Value::UNDEFINED);
        }
        messages[0]
            .append(Message { content: tool_prompt(tools, self.converter.template.syntax), ..Message::default() });
        self.values[0] = self.converter.message(&messages[0]);
        Ok(Renderer { describes_tools: true, ..self })
    }

    pub(crate) fn describes_tools(&self) -> bool {
        self.describes_tools
    }

    /// What the request asks about reasoning that the template cannot pass on.
    pub(crate) fn unheeded(&self) -> Option<&'static str> {
        let (Thinking { enabled, effort, .. }, template) = (&self.conversation.thinking, self.converter.template);
        match (enabled, effort) {
            (Some(true) | None, Some(_)) if !template.knows_effort => Some("how much the model reasons"),
            (Some(true), None) if template.switch.is_none() && !template.syntax.reasons() => {
                Some("whether the model reasons")
            }
            _ => None,
        }
    }

    /// Whether the request wants no reasoning, and the template has no way to say so.
    pub(crate) fn must_cut_reasoning(&self) -> bool {
        self.conversation.thinking.enabled == Some(false) && self.converter.template.switch.is_none()
    }

    pub(crate) fn messages(&self) -> &[Message] {
        &self.conversation.messages
    }

    /// Where in the request some of [`Self::messages`] came from.
    pub(crate) fn origins(&self, positions: &[usize]) -> Vec<usize> {
        let mut origins: Vec<_> = positions.iter().flat_map(|&at| &self.messages()[at].origins).copied().collect();
        origins.sort_unstable();
        origins.dedup();
        origins
    }

    /// The prompt, to be tokenized with control tokens parsed.
    pub(crate) fn render(&self, dropped: &[usize]) -> Result<String, TemplateError> {
        self.render_with(dropped, Fuel::Full)
    }

    /// The whole prompt, unless the template's work grows faster than the chat and the chat is long.
    pub(crate) fn render_if_quick(&self) -> Result<Option<String>, TemplateError> {
        match self.render_with(&[], Fuel::Quick) {
            Err(TemplateError::Runaway) => Ok(None),
            rendered => rendered.map(Some),
        }
    }

    fn render_with(&self, dropped: &[usize], fuel: Fuel) -> Result<String, TemplateError> {
        let mut text = self.run(self.shown(dropped), None, fuel)?;
        if self.conversation.ending == Ending::Continued {
            let cause = || TemplateError::Failed("it leaves out the message that is to be continued".into());
            text.truncate(text.rfind(PROBE).ok_or_else(cause)?);
        } else if self.converter.template.dead_end.as_ref().is_some_and(|end| text.ends_with(end)) {
            text += &self.generation_prompt()?;
        }
        Ok(text)
    }

    /// What the template writes to open the model's turn, if the request asks for one.
    fn generation_prompt(&self) -> Result<String, TemplateError> {
        let question = || self.convert([probing_question()].into_iter());
        let bare = self.run(question(), Some(("add_generation_prompt", false.into())), Fuel::Full)?;
        Ok(self.run(question(), None, Fuel::Full)?.strip_prefix(&bare).unwrap_or_default().to_owned())
    }

    /// What a new chat with the same instructions and tools would have before its question, and after it.
    pub(crate) fn around_first_question(&self) -> Option<(String, String)> {
        let instructions = self.messages().iter().take_while(|message| message.role.instructs()).cloned();
        let text = self.run(self.convert(instructions.chain([probing_question()])), None, Fuel::Full).ok()?;
        text.rsplit_once(PROBE).map(|(before, after)| (before.to_owned(), after.to_owned()))
    }

    /// Where `prompt`, which [`Self::render`] made, leaves off.
    pub(crate) fn start(&self, prompt: &str) -> Start {
        match self.conversation.ending {
            Ending::Continued => Start::Text,
            Ending::NewTurn | Ending::Bare => self.converter.template.syntax.start(prompt),
        }
    }

    pub(crate) fn into_output_format(self, start: Start, mut output: OutputOptions) -> Arc<OutputFormat> {
        let template = self.converter.template;
        // The client will send the reply back, and a second call in it would have every later turn refused.
        output.single_call |= template.single_call;
        let syntax = if self.describes_tools { template.syntax.with_calls() } else { template.syntax };
        OutputFormat::new(syntax, start, self.conversation.tools, output)
    }

    /// The tool calls and results that the template has no place for, and that the model sees as plain text.
    pub(crate) fn given_as_text(&self, dropped: &[usize]) -> Vec<usize> {
        self.kept(dropped).filter(|&index| self.converter.template.gaps.makes_text_of(self.messages(), index)).collect()
    }

    /// The messages that were out of turn, for a template that wants turns.
    pub(crate) fn out_of_turn(&self, dropped: &[usize]) -> Vec<usize> {
        let Template { gaps, syntax, .. } = self.converter.template;
        let placed = |index: usize| Message { origins: vec![index], ..self.messages()[index].clone() };
        if (gaps.turns || gaps.silence) && gaps.affect(self.messages()) {
            gaps.rearrange(self.kept(dropped).map(placed), *syntax).1
        } else {
            Vec::new()
        }
    }

    /// The messages with a `name` that the model does not see. A result's name says nothing that its call does not.
    pub(crate) fn unnamed(&self, dropped: &[usize]) -> Vec<usize> {
        let calls = self.messages().iter().flat_map(|message| &message.tool_calls);
        let (called, shown): (HashSet<_>, _) =
            (calls.map(|call| &call.name).collect(), &self.converter.template.shows_names);
        let loses_name = |Message { role, name, .. }: &Message| {
            let is_lost = |name: &String| !(shown.contains(role) || (*role == Role::Tool && called.contains(name)));
            name.as_ref().is_some_and(|name| !name.is_empty() && is_lost(name))
        };
        self.kept(dropped).filter(|&index| loses_name(&self.messages()[index])).collect()
    }

    /// The messages that came with reasoning which cannot be read.
    pub(crate) fn sealed(&self, dropped: &[usize]) -> Vec<usize> {
        self.kept(dropped).filter(|&index| self.messages()[index].has_sealed_reasoning).collect()
    }

    /// The messages whose text or tool calls the template skips without a word, even after they have been rearranged.
    /// Found by rendering a numbered stand-in for each.
    pub(crate) fn skipped(&self, dropped: &[usize]) -> Vec<usize> {
        let mut owners = Vec::new();
        let stand_ins = self.kept(dropped).map(|index| {
            let mut message = self.messages()[index].clone();
            let names = message.tool_calls.iter_mut().map(|call| &mut call.name);
            for text in names.chain([&mut message.content]).filter(|text| !text.is_empty()) {
                *text = format!("{PROBE}{}_", owners.len());
                owners.push(index);
            }
            message
        });
        // A template that inspects the text may refuse the stand-ins, which shows nothing about the real messages.
        let Ok(text) = self.run(self.convert(stand_ins), None, Fuel::Full) else { return Vec::new() };
        let seen: HashSet<usize> = text.split(PROBE).filter_map(|rest| rest.split_once('_')?.0.parse().ok()).collect();
        let mut skipped: Vec<_> = (0..owners.len()).filter(|n| !seen.contains(n)).map(|n| owners[n]).collect();
        skipped.dedup();
        skipped
    }

    /// The template's `messages`.
    fn shown(&self, dropped: &[usize]) -> Value {
        if self.converter.template.gaps.affect(self.messages()) {
            self.convert(self.kept(dropped).map(|index| self.messages()[index].clone()))
        } else {
            self.kept(dropped).map(|index| self.values[index].clone()).collect()
        }
    }

    fn convert(&self, messages: impl Iterator<Item = Message>) -> Value {
        let mut converter = self.converter;
        let (messages, _) = converter.template.gaps.rearrange(messages, converter.template.syntax);
        messages.iter().map(|message| converter.message(message)).collect()
    }

    fn kept(&self, dropped: &[usize]) -> impl Iterator<Item = usize> {
        let mut dropped = dropped.iter().peekable();
        (0..self.messages().len()).filter(move |index| dropped.next_if_eq(&index).is_none())
    }

    fn run(&self, messages: Value, other: Option<(&str, Value)>, fuel: Fuel) -> Result<String, TemplateError> {
        work::check()?;
        let (mut env, items) = (self.converter.template.env.clone(), self.values.len() + self.conversation.tools.len());
        env.set_fuel(Some(fuel.amount(items as u64, self.converter.bytes)));
        let last = other.into_iter().chain([("messages", messages)]).map(|(name, value)| (Value::from(name), value));
        let context = Value::from_pairs(self.context.iter().cloned().chain(last));
        env.get_template(NAME).and_then(|template| template.render(context)).map_err(|error| {
            if let Some(&interrupted) = error.source().and_then(|source| source.downcast_ref::<Interrupted>()) {
                return interrupted.into();
            }
            let plain = |text: &str| self.converter.guard.map_or(text.into(), |guard| guard.unescape(text).into());
            match error.kind() {
                ErrorKind::OutOfFuel => TemplateError::Runaway,
                _ if error.source().is_some_and(|source| source.is::<jinja::RaisedException>()) => {
                    TemplateError::Refused(plain(error.detail().unwrap_or_default()))
                }
                _ => TemplateError::Failed(plain(&error.to_string())),
            }
        })
    }
}
