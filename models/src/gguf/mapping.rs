//! A model's file while it is mapped, and noticing that something has written to it.
//!
//! A mapping shows the file as it is now, so a file that is overwritten changes the weights under a running model, and
//! reading past the end of one that is cut short raises SIGBUS. A file that is deleted, or replaced by renaming, does
//! no harm: the mapping keeps the old one.

use std::fs::{File, Metadata};
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::sync::{Arc, OnceLock};
use std::{io, ptr};

use bytes::Bytes;
use memmap2::Mmap;

/// How many places of a file are compared when its times leave a doubt, and how many bytes of each.
const SAMPLES: u64 = 64;
const SAMPLE_BYTES: usize = 256;

#[derive(Debug)]
pub(super) struct MappedFile {
    pub(super) bytes: Bytes,
    path: PathBuf,
    file: File,
    /// As it was before any of the file was read.
    opened: Metadata,
}

impl MappedFile {
    pub(super) fn new(file: File, path: &Path) -> io::Result<Arc<MappedFile>> {
        let opened = file.metadata()?;
        // SAFETY: the mapping is read-only. Nothing can stop another program from writing to the file, so a server
        // asks a `FileWatch` before it trusts what it has computed.
        let bytes = Bytes::from_owner(unsafe { Mmap::map(&file) }?);
        Ok(Arc::new(MappedFile { bytes, path: path.to_owned(), file, opened }))
    }

    /// How much memory the file takes already, because its file system has no disk.
    #[cfg(target_os = "linux")]
    pub(super) fn bytes_in_memory(&self) -> u64 {
        use std::os::unix::fs::MetadataExt;
        /// `statfs`'s types for tmpfs and ramfs.
        const MEMORY_FILE_SYSTEMS: [u32; 2] = [0x0102_1994, 0x8584_58f6];
        let kind = rustix::fs::fstatfs(&self.file).map(|system| system.f_type as u32);
        let is_in_memory = kind.is_ok_and(|kind| MEMORY_FILE_SYSTEMS.contains(&kind));
        if is_in_memory { self.opened.len().min(self.opened.blocks() * 512) } else { 0 }
    }

    #[cfg(not(target_os = "linux"))]
    pub(super) fn bytes_in_memory(&self) -> u64 {
        0
    }

    fn fingerprint(&self) -> Option<u64> {
        #[cfg(unix)]
        let read_at = std::os::unix::fs::FileExt::read_at;
        #[cfg(windows)]
        let read_at = std::os::windows::fs::FileExt::seek_read;
        let (mut hasher, mut sample) = (DefaultHasher::new(), [0; SAMPLE_BYTES]);
        for index in 0..SAMPLES {
            let length = read_at(&self.file, &mut sample, self.opened.len() / SAMPLES * index).ok()?;
            hasher.write(&sample[..length]);
        }
        Some(hasher.finish())
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "the model's file {0} has changed, or can no longer be read; restart the server. To replace a file that is in \
     use, write the new one beside it and rename it"
)]
pub struct FileChanged(String);

/// Tells whether a model's files are still what was loaded. They stay mapped until the process ends.
#[derive(Clone)]
pub struct FileWatch {
    files: Vec<&'static WatchedFile>,
    verdict: Arc<OnceLock<FileChanged>>,
}

struct WatchedFile {
    mapped: Arc<MappedFile>,
    fingerprint: Option<u64>,
    /// The time of the inode's last change at which the fingerprint was the same.
    compared_at: AtomicI64,
    has_faulted: AtomicBool,
    next: OnceLock<&'static WatchedFile>,
}

/// The first of a list that only grows, so that a signal handler can read it.
static WATCHED: OnceLock<&'static WatchedFile> = OnceLock::new();

impl FileWatch {
    pub(super) fn new(files: &[Arc<MappedFile>]) -> FileWatch {
        #[cfg(unix)]
        super::bus_error::catch();
        FileWatch { files: files.iter().map(WatchedFile::register).collect(), verdict: Arc::default() }
    }

    /// Watches the other's files too.
    pub fn and(mut self, other: FileWatch) -> FileWatch {
        self.files.extend(other.files);
        self
    }

    /// Takes one `fstat` for each file. If it passes, so does all that was read before it. A failure is logged once,
    /// and lasts.
    pub fn check(&self) -> Result<(), FileChanged> {
        if let Some(file) = self.files.iter().find(|file| self.verdict.get().is_none() && !file.is_intact()) {
            let name = file.mapped.path.file_name().unwrap_or_default();
            self.verdict.get_or_init(|| {
                let verdict = FileChanged(name.to_string_lossy().into_owned());
                tracing::error!("{verdict}");
                verdict
            });
        }
        self.verdict.get().cloned().map_or(Ok(()), Err)
    }
}

impl WatchedFile {
    fn register(mapped: &Arc<MappedFile>) -> &'static WatchedFile {
        let file = &*Box::leak(Box::new(WatchedFile {
            fingerprint: mapped.fingerprint(),
            compared_at: changed_at(&mapped.opened).into(),
            mapped: Arc::clone(mapped),
            has_faulted: AtomicBool::new(false),
            next: OnceLock::new(),
        }));
        let mut link = &WATCHED;
        while !ptr::eq(*link.get_or_init(|| file), file) {
            link = &link.wait().next;
        }
        file
    }

    fn is_intact(&self) -> bool {
        let (Ok(now), then) = (self.mapped.file.metadata(), &self.mapped.opened) else { return false };
        let written = |file: &Metadata| (file.len(), file.modified().ok());
        if self.has_faulted.load(Ordering::SeqCst) || written(&now) != written(then) {
            return false;
        }
        // A new name or mode changes the inode alone, but so does a copy that restores the time of the last write.
        let is_same = changed_at(&now) == self.compared_at.load(Ordering::Relaxed)
            || self.mapped.fingerprint() == self.fingerprint;
        if is_same {
            self.compared_at.store(changed_at(&now), Ordering::Relaxed);
        }
        is_same
    }
}

#[cfg(unix)]
fn changed_at(file: &Metadata) -> i64 {
    use std::os::unix::fs::MetadataExt;
    file.ctime().wrapping_mul(1_000_000_000).wrapping_add(file.ctime_nsec())
}

/// Windows' own time of change is not among what Rust reads of a file.
#[cfg(windows)]
fn changed_at(_: &Metadata) -> i64 {
    0
}

/// Marks the watched file that is mapped at an address as unreadable, and gives its mapping. A signal handler may call it.
#[cfg(unix)]
pub(super) fn note_fault(address: *const u8) -> Option<&'static [u8]> {
    let mut files = std::iter::successors(WATCHED.get(), |file| file.next.get());
    let file = files.find(|file| file.mapped.bytes.as_ptr_range().contains(&address))?;
    file.has_faulted.store(true, Ordering::SeqCst);
    Some(&file.mapped.bytes)
}

#[cfg(all(test, unix))]
mod tests {
    use std::fs;
    use std::os::unix::fs::FileExt;
    use std::time::{Duration, SystemTime};

    use super::*;

    const LENGTH: usize = 1 << 16;

    /// Whether a file of ones passes after `change`, and what its last byte then reads as.
    fn after(change: impl FnOnce(&Path, &File) -> io::Result<()>) -> (bool, u8) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("m.gguf");
        fs::write(&path, [1; LENGTH]).unwrap();
        let file = File::options().write(true).open(&path).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        let mapped = MappedFile::new(File::open(&path).unwrap(), &path).unwrap();
        let watch = FileWatch::new(std::slice::from_ref(&mapped));
        watch.check().unwrap();
        // The clock that stamps files may tick only every few milliseconds.
        std::thread::sleep(Duration::from_millis(25));
        change(&path, &file).unwrap();
        let last = mapped.bytes[LENGTH - 1];
        (watch.check().inspect_err(|error| assert!(error.to_string().contains("m.gguf"))).is_ok(), last)
    }

    #[test]
    fn writing_to_a_file_is_noticed() {
        assert_eq!(after(|_, file| file.write_all_at(&[2], LENGTH as u64 - 1)), (false, 2));
        assert_eq!(after(|_, file| file.set_len(10)), (false, 0));
        let keeping_its_time =
            |path: &Path, file: &File| fs::write(path, [3; LENGTH]).and(file.set_modified(SystemTime::UNIX_EPOCH));
        assert_eq!(after(keeping_its_time), (false, 3));
    }

    #[test]
    fn deleting_or_replacing_it_does_no_harm() {
        assert_eq!(after(|path, _| fs::remove_file(path)), (true, 1));
        let replace = |path: &Path, _: &File| {
            fs::write(path.with_extension("new"), [2; 9]).and(fs::rename(path.with_extension("new"), path))
        };
        assert_eq!(after(replace), (true, 1));
    }
}
