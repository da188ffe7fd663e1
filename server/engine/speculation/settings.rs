//! What the flags ask of speculation.

/// No draft is longer, whatever the flags allow.
pub(crate) const LONGEST_DRAFT: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Speculation {
    /// Whether drafts come from the request's own tokens and its grammar.
    pub lookup: bool,
    /// A shorter draft is not verified. If this is the longest too, a draft is verified whether or not it pays.
    pub shortest: usize,
    /// 0 turns speculation off.
    pub longest: usize,
    /// A draft model stops at a token to which it gives less than this.
    pub least_probability: f32,
}

impl Speculation {
    pub(crate) const OFF: Speculation = Speculation { lookup: false, shortest: 0, longest: 0, least_probability: 0.0 };

    /// The most drafts in a step of so many sequences. Beyond two long ones, they seldom pay.
    pub(crate) fn draft_tokens(self, sequences: usize) -> usize {
        (self.longest * sequences.min(2)).max(self.shortest * sequences)
    }

    pub(super) fn is_fixed(self) -> bool {
        self.shortest == self.longest
    }
}
