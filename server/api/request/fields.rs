//! Reads a JSON body one field at a time, at any depth.
//!
//! This way an error names its field, `null` means absent everywhere, and a field that nobody asks for is never built
//! in memory. Such a field is named in a warning, unless it is among the `harmless`.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use serde_json::value::RawValue;

use super::harmless;
use super::mend::whole_numbers;
use crate::allowance::work;
use crate::api::error::ApiError;
use crate::api::prompt::{Omission, Omissions};

/// Messages, tools or prompts.
const MAX_ITEMS: usize = 100_000;
/// Of objects that are read as fields. Each level reads its text again.
const MAX_DEPTH: usize = 8;
/// Once built, a key or a value takes as much memory as this many bytes of text do.
const VALUE_BYTES: usize = 16;
/// Parsing, rendering and tokenizing a body take about this many times its size.
pub(in crate::api) const BODY_COPIES: usize = 16;
/// A parser's complaint quotes the value, which may be huge.
const MAX_COMPLAINT_CHARS: usize = 300;

/// The body, or an object inside it.
pub(in crate::api) struct Fields<'a> {
    /// Each with whether it has been asked for.
    fields: BTreeMap<String, (&'a RawValue, Cell<bool>)>,
    /// Empty for the body.
    path: String,
    depth: usize,
    body: Rc<BodyState>,
}

struct BodyState {
    /// The body's length and [`VALUE_BYTES`] for each value built so far, and the most that they may come to.
    size: Cell<usize>,
    limit: usize,
    omissions: RefCell<Omissions>,
}

impl<'a> Fields<'a> {
    /// What `read` makes of a body, and what of the body the model will not see as it was sent.
    pub(in crate::api) fn read<T>(
        json: &'a [u8],
        limit: usize,
        read: impl FnOnce(&Fields<'a>) -> Result<T, ApiError>,
    ) -> Result<(T, Omissions), ApiError> {
        let body = Rc::new(BodyState { size: Cell::new(json.len()), limit, omissions: RefCell::default() });
        let fields = members(json).map_err(|error| ApiError::Body(shorten(&error.to_string())))?;
        let result = read(&Fields { fields, path: String::new(), depth: 0, body: Rc::clone(&body) })?;
        Ok((result, body.omissions.take()))
    }

    /// The fields of a field that is an object. One that is absent has none.
    pub(in crate::api) fn object(&self, name: &str) -> Result<Fields<'a>, ApiError> {
        self.nested(self.charged(name)?.unwrap_or("{}"), self.path_of(name))
    }

    /// Those of each object in a list. One that is absent is empty.
    pub(in crate::api) fn objects(
        &self,
        name: &str,
    ) -> Result<impl Iterator<Item = Result<Fields<'a>, ApiError>>, ApiError> {
        self.check_length(name)?;
        let items: Vec<&RawValue> = serde_json::from_str(self.charged(name)?.unwrap_or("[]")).unwrap_or_default();
        let path = self.path_of(name);
        Ok(items.into_iter().enumerate().map(move |(index, item)| self.nested(item.get(), format!("{path}[{index}]"))))
    }

    fn nested(&self, json: &'a str, path: String) -> Result<Fields<'a>, ApiError> {
        if self.depth == MAX_DEPTH {
            return Err(ApiError::field(path, "is nested too deeply"));
        }
        let fields = members(json.as_bytes()).map_err(|_| ApiError::field(&path, "must be an object"))?;
        Ok(Fields { fields, path, depth: self.depth + 1, body: Rc::clone(&self.body) })
    }

    pub(in crate::api) fn path(&self) -> &str {
        &self.path
    }

    pub(in crate::api) fn path_of(&self, name: &str) -> String {
        if self.path.is_empty() { name.to_owned() } else { format!("{}.{name}", self.path) }
    }

    pub(in crate::api) fn invalid(&self, name: &str, problem: impl Into<String>) -> ApiError {
        ApiError::field(self.path_of(name), problem)
    }

    pub(in crate::api) fn note(&self, omission: Omission, what: &str) {
        self.body.omissions.borrow_mut().add(omission, what);
    }

    /// Notes that this whole object is left out.
    pub(in crate::api) fn omit(&self, omission: Omission, kind: &str) {
        self.note(omission, &format!("{} ({kind})", self.path));
        self.fields.values().for_each(|(_, is_read)| is_read.set(true));
    }

    /// Counts some JSON that is about to be built against the body's limit.
    pub(in crate::api) fn charge(&self, json: &str) -> Result<(), ApiError> {
        self.charge_bytes(separators(json) * VALUE_BYTES)
    }

    /// Counts anything else that the body makes the server build.
    pub(in crate::api) fn charge_bytes(&self, bytes: usize) -> Result<(), ApiError> {
        let BodyState { size, limit, .. } = &*self.body;
        size.update(|size| size + bytes);
        if size.get() <= *limit { Ok(work::hold(size.get() * BODY_COPIES)?) } else { Err(ApiError::TooLarge(*limit)) }
    }

    /// A field of the body is counted whole, with all that is inside it.
    fn charged(&self, name: &str) -> Result<Option<&'a str>, ApiError> {
        let json = self.raw(name);
        json.filter(|_| self.depth == 0).map_or(Ok(()), |json| self.charge(json)).map(|()| json)
    }

    /// The field as it was written, for one that may have several types.
    pub(in crate::api) fn raw(&self, name: &str) -> Option<&'a str> {
        let (json, is_read) = self.fields.get(name)?;
        is_read.set(true);
        Some(json.get()).filter(|json| *json != "null")
    }

    pub(in crate::api) fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, ApiError> {
        self.charged(name)?;
        self.get_compact(name)
    }

    /// The first of several names for one field that is there.
    pub(in crate::api) fn first<T: DeserializeOwned>(&self, names: &[&str]) -> Result<Option<T>, ApiError> {
        names.iter().try_fold(None, |first, name| Ok(first.or(self.get(name)?)))
    }

    /// As [`Self::get`], for a type that is hardly larger than its JSON, such as a list of token ids.
    pub(in crate::api) fn get_compact<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, ApiError> {
        let Some(text) = self.raw(name) else { return Ok(None) };
        let read = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(text));
        read.or_else(|error| serde_json::from_slice(&whole_numbers(text)).map_err(|_| error)).map_err(|error| {
            let path = error.path().to_string();
            let dot = if path.starts_with('[') { "" } else { "." };
            let field = format!("{name}{dot}{path}");
            self.invalid(field.trim_end_matches(['.', '?']), format!("is not valid: {}", complaint(error.inner())))
        })
    }

    pub(in crate::api) fn require<T: DeserializeOwned>(&self, name: &str) -> Result<T, ApiError> {
        self.get(name)?.ok_or_else(|| self.invalid(name, "is required"))
    }

    /// The field `type`, or nothing.
    pub(in crate::api) fn kind(&self) -> Result<String, ApiError> {
        Ok(self.get("type")?.unwrap_or_default())
    }

    /// Refuses a list that is too long, without building any of it.
    pub(in crate::api) fn check_length(&self, name: &str) -> Result<(), ApiError> {
        match self.get_compact::<Vec<IgnoredAny>>(name)?.unwrap_or_default().len() {
            0..=MAX_ITEMS => Ok(()),
            _ => Err(self.invalid(name, format!("may have {MAX_ITEMS} items at most"))),
        }
    }

    /// A list. One that is absent is empty.
    pub(in crate::api) fn list<T: DeserializeOwned>(&self, name: &str) -> Result<Vec<T>, ApiError> {
        self.check_length(name)?;
        Ok(self.get(name)?.unwrap_or_default())
    }

    /// The fields in a table that have none of the values, written as JSON, at which they change nothing.
    fn not_neutral<'t>(&self, table: &[(&'t str, &[&str])]) -> Result<Vec<&'t str>, ApiError> {
        let mut names = Vec::new();
        for (name, neutral) in table {
            let Some(value) = self.get::<Value>(name)? else { continue };
            let same = |other: Value| other == value || other.as_f64().is_some_and(|n| Some(n) == value.as_f64());
            names.extend((!neutral.iter().any(|text| serde_json::from_str(text).is_ok_and(same))).then_some(name));
        }
        Ok(names)
    }

    pub(in crate::api) fn refuse_unless_neutral(&self, table: &[(&str, &[&str])]) -> Result<(), ApiError> {
        self.not_neutral(table)?.first().map_or(Ok(()), |name| Err(ApiError::unsupported(self.path_of(name))))
    }

    /// For the fields that a client sends by itself, so that its user cannot leave them out.
    pub(in crate::api) fn warn_unless_neutral(&self, table: &[(&str, &[&str])]) -> Result<(), ApiError> {
        self.not_neutral(table)?.into_iter().for_each(|name| self.note(Omission::Field, &self.path_of(name)));
        Ok(())
    }
}

impl Drop for Fields<'_> {
    fn drop(&mut self) {
        for (name, (json, is_read)) in &self.fields {
            if !(is_read.get() || json.get() == "null" || harmless::is_harmless(name, json.get(), self.depth)) {
                self.note(Omission::Field, &self.path_of(name));
            }
        }
    }
}

fn members(json: &[u8]) -> serde_json::Result<BTreeMap<String, (&RawValue, Cell<bool>)>> {
    let members: BTreeMap<String, &RawValue> = serde_json::from_slice(json)?;
    Ok(members.into_iter().map(|(name, json)| (name, (json, Cell::new(false)))).collect())
}

/// The punctuation outside strings, of which there is one before each key and value.
fn separators(json: &str) -> usize {
    let (mut bytes, mut quoted, mut count) = (json.bytes(), false, 0);
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => quoted = !quoted,
            b'{' | b'[' | b',' | b':' if !quoted => count += 1,
            _ => {}
        }
    }
    count
}

/// The position is left out. It counts from the start of a field, so it would mislead.
fn complaint(error: &serde_json::Error) -> String {
    let text = error.to_string();
    shorten(text.rsplit_once(" at line ").map_or(&text, |(complaint, _)| complaint))
}

fn shorten(complaint: &str) -> String {
    complaint.chars().take(MAX_COMPLAINT_CHARS).collect()
}

#[test]
fn punctuation_in_strings_is_only_text() {
    assert_eq!(separators(r#"{"a": [1, "\",{[:", "\\"], "b": 2}"#), 7);
}
