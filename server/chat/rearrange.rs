//! Moves the messages that a template would skip or refuse to where it shows them.
//!
//! This comes after trimming, which has to see the roles that the request gave.

use serde_json::json;

use super::conversation::{Message, Role};

/// What a template has no place for.
#[derive(Clone, Copy, Default)]
pub(super) struct Gaps {
    /// Any system message but one at the start.
    pub later_instructions: bool,
    /// Any system message at all.
    pub instructions: bool,
    pub calls: bool,
    pub results: bool,
}

impl Gaps {
    /// Whether this is a tool's call or result that has to be given as plain text.
    pub(super) fn makes_text_of(self, message: &Message) -> bool {
        (self.calls && !message.tool_calls.is_empty()) || (self.results && message.role == Role::Tool)
    }

    pub(super) fn affect(self, messages: &[Message]) -> bool {
        messages.iter().enumerate().any(|(index, message)| {
            self.makes_text_of(message) || (message.role.instructs() && self.moves_instructions(index == 0))
        })
    }

    fn moves_instructions(self, is_first: bool) -> bool {
        self.instructions || (self.later_instructions && !is_first)
    }

    /// A later system message stays where it is, as part of the message beside it, because agents add one every few
    /// turns, and moving it to the start would spoil the prefix cache each time.
    pub(super) fn rearrange(self, messages: impl Iterator<Item = Message>) -> Vec<Message> {
        // What became a user's message is joined to a real one beside it, as many templates need the roles to alternate.
        let (mut arranged, mut last_is_made) = (Vec::<Message>::new(), false);
        for mut message in messages {
            if self.calls {
                for call in std::mem::take(&mut message.tool_calls) {
                    let content = json!({"name": call.name, "arguments": call.arguments}).to_string();
                    message.append(Message { content, ..Message::default() });
                }
            }
            let instructs = message.role.instructs() && self.moves_instructions(arranged.is_empty());
            let is_made = instructs || (self.results && message.role == Role::Tool);
            let joins = |last: &Message| match last.role {
                Role::User if is_made => true,
                Role::User => last_is_made && message.role == Role::User,
                role => instructs && role != Role::Assistant,
            };
            let next_is_made = is_made && (last_is_made || !arranged.last().is_some_and(joins));
            match arranged.last_mut().filter(|last| joins(last)) {
                Some(last) => last.append(message),
                None if is_made => {
                    arranged.push(Message { role: Role::User, tool_call_id: None, name: None, ..message })
                }
                None => arranged.push(message),
            }
            last_is_made = next_is_made;
        }
        arranged
    }
}
