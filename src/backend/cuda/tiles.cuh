/* Products on tensor cores. A warp multiplies one panel by TILES times eight tokens.
 *
 * Every row's sum is cut into SEGMENTS stretches of groups, which start from zero and are added in order. For a few
 * tokens each stretch has a warp of its own, and for many one warp takes them in turn: the bits are the same.
 * Lane 4g + t holds the sums of rows 4g..4g + 4 for tokens 2t and 2t + 1 of each tile. */
#pragma once

#include "backend/cuda/weights.cuh"

enum { SEGMENTS = 8 };
enum { Q4_TYPE = 1, FLOAT_TYPES = 2, OTHER_TYPES = 4, ANY_TYPE = 7 }; /* what a kernel has code for */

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

/* Where a lane finds its part of the first group's records. Tiles past the last repeat it. */
template <int TILES> struct input_places {
    const uint8_t *rounded;
    unsigned codes[TILES], scales[TILES], second_scale;

    DEVICE input_places(const activations &in, const token_span &tokens) : rounded((const uint8_t *)in.rounded) {
        int g = lane_number() / 4, t = lane_number() % 4;
        auto scale_of = [&](int token) { return record_of(token, in.cols) + SCALES_AT + token % TILE_TOKENS * 4; };
        EACH (j, TILES) {
            int first = tokens.first + min(j, (tokens.count - 1) / TILE_TOKENS) * TILE_TOKENS;
            int token = TILES == 1 ? tokens.input(g) : first + g;
            codes[j] = record_of(token, in.cols) + code_place(token, 8 * t);
            scales[j] = scale_of(TILES == 1 ? tokens.input(2 * t) : first + 2 * t);
        }
        second_scale = scale_of(tokens.input(2 * t + 1));
    }
    DEVICE const uint8_t *at(int group, unsigned place) const { return rounded + (group * RECORD_BYTES + place); }
    DEVICE uint4 load_codes(int group, int j) const { return *(const uint4 *)at(group, codes[j]); }
    DEVICE float2 load_scales(int group, int j) const {
        if (TILES > 1) return *(const float2 *)at(group, scales[j]);
        return {*(const float *)at(group, scales[j]), *(const float *)at(group, second_scale)};
    }
    DEVICE float load_sum(int group, int j, int token, int col, int span) const {
        unsigned scale = TILES == 1 && token ? second_scale : scales[j] + 4 * token;
        const float *sums =
            (const float *)at(group, scale - scale % 32 - SCALES_AT + SUMS_AT + scale % 32 * 4) + col / 16;
        return span == 16 ? sums[0] : sums[0] + sums[1];
    }
};

#define MMA_INT8(a_type, d, a, b0, b1)                                                                                 \
    asm("mma.sync.aligned.m16n8k32.row.col.s32." a_type                                                                \
        ".s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                                \
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                                                               \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

/* ---- q4 ---- */

template <int TILES> struct q4_group {
    uint4 words[2];
    uint2 scales;
    uint4 codes[TILES];
    float2 input_scales[TILES];

    DEVICE void load(const uint8_t *panel, const input_places<TILES> &x, int group) {
        const uint8_t *block = panel + group * format<WEIGHT_Q4>::BYTES;
        int g = lane_number() / 4, t = lane_number() % 4;
        EACH (half, 2) words[half] = __ldcg((const uint4 *)block + half * WARP + t * 8 + g);
        scales = __ldcg((const uint2 *)(block + 32 * PANEL_ROWS) + g);
        EACH (j, TILES) codes[j] = x.load_codes(group, j), input_scales[j] = x.load_scales(group, j);
    }

    /* A nibble at the top of a byte, with its first bit flipped, is 16 times the signed weight. */
    DEVICE void add_to(lane_sums (&sums)[TILES]) const {
        EACH (pair, 2) {
            uint32_t a[2][4], both = pair ? scales.y : scales.x;
            EACH (half, 2) {
                uint32_t rows[] = {pair ? words[half].z : words[half].x, pair ? words[half].w : words[half].y};
                EACH (i, 4) a[half][i] = ((i < 2 ? rows[i] << 4 : rows[i - 2]) & 0xF0F0F0F0) ^ 0x80808080;
            }
            float2 scale = __half22float2(*(const __half2 *)&both);
            EACH (j, TILES) {
                int dots[4] = {MAGIC_BITS, MAGIC_BITS, MAGIC_BITS, MAGIC_BITS};
                MMA_INT8("s8", dots, a[0], codes[j].x, codes[j].y);
                MMA_INT8("s8", dots, a[1], codes[j].z, codes[j].w);
                EACH (i, 4) {
                    float input = i % 2 ? input_scales[j].y : input_scales[j].x,
                          &sum = sums[j][2 * pair + i / 2][i % 2];
                    sum = fmaf(fmaf(__int_as_float(dots[i]), input, -MAGIC * input), (i / 2 ? scale.y : scale.x) / 16,
                               sum);
                }
            }
        }
    }
};

DEVICE int segment_start(int groups, int segment) { return groups * segment / SEGMENTS; }

template <int TILES> DEVICE void close_segment(lane_sums (&totals)[TILES], lane_sums (&sums)[TILES]) {
    EACH (j, TILES)
        EACH (i, 8) totals[j][i / 2][i % 2] += sums[j][i / 2][i % 2], sums[j][i / 2][i % 2] = 0;
}

/* Keeps a few groups on their way from memory. */
template <int TILES>
DEVICE void q4_segment(lane_sums (&sums)[TILES], const uint8_t *panel, const input_places<TILES> &x, int begin,
                       int end) {
    constexpr int AHEAD = TILES == 1 ? 4 : 2;
    q4_group<TILES> ring[AHEAD];
    EACH (i, AHEAD)
        if (begin + i < end) ring[i].load(panel, x, begin + i);
    for (int group = begin; group < end; group += AHEAD) {
        EACH (i, AHEAD) {
            if (group + i < end) ring[i].add_to(sums);
            if (group + i + AHEAD < end) ring[i].load(panel, x, group + i + AHEAD);
        }
    }
}

/* ---- Any integer type ---- */

template <typename F, int TILES>
DEVICE void integer_segment(lane_sums (&sums)[TILES], const matrix &m, int panel, const input_places<TILES> &x,
                            int begin, int end) {
    int g = lane_number() / 4, t = lane_number() % 4;
    const uint8_t *start = block_at<F>(m, panel, begin * GROUP_COLS);
    prefetch(start, (int)(block_at<F>(m, panel, end * GROUP_COLS + F::COLS - 1) - start));
    for (int group = begin; group < end; group++) {
        EACH (half, 2) {
            unsigned col = group * GROUP_COLS + 32 * half, within = col % F::COLS;
            const uint8_t *block = block_at<F>(m, panel, col);
            uint32_t a[2][4];
            EACH (i, 8) a[i / 4][i % 4] = F::codes({block, g, i / 4 * 2 + i % 2}, within + 8 * t + i % 4 / 2 * 4);
            EACH (part, (int)(32 / F::SPAN)) {
                scaling rows[4];
                EACH (row, 4) rows[row] = F::scales({block, g, row}, within + 16 * part);
                EACH (j, TILES) {
                    uint4 codes = F::SPAN == 32 || t / 2 == part ? x.load_codes(group, j) : uint4{};
                    float2 scales = x.load_scales(group, j);
                    EACH (pair, 2) {
                        int dots[4] = {MAGIC_BITS, MAGIC_BITS, MAGIC_BITS, MAGIC_BITS};
                        MMA_INT8("u8", dots, a[pair], half ? codes.z : codes.x, half ? codes.w : codes.y);
                        EACH (i, 4) {
                            float input = i % 2 ? scales.y : scales.x, &sum = sums[j][2 * pair + i / 2][i % 2];
                            scaling w = rows[2 * pair + i / 2];
                            sum = fmaf(fmaf(__int_as_float(dots[i]), input, -MAGIC * input), w.scale, sum);
                            sum = fmaf(-w.offset, x.load_sum(group, j, i % 2, 32 * half + 16 * part, F::SPAN), sum);
                        }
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

/* The usual case has loads of its own: BF16 in whole groups. Such weights have no tail. */
template <bool USUAL>
DEVICE void float_segment(lane_sums &sums, const matrix &m, int panel, const float *x, int begin, int end) {
    constexpr int STEPS = USUAL ? 4 : 1;
    int g = lane_number() / 4, t = lane_number() % 4;
    for (int first = begin * GROUP_COLS + 4 * t; first < end * GROUP_COLS; first += 16 * STEPS) {
        uint2 packed[STEPS][4];
        float w[4][4];
        float4 in[STEPS];
        EACH (step, STEPS) {
            int col = first + 16 * step;
            EACH (r, 4) {
                int row = min(panel * PANEL_ROWS + 4 * g + r, m.rows - 1);
                if (USUAL) packed[step][r] = *(const uint2 *)((const uint16_t *)m.data + (size_t)row * m.cols + col);
                else
                    EACH (i, 4) w[r][i] = col + i < m.cols ? float_weight(m, row, col + i) : 0;
            }
            auto value = [&](int i) { return col + i < m.cols ? x[col + i] : 0; };
            in[step] = USUAL ? *(const float4 *)(x + col) : float4{value(0), value(1), value(2), value(3)};
        }
        lane_sums part = {}; /* tensor cores add without rounding to nearest, so their chains stay short */
        EACH (k, 2 * STEPS) {
            float b[] = {k % 2 ? in[k / 2].z : in[k / 2].x, k % 2 ? in[k / 2].w : in[k / 2].y};
            EACH (pair, 2) {
                float heads[4], tails[4];
                EACH (i, 4) {
                    int r = 2 * pair + i % 2;
                    uint32_t two = USUAL ? (k % 2 ? packed[k / 2][r].y : packed[k / 2][r].x) : 0;
                    float weight =
                        USUAL ? __uint_as_float(i / 2 ? two & 0xFFFF0000 : two << 16) : w[r][k % 2 * 2 + i / 2];
                    heads[i] = head_of(weight), tails[i] = weight - heads[i];
                }
                if (!USUAL) mma_floats(part[2 * pair], part[2 * pair + 1], tails, head_of(b[0]), head_of(b[1]));
                mma_floats(part[2 * pair], part[2 * pair + 1], heads, b[0] - head_of(b[0]), b[1] - head_of(b[1]));
                mma_floats(part[2 * pair], part[2 * pair + 1], heads, head_of(b[0]), head_of(b[1]));
            }
        }
        EACH (i, 8) sums[i / 2][i % 2] += part[i / 2][i % 2];
    }
}

/* ---- A block's share of a product ---- */

template <int TILES, int TYPES>
DEVICE void add_segment(lane_sums (&sums)[TILES], const matrix &m, int panel, const activations &in,
                        const token_span &tokens, int segment) {
    int begin = segment_start(groups_in(m.cols), segment), end = segment_start(groups_in(m.cols), segment + 1);
    if constexpr (TILES == 1 && TYPES & FLOAT_TYPES) {
        if (is_float(m.type)) {
            const float *x = row_in(in.floats, tokens.input(lane_number() / 4), in.cols);
            if (m.type == WEIGHT_BF16 && m.cols % GROUP_COLS == 0)
                float_segment<true>(sums[0], m, panel, x, begin, end);
            else float_segment<false>(sums[0], m, panel, x, begin, end);
            return;
        }
    }
    input_places<TILES> x(in, tokens);
    if constexpr (TYPES & Q4_TYPE)
        if (m.type == WEIGHT_Q4) return q4_segment(sums, block_at<format<WEIGHT_Q4>>(m, panel, 0), x, begin, end);
#define SEGMENT_CASE(TYPE, ...)                                                                                        \
    case WEIGHT_##TYPE:                                                                                                \
        if constexpr (WEIGHT_##TYPE != WEIGHT_Q4)                                                                      \
            integer_segment<format<WEIGHT_##TYPE>>(sums, m, panel, x, begin, end);                                     \
        break;
    if constexpr (TYPES & OTHER_TYPES) switch (m.type) {
            EACH_INTEGER_TYPE(SEGMENT_CASE)
        default: break;
        }
}

/* With a gate, the block's panels are the gate's and up's in turn. */
struct tile_task {
    const matrix *weights, *up; /* `up` is NULL without a gate */
    int first_panel;
    token_span tokens;
    float *out;
    int out_stride;
    bool add;
};

/* A block is SPLIT warps, SEGMENTS or one, for each of its PANELS. */
template <int SPLIT, int PANELS> struct tile_block {
    static constexpr int THREADS = SPLIT * PANELS * WARP, ROUND_TILES = 2;
    float parts[PANELS][SPLIT][ROUND_TILES * TILE_TOKENS][PANEL_ROWS + 4];

    static DEVICE int slot() { return warp_number() / SPLIT; }
    static DEVICE const matrix &matrix_of(const tile_task &t) { return t.up && slot() % 2 ? *t.up : *t.weights; }
    static DEVICE int panel_of(const tile_task &t, int slot) { return t.first_panel + (t.up ? slot / 2 : slot); }

    DEVICE float total(const matrix &m, int slot, int token, int row) const {
        float sum = 0;
        EACH (segment, SPLIT) sum += parts[slot][segment][token][row % PANEL_ROWS];
        return m.bias ? sum + floats_in(m.bias)[row] : sum;
    }

    DEVICE void store(const tile_task &t, int first_token, int n_tokens) const {
        for (int i = warp_number(); i < n_tokens * PANELS; i += SPLIT * PANELS) {
            int token = i / PANELS, slot = i % PANELS, row = panel_of(t, slot) * PANEL_ROWS + lane_number();
            if (row >= t.weights->rows || (t.up && slot % 2)) continue;
            float x = total(*t.weights, slot, token, row),
                  *out = t.out + (size_t)t.tokens.output(first_token + token) * t.out_stride + row;
            if constexpr (PANELS > 1)
                if (t.up)
                    x = t.up->rows ? silu(x) * total(*t.up, slot + 1, token, row)
                                   : x * ((1 + erff(x * (float)M_SQRT1_2)) / 2);
            *out = t.add ? *out + x : x;
        }
    }

    template <int TILES, int TYPES> DEVICE void run(const tile_task &t, const activations &in) {
        const matrix &m = matrix_of(t);
        int panel = panel_of(t, slot()), segment = warp_number() % SPLIT;
        lane_sums sums[TILES] = {}, totals[TILES] = {};
        for (int s = segment; s < SEGMENTS && panel * PANEL_ROWS < m.rows; s += SPLIT) {
            add_segment<TILES, TYPES>(sums, m, panel, in, t.tokens, s);
            if (SPLIT > 1) break;
            close_segment(totals, sums);
        }
        UNROLL for (int first = 0; first < TILES; first += ROUND_TILES) {
            if (first) __syncthreads();
            EACH (i, 2 * MIN(TILES, ROUND_TILES)) {
                const lane_sums &s = SPLIT > 1 ? sums[first + i / 2] : totals[first + i / 2];
                *(float4 *)&parts[slot()][segment][i / 2 * TILE_TOKENS + lane_number() % 4 * 2 + i % 2]
                                 [lane_number() / 4 * 4] = {s[0][i % 2], s[1][i % 2], s[2][i % 2], s[3][i % 2]};
            }
            __syncthreads();
            store(t, first * TILE_TOKENS, min(t.tokens.count - first * TILE_TOKENS, ROUND_TILES * TILE_TOKENS));
        }
    }
};
