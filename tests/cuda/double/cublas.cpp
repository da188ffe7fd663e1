// cublasGemmEx, for any transposes, as its documentation defines it: matrices are stored by columns.
#include <cstdint>
#include <vector>

#include "runtime.h"

namespace {

enum Status { SUCCESS = 0, ALLOC_FAILED = 3, INVALID_VALUE = 7, NOT_SUPPORTED = 15 };
constexpr int FLOAT = 0, HALF = 2, COMPUTE_FLOAT = 68;
// cuBLAS takes memory for its workspace, and more when it first loads a kernel.
constexpr size_t WORKSPACE_BYTES = 32 << 20, KERNEL_BYTES = 16 << 20;

struct Handle {
    void* stream = nullptr;
    bool used = false;
};

// op(x), which has `rows` and `cols`, as floats by columns.
std::vector<float> operand(const uint16_t* x, bool transposed, size_t stride, size_t rows, size_t cols) {
    std::vector<float> out(rows * cols);
    for (size_t i = 0; i < out.size(); i++) {
        out[i] = half_values[transposed ? x[i % rows * stride + i / rows] : x[i / rows * stride + i % rows]];
    }
    return out;
}

}  // namespace

extern "C" {

Status cublasCreate_v2(Handle** handle) {
    return take_memory(WORKSPACE_BYTES) ? (*handle = new Handle, SUCCESS) : ALLOC_FAILED;
}
Status cublasDestroy_v2(Handle* handle) { return delete handle, SUCCESS; }
Status cublasSetStream_v2(Handle* handle, void* stream) { return handle->stream = stream, SUCCESS; }

Status cublasGemmEx(Handle* handle, int transpose_a, int transpose_b, int m, int n, int k, const float* alpha,
                    const uint16_t* a, int a_type, int lda, const uint16_t* b, int b_type, int ldb, const float* beta,
                    float* c, int c_type, int ldc, int compute_type, int) {
    if (a_type != HALF || b_type != HALF || c_type != FLOAT || compute_type != COMPUTE_FLOAT) return NOT_SUPPORTED;
    const size_t a_rows = transpose_a ? k : m, b_rows = transpose_b ? n : k;
    if (m <= 0 || n <= 0 || k <= 0 || (size_t)lda < a_rows || (size_t)ldb < b_rows || ldc < m) return INVALID_VALUE;
    if (((uintptr_t)a | (uintptr_t)b | 2 * lda | 2 * ldb) % 16 != 0)
        fault("cuBLAS is slow on operands that are not aligned");
    expect_device_range(a, 2 * ((size_t)lda * ((transpose_a ? m : k) - 1) + a_rows), "cuBLAS's A");
    expect_device_range(b, 2 * ((size_t)ldb * ((transpose_b ? k : n) - 1) + b_rows), "cuBLAS's B");
    expect_device_range(c, 4 * ((size_t)ldc * (n - 1) + m), "cuBLAS's C");
    if (!handle->used && !(handle->used = take_memory(KERNEL_BYTES))) return ALLOC_FAILED;
    trace("cuBLAS");
    enqueue(handle->stream, [=, alpha = *alpha, beta = *beta] {
        const auto left = operand(a, transpose_a, lda, m, k), right = operand(b, transpose_b, ldb, k, n);
        for (size_t col = 0; col < (size_t)n; col++) {
            float* __restrict out = c + col * ldc;
            for (int row = 0; row < m; row++) out[row] = beta == 0.0f ? 0.0f : beta * out[row];
            for (size_t i = 0; i < (size_t)k; i++) {
                const float factor = alpha * right[col * k + i];
                for (int row = 0; row < m; row++) out[row] += factor * left[i * m + row];
            }
        }
    });
    return SUCCESS;
}
}
