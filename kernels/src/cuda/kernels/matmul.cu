// Matrix multiplication with the weights of one format.
//
// A matmul has slots. Each takes a staged row through one part of the matrix, and writes one row of the output: a slot
// is a token, a token's pick of an expert, or a token's head.
#include "formats.cuh"

struct MatmulTarget {
    Planes weights;
    const float* bias;
    float* out;
    int rows, out_stride, add;
    // Where this target starts among the launch's runs of rows.
    int first_run;

    DEVICE Planes row(int part, int row, int cols) const {
        // Rows past the end repeat the last one, and are not written.
        return weights.from_block(((i64)part * rows + min(row, rows - 1)) * (cols / BLOCK_WEIGHTS));
    }

    DEVICE void write(int slot, int part, int row, float value) const {
        if (row >= rows) return;
        float* to = out + (i64)slot * out_stride + row;
        *to = value + (bias ? __ldg(bias + part * rows + row) : 0.0f) + (add ? *to : 0.0f);
    }
};

// Projections of one input share a launch, which fills the device better than each would alone.
struct MatmulTargets {
    MatmulTarget first, second, third;

    DEVICE MatmulTarget at(int run) const {
        return run >= third.first_run ? third : run >= second.first_run ? second : first;
    }
};

struct Slots {
    // For experts: each slot's part, and the slots sorted by part and cut into tiles. Otherwise null.
    const int* parts;
    const int* order;
    const Tile* tiles;
    int count;
    // Without `parts`, slots take this many parts in turn.
    int heads;
    // How many consecutive slots read the same staged row.
    int sharing;
    // The blocks that read the same run of rows. They are neighbours, so that all but one find it in the cache.
    int groups;
};

constexpr int WARP_ROWS = 2;

// What a lane reads of a row at once.
#if FLOATS
constexpr int PIECE_WEIGHTS = QUAD_WEIGHTS;
typedef Quad Piece;

DEVICE Piece fetch_piece(Planes row, int index) { return load_quad(row.body + 16 * index); }

// `start` is where the staged row starts, in values.
DEVICE float dot(const Piece& piece, int index, StagedForms x, int start) {
    float sum = 0.0f;
#pragma unroll
    for (int at = 0; at < QUAD_WEIGHTS; at += 4) {
        const Quad values = load_quad(x.floats + start + index * QUAD_WEIGHTS + at);
#pragma unroll
        for (int i = 0; i < 4; i++) sum += weight_of(piece, at + i) * __uint_as_float(values.words[i]);
    }
    return sum;
}
#else
constexpr int PIECE_WEIGHTS = 32;
typedef Raw Piece;

DEVICE Piece fetch_piece(Planes row, int index) { return fetch(row, index); }

DEVICE float dot(const Piece& piece, int index, StagedForms x, int start) {
    float sum = 0.0f;
#pragma unroll
    for (int run = 0; run < 2; run++) {
        const u32 at = (u32)(start + run_start(index, run)) / 16;
        const Quad codes = load_quad(x.codes + 4 * at);
        const float2 step_and_sum = __ldg(x.runs + at);
        const Run weights = decode(piece, index, run);
        int steps = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) steps = dot_bytes(weights.codes.words[i], codes.words[i], steps);
        sum += weights.scale * step_and_sum.x * steps;
        if (HAS_MIN) sum -= weights.min * step_and_sum.y;
    }
    return sum;
}
#endif

// Adds this lane's pieces from `index` on, DEPTH at a time, for as long as that many are left. They are all fetched
// before any is used, which hides the memory's latency. The compiler shares loads and decoding among the dots.
template <int DEPTH, int SLOTS>
DEVICE void accumulate(float (&sums)[SLOTS][WARP_ROWS], int& index, const Planes (&rows)[WARP_ROWS], StagedForms x,
                       const int (&starts)[SLOTS]) {
#pragma unroll 1
    for (; index + 32 * (DEPTH - 1) < (int)x.cols / PIECE_WEIGHTS; index += 32 * DEPTH) {
        Piece pieces[DEPTH][WARP_ROWS];
#pragma unroll
        for (int i = 0; i < DEPTH * WARP_ROWS; i++) {
            pieces[i / WARP_ROWS][i % WARP_ROWS] = fetch_piece(rows[i % WARP_ROWS], index + i / WARP_ROWS * 32);
        }
#pragma unroll
        for (int step = 0; step < DEPTH; step++) {
#pragma unroll
            for (int i = 0; i < SLOTS * WARP_ROWS; i++) {
                const int slot = i / WARP_ROWS, row = i % WARP_ROWS;
                sums[slot][row] += dot(pieces[step][row], index + 32 * step, x, starts[slot]);
            }
        }
    }
}

// A warp streams its rows once, for up to SLOTS slots. Several slots must be consecutive tokens of a plain matrix.
template <int SLOTS>
DEVICE void matmul_vec(MatmulTargets targets, Slots slots, StagedForms x) {
    const int run = blockIdx.x / slots.groups, slot = blockIdx.x % slots.groups * SLOTS;
    const MatmulTarget target = targets.at(run);
    const int row = ((run - target.first_run) * 4 + warp()) * WARP_ROWS, count = min(SLOTS, slots.count - slot);
    const int part = slots.parts ? __ldg(slots.parts + slot) : slot % slots.heads;
    const Planes rows[WARP_ROWS] = {target.row(part, row, x.cols), target.row(part, row + 1, x.cols)};
    float sums[SLOTS][WARP_ROWS] = {}, own = 0.0f;
    int index = lane(), starts[SLOTS];
#pragma unroll
    for (int i = 0; i < SLOTS; i++) starts[i] = (slot / slots.sharing + min(i, count - 1)) * x.cols;
    accumulate<SLOTS == 1 ? 4 : 2>(sums, index, rows, x, starts);
    accumulate<1>(sums, index, rows, x, starts);
#pragma unroll
    for (int i = 0; i < SLOTS * WARP_ROWS; i++) {
        const float sum = warp_sum(sums[i / WARP_ROWS][i % WARP_ROWS]);
        own = lane() == i ? sum : own;
    }
    if (lane() < count * WARP_ROWS) target.write(slot + lane() / WARP_ROWS, part, row + lane() % WARP_ROWS, own);
}

KERNEL(128) matmul_vec1(MatmulTargets targets, Slots slots, StagedForms x) { matmul_vec<1>(targets, slots, x); }
KERNEL(128) matmul_vec4(MatmulTargets targets, Slots slots, StagedForms x) { matmul_vec<4>(targets, slots, x); }

// A block takes 64 rows and TILE_SLOTS slots through the tensor cores, 128 columns at a time. Weights are decoded to
// halves on their way to shared memory, while the loads for the next columns are in flight.
KERNEL(256) matmul_mma(MatmulTargets targets, Slots slots, StagedForms x) {
    // Padding keeps the eight rows of a matrix load in different banks.
    constexpr int STRIDE = 128 + 8;
    u16* const weights = (u16*)shared_memory();
    u16* const values = weights + 64 * STRIDE;

    const int run = blockIdx.x / slots.groups, group = blockIdx.x % slots.groups,
              before = group / slots.heads * TILE_SLOTS;
    const Tile tile = slots.tiles
                          ? slots.tiles[group]
                          : Tile{group % slots.heads, before, min(TILE_SLOTS, slots.count / slots.heads - before)};
    if (tile.count == 0) return;
    const auto slot_at = [&](int index) {
        return slots.tiles ? __ldg(slots.order + tile.first + index) : (tile.first + index) * slots.heads + tile.part;
    };
    const MatmulTarget target = targets.at(run);
    const int first_row = (run - target.first_run) * 64, units = (int)x.cols / 32;

    // Each thread carries one unit of one row, and the same columns of one slot.
    const int line = threadIdx.x / 4, place = line * STRIDE + threadIdx.x % 4 * 32;
    const Planes row = target.row(tile.part, first_row + line, x.cols);
    const u16* const staged = x.halves + slot_at(min(line, tile.count - 1)) / slots.sharing * x.cols;
    Raw raw;
    Quad halves[4];
    const auto fetch_both = [&](int unit) {
        unit = min(unit, units - 1);
        raw = fetch(row, unit);
#pragma unroll
        for (int i = 0; i < 4; i++) halves[i] = load_quad(staged + run_start(unit, i / 2) + i % 2 * 8);
    };

    const int warp_slot = warp() / 2 * 16, warp_row = warp() % 2 * 32;
    float sums[4][4] = {};
    fetch_both(threadIdx.x % 4);
    for (int start = 0; start < units; start += 4) {
        const int unit = start + threadIdx.x % 4;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            float decoded[16];
            dequantize(raw, unit, i, decoded);
            store_halves(weights + place + 16 * i, decoded);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) store_quad(values + place + 8 * i, halves[i]);
        __syncthreads();
        fetch_both(unit + 4);
        const int depth = warp_slot < tile.count ? min(128, 32 * (units - start)) : 0;
#pragma unroll
        for (int k = 0; k < 128; k += 16) {
            if (k >= depth) break;
            u32 a[4], b[4];
            load_matrices(a, values + (warp_slot + lane() % 16) * STRIDE + k + lane() / 16 * 8);
#pragma unroll
            for (int n = 0; n < 2; n++) {
                const int r = warp_row + 16 * n + lane() / 16 * 8 + lane() % 8;
                load_matrices(b, weights + r * STRIDE + k + lane() / 8 % 2 * 8);
                multiply_add(sums[2 * n], a, b[0], b[1]);
                multiply_add(sums[2 * n + 1], a, b[2], b[3]);
            }
        }
        __syncthreads();
    }

#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int index = warp_slot + 8 * half + lane() / 4;
        if (index >= tile.count) continue;
        const int slot = slot_at(index);
        const float factor = __ldg(x.factors + slot / slots.sharing);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int r = first_row + warp_row + i / 2 * 8 + lane() % 4 * 2 + i % 2;
            target.write(slot, tile.part, r, factor * sums[i / 2][2 * half + i % 2]);
        }
    }
}

// Decodes whole rows to halves, for cuBLAS. They follow each other in both planes, so they are one long row.
KERNEL(256) dequantize_panel(Planes weights, int units, u16* out) {
    const int unit = thread_in_grid();
    if (unit >= units) return;
    const Raw raw = fetch(weights, unit);
#pragma unroll
    for (int run = 0; run < 2; run++) {
        float decoded[16];
        dequantize(raw, unit, run, decoded);
        store_halves(out + run_start(unit, run), decoded);
    }
}

// Decodes rows of embeddings.
KERNEL(256) dequantize_rows(Planes weights, int rows, int cols, float scale, float* out) {
    const int units = divide_up(cols, 32), row = thread_in_grid() / units, unit = thread_in_grid() % units;
    if (row >= rows) return;
    const Raw raw = fetch(weights, thread_in_grid());
#pragma unroll
    for (int run = 0; run < 2; run++) {
        float decoded[16];
        dequantize(raw, unit, run, decoded);
#pragma unroll
        for (int i = 0; i < 16; i++) {
            const int col = run_start(unit, run) + i;
            if (col < cols) out[(i64)row * cols + col] = scale * decoded[i];
        }
    }
}
