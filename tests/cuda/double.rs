//! Builds the stand-in for NVIDIA's libraries, whose source is the crate in `double/`.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cuda/double/src");

/// Holds the library under the names of the driver and of cuBLAS. Its own name changes with the sources.
pub static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut hasher = DefaultHasher::new();
    hash_tree(Path::new(SOURCES), &mut hasher);
    // It is compiled for this CPU, and the folder may be taken to another.
    fs::read_to_string("/proc/cpuinfo")
        .unwrap_or_default()
        .lines()
        .find(|line| line.starts_with("flags"))
        .hash(&mut hasher);
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("cuda-double-{:016x}", hasher.finish()));
    fs::create_dir_all(&folder).unwrap();
    let lock = File::open(&folder).unwrap();
    lock.lock().unwrap();
    if !folder.join("libcublas.so.13").exists() {
        build(&folder);
    }
    folder
});

fn hash_tree(path: &Path, hasher: &mut DefaultHasher) {
    let Ok(entries) = fs::read_dir(path) else { return (path, fs::read(path).unwrap()).hash(hasher) };
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths.iter().for_each(|path| hash_tree(path, hasher));
}

/// cudarc opens and closes the library once, which must not unload it.
fn build(folder: &Path) {
    let flags = "--edition 2024 --crate-type cdylib -O -C target-cpu=native -C link-arg=-Wl,-z,nodelete";
    let mut rustc = Command::new("rustc");
    rustc.args(flags.split(' ')).arg(format!("{SOURCES}/lib.rs")).arg("-o").arg(folder.join("libcuda.so"));
    assert!(rustc.status().unwrap().success());
    for name in ["libcublas.so.12", "libcublas.so.13"] {
        symlink("libcuda.so", folder.join(name)).unwrap();
    }
}
