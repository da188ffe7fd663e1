//! What was done to a request while it was read, so that it need not be refused.

use std::collections::BTreeMap;

/// So many of each kind are named, in so many characters each.
const MOST_NAMED: usize = 16;
const LONGEST_NAME: usize = 120;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::api) enum Omission {
    Field,
    Content,
    Tool,
    Arguments,
    Surrogate,
}

/// For each kind, the first places that had it, and how many others did.
#[derive(Debug, Default)]
pub(in crate::api) struct Omissions(BTreeMap<Omission, (Vec<String>, usize)>);

impl Omissions {
    /// A field that many messages have is named once.
    pub(in crate::api) fn add(&mut self, omission: Omission, place: &str) {
        let (named, others) = self.0.entry(omission).or_default();
        let place: String = place.chars().take(LONGEST_NAME).collect();
        let shape = |place: &str| place.replace(|letter: char| letter.is_ascii_digit(), "");
        let repeats =
            |known: &String| omission == Omission::Field && place.contains('[') && shape(known) == shape(&place);
        match named.contains(&place) {
            true => {}
            false if named.len() == MOST_NAMED || named.iter().any(repeats) => *others += 1,
            false => named.push(place),
        }
    }

    /// Each warning's code and message.
    pub(super) fn warnings(self) -> impl Iterator<Item = (&'static str, String)> {
        self.0.into_iter().map(|(omission, (named, others))| {
            let (code, what) = match omission {
                Omission::Field => ("fields_not_read", "these fields are not read, and have no effect"),
                Omission::Content => ("content_omitted", "the model reads only text, so these are left out"),
                Omission::Tool => {
                    ("tools_not_offered", "only function tools are offered to the model, so these are not")
                }
                Omission::Arguments => {
                    ("call_arguments_wrapped", "these are no JSON objects, so each is given inside one")
                }
                Omission::Surrogate => ("invalid_unicode_replaced", "half of a surrogate pair is read as U+FFFD in"),
            };
            let others = if others > 0 { format!(", and {others} more") } else { String::new() };
            (code, format!("{what}: {}{others}", named.join(", ")))
        })
    }
}
