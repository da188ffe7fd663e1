//! The rules for Python's notation for a call's arguments.

use super::lark::{Lark, quote};

/// Tools' parameters often have a hyphen or a dot, and models write those as they are.
pub(super) fn is_keyword(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|letter| letter.is_alphanumeric() || "_-.$".contains(letter))
}

impl Lark {
    /// Any string in single quotes.
    pub(super) fn single_quoted(&mut self) -> String {
        self.define("STRING", r"/'([^'\\]|\\[^\n])*'/")
    }

    /// Any keyword but these.
    pub(super) fn other_keyword<'a>(&mut self, listed: impl Iterator<Item = &'a str>) -> String {
        let listed: Vec<_> = listed.chain([""]).map(quote).collect();
        self.define("KEY", &format!("/[a-zA-Z0-9_.$-]{{1,64}}/ & ~({})", listed.join(" | ")))
    }
}
