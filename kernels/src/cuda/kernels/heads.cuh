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
    int length, spreads;

    // What makes a query's products with keys logits in base 2.
    DEVICE float factor(int position) const {
        return scale * LOG2_E * (position >= length ? 1.0f + beta * log1pf(position / length) : 1.0f);
    }

    // As a half. A warp has 32 values in a row.
    DEVICE u16 finished(float value) const { return (u16)pack_halves(spreads ? spread(value) : value, 0.0f); }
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
        const bool is_key = past_key < 0, spreads = is_key && cache.key_format == KV_Q4_0 && !cache.is_latent();
        const float value = clamp(spreads ? spread(exact) : exact, LARGEST_HALF);
        const i64 cell = batch.cell(cache, row.chunk, row.position / cache.ratio);
        const PagePart part = cache.part(cell / PAGE_TOKENS, head, !is_key);
        write(part, cell % PAGE_TOKENS * part.width + (is_key ? at : past_key), value);
    }

    // Attention expands every format to halves again, and the limits here keep those finite.
    DEVICE static void write(PagePart part, int place, float value) {
        if (bits_of(part.format) == 16) {
            const u32 bits = __float_as_uint(clamp(value, 65280.0f)), brain = bits + 0x7fff + (bits >> 16 & 1) >> 16;
            *(u16*)part.code(place) = part.format == KV_F16 ? pack_halves(value, 0.0f) : brain;
            return;
        }
        // In four bits, the value that is furthest from zero is -8 steps.
        const bool is_byte = part.format == KV_Q8_0;
        const float peak = warp_max(fabsf(value)), extreme = is_byte || warp_max(value) == peak ? peak : -peak;
        const float step = half_to_float(pack_halves(is_byte ? fminf(peak / 127.0f, 515.0f) : extreme / -8.0f, 0.0f));
        const int code = __float2int_rn(step != 0.0f ? clamp(value / step, is_byte ? 127.0f : 8.0f) : 0.0f);
        const int nibble = min(code + 8, 15), next = __shfl_xor_sync(~0u, nibble, 1);
        if (is_byte || lane() % 2 == 0) *part.code(place) = is_byte ? code : nibble | next << 4;
        if (lane() == 0) *part.scale(place) = (u16)pack_halves(step, 0.0f);
    }
};
