//! Moves the messages that a template would skip or refuse to where it shows them.
//!
//! This comes after trimming, which has to see the roles that the request gave.

use super::conversation::{Message, Role};
use super::turns::in_turns;
use crate::output::Syntax;

/// What a template has no place for.
#[derive(Clone, Copy, Default)]
pub(super) struct Gaps {
    /// Any system message but one at the start.
    pub later_instructions: bool,
    /// Any system message at all.
    pub instructions: bool,
    pub calls: bool,
    pub results: bool,
    /// A result that follows no call.
    pub stray_results: bool,
    /// Two turns of one speaker in a row, or a chat that the user does not open.
    pub turns: bool,
    /// A chat in which the user says nothing.
    pub silence: bool,
}

impl Gaps {
    /// Whether this is a tool's call or result that has to be given as plain text.
    pub(super) fn makes_text_of(self, messages: &[Message], index: usize) -> bool {
        (self.calls && !messages[index].tool_calls.is_empty())
            || self.lacks_result(&messages[index], &messages[..index])
    }

    fn lacks_result(self, message: &Message, earlier: &[Message]) -> bool {
        let is_stray = earlier.last().is_none_or(|last| last.role != Role::Tool && last.tool_calls.is_empty());
        message.role == Role::Tool && (self.results || (self.stray_results && is_stray && !self.calls))
    }

    pub(super) fn affect(self, messages: &[Message]) -> bool {
        let is_moved = |index: usize| messages[index].role.instructs() && self.moves_instructions(index == 0);
        self.wants_turns(messages)
            || (0..messages.len()).any(|index| self.makes_text_of(messages, index) || is_moved(index))
    }

    fn wants_turns(self, messages: &[Message]) -> bool {
        self.turns || (self.silence && messages.iter().all(|message| message.role != Role::User))
    }

    /// The messages as the template takes them, and the origins of those that were out of turn.
    pub(super) fn rearrange(
        self,
        messages: impl Iterator<Item = Message>,
        syntax: Syntax,
    ) -> (Vec<Message>, Vec<usize>) {
        let messages = self.with_roles_changed(messages, syntax);
        if self.wants_turns(&messages) { in_turns(messages) } else { (messages, Vec::new()) }
    }

    fn moves_instructions(self, is_first: bool) -> bool {
        self.instructions || (self.later_instructions && !is_first)
    }

    /// A later system message stays where it is, as part of the message beside it, because agents add one every few
    /// turns, and moving it to the start would spoil the prefix cache each time.
    fn with_roles_changed(self, messages: impl Iterator<Item = Message>, syntax: Syntax) -> Vec<Message> {
        // What became a user's message is joined to a real one beside it, as many templates need the roles to alternate.
        let (mut arranged, mut last_is_made) = (Vec::<Message>::new(), false);
        for mut message in messages {
            if self.calls {
                for call in std::mem::take(&mut message.tool_calls) {
                    let content = syntax.spell(&call.name, &call.arguments);
                    message.append(Message { content, ..Message::default() });
                }
            }
            let instructs = message.role.instructs() && self.moves_instructions(arranged.is_empty());
            let is_text = self.lacks_result(&message, &arranged);
            if is_text {
                message.content = format!("<tool_response>\n{}\n</tool_response>", message.content);
            }
            let is_made = instructs || is_text;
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
