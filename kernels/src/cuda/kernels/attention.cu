// Paged attention on the tensor cores.
//
// A block takes one key-value head and a tile of the queries that read it, numbered by token and then by head, so a
// page is read once for all of them. Blocks along z share out the context, and the last to finish merges their results.
#include "flash.cuh"
#include "heads.cuh"

// Fewer tokens than this are not worth a block of their own.
constexpr int LEAST_TOKENS = 64;

struct AttentionOutputs {
    float* out;
    const float* sinks;
    const float* gate;
    int heads, dim;
    // Whether the gate has a value for each output, or one for each head.
    int gates_outputs, activation;

    // What turns a query's sums into averages. Queries are numbered by row and head.
    DEVICE float factor(int query, float peak, float total) const {
        if (sinks) total += exp2f(sinks[query % heads] * LOG2_E - peak);
        return (gate && !gates_outputs ? gate_factor(activation, gate[query]) : 1.0f) / total;
    }

    DEVICE void write(int query, int at, float value) const {
        const i64 place = (i64)query * dim + at;
        if (at < dim) out[place] = gates_outputs ? value * gate_factor(activation, gate[place]) : value;
    }
};

// The results of blocks that had only some of the context, by query and then by block.
struct SplitKv {
    float* sums;
    float2* peaks_and_totals;
    u32* counters;

    // A warp merges what `blocks` blocks found for one query.
    DEVICE void merge(int query, int blocks, AttentionOutputs result) const {
        const float2* const found = peaks_and_totals + query * gridDim.z;
        const int width = padded(result.dim);
        float peak = -1e30f;
        for (int part = lane(); part < blocks; part += 32) peak = fmaxf(peak, __ldcg(found + part).x);
        peak = warp_max(peak);
        for (int at = 4 * lane(); at < width; at += 128) {
            float sum[4] = {}, total = 0.0f;
#pragma unroll 8
            for (int part = 0; part < blocks; part++) {
                const float2 own = __ldcg(found + part);
                const float4 v = __ldcg((const float4*)(sums + ((i64)query * gridDim.z + part) * width + at));
                const float weight = exp2f(own.x - peak);
                sum[0] += weight * v.x, sum[1] += weight * v.y, sum[2] += weight * v.z, sum[3] += weight * v.w;
                total += weight * own.y;
            }
            const float factor = result.factor(query, peak, total);
#pragma unroll
            for (int i = 0; i < 4; i++) result.write(query, at + i, factor * sum[i]);
        }
    }
};

// A block's queries, and its steps of their context.
struct QueryTile {
    Chunk chunk;
    int chunk_index, group, heads, first, count;
    // The positions that any of them sees, this block's steps among those, and the blocks that have any.
    int oldest, newest, begin, end, blocks;

    // The grid does not depend on the context's length, so that one graph serves every step of a decode.
    DEVICE QueryTile(BatchView batch, int heads, int size, int window, int lookahead)
        : group(heads / gridDim.y), heads(heads) {
        // The last tiles see the most pages, so they start first.
        int tile = gridDim.x - 1 - blockIdx.x;
        for (chunk_index = 0;; chunk_index++) {
            chunk = batch.chunks[chunk_index];
            const int tiles = divide_up(chunk.count * group, size);
            if (tile < tiles) break;
            tile -= tiles;
        }
        first = tile * size, count = min(size, chunk.count * group - first);
        oldest = max(0, position(0) + 1 - window), newest = last_visible(count - 1, lookahead);
        const int steps = newest / STEP + 1 - oldest / STEP, share = max(divide_up(steps, gridDim.z), LEAST_TOKENS / STEP);
        blocks = divide_up(steps, share);
        begin = oldest / STEP + blockIdx.z * share, end = min(begin + share, newest / STEP + 1);
    }

    DEVICE int position(int query) const { return chunk.start + (first + query) / group; }
    DEVICE int last_visible(int query, int lookahead) const {
        return position(query) + max(0, min(lookahead, chunk.start + chunk.count - 1 - position(query)));
    }
    DEVICE int row(int query) const { return chunk.first_row + (first + query) / group; }
    DEVICE int head(int query) const { return blockIdx.y * group + (first + query) % group; }
    DEVICE int number(int query) const { return row(query) * heads + head(query); }
};

struct AttentionParams {
    BatchView batch;
    CacheParams cache;
    AttentionOutputs result;
    SplitKv parts;
    int key_dim, window;
    // The soft cap of logits in base 2, or zero.
    float cap;
    // How many later tokens of its chunk a query sees.
    int lookahead;
};

template <int SHARING>
DEVICE void write_results(const FlashAttention<SHARING>& flash, const QueryTile& tile, const AttentionParams& p) {
    const float totals[2] = {warp_sum<4>(flash.total[0]), warp_sum<4>(flash.total[1])};
    const int start = flash.first_value() + lane() % 4 * 2, width = padded(p.result.dim);
#pragma unroll
    for (int q = 0; q < 2; q++) {
        const int own = flash.first_query() + lane() / 4 + 8 * q;
        if (own >= tile.count) continue;
        const int query = tile.number(own), part = query * gridDim.z + blockIdx.z;
        const bool alone = tile.blocks == 1;
        const float factor = alone ? p.result.factor(query, flash.peak[q], totals[q]) : 1.0f;
        if (!alone && start == 0) p.parts.peaks_and_totals[part] = make_float2(flash.peak[q], totals[q]);
        float* const to = alone ? p.result.out + (i64)query * p.result.dim : p.parts.sums + (i64)part * width;
        const int end = alone ? p.result.dim : width;
#pragma unroll
        for (int i = 0; i < flash.VALUES / 4; i++) {
            const int at = start + i / 2 * 8 + i % 2;
            if (at < end) to[at] = factor * flash.sums[i / 2][2 * q + i % 2];
        }
        // Here the gates cost one copy of their code, and not one for each register.
#pragma unroll 1
        for (int i = 0; alone && p.result.gates_outputs && i < flash.VALUES / 4; i++) {
            const int at = start + i / 2 * 8 + i % 2;
            if (at < end) p.result.write(query, at, to[at]);
        }
    }
    if (tile.blocks == 1 || !arrives_last(p.parts.counters + blockIdx.x * gridDim.y + blockIdx.y, tile.blocks)) return;
    for (int query = warp(); query < tile.count; query += THREADS / 32) {
        p.parts.merge(tile.number(query), tile.blocks, p.result);
    }
}

// `prepare` leaves the tile's queries where the tokens will be. What it leaves in unused rows reaches no result.
template <int SHARING, class Prepare>
DEVICE void attend_tile(const AttentionParams& p, Prepare prepare) {
    __shared__ alignas(16) u16 tokens[STAGES][STEP * TOKEN_STRIDE];
    static_assert(64 / SHARING * QUERY_STRIDE <= STAGES * STEP * TOKEN_STRIDE, "the queries fit");
    const QueryTile tile(p.batch, p.result.heads, 64 / SHARING, p.window, p.lookahead);
    if ((int)blockIdx.z >= tile.blocks) return;
    FlashAttention<SHARING> flash;
    prepare(tile, tokens[0]);
    __syncthreads();
    flash.take_queries(tokens[0]);

    const int own = flash.first_query() + lane() / 4;
    // A query that looks ahead is masked as if it stood at the last token that it sees, with a window that is so much longer.
    const int positions[2] = {tile.last_visible(own, p.lookahead), tile.last_visible(own + 8, p.lookahead)};
    const u32 windows[2] = {(u32)p.window + positions[0] - tile.position(own),
                            (u32)p.window + positions[1] - tile.position(own + 8)};
    // Each turn loads one step and, with two stages, computes the one before it meanwhile.
#pragma unroll 1
    for (int next = tile.begin; next < tile.end + STAGES - 1; next++) {
        finish_copies();
        __syncthreads();
        if (next < tile.end) {
            const int at = next * STEP, start = at % PAGE_TOKENS, first = tile.oldest - at, last = tile.newest - at;
            const u32 page = p.batch.page(tile.chunk_index, at / PAGE_TOKENS);
#pragma unroll 1
            for (int of_values = 0; of_values < (LATENT ? 1 : 2); of_values++) {
                const PagePart part = p.cache.part(page, blockIdx.y, of_values);
                const int columns = of_values ? padded(p.result.dim) : part.width;
                u16* const to = tokens[next % STAGES] + of_values * KEY;
                if (part.format == KV_F16) load_step<KV_F16>(to, part, columns, start, first, last);
                else if (part.format == KV_Q8_0) load_step<KV_Q8_0>(to, part, columns, start, first, last);
                else if (part.format == KV_Q4_0) load_step<KV_Q4_0>(to, part, columns, start, first, last);
                else load_step<KV_BF16>(to, part, columns, start, first, last);
            }
        }
        if (STAGES == 1) finish_copies(), __syncthreads();
        const int step = next + 1 - STAGES, ages[2] = {positions[0] - step * STEP, positions[1] - step * STEP};
        if (step < tile.begin || (SHARING == 1 && flash.first_query() >= tile.count)) continue;
        flash.add_step(tokens[step % STAGES], ages, windows, p.cap);
    }
    write_results(flash, tile, p);
}

// For prompts, whose queries are ready as halves. A warp's registers hold the sums of 128 values, so wider ones are shared.
KERNEL(THREADS, 2) attend(AttentionParams p, const u16* queries) {
    attend_tile<VALUE <= 128 ? 1 : VALUE / 128>(p, [&](const QueryTile& tile, u16* to) {
        const int key = padded(p.key_dim);
        for (int piece = threadIdx.x; piece < tile.count * (KEY / 8); piece += THREADS) {
            const int query = piece / (KEY / 8), at = piece % (KEY / 8) * 8;
            start_copy(to + query * QUERY_STRIDE + at, queries + (i64)tile.number(query) * key + at % key, at < key);
        }
        finish_copies();
    });
}

// For decoding: all four warps share a tile of 16 queries, and rotate them too. If there are `fresh` tokens, each chunk
// is one of them, and the block that has its step stores it first.
KERNEL(THREADS, 2) attend_few(AttentionParams p, QueryParams queries, NewTokens fresh, RopeParams rope) {
    attend_tile<4>(p, [&](const QueryTile& tile, u16* to) {
        const bool stores = fresh.keys.values && (int)blockIdx.z == tile.blocks - 1;
#pragma unroll 1
        for (int at = threadIdx.x; stores && at < p.cache.width; at += THREADS) {
            fresh.store(p.batch, p.cache, rope, tile.chunk.first_row, blockIdx.y, at);
        }
#pragma unroll 1
        for (int query = warp(); query < tile.count; query += THREADS / 32) {
            const Head head = queries.heads.head(tile.row(query), tile.head(query));
            const int position = tile.position(query);
            const float factor = queries.factor(position);
#pragma unroll 2
            for (int at = lane(); at < KEY; at += 32) {
                to[query * QUERY_STRIDE + at] = queries.finished(factor * head.rotated(at, rope, position));
            }
        }
    });
}
