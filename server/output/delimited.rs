//! Gemma 4's notation for arguments: JSON with bare keys, and strings that stand unescaped between two delimiters.
//!
//! Plain JSON is read wherever it comes, since models slip into it, and a grammar falls back on it for what the notation
//! cannot be held to.

use serde_json::Value;

use super::call::CallError::{self, Malformed, Unfinished};
use super::lark::{Lark, quote, repeated, without};

pub(super) const DELIMITER: &str = "<|\"|>";
/// As deep as the JSON parser goes.
const MOST_LEVELS: usize = 128;
/// What ends a word that is not in quotes.
const PUNCTUATION: [char; 8] = [',', ':', '{', '}', '[', ']', '"', '<'];

/// The value that `text` begins with, as JSON, and the text after it. Numbers keep their digits.
pub(super) fn read(text: &str) -> Result<(String, &str), CallError> {
    let mut reader = ValueReader { rest: text, json: String::new() };
    reader.value(0).map(|()| (reader.json, reader.rest))
}

struct ValueReader<'a> {
    rest: &'a str,
    json: String,
}

impl<'a> ValueReader<'a> {
    /// Passes on a sign, if it is next.
    fn sign(&mut self, sign: char) -> bool {
        self.rest = self.rest.trim_start();
        let rest = self.rest.strip_prefix(sign);
        rest.inspect(|rest| self.rest = rest).inspect(|_| self.json.push(sign)).is_some()
    }

    fn value(&mut self, depth: usize) -> Result<(), CallError> {
        let Some(close) = [('{', '}'), ('[', ']')].into_iter().find(|(open, _)| self.sign(*open)).map(|pair| pair.1)
        else {
            return if self.string()? { Ok(()) } else { self.literal() };
        };
        if depth == MOST_LEVELS {
            return Err(Malformed);
        }
        let mut is_first = true;
        while !self.sign(close) {
            if !(std::mem::take(&mut is_first) || self.sign(',')) {
                return Err(Malformed);
            }
            if close == '}' {
                self.key()?;
            }
            self.value(depth + 1)?;
        }
        Ok(())
    }

    fn key(&mut self) -> Result<(), CallError> {
        if !self.string()? {
            let key = self.word()?;
            self.json += &Value::from(key).to_string();
        }
        if self.sign(':') { Ok(()) } else { Err(Malformed) }
    }

    fn word(&mut self) -> Result<&'a str, CallError> {
        let word;
        (word, self.rest) = self.rest.split_at(self.rest.find(PUNCTUATION).ok_or(Malformed)?);
        Some(word.trim()).filter(|word| !word.is_empty()).ok_or(Malformed)
    }

    /// The template prints a missing value as Python does, and the model follows it.
    fn literal(&mut self) -> Result<(), CallError> {
        let word = self.word()?;
        self.json += super::python::literal(word)?;
        Ok(())
    }

    /// Says whether there was one. Nothing is escaped between delimiters, and an agent may be writing about this very
    /// syntax, so only one that is followed by what may follow a string ends it.
    fn string(&mut self) -> Result<bool, CallError> {
        self.rest = self.rest.trim_start();
        if let Some(inside) = self.rest.strip_prefix(DELIMITER) {
            let after = |end: usize| &inside[end + DELIMITER.len()..];
            let mut ends = inside.match_indices(DELIMITER).map(|(end, _)| end);
            let end = ends.find(|end| after(*end).trim_start().starts_with([',', ':', '}', ']'])).ok_or(Unfinished)?;
            self.json += &Value::from(&inside[..end]).to_string();
            self.rest = after(end);
        } else if self.rest.starts_with('"') {
            let string;
            (string, self.rest) = super::call::split_json(self.rest)?;
            self.json += string;
        } else {
            return Ok(false);
        }
        Ok(true)
    }
}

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
        (!key.is_empty() && key.trim() == key && !key.contains(PUNCTUATION)).then(|| self.define("KEY", &quote(key)))
    }

    /// Any key without quotes or spaces but these.
    pub(super) fn other_bare_key<'a>(&mut self, listed: impl Iterator<Item = &'a str>) -> String {
        let listed: Vec<_> = listed.chain([""]).map(quote).collect();
        self.define("KEY", &format!(r#"/[^\s,:{{}}\[\]"<]{{1,64}}/ & ~({})"#, listed.join(" | ")))
    }
}
