//! Finds out what a template needs by trying small conversations on it.
//!
//! Agents send things that many templates were not written for, such as a tool with no description. Each has a
//! [`Repair`], which is used only for a template that fails without it, so the others see the request as it was sent.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Value, json};

use super::conversation::{Conversation, Ending, Message, Role, ToolCall};
use super::rearrange::Gaps;
use super::renderer::Renderer;
use super::template::{Repair, Template};
use crate::output::Syntax;

/// The length of the only ids that Mistral's templates accept.
const SHORT_ID: usize = 9;

const ROLES: [Role; 5] = [Role::User, Role::Assistant, Role::System, Role::Developer, Role::Tool];
const SIGN: &str = "probe_sign";

/// Each repair, with a change to [`sample`] that calls for it.
const REPAIRS: [(Repair, Repair); 5] = [
    (quote_arguments, |_| {}),
    (complete_tools, |chat| chat.tools = vec![json!({"type": "function", "function": {"name": "probe_tool"}})]),
    (number_calls, |chat| (chat.messages[1].tool_calls[0].id, chat.messages[2].tool_call_id) = (None, None)),
    (shorten_ids, |chat| ids(chat).for_each(|id| *id = "call_with_a_long_id".into())),
    (fold_remarks, |chat| {
        chat.messages[1].content = "text".into();
        chat.messages[1].reasoning = Some("text".into());
    }),
];

/// Fills in a template's repairs and the syntax of its model's replies.
pub(super) fn examine(template: &mut Template, source: &str) {
    find_content_in_parts(template, &[Role::User, Role::Assistant, Role::System]);
    for (repair, call_for_it) in REPAIRS {
        let mut chat = sample();
        call_for_it(&mut chat);
        if render(template, chat.clone()).is_none() {
            repair(&mut chat);
            template.repairs.extend(render(template, chat).map(|_| repair));
        }
    }
    find_content_in_parts(template, &[Role::Tool]);
    let named = |&role: &Role| shows(template, role, |message| message.name = Some(SIGN.into()));
    template.shows_names = ROLES.into_iter().filter(named).collect();
    if shows_content(template, Role::User) && !template.shows_names.contains(&Role::User) {
        template.repairs.push(sign_messages);
    }
    if !shows_reasoning(template) {
        template.reasoning_in_parts = true;
        template.reasoning_in_parts = shows_reasoning(template);
    }
    let mut parallel = sample();
    parallel.messages[1].tool_calls.extend_from_within(..);
    let (one_call, two_calls) = (render(template, sample()), render(template, parallel));
    template.single_call = one_call.is_some() && two_calls.is_none();
    template.syntax = Syntax::detect(&(one_call.unwrap_or_default() + source));
    find_gaps(template);
    template.dead_end = dead_end(template);
}

/// Gemma 4's template writes a remark after the results of the calls that it came with, and then closes the turn.
fn dead_end(template: &Template) -> Option<String> {
    let ending = |mut chat: Conversation, ending| {
        (chat.messages[1].content, chat.ending) = (SIGN.into(), ending);
        Some(render(template, chat)?.split_once(SIGN)?.1.to_owned())
    };
    let closed = ending(plain(&[Role::User, Role::Assistant]), Ending::Bare).filter(|closed| !closed.is_empty())?;
    (ending(sample(), Ending::NewTurn)? == closed).then_some(closed)
}

/// Templates written for images, such as Llama Guard's, pick the text parts out of `content`.
fn find_content_in_parts(template: &mut Template, roles: &[Role]) {
    for &role in roles {
        if !shows_content(template, role) {
            template.content_in_parts.push(role);
            if !shows_content(template, role) {
                template.content_in_parts.pop();
            }
        }
    }
}

/// A gap is kept only if filling it helps. Otherwise the template's own refusal, or a warning, is the clearer answer.
fn find_gaps(template: &mut Template) {
    let shows_calls = |template: &Template| shows_whole(template, sample());
    let mut try_gaps = |holds: &dyn Fn(&Template) -> bool, choices: &[fn(&mut Gaps)]| {
        let before = template.gaps;
        let helps = holds(template)
            || choices.iter().any(|fill| {
                template.gaps = before;
                fill(&mut template.gaps);
                holds(template)
            });
        if !helps {
            template.gaps = before;
        }
    };
    try_gaps(&shows_instructions, &[|gaps| gaps.later_instructions = true, |gaps| gaps.instructions = true]);
    let (calls, results) = (|gaps: &mut Gaps| gaps.calls = true, |gaps: &mut Gaps| gaps.results = true);
    try_gaps(&shows_calls, &[calls, results, |gaps| (gaps.calls, gaps.results) = (true, true)]);
    let renders = |roles: &'static [&[Role]]| {
        move |template: &Template| roles.iter().all(|roles| render(template, plain(roles)).is_some())
    };
    use Role::{Assistant, System, Tool, User};
    let takes_any_order = |template: &Template| {
        let mut interrupted = sample();
        interrupted.messages.push(message(User));
        renders(&[&[User, User, Assistant, Assistant, User], &[Assistant, User]])(template)
            && render(template, interrupted).is_some()
    };
    try_gaps(&takes_any_order, &[|gaps| gaps.turns = true]);
    try_gaps(&renders(&[&[System]]), &[|gaps| gaps.silence = true]);
    try_gaps(&renders(&[&[User, Assistant, Tool]]), &[|gaps| gaps.stray_results = true]);
}

/// Whether the template writes [`SIGN`] once `change` has put it in a message of this role, other than by printing a
/// list as it stands.
fn shows(template: &Template, role: Role, change: impl Fn(&mut Message)) -> bool {
    let (mut chat, index) = match role {
        Role::Tool => (sample(), 2),
        Role::User => (plain(&[role]), 0),
        Role::Assistant => (plain(&[Role::User, role, Role::User]), 1),
        Role::System | Role::Developer => (plain(&[role, Role::User]), 0),
    };
    change(&mut chat.messages[index]);
    render(template, chat).is_some_and(|text| text.contains(SIGN) && !text.contains(&format!("'{SIGN}'}}]")))
}

fn shows_content(template: &Template, role: Role) -> bool {
    shows(template, role, |message| message.content = SIGN.into())
}

/// Whether the template writes the text and the calls of every message.
fn shows_whole(template: &Template, chat: Conversation) -> bool {
    let renderer = Renderer::new(template, None, chat);
    renderer.render(&[]).is_ok() && renderer.skipped(&[]).is_empty()
}

fn plain(roles: &[Role]) -> Conversation {
    Conversation { messages: roles.iter().copied().map(message).collect(), ..Conversation::default() }
}

fn render(template: &Template, chat: Conversation) -> Option<String> {
    Renderer::new(template, None, chat).render(&[]).ok()
}

/// Whether the template writes every system and developer message, wherever it stands.
fn shows_instructions(template: &Template) -> bool {
    use Role::{Assistant, Developer, System, User};
    shows_whole(template, plain(&[System, Developer, User, Assistant, System, User]))
}

/// Whether the template writes the reasoning before a call, other than by printing a list of parts as it stands.
fn shows_reasoning(template: &Template) -> bool {
    let mut chat = sample();
    chat.messages[1].reasoning = Some("probe_thought".into());
    let text = render(template, chat).unwrap_or_default();
    text.split_once("probe_thought").is_some_and(|(before, _)| !before.ends_with(['\'', '"']))
}

fn message(role: Role) -> Message {
    Message { role, content: "text".into(), ..Message::default() }
}

/// A question, a tool call and its result, in the form that most templates take.
pub(super) fn sample() -> Conversation {
    let id = Some("0".repeat(SHORT_ID));
    let call = ToolCall { id: id.clone(), name: "probe_tool".into(), arguments: json!({"probe_key": "text"}) };
    let properties = json!({"probe_key": {"type": "string", "description": "text"}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["probe_key"]});
    let function = json!({"name": "probe_tool", "description": "text", "parameters": parameters});
    Conversation {
        messages: vec![
            message(Role::User),
            Message { role: Role::Assistant, tool_calls: vec![call], ..Message::default() },
            Message { tool_call_id: id, ..message(Role::Tool) },
        ],
        tools: vec![json!({"type": "function", "function": function})],
        ..Conversation::default()
    }
}

/// A name is there to tell users apart. An assistant's is left alone, because the model would begin its reply with it.
fn sign_messages(chat: &mut Conversation) {
    for message in chat.messages.iter_mut().filter(|message| message.role == Role::User) {
        if let Some(name) = message.name.take().filter(|name| !name.is_empty()) {
            message.content = format!("{name}: {}", message.content);
        }
    }
}

/// DeepSeek's templates join a call's arguments to other text, so they need JSON and not an object.
fn quote_arguments(chat: &mut Conversation) {
    for call in chat.messages.iter_mut().flat_map(|message| &mut message.tool_calls) {
        if !call.arguments.is_string() {
            call.arguments = call.arguments.to_string().into();
        }
    }
}

/// Every API lets a tool go without a description or parameters, but gpt-oss's template does not.
fn complete_tools(chat: &mut Conversation) {
    for function in chat.tools.iter_mut().filter_map(|tool| tool.get_mut("function").and_then(Value::as_object_mut)) {
        function.entry("description").or_insert(json!(""));
        function.entry("parameters").or_insert(json!({"type": "object", "properties": {}}));
    }
}

/// Ollama's clients may give neither calls nor results an id. Results come in the order of their calls.
fn number_calls(chat: &mut Conversation) {
    let (mut calls, mut results) = (0, 0);
    let fill = |id: &mut Option<String>, count: &mut usize| {
        *count += 1;
        id.get_or_insert_with(|| format!("{count:0SHORT_ID$}"));
    };
    for message in &mut chat.messages {
        match message.role {
            Role::Tool => fill(&mut message.tool_call_id, &mut results),
            _ => results = calls,
        }
        message.tool_calls.iter_mut().for_each(|call| fill(&mut call.id, &mut calls));
    }
}

fn ids(chat: &mut Conversation) -> impl Iterator<Item = &mut String> {
    chat.messages.iter_mut().flat_map(|Message { tool_calls, tool_call_id, .. }| {
        tool_calls.iter_mut().map(|call| &mut call.id).chain([tool_call_id]).flatten()
    })
}

/// An id gives the same short one on every turn, which keeps the prefix cache valid.
fn shorten_ids(chat: &mut Conversation) {
    for id in ids(chat).filter(|id| id.len() != SHORT_ID) {
        let mut hasher = DefaultHasher::new();
        id.hash(&mut hasher);
        *id = format!("{:016x}", hasher.finish())[..SHORT_ID].to_owned();
    }
}

/// gpt-oss may both reason and remark before a call, and its template takes only one of the two.
fn fold_remarks(chat: &mut Conversation) {
    for message in chat.messages.iter_mut().filter(|message| !message.tool_calls.is_empty()) {
        if let Some(reasoning) = message.reasoning.as_mut().filter(|_| !message.content.is_empty()) {
            *reasoning += &format!("\n\n{}", std::mem::take(&mut message.content));
        }
    }
}
