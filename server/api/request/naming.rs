//! The names that differ between dialects, where shared code has to speak of a request.

use std::fmt;

/// What a request's reply and its lines in the log have in common.
#[derive(Clone, Copy)]
pub(in crate::api) struct RequestId {
    prefix: &'static str,
    number: u128,
}

impl RequestId {
    /// The id of a part of the same reply.
    pub(in crate::api) fn with_prefix(self, prefix: &'static str) -> RequestId {
        RequestId { prefix, ..self }
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{:032x}", self.prefix, self.number)
    }
}

impl serde::Serialize for RequestId {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[derive(Clone, Copy)]
pub(in crate::api) struct Naming {
    pub(in crate::api) id: RequestId,
    /// The field that holds a chat.
    pub(in crate::api) chat_field: &'static str,
    /// What to do about a chat that is too long and may not be trimmed.
    pub(in crate::api) chat_advice: &'static str,
}

impl Naming {
    /// A new id, with OpenAI's names for the rest.
    pub(in crate::api) fn new(prefix: &'static str) -> Naming {
        Naming {
            id: RequestId { prefix, number: rand::random() },
            chat_field: "messages",
            chat_advice: "Shorten the chat, or set truncation to auto to have its oldest messages dropped.",
        }
    }
}
