// Heads in a buffer, and their norm and RoPE.
#pragma once
#include "basics.cuh"

struct RopeParams {
    // Each pair's angle per position, in 2^-64 of a revolution. Multiplying it wraps, which reduces the angle exactly.
    const u64* rates;
    int pairs, first, interleaved;
    float magnitude;
};

struct HeadsParams {
    const float* values;
    NormParams norm;
    int count, dim;

    DEVICE const float* head(int row, int head) const { return values + ((i64)row * count + head) * dim; }
};

// Value `at` of a head, or zero past its end. The whole warp must call this.
DEVICE float rotated(const float* head, int at, HeadsParams heads, RopeParams rope, int position) {
    float factor = 1.0f;
    if (heads.norm.len > 0) {
        float squares = 0.0f;
        for (int i = lane(); i < heads.norm.len; i += 32) squares += head[i] * head[i];
        factor = heads.norm.factor(warp_sum(squares));
    }
    if (at >= heads.dim) return 0.0f;
    const float own = heads.norm.apply(head[at], at, factor);
    const int index = at - rope.first;
    if (index < 0 || index >= 2 * rope.pairs) return own;
    const bool second = rope.interleaved ? index % 2 : index >= rope.pairs;
    const int distance = rope.interleaved ? 1 : rope.pairs, partner = second ? at - distance : at + distance;
    const u64 angle = __ldg(rope.rates + (rope.interleaved ? index / 2 : index - second * rope.pairs)) * position;
    float sine, cosine;
    sincospif((int)(angle >> 32) / 2147483648.0f, &sine, &cosine);
    return rope.magnitude * (own * cosine + heads.norm.apply(head[partner], partner, factor) * (second ? sine : -sine));
}
