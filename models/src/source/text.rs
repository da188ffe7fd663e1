//! Reads a text file that a person may have saved.

use std::path::Path;
use std::{fs, io};

/// UTF-8, unless a byte order mark says that it is UTF-16, as PowerShell writes. The mark is not part of the text.
pub fn read_text(path: &Path) -> io::Result<String> {
    match encoding_rs::UTF_8.decode(&fs::read(path)?) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(io::Error::new(io::ErrorKind::InvalidData, "it is not valid text; save it as UTF-8")),
    }
}
