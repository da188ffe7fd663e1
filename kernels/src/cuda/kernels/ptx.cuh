// All of the inline PTX. NVRTC comes without the toolkit's headers, so halves are plain bits.
#pragma once

#define DEVICE __device__ __forceinline__
// Takes the most threads in a block and, optionally, the blocks whose registers must fit one multiprocessor.
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)

// The launch's dynamic shared memory.
DEVICE unsigned char* shared_memory() {
    extern __shared__ __align__(16) unsigned char bytes[];
    return bytes;
}

// Reads the lower 16 bits.
DEVICE float half_to_float(unsigned bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
    return value;
}

DEVICE unsigned pack_halves(float low, float high) {
    unsigned both;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(low), "f"(high));
#else
    asm("{ .reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high}; }"
        : "=r"(both)
        : "f"(low), "f"(high));
#endif
    return both;
}

// Adds the four products of signed bytes to `sum`. NVRTC 12.0 declares __dp4a but cannot link it.
DEVICE int dot_bytes(unsigned a, unsigned b, int sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

// Loads four 8 x 8 matrices of halves from shared memory. Lane 8m + r names row r of matrix m, and lane 4g + t gets
// elements 2t and 2t + 1 of row g of each.
DEVICE void load_matrices(unsigned (&out)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"((unsigned)__cvta_generic_to_shared(row))
                 : "memory");
}

// The same, but lane 4g + t gets element g of rows 2t and 2t + 1.
DEVICE void load_matrices_transposed(unsigned (&out)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"((unsigned)__cvta_generic_to_shared(row))
                 : "memory");
}

// c (16 x 8, floats) += a (16 x 16) * b (16 x 8), on the tensor cores. With k = 2t and 2t + 1, lane 4g + t holds
//   a[0] = a(g, k)   a[1] = a(g + 8, k)   a[2] = a(g, k + 8)   a[3] = a(g + 8, k + 8)
//   b0 = b(k, g)     b1 = b(k + 8, g)     c[0], c[1] = c(g, k)  c[2], c[3] = c(g + 8, k)
DEVICE void multiply_add(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
    for (int half = 0; half < 2; half++) {
        asm volatile(
            "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
    }
#endif
}

// c (16 x 8, ints) += a (16 x 16) * b (16 x 8), in signed bytes. With k = 4t to 4t + 3, lane 4g + t holds
//   a0 = a(g, k)   a1 = a(g + 8, k)   b = b(k, g), and c as above.
DEVICE void multiply_add(int (&c)[4], unsigned a0, unsigned a1, unsigned b) {
#if __CUDA_ARCH__ >= 800
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a0), "r"(a1), "r"(b));
#else
#pragma unroll
    for (int half = 0; half < 2; half++) {
        asm volatile(
            "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+r"(c[2 * half]), "+r"(c[2 * half + 1])
            : "r"(half ? a1 : a0), "r"(b));
    }
#endif
}

// The same over 32 bytes, of which a[2], a[3] and b1 hold the second sixteen.
DEVICE void multiply_add(int (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    multiply_add(c, a[0], a[1], b0), multiply_add(c, a[2], a[3], b1);
#endif
}

// Starts to copy 16 bytes from global to shared memory, or to write zeros if they are not `wanted`.
DEVICE void start_copy(void* to, const void* from, bool wanted) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"((unsigned)__cvta_generic_to_shared(to)), "l"(__cvta_generic_to_global(from)),
                   "r"(wanted ? 16 : 0)
                 : "memory");
#else
    *(uint4*)to = wanted ? __ldcg((const uint4*)from) : make_uint4(0, 0, 0, 0);
#endif
}

// Waits for this thread's copies. Other threads see them after the next barrier.
DEVICE void finish_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}
