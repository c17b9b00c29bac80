/* Products on tensor cores: one warp's panel times TILES times eight tokens, over a stretch of groups.
 * Lane 4g + t holds the sums of rows 4g..4g + 4 for tokens 2t and 2t + 1 of each tile. */
#pragma once

#include "backend/cuda/weights.cuh"

/* Integer sums that start from these bits are floats as they stand, which spares a slow conversion. */
constexpr int MAGIC_BITS = 0x4B400000;
constexpr float MAGIC = 0x1.8p23f;

typedef float lane_sums[4][2];

/* The tokens of a block: first..first + count, or the listed ones, whose inputs are rows list[i] / divisor. */
struct token_span {
    int first, count;
    const int *list;
    int divisor;

    DEVICE int output(int i) const { return list ? list[i] : first + i; }
    DEVICE int input(int i) const { return list ? list[min(i, count - 1)] / divisor : first + min(i, count - 1); }
};

DEVICE unsigned scale_place(int token, int cols) {
    return record_of(token, cols) + SCALES_AT + token % TILE_TOKENS * 4;
}

#define MMA_INT8(a_type, d, a, b0, b1, c)                                                                              \
    asm("mma.sync.aligned.m16n8k32.row.col.s32." a_type                                                                \
        ".s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%11,%12,%13};"                                            \
        : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])                                                               \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]))

DEVICE float scaled_dot(int dot, float scale) { return fmaf(__int_as_float(dot), scale, -MAGIC * scale); }

/* ---- q4, through shared memory ---- */

struct staged_panel {
    uint4 words[2][WARP]; /* [half of the group][word * 8 + (quad of rows ^ 2 * word)], which spreads the banks */
    uint2 scales[PANEL_ROWS / 4];
};

struct staged_tile {
    uint4 codes[WARP];
    float scales[TILE_TOKENS];
};

/* Where a lane finds its part of them. */
struct staged_places {
    unsigned words, scales, codes, input_scales;

    DEVICE staged_places(const staged_panel &w, const staged_tile &x) {
        int g = lane_number() / 4, t = lane_number() % 4;
        words = shared_address(&w.words[0][t * 8 + (g ^ 2 * t)]), scales = shared_address(&w.scales[g]);
        codes = shared_address(&x.codes[lane_number()]), input_scales = shared_address(&x.scales[2 * t]);
    }
};

/* A nibble at the top of a byte, with its first bit flipped, is 16 times the signed weight. */
DEVICE uint32_t top_nibbles(uint32_t x) {
    asm("lop3.b32 %0, %0, 0xF0F0F0F0, 0x80808080, 0x6A;" : "+r"(x));
    return x;
}

/* The sums are 16 times too large. */
template <int TILES> DEVICE void add_q4_group(lane_sums (&sums)[TILES], const staged_places &at, unsigned offset) {
    const int magic[] = {MAGIC_BITS, MAGIC_BITS, MAGIC_BITS, MAGIC_BITS};
    uint32_t a[2][2][4];
    EACH (half, 2) {
        uint4 words = load_shared<uint4>(at.words + offset + half * sizeof(uint4[WARP]));
        uint32_t rows[] = {words.x, words.y, words.z, words.w};
        EACH (i, 8) a[i / 4][half][i % 4] = top_nibbles(rows[i / 4 * 2 + i % 2] << (i % 4 < 2 ? 4 : 0));
    }
    uint2 packed = load_shared<uint2>(at.scales + offset);
    float2 low = __half22float2(*(const __half2 *)&packed.x), high = __half22float2(*(const __half2 *)&packed.y);
    float scales[] = {low.x, low.y, high.x, high.y};
    EACH (j, TILES) {
        uint4 codes = load_shared<uint4>(at.codes + offset + j * sizeof(staged_tile));
        float2 input = load_shared<float2>(at.input_scales + offset + j * sizeof(staged_tile));
        EACH (pair, 2) {
            int dots[4];
            MMA_INT8("s8", dots, a[pair][0], codes.x, codes.y, magic);
            MMA_INT8("s8", dots, a[pair][1], codes.z, codes.w, dots);
            EACH (i, 4) {
                float &sum = sums[j][2 * pair + i / 2][i % 2];
                sum = fmaf(scaled_dot(dots[i], i % 2 ? input.y : input.x), scales[2 * pair + i / 2], sum);
            }
        }
    }
}

/* ---- Any integer type ---- */

template <typename F, int TILES>
DEVICE void add_integers(lane_sums (&sums)[TILES], const matrix &m, int panel, const activations &in,
                         const token_span &tokens, int begin, int end) {
    int g = lane_number() / 4, t = lane_number() % 4;
    const int magic[] = {MAGIC_BITS, MAGIC_BITS, MAGIC_BITS, MAGIC_BITS};
    const uint8_t *start = block_at<F>(m, panel, begin * GROUP_COLS);
    prefetch_weights(start, (int)(block_at<F>(m, panel, end * GROUP_COLS + F::COLS - 1) - start));
    unsigned codes_at[TILES], scales_at[TILES][2];
    EACH (j, TILES) {
        int token = tokens.input(j * TILE_TOKENS + g);
        codes_at[j] = record_of(token, in.cols) + code_place(token, 8 * t);
        EACH (i, 2) scales_at[j][i] = scale_place(tokens.input(j * TILE_TOKENS + 2 * t + i), in.cols);
    }
    for (int group = begin; group < end; group++) {
        const uint8_t *records = (const uint8_t *)in.rounded + group * RECORD_BYTES;
        EACH (half, 2) {
            unsigned col = group * GROUP_COLS + 32 * half, within = col % F::COLS;
            const uint8_t *block = block_at<F>(m, panel, col);
            uint32_t a[2][4];
            EACH (i, 8) a[i / 4][i % 4] = F::codes({block, g, i / 4 * 2 + i % 2}, within + 8 * t + i % 4 / 2 * 4);
            EACH (part, (int)(32 / F::SPAN)) {
                scaling rows[4];
                EACH (row, 4) rows[row] = F::scales({block, g, row}, within + 16 * part);
                EACH (j, TILES) {
                    uint2 codes = ((const uint2 *)(records + codes_at[j]))[half];
                    if (F::SPAN == 16 && t / 2 != part) codes = {};
                    int dots[2][4];
                    EACH (pair, 2) MMA_INT8("u8", dots[pair], a[pair], codes.x, codes.y, magic);
                    EACH (i, 2) {
                        unsigned at = scales_at[j][i];
                        float2 both = ((const float2 *)(records + at + (SUMS_AT - SCALES_AT) + at % 32 * 3))[half];
                        float scale = *(const float *)(records + at), total = F::SPAN == 32 ? both.x + both.y
                                                                              : part        ? both.y
                                                                                            : both.x;
                        EACH (row, 4)
                            sums[j][row][i] = fmaf(-rows[row].offset, total,
                                                   fmaf(scaled_dot(dots[row / 2][row % 2 * 2 + i], scale),
                                                        rows[row].scale, sums[j][row][i]));
                    }
                }
            }
        }
    }
}

/* ---- Float types. Tensor cores take 11 bits of a float, so each goes in as a head and a tail. ---- */

DEVICE float head_of(float x) { return __uint_as_float(__float_as_uint(x) & 0xFFFFE000); }

DEVICE void mma_floats(float (&low)[2], float (&high)[2], const float (&a)[4], float b0, float b1) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(low[0]), "+f"(low[1]), "+f"(high[0]), "+f"(high[1])
        : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
          "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}

/* Sixteen columns, of which a lane has four of each of its rows, and of its token. */
template <bool TAILS> DEVICE void add_sixteen(lane_sums &sums, const float (&w)[4][4], float4 in) {
    lane_sums part = {}; /* tensor cores add without rounding to nearest, so their chains stay short */
    EACH (k, 2) {
        float b[] = {k ? in.z : in.x, k ? in.w : in.y};
        EACH (pair, 2) {
            float heads[4], tails[4];
            EACH (i, 4) {
                float weight = w[2 * pair + i % 2][2 * k + i / 2];
                heads[i] = TAILS ? head_of(weight) : weight, tails[i] = weight - heads[i];
            }
            if (TAILS) mma_floats(part[2 * pair], part[2 * pair + 1], tails, head_of(b[0]), head_of(b[1]));
            mma_floats(part[2 * pair], part[2 * pair + 1], heads, b[0] - head_of(b[0]), b[1] - head_of(b[1]));
            mma_floats(part[2 * pair], part[2 * pair + 1], heads, head_of(b[0]), head_of(b[1]));
        }
    }
    EACH (i, 8) sums[i / 2][i % 2] += part[i / 2][i % 2];
}

DEVICE int lane_row(const matrix &m, int panel, int r) {
    return min(panel * PANEL_ROWS + lane_number() / 4 * 4 + r, m.rows - 1);
}

DEVICE void add_floats(lane_sums &sums, const matrix &m, int panel, const float *x, int begin, int end) {
#pragma unroll 1
    for (int col = begin * GROUP_COLS + lane_number() % 4 * 4; col < end * GROUP_COLS; col += 16) {
        float w[4][4];
        EACH (i, 16)
            w[i / 4][i % 4] = col + i % 4 < m.cols ? float_weight(m, lane_row(m, panel, i / 4), col + i % 4) : 0;
        auto value = [&](int i) { return col + i < m.cols ? x[col + i] : 0; };
        add_sixteen<true>(sums, w, {value(0), value(1), value(2), value(3)});
    }
}

DEVICE void add_usual_floats(lane_sums &sums, const matrix &m, int panel, const float *x, int begin, int end) {
    const uint16_t *rows[4];
    EACH (r, 4) rows[r] = (const uint16_t *)m.data + (size_t)lane_row(m, panel, r) * m.cols;
#pragma unroll 1
    for (int col = begin * GROUP_COLS + lane_number() % 4 * 8; col < end * GROUP_COLS; col += 32) {
        uint4 packed[4];
        EACH (r, 4) packed[r] = *(const uint4 *)(rows[r] + col);
        float4 in[] = {*(const float4 *)(x + col), *(const float4 *)(x + col + 4)};
        float eights[4][8];
        EACH (r, 4) widen_eight(eights[r], m.type, packed[r]);
        EACH (half, 2) {
            float w[4][4];
            EACH (i, 16) w[i / 4][i % 4] = eights[i / 4][4 * half + i % 4];
            add_sixteen<false>(sums, w, in[half]);
        }
    }
}
