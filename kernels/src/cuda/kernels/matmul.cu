// Everything that reads weights of one format.
#include "matmul_mma.cuh"
#include "matmul_vec.cuh"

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
