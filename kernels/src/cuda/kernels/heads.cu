// Normalizing and rotating heads: keys on their way to the cache, and queries on their way to attention.
// A warp takes 32 values of one head of one row.
#include "heads.cuh"

struct Place {
    int row, head, at;
};

DEVICE Place place(int heads, int width) {
    const int index = blockIdx.x * (blockDim.x / 32) + warp(), head = index / (width / 32);
    return {head / heads, head % heads, index % (width / 32) * 32 + lane()};
}

KERNEL(128) store_kv(BatchView batch, int rows, NewTokens tokens, RopeParams rope, CacheParams cache) {
    const Place p = place(tokens.keys.count, cache.width);
    if (p.row < rows) tokens.store(batch, cache, rope, p.row, p.head, p.at);
}

// Writes halves.
KERNEL(128) prepare_queries(BatchView batch, int rows, QueryParams queries, RopeParams rope, u16* out) {
    const int width = padded(queries.heads.dim);
    const Place p = place(queries.heads.count, width);
    if (p.row >= rows) return;
    const int position = batch.rows[p.row].position;
    const float value = queries.heads.head(p.row, p.head).rotated(p.at, rope, position) * queries.factor(position);
    out[((i64)p.row * queries.heads.count + p.head) * width + p.at] = queries.finished(value);
}
