//! The typed values of a header. Arrays stay encoded in the mapping, so a vocabulary costs nothing until it is used.

use std::fmt;

use bytes::Bytes;
use serde::{Serialize, Serializer};

use super::wire::{Cursor, ParseError};

const MAX_NESTING: usize = 8;

/// A value's type. The discriminants are the ids in the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    F32,
    Bool,
    String,
    Array,
    U64,
    I64,
    F64,
}

impl Kind {
    pub(super) fn from_id(id: u32) -> Option<Kind> {
        use Kind::*;
        [U8, I8, U16, I16, U32, I32, F32, Bool, String, Array, U64, I64, F64].get(id as usize).copied()
    }

    /// The encoded size, for the types that have a fixed one.
    pub(super) fn width(self) -> Option<u64> {
        match self {
            Kind::U8 | Kind::I8 | Kind::Bool => Some(1),
            Kind::U16 | Kind::I16 => Some(2),
            Kind::U32 | Kind::I32 | Kind::F32 => Some(4),
            Kind::U64 | Kind::I64 | Kind::F64 => Some(8),
            Kind::String | Kind::Array => None,
        }
    }
}

/// One value. Make one with `into()`, from a number, a string, or a `Vec` of either.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Value {
    U8(u8),
    I8(i8),
    U16(u16),
    I16(i16),
    U32(u32),
    I32(i32),
    U64(u64),
    I64(i64),
    F32(f32),
    F64(f64),
    Bool(bool),
    String(String),
    Array(Array),
}

impl Value {
    pub fn is_array(&self) -> bool {
        matches!(self, Value::Array(_))
    }

    /// An integer of any width, if it is not negative.
    pub fn as_integer(&self) -> Option<u64> {
        self.as_signed()?.try_into().ok()
    }

    /// A float or an integer.
    pub fn as_float(&self) -> Option<f64> {
        match *self {
            Value::F32(number) => Some(number.into()),
            Value::F64(number) => Some(number),
            _ => self.as_signed().map(|number| number as f64),
        }
    }

    fn as_signed(&self) -> Option<i128> {
        match *self {
            Value::U8(number) => Some(number.into()),
            Value::I8(number) => Some(number.into()),
            Value::U16(number) => Some(number.into()),
            Value::I16(number) => Some(number.into()),
            Value::U32(number) => Some(number.into()),
            Value::I32(number) => Some(number.into()),
            Value::U64(number) => Some(number.into()),
            Value::I64(number) => Some(number.into()),
            _ => None,
        }
    }

    /// Appends the value as a file holds it, and returns the type to announce it with.
    pub(super) fn encode(&self, out: &mut Vec<u8>) -> Kind {
        let mut put = |kind, parts: &[&[u8]]| {
            parts.iter().for_each(|part| out.extend_from_slice(part));
            kind
        };
        match self {
            Value::U8(number) => put(Kind::U8, &[&number.to_le_bytes()]),
            Value::I8(number) => put(Kind::I8, &[&number.to_le_bytes()]),
            Value::U16(number) => put(Kind::U16, &[&number.to_le_bytes()]),
            Value::I16(number) => put(Kind::I16, &[&number.to_le_bytes()]),
            Value::U32(number) => put(Kind::U32, &[&number.to_le_bytes()]),
            Value::I32(number) => put(Kind::I32, &[&number.to_le_bytes()]),
            Value::U64(number) => put(Kind::U64, &[&number.to_le_bytes()]),
            Value::I64(number) => put(Kind::I64, &[&number.to_le_bytes()]),
            Value::F32(number) => put(Kind::F32, &[&number.to_le_bytes()]),
            Value::F64(number) => put(Kind::F64, &[&number.to_le_bytes()]),
            Value::Bool(flag) => put(Kind::Bool, &[&[u8::from(*flag)]]),
            Value::String(text) => put(Kind::String, &[&(text.len() as u64).to_le_bytes(), text.as_bytes()]),
            Value::Array(Array { kind, len, encoded }) => {
                put(Kind::Array, &[&(*kind as u32).to_le_bytes(), &(*len as u64).to_le_bytes(), encoded])
            }
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Value::U8(number) => number.fmt(f),
            Value::I8(number) => number.fmt(f),
            Value::U16(number) => number.fmt(f),
            Value::I16(number) => number.fmt(f),
            Value::U32(number) => number.fmt(f),
            Value::I32(number) => number.fmt(f),
            Value::U64(number) => number.fmt(f),
            Value::I64(number) => number.fmt(f),
            Value::F32(number) => number.fmt(f),
            Value::F64(number) => number.fmt(f),
            Value::Bool(flag) => flag.fmt(f),
            Value::String(text) => text.fmt(f),
            Value::Array(array) if array.is_long() => write!(f, "[{} values]", array.len),
            Value::Array(array) => {
                write!(f, "[{}]", array.iter().map(|value| value.to_string()).collect::<Vec<_>>().join(", "))
            }
        }
    }
}

macro_rules! conversions {
    ($($source:ty => $kind:ident),*) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Value {
                Value::$kind(value.into())
            }
        }

        impl From<Vec<$source>> for Value {
            fn from(values: Vec<$source>) -> Value {
                let (len, mut encoded) = (values.len(), Vec::new());
                for value in values {
                    Value::from(value).encode(&mut encoded);
                }
                Value::Array(Array { kind: Kind::$kind, len, encoded: encoded.into() })
            }
        }
    )*};
}

conversions!(u8 => U8, i8 => I8, u16 => U16, i16 => I16, u32 => U32, i32 => I32, u64 => U64, i64 => I64);
conversions!(f32 => F32, f64 => F64, bool => Bool, String => String, &str => String);

/// Values of one type, checked when the header was read and decoded on demand.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub(super) kind: Kind,
    pub(super) len: usize,
    pub(super) encoded: Bytes,
}

impl Array {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether it is too long to show: a vocabulary, as opposed to a value per layer.
    pub fn is_long(&self) -> bool {
        self.len > 256
    }

    pub fn iter(&self) -> impl Iterator<Item = Value> {
        let mut cursor = Cursor::new(&self.encoded);
        (0..self.len).map_while(move |_| cursor.value(self.kind, 0).ok())
    }

    /// The elements' bytes, without copying, if they are strings.
    pub(super) fn strings(&self) -> Option<Vec<&[u8]>> {
        let mut cursor = Cursor::new(&self.encoded);
        (self.kind == Kind::String || self.is_empty())
            .then(|| (0..self.len).map_while(|_| cursor.raw_string().ok()).collect())
    }
}

impl Serialize for Array {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl Cursor<'_> {
    pub(super) fn kind(&mut self) -> Result<Kind, ParseError> {
        let id = self.u32()?;
        Kind::from_id(id).ok_or_else(|| ParseError::Invalid(format!("the unknown value type {id}")))
    }

    /// A value of type `kind` that lies inside `depth` arrays.
    pub(super) fn value(&mut self, kind: Kind, depth: usize) -> Result<Value, ParseError> {
        Ok(match kind {
            Kind::U8 => Value::U8(u8::from_le_bytes(self.fixed()?)),
            Kind::I8 => Value::I8(i8::from_le_bytes(self.fixed()?)),
            Kind::U16 => Value::U16(u16::from_le_bytes(self.fixed()?)),
            Kind::I16 => Value::I16(i16::from_le_bytes(self.fixed()?)),
            Kind::U32 => Value::U32(u32::from_le_bytes(self.fixed()?)),
            Kind::I32 => Value::I32(i32::from_le_bytes(self.fixed()?)),
            Kind::U64 => Value::U64(u64::from_le_bytes(self.fixed()?)),
            Kind::I64 => Value::I64(i64::from_le_bytes(self.fixed()?)),
            Kind::F32 => Value::F32(f32::from_le_bytes(self.fixed()?)),
            Kind::F64 => Value::F64(f64::from_le_bytes(self.fixed()?)),
            Kind::Bool => Value::Bool(self.fixed()? != [0]),
            Kind::String => Value::String(self.string()?),
            Kind::Array => Value::Array(self.array(depth + 1)?),
        })
    }

    /// Checks an array's elements and steps over them, allocating nothing.
    fn array(&mut self, depth: usize) -> Result<Array, ParseError> {
        if depth > MAX_NESTING {
            return Err(ParseError::Invalid(format!("arrays nested more than {MAX_NESTING} deep")));
        }
        let (kind, len) = (self.kind()?, self.u64()?);
        let start = self.position();
        match kind.width() {
            Some(width) => self.take(len.saturating_mul(width)).map(drop)?,
            None if kind == Kind::String => (0..len).try_for_each(|_| self.raw_string().map(drop))?,
            None => (0..len).try_for_each(|_| self.array(depth + 1).map(drop))?,
        }
        Ok(Array { kind, len: len as usize, encoded: self.since(start) })
    }
}
