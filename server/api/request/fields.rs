//! Reads a JSON body one field at a time.
//!
//! This way an error names its field, `null` means absent everywhere, and a field that nobody asks for is never built
//! in memory.

use std::cell::Cell;
use std::collections::HashMap;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::allowance::work;
use crate::api::error::ApiError;

/// Messages, tools or prompts.
const MAX_ITEMS: usize = 100_000;
/// Once built, a key or a value takes as much memory as this many bytes of text do.
const VALUE_BYTES: usize = 16;
/// Parsing, rendering and tokenizing a body take about this many times its size.
pub(in crate::api) const BODY_COPIES: usize = 16;
/// A parser's complaint quotes the value, which may be huge.
const MAX_COMPLAINT_CHARS: usize = 300;

pub(in crate::api) struct Fields<'a> {
    fields: HashMap<String, Option<&'a RawValue>>,
    /// The body's length and [`VALUE_BYTES`] for each value built so far, and the most that they may come to.
    size: Cell<usize>,
    limit: usize,
}

impl<'a> Fields<'a> {
    pub(in crate::api) fn parse(body: &'a [u8], limit: usize) -> Result<Fields<'a>, ApiError> {
        let fields = serde_json::from_slice(body).map_err(|error| ApiError::Body(shorten(&error.to_string())))?;
        Ok(Fields { fields, size: Cell::new(body.len()), limit })
    }

    /// The fields of a field that is an object. One that is absent has none.
    pub(in crate::api) fn object(&self, name: &str) -> Result<Fields<'a>, ApiError> {
        let text = self.raw(name).unwrap_or("{}");
        let fields = serde_json::from_str(text).map_err(|_| ApiError::field(name, "must be an object"))?;
        Ok(Fields { fields, size: self.size.clone(), limit: self.limit })
    }

    /// Counts some JSON that is about to be built against the body's limit.
    pub(in crate::api) fn charge(&self, json: &str) -> Result<(), ApiError> {
        self.charge_bytes(separators(json) * VALUE_BYTES)
    }

    /// Counts anything else that the body makes the server build.
    pub(in crate::api) fn charge_bytes(&self, bytes: usize) -> Result<(), ApiError> {
        self.size.update(|size| size + bytes);
        if self.size.get() <= self.limit {
            Ok(work::hold(self.size.get() * BODY_COPIES)?)
        } else {
            Err(ApiError::TooLarge(self.limit))
        }
    }

    /// The field as it was written, for one that may have several types.
    pub(in crate::api) fn raw(&self, name: &str) -> Option<&'a str> {
        self.fields.get(name)?.map(RawValue::get)
    }

    pub(in crate::api) fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, ApiError> {
        self.charge(self.raw(name).unwrap_or_default())?;
        self.get_compact(name)
    }

    /// As [`Self::get`], for a type that is hardly larger than its JSON, such as a list of token ids.
    pub(in crate::api) fn get_compact<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, ApiError> {
        let Some(text) = self.raw(name) else { return Ok(None) };
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(text)).map_err(|error| {
            let path = error.path().to_string();
            let dot = if path.starts_with('[') { "" } else { "." };
            let field = format!("{name}{dot}{path}");
            ApiError::field(field.trim_end_matches(['.', '?']), format!("is not valid: {}", complaint(error.inner())))
        })
    }

    pub(in crate::api) fn require<T: DeserializeOwned>(&self, name: &str) -> Result<T, ApiError> {
        self.get(name)?.ok_or_else(|| ApiError::field(name, "is required"))
    }

    /// Refuses a list that is too long, without building any of it.
    pub(in crate::api) fn check_length(&self, name: &str) -> Result<(), ApiError> {
        match self.get_compact::<Vec<IgnoredAny>>(name)?.unwrap_or_default().len() {
            0..=MAX_ITEMS => Ok(()),
            _ => Err(ApiError::field(name, format!("may have {MAX_ITEMS} items at most"))),
        }
    }

    /// A list. One that is absent is empty.
    pub(in crate::api) fn list<T: DeserializeOwned>(&self, name: &str) -> Result<Vec<T>, ApiError> {
        self.check_length(name)?;
        Ok(self.get(name)?.unwrap_or_default())
    }

    /// Refuses each named field unless it has one of the values, written as JSON, at which it changes nothing.
    pub(in crate::api) fn refuse_unless_neutral(&self, table: &[(&str, &[&str])]) -> Result<(), ApiError> {
        for (name, neutral) in table {
            let Some(value) = self.get::<Value>(name)? else { continue };
            let same = |other: Value| other == value || other.as_f64().is_some_and(|n| Some(n) == value.as_f64());
            if !neutral.iter().any(|text| serde_json::from_str(text).is_ok_and(same)) {
                return Err(ApiError::unsupported(*name));
            }
        }
        Ok(())
    }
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

/// Reads an object whose `type` says what it is. serde buffers such an object, and takes an integer beyond 64 bits into
/// that buffer only from text.
pub(in crate::api) fn tagged<T: DeserializeOwned>(object: &Value) -> Result<T, String> {
    serde_json::from_str(&object.to_string()).map_err(|error| complaint(&error))
}

/// The position is left out. It counts from the start of a field, so it would mislead.
fn complaint(error: &serde_json::Error) -> String {
    let text = error.to_string();
    shorten(text.rsplit_once(" at line ").map_or(&text, |(complaint, _)| complaint))
}

pub(in crate::api) fn shorten(complaint: &str) -> String {
    complaint.chars().take(MAX_COMPLAINT_CHARS).collect()
}

#[test]
fn punctuation_in_strings_is_only_text() {
    assert_eq!(separators(r#"{"a": [1, "\",{[:", "\\"], "b": 2}"#), 7);
}
