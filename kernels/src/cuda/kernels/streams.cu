// Several residual streams, side by side in a row, and the gates that they are read and added to through.
#include "basics.cuh"

struct Gating {
    const float* scales;
    const float* bias;
    int streams, count, rounds;
    float epsilon;
};

// Divides each row of the square by its sum, or each column.
template <bool ROWS>
DEVICE void balance(float (&square)[MOST_STREAMS][MOST_STREAMS], float epsilon) {
#pragma unroll
    for (int line = 0; line < MOST_STREAMS; line++) {
        float total = epsilon;
#pragma unroll
        for (int i = 0; i < MOST_STREAMS; i++) total += ROWS ? square[line][i] : square[i][line];
        const float factor = 1.0f / total;
#pragma unroll
        for (int i = 0; i < MOST_STREAMS; i++) (ROWS ? square[line][i] : square[i][line]) *= factor;
    }
}

// A thread turns a token's logits into gates. A smaller square is padded with zeros, which stay zero.
KERNEL(32) open_gates(float* gates, int rows, Gating gating) {
    if (thread_in_grid() >= rows) return;
    const int n = gating.streams;
    gates += thread_in_grid() * gating.count;
    for (int i = 0; i < gating.count; i++) {
        const float logit = gates[i] * gating.scales[min(i / n, 2)] + gating.bias[i];
        gates[i] = i < n ? sigmoid(logit) + gating.epsilon : i < 2 * n ? 2.0f * sigmoid(logit) : logit;
    }
    if (gating.count == n) return;
    gates += 2 * n;
    float square[MOST_STREAMS][MOST_STREAMS] = {};
#pragma unroll
    for (int from = 0; from < MOST_STREAMS; from++) {
        if (from >= n) continue;
        float peak = minus_infinity(), total = 0.0f;
        for (int to = 0; to < n; to++) peak = fmaxf(peak, gates[from * n + to]);
        for (int to = 0; to < n; to++) total += exp2f(LOG2_E * (gates[from * n + to] - peak));
#pragma unroll
        for (int to = 0; to < MOST_STREAMS; to++) {
            if (to < n) square[from][to] = exp2f(LOG2_E * (gates[from * n + to] - peak)) / total + gating.epsilon;
        }
    }
    for (int round = 0; round < gating.rounds; round++) {
        if (round > 0) balance<true>(square, gating.epsilon);
        balance<false>(square, gating.epsilon);
    }
#pragma unroll
    for (int i = 0; i < MOST_STREAMS * MOST_STREAMS; i++) {
        const int from = i / MOST_STREAMS, to = i % MOST_STREAMS;
        if (from < n && to < n) gates[from * n + to] = square[from][to];
    }
}

// Here and below, a thread has one column of every stream, and the blocks along y share a token.
KERNEL(256) collapse(const float* streams, const float* gates, Gating gating, int width, float* out) {
    const i64 row = blockIdx.x, col = blockIdx.y * blockDim.x + threadIdx.x;
    if (col >= width) return;
    float sum = 0.0f;
    for (int from = 0; from < gating.streams; from++) {
        sum += gates[row * gating.count + from] * streams[(row * gating.streams + from) * width + col];
    }
    out[row * width + col] = sum;
}

// Without gates, every stream starts as x.
KERNEL(256) expand(const float* x, const float* gates, int n, int width, float* streams) {
    const i64 row = blockIdx.x, col = blockIdx.y * blockDim.x + threadIdx.x;
    if (col >= width) return;
    streams += row * n * width + col;
    float sums[MOST_STREAMS];
#pragma unroll
    for (int to = 0; to < MOST_STREAMS; to++) {
        sums[to] = x[row * width + col];
        if (!gates || to >= n) continue;
        const float* const own = gates + row * (2 + n) * n + to;
        sums[to] *= own[n];
        for (int from = 0; from < n; from++) sums[to] += own[(2 + from) * n] * streams[from * width];
    }
#pragma unroll
    for (int to = 0; to < MOST_STREAMS; to++) {
        if (to < n) streams[to * width] = sums[to];
    }
}
