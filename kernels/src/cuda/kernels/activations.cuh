// What matmuls read: rows of activations, and their rounding to bytes.
#pragma once
#include "basics.cuh"

struct RowSource {
    const float* values;
    NormParams norm;
    int cols, stride;

    DEVICE const float* row(i64 row) const { return values + row * stride; }
};

// Rows as the tensor cores take them, each padded with zeros to `cols`, a multiple of 32.
struct StagedForms {
    // For quantized weights: runs of 32 values rounded to bytes, each with its step and the sum of its codes.
    u32* codes;
    float2* scales;
    // For floats and for cuBLAS: halves, divided by a factor for each row, so that none overflows.
    u16* halves;
    float* factors;
    i64 cols;
};

enum Activation { NO_ACTIVATION, SILU, GELU, CLAMPED_SILU, BOUNDED_SILU, SQUARED_RELU, ERF_GELU };

// The fit of rowwise.rs.
DEVICE float erf_gelu(float x) {
    const float s = fminf(x * x, 36.0f);
    return x * sigmoid(x * (1.5956563f + s * (7.2937585e-2f + s * (-2.497233e-4f + s * (-6.116201e-5f + s * 2.238164e-6f)))));
}

struct Gating {
    int activation;
    float limit;

    DEVICE bool has_gate() const { return activation != NO_ACTIVATION && activation < SQUARED_RELU; }

    DEVICE float without_gate(float up) const {
        return activation == ERF_GELU ? erf_gelu(up) : activation == SQUARED_RELU ? up * fmaxf(up, 0.0f) : up;
    }

    // Each activation with a gate is up * gate * sigmoid(slope * gate).
    DEVICE float apply(float gate, float up) const {
        if (!has_gate()) return without_gate(up);
        float slope = activation == GELU ? gelu_slope(gate) : 1.0f;
        if (activation == CLAMPED_SILU) gate = fminf(gate, 7.0f), up = clamp(up, 7.0f) + 1.0f, slope = 1.702f;
        if (activation == BOUNDED_SILU) gate = fminf(gate, limit), up = clamp(up, limit);
        return up * gate * sigmoid(slope * gate);
    }
};

// Four values from `at` on, which is a multiple of four. Those past `len` are zero.
DEVICE void load_four(float (&out)[4], const float* row, int at, int len) {
    if (at + 4 <= len && (u64)row % 16 == 0) {
        const float4 all = *(const float4*)(row + at);
        out[0] = all.x, out[1] = all.y, out[2] = all.z, out[3] = all.w;
    } else {
#pragma unroll
        for (int i = 0; i < 4; i++) out[i] = at + i < len ? row[at + i] : 0.0f;
    }
}

DEVICE float greatest(const float (&v)[4]) {
    return fmaxf(fmaxf(fabsf(v[0]), fabsf(v[1])), fmaxf(fabsf(v[2]), fabsf(v[3])));
}

// A thread's four codes, and the step and the sum of the codes of their whole run.
struct Rounded {
    u32 codes;
    float step, sum;
};

// Neighbouring lanes hold a run of RUN values. The whole warp must call this.
template <int RUN>
DEVICE Rounded round_to_bytes(const float (&v)[4]) {
    const float peak = warp_max<RUN / 4>(greatest(v)), per_step = peak > 1e-30f ? 127.0f / peak : 0.0f;
    u32 codes = 0;
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float steps = rintf(v[i] * per_step);
        codes |= (u32)(__float2int_rn(steps) & 255) << 8 * i, sum += steps;
    }
    sum = warp_sum<RUN / 4>(sum);
    // The greatest of some values ignores a NaN among them. Their sum does not, and passes it on to the step.
    return {codes, peak * (1.0f / 127.0f) + 0.0f * sum, sum};
}
