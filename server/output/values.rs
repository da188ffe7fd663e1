//! Reads a value as models write one, and gives it as JSON: JSON itself, even with raw line breaks or a comma too many,
//! Python's literals, and Gemma 4's bare keys and delimited strings. A value of another type than its schema's is
//! converted where that loses nothing. Numbers keep their digits.
//!
//! What has been given of an unfinished value stays the same however it goes on, so it can be streamed.

use serde_json::Value;
use serde_json::value::RawValue;

use super::call::CallError::{self, Malformed, Unfinished};
use super::delimited::{DELIMITER, PUNCTUATION};
use super::python::is_keyword;
use super::schema::Expected;

/// As deep as the JSON parser goes.
const MOST_LEVELS: usize = 127;
/// What may follow a value.
const AFTER_VALUE: [char; 5] = [',', ':', ')', ']', '}'];
const QUOTES: [&str; 5] = [DELIMITER, "\"\"\"", "'''", "\"", "'"];
/// No escape or quote is longer than this.
const LOOKAHEAD: usize = 12;

pub(super) struct ValueReader<'a> {
    pub rest: &'a str,
    pub json: String,
    /// Whether a value was converted to its schema's type.
    pub has_converted: bool,
}

impl<'a> ValueReader<'a> {
    pub fn new(text: &'a str) -> Self {
        ValueReader { rest: text, json: String::new(), has_converted: false }
    }

    /// The JSON of a text that is one value, and whether anything in it was converted.
    pub fn whole(text: &str, expected: &Expected, depth: usize) -> Option<(String, bool)> {
        let ended = format!("{text},");
        let mut reader = ValueReader::new(&ended);
        reader.value(expected, depth).ok()?;
        (reader.rest.trim() == ",").then_some((reader.json, reader.has_converted))
    }

    pub fn takes(&mut self, sign: char) -> bool {
        self.rest.trim_start().strip_prefix(sign).map(|rest| self.rest = rest).is_some()
    }

    pub fn expect(&mut self, sign: char) -> Result<(), CallError> {
        match self.takes(sign) {
            true => Ok(()),
            false if self.rest.trim_start().is_empty() => Err(Unfinished),
            false => Err(Malformed),
        }
    }

    pub fn value(&mut self, expected: &Expected, depth: usize) -> Result<(), CallError> {
        self.rest = self.rest.trim_start();
        let (start, source) = (self.json.len(), self.rest);
        let read = self.as_written(expected, depth);
        if expected.allows(&self.json[start..]) {
            return read;
        }
        let written = self.json.split_off(start);
        read?;
        let converted = convert(&written, &source[..source.len() - self.rest.len()], expected, depth);
        self.has_converted |= converted.is_some();
        self.json += &converted.unwrap_or(written);
        Ok(())
    }

    /// A call's arguments in Python's parentheses: by keyword, or as one object.
    pub fn keywords(&mut self, expected: &Expected) -> Result<(), CallError> {
        self.expect('(')?;
        if self.rest.trim_start().starts_with('{') {
            return self.value(expected, 0).and_then(|()| self.expect(')'));
        }
        self.items(')', ['{', '}'], |reader| {
            let name = reader.word(|letter| "=,()<".contains(letter))?;
            reader.expect('=').and_then(|()| is_keyword(name).then_some(()).ok_or(Malformed))?;
            reader.member(name, expected, 0)
        })
    }

    /// A key and its colon.
    pub fn key(&mut self) -> Result<String, CallError> {
        let key = match self.quote() {
            Some(quote) => self.string(quote).map_err(|_| Unfinished)?,
            None => self.word(|letter| PUNCTUATION.contains(&letter) || letter == '\n')?.to_owned(),
        };
        self.expect(':').map(|()| key)
    }

    /// Writes a string, or the beginning of one.
    pub fn write_string(&mut self, text: Result<&str, &str>) {
        let (Ok(known) | Err(known)) = text;
        self.json += &Value::from(known).to_string();
        self.json.truncate(self.json.len() - usize::from(text.is_err()));
    }

    fn as_written(&mut self, expected: &Expected, depth: usize) -> Result<(), CallError> {
        if depth == MOST_LEVELS {
            return Err(Malformed);
        }
        if self.takes('{') {
            return self
                .items('}', ['{', '}'], |reader| reader.key().and_then(|key| reader.member(&key, expected, depth)));
        }
        if let Some((_, close)) = [('[', ']'), ('(', ')')].into_iter().find(|(open, _)| self.takes(*open)) {
            let item = expected.item();
            return self.items(close, ['[', ']'], |reader| reader.value(&item, depth + 1));
        }
        if let Some(quote) = self.quote() {
            let text = self.string(quote);
            self.write_string(text.as_deref().map_err(String::as_str));
            return text.map(drop).map_err(|_| Unfinished);
        }
        let word = self.word(|letter| letter.is_whitespace() || AFTER_VALUE.contains(&letter) || letter == '<')?;
        self.json += literal(word).ok_or(Malformed)?;
        Ok(())
    }

    fn member(&mut self, key: &str, object: &Expected, depth: usize) -> Result<(), CallError> {
        self.write_string(Ok(key));
        self.separator(':');
        self.value(&object.member(key), depth + 1)
    }

    /// Up to `close`, which a comma may come before. They are written between `brackets`.
    fn items(
        &mut self,
        close: char,
        brackets: [char; 2],
        item: impl Fn(&mut Self) -> Result<(), CallError>,
    ) -> Result<(), CallError> {
        self.json.push(brackets[0]);
        let mut is_first = true;
        while !self.takes(close) {
            if !std::mem::take(&mut is_first) {
                self.expect(',')?;
                if self.takes(close) {
                    break;
                }
                if !self.rest.trim_start().is_empty() {
                    self.separator(',');
                }
            }
            item(self)?;
        }
        self.json.push(brackets[1]);
        Ok(())
    }

    /// With a space after it, if the model wrote one.
    fn separator(&mut self, sign: char) {
        self.json.push(sign);
        self.json += if self.rest.starts_with(' ') { " " } else { "" };
    }

    fn word(&mut self, ends: impl Fn(char) -> bool) -> Result<&'a str, CallError> {
        let (text, word);
        text = self.rest.trim_start();
        (word, self.rest) = text.split_at(text.find(ends).ok_or(Unfinished)?);
        Some(word.trim_end()).filter(|word| !word.is_empty()).ok_or(Malformed)
    }

    fn quote(&mut self) -> Option<&'static str> {
        self.rest = self.rest.trim_start();
        QUOTES.into_iter().find(|quote| self.rest.starts_with(quote))
    }

    /// Models leave quotes unescaped, and between delimiters nothing is escaped at all. So a string ends only at a quote
    /// that is followed by what may follow a value. The error is as much as is certain of one that has not ended.
    fn string(&mut self, quote: &str) -> Result<String, String> {
        let (mut rest, mut text, mut settled) = (&self.rest[quote.len()..], String::new(), 0);
        while let Some(letter) = rest.chars().next() {
            if rest.len() >= LOOKAHEAD {
                settled = text.len();
            }
            match rest.strip_prefix(quote).map(str::trim_start) {
                Some("") => break,
                Some(after) if after.starts_with(AFTER_VALUE) => {
                    self.rest = &rest[quote.len()..];
                    return Ok(text);
                }
                _ => {}
            }
            let (letter, length) = escape(rest).filter(|_| quote != DELIMITER).unwrap_or((letter, letter.len_utf8()));
            text.push(letter);
            rest = &rest[length..];
        }
        text.truncate(settled);
        Err(text)
    }
}

/// A value that its schema does not allow, as one that it does. `source` is how the model wrote it.
fn convert(json: &str, source: &str, expected: &Expected, depth: usize) -> Option<String> {
    let converted = match (serde_json::from_str::<String>(json), json.split_once('.')) {
        (Ok(text), _) => ValueReader::whole(&text, expected, depth + 1)?.0,
        (_, Some((whole, zeros))) if zeros.bytes().all(|digit| digit == b'0') && expected.allows(whole) => whole.into(),
        _ if json == "null" => return None,
        _ => Value::from(source).to_string(),
    };
    expected.allows(&converted).then_some(converted)
}

/// A number or a constant, as JSON spells it.
pub(super) fn literal(word: &str) -> Option<&str> {
    match word {
        "None" => Some("null"),
        "True" => Some("true"),
        "False" => Some("false"),
        word => serde_json::from_str::<&RawValue>(word).map(RawValue::get).ok(),
    }
}

/// What the escape that `text` begins with stands for, and its length. An unknown one is left as it is.
fn escape(text: &str) -> Option<(char, usize)> {
    let code = |at: usize, digits: usize| u32::from_str_radix(text.get(at..at + digits)?, 16).ok();
    let (code, length) = match text.strip_prefix('\\')?.chars().next()? {
        'x' => (code(2, 2)?, 4),
        'U' => (code(2, 8)?, 10),
        'u' => match (code(2, 4)?, code(8, 4).filter(|_| text.get(6..8) == Some("\\u"))) {
            (high @ 0xd800..0xdc00, Some(low @ 0xdc00..0xe000)) => (0x10000 + ((high & 0x3ff) << 10 | low & 0x3ff), 12),
            (code, _) => (code, 6),
        },
        'n' => (0x0a, 2),
        'r' => (0x0d, 2),
        't' => (0x09, 2),
        'b' => (0x08, 2),
        'f' => (0x0c, 2),
        same @ ('\\' | '\'' | '"' | '/') => (same.into(), 2),
        _ => return None,
    };
    Some((char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER), length))
}
