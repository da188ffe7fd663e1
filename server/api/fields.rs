//! Reads a JSON body one field at a time.
//!
//! This way an error names its field, `null` means absent everywhere, and a field that nobody asks for is never built
//! in memory.

use std::collections::HashMap;

use axum::body::Body;
use futures_util::StreamExt;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use serde_json::value::RawValue;

use super::error::ApiError;

/// Some clients take any 413 for an overflow, so the limit stays far above a full window.
const MIN_BODY_BYTES: usize = 32 << 20;
const BODY_BYTES_PER_TOKEN: usize = 64;
/// Messages, tools or prompts. Each takes far more memory than its few bytes in a body.
const MAX_ITEMS: usize = 100_000;
/// A parser's complaint quotes the value, which may be huge.
const MAX_COMPLAINT_CHARS: usize = 300;

pub(super) async fn read_body(body: Body, window: usize) -> Result<Vec<u8>, ApiError> {
    let limit = window.saturating_mul(BODY_BYTES_PER_TOKEN).max(MIN_BODY_BYTES);
    let mut chunks = body.into_data_stream();
    let mut bytes = Vec::new();
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| ApiError::Body(error.to_string()))?;
        if bytes.len() + chunk.len() > limit {
            // A client that is cut off while it sends sees a broken connection instead of the answer.
            tokio::spawn(chunks.take_while(|chunk| std::future::ready(chunk.is_ok())).count());
            return Err(ApiError::TooLarge(limit));
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

pub(super) struct Fields<'a>(HashMap<String, Option<&'a RawValue>>);

impl<'a> Fields<'a> {
    pub(super) fn parse(body: &'a [u8]) -> Result<Fields<'a>, ApiError> {
        serde_json::from_slice(body).map(Fields).map_err(|error| ApiError::Body(shorten(&error.to_string())))
    }

    /// The field as it was written, for one that may have several types.
    pub(super) fn raw(&self, name: &str) -> Option<&'a str> {
        self.0.get(name)?.map(RawValue::get)
    }

    pub(super) fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, ApiError> {
        let Some(text) = self.raw(name) else { return Ok(None) };
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(text)).map_err(|error| {
            let path = error.path().to_string();
            let dot = if path.starts_with('[') { "" } else { "." };
            let field = format!("{name}{dot}{path}");
            // The position counts from the start of the field, so it would mislead.
            let complaint = error.inner().to_string();
            let complaint = complaint.rsplit_once(" at line ").map_or(&*complaint, |(complaint, _)| complaint);
            ApiError::field(field.trim_end_matches(['.', '?']), format!("is not valid: {}", shorten(complaint)))
        })
    }

    pub(super) fn require<T: DeserializeOwned>(&self, name: &str) -> Result<T, ApiError> {
        self.get(name)?.ok_or_else(|| ApiError::field(name, "is required"))
    }

    /// A list, counted before any of it is built. One that is absent is empty.
    pub(super) fn list<T: DeserializeOwned>(&self, name: &str) -> Result<Vec<T>, ApiError> {
        match self.get::<Vec<IgnoredAny>>(name)?.unwrap_or_default().len() {
            0 => Ok(Vec::new()),
            1..=MAX_ITEMS => self.require(name),
            _ => Err(ApiError::field(name, format!("may have {MAX_ITEMS} items at most"))),
        }
    }

    /// Refuses each named field unless it has one of the values, written as JSON, at which it changes nothing.
    pub(super) fn refuse_unless_neutral(&self, table: &[(&str, &[&str])]) -> Result<(), ApiError> {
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

fn shorten(complaint: &str) -> String {
    complaint.chars().take(MAX_COMPLAINT_CHARS).collect()
}
