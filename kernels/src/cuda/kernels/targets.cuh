// The matrices of one launch of a matmul, and where their results go.
//
// A matmul has slots. Each takes a row of activations through one part of a matrix, and writes one row of the output: a
// slot is a token, a token's pick of an expert, or a token's head.
#pragma once
#include "activations.cuh"
#include "formats.cuh"

struct MatmulTarget {
    Planes weights;
    const float* scale;
    const float* bias;
    float* out;
    int rows, out_stride, add;
    // Where this target starts among the launch's runs of rows.
    int first_run;

    // Rows past the end repeat the last one, and are not written.
    DEVICE Planes row(int part, int row, int cols) const {
        return weights.from_block(((i64)part * rows + min(row, rows - 1)) * ((u32)cols / BLOCK_WEIGHTS));
    }

    DEVICE float scale_of(int part) const { return scale ? __ldg(scale + part) : 1.0f; }

    DEVICE float bias_of(int part, int row) const {
        return bias && row < rows ? __ldg(bias + part * rows + row) : 0.0f;
    }

    DEVICE void write(int slot, int row, float value) const {
        if (row >= rows) return;
        float* const to = out + (i64)slot * out_stride + row;
        *to = value + (add ? *to : 0.0f);
    }
};

// Projections of one input share a launch, which fills the device better than each would alone.
struct MatmulTargets {
    MatmulTarget first, second, third;

    DEVICE MatmulTarget at(int run) const {
        return run >= third.first_run ? third : run >= second.first_run ? second : first;
    }
};
