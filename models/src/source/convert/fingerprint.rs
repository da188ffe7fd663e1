//! The hashes in the names of converted models: SipHash-1-3 with a zero key, over the bytes spelled out here.
//!
//! Any change to them makes every user convert every model again.

use std::hash::Hasher;
use std::path::{Component, Path};

use siphasher::sip::SipHasher13;

/// What tells one version of a file from the next.
pub(super) struct FileStamp<'a> {
    pub name: &'a str,
    pub size: u64,
    /// Seconds since 1970, and nanoseconds.
    pub modified: (i64, u32),
}

/// Hashes the path's parts without separators, and then a mix of their lengths.
pub(super) fn of_path(path: &Path) -> String {
    let (mut hasher, mut lengths) = (SipHasher13::new(), 0u64);
    for part in path.components().filter(|part| *part != Component::RootDir) {
        hasher.write(part.as_os_str().as_encoded_bytes());
        lengths = lengths.wrapping_add(part.as_os_str().len() as u64).rotate_right(2);
    }
    hasher.write(&lengths.to_le_bytes());
    format!("{:016x}", hasher.finish())
}

pub(super) fn of_files(recipe: u32, files: &[FileStamp]) -> String {
    let mut hasher = SipHasher13::new();
    hasher.write(&recipe.to_le_bytes());
    hasher.write(&(files.len() as u64).to_le_bytes());
    for FileStamp { name, size, modified: (seconds, nanoseconds) } in files {
        let parts = [name.as_bytes(), &[0xff], &size.to_le_bytes(), &seconds.to_le_bytes(), &nanoseconds.to_le_bytes()];
        hasher.write(&parts.concat());
    }
    format!("{:016x}", hasher.finish())
}

#[test]
fn names_are_those_that_existing_caches_have() {
    for path in ["/tmp/models/Qwen3-0.6B", "/tmp//models/./Qwen3-0.6B/"] {
        assert_eq!(of_path(Path::new(path)), "873794622a7caf0f");
    }
    let files = [
        FileStamp { name: "config.json", size: 3, modified: (1_700_000_000, 123_456_789) },
        FileStamp { name: "tokenizer.json", size: 4, modified: (1_700_000_001, 0) },
        FileStamp { name: "model.safetensors", size: 1000, modified: (1_750_000_000, 500_000_000) },
    ];
    assert_eq!(of_files(1, &files), "086e9458440bc4bc");
}
