//! What the parser makes of a reply.

use super::call::Call;

/// A stretch of a reply, sorted by kind, in the order of the fields.
#[derive(Debug, Default)]
pub(crate) struct Delta {
    /// More of the arguments of the last call of an earlier stretch.
    pub(crate) arguments: String,
    pub(crate) reasoning: String,
    pub(crate) text: String,
    /// The last may be unfinished, if calls are streamed.
    pub(crate) calls: Vec<Call>,
}

impl Delta {
    pub(crate) fn append(&mut self, more: Delta) {
        self.continue_call(&more.arguments);
        self.reasoning += &more.reasoning;
        self.text += &more.text;
        self.calls.extend(more.calls);
    }

    pub(super) fn continue_call(&mut self, arguments: &str) {
        *self.calls.last_mut().map_or(&mut self.arguments, |last| &mut last.arguments) += arguments;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.arguments.is_empty() && self.reasoning.is_empty() && self.text.is_empty() && self.calls.is_empty()
    }
}

/// Something about a reply that the client should be told.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ParseWarning {
    /// What began as a tool call was given as text.
    MalformedCall,
    /// A call that was being streamed did not come to its end.
    BrokenCall,
    /// A call was not where or as it should be, and was read as it was meant.
    RepairedCall,
    /// Calls after the first were left out.
    ExtraCalls,
}
