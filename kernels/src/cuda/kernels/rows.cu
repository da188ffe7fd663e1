// Operations on rows of activations, and the arranging of weights.
#include "activations.cuh"

// Sorts the bytes of a file's rows into the planes that formats.cuh reads, and pads rows of floats with zeros.
// A block's body starts at its byte `body_at`, and its rest is what stands before and after that.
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
        rest[(i64)block * rest_bytes + i] = row[start + (i < body_at ? 0 : body_bytes) + i];
    }
}

// The sum of the block's values, or the greatest if that is positive. It takes a float of shared memory per warp.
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

// Makes the forms whose pointers are set. The blocks along y share a row, which spreads a few tokens over the device.
KERNEL(256) stage(RowSource source, const float* ups, Gating gating, StagedForms out) {
    const i64 row = blockIdx.x;
    const float factor = norm_factor(source.norm, source.row(row));
    float v[4], up[4], grow = 0.0f;
    const auto read = [&](int at) {
        load_four(v, source.row(row), at, source.cols);
        if (ups) load_four(up, ups + row * source.stride, at, source.cols);
#pragma unroll
        for (int i = 0; i < 4; i++) v[i] = ups ? gating.apply(v[i], up[i]) : source.norm.apply(v[i], at + i, factor);
    };
    if (out.halves) {
        float peak = 1e-30f;
        for (int at = 4 * threadIdx.x; at < out.cols; at += 4 * blockDim.x) read(at), peak = fmaxf(peak, greatest(v));
        const float shrink = over_block<false>(peak) / 16384.0f;
        if (threadIdx.x == 0 && blockIdx.y == 0) out.factors[row] = shrink;
        grow = 1.0f / shrink;
    }
    for (int first = 4 * blockIdx.y * blockDim.x; first < out.cols; first += 4 * gridDim.y * blockDim.x) {
        const int at = first + 4 * threadIdx.x;
        const i64 place = row * out.cols + at;
        read(at);
        const Rounded bytes = round_to_bytes<32>(v);
        if (at >= out.cols) continue;
        if (out.codes) out.codes[place / 4] = bytes.codes;
        if (out.codes && at % 32 == 0) out.scales[place / 32] = make_float2(bytes.step, bytes.sum);
        if (!out.halves) continue;
        *(uint2*)(out.halves + place) =
            make_uint2(pack_halves(v[0] * grow, v[1] * grow), pack_halves(v[2] * grow, v[3] * grow));
    }
}

// Rows take `groups` runs of the weights in turn.
KERNEL(256) rms_norm(const float* x, NormParams norm, int groups, float* out, int add) {
    const int width = norm.len;
    x += (i64)blockIdx.x * width, out += (i64)blockIdx.x * width, norm.weight += blockIdx.x % groups * width;
    const float factor = norm_factor(norm, x);
#pragma unroll 4
    for (int at = threadIdx.x; at < width; at += blockDim.x) {
        out[at] = norm.apply(__ldg(x + at), at, factor) + (add ? out[at] : 0.0f);
    }
}

// In place. A thread reads and writes only its own columns.
KERNEL(256) layer_norm(float* x, const float* weight, const float* bias, int width, float epsilon) {
    x += (i64)blockIdx.x * width;
    float sum = 0.0f, squares = 0.0f;
    for (int at = threadIdx.x; at < width; at += blockDim.x) sum += x[at];
    const float mean = over_block<true>(sum) / width;
    for (int at = threadIdx.x; at < width; at += blockDim.x) squares += (x[at] - mean) * (x[at] - mean);
    const float factor = rsqrtf(over_block<true>(squares) / width + epsilon);
    for (int at = threadIdx.x; at < width; at += blockDim.x) {
        x[at] = (x[at] - mean) * factor * __ldg(weight + at) + __ldg(bias + at);
    }
}

// out = `cols` values of each row of x, times a scalar if there is one, and else times a gate that has `gates` values in
// a row: `cols`, or one. x may be out. Blocks along y share a row.
KERNEL(256)
multiply(const float* x, int x_stride, int cols, const float* scalar, const float* gate, int gates, int activation,
         float* out, int add) {
    const i64 row = blockIdx.x, col = blockIdx.y * blockDim.x + threadIdx.x;
    if (col >= cols) return;
    const float factor = scalar ? *scalar : gate_factor(activation, gate[row * gates + (gates > 1 ? col : 0)]);
    out[row * cols + col] = x[row * x_stride + col] * factor + (add ? out[row * cols + col] : 0.0f);
}

// Adding 0 * logit passes on one that is not finite, which the cap would hide.
KERNEL(256) soft_cap(float* logits, int count, float cap) {
    if (thread_in_grid() >= count) return;
    const float logit = logits[thread_in_grid()];
    logits[thread_in_grid()] = capped(logit, cap) + 0.0f * logit;
}

// out = x * the row's factor * scale + bias, where any of those may be null, and x may be out. Blocks along y share a row.
KERNEL(256)
copy_columns(const float* x, int x_stride, int cols, const float* factors, const float* scale, const float* bias,
             float* out, int out_stride, int add) {
    const int first = 4 * blockIdx.y * blockDim.x + threadIdx.x;
    const float factor = (factors ? factors[blockIdx.x] : 1.0f) * (scale ? *scale : 1.0f);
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
