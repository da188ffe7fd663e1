//! Finding the cards, and what each holds for the back ends that run on it.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use super::blas::Blas;
use super::compiler::{LEAST_CAPABILITY, LEAST_CUDA, Nvrtc};
use super::driver::{self, CudaContext, CudaFunction, DeviceProperties};
use super::modules::Module;
use crate::error::{DeviceError, Result, fail};

/// The cards that candor can run on, at least one, or else the reason that there is none.
pub fn gpus() -> Result<Vec<Gpu>> {
    let ((major, minor), cards) = driver::start()?;
    if major < LEAST_CUDA {
        fail!("the NVIDIA driver is too old: it runs CUDA {major}.{minor}, and candor needs {LEAST_CUDA} or later");
    }
    let compiler = Nvrtc::open()?;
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

/// A handle to one card, which any number of models may use at once. Its context ends with the last of its users.
#[derive(Clone)]
pub struct Gpu(Arc<GpuState>);

struct GpuState {
    context: Arc<CudaContext>,
    compiler: Nvrtc,
    functions: Mutex<HashMap<Module, Vec<CudaFunction>>>,
    blas: OnceLock<Option<Blas>>,
}

impl Gpu {
    fn open(card: DeviceProperties, compiler: &Nvrtc) -> Result<Gpu> {
        if card.capability < LEAST_CAPABILITY {
            let (major, minor) = (card.capability / 10, card.capability % 10);
            fail!("its compute capability of {major}.{minor} is too old; candor needs 7.5 or later");
        }
        let (context, compiler) = (CudaContext::open(card)?, compiler.clone());
        let (functions, blas) = Default::default();
        Ok(Gpu(Arc::new(GpuState { context, compiler, functions, blas })))
    }

    /// `cuda0` and so on, numbered as the driver numbers the visible cards.
    pub fn name(&self) -> String {
        format!("cuda{}", self.context().properties.ordinal)
    }

    /// Whether its memory is the host's.
    pub fn is_integrated(&self) -> bool {
        self.context().properties.integrated
    }

    /// Free and total bytes, now. This process's own context is already taken out of the first.
    pub fn memory(&self) -> Result<(u64, u64)> {
        self.context().memory().map_err(|error| self.blame(error))
    }

    pub(super) fn blame(&self, error: DeviceError) -> DeviceError {
        DeviceError(format!("{}: {error}", self.name()))
    }

    pub(super) fn context(&self) -> &Arc<CudaContext> {
        &self.0.context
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
        for (module, image) in
            missing.iter().zip(self.0.compiler.images(&missing, self.context().properties.capability)?)
        {
            functions.insert(*module, self.context().load(&image, module.kernels(), module.shared_bytes())?);
        }
        Ok(())
    }

    pub(super) fn function(&self, module: Module, name: &str) -> Result<CudaFunction> {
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
        let (DeviceProperties { model, capability, .. }, (major, minor)) =
            (&self.context().properties, self.0.compiler.version);
        let capability = format!("{}.{}", capability / 10, capability % 10);
        write!(f, "{}: {model}, compute capability {capability}, NVRTC {major}.{minor}", self.name())
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.name())
    }
}
