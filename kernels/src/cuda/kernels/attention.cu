// Paged attention on the tensor cores, for prefill and decode alike.
//
// A block takes one key-value head and a tile of the queries that read it, numbered by token and then by head, so a
// page is read once for all of them. Blocks along z share out the pages, and `merge` joins their results.
//
// KEY and VALUE are the padded widths. SHARING warps take the same 16 queries, each for a part of the value: one warp's
// registers cannot hold the sums of a very wide one. With two STAGES the next page loads while this one is used.
#include "cache.cuh"

constexpr int THREADS = 128;
constexpr int QUERIES = 64 / SHARING;
constexpr int WIDTH = LATENT ? KEY : KEY + VALUE;
// Padding keeps the eight rows of a matrix load in different banks.
constexpr int QUERY_STRIDE = KEY + 8, PAGE_STRIDE = WIDTH + 8;
// The runs of 16 values that one warp sums.
constexpr int RUNS = (VALUE / 16 + SHARING - 1) / SHARING;
// Fewer pages than this are not worth a block of their own.
constexpr int LEAST_PAGES = 2;

struct AttentionOutputs {
    float* out;
    const float* sinks;
    const float* gate;
    int heads, dim;
    // Whether the gate has a value for each output, or one for each head.
    i64 gates_outputs;

    // What turns a query's sums into averages. Queries are numbered by row and head.
    DEVICE float factor(int query, float peak, float total) const {
        if (sinks) total += exp2f(sinks[query % heads] * LOG2_E - peak);
        return (gate && !gates_outputs ? softplus(gate[query]) : 1.0f) / total;
    }

    DEVICE void write(int query, int at, float value) const {
        const i64 place = (i64)query * dim + at;
        if (at < dim) out[place] = gates_outputs ? value * softplus(gate[place]) : value;
    }
};

// The results of blocks that had only some of the pages, by query and then by block.
struct SplitKv {
    float* sums;
    float2* peaks_and_totals;
    // For each query, the blocks that had any pages.
    int* counts;
};

// Tokens outside first..=last become zeros: their place in the page may hold anything.
DEVICE void load_page(u16* to, const u8* head, int first, int last) {
    constexpr int PIECE = Q8 ? 16 : 8, PIECES = PAGE_TOKENS * WIDTH / PIECE;
#pragma unroll 4
    for (int piece = threadIdx.x; piece < PIECES; piece += THREADS) {
        const int token = piece / (WIDTH / PIECE);
        u16* const place = to + token * PAGE_STRIDE + piece % (WIDTH / PIECE) * PIECE;
        const bool wanted = token >= first && token <= last;
#if Q8
        const Quad codes = wanted ? load_quad(head + 16 * piece) : Quad{};
        const float step = wanted ? half_to_float(load<u16>(head + PAGE_TOKENS * WIDTH + piece / 2 * 2)) : 0.0f;
        float values[16];
#pragma unroll
        for (int i = 0; i < 16; i++) values[i] = step * byte_to_float(codes.words[i / 4], i % 4);
        store_halves(place, values);
#else
        start_copy(place, head + 16 * piece, wanted);
#endif
    }
}

// A warp's running softmax. Lane 4g + t holds queries g and g + 8, in the layout of `multiply_add`.
struct FlashAttention {
    float peak[2], total[2], sums[2 * RUNS][4];

    // `ages` are the two queries' positions less that of the page's first token.
    DEVICE void add_page(const u16* queries, const u16* page, int first_value, const int (&ages)[2], u32 window) {
        float logits[4][4] = {};
        u32 a[4], b[4];
#pragma unroll
        for (int k = 0; k < KEY; k += 16) {
            load_matrices(a, queries + lane() % 16 * QUERY_STRIDE + k + lane() / 16 * 8);
#pragma unroll
            for (int n = 0; n < 2; n++) {
                load_matrices(b, page + (16 * n + lane() / 16 * 8 + lane() % 8) * PAGE_STRIDE + k + lane() / 8 % 2 * 8);
                multiply_add(logits[2 * n], a, b[0], b[1]);
                multiply_add(logits[2 * n + 1], a, b[2], b[3]);
            }
        }
#pragma unroll
        for (int q = 0; q < 2; q++) {
            float raised = peak[q];
#pragma unroll
            for (int i = 0; i < 8; i++) {
                float& logit = logits[i / 2][2 * q + i % 2];
                // A later token's age is negative, and so is beyond any window.
                if ((u32)(ages[q] - (i / 2 * 8 + lane() % 4 * 2 + i % 2)) >= window) logit = minus_infinity();
                raised = fmaxf(raised, logit);
            }
            raised = warp_max<4>(raised);
            const float decay = exp2f(peak[q] - raised);
            peak[q] = raised, total[q] *= decay;
#pragma unroll
            for (int i = 0; i < 8; i++) {
                float& logit = logits[i / 2][2 * q + i % 2];
                total[q] += logit = exp2f(logit - raised);
            }
#pragma unroll
            for (int i = 0; i < 4 * RUNS; i++) sums[i / 2][2 * q + i % 2] *= decay;
        }
#pragma unroll
        for (int k = 0; k < 2; k++) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                a[i] = pack_halves(logits[2 * k + i / 2][i % 2 * 2], logits[2 * k + i / 2][i % 2 * 2 + 1]);
            const u16* const values =
                page + (16 * k + lane() % 16) * PAGE_STRIDE + (LATENT ? 0 : KEY) + lane() / 16 * 8;
#pragma unroll
            for (int run = 0; run < RUNS; run++) {
                if (16 * RUNS * SHARING > VALUE && first_value + 16 * run >= VALUE) break;
                load_matrices_transposed(b, values + first_value + 16 * run);
                multiply_add(sums[2 * run], a, b[0], b[1]);
                multiply_add(sums[2 * run + 1], a, b[2], b[3]);
            }
        }
    }
};

KERNEL(THREADS)
attend(BatchView batch, CacheParams cache, const u16* all_queries, int window, AttentionOutputs result, SplitKv parts) {
    u16* const queries = (u16*)shared_memory();
    u16* const pages = queries + QUERIES * QUERY_STRIDE;

    // The last tiles see the most pages, so they start first.
    const int group = result.heads / cache.kv_heads;
    int tile = gridDim.x - 1 - blockIdx.x, index = 0;
    for (int tiles; tile >= (tiles = divide_up(batch.chunks[index].count * group, QUERIES)); index++) tile -= tiles;
    const Chunk chunk = batch.chunks[index];
    const int first = tile * QUERIES, count = min(QUERIES, chunk.count * group - first);
    const auto position = [&](int query) { return chunk.start + (first + query) / group; };
    const auto number = [&](int query) {
        return (chunk.first_row + (first + query) / group) * result.heads + (int)blockIdx.y * group +
               (first + query) % group;
    };

    // The grid does not depend on the context's length, so that one graph serves every step of a decode.
    const int oldest = max(0, position(0) + 1 - window), newest = position(count - 1);
    const int all_pages = newest / PAGE_TOKENS + 1 - oldest / PAGE_TOKENS;
    const int share = max(divide_up(all_pages, gridDim.z), LEAST_PAGES), blocks = divide_up(all_pages, share);
    if ((int)blockIdx.z >= blocks) return;
    const int begin = oldest / PAGE_TOKENS + blockIdx.z * share, end = min(begin + share, newest / PAGE_TOKENS + 1);
    const auto buffer = [&](int page) { return pages + page % STAGES * PAGE_TOKENS * PAGE_STRIDE; };
    const auto fetch_page = [&](int page) {
        const u8* head = cache.head(batch.page(index, page), blockIdx.y);
        load_page(buffer(page), head, oldest - page * PAGE_TOKENS, newest - page * PAGE_TOKENS);
    };

    for (int piece = threadIdx.x; piece < divide_up(count, 16) * 16 * (KEY / 8); piece += THREADS) {
        const int query = piece / (KEY / 8), at = piece % (KEY / 8) * 8;
        const u16* from = all_queries + (i64)number(min(query, count - 1)) * KEY + at;
        start_copy(queries + query * QUERY_STRIDE + at, from, query < count);
    }
    fetch_page(begin);

    const int warp_query = warp() / SHARING * 16, own = warp_query + lane() / 4,
              first_value = warp() % SHARING * RUNS * 16;
    const int positions[2] = {position(own), position(own + 8)};
    FlashAttention flash = {{-1e30f, -1e30f}};
    for (int page = begin; page < end; page++) {
        finish_copies();
        __syncthreads();
        if (STAGES == 2 && page + 1 < end) fetch_page(page + 1);
        if (warp_query < count) {
            const int ages[2] = {positions[0] - page * PAGE_TOKENS, positions[1] - page * PAGE_TOKENS};
            flash.add_page(queries + warp_query * QUERY_STRIDE, buffer(page), first_value, ages, window);
        }
        if (STAGES == 1 && page + 1 < end) {
            __syncthreads();
            fetch_page(page + 1);
        }
    }

    const float totals[2] = {warp_sum<4>(flash.total[0]), warp_sum<4>(flash.total[1])};
#pragma unroll
    for (int q = 0; q < 2; q++) {
        if (own + 8 * q >= count) continue;
        const int query = number(own + 8 * q), part = query * gridDim.z + blockIdx.z,
                  start = first_value + lane() % 4 * 2;
        if (gridDim.z == 1) {
            const float factor = result.factor(query, flash.peak[q], totals[q]);
#pragma unroll
            for (int i = 0; i < 4 * RUNS; i++)
                result.write(query, start + i / 2 * 8 + i % 2, factor * flash.sums[i / 2][2 * q + i % 2]);
            continue;
        }
        if (start == 0) parts.peaks_and_totals[part] = make_float2(flash.peak[q], totals[q]);
        if (start == 0 && blockIdx.z == 0) parts.counts[query] = blocks;
#pragma unroll
        for (int i = 0; i < 2 * RUNS; i++) {
            float2* to = (float2*)(parts.sums + (i64)part * VALUE + start + 8 * i);
            if (start + 8 * i < VALUE) *to = make_float2(flash.sums[i][2 * q], flash.sums[i][2 * q + 1]);
        }
    }
}

// A block for each query, whose parts are `stride` apart from the next query's.
KERNEL(THREADS) merge(SplitKv parts, int stride, AttentionOutputs result) {
    const int query = blockIdx.x, count = parts.counts[query];
    const float2* const found = parts.peaks_and_totals + query * stride;
    float peak = -1e30f;
    for (int part = lane(); part < count; part += 32) peak = fmaxf(peak, found[part].x);
    peak = warp_max(peak);
    for (int at = threadIdx.x; at < result.dim; at += blockDim.x) {
        float sum = 0.0f, total = 0.0f;
#pragma unroll 8
        for (int part = 0; part < count; part++) {
            const float2 own = found[part];
            const float weight = exp2f(own.x - peak);
            sum += weight * parts.sums[((i64)query * stride + part) * VALUE + at], total += weight * own.y;
        }
        result.write(query, at, sum * result.factor(query, peak, total));
    }
}
