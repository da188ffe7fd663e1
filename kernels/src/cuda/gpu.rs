//! Finding the cards, and what each holds for the back ends that run on it.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use super::backend::Cuda;
use super::blas::Blas;
use super::compiler::{Compiler, LEAST_CAPABILITY, LEAST_CUDA};
use super::driver::{self, Card, Context, Function};
use super::modules::Module;
use super::weights::Resident;
use super::{Result, fail};
use crate::{Allocation, Backend, DeviceError};

/// The cards that candor can run on, at least one, or else the reason that there is none.
pub fn gpus() -> Result<Vec<Gpu>> {
    let ((major, minor), cards) = driver::start()?;
    if major < LEAST_CUDA {
        fail!("the NVIDIA driver is too old: it runs CUDA {major}.{minor}, and candor needs {LEAST_CUDA} or later");
    }
    let compiler = Compiler::open()?;
    if compiler.version.0 > major {
        let theirs = compiler.version.0;
        fail!(
            "the NVIDIA driver (CUDA {major}.{minor}) is too old for NVRTC {theirs}; update it or install NVRTC {major}"
        );
    }
    let (mut gpus, mut faults) = (Vec::new(), Vec::new());
    for card in cards {
        let name = format!("cuda{} ({})", card.ordinal, card.model);
        match Gpu::open(card, &compiler) {
            Ok(gpu) => gpus.push(gpu),
            Err(error) => faults.push(format!("{name}: {error}")),
        }
    }
    if gpus.is_empty() {
        fail!("{}", if faults.is_empty() { "the NVIDIA driver has no GPU to offer".into() } else { faults.join("; ") });
    }
    faults.iter().for_each(|fault| tracing::warn!("not using {fault}"));
    Ok(gpus)
}

/// A handle to one card. Its memory is given back when the last handle and back end are gone.
#[derive(Clone)]
pub struct Gpu(Arc<Shared>);

struct Shared {
    context: Arc<Context>,
    compiler: Compiler,
    functions: Mutex<HashMap<Module, Vec<Function>>>,
    resident: Mutex<Resident>,
    blas: OnceLock<Option<Blas>>,
}

impl Gpu {
    fn open(card: Card, compiler: &Compiler) -> Result<Gpu> {
        if card.capability < LEAST_CAPABILITY {
            let (major, minor) = (card.capability / 10, card.capability % 10);
            fail!("its compute capability of {major}.{minor} is too old; candor needs 7.5 or later");
        }
        let (context, compiler) = (Context::open(card)?, compiler.clone());
        let (functions, resident, blas) = Default::default();
        Ok(Gpu(Arc::new(Shared { context, compiler, functions, resident, blas })))
    }

    /// `cuda0` and so on, numbered as the driver numbers the visible cards.
    pub fn name(&self) -> String {
        format!("cuda{}", self.context().card.ordinal)
    }

    /// Whether its memory is the host's.
    pub fn is_integrated(&self) -> bool {
        self.context().card.integrated
    }

    /// Free and total bytes, now. This process's own context is already taken out of the first.
    pub fn memory(&self) -> Result<(u64, u64)> {
        self.context().memory().map_err(|error| self.blame(error))
    }

    /// Only one back end may use a card at a time.
    pub fn backend(&self, allocation: Allocation) -> Result<Box<dyn Backend>> {
        Ok(Box::new(Cuda::new(self, allocation).map_err(|error| self.blame(error))?))
    }

    pub(super) fn blame(&self, error: DeviceError) -> DeviceError {
        DeviceError(format!("{}: {error}", self.name()))
    }

    pub(super) fn context(&self) -> &Arc<Context> {
        &self.0.context
    }

    pub(super) fn resident(&self) -> MutexGuard<'_, Resident> {
        self.0.resident.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// None if cuBLAS cannot be had, in which case the back end's own kernel takes its work.
    pub(super) fn blas(&self) -> Option<&Blas> {
        let warn = |error: &DeviceError| tracing::warn!("{}: long prompts will be slower: {error}", self.name());
        self.0.blas.get_or_init(|| Blas::open(self.context()).inspect_err(warn).ok()).as_ref()
    }

    /// Loads those of the modules that are not loaded yet, compiling them side by side.
    pub(super) fn load_modules(&self, modules: impl IntoIterator<Item = Module>) -> Result<()> {
        let mut functions = self.0.functions.lock().unwrap_or_else(PoisonError::into_inner);
        let mut missing = Vec::new();
        for module in modules {
            if !functions.contains_key(&module) && !missing.contains(&module) {
                missing.push(module);
            }
        }
        for (module, image) in missing.iter().zip(self.0.compiler.images(&missing, self.context().card.capability)?) {
            functions.insert(*module, self.context().load(&image, module.kernels(), module.shared_bytes())?);
        }
        Ok(())
    }

    pub(super) fn function(&self, module: Module, name: &str) -> Result<Function> {
        let index = module.kernels().iter().position(|known| *known == name).expect("the module lists its kernels");
        loop {
            if let Some(functions) = self.0.functions.lock().unwrap_or_else(PoisonError::into_inner).get(&module) {
                return Ok(functions[index]);
            }
            self.load_modules([module])?;
        }
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (Card { model, capability, .. }, (major, minor)) = (&self.context().card, self.0.compiler.version);
        let capability = format!("{}.{}", capability / 10, capability % 10);
        write!(f, "{}: {model}, compute capability {capability}, NVRTC {major}.{minor}", self.name())
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.name())
    }
}
