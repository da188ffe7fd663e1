// Heads in a buffer: their norm and RoPE, and the way of keys and values into the cache.
#pragma once
#include "cache.cuh"

struct RopeParams {
    // Each pair's angle per position, in 2^-64 of a revolution. Multiplying it wraps, which reduces the angle exactly.
    const u64* rates;
    int pairs, first, interleaved;
    float magnitude;
};

struct Head {
    const float* values;
    NormParams norm;
    int dim;
    float norm_factor;

    // These two give value `at`, or zero past the head's end.
    DEVICE float plain(int at) const { return at < dim ? norm.apply(values[at], at, norm_factor) : 0.0f; }

    DEVICE float rotated(int at, RopeParams rope, int position) const {
        if (at >= dim) return 0.0f;
        const float own = norm.apply(values[at], at, norm_factor);
        const int index = at - rope.first;
        if (index < 0 || index >= 2 * rope.pairs) return own;
        const bool second = rope.interleaved ? index % 2 : index >= rope.pairs;
        const int distance = rope.interleaved ? 1 : rope.pairs, partner = second ? at - distance : at + distance;
        const u64 angle = __ldg(rope.rates + (rope.interleaved ? index / 2 : index - second * rope.pairs)) * position;
        float sine, cosine;
        sincospif((int)(angle >> 32) / 2147483648.0f, &sine, &cosine);
        const float other = norm.apply(values[partner], partner, norm_factor);
        return rope.magnitude * (own * cosine + other * (second ? sine : -sine));
    }
};

struct HeadsParams {
    const float* values;
    NormParams norm;
    int count, dim;

    // If there is a norm, the whole warp must call this.
    DEVICE Head head(int row, int head) const {
        const float* const own = values + ((i64)row * count + head) * dim;
        float squares = 0.0f;
        for (int i = lane(); i < norm.len; i += 32) squares += own[i] * own[i];
        return {own, norm, dim, norm.len > 0 ? norm.factor(warp_sum(squares)) : 1.0f};
    }
};

struct QueryParams {
    HeadsParams heads;
    float scale, beta;
    i64 length;

    // What makes a query's products with keys logits in base 2.
    DEVICE float factor(int position) const {
        return scale * LOG2_E * (position >= length ? 1.0f + beta * log1pf(position / (int)length) : 1.0f);
    }
};

struct NewTokens {
    HeadsParams keys, values;

    // A warp stores the 32 values from `at - lane()` of one head of one row.
    // What is stored is finite, so a token that is masked out can never spoil a sum. Only a token that ends an entry
    // stores it, and the entry is rotated as its first token.
    DEVICE void store(BatchView batch, CacheParams cache, RopeParams rope, int index, int head, int at) const {
        const Row row = batch.rows[index];
        if ((row.position + 1) % cache.ratio != 0) return;
        const int start = row.position + 1 - cache.ratio, past_key = at - padded(keys.dim);
        const float exact =
            past_key < 0 ? keys.head(index, head).rotated(at, rope, start) : values.head(index, head).plain(past_key);
        const float value = clamp(exact, LARGEST_HALF);
        const i64 cell = batch.cell(cache, row.chunk, row.position / cache.ratio);
        u8* const page = cache.head(cell / PAGE_TOKENS, head);
        const int place = cell % PAGE_TOKENS * cache.width + at;
        if (cache.q8) {
            // Attention expands these to halves again, and the largest step keeps that finite.
            const float step = half_to_float(pack_halves(fminf(warp_max(fabsf(value)) / 127.0f, 515.0f), 0.0f));
            page[place] = (u8)__float2int_rn(step > 0.0f ? clamp(value / step, 127.0f) : 0.0f);
            if (lane() == 0) ((u16*)(page + PAGE_TOKENS * cache.width))[place / 32] = (u16)pack_halves(step, 0.0f);
        } else {
            ((u16*)page)[place] = (u16)pack_halves(value, 0.0f);
        }
    }
};
