//! Finds out what a template needs by trying small conversations on it.
//!
//! Agents send things that many templates were not written for, such as a tool with no description. Each has a
//! [`Repair`], which is used only for a template that fails without it, so the others see the request as it was sent.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Value, json};

use super::draft::Draft;
use super::reply::Syntax;
use super::template::Template;
use super::{Conversation, Message, Role, ToolCall};

/// The length of the only ids that Mistral's templates accept.
const SHORT_ID: usize = 9;

/// Says the same thing in a way that more templates take.
pub(super) type Repair = fn(&mut Conversation);

/// Each repair, with a change to [`sample`] that calls for it.
const REPAIRS: [(Repair, Repair); 4] = [
    (quote_arguments, |_| {}),
    (complete_tools, |chat| chat.tools = vec![json!({"type": "function", "function": {"name": "probe_tool"}})]),
    (shorten_ids, |chat| ids(chat).for_each(|id| *id = "call_with_a_long_id".into())),
    (fold_remarks, |chat| {
        chat.messages[1].content = "text".into();
        chat.messages[1].reasoning = Some("text".into());
    }),
];

/// Fills in a template's repairs and the syntax of its model's replies.
pub(super) fn examine(template: &mut Template, source: &str) {
    for (repair, call_for_it) in REPAIRS {
        let mut chat = sample();
        call_for_it(&mut chat);
        if render(template, chat.clone()).is_none() {
            repair(&mut chat);
            template.repairs.extend(render(template, chat).map(|_| repair));
        }
    }
    if !shows_instructions(template) {
        // If folding does not help either, the template's own refusal is the clearer answer.
        template.folds_instructions = true;
        template.folds_instructions = shows_instructions(template);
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
}

fn render(template: &Template, chat: Conversation) -> Option<String> {
    Draft::new(template, None, chat).render(&[]).ok()
}

/// Whether the template writes every system and developer message, wherever it stands.
fn shows_instructions(template: &Template) -> bool {
    use Role::{Assistant, Developer, System, User};
    let messages = [System, Developer, User, Assistant, System, User].map(message).into();
    let draft = Draft::new(template, None, Conversation { messages, ..Conversation::default() });
    draft.render(&[]).is_ok() && draft.skipped(&[]).is_empty()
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
