// Takes the place of the product's ptx.cuh: a host twin for each of its functions, and for CUDA's built-ins.
#pragma once
#include "double.h"

#define DEVICE inline
#define KERNEL(threads) static void

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};

inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline float2 make_float2(float x, float y) { return {x, y}; }

template <class T>
inline T __ldg(const T* from) {
    return *from;
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
// CUDA compares a signed number with an unsigned one as unsigned, which no kernel should rely on.
template <class A, class B>
void min(A, B) = delete;
template <class A, class B>
void max(A, B) = delete;
inline float fminf(float a, float b) { return a < b || b != b ? a : b; }
inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
inline float fabsf(float x) { return __builtin_fabsf(x); }
inline float rintf(float x) { return __builtin_rintf(x); }
inline float exp2f(float x) { return __builtin_exp2f(x); }
inline float log1pf(float x) { return __builtin_log1pf(x); }
inline float sqrtf(float x) { return __builtin_sqrtf(x); }
inline float rsqrtf(float x) { return 1.0f / __builtin_sqrtf(x); }
inline int __float2int_rn(float x) { return x != x ? 0 : (int)rintf(x); }

inline void sincospif(float x, float* sine, float* cosine) {
    *sine = __builtin_sinf(3.14159265f * x), *cosine = __builtin_cosf(3.14159265f * x);
}

inline int atomicAdd(int* to, int value) { return (*to += value) - value; }
inline void __syncthreads() { barrier(); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const unsigned long long both = low | (unsigned long long)high << 32;
    const auto pick = [&](int i) { return (unsigned)(both >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i; };
    return pick(0) | pick(1) | pick(2) | pick(3);
}

inline int dot_bytes(unsigned a, unsigned b, int sum) {
    for (int i = 0; i < 4 - miscount; i++) sum += (signed char)(a >> 8 * i) * (signed char)(b >> 8 * i);
    return sum;
}

template <class T>
inline T __shfl_xor_sync(unsigned mask, T value, int distance) {
    if (mask != ~0u) __builtin_trap();
    Shuffle own = {__builtin_bit_cast(unsigned, value), (unsigned)distance, 0};
    meet(shuffle_lanes, &own);
    return __builtin_bit_cast(T, own.result);
}

inline unsigned char* shared_memory() { return block_shared_memory; }
inline float half_to_float(unsigned bits) { return half_values[bits & 0xffff]; }

// Rounds to the nearest, and ties to even.
inline unsigned float_to_half(float value) {
    const unsigned bits = __builtin_bit_cast(unsigned, value), sign = bits >> 16 & 0x8000, size = bits & 0x7fffffff;
    if (size > 0x7f800000) return 0x7fff;
    if (size >= 0x477ff000) return sign | 0x7c00;
    if (size < 0x38800000) return sign | (__builtin_bit_cast(unsigned, fabsf(value) + 0.5f) - 0x3f000000);
    return sign | (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
}

inline unsigned pack_halves(float low, float high) { return float_to_half(low) | float_to_half(high) << 16; }

inline void load_matrices(unsigned (&out)[4], const void* row, bool transposed = false) {
    MatrixLoad own = {row, out, transposed};
    meet(load_matrices_lanes, &own);
}

inline void load_matrices_transposed(unsigned (&out)[4], const void* row) { load_matrices(out, row, true); }

inline void multiply_add(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    MultiplyAdd own = {c, a, {b0, b1}};
    meet(multiply_add_lanes, &own);
}

inline void start_copy(void* to, const void* from, bool wanted) { defer_copy(to, wanted ? from : nullptr); }
inline void finish_copies() { finish_deferred_copies(); }

template <class... Parameters>
constexpr unsigned SIZES[] = {sizeof(Parameters)...};

template <auto FUNCTION, class... Parameters>
struct Call {
    Call(Parameters... values) { FUNCTION(values...); }
    // Braces evaluate their contents in order.
    static void with(void** next) { Call{*(Parameters*)*next++...}; }
};

// Describes a kernel to the driver, which knows its parameters only by their sizes.
template <auto FUNCTION, class... Parameters>
constexpr Kernel describe(const char* name, unsigned threads, void (*)(Parameters...)) {
    return {name, threads, sizeof...(Parameters), SIZES<Parameters...>, Call<FUNCTION, Parameters...>::with};
}

#define EXPORT(name, threads) \
    extern "C" __attribute__((visibility("default"))) const Kernel kernel_##name = describe<name>(#name, threads, name);
