//! What the flags ask of speculation.

/// No draft is longer, whatever the flags allow.
pub(crate) const LONGEST_DRAFT: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Speculation {
    /// Whether drafts come from the request's own tokens and its grammar.
    pub lookup: bool,
    /// Whether every draft is as long as it can be, whether or not that pays.
    pub is_fixed: bool,
    /// 0 turns speculation off.
    pub longest: usize,
    /// A draft model stops at a token to which it gives less than this.
    pub least_probability: f32,
}

impl Speculation {
    pub(crate) const OFF: Speculation =
        Speculation { lookup: false, is_fixed: false, longest: 0, least_probability: 0.0 };

    /// The most drafts in a step of so many sequences. Beyond two long ones, they seldom pay.
    pub(crate) fn draft_tokens(self, sequences: usize) -> usize {
        self.longest * if self.is_fixed { sequences } else { sequences.min(2) }
    }
}
