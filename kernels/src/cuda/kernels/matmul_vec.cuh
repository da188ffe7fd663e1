// Matrix-vector products, which take as long as reading the weights does.
//
// The blocks along y take the rows of activations. Each block rounds its row into shared memory by itself, which saves
// a launch, so blocks are few and large: a warp goes through many runs of two rows of weights. Its loads are always one
// turn of the loop ahead of its arithmetic, where no compiler can sink them, and the first overlap the rounding.
#pragma once
#include "targets.cuh"

constexpr int VECTOR_THREADS = 512, VECTOR_WARPS = VECTOR_THREADS / 32;

struct VectorSlots {
    // For experts, each slot's part and weight. Otherwise null, and the rows of activations take `heads` parts in turn.
    const int* parts;
    const float* weights;
    // `used` is the slots of one token.
    int heads, used;
    // With a gate, a run is one row of the first target, the gate, and the same row of the second.
    Gating gating;
    i64 runs;
};

// What a lane reads of a row at once, and how many of those it has in flight for each of its two rows.
#if FLOATS
constexpr int PIECE_WEIGHTS = QUAD_WEIGHTS, DEPTH = 4;
typedef Quad Piece;

DEVICE Piece fetch_piece(Planes row, int index) { return load_quad(row.body + 16 * index); }

struct SharedRow {
    float* values;

    DEVICE SharedRow(u8* start, int) : values((float*)start) {}

    DEVICE void put(int at, bool wanted, const float (&v)[4]) const {
        if (wanted) *(float4*)(values + at) = make_float4(v[0], v[1], v[2], v[3]);
    }

    DEVICE void add_products(float (&sums)[2], const Piece (&pieces)[2], int index) const {
#pragma unroll
        for (int at = 0; at < QUAD_WEIGHTS; at += 4) {
            const Quad x = as_quad(*(const uint4*)(values + index * QUAD_WEIGHTS + at));
#pragma unroll
            for (int i = 0; i < 8; i++) sums[i / 4] += weight_of(pieces[i / 4], at + i % 4) * __uint_as_float(x.words[i % 4]);
        }
    }
};
#else
constexpr int PIECE_WEIGHTS = 32;
#if FORMAT_Q3_K || FORMAT_Q5_K
// Two of these pieces would not leave the loop its registers.
constexpr int DEPTH = 1;
#else
constexpr int DEPTH = 2;
#endif
typedef Raw Piece;

DEVICE Piece fetch_piece(Planes row, int index) { return fetch(row, index); }

// Runs of sixteen values rounded to bytes, each with its step and its sum.
struct SharedRow {
    u32* codes;
    float2* runs;

    DEVICE SharedRow(u8* start, int count) : codes((u32*)start), runs((float2*)(start + count)) {}

    DEVICE void put(int at, bool wanted, const float (&v)[4]) const {
        const Rounded bytes = round_to_bytes<16>(v);
        if (wanted) codes[at / 4] = bytes.codes;
        if (wanted && at % 16 == 0) runs[at / 16] = make_float2(bytes.step, bytes.step * bytes.sum);
    }

    DEVICE void add_products(float (&sums)[2], const Piece (&pieces)[2], int index) const {
#pragma unroll
        for (int run = 0; run < 2; run++) {
            const u32 at = (u32)run_start(index, run) / 16;
            const Quad x = as_quad(((const uint4*)codes)[at]);
            const float2 step_and_sum = runs[at];
#pragma unroll
            for (int row = 0; row < 2; row++) {
                const Run weights = decode(pieces[row], index, run);
                int steps = 0;
#pragma unroll
                for (int i = 0; i < 4; i++) steps = dot_bytes(weights.codes.words[i], x.words[i], steps);
                sums[row] += weights.scale * step_and_sum.x * steps;
                if (HAS_MIN || CENTRE) sums[row] -= (HAS_MIN ? weights.min : weights.scale * CENTRE) * step_and_sum.y;
            }
        }
    }
};
#endif

// Puts `count` rows side by side in shared memory, each times its `weight_of`. Rounding does not depend on a common
// factor, so that of the norm is only returned, for the results to be multiplied by.
template <class Weight>
DEVICE float share_rows(SharedRow shared, RowSource x, int count, Weight weight_of) {
    // Loads in flight for each thread.
    constexpr int AT_ONCE = 2;
    const int cols = padded(x.cols);
    float squares = 0.0f, *const of_warp = (float*)shared_memory();
#pragma unroll 1
    for (int first = 128 * AT_ONCE * warp(); first < count * cols; first += 4 * AT_ONCE * VECTOR_THREADS) {
        float v[AT_ONCE][4], factors[AT_ONCE][4];
#pragma unroll
        for (int n = 0; n < AT_ONCE; n++) {
            const int at = first + 128 * n + 4 * lane(), nth = count == 1 ? 0 : min(at / cols, count - 1);
            const int row = blockIdx.y * count + nth;
            load_four(v[n], x.row(row), at - nth * cols, x.cols);
#pragma unroll
            for (int i = 0; i < 4; i++) factors[n][i] = weight_of(row);
            if (x.norm.len > 0) load_four(factors[n], x.norm.weight, at, x.cols);
        }
#pragma unroll
        for (int n = 0; n < AT_ONCE; n++) {
            const int at = first + 128 * n + 4 * lane();
#pragma unroll
            for (int i = 0; i < 4; i++) squares += v[n][i] * v[n][i], v[n][i] *= factors[n][i];
            shared.put(at, at < count * cols, v[n]);
        }
    }
    squares = warp_sum(squares);
    if (lane() == 0) of_warp[warp()] = squares;
    __syncthreads();
    return x.norm.len > 0 ? x.norm.factor(warp_sum<VECTOR_WARPS>(of_warp[lane() % VECTOR_WARPS])) : 1.0f;
}

// One run of rows for one slot.
struct VectorTask {
    MatmulTarget targets[2];
    int slot, part, rows[2];

    DEVICE VectorTask(const MatmulTargets& all, VectorSlots slots, int task) {
        const int pick = slots.used == 1 ? 0 : task / (int)slots.runs, run = task - pick * (int)slots.runs;
        const bool gated = slots.gating.has_gate();
        slot = blockIdx.y * slots.used + pick;
        part = slots.parts ? __ldg(slots.parts + slot) : slots.heads == 1 ? 0 : slot % slots.heads;
        targets[0] = gated ? all.first : all.at(run), targets[1] = gated ? all.second : targets[0];
        rows[0] = gated ? run : 2 * (run - targets[0].first_run), rows[1] = rows[0] + !gated;
    }
};

template <bool COMBINE>
DEVICE void write_task(const MatmulTargets& targets, VectorSlots slots, int task, float (&sums)[2]) {
    if (COMBINE) {
#pragma unroll 1
        for (int pick = 0; targets.first.bias && pick < slots.used; pick++) {
            const int slot = blockIdx.y * slots.used + pick;
            sums[0] += slots.weights[slot] * targets.first.bias_of(slots.parts[slot], 2 * task);
            sums[1] += slots.weights[slot] * targets.first.bias_of(slots.parts[slot], 2 * task + 1);
        }
        targets.first.write(blockIdx.y, 2 * task, sums[0]), targets.first.write(blockIdx.y, 2 * task + 1, sums[1]);
        return;
    }
    const VectorTask t(targets, slots, task);
#pragma unroll
    for (int i = 0; i < 2; i++) sums[i] = sums[i] * t.targets[i].scale_of(t.part) + t.targets[i].bias_of(t.part, t.rows[i]);
    const bool gated = slots.gating.has_gate();
    t.targets[0].write(t.slot, t.rows[0], slots.gating.apply(sums[0], gated ? sums[1] : sums[0]));
    if (!gated) t.targets[0].write(t.slot, t.rows[1], slots.gating.without_gate(sums[1]));
}

// To COMBINE is to add up a token's experts as they are computed: their rows are read as one long row.
template <bool COMBINE>
DEVICE void multiply_vector(const MatmulTargets& targets, VectorSlots slots, RowSource x) {
    const int cols = padded(x.cols), joined = COMBINE ? slots.used : 1;
    const int row_pieces = cols / PIECE_WEIGHTS, pieces = joined * row_pieces;
    const int tasks = COMBINE ? slots.runs : slots.runs * slots.used, first_slot = blockIdx.y * slots.used;
    const SharedRow shared(shared_memory() + 4 * VECTOR_WARPS, joined * cols);

    // Where the loads are.
    int task = warp() * gridDim.x + blockIdx.x, start = 0;
    Planes rows[2];
    Piece ahead[DEPTH][2];
    const auto fetch_ahead = [&] {
        if (task >= tasks) return;
        if (start == 0 && COMBINE) {
            rows[0] = targets.first.row(0, 2 * task, cols), rows[1] = targets.first.row(0, 2 * task + 1, cols);
        } else if (start == 0) {
            const VectorTask t(targets, slots, task);
            rows[0] = t.targets[0].row(t.part, t.rows[0], cols), rows[1] = t.targets[1].row(t.part, t.rows[1], cols);
        }
#pragma unroll
        for (int step = 0; step < DEPTH; step++) {
            const int index = min(start + 32 * step + lane(), pieces - 1), pick = COMBINE ? index / row_pieces : 0;
            const i64 skipped = COMBINE ? (i64)__ldg(slots.parts + first_slot + pick) * targets.first.rows - pick : 0;
#pragma unroll
            for (int row = 0; row < 2; row++) {
                ahead[step][row] = fetch_piece(rows[row].from_block(skipped * (cols / BLOCK_WEIGHTS)), index);
            }
        }
    };
    fetch_ahead();
    const float factor = share_rows(shared, x, joined, [&](int slot) {
        return COMBINE ? __ldg(slots.weights + slot) * targets.first.scale_of(__ldg(slots.parts + slot)) : 1.0f;
    });

    // Each lane keeps the results of one task, so that up to 32 are written at once.
    float sums[2] = {}, kept[2] = {};
    int finished = 0, kept_task = 0;
#pragma unroll 1
    while (task < tasks) {
        const int own_task = task, own_start = start;
        Piece own[DEPTH][2];
#pragma unroll
        for (int i = 0; i < 2 * DEPTH; i++) own[i / 2][i % 2] = ahead[i / 2][i % 2];
        if ((start += 32 * DEPTH) >= pieces) start = 0, task += gridDim.x * VECTOR_WARPS;
        fetch_ahead();
#pragma unroll
        for (int step = 0; step < DEPTH; step++) {
            const int index = own_start + 32 * step + lane();
            if (index < pieces) shared.add_products(sums, own[step], index);
        }
        if (start > 0) continue;

        const float first = factor * warp_sum(sums[0]), second = factor * warp_sum(sums[1]);
        sums[0] = sums[1] = 0.0f;
        if (lane() == finished++) kept[0] = first, kept[1] = second, kept_task = own_task;
        if (finished < 32 && task < tasks) continue;
        if (lane() < finished) write_task<COMBINE>(targets, slots, kept_task, kept);
        finished = 0;
    }
}

KERNEL(VECTOR_THREADS, 1) matmul_vec(MatmulTargets targets, VectorSlots slots, RowSource x) {
    multiply_vector<false>(targets, slots, x);
}

KERNEL(VECTOR_THREADS, 1) matmul_combine(MatmulTargets targets, VectorSlots slots, RowSource x) {
    multiply_vector<true>(targets, slots, x);
}
