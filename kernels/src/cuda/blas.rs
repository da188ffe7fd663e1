//! cuBLAS, for matmuls of many rows with a panel of weights that was decoded to halves.
//!
//! It is loaded by its version, because a library of a later CUDA than the driver's loads and then fails. The numbers
//! here are those of `cublas_api.h` and `library_types.h`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use libloading::Library;

use super::driver::{CudaContext, DevicePtr};
use super::modules::LEAST_CUDA;
use crate::error::{DeviceError, Result, fail};

const AS_STORED: c_int = 0;
const TRANSPOSED: c_int = 1;
const FLOAT: c_int = 0;
const HALF: c_int = 2;
const COMPUTE_FLOAT: c_int = 68;
const ANY_ALGORITHM: c_int = -1;

type BlasHandle = *mut c_void;
/// The handle; A's and B's transposes; m, n and k; alpha; A and B, each with its type and stride; beta; C likewise; the
/// type to compute in; and the algorithm.
#[rustfmt::skip]
type GemmEx = unsafe extern "C" fn(
    BlasHandle, c_int, c_int, c_int, c_int, c_int, &f32, DevicePtr, c_int, c_int, DevicePtr, c_int, c_int,
    &f32, DevicePtr, c_int, c_int, c_int, c_int,
) -> c_int;

pub(super) struct Blas {
    context: Arc<CudaContext>,
    handle: BlasHandle,
    gemm: GemmEx,
    destroy: unsafe extern "C" fn(BlasHandle) -> c_int,
}

// SAFETY: a handle may be used from any thread, and this one's settings never change after it is made.
unsafe impl Send for Blas {}
// SAFETY: as above.
unsafe impl Sync for Blas {}

fn check(call: &str, status: c_int) -> Result<()> {
    if status != 0 {
        fail!("{call} failed with cuBLAS status {status}");
    }
    Ok(())
}

/// # Safety
/// `T` is the function's type.
unsafe fn function<T: Copy>(library: &'static Library, name: &str) -> Result<T> {
    // SAFETY: passed on to the caller.
    unsafe { library.get(name) }.map(|found| *found).map_err(|_| DeviceError(format!("cuBLAS has no {name}")))
}

impl Blas {
    /// Takes the newest that a driver for this major version of CUDA runs. None if there is none.
    pub fn open(context: &Arc<CudaContext>, cuda: i32) -> Result<Option<Blas>> {
        let name =
            |major| if cfg!(windows) { format!("cublas64_{major}.dll") } else { format!("libcublas.so.{major}") };
        // SAFETY: loading NVIDIA's library has no precondition.
        let found = (LEAST_CUDA..=cuda).rev().find_map(|major| unsafe { Library::new(name(major)) }.ok());
        // It has given its kernels to the driver, so it stays loaded.
        let Some(library) = found.map(|library| &*Box::leak(Box::new(library))) else { return Ok(None) };
        let (stream, mut handle) = (context.enter()?, std::ptr::null_mut());
        // SAFETY: the types are the header's, the handle belongs to the current context, and so does the stream.
        unsafe {
            let create: unsafe extern "C" fn(&mut BlasHandle) -> c_int = function(library, "cublasCreate_v2")?;
            let set_stream: unsafe extern "C" fn(BlasHandle, *mut c_void) -> c_int =
                function(library, "cublasSetStream_v2")?;
            let (gemm, destroy) = (function(library, "cublasGemmEx")?, function(library, "cublasDestroy_v2")?);
            check("cublasCreate", create(&mut handle))?;
            let status = set_stream(handle, stream.raw().cast());
            // Dropping the handle takes its own turn at the stream.
            drop(stream);
            let blas = Blas { context: context.clone(), handle, gemm, destroy };
            check("cublasSetStream", status).map(|()| Some(blas))
        }
    }

    /// Writes `rows` floats for each token, `stride` apart. Weights and `x` are rows of `cols` halves.
    pub fn multiply(
        &self,
        weights: DevicePtr,
        x: DevicePtr,
        shape: [usize; 3],
        (out, stride): (DevicePtr, usize),
    ) -> Result<()> {
        let _stream = self.context.enter()?;
        let [tokens, rows, cols] = shape.map(|size| size as c_int);
        // cuBLAS stores columns, so it sees each matrix transposed: this is transpose(weights) * x in its terms.
        #[rustfmt::skip]
        // SAFETY: the factors are host floats, as the compute type asks, and the rest is device memory.
        let status = unsafe {
            (self.gemm)(
                self.handle, TRANSPOSED, AS_STORED, rows, tokens, cols, &1.0, weights, HALF, cols, x, HALF, cols,
                &0.0, out, FLOAT, stride as c_int, COMPUTE_FLOAT, ANY_ALGORITHM,
            )
        };
        check("cublasGemmEx", status)
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        let _stream = self.context.enter();
        // SAFETY: the handle is not used again.
        unsafe { (self.destroy)(self.handle) };
    }
}
