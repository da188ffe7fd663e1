//! A header's key-value pairs, with typed look-ups that accept every width that converters have written.

use std::sync::Arc;

use super::value::Kind;
use super::{Array, GgufError, Value};

/// The pairs, in the file's order. Cloning is cheap.
///
/// Each typed look-up gives `None` for an absent key, and an error that names the key for a value of another type.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata {
    pub(super) entries: Arc<Vec<(String, Value)>>,
}

impl Metadata {
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.entries.iter().map(|(key, value)| (key.as_str(), value))
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.iter().map(|(key, _)| key)
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.iter().find_map(|(candidate, value)| (candidate == key).then_some(value))
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) -> &mut Self {
        let entries = Arc::make_mut(&mut self.entries);
        match entries.iter_mut().find(|(candidate, _)| candidate == key) {
            Some((_, old)) => *old = value.into(),
            None => entries.push((key.to_owned(), value.into())),
        }
        self
    }

    pub fn remove(&mut self, key: &str) -> &mut Self {
        Arc::make_mut(&mut self.entries).retain(|(candidate, _)| candidate != key);
        self
    }

    pub fn integer(&self, key: &str) -> Result<Option<u64>, GgufError> {
        self.typed(key, "a non-negative integer", Value::as_integer)
    }

    pub fn float(&self, key: &str) -> Result<Option<f64>, GgufError> {
        self.typed(key, "a number", Value::as_float)
    }

    pub fn boolean(&self, key: &str) -> Result<Option<bool>, GgufError> {
        self.typed(key, "a boolean", |value| if let Value::Bool(flag) = value { Some(*flag) } else { None })
    }

    /// If the file only goes with a model: what it is, and what to use instead.
    pub fn companion(&self) -> Option<&'static str> {
        let text = |key| self.string(key).ok().flatten().unwrap_or_default();
        Some(match (text("general.type"), text("general.architecture")) {
            ("mmproj" | "projector", _) | (_, "clip") => {
                "a projector for images or audio, and candor reads only text; serve the model's own file, which is the \
                 larger one beside it"
            }
            ("adapter", _) => {
                "a LoRA adapter; serve a model that it has been merged into, which llama.cpp's llama-export-lora makes"
            }
            (_, "controlvector") => "a control vector; serve the model that it was made for",
            ("imatrix", _) => "an importance matrix, which only quantizers read; serve a file that was made with it",
            _ if self.is_draft_head() => {
                "a draft head, which cannot write by itself; serve the model that it drafts for"
            }
            _ => return None,
        })
    }

    /// Whether it is one of the kinds of draft that read another model's inner layers.
    pub fn is_draft_head(&self) -> bool {
        matches!(self.string("general.architecture"), Ok(Some("dflash" | "dspark" | "eagle3")))
    }

    pub fn string(&self, key: &str) -> Result<Option<&str>, GgufError> {
        self.typed(key, "a string", |value| if let Value::String(text) = value { Some(text.as_str()) } else { None })
    }

    /// An array of integers, or of booleans as 0 and 1.
    pub fn integers(&self, key: &str) -> Result<Option<Vec<u64>>, GgufError> {
        let element = |value: Value| if let Value::Bool(flag) = value { Some(flag.into()) } else { value.as_integer() };
        self.array(key, "an array of non-negative integers", |array| array.iter().map(element).collect())
    }

    pub(crate) fn floats(&self, key: &str) -> Result<Option<Vec<f64>>, GgufError> {
        self.array(key, "an array of numbers", |array| array.iter().map(|value| value.as_float()).collect())
    }

    /// An array of bytes, signed or not.
    pub(crate) fn bytes(&self, key: &str) -> Result<Option<&[u8]>, GgufError> {
        self.array(key, "an array of bytes", |array| {
            matches!(array.kind, Kind::U8 | Kind::I8).then_some(&*array.encoded)
        })
    }

    /// An array of strings, as bytes borrowed from the file.
    pub fn strings(&self, key: &str) -> Result<Option<Vec<&[u8]>>, GgufError> {
        self.array(key, "an array of strings", Array::strings)
    }

    fn array<'a, T>(
        &'a self,
        key: &str,
        expected: &'static str,
        convert: impl FnOnce(&'a Array) -> Option<T>,
    ) -> Result<Option<T>, GgufError> {
        self.typed(key, expected, |value| if let Value::Array(array) = value { convert(array) } else { None })
    }

    fn typed<'a, T>(
        &'a self,
        key: &str,
        expected: &'static str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, GgufError> {
        let Some(value) = self.get(key) else { return Ok(None) };
        convert(value).map(Some).ok_or_else(|| {
            let found = match value {
                Value::String(_) => format!("the string \"{value:.80}\""),
                Value::F32(_) | Value::F64(_) => format!("the float {value}"),
                _ => value.to_string(),
            };
            GgufError::WrongType { key: key.to_owned(), expected, found }
        })
    }
}
