//! Lists a folder as the hub lists a repository, so that one selection serves both.

use std::path::Path;
use std::{fs, io};

use super::convert::is_module_folder;

/// The files in a folder and `depth` levels below it, named as the hub names them.
pub(super) fn files_in(folder: &Path, depth: usize) -> io::Result<Vec<String>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
        if path.is_file() {
            files.push(name);
        } else if path.is_dir() && depth > 0 {
            // A disk's own folder, such as `lost+found`, is closed to users.
            let closed =
                |error: io::Error| (error.kind() == io::ErrorKind::PermissionDenied).then(Vec::new).ok_or(error);
            files.extend(files_in(&path, depth - 1).or_else(closed)?.into_iter().map(|file| format!("{name}/{file}")));
        }
    }
    Ok(files)
}

/// The files in a folder, and in those of its sentence-transformers modules.
pub(super) fn checkpoint_files(folder: &Path) -> io::Result<Vec<String>> {
    let mut files = files_in(folder, 0)?;
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if is_module_folder(&name) && folder.join(&name).is_dir() {
            let own = files_in(&folder.join(&name), 0)?.into_iter().filter(|file| !file.ends_with(".gguf"));
            files.extend(own.map(|file| format!("{name}/{file}")));
        }
    }
    Ok(files)
}
