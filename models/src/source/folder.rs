//! Lists a folder as the hub lists a repository, so that one selection serves both.

use std::path::Path;
use std::{fs, io};

/// The files in a folder and `depth` levels below it, named as the hub names them.
pub(super) fn files_in(folder: &Path, depth: usize) -> io::Result<Vec<String>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
        if path.is_file() {
            files.push(name);
        } else if path.is_dir() && depth > 0 {
            files.extend(files_in(&path, depth - 1)?.into_iter().map(|file| format!("{name}/{file}")));
        }
    }
    Ok(files)
}
