//! Reading GGUF's encoding from untrusted bytes: every length is checked against what is there before it is used.

use bytes::Bytes;

use super::Fault;
use super::value::{Array, Kind, Value};

/// The largest published headers are about 16 MiB. This bounds the work that a damaged length can ask for.
const MAX_HEADER_BYTES: u64 = 256 << 20;
const MAX_NESTING: usize = 8;

/// Why reading stopped. The caller knows what was being read, and turns this into a [`Fault`].
#[derive(Debug)]
pub(super) enum Stop {
    End,
    Invalid(String),
}

pub(super) struct Cursor<'a> {
    bytes: &'a Bytes,
    position: usize,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(bytes: &'a Bytes) -> Self {
        Cursor { bytes, position: 0 }
    }

    pub(super) fn position(&self) -> usize {
        self.position
    }

    /// Runs `read`, blaming a failure on `place`.
    pub(super) fn within<T>(
        &mut self,
        place: impl FnOnce() -> String,
        read: impl FnOnce(&mut Self) -> Result<T, Stop>,
    ) -> Result<T, Fault> {
        read(self).map_err(|stop| match stop {
            Stop::End => Fault::Truncated { size: self.bytes.len(), place: place() },
            Stop::Invalid(why) => Fault::Malformed(format!("{} has {why}", place())),
        })
    }

    #[inline]
    fn take(&mut self, length: u64) -> Result<&'a [u8], Stop> {
        let end = length.saturating_add(self.position as u64);
        if end > MAX_HEADER_BYTES {
            return Err(Stop::Invalid(format!("a length that runs past {} MiB of header", MAX_HEADER_BYTES >> 20)));
        }
        let taken = self.bytes.get(self.position..end as usize).ok_or(Stop::End)?;
        self.position = end as usize;
        Ok(taken)
    }

    #[inline]
    pub(super) fn fixed<const N: usize>(&mut self) -> Result<[u8; N], Stop> {
        self.take(N as u64)?.first_chunk().copied().ok_or(Stop::End)
    }

    pub(super) fn u32(&mut self) -> Result<u32, Stop> {
        self.fixed().map(u32::from_le_bytes)
    }

    #[inline]
    pub(super) fn u64(&mut self) -> Result<u64, Stop> {
        self.fixed().map(u64::from_le_bytes)
    }

    /// A string's bytes. Vocabularies hold some that are not UTF-8.
    #[inline]
    pub(super) fn raw_string(&mut self) -> Result<&'a [u8], Stop> {
        let length = self.u64()?;
        self.take(length)
    }

    pub(super) fn string(&mut self) -> Result<String, Stop> {
        Ok(String::from_utf8_lossy(self.raw_string()?).into_owned())
    }

    pub(super) fn kind(&mut self) -> Result<Kind, Stop> {
        let id = self.u32()?;
        Kind::from_id(id).ok_or_else(|| Stop::Invalid(format!("the unknown value type {id}")))
    }

    /// A value of type `kind` that lies inside `depth` arrays.
    pub(super) fn value(&mut self, kind: Kind, depth: usize) -> Result<Value, Stop> {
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
    fn array(&mut self, depth: usize) -> Result<Array, Stop> {
        if depth > MAX_NESTING {
            return Err(Stop::Invalid(format!("arrays nested more than {MAX_NESTING} deep")));
        }
        let (kind, len) = (self.kind()?, self.u64()?);
        let start = self.position;
        match kind.width() {
            Some(width) => self.take(len.saturating_mul(width)).map(drop)?,
            None if kind == Kind::String => (0..len).try_for_each(|_| self.raw_string().map(drop))?,
            None => (0..len).try_for_each(|_| self.array(depth + 1).map(drop))?,
        }
        Ok(Array { kind, len: len as usize, encoded: self.bytes.slice(start..self.position) })
    }
}
