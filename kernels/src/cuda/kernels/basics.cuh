// Types, loads and reductions that every kernel uses. Blocks are one-dimensional and made of whole warps.
#pragma once
#include "ptx.cuh"

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

constexpr float LOG2_E = 1.44269504f;
constexpr float LARGEST_HALF = 65504.0f;

// Sixteen bytes: the widest load.
struct Quad {
    u32 words[4];
};

DEVICE Quad as_quad(uint4 all) { return {{all.x, all.y, all.z, all.w}}; }

// Loads here go through the read-only cache, so nothing in the same launch may write what they read.
DEVICE Quad load_quad(const void* from) { return as_quad(__ldg((const uint4*)from)); }

template <class T>
DEVICE T load(const void* from) {
    return __ldg((const T*)from);
}

DEVICE void store_quad(void* to, Quad quad) {
    *(uint4*)to = make_uint4(quad.words[0], quad.words[1], quad.words[2], quad.words[3]);
}

// Rounds sixteen values to halves.
DEVICE void store_halves(u16* to, const float (&values)[16]) {
#pragma unroll
    for (int at = 0; at < 16; at += 8) {
        const float* v = values + at;
        store_quad(to + at, {{pack_halves(v[0], v[1]), pack_halves(v[2], v[3]), pack_halves(v[4], v[5]),
                              pack_halves(v[6], v[7])}});
    }
}

// Signed byte `index` of a word. Placing it in a float's mantissa is several times faster than converting it.
DEVICE float byte_to_float(u32 word, int index) {
    return __uint_as_float(__byte_perm(word ^ 0x80808080u, 0x4b000000u, 0x7650 + index)) - 8388736.0f;
}

DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }
DEVICE float clamp(float value, float limit) { return fminf(fmaxf(value, -limit), limit); }
DEVICE float sigmoid(float x) { return 1.0f / (1.0f + exp2f(-LOG2_E * x)); }
DEVICE float softplus(float x) { return fmaxf(x, 0.0f) + log1pf(exp2f(-LOG2_E * fabsf(x))); }
DEVICE float capped(float x, float cap) { return cap * (2.0f * sigmoid(2.0f * x / cap) - 1.0f); }
DEVICE float gelu_slope(float x) { return 1.5957691f * (1.0f + 0.044715f * x * x); }
DEVICE int divide_up(int count, int size) { return (count + size - 1) / size; }
DEVICE int padded(int width) { return (width + 31) & ~31; }

// The same as in layers.rs.
enum GateActivation { SIGMOID_GATE, SOFTPLUS_GATE, GELU_GATE, IDENTITY_GATE };

DEVICE float gate_factor(int activation, float gate) {
    if (activation == IDENTITY_GATE) return gate;
    if (activation == SOFTPLUS_GATE) return softplus(gate);
    return activation == GELU_GATE ? gate * sigmoid(gelu_slope(gate) * gate) : sigmoid(gate);
}

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp() { return threadIdx.x / 32; }
DEVICE int thread_in_grid() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Over each run of LANES lanes. The whole warp must call these.
template <int LANES = 32, class T>
DEVICE T warp_sum(T value) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

template <int LANES = 32>
DEVICE float warp_max(float value) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = fmaxf(value, __shfl_xor_sync(~0u, value, distance));
    }
    return value;
}

// Whether this block is the last of `blocks` to come here. It may then read, with __ldcg, what the others wrote before
// they came. The counter starts at zero, and is left so.
DEVICE bool arrives_last(u32* counter, int blocks) {
    __threadfence();
    __syncthreads();
    const bool last = __syncthreads_or(threadIdx.x == 0 && atomicInc(counter, blocks - 1) == blocks - 1);
    __threadfence();
    return last;
}

// Root-mean-square normalization of the first `len` values. There is none if `len` is 0.
struct NormParams {
    const float* weight;
    int len;
    float epsilon;

    DEVICE float factor(float squares) const { return rsqrtf(squares / len + epsilon); }
    DEVICE float apply(float value, int at, float factor) const {
        return at < len ? value * factor * __ldg(weight + at) : value;
    }
};

// The slots in one tile of a matmul on the tensor cores.
constexpr int TILE_SLOTS = 64;

// Some slots that all chose one expert: a run of the sorted order.
struct Tile {
    int part, first, count;
};
