// One paged KV cache, and where a batch's tokens are in it.
//
// A page holds, for each head, the keys of 32 tokens one after another, and then their values, each padded to a multiple
// of 32; latent attention has only the keys. In a quantized format, all the tokens' codes come first and then their scales.
// Compressed entries are packed into pages of the same form.
#pragma once
#include "basics.cuh"

constexpr int PAGE_TOKENS = 32;

enum KvFormat { KV_F16, KV_BF16, KV_Q8_0, KV_Q4_0 };

DEVICE int bits_of(int format) { return format == KV_Q4_0 ? 4 : format == KV_Q8_0 ? 8 : 16; }

// The keys or the values of one head in a page. A place counts values, from the first token's first.
struct PagePart {
    u8* start;
    int width, format;

    DEVICE u8* code(int place) const { return start + place * bits_of(format) / 8; }
    DEVICE u16* scale(int place) const { return (u16*)code(PAGE_TOKENS * width) + place / 32; }
};

// The value `index` of some words in a format, less its scale.
DEVICE float cached_value(int format, const u32* words, int index) {
    switch (format) {
    case KV_F16: return half_to_float(words[index / 2] >> index % 2 * 16);
    case KV_BF16: return __uint_as_float(words[index / 2] >> index % 2 * 16 << 16);
    case KV_Q8_0: return byte_to_float(words[index / 4], index % 4);
    default: return __uint_as_float(words[index / 8] >> index % 8 * 4 & 15 | 0x4b000000u) - 8388616.0f;
    }
}

// A warp's Hadamard transform of 32 values, which keeps their length.
DEVICE float spread(float value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        value = __shfl_xor_sync(~0u, value, distance) + (lane() & distance ? -value : value);
    }
    return value * 0.17677670f;
}

struct CacheParams {
    u8* pages;
    int kv_heads, head_bytes;
    // The tokens in an entry, which is 1 unless they are compressed, and the entries in a page of the block table.
    int ratio, per_page;
    // The numbers that a token has for one head, and how many of them are its key.
    int width, key_width, key_format, value_format;

    DEVICE bool is_latent() const { return width == key_width; }

    // A latent cache's values are its keys.
    DEVICE PagePart part(u32 page, int head, bool of_values) const {
        const PagePart keys = {pages + ((i64)page * kv_heads + head) * head_bytes, key_width, key_format};
        if (!of_values || is_latent()) return keys;
        return {(u8*)keys.scale(bits_of(key_format) < 16 ? PAGE_TOKENS * key_width : 0), width - key_width, value_format};
    }
};

struct Row {
    int position, chunk, token;
};

struct Chunk {
    // Its tokens after the first `certain` are drafts.
    int first_row, count, start, sequence, certain;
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
