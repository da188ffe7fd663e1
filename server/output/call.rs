//! Reads one block of tool calls by following its syntax piece by piece.

use rand::Rng;
use rand::distr::Alphanumeric;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::syntax::{Calls, Pair, Piece};
use super::{OutputFormat, delimited, python, schema};

/// A call that the model made.
#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub(crate) id: String,
    pub(crate) name: String,
    /// A JSON object, as the model wrote it if it wrote JSON, so that no number loses a digit.
    pub(crate) arguments: Box<RawValue>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum CallError {
    /// The text ends inside a value, so more of it may yet make a call.
    Unfinished,
    Malformed,
}

/// The calls of the block that `text` begins with, and the text after it. A `bare` block has no opening marker.
pub(super) fn read<'a>(
    text: &'a str,
    bare: bool,
    syntax: &Calls,
    format: &OutputFormat,
) -> Result<(Vec<Call>, &'a str), CallError> {
    let mut reader = Reader { rest: text, format, name: String::new(), arguments: String::new() };
    let [before, between, after] = syntax.list.unwrap_or_default();
    if !bare {
        reader.mark(syntax.open)?;
    }
    reader.mark(before)?;
    let mut calls = vec![reader.call(syntax)?];
    while syntax.list.is_some() {
        let rest = reader.rest;
        match reader.mark(between).and_then(|()| reader.call(syntax)) {
            Ok(call) => calls.push(call),
            Err(CallError::Unfinished) => return Err(CallError::Unfinished),
            Err(CallError::Malformed) => {
                reader.rest = rest;
                break;
            }
        }
    }
    reader.mark(after)?;
    reader.mark(syntax.close).or_else(|misread| if bare { Ok(()) } else { Err(misread) })?;
    Ok((calls, reader.rest))
}

struct Reader<'a, 'b> {
    rest: &'a str,
    format: &'b OutputFormat,
    /// What has been read of the present call.
    name: String,
    arguments: String,
}

#[derive(Deserialize)]
struct Object<'a> {
    name: String,
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'a RawValue>,
}

impl<'a> Reader<'a, '_> {
    fn call(&mut self, syntax: &Calls) -> Result<Call, CallError> {
        self.pieces(syntax.call)?;
        let (name, arguments) = (std::mem::take(&mut self.name), std::mem::take(&mut self.arguments));
        if name.is_empty() || serde_json::from_str::<Map<_, _>>(&arguments).is_err() {
            return Err(CallError::Malformed);
        }
        let id = "call_".chars().chain(rand::rng().sample_iter(Alphanumeric).take(24).map(char::from)).collect();
        Ok(Call { id, name, arguments: RawValue::from_string(arguments).map_err(|_| CallError::Malformed)? })
    }

    fn pieces(&mut self, pieces: &[Piece]) -> Result<(), CallError> {
        for piece in pieces {
            match piece {
                Piece::Mark(mark) => self.mark(mark)?,
                Piece::Maybe(pieces) => _ = self.pieces(pieces),
                Piece::Name => self.name = self.word().to_owned(),
                Piece::NumberedName => {
                    let word = self.word();
                    let numbered = word.rsplit_once(':').filter(|(_, number)| number.parse::<u32>().is_ok());
                    self.name = numbered.map_or(word, |(name, _)| name).to_owned();
                }
                Piece::Keywords => (self.arguments, self.rest) = python::read_arguments(self.rest)?,
                Piece::Word => _ = self.word(),
                Piece::Arguments => self.arguments = self.json()?.to_owned(),
                Piece::Delimited => (self.arguments, self.rest) = delimited::read(self.rest)?,
                Piece::Object(_) => {
                    let object: Object = serde_json::from_str(self.json()?).map_err(|_| CallError::Malformed)?;
                    let arguments = object.arguments.map_or("{}", RawValue::get);
                    self.name = object.name;
                    // Some models put the object in a string, as OpenAI's API does.
                    self.arguments = serde_json::from_str(arguments).unwrap_or_else(|_| arguments.to_owned());
                }
                Piece::Tagged(pair) => {
                    let mut arguments = Map::new();
                    while self.mark(pair.open).is_ok() {
                        arguments.extend([self.pair(pair)?]);
                    }
                    self.arguments = Value::from(arguments).to_string();
                }
            }
        }
        Ok(())
    }

    fn mark(&mut self, mark: &str) -> Result<(), CallError> {
        if !mark.is_empty() {
            self.rest = self.rest.trim_start().strip_prefix(mark.trim_start()).ok_or(CallError::Malformed)?;
        }
        Ok(())
    }

    fn word(&mut self) -> &'a str {
        let text = self.rest.trim_start();
        let word;
        (word, self.rest) = text.split_at(text.find(ends_name).unwrap_or(text.len()));
        word
    }

    fn json(&mut self) -> Result<&'a str, CallError> {
        let json;
        (json, self.rest) = split_json(self.rest)?;
        Ok(json)
    }

    fn pair(&mut self, pair: &Pair) -> Result<(String, Value), CallError> {
        let key;
        (key, self.rest) = self.rest.split_once(pair.middle[0]).ok_or(CallError::Malformed)?;
        pair.middle[1..].iter().try_for_each(|mark| self.mark(mark))?;
        let key = key.trim();
        let value = match pair.types {
            Some([string, _]) if self.mark(string).is_ok() => self.value(pair)?.into(),
            Some([_, other]) => {
                self.mark(other)?;
                serde_json::from_str(self.value(pair)?).map_err(|_| CallError::Malformed)?
            }
            None => {
                let parameters = self.format.tool(&self.name).map_or(&Value::Null, |tool| &tool.parameters);
                schema::value(self.value(pair)?, key, parameters)
            }
        };
        Ok((key.to_owned(), value))
    }

    /// Nothing is escaped in a value, and an agent may be writing a file about this very syntax. So a value ends at the
    /// first closing marker that is followed by a tag and that no opening marker inside the value accounts for. One
    /// that lacks its closing marker thus never ends, instead of swallowing the next argument.
    fn value(&mut self, pair: &Pair) -> Result<&'a str, CallError> {
        let (mut unclosed, mut counted) = (0, 0);
        for (end, _) in self.rest.match_indices(pair.close) {
            unclosed += self.rest[std::mem::replace(&mut counted, end)..end].matches(pair.open).count();
            let (value, after) = (&self.rest[..end], &self.rest[end + pair.close.len()..]);
            if unclosed == 0 && after.trim_start().starts_with('<') {
                self.rest = after;
                let value = value.strip_prefix(pair.padding).unwrap_or(value);
                return Ok(value.strip_suffix(pair.padding).unwrap_or(value));
            }
            unclosed = unclosed.saturating_sub(1);
        }
        Err(CallError::Unfinished)
    }
}

/// The JSON value that `text` begins with, and the text after it.
pub(super) fn split_json(text: &str) -> Result<(&str, &str), CallError> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    match values.next() {
        Some(Ok(value)) => Ok((value.get(), &text[values.byte_offset()..])),
        Some(Err(error)) if error.is_eof() => Err(CallError::Unfinished),
        _ => Err(CallError::Malformed),
    }
}

/// Whether a name that is not in quotes stops before this character.
pub(super) fn ends_name(character: char) -> bool {
    character.is_whitespace() || "<>[{(\"`".contains(character)
}
