// `fetch` and `decode` for the formats with codebooks, as a part of formats.cuh. LEVELS and CODEBOOK are the words of the
// format's file, whose layout codebook.rs describes.
#pragma once

__device__ const u32 ENTRIES[] = {CODEBOOK};

// Higher bits of the index are ignored.
DEVICE u32 entry(u32 index) { return __ldg(ENTRIES + index % (sizeof ENTRIES / sizeof(u32))); }

// Eight signs as the top bits of an entry's nibbles. Each sum carries one bit up.
DEVICE u32 flags(u32 signs) { return ((u8)signs * 0x01010101u & 0x88442211u) + 0x00446677u & 0x88888888u; }

// The eighth of seven signs makes their number even.
DEVICE u32 flags_of_seven(u32 signs) { return flags(signs & 127 | __popc(signs & 127) << 7); }

// Several units share the sixteen bytes of `low`, which hold their indices.
DEVICE Raw fetch(Planes row, int unit) {
    const Planes block = row.from_block((u32)unit / UNITS);
    const u8 *body = block.body, *rest = block.rest;
    const int i = (u32)unit % UNITS;
    Raw raw = {};
#if FORMAT_IQ1_S || FORMAT_IQ1_M || FORMAT_IQ2_S
    raw.low = load_quad(body + i / 4 * 16);
#else
    raw.low = load_quad(body + i / 2 * 16);
#endif
#if FORMAT_IQ1_M
    const uint2 scales = load<uint2>(rest);
    raw.units = load<u16>(body + 32 + 2 * i), raw.scales[0] = scales.x, raw.scales[1] = scales.y;
#else
    raw.units = load<u16>(rest);
#endif
#if FORMAT_IQ1_S
    raw.scales[0] = load<u16>(body + 32 + 2 * i);
#elif FORMAT_IQ2_XS
    raw.scales[0] = load<u8>(rest + 2 + i);
#elif FORMAT_IQ2_S
    raw.scales[0] = load<u8>(body + 72 + i), raw.scales[1] = load<u8>(body + 64 + i);
    raw.scales[2] = load<u32>(body + 32 + 4 * i);
#elif FORMAT_IQ3_XXS
    raw.scales[0] = load<u32>(body + 64 + 4 * i);
#elif FORMAT_IQ3_S
    // The last eight bytes of signs are in the rest.
    const u8* const signs = i < 6 ? body + 72 + 4 * i : rest + 4 * i - 22;
    raw.scales[0] = load<u8>(rest + 10 + i / 2), raw.scales[1] = load<u8>(body + 64 + i);
    raw.high.words[0] = load<u16>(signs), raw.high.words[1] = load<u16>(signs + 2);
#endif
    return raw;
}

DEVICE Run decode(const Raw& raw, int unit, int run) {
    const int i = (u32)unit % UNITS;
    const u32(&low)[4] = raw.low.words;
    // The unit's own indices, if they take one word, and if they take two.
    [[maybe_unused]] const u32 one = i & 2 ? (i & 1 ? low[3] : low[2]) : (i & 1 ? low[1] : low[0]);
    [[maybe_unused]] const u32 two[2] = {i & 1 ? low[2] : low[0], i & 1 ? low[3] : low[1]};
    float step = 0.125f;
    u32 units = raw.units, scale, eights[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        [[maybe_unused]] const int n = 2 * run + half;
        [[maybe_unused]] const u32 byte = (u8)(one >> 8 * n), pair = two[run] >> 16 * half;
#if FORMAT_IQ1_S
        eights[half] = entry(byte | raw.scales[0] >> 3 * n << 8) | (raw.scales[0] >> 15) * 0x88888888u;
        scale = raw.scales[0] >> 12 & 7;
#elif FORMAT_IQ1_M
        eights[half] = entry(byte | raw.units >> 4 * n << 8) | (raw.units >> 4 * n & 8) * 0x11111111u;
        const u32 four = (i < 4 ? raw.scales[0] : raw.scales[1]) >> i / 2 % 2 * 16;
        scale = (i & 1 ? four >> 6 : four) >> 3 * run & 7;
        // The block's half is in the top nibbles of its four scale words.
        const u32 nibbles = __byte_perm(raw.scales[0], raw.scales[1], 0x7531) & 0xf0f0f0f0u;
        units = __byte_perm(nibbles >> 4 | nibbles >> 8, 0, 0x4420);
#elif FORMAT_IQ2_XXS
        eights[half] = entry(two[0] >> 8 * n) | flags_of_seven(two[1] >> 7 * n), scale = two[1] >> 28;
#elif FORMAT_IQ2_XS
        eights[half] = entry(pair) | flags_of_seven(pair >> 9), scale = raw.scales[0] >> 4 * run & 15;
#elif FORMAT_IQ2_S
        eights[half] = entry(byte | raw.scales[1] >> 2 * n << 8) | flags(raw.scales[2] >> 8 * n);
        scale = raw.scales[0] >> 4 * run & 15;
#elif FORMAT_IQ3_XXS
        eights[half] = entry(pair) | entry(pair >> 8) << 4 | flags_of_seven(raw.scales[0] >> 7 * n);
        scale = raw.scales[0] >> 28, step = 0.25f;
#elif FORMAT_IQ3_S
        const u32 high = raw.scales[1] >> 2 * n;
        eights[half] = entry((u8)pair | high << 8) | entry((u8)(pair >> 8) | high >> 1 << 8) << 4;
        eights[half] |= flags(raw.high.words[run] >> 8 * half), scale = raw.scales[0] >> i % 2 * 4 & 15, step = 1.0f;
#endif
    }
    return {{{look_up(eights[0], 0), look_up(eights[0], 1), look_up(eights[1], 0), look_up(eights[1], 1)}},
            half_to_float(units) * step * (2 * scale + 1), 0.0f};
}
