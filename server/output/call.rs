//! Reads one block of tool calls by following its syntax piece by piece, as far as the text goes.

use serde_json::Value;
use serde_json::value::RawValue;

use self::CallError::{Malformed, Unfinished};
use super::OutputFormat;
use super::schema::Expected;
use super::syntax::{Calls, Pair, Piece};
use super::values::{ValueReader, literal};

/// A fault with more than so many bytes after it cannot be a marker or a name that is only half written.
pub(super) const LONGEST_PIECE: usize = 96;

/// A call that the model made, or the beginning of one.
#[derive(Clone, Debug, Default)]
pub(crate) struct Call {
    /// Empty until it is handed on.
    pub(crate) id: String,
    pub(crate) name: String,
    /// A JSON object.
    pub(crate) arguments: String,
}

impl Call {
    /// The arguments, if they are whole.
    pub(crate) fn input(&self) -> Option<Value> {
        serde_json::from_str(&self.arguments).ok()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum CallError {
    /// The text ends inside a value, so more of it may yet make a call.
    Unfinished,
    Malformed,
}

/// What a text that begins with a block holds.
pub(super) struct Reading<'a> {
    /// After an error, the last is the one that was being read.
    pub calls: Vec<Call>,
    pub error: Option<CallError>,
    /// What follows the block, or the error.
    pub rest: &'a str,
    /// Whether a call was not as its syntax and its schema have it.
    pub is_repaired: bool,
}

impl Reading<'_> {
    /// Whether the error stays, however the text goes on.
    pub fn has_failed(&self) -> bool {
        self.error == Some(Malformed) && self.rest.trim_start().len() > LONGEST_PIECE
    }
}

/// How sure it is that a block is one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Evidence {
    Marked,
    /// It has no opening marker, but a call's own first one.
    Bare,
    /// It has its marker, but stands in the reasoning.
    Drafted,
    /// It has no marker at all, and may be an answer in JSON.
    Guessed,
}

impl Evidence {
    /// Whether it takes the name of one of the tools to make a call.
    pub fn is_weak(self) -> bool {
        matches!(self, Evidence::Drafted | Evidence::Guessed)
    }
}

pub(super) fn read<'a>(text: &'a str, evidence: Evidence, syntax: &Calls, format: &OutputFormat) -> Reading<'a> {
    let mut reader = Reader {
        values: ValueReader::new(text),
        evidence,
        format,
        calls: Vec::new(),
        name: String::new(),
        is_repaired: false,
    };
    let error = reader.block(syntax).err();
    if error.is_some() && !reader.name.is_empty() {
        reader.end_call();
    }
    let Reader { values, calls, is_repaired, .. } = reader;
    Reading { calls, error, rest: values.rest, is_repaired: is_repaired || values.has_converted }
}

struct Reader<'a, 'b> {
    /// Its JSON is the present call's arguments.
    values: ValueReader<'a>,
    evidence: Evidence,
    format: &'b OutputFormat,
    calls: Vec<Call>,
    name: String,
    is_repaired: bool,
}

impl<'a, 'b> Reader<'a, 'b> {
    fn block(&mut self, syntax: &Calls) -> Result<(), CallError> {
        let [before, between, after] = syntax.list.unwrap_or_default();
        let is_opened = matches!(self.evidence, Evidence::Marked | Evidence::Drafted);
        self.mark(if is_opened { syntax.open } else { "" })?;
        self.mark(before)?;
        self.call(syntax)?;
        while syntax.list.is_some() {
            let rest = self.values.rest;
            match self.mark(between).and_then(|()| self.call(syntax)) {
                Ok(()) => {}
                Err(error)
                    if self.values.json.is_empty() && (error == Malformed || self.values.rest.trim().is_empty()) =>
                {
                    (self.values.rest, self.name) = (rest, String::new());
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        self.mark(after)?;
        // Some models end their turn in place of the closing marker.
        let is_whole = syntax.list.is_none() && !matches!(syntax.call.last(), Some(Piece::Tagged(_)));
        let may_be_open = !is_opened || (is_whole && self.values.rest.trim().is_empty());
        self.mark(syntax.close).or_else(|error| if may_be_open { Ok(()) } else { Err(error) })
    }

    fn call(&mut self, syntax: &Calls) -> Result<(), CallError> {
        self.pieces(syntax.call)?;
        if self.name.is_empty() || !self.values.json.starts_with('{') {
            return Err(Malformed);
        }
        self.end_call();
        Ok(())
    }

    fn end_call(&mut self) {
        let (name, arguments) = (std::mem::take(&mut self.name), std::mem::take(&mut self.values.json));
        self.calls.push(Call { id: String::new(), name, arguments });
    }

    fn pieces(&mut self, pieces: &[Piece]) -> Result<(), CallError> {
        for piece in pieces {
            match piece {
                Piece::Mark(mark) => self.mark(mark)?,
                Piece::Maybe(pieces) => _ = self.pieces(pieces),
                Piece::Name => self.word().map(|name| self.named(name))??,
                Piece::NumberedName => {
                    let word = self.word()?;
                    let numbered = word.rsplit_once(':').filter(|(_, number)| number.parse::<u32>().is_ok());
                    self.named(numbered.map_or(word, |(name, _)| name))?;
                }
                Piece::Word => _ = self.word(),
                Piece::Keywords => self.values.keywords(&self.parameters())?,
                Piece::Delimited => self.values.value(&self.parameters(), 0)?,
                Piece::Arguments => self.json(|reader| reader.values.value(&reader.parameters(), 0))?,
                Piece::Object(_) => self.json(Self::object)?,
                Piece::Tagged(pair) => {
                    self.values.json.push('{');
                    while self.mark(pair.open).is_ok() {
                        self.values.json += if self.values.json.len() > 1 { "," } else { "" };
                        self.pair(pair)?;
                    }
                    // Until another marker has come whole, an argument may follow.
                    let next = self.values.rest.trim_start();
                    if pair.open.starts_with(next) {
                        return Err(Unfinished);
                    }
                    self.values.json.push('}');
                }
            }
        }
        Ok(())
    }

    fn mark(&mut self, mark: &str) -> Result<(), CallError> {
        if !mark.is_empty() {
            self.values.rest = self.values.rest.trim_start().strip_prefix(mark.trim_start()).ok_or(Malformed)?;
        }
        Ok(())
    }

    fn word(&mut self) -> Result<&'a str, CallError> {
        let (text, word);
        text = self.values.rest.trim_start();
        (word, self.values.rest) = text.split_at(text.find(ends_name).unwrap_or(text.len()));
        Some(word).filter(|word| !word.is_empty()).ok_or(Malformed)
    }

    fn named(&mut self, name: &str) -> Result<(), CallError> {
        if self.evidence.is_weak() && self.format.tool(name).is_none() {
            return Err(Malformed);
        }
        self.name = name.to_owned();
        Ok(())
    }

    fn parameters(&self) -> Expected<'b> {
        Expected::arguments(self.format.tool(&self.name).map(|tool| &tool.parameters))
    }

    /// Reads what should be JSON, and notes if it is not.
    fn json(&mut self, read: impl FnOnce(&mut Self) -> Result<(), CallError>) -> Result<(), CallError> {
        let source = self.values.rest;
        read(self)?;
        let source = &source[..source.len() - self.values.rest.len()];
        self.is_repaired |= serde_json::from_str::<&RawValue>(source).is_err();
        Ok(())
    }

    /// An object with the name and the arguments, in either order.
    fn object(&mut self) -> Result<(), CallError> {
        let mut early_arguments = None;
        self.values.expect('{')?;
        while !self.values.takes('}') {
            let key = self.values.key()?;
            let is_arguments = ["arguments", "parameters"].contains(&&*key) && self.values.json.is_empty();
            if self.evidence == Evidence::Guessed && !(is_arguments || ["name", "id", "type"].contains(&&*key)) {
                return Err(Malformed);
            }
            if is_arguments && !self.name.is_empty() {
                self.values.value(&self.parameters(), 0)?;
            } else {
                let (source, mut other) = (self.values.rest, ValueReader::new(self.values.rest));
                let read = other.value(&Expected::any(), 0);
                self.values.rest = other.rest;
                read?;
                if key == "name" && self.name.is_empty() {
                    self.named(&serde_json::from_str::<String>(&other.json).map_err(|_| Malformed)?)?;
                } else if is_arguments {
                    early_arguments = Some(source[..source.len() - other.rest.len()].trim());
                }
            }
            if !self.values.rest.trim_start().starts_with('}') {
                self.values.expect(',')?;
            }
        }
        if ["", "null"].contains(&&*self.values.json) {
            let written = early_arguments.filter(|written| *written != "null").unwrap_or("{}");
            let (json, has_converted) = ValueReader::whole(written, &self.parameters(), 0).ok_or(Malformed)?;
            (self.values.json, self.is_repaired) = (json, self.is_repaired || has_converted);
        }
        Ok(())
    }

    fn pair(&mut self, pair: &Pair) -> Result<(), CallError> {
        let text = self.values.rest.trim_start();
        let (key, rest) = text.split_once(pair.middle[0]).unwrap_or((text, ""));
        if key.trim_end().contains('\n') {
            return Err(Malformed);
        }
        self.values.rest = Some(rest).filter(|rest| !rest.is_empty()).ok_or(Unfinished)?;
        pair.middle[1..].iter().try_for_each(|mark| self.mark(mark))?;
        let is_string = match pair.types {
            Some([string, _]) if self.mark(string).is_ok() => Some(true),
            Some([_, other]) => self.mark(other).map(|()| Some(false))?,
            None => None,
        };
        let (key, text) = (key.trim_end(), self.tagged_text(pair));
        self.values.write_string(Ok(key));
        self.values.json.push(':');
        self.tagged_value(text, is_string, &self.parameters().member(key));
        text.map(drop).map_err(|_| Unfinished)
    }

    /// Nothing is escaped in a value, and an agent may be writing a file about this very syntax. So a value ends at the
    /// first closing marker that is followed by a tag and that no opening marker inside the value accounts for. One
    /// that lacks its closing marker thus never ends, instead of swallowing the next argument. The error is as much of
    /// it as is certain.
    fn tagged_text(&mut self, pair: &Pair) -> Result<&'a str, &'a str> {
        let rest = self.values.rest.strip_prefix(pair.padding).unwrap_or(self.values.rest);
        let (mut unclosed, mut counted) = (0, 0);
        for (end, _) in rest.match_indices(pair.close) {
            unclosed += rest[std::mem::replace(&mut counted, end)..end].matches(pair.open).count();
            let (value, after) = (&rest[..end], &rest[end + pair.close.len()..]);
            if unclosed == 0 && after.trim_start().starts_with('<') {
                self.values.rest = after;
                return Ok(value.strip_suffix(pair.padding).unwrap_or(value));
            }
            unclosed = unclosed.saturating_sub(1);
        }
        Err(&rest
            [..rest.floor_char_boundary(rest.trim_end().len().saturating_sub(pair.close.len() + pair.padding.len()))])
    }

    /// A text without quotes is a string, unless it reads as a value of another type, and then too if the schema allows
    /// strings but not that type.
    fn tagged_value(&mut self, text: Result<&str, &str>, is_string: Option<bool>, expected: &Expected) {
        let may_be_string = is_string.unwrap_or(true) && expected.allows("\"\"");
        let Ok(text) = text else {
            let (start, mut other) = (text.unwrap_err().trim_start(), ValueReader::new(text.unwrap_err()));
            let is_word = start.split_whitespace().nth(1).is_none() && !expected.is_only_string();
            let may_be_other = is_word || (start.starts_with(['{', '[']) && expected.allows(&start[..1]));
            match may_be_string {
                true if is_string == Some(true) || !may_be_other => self.values.write_string(text),
                false if start.starts_with(['{', '[']) => {
                    _ = other.value(expected, 1);
                    self.values.json += &other.json;
                }
                _ => {}
            }
            return;
        };
        let other = match may_be_string {
            true if is_string == Some(true) => None,
            // Some templates print past arguments as Python does, and the model follows them.
            true => {
                literal(text.trim()).filter(|json| !json.starts_with('"') && expected.allows(json)).map(str::to_owned)
            }
            false => ValueReader::whole(text, expected, 1).map(|(json, has_converted)| {
                self.is_repaired |= has_converted;
                json
            }),
        };
        match other {
            Some(json) => self.values.json += &json,
            None => self.values.write_string(Ok(text)),
        }
    }
}

/// Whether a name that is not in quotes stops before this character.
pub(super) fn ends_name(character: char) -> bool {
    character.is_whitespace() || "<>[{(\"`".contains(character)
}
