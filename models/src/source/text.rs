//! Reads text that a person may have saved.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use indicatif::HumanBytes;

/// All of a file, or of standard input for `-`, unless it has over `most` bytes. The error then ends with the `advice`.
pub fn read_input(path: &Path, most: u64, advice: &str) -> io::Result<Vec<u8>> {
    if path == "-" { read_up_to(io::stdin(), most, advice) } else { read_up_to(File::open(path)?, most, advice) }
}

/// All of a configuration file. A model that was named in its place is not read.
pub(super) fn read_small(source: impl Read) -> io::Result<Vec<u8>> {
    read_up_to(source, 16 << 20, "a configuration is far smaller")
}

fn read_up_to(source: impl Read, most: u64, advice: &str) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if source.take(most + 1).read_to_end(&mut bytes)? as u64 > most {
        return Err(io::Error::other(format!("it is over {}; {advice}", HumanBytes(most))));
    }
    Ok(bytes)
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
