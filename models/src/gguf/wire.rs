//! Reading GGUF's encoding from untrusted bytes: every length is checked against what is there before it is used.

use bytes::Bytes;

use super::error::FileFault;

/// The largest published headers are about 16 MiB. This bounds the work that a damaged length can ask for.
const MAX_HEADER_BYTES: u64 = 256 << 20;

/// Why reading stopped. The caller knows what was being read, and turns this into a [`FileFault`].
#[derive(Debug)]
pub(super) enum ParseError {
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

    /// The bytes that were read from `start` on, without a copy.
    pub(super) fn since(&self, start: usize) -> Bytes {
        self.bytes.slice(start..self.position)
    }

    /// Runs `read`, blaming a failure on `place`.
    pub(super) fn within<T>(
        &mut self,
        place: impl FnOnce() -> String,
        read: impl FnOnce(&mut Self) -> Result<T, ParseError>,
    ) -> Result<T, FileFault> {
        read(self).map_err(|error| match error {
            ParseError::End => FileFault::Truncated { size: self.bytes.len(), place: place() },
            ParseError::Invalid(why) => FileFault::Malformed(format!("{} has {why}", place())),
        })
    }

    #[inline]
    pub(super) fn take(&mut self, length: u64) -> Result<&'a [u8], ParseError> {
        let end = length.saturating_add(self.position as u64);
        if end > MAX_HEADER_BYTES {
            return Err(ParseError::Invalid(format!(
                "a length that runs past {} MiB of header",
                MAX_HEADER_BYTES >> 20
            )));
        }
        let taken = self.bytes.get(self.position..end as usize).ok_or(ParseError::End)?;
        self.position = end as usize;
        Ok(taken)
    }

    #[inline]
    pub(super) fn fixed<const N: usize>(&mut self) -> Result<[u8; N], ParseError> {
        self.take(N as u64)?.first_chunk().copied().ok_or(ParseError::End)
    }

    pub(super) fn u32(&mut self) -> Result<u32, ParseError> {
        self.fixed().map(u32::from_le_bytes)
    }

    #[inline]
    pub(super) fn u64(&mut self) -> Result<u64, ParseError> {
        self.fixed().map(u64::from_le_bytes)
    }

    /// A string's bytes. Vocabularies hold some that are not UTF-8.
    #[inline]
    pub(super) fn raw_string(&mut self) -> Result<&'a [u8], ParseError> {
        let length = self.u64()?;
        self.take(length)
    }

    pub(super) fn string(&mut self) -> Result<String, ParseError> {
        Ok(String::from_utf8_lossy(self.raw_string()?).into_owned())
    }
}
