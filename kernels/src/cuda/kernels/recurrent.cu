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
            if (first + i + 1 != chunk.certain) continue;
#pragma unroll
            for (int tap = 0; tap < PAST; tap++) {
                if (tap >= unused) history[(tap - unused) * conv.channels] = inputs[tap];
            }
        }
    }
}

struct ScanParams {
    const float* a;
    const float* dt_bias;
    const float* skip;
    int key_heads, key_dim, value_heads, value_dim, tiled;
    // Where the queries, the keys and the values start in a row.
    int starts[3];
    float epsilon, unused;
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

struct ScanToken {
    KeyPart query, key;
    // The gate is the delta rule's beta, or a selective scan's z.
    float value, gate, alpha;
};

// A block has 16 columns of one head of one chunk. Each token is loaded while the one before it is computed. In the delta
// rule, the lengths of its query and key are applied to the sums that they take part in.
template <bool DELTA>
DEVICE void scan_columns(Chunk chunk, StateParams states, const ScanParams& scan, const float* qkv, const float* gates,
                         const float* alpha, float* out) {
    const int head = blockIdx.y, own = thread_in_grid() / COLUMN_LANES, column = min(own, scan.value_dim - 1);
    const int key_head = scan.tiled ? head % scan.key_heads : head / (scan.value_heads / scan.key_heads);
    const int keys = scan.key_heads * scan.key_dim, values = scan.value_heads * scan.value_dim;
    const int value_at = head * scan.value_dim + column;
    float* const stored = states.of(chunk) + (head * padded(scan.value_dim) + own) * scan.key_dim;
    const float a = LOG2_E * scan.a[head], dt_bias = scan.dt_bias[head];
    const float scale = rsqrtf(scan.key_dim), skip = DELTA ? 0.0f : scan.skip[head];
    KeyPart state;
    state.load(stored, chunk.start > 0 ? scan.key_dim : 0);
    ScanToken token = {}, next = {};
#pragma unroll 1
    for (int nth = -1; nth < chunk.count; nth++, token = next) {
        const i64 row = chunk.first_row + nth;
        if (nth + 1 < chunk.count) {
            const float* const from = qkv + (row + 1) * (2 * keys + values);
            next.query.load(from + scan.starts[0] + key_head * scan.key_dim, scan.key_dim);
            next.key.load(from + scan.starts[1] + key_head * scan.key_dim, scan.key_dim);
            next.value = from[scan.starts[2] + value_at], next.alpha = alpha[(row + 1) * scan.value_heads + head];
            next.gate = gates[DELTA ? (row + 1) * scan.value_heads + head : (row + 1) * values + value_at];
        }
        if (nth < 0) continue;
        const float dt = softplus(token.alpha + dt_bias), decay = exp2f(a * dt);
        float written = token.value * dt;
        if (DELTA) {
            const float per_key = rsqrtf(token.key.dot(token.key) + scan.epsilon);
            written = (token.value - decay * per_key * state.dot(token.key)) * sigmoid(token.gate) * per_key;
        }
#pragma unroll
        for (int i = 0; i < 4 * RUNS; i++) {
            state.runs[i / 4][i % 4] = decay * state.runs[i / 4][i % 4] + written * token.key.runs[i / 4][i % 4];
        }
        float result = state.dot(token.query);
        if (DELTA) result *= scale * rsqrtf(token.query.dot(token.query) + scan.epsilon);
        else result = (result + skip * token.value) * token.gate * sigmoid(token.gate);
        if (own == column && lane() % COLUMN_LANES == 0) out[row * values + value_at] = result;
        if (nth + 1 != chunk.certain) continue;
#pragma unroll
        for (int i = 0; i < 4 * RUNS; i++) {
            const int at = KeyPart::place(i / 4) + i % 4;
            if (at < scan.key_dim) stored[at] = state.runs[i / 4][i % 4];
        }
    }
}

KERNEL(128)
delta_rule(const Chunk* chunks, StateParams states, ScanParams scan, const float* qkv, const float* beta,
           const float* alpha, float* out) {
    scan_columns<true>(chunks[blockIdx.z], states, scan, qkv, beta, alpha, out);
}

// out may be z: the lanes of a column have all read its gate when they add up the result that replaces it.
KERNEL(128)
selective_scan(const Chunk* chunks, StateParams states, ScanParams scan, const float* qkv, const float* z,
               const float* alpha, float* out) {
    scan_columns<false>(chunks[blockIdx.z], states, scan, qkv, z, alpha, out);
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
