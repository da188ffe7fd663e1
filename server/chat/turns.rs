//! Makes a chat into one whose speakers take turns, for the templates that refuse any other.
//!
//! As in Mistral's, calls and their results do not count as turns.

use super::conversation::{Message, Role};

/// What stands where a speaker has said nothing.
const OPENING: &str = "(The chat begins.)";
const ACKNOWLEDGEMENT: &str = "Understood.";
const PROMPTING: &str = "(Go on.)";

/// The messages in turns, and the origins of those that were out of theirs.
pub(super) fn in_turns(messages: Vec<Message>) -> (Vec<Message>, Vec<usize>) {
    let (mut arranged, mut moved, mut last_speaker) = (Vec::<Message>::new(), Vec::new(), None);
    let filler = |role, content: &str| Message { role, content: content.into(), ..Message::default() };
    for message in messages {
        if matches!(message.role, Role::User | Role::Assistant) {
            let is_turn = message.tool_calls.is_empty();
            if let Some(last) =
                arranged.last_mut().filter(|last| last.role == message.role && last.tool_calls.is_empty())
            {
                // Text that turns out to lead up to a call was no turn.
                last_speaker = if is_turn { last_speaker } else { Some(Role::User) };
                moved.extend(&message.origins);
                last.append(message);
                continue;
            }
            let missing = match (last_speaker, message.role) {
                (None, Role::Assistant) => Some(filler(Role::User, OPENING)),
                (Some(Role::User), Role::User) => Some(filler(Role::Assistant, ACKNOWLEDGEMENT)),
                (Some(Role::Assistant), Role::Assistant) => Some(filler(Role::User, PROMPTING)),
                _ => None,
            };
            moved.extend(missing.iter().flat_map(|_| &message.origins));
            last_speaker = Some(if is_turn { message.role } else { Role::User });
            arranged.extend(missing);
        }
        arranged.push(message);
    }
    if last_speaker.is_none() {
        moved.extend(arranged.last().into_iter().flat_map(|last| &last.origins));
        arranged.push(filler(Role::User, OPENING));
    }
    (arranged, moved)
}
