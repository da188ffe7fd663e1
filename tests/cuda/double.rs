//! Builds the stand-in for NVIDIA's libraries that `double/double.h` describes.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cuda/double");

/// Holds the three libraries, and the kernels that they have compiled. Its name changes with their sources.
pub static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut files: Vec<_> = fs::read_dir(SOURCES).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    let mut hasher = DefaultHasher::new();
    files.iter().for_each(|file| (file, fs::read(file).unwrap()).hash(&mut hasher));
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("cuda-double-{:016x}", hasher.finish()));
    fs::create_dir_all(&folder).unwrap();
    let lock = File::open(&folder).unwrap();
    lock.lock().unwrap();
    if !folder.join("libcublas.so").exists() {
        build(&folder, files.iter().filter(|file| file.extension().is_some_and(|extension| extension == "cpp")));
    }
    folder
});

/// One library serves under all three names. cudarc opens and closes each once, which must not unload it.
fn build<'a>(folder: &Path, sources: impl Iterator<Item = &'a PathBuf>) {
    let flags = "-std=c++17 -O3 -shared -fPIC -fno-strict-aliasing -fno-semantic-interposition -Wall -Wl,-z,nodelete";
    let status = Command::new("c++")
        .args(flags.split(' '))
        .args([format!("-DFOLDER={folder:?}"), format!("-DSOURCES={SOURCES:?}")])
        .args(sources)
        .args(["-ldl", "-o"])
        .arg(folder.join("libcuda.so"))
        .status();
    assert!(status.expect("the CUDA tests need a C++ compiler named c++").success());
    for name in ["libnvrtc.so", "libcublas.so"] {
        symlink("libcuda.so", folder.join(name)).unwrap();
    }
}
