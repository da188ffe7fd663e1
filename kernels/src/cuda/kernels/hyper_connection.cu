// Hyper-connections (mHC). The residual is `hc_mult` streams side by side in a row. A token's `mixes` are its
// coefficients: pre[hc_mult], post[hc_mult] and comb[hc_mult][hc_mult], or after the last layer only pre.
#include "basics.cuh"

// The same as in hyper_connection.rs.
constexpr int MAX_HC_MULT = 4;

struct HcParams {
    const float* scale;
    const float* base;
    int hc_mult, count, iterations;
    float epsilon;
};

// Half an iteration of Sinkhorn-Knopp: divides each row of comb by its sum, or each column.
template <bool ROWS>
DEVICE void balance(float (&comb)[MAX_HC_MULT][MAX_HC_MULT], float epsilon) {
#pragma unroll
    for (int line = 0; line < MAX_HC_MULT; line++) {
        float total = epsilon;
#pragma unroll
        for (int i = 0; i < MAX_HC_MULT; i++) total += ROWS ? comb[line][i] : comb[i][line];
        const float factor = 1.0f / total;
#pragma unroll
        for (int i = 0; i < MAX_HC_MULT; i++) (ROWS ? comb[line][i] : comb[i][line]) *= factor;
    }
}

// A thread turns a token's logits into coefficients. A smaller comb is padded with zeros, which stay zero.
KERNEL(32) hc_sinkhorn(float* mixes, int rows, HcParams hc) {
    if (thread_in_grid() >= rows) return;
    const int n = hc.hc_mult;
    mixes += thread_in_grid() * hc.count;
    for (int i = 0; i < hc.count; i++) {
        const float logit = mixes[i] * hc.scale[min(i / n, 2)] + hc.base[i];
        mixes[i] = i < n ? sigmoid(logit) + hc.epsilon : i < 2 * n ? 2.0f * sigmoid(logit) : logit;
    }
    if (hc.count == n) return;
    mixes += 2 * n;
    float comb[MAX_HC_MULT][MAX_HC_MULT] = {};
#pragma unroll
    for (int from = 0; from < MAX_HC_MULT; from++) {
        if (from >= n) continue;
        float peak = minus_infinity(), total = 0.0f;
        for (int to = 0; to < n; to++) peak = fmaxf(peak, mixes[from * n + to]);
        for (int to = 0; to < n; to++) total += exp2f(LOG2_E * (mixes[from * n + to] - peak));
#pragma unroll
        for (int to = 0; to < MAX_HC_MULT; to++) {
            if (to < n) comb[from][to] = exp2f(LOG2_E * (mixes[from * n + to] - peak)) / total + hc.epsilon;
        }
    }
    for (int iteration = 0; iteration < hc.iterations; iteration++) {
        if (iteration > 0) balance<true>(comb, hc.epsilon);
        balance<false>(comb, hc.epsilon);
    }
#pragma unroll
    for (int i = 0; i < MAX_HC_MULT * MAX_HC_MULT; i++) {
        const int from = i / MAX_HC_MULT, to = i % MAX_HC_MULT;
        if (from < n && to < n) mixes[from * n + to] = comb[from][to];
    }
}

// out = sum over i of pre[i] * residual[i].
// Here and below, a thread has one column of every stream, and the blocks along y share a token.
KERNEL(256) hc_pre(const float* residual, const float* mixes, HcParams hc, int width, float* out) {
    const i64 row = blockIdx.x, col = blockIdx.y * blockDim.x + threadIdx.x;
    if (col >= width) return;
    float sum = 0.0f;
    for (int from = 0; from < hc.hc_mult; from++) {
        sum += mixes[row * hc.count + from] * residual[(row * hc.hc_mult + from) * width + col];
    }
    out[row * width + col] = sum;
}

// residual[j] = post[j] * x + sum over i of comb[i][j] * residual[i]. Without mixes, every stream starts as x.
KERNEL(256) hc_post(const float* x, const float* mixes, int n, int width, float* residual) {
    const i64 row = blockIdx.x, col = blockIdx.y * blockDim.x + threadIdx.x;
    if (col >= width) return;
    residual += row * n * width + col;
    float sums[MAX_HC_MULT];
#pragma unroll
    for (int to = 0; to < MAX_HC_MULT; to++) {
        sums[to] = x[row * width + col];
        if (!mixes || to >= n) continue;
        const float* const own = mixes + row * (2 + n) * n + to;
        sums[to] *= own[n];
        for (int from = 0; from < n; from++) sums[to] += own[(2 + from) * n] * residual[from * width];
    }
#pragma unroll
    for (int to = 0; to < MAX_HC_MULT; to++) {
        if (to < n) residual[to * width] = sums[to];
    }
}
