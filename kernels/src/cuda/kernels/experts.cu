// Routing tokens to experts and adding up their results. A slot is one of a token's picks.
#include "cache.cuh"

enum Scoring { SOFTMAX, SIGMOID, ROOT_SOFTPLUS };

struct RoutingParams {
    const float* bias;
    // If it is not null, each token id's experts.
    const int* by_token;
    i64 normalize;
    int experts, used, scoring;
    int groups, groups_used, rated_by;
    float logit_scale, scale;
};

// Of groups with equal ratings the later one wins, as on the CPU.
DEVICE void exclude_worst_groups(RoutingParams routing, float* ranks, float* ratings) {
    const int size = routing.experts / routing.groups;
    for (int group = lane(); group < routing.groups; group += 32) {
        float first = minus_infinity(), second = first;
        for (int i = 0; i < size; i++) {
            const float rank = ranks[group * size + i];
            second = fmaxf(second, fminf(first, rank)), first = fmaxf(first, rank);
        }
        ratings[group] = routing.rated_by == 2 ? first + second : first;
    }
    __syncthreads();
    for (int group = lane(); group < routing.groups; group += 32) {
        int better = 0;
        for (int other = 0; other < routing.groups; other++) {
            better += ratings[other] > ratings[group] || (ratings[other] == ratings[group] && other > group);
        }
        for (int i = 0; i < size && better >= routing.groups_used; i++) ranks[group * size + i] = minus_infinity();
    }
    __syncthreads();
}

// A warp for each token, with three floats of shared memory for each expert. Picks are distinct whatever the logits.
KERNEL(32) route(const Row* rows, const float* logits, RoutingParams routing, int* parts, float* weights) {
    float* const scores = (float*)shared_memory();
    float* const ranks = scores + routing.experts;
    logits += blockIdx.x * routing.experts, parts += blockIdx.x * routing.used, weights += blockIdx.x * routing.used;
    float peak = minus_infinity(), total = 0.0f;
    for (int e = lane(); e < routing.experts; e += 32) peak = fmaxf(peak, scores[e] = logits[e] * routing.logit_scale);
    peak = warp_max(peak);
    for (int e = lane(); e < routing.experts; e += 32) {
        total += scores[e] = routing.scoring == SOFTMAX   ? exp2f(LOG2_E * (scores[e] - peak))
                             : routing.scoring == SIGMOID ? sigmoid(scores[e])
                                                          : sqrtf(softplus(scores[e]));
    }
    total = routing.scoring == SOFTMAX ? warp_sum(total) : 1.0f;
    for (int e = lane(); e < routing.experts; e += 32) {
        scores[e] /= total;
        // This also replaces a NaN, which leaves minus infinity to mean "out of the running".
        ranks[e] = fmaxf(scores[e] + (routing.bias ? routing.bias[e] : 0.0f), -1e30f);
    }
    __syncthreads();
    if (routing.groups > 1) exclude_worst_groups(routing, ranks, ranks + routing.experts);

    float chosen = 1e-20f;
    for (int pick = 0; pick < routing.used; pick++) {
        float rank = minus_infinity();
        int best = 0;
        for (int e = lane(); e < routing.experts; e += 32) {
            if (ranks[e] > rank) rank = ranks[e], best = e;
        }
#pragma unroll
        for (int distance = 16; distance > 0; distance /= 2) {
            const float other_rank = __shfl_xor_sync(~0u, rank, distance);
            const int other = __shfl_xor_sync(~0u, best, distance);
            if (other_rank > rank || (other_rank == rank && other < best)) rank = other_rank, best = other;
        }
        if (routing.by_token) best = routing.by_token[(i64)rows[blockIdx.x].token * routing.used + pick];
        // Each lane reads only the ranks and the weights that it wrote.
        if (best % 32 == lane()) ranks[best] = minus_infinity();
        if (pick % 32 == lane()) parts[pick] = best, weights[pick] = scores[best];
        chosen += scores[best];
    }
    for (int pick = lane(); pick < routing.used; pick += 32) {
        weights[pick] *= routing.scale / (routing.normalize ? chosen : 1.0f);
    }
}

// One block sorts the slots by expert and cuts them into tiles, with three ints of shared memory for each expert.
// The order within an expert varies from run to run, but no slot's result depends on it.
KERNEL(256) sort_slots(const int* parts, int slots, int experts, int* order, Tile* tiles, int most_tiles) {
    int* const counts = (int*)shared_memory();
    int *const next_slot = counts + experts, *const first_tile = next_slot + experts;
    for (int e = threadIdx.x; e < experts; e += blockDim.x) counts[e] = 0;
    for (int tile = threadIdx.x; tile < most_tiles; tile += blockDim.x) tiles[tile] = {0, 0, 0};
    __syncthreads();
    for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) atomicAdd(counts + parts[slot], 1);
    __syncthreads();
    if (threadIdx.x == 0) {
        for (int e = 0, slot = 0, tile = 0; e < experts; e++) {
            next_slot[e] = slot, first_tile[e] = tile;
            slot += counts[e], tile += divide_up(counts[e], TILE_SLOTS);
        }
    }
    __syncthreads();
    for (int e = threadIdx.x; e < experts; e += blockDim.x) {
        for (int done = 0; done < counts[e]; done += TILE_SLOTS) {
            tiles[first_tile[e] + done / TILE_SLOTS] = {e, next_slot[e] + done, min(TILE_SLOTS, counts[e] - done)};
        }
    }
    __syncthreads();
    for (int slot = threadIdx.x; slot < slots; slot += blockDim.x) order[atomicAdd(next_slot + parts[slot], 1)] = slot;
}

// Adds up each token's results in the order of its picks. Blocks along y share a token.
KERNEL(256) combine(const float* results, const float* weights, int used, int width, float* out, int add) {
    const int col = blockIdx.y * blockDim.x + threadIdx.x;
    if (col >= width) return;
    out += (i64)blockIdx.x * width + col;
    float sum = add ? *out : 0.0f;
#pragma unroll 4
    for (int pick = 0; pick < used; pick++) {
        const i64 slot = blockIdx.x * used + pick;
        sum += weights[slot] * results[slot * width + col];
    }
    *out = sum;
}
