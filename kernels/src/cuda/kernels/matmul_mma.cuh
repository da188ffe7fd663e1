// Matmul on the tensor cores: quantized weights as the bytes that they are, and floats as halves.
//
// A block takes 128 rows of weights and a tile of slots, 128 bytes of each at a step, while the next step's loads are
// in flight. A warp has 16 rows and all the slots, so a small batch keeps every warp busy. Blocks along y share out the
// steps (split-K), and the last of them to finish adds up their sums in a fixed order.
#pragma once
#include "targets.cuh"

constexpr int TILE_ROWS = 128, TILE_THREADS = 256;
constexpr int STEP_UNITS = FLOATS ? 2 : 4, THREAD_UNITS = TILE_ROWS * STEP_UNITS / TILE_THREADS;
// What one mma takes of a row: 32 bytes.
constexpr int SLICE_WEIGHTS = FLOATS ? 16 : 32;
// Formats that look their levels up and scale each sixteen have no registers for the next step's values. Those are
// loaded while the weights are decoded.
constexpr bool VALUES_AHEAD = SCALE_WEIGHTS == 32 || CENTRE || HAS_MIN;

struct TileSlots {
    // For experts: the slots sorted by part, and cut into tiles. Otherwise null, and slots take `heads` parts in turn.
    const int* order;
    const Tile* tiles;
    int count, heads;
    // How many consecutive slots read the same staged row.
    int sharing;
    // The blocks that read the same run of rows. They are neighbours, so that all but one find it in the cache.
    int groups;
    // The parts that the weights start with and end before. Tiles of other parts are left to other launches.
    int first_part, end_part;
};

struct SplitK {
    float4* sums;
    u32* counters;
};

// Padding keeps the eight rows of a matrix load in different banks.
struct alignas(16) SharedStep {
    u8 weights[TILE_ROWS][128 + 16], values[TILE_SLOTS][128 + 16];
    // A weight's scale and min, and a value's step and the sum of its run's codes.
    float2 weight_scales[128 / SCALE_WEIGHTS][TILE_ROWS], value_scales[4][TILE_SLOTS];
    // These wait here for the end, because the loop has no registers to spare.
    int slots[TILE_SLOTS], run, part, count;
};

// A warp's 16 rows in one slice: 32 columns of bytes, or 16 of halves.
struct WeightSlice {
    static constexpr int RUNS = 32 / SCALE_WEIGHTS;
    u32 a[4];
    // For each run, those of the lane's two rows.
    float2 scales[RUNS][2];

    DEVICE WeightSlice(const SharedStep& shared, int slice) {
        load_matrices(a, shared.weights[16 * warp() + lane() % 16] + 32 * slice + lane() / 16 * 16);
#pragma unroll
        for (int i = 0; i < 2 * RUNS && !FLOATS; i++) {
            scales[i / 2][i % 2] = shared.weight_scales[RUNS * slice + i / 2][16 * warp() + i % 2 * 8 + lane() / 4];
        }
    }
};

#if FLOATS
DEVICE void share_unit(SharedStep& shared, int line, const Raw& raw, u32 unit) {
#pragma unroll
    for (int run = 0; run < 2; run++) {
        u16* const to = (u16*)shared.weights[line] + run_start(unit % STEP_UNITS, run);
#if FORMAT_F16
        store_quad(to, raw.quads[2 * run]), store_quad(to + 8, raw.quads[2 * run + 1]);
#else
        float decoded[16];
        dequantize(raw, unit, run, decoded);
        store_halves(to, decoded);
#endif
    }
}

DEVICE void add_products(float (&sums)[4], const SharedStep&, int, int, const WeightSlice& weights, u32 b0, u32 b1) {
    multiply_add(sums, weights.a, b0, b1);
}
#else
DEVICE void share_unit(SharedStep& shared, int line, const Raw& raw, u32 unit) {
#pragma unroll
    for (int run = 0; run < 2; run++) {
        Run weights = decode(raw, unit, run);
        // Each byte borrows from a top bit that is lent to it, and not from its neighbour.
#pragma unroll
        for (int i = 0; i < 4 && CENTRE; i++) {
            weights.codes.words[i] = (weights.codes.words[i] + (128u - CENTRE) * 0x01010101u) ^ 0x80808080u;
        }
        const u32 at = run_start(unit % STEP_UNITS, run);
        store_quad(shared.weights[line] + at, weights.codes);
        if (at % SCALE_WEIGHTS) continue;
        shared.weight_scales[at / SCALE_WEIGHTS][line] = make_float2(weights.scale, weights.min);
    }
}

// Integer sums start at the bits of 1.5 * 2^23, and so end as the bits of that float plus the sum. The multiply-add that
// scales them takes it off again, exactly, so nothing is converted.
constexpr int ORIGIN_BITS = 0x4b400000;
constexpr float ORIGIN = 12582912.0f;

// `slice` is the 32 columns, and `eighth` the eight slots.
DEVICE void add_products(float (&sums)[4], const SharedStep& shared, int slice, int eighth, const WeightSlice& weights,
                         u32 b0, u32 b1) {
    constexpr int RUNS = WeightSlice::RUNS;
    const float4 x = *(const float4*)&shared.value_scales[slice][8 * eighth + lane() % 4 * 2];
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
        int steps[4] = {ORIGIN_BITS, ORIGIN_BITS, ORIGIN_BITS, ORIGIN_BITS};
        if (RUNS == 1) multiply_add(steps, weights.a, b0, b1);
        else multiply_add(steps, weights.a[2 * run], weights.a[2 * run + 1], run ? b1 : b0);
        float codes[2] = {x.y, x.w};
        if (HAS_MIN && RUNS == 2) {
            // Only the sums of 32 codes are staged. A row of ones gives those of 16.
            int totals[4] = {ORIGIN_BITS, ORIGIN_BITS};
            multiply_add(totals, 0x01010101u, 0, run ? b1 : b0);
            codes[0] = __int_as_float(totals[0]) - ORIGIN, codes[1] = __int_as_float(totals[1]) - ORIGIN;
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float2 weight = weights.scales[run][i / 2];
            float product = fmaf(__int_as_float(steps[i]), weight.x, -ORIGIN * weight.x);
            if (HAS_MIN) product = fmaf(-weight.y, codes[i % 2], product);
            sums[i] = fmaf(product, i % 2 ? x.z : x.x, sums[i]);
        }
    }
}
#endif

// Adds some slices of a step to the sums of the first SLOTS slots.
template <int SLOTS>
DEVICE void add_step(float (&sums)[TILE_SLOTS / 8][4], const SharedStep& shared, int slices) {
#pragma unroll 1
    for (int slice = 0; slice < slices; slice++) {
        u32 b[4];
        const WeightSlice weights(shared, slice);
#pragma unroll
        for (int n = 0; n < SLOTS / 16; n++) {
            load_matrices(b, shared.values[16 * n + lane() / 16 * 8 + lane() % 8] + 32 * slice + lane() / 8 % 2 * 16);
            add_products(sums[2 * n], shared, slice, 2 * n, weights, b[0], b[1]);
            add_products(sums[2 * n + 1], shared, slice, 2 * n + 1, weights, b[2], b[3]);
        }
    }
}

// Gives whether this block is the one that now has the sums over all the columns.
DEVICE bool join_splits(float (&sums)[TILE_SLOTS / 8][4], SplitK split, int count) {
    const auto place = [&](int block, int n) {
        return split.sums + ((blockIdx.x * gridDim.y + block) * (TILE_SLOTS / 8) + n) * TILE_THREADS + threadIdx.x;
    };
#pragma unroll
    for (int n = 0; n < TILE_SLOTS / 8; n++) {
        if (8 * n < count) *place(blockIdx.y, n) = make_float4(sums[n][0], sums[n][1], sums[n][2], sums[n][3]);
    }
    if (!arrives_last(split.counters + blockIdx.x, gridDim.y)) return false;
#pragma unroll
    for (int n = 0; n < TILE_SLOTS / 8; n++) {
        if (8 * n >= count) break;
        sums[n][0] = sums[n][1] = sums[n][2] = sums[n][3] = 0.0f;
#pragma unroll 4
        for (u32 block = 0; block < gridDim.y; block++) {
            const float4 part = __ldcg(place(block, n));
            sums[n][0] += part.x, sums[n][1] += part.y, sums[n][2] += part.z, sums[n][3] += part.w;
        }
    }
    return true;
}

DEVICE void write_tile(const float (&sums)[TILE_SLOTS / 8][4], const SharedStep& shared, const MatmulTargets& targets,
                       int count, const float* factors, int sharing) {
    const MatmulTarget target = targets.at(shared.run);
    const int row = (shared.run - target.first_run) * TILE_ROWS + 16 * warp() + lane() / 4;
    if (row >= target.rows) return;
    const float biases[2] = {target.bias_of(shared.part, row), target.bias_of(shared.part, row + 8)};
    const float scale = target.scale_of(shared.part);
#pragma unroll
    for (int i = 0; i < TILE_SLOTS / 4; i++) {
        const int index = i / 2 * 8 + lane() % 4 * 2 + i % 2;
        if (index >= count) break;
        const int slot = shared.slots[index];
        const float factor = FLOATS ? scale * __ldg(factors + slot / sharing) : scale;
        target.write(slot, row, factor * sums[i / 2][i % 2] + biases[0]);
        target.write(slot, row + 8, factor * sums[i / 2][2 + i % 2] + biases[1]);
    }
}

KERNEL(TILE_THREADS, 2) matmul_mma(MatmulTargets targets, TileSlots slots, StagedForms x, SplitK split) {
    __shared__ SharedStep shared;
    const int run = blockIdx.x / slots.groups, group = blockIdx.x % slots.groups;
    const int before = group / slots.heads * TILE_SLOTS;
    const Tile tile = slots.tiles
                          ? slots.tiles[group]
                          : Tile{group % slots.heads, before, min(TILE_SLOTS, slots.count / slots.heads - before)};
    if (tile.count == 0 || tile.part < slots.first_part || tile.part >= slots.end_part) return;
    const MatmulTarget target = targets.at(run);
    const int first_row = (run - target.first_run) * TILE_ROWS, cols = x.cols, units = cols / 32;
    const int steps = divide_up(units, STEP_UNITS);
    const u32 begin = steps * blockIdx.y / gridDim.y, end = steps * (blockIdx.y + 1) / gridDim.y;

    // A thread carries every other unit of one row, which in the K formats share bytes, and one slice of one slot.
    // Slots past the end repeat the last.
    const auto own_unit = [](u32 step, int nth) { return step * STEP_UNITS | 2 * nth | threadIdx.x % 2; };
    const int own_slot = threadIdx.x / 4, own_slice = threadIdx.x % 4, nth = tile.first + min(own_slot, tile.count - 1);
    const int slot = slots.tiles ? __ldg(slots.order + nth) : nth * slots.heads + tile.part;
    const bool carries_slot = own_slot < (tile.count <= 16 ? 16 : tile.count <= 32 ? 32 : TILE_SLOTS);
    const u32 first_slice = slot / slots.sharing * (cols / SLICE_WEIGHTS);
    if (own_slice == 0) shared.slots[own_slot] = slot;
    if (threadIdx.x == 0) shared.run = run, shared.part = tile.part, shared.count = tile.count;
    const Planes weights = target.row(tile.part - slots.first_part, first_row + threadIdx.x / 2, cols);
    const bool has_rows = first_row + 16 * warp() < target.rows;
    Raw raws[THREAD_UNITS];
    Quad values[2];
    float2 scale;
    const auto fetch_values = [&](u32 step) {
        if (!carries_slot) return;
        const u32 slice = first_slice + min(4 * (int)step + own_slice, cols / SLICE_WEIGHTS - 1);
        const u8* const from = (FLOATS ? (const u8*)x.halves : (const u8*)x.codes) + 32 * (i64)slice;
        values[0] = load_quad(from), values[1] = load_quad(from + 16);
        if (!FLOATS) scale = __ldg(x.scales + slice);
    };
    const auto fetch_step = [&](u32 step) {
#pragma unroll
        for (int i = 0; i < THREAD_UNITS; i++) {
            raws[i] = fetch(weights, UNITS % STEP_UNITS ? min(own_unit(step, i), units - 1u) : own_unit(step, i));
        }
        if (VALUES_AHEAD) fetch_values(step);
    };

    float sums[TILE_SLOTS / 8][4] = {};
    fetch_step(begin);
#pragma unroll 1
    for (u32 step = begin; step < end; step++) {
        if (!VALUES_AHEAD) fetch_values(step);
#pragma unroll
        for (int i = 0; i < THREAD_UNITS; i++) share_unit(shared, threadIdx.x / 2, raws[i], own_unit(step, i));
        if (carries_slot) {
            u8* const to = shared.values[own_slot] + 32 * own_slice;
            store_quad(to, values[0]), store_quad(to + 16, values[1]);
            if (!FLOATS) shared.value_scales[own_slice][own_slot] = scale;
        }
        __syncthreads();
        if (step + 1 < end) fetch_step(step + 1);
        const int slices = has_rows ? min(4, cols / SLICE_WEIGHTS - 4 * (int)step) : 0;
        if (tile.count <= 16) add_step<16>(sums, shared, slices);
        else if (tile.count <= 32) add_step<32>(sums, shared, slices);
        else add_step<TILE_SLOTS>(sums, shared, slices);
        __syncthreads();
    }
    if (gridDim.y > 1 && !join_splits(sums, split, shared.count)) return;
    write_tile(sums, shared, targets, shared.count, x.factors, slots.sharing);
}
