// One paged KV cache, and where a batch's tokens are in it.
//
// A page holds, for each head, 32 tokens one after another. A token is its key and then its value, each padded to a
// multiple of 32; latent attention has only the key. In q8_0, all the tokens' bytes come first and then their scales.
// Compressed entries are packed into pages of the same form.
#pragma once
#include "basics.cuh"

constexpr int PAGE_TOKENS = 32;

struct CacheParams {
    u8* pages;
    int kv_heads, head_bytes;
    // The tokens in an entry, which is 1 unless they are compressed, and the entries in a page of the block table.
    int ratio, per_page;
    // The values that a token has for one head, and whether they are in q8_0.
    int width, q8;

    DEVICE u8* head(u32 page, int head) const { return pages + ((i64)page * kv_heads + head) * head_bytes; }
};

struct Row {
    int position, chunk, token;
};

struct Chunk {
    int first_row, count, start, sequence;
};

struct BatchView {
    const Row* rows;
    const Chunk* chunks;
    // For each chunk, where in `pages` the entry for position 0 would be. Only those in its window are there.
    const int* block_tables;
    const u32* pages;

    DEVICE u32 page(int chunk, int index) const { return __ldg(pages + (__ldg(block_tables + chunk) + index)); }
    DEVICE i64 cell(CacheParams cache, int chunk, int entry) const {
        return (i64)page(chunk, entry / cache.per_page) * cache.per_page + entry % cache.per_page;
    }
};
