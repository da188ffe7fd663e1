//! Python's notation for a call's arguments and for literals. JSON is read wherever it comes.

use serde_json::Value;
use serde_json::value::RawValue;

use super::call::CallError::{self, Malformed, Unfinished};
use super::lark::{Lark, quote};

/// As deep as the JSON parser goes.
const MOST_LEVELS: usize = 128;
/// What may follow a value.
const AFTER_VALUE: [char; 5] = [',', ':', ')', ']', '}'];

/// Tools' parameters often have a hyphen or a dot, and models write those as they are.
pub(super) fn is_keyword(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|letter| letter.is_alphanumeric() || "_-.$".contains(letter))
}

/// The arguments in the parentheses that `text` begins with, as a JSON object, and the text after them.
pub(super) fn read_arguments(text: &str) -> Result<(String, &str), CallError> {
    let mut reader = LiteralReader { rest: text, json: String::new() };
    reader.expect('(')?;
    if reader.rest.trim_start().starts_with('{') {
        reader.value(0)?;
        reader.expect(')')?;
    } else {
        reader.items(')', ['{', '}'], |reader| {
            let name;
            (name, reader.rest) =
                reader.rest.split_once('=').filter(|(name, _)| is_keyword(name.trim())).ok_or(Malformed)?;
            reader.json += &format!("{}:", Value::from(name.trim()));
            reader.value(1)
        })?;
    }
    Ok((reader.json, reader.rest))
}

struct LiteralReader<'a> {
    rest: &'a str,
    json: String,
}

impl LiteralReader<'_> {
    fn takes(&mut self, sign: char) -> bool {
        self.rest.trim_start().strip_prefix(sign).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, sign: char) -> Result<(), CallError> {
        if self.takes(sign) { Ok(()) } else { Err(Malformed) }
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
                self.json.push(',');
            }
            item(self)?;
        }
        self.json.push(brackets[1]);
        Ok(())
    }

    fn value(&mut self, depth: usize) -> Result<(), CallError> {
        if depth == MOST_LEVELS {
            return Err(Malformed);
        }
        let inner = |reader: &mut Self| reader.value(depth + 1);
        if self.takes('{') {
            return self.items('}', ['{', '}'], |reader| {
                inner(reader).and_then(|()| reader.expect(':'))?;
                reader.json.push(':');
                inner(reader)
            });
        }
        if let Some((_, close)) = [('[', ']'), ('(', ')')].into_iter().find(|(open, _)| self.takes(*open)) {
            return self.items(close, ['[', ']'], inner);
        }
        self.rest = self.rest.trim_start();
        if let Some(quote) = ["\"\"\"", "'''", "\"", "'"].into_iter().find(|quote| self.rest.starts_with(quote)) {
            return self.string(quote);
        }
        let word;
        (word, self.rest) = self.rest.split_at(self.rest.find(AFTER_VALUE).unwrap_or(self.rest.len()));
        self.json += literal(word.trim())?;
        Ok(())
    }

    /// Templates print past strings with nothing escaped, and models follow them. So a string may hold line breaks, and
    /// ends only at a quote that is followed by what may follow a value.
    fn string(&mut self, quote: &str) -> Result<(), CallError> {
        let (mut rest, mut units) = (&self.rest[quote.len()..], Vec::new());
        let ends = |after: &&str| after.trim_start().chars().next().is_none_or(|next| AFTER_VALUE.contains(&next));
        self.rest = loop {
            if let Some(after) = rest.strip_prefix(quote).filter(ends) {
                break after;
            }
            let letter = rest.chars().next().ok_or(Unfinished)?;
            let (code, length) = rest.strip_prefix('\\').and_then(escape).unwrap_or((letter.into(), letter.len_utf8()));
            // JSON writes a character past 16 bits as two escapes, neither of which is a character.
            match char::from_u32(code) {
                Some(letter) => units.extend_from_slice(letter.encode_utf16(&mut [0; 2])),
                None => units.push(u16::try_from(code).map_err(|_| Malformed)?),
            }
            rest = &rest[length..];
        };
        self.json += &Value::from(String::from_utf16_lossy(&units)).to_string();
        Ok(())
    }
}

/// A number or a constant, as JSON spells it.
pub(super) fn literal(word: &str) -> Result<&str, CallError> {
    match word {
        "None" => Ok("null"),
        "True" => Ok("true"),
        "False" => Ok("false"),
        word => serde_json::from_str::<&RawValue>(word).map(RawValue::get).map_err(|_| Malformed),
    }
}

/// What the text after a backslash stands for, and its length with the backslash. An unknown escape is left as it is.
fn escape(text: &str) -> Option<(u32, usize)> {
    let hexadecimal = |digits: usize| Some((u32::from_str_radix(text.get(1..=digits)?, 16).ok()?, 2 + digits));
    let letter = match text.chars().next()? {
        'x' => return hexadecimal(2),
        'u' => return hexadecimal(4),
        'U' => return hexadecimal(8),
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        'b' => '\x08',
        'f' => '\x0c',
        same @ ('\\' | '\'' | '"' | '/') => same,
        _ => return None,
    };
    Some((letter.into(), 2))
}

impl Lark {
    /// Any keyword but these.
    pub(super) fn other_keyword<'a>(&mut self, listed: impl Iterator<Item = &'a str>) -> String {
        let listed: Vec<_> = listed.chain([""]).map(quote).collect();
        self.define("KEY", &format!("/[a-zA-Z0-9_.$-]{{1,64}}/ & ~({})", listed.join(" | ")))
    }
}
