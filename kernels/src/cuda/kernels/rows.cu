// Operations on rows of activations, and the arranging of weights.
#include "basics.cuh"

// Sorts the bytes of a file's rows into the planes that formats.cuh reads, and pads rows of floats with zeros.
// A block's body starts at its byte `body_at`.
KERNEL(256)
split_blocks(const u8* from, int row_bytes, int row_blocks, int blocks, int body_at, int body_bytes, int rest_bytes,
             u8* body, u8* rest) {
    const int quads = body_bytes / 16, block = thread_in_grid() / quads, quad = thread_in_grid() % quads;
    if (block >= blocks) return;
    const u8* row = from + (i64)(block / row_blocks) * row_bytes;
    const int start = block % row_blocks * (body_bytes + rest_bytes);
    Quad bytes = {};
#pragma unroll
    for (int i = 0; i < 16; i++) {
        const int at = start + body_at + 16 * quad + i;
        if (at < row_bytes) bytes.words[i / 4] |= (u32)row[at] << i % 4 * 8;
    }
    store_quad(body + 16 * (i64)thread_in_grid(), bytes);
    for (int i = quad; i < rest_bytes; i += quads) {
        rest[(i64)block * rest_bytes + i] = row[start + (body_at ? 0 : body_bytes) + i];
    }
}

// The sum or the greatest of the block's values, which are not negative. It takes a float of shared memory per warp.
template <bool SUM>
DEVICE float over_block(float value) {
    float* const of_warp = (float*)shared_memory();
    value = SUM ? warp_sum(value) : warp_max(value);
    if (blockDim.x == 32) return value;
    __syncthreads();
    if (lane() == 0) of_warp[warp()] = value;
    __syncthreads();
    value = 0.0f;
    for (u32 i = 0; i < blockDim.x / 32; i++) value = SUM ? value + of_warp[i] : fmaxf(value, of_warp[i]);
    return value;
}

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

DEVICE float norm_factor(NormParams norm, const float* row) {
    if (norm.len == 0) return 1.0f;
    float squares = 0.0f;
#pragma unroll 4
    for (int at = 4 * threadIdx.x; at < norm.len; at += 4 * blockDim.x) {
        float v[4];
        load_four(v, row, at, norm.len);
        squares += v[0] * v[0] + v[1] * v[1] + v[2] * v[2] + v[3] * v[3];
    }
    return norm.factor(over_block<true>(squares));
}

enum Activation { SILU, GELU, CLAMPED_SILU, BOUNDED_SILU };

// What a matmul reads: rows that may be normalized, or the gates of a gated MLP with their `ups`.
struct RowSource {
    const float* values;
    const float* ups;
    NormParams norm;
    int cols, stride, activation;
    float limit;

    DEVICE const float* row() const { return values + (i64)blockIdx.x * stride; }

    DEVICE void read(float (&out)[4], int at, float factor) const {
        float up[4] = {};
        load_four(out, row(), at, cols);
        if (ups) load_four(up, ups + (i64)blockIdx.x * stride, at, cols);
#pragma unroll
        for (int i = 0; i < 4; i++) out[i] = ups ? activate(out[i], up[i]) : norm.apply(out[i], at + i, factor);
    }

    // Each activation is up * gate * sigmoid(slope * gate).
    DEVICE float activate(float gate, float up) const {
        float slope = activation == GELU ? 1.5957691f * (1.0f + 0.044715f * gate * gate) : 1.0f;
        if (activation == CLAMPED_SILU) gate = fminf(gate, 7.0f), up = clamp(up, 7.0f) + 1.0f, slope = 1.702f;
        if (activation == BOUNDED_SILU) gate = fminf(gate, limit), up = clamp(up, limit);
        return up * gate * sigmoid(slope * gate);
    }
};

// The blocks along y share a row, so that one token's staging is spread over the device.
KERNEL(256) stage_few(RowSource source, StagedForms out) {
    const int at = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
    float v[4];
    source.read(v, at, norm_factor(source.norm, source.row()));
    const float peak = warp_max<4>(fmaxf(fmaxf(fabsf(v[0]), fabsf(v[1])), fmaxf(fabsf(v[2]), fabsf(v[3]))));
    const float per_step = peak > 1e-30f ? 127.0f / peak : 0.0f;
    u32 codes = 0;
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float steps = rintf(v[i] * per_step);
        codes |= (u32)(__float2int_rn(steps) & 255) << 8 * i, sum += steps;
    }
    sum = warp_sum<4>(sum);
    if (at >= out.cols) return;
    const i64 place = blockIdx.x * out.cols + at;
    *(float4*)(out.floats + place) = make_float4(v[0], v[1], v[2], v[3]);
    out.codes[place / 4] = codes;
    // The greatest of some values ignores a NaN among them. Their sum does not, and passes it on to the step.
    const float step = peak / 127.0f + 0.0f * sum;
    if (at % 16 == 0) out.runs[place / 16] = make_float2(step, step * sum);
}

KERNEL(256) stage_many(RowSource source, StagedForms out) {
    const float factor = norm_factor(source.norm, source.row());
    float v[4], peak = 1e-30f;
    for (int at = 4 * threadIdx.x; at < out.cols; at += 4 * blockDim.x) {
        source.read(v, at, factor);
        peak = fmaxf(peak, fmaxf(fmaxf(fabsf(v[0]), fabsf(v[1])), fmaxf(fabsf(v[2]), fabsf(v[3]))));
    }
    const float shrink = over_block<false>(peak) / 16384.0f, grow = 1.0f / shrink;
    if (threadIdx.x == 0) out.factors[blockIdx.x] = shrink;
    for (int at = 4 * threadIdx.x; at < out.cols; at += 4 * blockDim.x) {
        source.read(v, at, factor);
        *(uint2*)(out.halves + blockIdx.x * out.cols + at) =
            make_uint2(pack_halves(v[0] * grow, v[1] * grow), pack_halves(v[2] * grow, v[3] * grow));
    }
}

KERNEL(256) rms_norm(const float* x, int width, NormParams norm, float* out, int add) {
    x += (i64)blockIdx.x * width, out += (i64)blockIdx.x * width;
    const float factor = norm_factor(norm, x);
#pragma unroll 4
    for (int at = threadIdx.x; at < width; at += blockDim.x) {
        out[at] = norm.apply(__ldg(x + at), at, factor) + (add ? out[at] : 0.0f);
    }
}

// out = x * the row's factor + bias, where either may be null, and x may be out. Blocks along y share a row.
KERNEL(256)
copy_columns(const float* x, int x_stride, int cols, const float* factors, const float* bias, float* out,
             int out_stride, int add) {
    const int first = 4 * blockIdx.y * blockDim.x + threadIdx.x;
    const float factor = factors ? factors[blockIdx.x] : 1.0f;
    x += (i64)blockIdx.x * x_stride, out += (i64)blockIdx.x * out_stride;
    float v[4] = {};
#pragma unroll
    for (int i = 0, at = first; i < 4; i++, at += blockDim.x) {
        if (at < cols) v[i] = x[at] * factor + (bias ? bias[at] : 0.0f) + (add ? out[at] : 0.0f);
    }
#pragma unroll
    for (int i = 0, at = first; i < 4; i++, at += blockDim.x) {
        if (at < cols) out[at] = v[i];
    }
}

// Moves rows towards the front. A thread takes a whole column in order, so the two ranges may overlap.
KERNEL(256) move_rows(float* x, int width, int from, int to, int count) {
    const int col = thread_in_grid();
    if (col >= width) return;
    for (i64 row = 0; row < count; row++) x[(to + row) * width + col] = x[(from + row) * width + col];
}
