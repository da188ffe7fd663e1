// A block's pass over some of a context, for a tile of queries, with a running softmax.
//
// KEY and VALUE are the widest heads that the module takes. Narrower ones are padded with zeros on their way to shared
// memory, so a few modules serve every model. If LATENT, the values are the start of the keys. The modules are:
//
//   KEY  VALUE  LATENT
//    64     64  no
//   128    128  no
//   256    256  no
//   320    256  yes
//   576    512  yes
//   512    512  no
#pragma once
#include "cache.cuh"

constexpr int THREADS = 128;
constexpr int WIDTH = LATENT ? KEY : KEY + VALUE;
// The tokens of a step, and with two stages the next step loads while this one is used. Both are chosen to stay within
// 48 KiB, so that two blocks fit the 100 KiB of a multiprocessor of a GeForce card.
constexpr int STEP = WIDTH <= 256 ? 32 : 16, STAGES = WIDTH <= 576 ? 2 : 1;
// Padding keeps the eight rows of a matrix load in different banks.
constexpr int QUERY_STRIDE = KEY + 8, TOKEN_STRIDE = WIDTH + 8;

// Loads `columns` of the keys or values in `part`, of the tokens from `start` on. Those outside first..=last become zeros:
// their place may hold anything. The newest may come from this very launch, so nothing goes through the read-only cache.
template <int FORMAT>
DEVICE void load_step(u16* to, PagePart part, int columns, int start, int first, int last) {
    static_assert(LATENT || KEY == VALUE, "keys and values are loaded alike");
    constexpr int PIECE = FORMAT == KV_F16 ? 8 : 16, PIECES = STEP * KEY / PIECE;
    part.format = FORMAT;
#pragma unroll 4
    for (u32 piece = threadIdx.x; piece < PIECES; piece += THREADS) {
        const int token = piece / (KEY / PIECE), col = piece % (KEY / PIECE) * PIECE;
        const bool wanted = token >= first && token <= last && col < columns;
        const u32 at = wanted ? (start + token) * part.width + col : 0;
        u16* const place = to + token * TOKEN_STRIDE + col;
        if (FORMAT == KV_F16) {
            start_copy(place, part.code(at), wanted);
            continue;
        }
        Quad codes[2];
        if (FORMAT == KV_Q4_0) {
            const float2 both = __ldcg((const float2*)part.code(at));
            codes[0].words[0] = __float_as_uint(both.x), codes[0].words[1] = __float_as_uint(both.y);
        } else {
            codes[0] = as_quad(__ldcg((const uint4*)part.code(at)));
            if (FORMAT == KV_BF16) codes[1] = as_quad(__ldcg((const uint4*)part.code(at) + 1));
        }
        const float step = FORMAT == KV_BF16 ? 1.0f : half_to_float(__ldcg(part.scale(at)));
        float values[16];
#pragma unroll
        for (int i = 0; i < 16; i++) {
            const bool is_second = FORMAT == KV_BF16 && i >= 8;
            values[i] = wanted ? step * cached_value(FORMAT, codes[is_second].words, i - 8 * is_second) : 0.0f;
        }
        store_halves(place, values);
    }
}

// A warp's part. SHARING warps have the same 16 queries, and each a share of their keys' and their values' columns.
// Lane 4g + t holds queries g and g + 8, in the layout of `multiply_add`.
template <int SHARING>
struct FlashAttention {
    static constexpr int KEYS = KEY / SHARING, VALUES = VALUE / SHARING;
    float peak[2] = {-1e30f, -1e30f}, total[2] = {}, sums[VALUES / 8][4] = {};
    u32 queries[KEYS / 16][4];

    DEVICE static int first_query() { return warp() / SHARING * 16; }
    DEVICE static int first_key() { return warp() % SHARING * KEYS; }
    DEVICE static int first_value() { return warp() % SHARING * VALUES; }

    DEVICE void take_queries(const u16* tile) {
        const u16* const own = tile + (first_query() + lane() % 16) * QUERY_STRIDE + first_key() + lane() / 16 * 8;
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++) load_matrices(queries[k], own + 16 * k);
    }

    // `ages` are the two queries' positions less that of the step's first token, and a `cap` of zero is none.
    // The whole block must call this.
    DEVICE void add_step(const u16* tokens, const int (&ages)[2], const u32 (&windows)[2], float cap) {
        float logits[STEP / 8][4] = {};
        const u16* const keys = tokens + (lane() / 16 * 8 + lane() % 8) * TOKEN_STRIDE + first_key() + lane() / 8 % 2 * 8;
        u32 a[4], b[4];
#pragma unroll
        for (int i = 0; i < KEYS / 16 * (STEP / 16); i++) {
            const int k = i / (STEP / 16), n = i % (STEP / 16);
            load_matrices(b, keys + 16 * n * TOKEN_STRIDE + 16 * k);
            multiply_add(logits[2 * n], queries[k], b[0], b[1]);
            multiply_add(logits[2 * n + 1], queries[k], b[2], b[3]);
        }
        if constexpr (SHARING > 1) add_up_shares(logits);
        if (cap > 0.0f) {
#pragma unroll
            for (int i = 0; i < STEP / 2; i++) logits[i / 4][i % 4] = capped(logits[i / 4][i % 4], cap);
        }
        softmax(logits, ages, windows);
        const u16* const values = tokens + lane() % 16 * TOKEN_STRIDE + WIDTH - (LATENT ? KEY : VALUE) + first_value();
#pragma unroll
        for (int k = 0; k < STEP / 16; k++) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                a[i] = pack_halves(logits[2 * k + i / 2][i % 2 * 2], logits[2 * k + i / 2][i % 2 * 2 + 1]);
            }
#pragma unroll
            for (int run = 0; run < VALUES / 16; run++) {
                load_matrices_transposed(b, values + 16 * k * TOKEN_STRIDE + 16 * run + lane() / 16 * 8);
                multiply_add(sums[2 * run], a, b[0], b[1]);
                multiply_add(sums[2 * run + 1], a, b[2], b[3]);
            }
        }
    }

    // Every warp adds them in the same order, so all agree on the softmax.
    DEVICE static void add_up_shares(float (&logits)[STEP / 8][4]) {
        __shared__ float4 shares[STEP / 8][THREADS];
#pragma unroll
        for (int n = 0; n < STEP / 8; n++) {
            shares[n][threadIdx.x] = make_float4(logits[n][0], logits[n][1], logits[n][2], logits[n][3]);
            logits[n][0] = logits[n][1] = logits[n][2] = logits[n][3] = 0.0f;
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < STEP / 8 * SHARING; i++) {
            float(&sum)[4] = logits[i / SHARING];
            const float4 share = shares[i / SHARING][(warp() / SHARING * SHARING + i % SHARING) * 32 + lane()];
            sum[0] += share.x, sum[1] += share.y, sum[2] += share.z, sum[3] += share.w;
        }
    }

    // Turns logits into weights, and scales what was summed under a lower peak.
    DEVICE void softmax(float (&logits)[STEP / 8][4], const int (&ages)[2], const u32 (&windows)[2]) {
#pragma unroll
        for (int q = 0; q < 2; q++) {
            float raised = peak[q];
#pragma unroll
            for (int i = 0; i < STEP / 4; i++) {
                float& logit = logits[i / 2][2 * q + i % 2];
                // A later token's age is negative, and so is beyond any window.
                if ((u32)(ages[q] - (i / 2 * 8 + lane() % 4 * 2 + i % 2)) >= windows[q]) logit = minus_infinity();
                raised = fmaxf(raised, logit);
            }
            raised = warp_max<4>(raised);
            const float decay = exp2f(peak[q] - raised);
            peak[q] = raised, total[q] *= decay;
#pragma unroll
            for (int i = 0; i < STEP / 4; i++) {
                float& logit = logits[i / 2][2 * q + i % 2];
                total[q] += logit = exp2f(logit - raised);
            }
#pragma unroll
            for (int i = 0; i < VALUES / 4; i++) sums[i / 2][2 * q + i % 2] *= decay;
        }
    }
};
