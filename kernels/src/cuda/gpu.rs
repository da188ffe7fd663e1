//! What a card holds for the back ends that run on it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use super::blas::Blas;
use super::driver::{CudaContext, CudaFunction, DeviceProperties};
use super::modules::{Module, PtxArchive, WIDE_KERNELS};
use crate::Format;
use crate::error::{DeviceError, Result};

/// A handle to one card, which any number of models may use at once. Its context ends with the last of its users.
#[derive(Clone)]
pub struct Gpu(Arc<GpuState>);

struct GpuState {
    context: Arc<CudaContext>,
    /// The major version of the newest CUDA that the driver runs.
    cuda: i32,
    functions: Mutex<HashMap<Module, Vec<CudaFunction>>>,
    blas: OnceLock<Option<Blas>>,
    blas_failed: AtomicBool,
    graphs_failed: AtomicBool,
}

impl Gpu {
    pub(super) fn open(card: DeviceProperties, cuda: i32) -> Result<Gpu> {
        let (context, (functions, blas, blas_failed, graphs_failed)) = (CudaContext::open(card)?, Default::default());
        Ok(Gpu(Arc::new(GpuState { context, cuda, functions, blas, blas_failed, graphs_failed })))
    }

    /// `cuda0` and so on, numbered as the driver numbers the visible cards.
    pub fn name(&self) -> String {
        format!("cuda{}", self.context().properties.ordinal)
    }

    /// Whether its memory is the host's.
    pub fn is_integrated(&self) -> bool {
        self.context().properties.integrated
    }

    /// Whether a desktop is drawn on it, as far as the driver tells.
    pub fn drives_display(&self) -> bool {
        self.context().properties.watchdog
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

    /// cuBLAS, if it is installed and should beat the back end's own kernel on many rows of this format.
    ///
    /// Scaling a quantized block's sums takes two or three multiply-adds for every 32 products. Only the data-centre
    /// cards multiply halves so much faster than floats that decoding the weights for cuBLAS is the quicker way.
    pub(super) fn blas(&self, format: Format) -> Option<&Blas> {
        let data_centre = matches!(self.context().properties.capability, 80 | 90..120);
        if !(data_centre || matches!(format, Format::F16 | Format::BF16)) || self.0.blas_failed.load(Ordering::Relaxed)
        {
            return None;
        }
        let open = || match Blas::open(self.context(), self.0.cuda) {
            Ok(None) => {
                let (name, cuda) = (self.name(), self.0.cuda);
                tracing::info!("{name}: cuBLAS {cuda} is not installed; with it, long prompts may be faster");
                None
            }
            opened => opened.inspect_err(|error| self.give_up_blas(error)).ok().flatten(),
        };
        self.0.blas.get_or_init(open).as_ref()
    }

    pub(super) fn give_up_blas(&self, error: &DeviceError) {
        self.0.blas_failed.store(true, Ordering::Relaxed);
        tracing::warn!("{}: {error}; candor's own kernels take its work", self.name());
    }

    pub(super) fn makes_graphs(&self) -> bool {
        !self.0.graphs_failed.load(Ordering::Relaxed)
    }

    pub(super) fn give_up_graphs(&self, error: &DeviceError) {
        self.0.graphs_failed.store(true, Ordering::Relaxed);
        tracing::warn!("{}: {error}; kernels are launched one by one, which slows decoding", self.name());
    }

    /// Loads those of the modules that are not loaded yet.
    pub(super) fn load_modules(&self, modules: impl IntoIterator<Item = Module>) -> Result<()> {
        let (mut functions, mut archive) = (self.0.functions.lock().unwrap_or_else(PoisonError::into_inner), None);
        for module in modules {
            if let Entry::Vacant(place) = functions.entry(module) {
                let archive = archive.get_or_insert_with(|| PtxArchive::unpack(self.context().properties.capability));
                place.insert(self.context().load(archive.get(module), module.kernels(), &WIDE_KERNELS)?);
            }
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
        let (card, cuda) = (&self.context().properties, self.0.cuda);
        write!(f, "{}: {}, compute capability {}, CUDA {cuda}", self.name(), card.model, card.dotted_capability())
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.name())
    }
}
