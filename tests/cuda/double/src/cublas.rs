//! `cublasGemmEx` for halves, with any transposes, as its documentation defines it: matrices are stored by columns.

use std::sync::Arc;

use crate::card::{Card, MIB};
use crate::memory::GlobalMemory;
use crate::settings::{refuses, trace};
use crate::{Result, half, require};

#[repr(i32)]
enum BlasStatus {
    Success = 0,
    AllocFailed = 3,
    InvalidValue = 7,
    ExecutionFailed = 13,
    NotSupported = 15,
}

const FLOAT: i32 = 0;
const HALF: i32 = 2;
const COMPUTE_FLOAT: i32 = 68;
// cuBLAS takes memory for its workspace, and more when it first loads a kernel.
const WORKSPACE_BYTES: usize = 32 * MIB;
const KERNEL_BYTES: usize = 16 * MIB;

#[derive(Default)]
struct BlasContext {
    stream: usize,
    used: bool,
}

#[derive(Clone, Copy)]
struct Factor {
    start: u64,
    transposed: bool,
    stride: usize,
}

impl Factor {
    /// op(x), which has `rows` and `cols`, as floats by columns.
    fn read(self, memory: &mut GlobalMemory, rows: usize, cols: usize) -> Result<Vec<f32>> {
        let place = |row, col| if self.transposed { row * self.stride + col } else { col * self.stride + row };
        let (halves, _) = memory.range(self.start, 2 * (place(rows - 1, cols - 1) + 1))?.as_chunks();
        Ok((0..rows * cols).map(|at| half::to_float(u16::from_le_bytes(halves[place(at % rows, at / rows)]))).collect())
    }
}

#[unsafe(no_mangle)]
extern "C" fn cublasCreate_v2(handle: &mut *mut BlasContext) -> BlasStatus {
    if refuses("cublasCreate") || !Card::idle().take(WORKSPACE_BYTES) {
        return BlasStatus::AllocFailed;
    }
    *handle = Box::into_raw(Box::default());
    BlasStatus::Success
}

#[unsafe(no_mangle)]
extern "C" fn cublasDestroy_v2(_handle: Box<BlasContext>) -> BlasStatus {
    BlasStatus::Success
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetStream_v2(handle: &mut BlasContext, stream: usize) -> BlasStatus {
    handle.stream = stream;
    BlasStatus::Success
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
extern "C" fn cublasGemmEx(
    handle: &mut BlasContext, transpose_a: i32, transpose_b: i32, m: i32, n: i32, k: i32, &alpha: &f32,
    a: u64, a_type: i32, lda: i32, b: u64, b_type: i32, ldb: i32, &beta: &f32,
    c: u64, c_type: i32, ldc: i32, compute_type: i32, _algorithm: i32,
) -> BlasStatus {
    if [a_type, b_type, c_type, compute_type] != [HALF, HALF, FLOAT, COMPUTE_FLOAT] {
        return BlasStatus::NotSupported;
    }
    let (a_rows, b_rows) = (if transpose_a != 0 { k } else { m }, if transpose_b != 0 { n } else { k });
    if m.min(n).min(k) <= 0 || lda < a_rows || ldb < b_rows || ldc < m {
        return BlasStatus::InvalidValue;
    }
    require((a | b | (2 * lda) as u64 | (2 * ldb) as u64).is_multiple_of(16), "cuBLAS's fast kernels need alignment");
    let mut card = Card::idle();
    handle.used = handle.used || card.take(KERNEL_BYTES);
    if !handle.used || refuses("cublasGemmEx") {
        return BlasStatus::ExecutionFailed;
    }
    trace("cuBLAS");
    let a = Factor { start: a, transposed: transpose_a != 0, stride: lda as usize };
    let b = Factor { start: b, transposed: transpose_b != 0, stride: ldb as usize };
    let [m, n, k, ldc] = [m, n, k, ldc].map(|size| size as usize);
    card.enqueue(handle.stream, Arc::new(move |memory| {
        let (a, b) = (a.read(memory, m, k)?, b.read(memory, k, n)?);
        let (c, _) = memory.range(c, 4 * (ldc * (n - 1) + m))?.as_chunks_mut();
        for (c, b) in c.chunks_mut(ldc).zip(b.chunks(k)) {
            let mut sums = vec![0.0; m];
            for (a, b) in a.chunks(m).zip(b) {
                sums.iter_mut().zip(a).for_each(|(sum, a)| *sum += a * b);
            }
            for (c, sum) in c.iter_mut().zip(sums) {
                *c = (alpha * sum + if beta == 0.0 { 0.0 } else { beta * f32::from_le_bytes(*c) }).to_le_bytes();
            }
        }
        Ok(())
    }));
    BlasStatus::Success
}
