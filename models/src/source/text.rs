//! Reads text that a person may have saved.

use std::io::Read;
use std::path::Path;
use std::{fs, io};

const MOST_SMALL_BYTES: u64 = 16 << 20;

/// All of a configuration file. A model that was named in its place is not read.
pub(super) fn read_small(source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match source.take(MOST_SMALL_BYTES + 1).read_to_end(&mut bytes)? as u64 {
        ..=MOST_SMALL_BYTES => Ok(bytes),
        _ => Err(io::Error::other(format!("it is over {} MiB, so it is no configuration", MOST_SMALL_BYTES >> 20))),
    }
}

pub fn read_text(path: &Path) -> io::Result<String> {
    decode_text(&fs::read(path)?)
}

/// UTF-8, unless a byte order mark says that it is UTF-16, as PowerShell writes. The mark is not part of the text.
pub fn decode_text(bytes: &[u8]) -> io::Result<String> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(io::Error::new(io::ErrorKind::InvalidData, "it is not valid text; save it as UTF-8")),
    }
}
