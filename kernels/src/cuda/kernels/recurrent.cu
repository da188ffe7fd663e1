// The recurrent mixers. A thread keeps its part of a state in registers, and takes it through a chunk's tokens in order.
#include "activations.cuh"
#include "cache.cuh"

// The same as in recurrent.rs.
constexpr int MAX_CONV_KERNEL = 8;
// The tokens whose inputs a convolution loads together.
constexpr int CONV_TOKENS = 8;
// The lanes that share a column of a head's state, each with so many runs of four of its rows.
constexpr int COLUMN_LANES = 8, RUNS = 4;

struct StateParams {
    float* first_slot;
    i64 slot_floats;

    DEVICE float* of(Chunk chunk) const { return first_slot + chunk.sequence * slot_floats; }
};

struct ConvParams {
    const float* weight;
    const float* bias;
    int channels, kernel;
    i64 silu;
};

// A thread has one channel of one chunk. A shorter kernel is padded with zeros for the oldest tokens.
KERNEL(64) causal_conv(const Chunk* chunks, StateParams states, ConvParams conv, float* x) {
    constexpr int PAST = MAX_CONV_KERNEL - 1;
    const int channel = thread_in_grid(), unused = MAX_CONV_KERNEL - conv.kernel;
    if (channel >= conv.channels) return;
    const Chunk chunk = chunks[blockIdx.y];
    float* const history = states.of(chunk) + channel;
    const float bias = conv.bias ? conv.bias[channel] : 0.0f;
    float taps[MAX_CONV_KERNEL], inputs[MAX_CONV_KERNEL];
#pragma unroll
    for (int tap = 0; tap <= PAST; tap++) {
        taps[tap] = tap >= unused ? conv.weight[channel * conv.kernel + tap - unused] : 0.0f;
        inputs[tap] = tap >= unused && tap < PAST && chunk.start > 0 ? history[(tap - unused) * conv.channels] : 0.0f;
    }
    x += (i64)chunk.first_row * conv.channels + channel;
#pragma unroll 1
    for (int first = 0; first < chunk.count; first += CONV_TOKENS) {
        float fresh[CONV_TOKENS];
#pragma unroll
        for (int i = 0; i < CONV_TOKENS; i++) fresh[i] = first + i < chunk.count ? x[(i64)(first + i) * conv.channels] : 0.0f;
#pragma unroll
        for (int i = 0; i < CONV_TOKENS; i++) {
            if (first + i >= chunk.count) continue;
            inputs[PAST] = fresh[i];
            float sum = bias;
#pragma unroll
            for (int tap = 0; tap <= PAST; tap++) sum += taps[tap] * inputs[tap];
#pragma unroll
            for (int tap = 0; tap < PAST; tap++) inputs[tap] = inputs[tap + 1];
            x[(i64)(first + i) * conv.channels] = conv.silu ? sum * sigmoid(sum) : sum;
        }
    }
#pragma unroll
    for (int tap = 0; tap < PAST; tap++) {
        if (tap >= unused) history[(tap - unused) * conv.channels] = inputs[tap];
    }
}

struct DeltaParams {
    const float* a;
    const float* dt_bias;
    int key_heads, key_dim, value_heads, value_dim, tiled;
    float epsilon;
};

// A lane's part of a key, a query, or a column of the state.
struct KeyPart {
    float runs[RUNS][4];

    DEVICE static int place(int run) { return 4 * (run * COLUMN_LANES + lane() % COLUMN_LANES); }

    DEVICE void load(const float* from, int len) {
#pragma unroll
        for (int run = 0; run < RUNS; run++) load_four(runs[run], from, place(run), len);
    }

    // The whole warp must call this.
    DEVICE float dot(const KeyPart& other) const {
        float sums[4] = {};
#pragma unroll
        for (int i = 0; i < 4 * RUNS; i++) sums[i % 4] += runs[i / 4][i % 4] * other.runs[i / 4][i % 4];
        return warp_sum<COLUMN_LANES>((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
};

struct DeltaToken {
    KeyPart query, key;
    float value, beta, alpha;
};

// A block has 16 columns of one head of one chunk. Each token is loaded while the one before it is computed, and the
// lengths of its query and key are applied to the sums that they take part in.
KERNEL(128)
delta_rule(const Chunk* chunks, StateParams states, DeltaParams rule, const float* qkv, const float* beta,
           const float* alpha, float* out) {
    const Chunk chunk = chunks[blockIdx.z];
    const int head = blockIdx.y, own = thread_in_grid() / COLUMN_LANES, column = min(own, rule.value_dim - 1);
    const int key_head = rule.tiled ? head % rule.key_heads : head / (rule.value_heads / rule.key_heads);
    const int keys = rule.key_heads * rule.key_dim, values = rule.value_heads * rule.value_dim;
    const int value_at = head * rule.value_dim + column;
    float* const stored = states.of(chunk) + (head * padded(rule.value_dim) + own) * rule.key_dim;
    const float a = LOG2_E * rule.a[head], dt_bias = rule.dt_bias[head], scale = rsqrtf(rule.key_dim);
    KeyPart state;
    state.load(stored, chunk.start > 0 ? rule.key_dim : 0);
    DeltaToken token = {}, next = {};
#pragma unroll 1
    for (int nth = -1; nth < chunk.count; nth++, token = next) {
        const i64 row = chunk.first_row + nth;
        if (nth + 1 < chunk.count) {
            const float* const from = qkv + (row + 1) * (2 * keys + values);
            next.query.load(from + key_head * rule.key_dim, rule.key_dim);
            next.key.load(from + keys + key_head * rule.key_dim, rule.key_dim);
            next.value = from[2 * keys + value_at];
            next.beta = beta[(row + 1) * rule.value_heads + head], next.alpha = alpha[(row + 1) * rule.value_heads + head];
        }
        if (nth < 0) continue;
        const float decay = exp2f(a * softplus(token.alpha + dt_bias));
        const float per_key = rsqrtf(token.key.dot(token.key) + rule.epsilon);
        const float per_query = scale * rsqrtf(token.query.dot(token.query) + rule.epsilon);
        const float delta = (token.value - decay * per_key * state.dot(token.key)) * sigmoid(token.beta) * per_key;
#pragma unroll
        for (int i = 0; i < 4 * RUNS; i++) {
            state.runs[i / 4][i % 4] = decay * state.runs[i / 4][i % 4] + delta * token.key.runs[i / 4][i % 4];
        }
        const float result = per_query * state.dot(token.query);
        if (own == column && lane() % COLUMN_LANES == 0) out[row * values + value_at] = result;
    }
#pragma unroll
    for (int i = 0; i < 4 * RUNS; i++) {
        const int at = KeyPart::place(i / 4) + i % 4;
        if (at < rule.key_dim) stored[at] = state.runs[i / 4][i % 4];
    }
}

// x = norm(x) * silu(z). A warp has one of the `count` heads.
KERNEL(128) gated_norm(float* x, const float* z, NormParams norm, int count) {
    const i64 head = thread_in_grid() / 32;
    if (head >= count) return;
    x += head * norm.len, z += head * norm.len;
    float squares = 0.0f;
    for (int at = lane(); at < norm.len; at += 32) squares += x[at] * x[at];
    const float factor = norm.factor(warp_sum(squares));
    for (int at = lane(); at < norm.len; at += 32) x[at] = norm.apply(x[at], at, factor) * z[at] * sigmoid(z[at]);
}
