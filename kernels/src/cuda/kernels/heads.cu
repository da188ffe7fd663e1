// Normalizing and rotating heads: keys on their way to the cache, and queries on their way to attention.
// A warp takes 32 values of one head of one row.
#include "cache.cuh"
#include "heads.cuh"

struct Place {
    int row, head, at;
};

DEVICE Place place(int heads, int width) {
    const int index = blockIdx.x * (blockDim.x / 32) + warp(), head = index / (width / 32);
    return {head / heads, head % heads, index % (width / 32) * 32 + lane()};
}

// What is stored is finite, so a token that is masked out can never spoil a sum. Only a token that ends an entry
// stores it, and the entry is rotated as its first token.
KERNEL(128)
store_kv(BatchView batch, int rows, HeadsParams keys, HeadsParams values, RopeParams rope, CacheParams cache, int width,
         int q8) {
    const Place p = place(keys.count, width);
    if (p.row >= rows) return;
    const Row row = batch.rows[p.row];
    if ((row.position + 1) % cache.ratio != 0) return;
    const int start = row.position + 1 - cache.ratio;
    const int past_key = p.at - divide_up(keys.dim, 32) * 32;
    const float exact = past_key < 0            ? rotated(keys.head(p.row, p.head), p.at, keys, rope, start)
                        : past_key < values.dim ? values.head(p.row, p.head)[past_key]
                                                : 0.0f;
    const float value = clamp(exact, LARGEST_HALF);
    const i64 cell = batch.cell(cache, row.chunk, row.position / cache.ratio);
    u8* const head = cache.head(cell / PAGE_TOKENS, p.head);
    const int at = cell % PAGE_TOKENS * width + p.at;
    if (q8) {
        // Attention expands these to halves again, and the largest step keeps that finite.
        const float step = half_to_float(pack_halves(fminf(warp_max(fabsf(value)) / 127.0f, 515.0f), 0.0f));
        head[at] = (u8)__float2int_rn(step > 0.0f ? clamp(value / step, 127.0f) : 0.0f);
        if (lane() == 0) ((u16*)(head + PAGE_TOKENS * width))[at / 32] = (u16)pack_halves(step, 0.0f);
    } else {
        ((u16*)head)[at] = (u16)pack_halves(value, 0.0f);
    }
}

// Writes halves, scaled so that their products with keys are logits in base 2.
KERNEL(128)
prepare_queries(BatchView batch, int rows, HeadsParams queries, RopeParams rope, float scale, float beta, int length,
                u16* out) {
    const int width = divide_up(queries.dim, 32) * 32;
    const Place p = place(queries.count, width);
    if (p.row >= rows) return;
    const int position = batch.rows[p.row].position;
    if (position >= length) scale *= 1.0f + beta * log1pf(position / length);
    const float value = rotated(queries.head(p.row, p.head), p.at, queries, rope, position);
    out[((i64)p.row * queries.count + p.head) * width + p.at] = (u16)pack_halves(value * scale * LOG2_E, 0.0f);
}
