//! Compiles modules with NVRTC, and keeps the results on disk for the next start.

use std::ffi::{CString, c_char};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{fs, thread};

use cudarc::nvrtc::sys::{self, nvrtcProgram, nvrtcResult};

use super::modules::{HEADERS, Module};
use crate::error::{Result, fail};

/// Turing, the first generation with the matrix loads that the kernels use.
pub(super) const LEAST_CAPABILITY: u32 = 75;
pub(super) const LEAST_CUDA: i32 = 12;

#[derive(Clone)]
pub(super) struct Nvrtc {
    pub version: (i32, i32),
    /// The compute capabilities that it makes machine code for.
    targets: Vec<i32>,
}

fn check(call: &str, result: nvrtcResult) -> Result<()> {
    if result != nvrtcResult::NVRTC_SUCCESS {
        fail!("{call} failed with NVRTC error {}", result as u32);
    }
    Ok(())
}

impl Nvrtc {
    pub fn open() -> Result<Nvrtc> {
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: the library is there, and the list has the length that it asks for.
        unsafe {
            if !sys::is_culib_present() {
                fail!(
                    "NVRTC, which compiles the kernels, is not installed (libnvrtc was not found); install the CUDA \
                     runtime libraries or `pip install nvidia-cuda-nvrtc`, and put their folder in LD_LIBRARY_PATH"
                );
            }
            check("nvrtcVersion", sys::nvrtcVersion(&mut major, &mut minor))?;
            if major < LEAST_CUDA {
                fail!("NVRTC {major}.{minor} is too old; install that of CUDA {LEAST_CUDA} or later");
            }
            check("nvrtcGetNumSupportedArchs", sys::nvrtcGetNumSupportedArchs(&mut count))?;
            let mut targets = vec![0; count as usize];
            check("nvrtcGetSupportedArchs", sys::nvrtcGetSupportedArchs(targets.as_mut_ptr()))?;
            Ok(Nvrtc { version: (major, minor), targets })
        }
    }

    /// Machine code for the card. For one that this NVRTC does not know, PTX, which the driver finishes.
    fn options(&self, module: Module, capability: u32) -> (Vec<String>, bool) {
        let known = self.targets.iter().map(|target| *target as u32).filter(|target| *target <= capability);
        let target = known.max().unwrap_or(capability);
        let architecture =
            format!("--gpu-architecture={}_{target}", if target == capability { "sm" } else { "compute" });
        ([vec![architecture, "--std=c++17".into()], module.definitions()].concat(), target == capability)
    }

    fn compile(&self, module: Module, capability: u32) -> Result<Vec<u8>> {
        let text = |text: &str| CString::new(text).expect("sources and options have no zero byte");
        let pointers = |texts: &[CString]| texts.iter().map(|text| text.as_ptr()).collect::<Vec<_>>();
        let ((name, source), (options, machine_code)) = (module.source(), self.options(module, capability));
        let (name, source) = (text(name), text(source));
        let options: Vec<_> = options.iter().map(|option| text(option)).collect();
        let (names, headers) = (HEADERS.map(|header| text(header.0)), HEADERS.map(|header| text(header.1)));
        let (names, headers, options) = (pointers(&names), pointers(&headers), pointers(&options));
        let mut program = Program(std::ptr::null_mut());
        // SAFETY: every string outlives the calls, and each list has the length that is stated.
        let result = unsafe {
            let (source, name, count) = (source.as_ptr(), name.as_ptr(), headers.len() as i32);
            let created =
                sys::nvrtcCreateProgram(&mut program.0, source, name, count, headers.as_ptr(), names.as_ptr());
            check("nvrtcCreateProgram", created)?;
            sys::nvrtcCompileProgram(program.0, options.len() as i32, options.as_ptr())
        };
        if result != nvrtcResult::NVRTC_SUCCESS {
            let log = program.read(sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog)?;
            let log = String::from_utf8_lossy(&log);
            fail!("NVRTC cannot compile {module:?} for sm_{capability}: {}", log.trim_end_matches(['\0', '\n']));
        }
        match machine_code {
            true => program.read(sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN),
            false => program.read(sys::nvrtcGetPTXSize, sys::nvrtcGetPTX),
        }
    }

    /// Each module's image, from the disk if it is there.
    pub fn images(&self, modules: &[Module], capability: u32) -> Result<Vec<Vec<u8>>> {
        in_parallel(modules, |module| {
            let key = digest((self.version, self.options(*module, capability), module.source(), HEADERS));
            let path = cache_folder().map(|folder| folder.join(format!("{key:016x}")));
            if let Some(image) = path.as_deref().and_then(recall) {
                return Ok(image);
            }
            let image = self.compile(*module, capability)?;
            if let Some((Err(error), path)) = path.map(|path| (remember(&path, &image), path)) {
                tracing::warn!("cannot keep a compiled kernel as {}: {error}; set XDG_CACHE_HOME", path.display());
            }
            Ok(image)
        })
    }
}

/// Compiles every variant of every kernel for a compute capability, such as 90, and counts the modules. It needs
/// NVRTC and no GPU.
pub fn compile_all(capability: u32) -> Result<usize> {
    // The most that a block may have, from the table of compute capabilities in NVIDIA's programming guide.
    let shared_kib = match capability {
        ..LEAST_CAPABILITY => fail!("the kernels need a compute capability of {LEAST_CAPABILITY} or more"),
        75 => 64,
        80 | 87 => 163,
        90..120 => 227,
        _ => 99,
    };
    let compiler = Nvrtc::open()?;
    Ok(in_parallel(&Module::all(shared_kib << 10)?, |module| compiler.compile(*module, capability))?.len())
}

fn in_parallel(modules: &[Module], work: impl Fn(&Module) -> Result<Vec<u8>> + Sync) -> Result<Vec<Vec<u8>>> {
    let mut images: Vec<_> = modules.iter().map(|_| Ok(Vec::new())).collect();
    let jobs = Mutex::new(modules.iter().zip(&mut images));
    let next = || jobs.lock().ok()?.next();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from).min(modules.len()) {
            // The compiler recurses deeply, and expects the stack of a main thread.
            let worker = thread::Builder::new().stack_size(32 << 20);
            let jobs = || std::iter::from_fn(next).for_each(|(module, image)| *image = work(module));
            worker.spawn_scoped(scope, jobs).expect("a thread can be started");
        }
    });
    images.into_iter().collect()
}

struct Program(nvrtcProgram);

impl Program {
    fn read(
        &self,
        size: unsafe fn(nvrtcProgram, *mut usize) -> nvrtcResult,
        bytes: unsafe fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the program exists, and the buffer has the size that NVRTC asks for.
        unsafe {
            check("reading a compiled program", size(self.0, &mut len))?;
            let mut buffer = vec![0u8; len];
            check("reading a compiled program", bytes(self.0, buffer.as_mut_ptr().cast())).map(|()| buffer)
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is not used again. A null one is refused without harm.
        unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn cache_folder() -> Option<PathBuf> {
    Some(xdg::BaseDirectories::with_prefix("candor").get_cache_home()?.join("kernels"))
}

/// The driver takes an image without its length, so a damaged one must never reach it: each ends with its digest.
fn recall(path: &Path) -> Option<Vec<u8>> {
    let bytes = fs::read(path).ok()?;
    let (image, sum) = bytes.split_last_chunk()?;
    (digest(image) == u64::from_le_bytes(*sum)).then(|| image.to_vec())
}

fn remember(path: &Path, image: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[image, &digest(image).to_le_bytes()].concat())?;
    Ok(file.persist(path).map(drop)?)
}
