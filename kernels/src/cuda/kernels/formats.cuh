// Reads weights of one format. FORMAT is its name, and FORMAT_<name> is 1.
//
// On the device a matrix is two planes. Each block's `body` is a multiple of 16 bytes, so that it is read with the
// widest loads, and its `rest` holds the bytes left over. Floats count as blocks of 32.
//
// A thread reads a unit: two runs of sixteen weights that share their bytes. `fetch` only loads, so that a caller can
// have several units in flight before it decodes the first.
#pragma once
#include "basics.cuh"

struct BlockFormat {
    int weights, bytes;
    // The consecutive weights that share a scale, and what every code is less.
    int scale_weights, centre;
    bool has_min;
};

// Each line here is a module.
constexpr BlockFormat F32 = {32, 128, 32};
constexpr BlockFormat F16 = {32, 64, 32};
constexpr BlockFormat BF16 = {32, 64, 32};
constexpr BlockFormat Q8_0 = {32, 34, 32};
constexpr BlockFormat Q4_0 = {32, 18, 32, 8};
constexpr BlockFormat Q4_1 = {32, 20, 32, 0, true};
constexpr BlockFormat Q5_0 = {32, 22, 32, 16};
constexpr BlockFormat Q5_1 = {32, 24, 32, 0, true};
constexpr BlockFormat Q2_K = {256, 84, 16, 0, true};
constexpr BlockFormat Q3_K = {256, 110, 16, 4};
constexpr BlockFormat Q4_K = {256, 144, 32, 0, true};
constexpr BlockFormat Q5_K = {256, 176, 32, 0, true};
constexpr BlockFormat Q6_K = {256, 210, 16, 32};
constexpr BlockFormat IQ4_NL = {32, 18, 32};
constexpr BlockFormat IQ4_XS = {256, 136, 32};
constexpr BlockFormat MXFP4 = {32, 17, 32};
constexpr BlockFormat NVFP4 = {64, 36, 16};
constexpr BlockFormat IQ1_S = {256, 50, 32};
constexpr BlockFormat IQ1_M = {256, 56, 16};
constexpr BlockFormat IQ2_XXS = {256, 66, 32};
constexpr BlockFormat IQ2_XS = {256, 74, 16};
constexpr BlockFormat IQ2_S = {256, 82, 16};
constexpr BlockFormat IQ3_XXS = {256, 98, 32};
constexpr BlockFormat IQ3_S = {256, 110, 32};

constexpr int BLOCK_WEIGHTS = FORMAT.weights, REST_BYTES = FORMAT.bytes % 16, BODY_BYTES = FORMAT.bytes - REST_BYTES;
constexpr int SCALE_WEIGHTS = FORMAT.scale_weights, CENTRE = FORMAT.centre;
constexpr bool HAS_MIN = FORMAT.has_min;
constexpr int UNITS = BLOCK_WEIGHTS / 32;

struct Planes {
    const u8* body;
    const u8* rest;

    DEVICE Planes from_block(i64 block) const { return {body + block * BODY_BYTES, rest + block * REST_BYTES}; }
};

// The first weight of one of a unit's runs.
DEVICE int run_start(int unit, int run) {
#if FORMAT_Q4_K || FORMAT_Q5_K
    return unit / 2 * 64 + unit % 2 * 16 + run * 32;
#elif FORMAT_Q2_K || FORMAT_Q3_K || FORMAT_Q6_K
    return unit / 4 * 128 + unit % 4 * 16 + run * 64;
#else
    return unit * 32 + run * 16;
#endif
}

#if FORMAT_F32 || FORMAT_F16 || FORMAT_BF16
#define FLOATS 1

constexpr int QUAD_WEIGHTS = 32 * 16 / BODY_BYTES;

DEVICE float weight_of(const Quad& quad, int index) {
#if FORMAT_F32
    return __uint_as_float(quad.words[index]);
#elif FORMAT_F16
    return half_to_float(quad.words[index / 2] >> index % 2 * 16);
#else
    return __uint_as_float(quad.words[index / 2] >> index % 2 * 16 << 16);
#endif
}

struct Raw {
    Quad quads[BODY_BYTES / 16];
};

DEVICE Raw fetch(Planes row, int unit) {
    Raw raw;
#pragma unroll
    for (int i = 0; i < BODY_BYTES / 16; i++) raw.quads[i] = load_quad(row.from_block(unit).body + 16 * i);
    return raw;
}

DEVICE void dequantize(const Raw& raw, int, int run, float (&out)[16]) {
#pragma unroll
    for (int i = 0; i < 16; i++) out[i] = weight_of(raw.quads[(16 * run + i) / QUAD_WEIGHTS], i % QUAD_WEIGHTS);
}

#else
#define FLOATS 0

// Each format fills only what it needs.
struct Raw {
    Quad low, high, head;
    u32 units, scales[3];
};

// A weight is scale * (code - CENTRE) - min, where codes are signed bytes. No scale has over 19 significant bits.
struct Run {
    Quad codes;
    float scale, min;
};

// From every byte, `width` bits that start at bit `from`, moved to bit `to`.
DEVICE Quad bits(Quad bytes, int from, int width, int to = 0) {
#pragma unroll
    for (int i = 0; i < 4; i++) bytes.words[i] = (bytes.words[i] >> from & 0x01010101u * ((1 << width) - 1)) << to;
    return bytes;
}

DEVICE Quad operator|(Quad a, Quad b) {
#pragma unroll
    for (int i = 0; i < 4; i++) a.words[i] |= b.words[i];
    return a;
}

// The lowest sixteen bits, as bit 4 of sixteen bytes.
DEVICE Quad fifth_bits(u32 packed) {
    Quad spread;
#pragma unroll
    for (int i = 0; i < 4; i++) spread.words[i] = (packed >> 4 * i & 15) * 0x02040810u & 0x10101010u;
    return spread;
}

DEVICE u32 word(int a, int b, int c, int d) { return (u8)a | (u8)b << 8 | (u8)c << 16 | (u32)(u8)d << 24; }

// The levels of a word's low or high nibbles. A byte permutation looks four up at once among eight levels.
DEVICE u32 look_up(u32 bytes, int high) {
#ifdef CODEBOOK
    const u32 levels[4] = {LEVELS};
#elif FORMAT_MXFP4 || FORMAT_NVFP4
    const u32 levels[4] = {word(0, 1, 2, 3), word(4, 6, 8, 12), word(0, -1, -2, -3), word(-4, -6, -8, -12)};
#else
    const u32 levels[4] = {word(-127, -104, -83, -65), word(-49, -35, -22, -10), word(1, 13, 25, 38),
                           word(53, 69, 89, 113)};
#endif
    u32 pairs[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        u32 nibbles = bytes >> 16 * half;
        u32 lower = __byte_perm(levels[0], levels[1], nibbles & 0x7777);
        u32 upper = __byte_perm(levels[2], levels[3], nibbles & 0x7777);
        pairs[half] = __byte_perm(lower, upper, 0x3210 | (nibbles & 0x8888) >> 1);
    }
    return __byte_perm(pairs[0], pairs[1], high ? 0x7531 : 0x6420);
}

DEVICE Quad look_up(Quad bytes, int high) {
#pragma unroll
    for (int i = 0; i < 4; i++) bytes.words[i] = look_up(bytes.words[i], high);
    return bytes;
}

#ifdef CODEBOOK
#include "codebooks.cuh"
#else
DEVICE Raw fetch(Planes row, int unit) {
    const Planes block = row.from_block((u32)unit / UNITS);
    [[maybe_unused]] const u8 *body = block.body, *rest = block.rest;
    const int i = (u32)unit % UNITS;
    Raw raw = {};
#if FORMAT_Q8_0
    raw.low = load_quad(body), raw.high = load_quad(body + 16), raw.units = load<u16>(rest);
#elif FORMAT_Q4_0 || FORMAT_IQ4_NL
    raw.low = load_quad(body), raw.units = load<u16>(rest);
#elif FORMAT_Q4_1
    raw.low = load_quad(body), raw.units = load<u32>(rest);
#elif FORMAT_Q5_0
    raw.low = load_quad(body), raw.units = load<u16>(rest);
    raw.scales[0] = load<u16>(rest + 2), raw.scales[1] = load<u16>(rest + 4);
#elif FORMAT_Q5_1 || FORMAT_IQ4_XS
    uint2 both = load<uint2>(rest);
    raw.low = load_quad(body + 16 * i), raw.units = both.x, raw.scales[0] = both.y;
#elif FORMAT_MXFP4
    raw.low = load_quad(body), raw.units = load<u8>(rest);
#elif FORMAT_NVFP4
    raw.low = load_quad(body + 16 * i), raw.units = load<u16>(rest + 2 * i);
#elif FORMAT_Q4_K
    raw.head = load_quad(body), raw.low = load_quad(body + 16 + 16 * i);
#elif FORMAT_Q5_K
    raw.head = load_quad(body), raw.high = load_quad(body + 16 + i % 2 * 16), raw.low = load_quad(body + 48 + 16 * i);
#elif FORMAT_Q2_K
    uint2 scales = load<uint2>(body + i / 4 * 8);
    raw.low = load_quad(body + 16 + i / 4 * 32 + i % 2 * 16), raw.units = load<u32>(rest);
    raw.scales[0] = scales.x, raw.scales[1] = scales.y;
#elif FORMAT_Q3_K
    raw.high = load_quad(body + i % 2 * 16), raw.low = load_quad(body + 32 + i / 4 * 32 + i % 2 * 16);
    raw.units = load<u16>(rest + 12);
#pragma unroll
    for (int part = 0; part < 3; part++) raw.scales[part] = load<u8>(rest + 4 * part + i % 4);
#elif FORMAT_Q6_K
    uint2 scales = load<uint2>(body + 192 + i / 4 * 8);
    raw.low = load_quad(body + 16 * i), raw.high = load_quad(body + 128 + i / 4 * 32 + i % 2 * 16);
    raw.units = load<u16>(rest), raw.scales[0] = scales.x, raw.scales[1] = scales.y;
#else
#error "a block format needs a case in fetch and in decode"
#endif
    return raw;
}

DEVICE Run decode(const Raw& raw, int unit, int run) {
    [[maybe_unused]] const int i = (u32)unit % UNITS;
    [[maybe_unused]] const Quad nibbles = bits(raw.low, 4 * run, 4);
    [[maybe_unused]] const float first = half_to_float(raw.units), second = half_to_float(raw.units >> 16);
#if FORMAT_Q8_0
    return {run ? raw.high : raw.low, first, 0.0f};
#elif FORMAT_Q4_0
    return {nibbles, first, 0.0f};
#elif FORMAT_Q4_1
    return {nibbles, first, -second};
#elif FORMAT_Q5_0
    return {nibbles | fifth_bits(raw.scales[run]), first, 0.0f};
#elif FORMAT_Q5_1
    return {nibbles | fifth_bits(raw.scales[0] >> 16 * run), first, -second};
#elif FORMAT_IQ4_NL
    return {look_up(raw.low, run), first, 0.0f};
#elif FORMAT_IQ4_XS
    int scale = (raw.scales[0] >> 4 * i & 15) | (raw.units >> (16 + 2 * i) & 3) << 4;
    return {look_up(raw.low, run), first * (scale - 32), 0.0f};
#elif FORMAT_MXFP4
    // Two to the power of the byte less 128, of which the first two are subnormal.
    return {look_up(raw.low, run), __uint_as_float(raw.units < 2 ? 0x00200000u << raw.units : (raw.units - 1) << 23),
            0.0f};
#elif FORMAT_NVFP4
    // A scale is a float of four and three bits, whose NaN counts as zero.
    const u32 a = raw.low.words[2 * run], b = raw.low.words[2 * run + 1], scale = (u8)(raw.units >> 8 * run);
    return {{{look_up(a, 0), look_up(b, 0), look_up(a, 1), look_up(b, 1)}},
            scale == 0x7f ? 0.0f : 128.0f * half_to_float((scale & 0x7f) << 7), 0.0f};
#elif FORMAT_Q4_K || FORMAT_Q5_K
    // Both runs' six-bit scales and mins are found at once, a byte each.
    const int shift = i / 2 % 2 * 16;
    const u32 a = raw.head.words[1] >> shift, b = raw.head.words[2] >> shift, c = raw.head.words[3] >> shift;
    const u32 scales = i < 4 ? a & 0x3f3f : (c & 0x0f0f) | (a >> 2 & 0x3030);
    const u32 mins = i < 4 ? b & 0x3f3f : (c >> 4 & 0x0f0f) | (b >> 2 & 0x3030);
    const Quad codes = BODY_BYTES == 144 ? nibbles : nibbles | bits(raw.high, i / 2 * 2 + run, 1, 4);
    return {codes, half_to_float(raw.head.words[0]) * byte_to_float(scales, run),
            half_to_float(raw.head.words[0] >> 16) * byte_to_float(mins, run)};
#elif FORMAT_Q2_K
    const u32 both = raw.scales[run] >> i % 4 * 8;
    return {bits(raw.low, i / 2 % 2 * 2 + 4 * run, 2), first * (both & 15), second * (both >> 4 & 15)};
#elif FORMAT_Q3_K
    const int scale = (raw.scales[run] >> i / 4 * 4 & 15) | (raw.scales[2] >> (i / 4 * 4 + 2 * run) & 3) << 4;
    const Quad low = bits(raw.low, i / 2 % 2 * 2 + 4 * run, 2);
    return {low | bits(raw.high, i / 4 * 4 + i / 2 % 2 + 2 * run, 1, 2), first * (scale - 32), 0.0f};
#elif FORMAT_Q6_K
    const Quad codes = nibbles | bits(raw.high, i / 2 % 2 * 2 + 4 * run, 2, 4);
    return {codes, first * byte_to_float(raw.scales[run], i % 4), 0.0f};
#endif
}
#endif

DEVICE void dequantize(const Raw& raw, int unit, int run, float (&out)[16]) {
    const Run weights = decode(raw, unit, run);
#pragma unroll
    for (int i = 0; i < 16; i++) {
        out[i] = weights.scale * (byte_to_float(weights.codes.words[i / 4], i % 4) - CENTRE) - weights.min;
    }
}

#endif
