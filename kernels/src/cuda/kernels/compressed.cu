// DeepSeek-V4's compressed attention: the compressor, the indexer's top-k, and attending to a token's entries.
// Every width here is a multiple of 32.
#include "heads.cuh"

// A softmax so far, in powers of two, with its weighted sum of values.
struct CompressorState {
    float peak = -1e30f, total = 0.0f, sum = 0.0f;

    DEVICE void take_in(float gate, float value) {
        const float higher = fmaxf(peak, gate), kept = exp2f(peak - higher), weight = exp2f(gate - higher);
        peak = higher, total = total * kept + weight, sum = sum * kept + value * weight;
    }
};

struct CompressorParams {
    const float* values;
    const float* gates;
    const float* bias;
    // For each page of the window's group, `width` softmaxes.
    CompressorState* states;
    int dim, width;
};

// An entry is the sum of softmax(gates + bias) * values over its tokens, for each dimension alone.
// A thread follows one dimension through a chunk, and leaves each entry in the row of its last token.
KERNEL(128) compress(BatchView batch, CompressorParams p, int ratio, float* out) {
    const int col = blockIdx.y * blockDim.x + threadIdx.x, own_col = p.width - p.dim + col;
    if (col >= p.dim) return;
    const Chunk chunk = batch.chunks[blockIdx.x];
    const bool overlaps = p.width > p.dim;
    CompressorState own, next;
    if (chunk.start > 0) {
        const CompressorState* const state =
            p.states + (i64)batch.page(blockIdx.x, (chunk.start - 1) / PAGE_TOKENS) * p.width;
        own = state[own_col];
        if (overlaps) next = state[col];
    }
    for (int done = 0; done < chunk.count; done++) {
        const int position = chunk.start + done, place = position % ratio;
        const i64 row = chunk.first_row + done;
        const float *const values = p.values + row * p.width, *const gates = p.gates + row * p.width;
        const float* const bias = p.bias + place * p.width;
        if (place == 0) own = next, next = CompressorState();
        own.take_in(LOG2_E * (gates[own_col] + bias[own_col]), values[own_col]);
        if (overlaps) next.take_in(LOG2_E * (gates[col] + bias[col]), values[col]);
        if (place == ratio - 1) out[row * p.dim + col] = own.sum / own.total;
        if (done == chunk.certain - 1 || (done < chunk.certain && (position + 1) % PAGE_TOKENS == 0)) {
            CompressorState* const state = p.states + (i64)batch.page(blockIdx.x, position / PAGE_TOKENS) * p.width;
            state[own_col] = own;
            if (overlaps) state[col] = next;
        }
    }
}

// One token or entry in a cache.
struct Entry {
    const u8* values;
    // How many bytes further on its scales are.
    int scales, format;

    DEVICE void get_eight(float (&out)[8], int at) const {
        if (bits_of(format) == 16) {
            const Quad quad = load_quad(values + 2 * at);
            if (format == KV_F16) decode<KV_F16>(out, quad.words, 1.0f);
            else decode<KV_BF16>(out, quad.words, 1.0f);
            return;
        }
        const float step = half_to_float(load<u16>(values + scales + at / 32 * 2));
        if (format == KV_Q8_0) {
            const u32 words[2] = {load<u32>(values + at), load<u32>(values + at + 4)};
            decode<KV_Q8_0>(out, words, step);
        } else {
            const u32 word = load<u32>(values + at / 2);
            decode<KV_Q4_0>(out, &word, step);
        }
    }

    template <int FORMAT>
    DEVICE static void decode(float (&out)[8], const u32* words, float step) {
#pragma unroll
        for (int i = 0; i < 8; i++) out[i] = step * cached_value(FORMAT, words, i);
    }
};

// A cache with its block tables.
struct CacheView {
    BatchView batch;
    CacheParams cache;

    DEVICE Entry entry(int chunk, int index) const {
        const i64 cell = batch.cell(cache, chunk, index);
        const PagePart part = cache.part(cell / PAGE_TOKENS, 0, false);
        const int at = cell % PAGE_TOKENS * part.width;
        return {part.code(at), (int)((u8*)part.scale(at) - part.code(at)), part.format};
    }
};

// With eight values of a query, which are halves.
DEVICE float dot_eight(const float (&key)[8], const u16* query) {
    float values[8], sum = 0.0f;
    Entry{(const u8*)query, 0, KV_F16}.get_eight(values, 0);
#pragma unroll
    for (int i = 0; i < 8; i++) sum += key[i] * values[i];
    return sum;
}

// An entry and its score as one number, which is less for the better of two. NO_RANK is worse than any.
constexpr u64 NO_RANK = ~0ull;

DEVICE u64 rank(int entry, float score) {
    const u32 bits = score == 0.0f ? 0 : __float_as_uint(score);
    return (u64)(bits >> 31 ? bits : ~bits & 0x7fffffff) << 32 | entry;
}

// The `top` best ranks that a block has been offered, in order. It takes 2 * top + blockDim.x ranks of shared memory.
struct Best {
    u64 *kept, *next, *offered;
    int top, count;

    DEVICE Best(int top) : kept((u64*)shared_memory()), next(kept + top), offered(next + top), top(top), count(0) {}

    // Every thread offers a rank or NO_RANK. Ranks differ, so each one's place is the number of better ones.
    DEVICE void offer(u64 own) {
        offered[threadIdx.x] = own;
        __syncthreads();
        for (int at = threadIdx.x; at < count; at += blockDim.x) put(kept[at], at);
        if (own != NO_RANK) {
            int low = 0;
            for (int high = count; low < high;) {
                const int middle = (low + high) / 2;
                if (kept[middle] < own) low = middle + 1;
                else high = middle;
            }
            put(own, low);
        }
        count = min(top, count + better_than(NO_RANK));
        __syncthreads();
        u64* const old = kept;
        kept = next, next = old;
    }

    DEVICE int better_than(u64 rank) const {
        int better = 0;
        for (u32 i = 0; i < blockDim.x; i++) better += offered[i] < rank;
        return better;
    }

    DEVICE void put(u64 rank, int place_among_kept) {
        const int place = place_among_kept < top ? place_among_kept + better_than(rank) : top;
        if (place < top) next[place] = rank;
    }

    DEVICE void write(u64* out) const {
        for (int at = threadIdx.x; at < top; at += blockDim.x) out[at] = at < count ? kept[at] : NO_RANK;
    }
};

// The lightning indexer: an entry's score is the sum over heads of weight * relu(query . key).
// The blocks along y share a token's entries, and each writes its best. A thread scores an entry.
KERNEL(128, 4) score_entries(CacheView keys, const u16* queries, const float* weights, int heads, int top, u64* out) {
    const Row row = keys.batch.rows[blockIdx.x];
    const i64 all = (row.position + 1) / keys.cache.ratio;
    const int start = all * blockIdx.y / gridDim.y, end = all * (blockIdx.y + 1) / gridDim.y;
    queries += (i64)blockIdx.x * heads * keys.cache.width, weights += blockIdx.x * heads;
    out += ((i64)blockIdx.x * gridDim.y + blockIdx.y) * top;
    if (all <= top) {
        for (int at = threadIdx.x; at < top; at += blockDim.x) out[at] = start + at < end ? rank(start + at, 0.0f) : NO_RANK;
        return;
    }
    Best best(top);
    for (int first = start; first < end; first += blockDim.x) {
        const int entry = first + threadIdx.x;
        float score = 0.0f;
        for (int head = 0; head < heads && entry < end; head += 8) {
            const Entry key = keys.entry(row.chunk, entry);
            float products[8] = {}, values[8];
            for (int at = 0; at < keys.cache.width; at += 8) {
                key.get_eight(values, at);
#pragma unroll
                for (int i = 0; i < 8; i++) {
                    if (head + i < heads) products[i] += dot_eight(values, queries + (head + i) * keys.cache.width + at);
                }
            }
#pragma unroll
            for (int i = 0; i < 8; i++) {
                if (head + i < heads) score += weights[head + i] * fmaxf(products[i], 0.0f);
            }
        }
        best.offer(entry < end ? rank(entry, score) : NO_RANK);
    }
    best.write(out);
}

KERNEL(128) merge_top_k(const u64* ranks, int parts, int top, u64* out) {
    Best best(top);
    ranks += (i64)blockIdx.x * parts * top;
    for (int first = 0; first < parts * top; first += blockDim.x) {
        const int at = first + threadIdx.x;
        best.offer(at < parts * top ? ranks[at] : NO_RANK);
    }
    best.write(out + (i64)blockIdx.x * top);
}

// What a token sees of its layer's entries: none if `top` is 0, those in `ranks`, or the first `top` if that is null.
struct TopK {
    const u64* ranks;
    int top, window;
};

// A block has one head of one token. In turn, a thread scores an entry and then sums some dimensions of all entries.
// Shared memory holds an Entry and two floats for each thread, and a float for each dimension.
KERNEL(128)
attend_compressed(CacheView tokens, CacheView compressed, TopK top_k, const u16* query, const float* sinks,
                  RopeParams rope, float* out) {
    const Row row = tokens.batch.rows[blockIdx.x];
    const int dim = tokens.cache.width, recent = min(row.position + 1, top_k.window), threads = blockDim.x;
    const int seen = recent + (top_k.top ? min((row.position + 1) / compressed.cache.ratio, top_k.top) : 0);
    const i64 own = ((i64)blockIdx.x * gridDim.y + blockIdx.y) * dim;
    Entry* const entries = (Entry*)shared_memory();
    float *const scores = (float*)(entries + threads), *const weights = scores + threads, *const sums = weights + threads;
    for (int at = threadIdx.x; at < dim; at += threads) sums[at] = 0.0f;
    // A sink is an entry that has no values.
    float peak = sinks ? LOG2_E * sinks[blockIdx.y] : -1e30f, total = 1.0f;
    for (int first = 0; first < seen; first += threads) {
        const int count = min(threads, seen - first), nth = first + threadIdx.x - recent;
        float score = 0.0f, values[8];
        if ((int)threadIdx.x < count) {
            const int index = nth >= 0 && top_k.ranks ? (u32)top_k.ranks[(i64)blockIdx.x * top_k.top + nth] : nth;
            const Entry entry =
                nth < 0 ? tokens.entry(row.chunk, row.position + 1 + nth) : compressed.entry(row.chunk, index);
            for (int at = 0; at < dim; at += 8) entry.get_eight(values, at), score += dot_eight(values, query + own + at);
            entries[threadIdx.x] = entry, scores[threadIdx.x] = score;
        }
        __syncthreads();
        float higher = peak;
        for (int i = lane(); i < count; i += 32) higher = fmaxf(higher, scores[i]);
        higher = warp_max(higher);
        const float kept = exp2f(peak - higher);
        weights[threadIdx.x] = exp2f(score - higher), peak = higher, total *= kept;
        __syncthreads();
        float added = 0.0f;
        for (int i = lane(); i < count; i += 32) added += weights[i];
        total += warp_sum(added);
        // Eight lanes share eight dimensions, and take every eighth entry each.
        for (int start = 32 * warp(); start < dim; start += threads) {
            const int at = start + lane() / 8 * 8;
            float parts[8] = {};
            for (int i = lane() % 8; i < count; i += 8) {
                entries[i].get_eight(values, at);
#pragma unroll
                for (int n = 0; n < 8; n++) parts[n] += weights[i] * values[n];
            }
#pragma unroll
            for (int n = 0; n < 8; n++) {
                const float sum = warp_sum<8>(parts[n]);
                if (lane() % 8 == n) sums[at + n] = sums[at + n] * kept + sum;
            }
        }
        __syncthreads();
    }
    const HeadsParams plain = {sums, {nullptr, 0, 0.0f}, 1, dim};
    for (int at = threadIdx.x; at < dim; at += threads) {
        out[own + at] = plain.head(0, 0).rotated(at, rope, -row.position) / total;
    }
}
