/* Reading weights of any type where they lie. quant/weights.h has the panels, and quant/gguf_blocks.c the layouts. */
#pragma once

#include "backend/cuda/device.cuh"

/* One row of a panel's block. Loads take four rows at once, so a thread that reads them all pays for one. */
struct block_row {
    const uint8_t *block;
    int quad, row; /* it is row 4 * quad + row */

    DEVICE uint32_t word(int at) const {
        uint4 x = ((const uint4 *)(block + at * PANEL_ROWS))[quad];
        return row == 0 ? x.x : row == 1 ? x.y : row == 2 ? x.z : x.w;
    }
    DEVICE uint32_t bits16(int at) const {
        uint2 x = ((const uint2 *)(block + at * PANEL_ROWS))[quad];
        return (row < 2 ? x.x : x.y) >> row % 2 * 16 & 0xFFFF;
    }
    DEVICE float half(int at) const { return __half2float(__ushort_as_half(bits16(at))); }
    DEVICE uint32_t byte(int at, unsigned i) const { return word(at + i / 4 * 4) >> i % 4 * 8 & 255; }
    /* Items i..i + 4 of numbers that are dealt out over `run` bytes, one to a byte. */
    DEVICE uint32_t dealt(int at, unsigned bits, unsigned run, unsigned i) const {
        unsigned layer = i / run, layers = 8 / bits;
        return word(at + layer / layers * run + i % run) >> layer % layers * bits & 0x01010101 * ((1 << bits) - 1);
    }
};

/* A weight is scale * code - offset. */
struct scaling {
    float scale, offset;
};

DEVICE scaling centred(float scale, float zero) { return {scale, scale * zero}; }

DEVICE uint32_t look_up(uint4 table, uint32_t indices) {
    uint32_t picks = __byte_perm(indices | indices >> 4, 0, 0x4420);
    return __byte_perm(__byte_perm(table.x, table.y, picks & 0x7777), __byte_perm(table.z, table.w, picks & 0x7777),
                       0x3210 | (picks & 0x8888) >> 1);
}

DEVICE uint32_t iq4_look_up(uint32_t indices) {
    return look_up({0x3F2D1801, 0x766A5D4F, 0xA6998D81, 0xF1D9C5B5}, indices);
}
DEVICE uint32_t five_bits(block_row b, int at, unsigned i) {
    return b.dealt(at + 4, 4, 16, i) | ((b.word(at) >> i & 15) * 0x00204081 & 0x01010101) << 4;
}

DEVICE scaling k_scaling(block_row b, unsigned i) {
    float factors[2];
    EACH (k, 2) {
        uint32_t own = b.byte(4 + 4 * k, i % 4), shared = b.byte(12, i % 4) >> 4 * k & 15;
        factors[k] = b.half(2 * k) * (float)(i < 4 ? own & 63 : shared | own >> 6 << 4);
    }
    return {factors[0], factors[1]};
}

DEVICE int sub_scale(uint32_t low, uint32_t high) { return (int)((low & 15) | (high & 3) << 4) - 32; }

/* X(type, columns and bytes of a block, columns that share a scale, codes of columns i..i + 4, scaling of column i) */
/* clang-format off */
#define EACH_INTEGER_TYPE(X) \
    X(Q4, 64, 34, 32, b.dealt(0, 4, 4, i), centred(b.half(32), 8)) \
    X(Q8, 64, 66, 32, b.word(i), centred(b.half(64), 128)) \
    X(Q4_0, 32, 18, 32, b.dealt(2, 4, 16, i), centred(b.half(0), 8)) \
    X(Q4_1, 32, 20, 32, b.dealt(4, 4, 16, i), (scaling{b.half(0), -b.half(2)})) \
    X(Q5_0, 32, 22, 32, five_bits(b, 2, i), centred(b.half(0), 16)) \
    X(Q5_1, 32, 24, 32, five_bits(b, 4, i), (scaling{b.half(0), -b.half(2)})) \
    X(Q8_0, 32, 34, 32, b.word(2 + i) ^ 0x80808080, centred(b.half(0), 128)) \
    X(IQ4_NL, 32, 18, 32, iq4_look_up(b.dealt(2, 4, 16, i)), centred(b.half(0), 128)) \
    X(MXFP4, 32, 17, 32, look_up({0x0F0E0D0C, 0x18141210, 0x090A0B0C, 0x00040608}, b.dealt(1, 4, 16, i)), \
      centred(ldexpf(0.5f, (int)b.block[4 * b.quad + b.row] - 127), 12)) \
    X(Q2_K, 256, 84, 16, b.dealt(16, 2, 32, i), \
      (scaling{b.half(80) * (b.byte(0, i / 16) & 15), b.half(82) * (b.byte(0, i / 16) >> 4)})) \
    X(Q3_K, 256, 110, 16, b.dealt(32, 2, 32, i) | b.dealt(0, 1, 32, i) << 2, \
      centred(b.half(108) * sub_scale(b.byte(96, i / 16 % 8) >> i / 128 * 4, b.byte(104, i / 16 % 4) >> i / 64 * 2), 4)) \
    X(Q4_K, 256, 144, 32, b.dealt(16, 4, 32, i), k_scaling(b, i / 32)) \
    X(Q5_K, 256, 176, 32, b.dealt(48, 4, 32, i) | b.dealt(16, 1, 32, i) << 4, k_scaling(b, i / 32)) \
    X(Q6_K, 256, 210, 16, b.dealt(0, 4, 64, i) | b.dealt(128, 2, 32, i) << 4, \
      centred(b.half(208) * (int8_t)b.byte(192, i / 16), 32)) \
    X(IQ4_XS, 256, 136, 32, iq4_look_up(b.dealt(8, 4, 16, i)), \
      centred(b.half(0) * sub_scale(b.word(4) >> i / 32 * 4, b.bits16(2) >> i / 32 * 2), 128))
/* clang-format on */

template <weight_type> struct format;
#define DEFINE_FORMAT(TYPE, cols, bytes, span, codes_at, scaling_at)                                                   \
    template <> struct format<WEIGHT_##TYPE> {                                                                         \
        static constexpr unsigned COLS = cols, BYTES = bytes * PANEL_ROWS, SPAN = span;                                \
        static DEVICE uint32_t codes(block_row b, unsigned i) { return codes_at; }                                     \
        static DEVICE scaling scales(block_row b, unsigned i) { return scaling_at; }                                   \
    };
EACH_INTEGER_TYPE(DEFINE_FORMAT)

__host__ DEVICE bool is_float(weight_type type) { return type <= WEIGHT_F8; }
__host__ DEVICE int groups_in(int cols) { return CEIL_DIV(cols, GROUP_COLS); }

template <typename F> DEVICE const uint8_t *block_at(const matrix &m, int panel, unsigned col) {
    return (const uint8_t *)m.data +
           ((size_t)panel * (groups_in(m.cols) * GROUP_COLS / F::COLS) + col / F::COLS) * F::BYTES;
}

DEVICE float float_weight(const matrix &m, int row, int col) {
    size_t at = (size_t)row * m.cols + col;
    if (m.type == WEIGHT_F32) return ((const float *)m.data)[at];
    if (m.type == WEIGHT_F16) return __half2float(((const __half *)m.data)[at]);
    if (m.type == WEIGHT_BF16) return __uint_as_float((uint32_t)((const uint16_t *)m.data)[at] << 16);
    unsigned byte = ((const uint8_t *)m.data)[at];
    return __half2float(__ushort_as_half((byte & 0x80) << 8 | (byte & 0x7F) << 7)) * 256 *
           row_in(m.block_scales, row / FP8_BLOCK, CEIL_DIV(m.cols, FP8_BLOCK))[col / FP8_BLOCK];
}

/* ---- Rounded inputs. Eight tokens share a record for each group: their codes, scales, and sums of 16 values. ---- */

enum { TILE_TOKENS = 8, SCALES_AT = 512, SUMS_AT = 576, RECORD_BYTES = 768 };

DEVICE unsigned record_of(int token, int cols) { return token / TILE_TOKENS * groups_in(cols) * RECORD_BYTES; }
/* A thread of a tensor-core product takes columns 8t..8t + 8 of both halves of a group, which so lie together. */
DEVICE unsigned code_place(int token, int col) {
    return token % TILE_TOKENS * GROUP_COLS + col % 32 / 8 * 16 + col / 32 * 8 + col % 8;
}

/* A lane has values 2 * lane and the next of a group. */
DEVICE float2 hadamard(float2 x) {
    x = {x.x + x.y, x.x - x.y};
    UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
        float sign = lane_number() & distance ? -1 : 1;
        x = {fmaf(x.x, sign, __shfl_xor_sync(ALL_LANES, x.x, distance)),
             fmaf(x.y, sign, __shfl_xor_sync(ALL_LANES, x.y, distance))};
    }
    return {x.x * 0.125f, x.y * 0.125f};
}

DEVICE float2 rotate(float2 x, float2 channel_scales) {
    return hadamard({x.x * channel_scales.x, x.y * channel_scales.y});
}

/* Zero past the end. It has no branches, so that the loads of several calls overlap. */
DEVICE float2 pair_at(const float *x, int col, int cols) {
    return {col < cols ? x[col] : 0, col + 1 < cols ? x[col + 1] : 0};
}

DEVICE void round_group(const activations &out, int token, int group, float2 x) {
    int lane = lane_number();
    /* Two spare bits make the scale times the products' magic number exact. */
    unsigned magnitude =
        max(__float_as_uint(fabsf(x.x)), __float_as_uint(fabsf(x.y))); /* as bits, NaN is the largest */
    float largest = __uint_as_float(__reduce_max_sync(ALL_LANES, max(magnitude, __float_as_uint(0x1p-60f))));
    float scale = __uint_as_float(__float_as_uint(largest / 127) & ~3u), inverse = 127 / largest;

    char2 codes = {(signed char)__float2int_rn(x.x * inverse), (signed char)__float2int_rn(x.y * inverse)};
    float sum = warp_sum<8>(codes.x + codes.y) * scale;
    uint8_t *record = (uint8_t *)out.rounded + record_of(token, out.cols) + group * RECORD_BYTES;
    *(char2 *)(record + code_place(token, 2 * lane)) = codes;
    if (lane % 8 == 0) ((float *)(record + SUMS_AT))[token % TILE_TOKENS * 4 + lane / 8] = sum;
    if (lane == 0) ((float *)(record + SCALES_AT))[token % TILE_TOKENS] = scale;
}
