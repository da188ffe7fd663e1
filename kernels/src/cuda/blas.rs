//! cuBLAS, for matmuls of many rows with a panel of weights that was decoded to halves.

use std::sync::Arc;

use cudarc::cublas::sys::{self, cublasOperation_t, cublasStatus_t, cudaDataType};

use super::driver::{CudaContext, DevicePtr};
use crate::error::{Result, fail};

pub(super) struct Blas {
    context: Arc<CudaContext>,
    handle: sys::cublasHandle_t,
}

// SAFETY: a handle may be used from any thread, and this one's settings never change after it is made.
unsafe impl Send for Blas {}
// SAFETY: as above.
unsafe impl Sync for Blas {}

fn check(call: &str, status: cublasStatus_t) -> Result<()> {
    if status != cublasStatus_t::CUBLAS_STATUS_SUCCESS {
        fail!("{call} failed with cuBLAS status {}", status as u32);
    }
    Ok(())
}

impl Blas {
    pub fn open(context: &Arc<CudaContext>) -> Result<Blas> {
        let (stream, mut handle) = (context.enter()?.raw(), std::ptr::null_mut());
        // SAFETY: the library is there, the handle belongs to the current context, and so does the stream.
        unsafe {
            if !sys::is_culib_present() {
                fail!("libcublas was not found");
            }
            check("cublasCreate", sys::cublasCreate_v2(&mut handle))?;
            let blas = Blas { context: context.clone(), handle };
            check("cublasSetStream", sys::cublasSetStream_v2(handle, stream.cast())).map(|()| blas)
        }
    }

    /// Writes `rows` floats for each token, `stride` apart. Weights and `x` are rows of `cols` halves.
    pub fn multiply(
        &self,
        weights: DevicePtr,
        x: DevicePtr,
        shape: [usize; 3],
        out: DevicePtr,
        stride: usize,
    ) -> Result<()> {
        let _stream = self.context.enter()?;
        let [tokens, rows, cols] = shape.map(|size| size as i32);
        let (half, float) = (cudaDataType::CUDA_R_16F, cudaDataType::CUDA_R_32F);
        // cuBLAS stores columns, so it sees each matrix transposed: this is transpose(weights) * x in its terms.
        // SAFETY: the factors are host floats, as the compute type asks, and the rest is device memory.
        let status = unsafe {
            sys::cublasGemmEx(
                self.handle,
                cublasOperation_t::CUBLAS_OP_T,
                cublasOperation_t::CUBLAS_OP_N,
                rows,
                tokens,
                cols,
                std::ptr::from_ref(&1f32).cast(),
                weights.0 as _,
                half,
                cols,
                x.0 as _,
                half,
                cols,
                std::ptr::from_ref(&0f32).cast(),
                out.0 as _,
                float,
                stride as i32,
                sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        };
        check("cublasGemmEx", status)
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        let _stream = self.context.enter();
        // SAFETY: the handle is not used again.
        unsafe { sys::cublasDestroy_v2(self.handle) };
    }
}
