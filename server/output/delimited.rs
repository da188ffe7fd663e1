//! The rules for Gemma 4's notation for arguments: JSON with bare keys, and strings that stand unescaped between two
//! delimiters. A grammar falls back on plain JSON for what the notation cannot be held to.

use super::lark::{Lark, quote, repeated, without};

pub(super) const DELIMITER: &str = "<|\"|>";
/// What ends a key that is not in quotes.
pub(super) const PUNCTUATION: [char; 8] = [',', ':', '{', '}', '[', ']', '"', '<'];

impl Lark {
    /// A string of `least` to `most` characters.
    pub(super) fn delimited_string(&mut self, least: u64, most: Option<u64>) -> String {
        self.delimited(&format!("{} & {}", repeated("/(?s:.)/", least, most), without(&[DELIMITER])))
    }

    /// One of these strings, unless the notation cannot write them all.
    pub(super) fn delimited_one_of(&mut self, texts: &[&str]) -> Option<String> {
        let quoted: Vec<_> = texts.iter().map(|text| quote(text)).collect();
        texts.iter().all(|text| !text.contains(DELIMITER)).then(|| self.delimited(&quoted.join(" | ")))
    }

    fn delimited(&mut self, body: &str) -> String {
        self.define("STRING", &format!("{delimiter} ({body}) {delimiter}", delimiter = quote(DELIMITER)))
    }

    /// This key, if it can stand without quotes.
    pub(super) fn bare_key(&mut self, key: &str) -> Option<String> {
        let is_bare = !key.is_empty() && key.trim() == key && !key.contains(PUNCTUATION) && !key.contains(['\'', '\n']);
        is_bare.then(|| self.define("KEY", &quote(key)))
    }

    /// Any key without quotes or spaces but these.
    pub(super) fn other_bare_key<'a>(&mut self, listed: impl Iterator<Item = &'a str>) -> String {
        let listed: Vec<_> = listed.chain([""]).map(quote).collect();
        self.define("KEY", &format!(r#"/[^\s,:{{}}\[\]"'<]{{1,64}}/ & ~({})"#, listed.join(" | ")))
    }
}
