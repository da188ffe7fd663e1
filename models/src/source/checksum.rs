//! The hash that a hub file's entity tag states, and whether a file on disk has it.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

/// A digest in hexadecimal.
#[derive(Clone, Copy)]
pub(super) enum Checksum<'a> {
    /// Of the contents, as for every file in Git LFS.
    Sha256(&'a str),
    /// The id of a small file in git: SHA-1 of `blob SIZE`, a zero byte, and the contents.
    GitBlob(&'a str),
}

impl<'a> Checksum<'a> {
    /// A mirror's tags may be no hash that is known.
    pub fn from_etag(etag: &'a str) -> Option<Checksum<'a>> {
        match (etag.len(), etag.bytes().all(|byte| byte.is_ascii_hexdigit())) {
            (64, true) => Some(Checksum::Sha256(etag)),
            (40, true) => Some(Checksum::GitBlob(etag)),
            _ => None,
        }
    }

    pub fn matches(self, path: &Path) -> io::Result<bool> {
        let (expected, found) = match self {
            Checksum::Sha256(expected) => (expected, sha256(path)?),
            Checksum::GitBlob(expected) => {
                let mut context = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
                context.update(format!("blob {}\0", path.metadata()?.len()).as_bytes());
                (expected, finish(context, path)?)
            }
        };
        Ok(found.eq_ignore_ascii_case(expected))
    }
}

pub(super) fn sha256(path: &Path) -> io::Result<String> {
    finish(Context::new(&SHA256), path)
}

fn finish(mut context: Context, path: &Path) -> io::Result<String> {
    let mut file = BufReader::with_capacity(1 << 20, File::open(path)?);
    while let chunk @ [_, ..] = file.fill_buf()? {
        let length = chunk.len();
        context.update(chunk);
        file.consume(length);
    }
    Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
