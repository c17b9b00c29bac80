/* Matmuls of integer weights and int8 inputs. A lane is a row of the panel, and inputs are broadcast, so no sum ever
 * crosses lanes. T (tokens) and V (vectors of rows) are constants wherever these functions are inlined.
 *
 * A sweep takes a few tokens over a run of columns. If there are few sweeps, each reads the codes from the blocks.
 * If there are many, the codes of TILE_COLS columns are first unpacked into a tile. The bits are the same. */
#pragma once

#include "backend/cpu/simd/unpack.h"

typedef struct {
    panel_sums *out;
    const uint8_t *blocks;
    weight_tile *tile;
    const input_group *x;
    int groups;
    lookahead ahead;
} sweep;

/* The place of the period that begins at this column of the blocks. */
INLINE place place_at(weight_kind KIND, const uint8_t *blocks, weight_tile *tile, unsigned col) {
    if (KIND.block_cols == TILE_COLS) return (place){.words = blocks, .tile = tile, .col = col};
    return (place){.words = blocks + col / (unsigned)KIND.block_cols * (unsigned)KIND.block_bytes * PANEL_ROWS,
                   .tile = tile};
}

INLINE floats scale_of(weight_kind KIND, place p, const float *unpacked, int vector, int col) {
    if (KIND.scale_at == IN_TILE) return f_load(unpacked + col / KIND.span * PANEL_ROWS + vector * LANES);
    return field_half(rows_below(p, vector), col / KIND.block_cols * KIND.block_bytes + KIND.scale_at);
}

INLINE void finish_group(weight_kind KIND, float *out, floats sum, floats scale, const float *offsets,
                         const input_group *x) {
    const float *input_sums = KIND.span == 16 ? x->sums16 : x->sums32;
    sum = f_fma(sum, scale, f_load(out));
    EACH (span, !KIND.centred * GROUP_COLS / KIND.span)
        sum = f_negated_fma(f_load(offsets + span * PANEL_ROWS), f_all(input_sums[span]), sum);
    f_store(out, sum);
}

/* Adds the group from column `col` of a period on. `scales` are the tile's for that period and these rows. */
INLINE void add_group(int T, int V, weight_kind KIND, float *out, place p, const float *scales, int col,
                      const input_group *x) {
    const int spans = GROUP_COLS / KIND.span;
    const float *offsets = scales + (TILE_COLS / SCALE_COLS + col / KIND.span) * PANEL_ROWS;
    floats room[TILE_TOKENS * PANEL_VECTORS], *group = room; /* the sums of the spans so far */
    EACH (span, spans) {
        dot_sums dots;
        OPAQUE(p.words);
        OPAQUE(x);
        span_dots(T, V, KIND, dots, p, col + span * KIND.span, x);
        if (spans > 1 && T * V > MAX_DOTS / 2) OPAQUE(group); /* they would take the next span's registers */
        EACH (v, V) {
            floats scale = scale_of(KIND, p, scales, v, col + span * KIND.span);
            EACH (t, T) {
                floats sum = f_from_ints(dots[t][v]), last_scale = f_all(x[t].scale);
                if (span) sum = f_fma(sum, scale, group[t * V + v]);
                else if (spans > 1) sum *= scale;
                else last_scale *= scale;
                IN_REGISTER(sum);
                if (span + 1 < spans) group[t * V + v] = sum;
                else finish_group(KIND, out + t * PANEL_ROWS + v * LANES, sum, last_scale, offsets + v * LANES, &x[t]);
            }
        }
    }
}

INLINE void sweep_of(int T, int V, weight_kind KIND, sweep *s) {
    const unsigned cols = (unsigned)s->groups * GROUP_COLS, groups = (unsigned)KIND.period / GROUP_COLS;
    const uint8_t *blocks = s->blocks;
    const input_group *x = s->x;
    weight_tile *tile = s->tile;
    float *out = *s->out;
    lookahead ahead = s->ahead;
    NO_UNROLL for (unsigned col = 0; col < cols; col += (unsigned)KIND.period, x += groups * TILE_TOKENS) {
        place p = place_at(KIND, blocks, tile, col);
        NO_UNROLL for (; p.first < PANEL_ROWS; p = rows_below(p, V)) {
            if (V < PANEL_VECTORS) OPAQUE(p.first); /* or GCC unrolls this all the same, beyond what CPUs cache */
            EACH (g, (int)groups) {
                prefetch_part(&ahead, PANEL_VECTORS / (unsigned)V);
                add_group(T, V, KIND, out + p.first, p, &tile->scale[col % TILE_COLS / (unsigned)KIND.span][p.first],
                          g * GROUP_COLS, x + g * TILE_TOKENS);
            }
        }
    }
    s->ahead = ahead;
}

/* For up to MOST tokens. */
INLINE void sweep_any(int MOST, weight_kind KIND, sweep *s, int tokens) {
    const int most_vectors = MOST == 1 ? 1 : KIND.period == GROUP_COLS ? PANEL_VECTORS : 2;
#define SWEEP_IF(T)                                                                                                    \
    if ((T) <= MOST && tokens == (T)) sweep_of(T, MIN(row_vectors(T), most_vectors), KIND, s)
    SWEEP_IF(1);
    SWEEP_IF(2);
    SWEEP_IF(3);
    SWEEP_IF(4);
    SWEEP_IF(5);
    SWEEP_IF(6);
    SWEEP_IF(7);
    SWEEP_IF(8);
}

INLINE void unpack_scales(weight_kind KIND, scales_unpacker *UNPACK, const sweep *s) {
    for (unsigned col = 0; col < (unsigned)s->groups * GROUP_COLS; col += (unsigned)KIND.block_cols) {
        place p = place_at(KIND, s->blocks, s->tile, col);
        int span = (int)col / KIND.span;
        NO_UNROLL for (; p.first < PANEL_ROWS; p = rows_below(p, 1)) {
            OPAQUE(p.words);
            if (KIND.scale_at == IN_TILE) UNPACK(p, span);
            else put_scale(p, span, field_half(p, KIND.scale_at));
        }
    }
}

INLINE void unpack_codes(weight_kind KIND, sweep *s) {
    const unsigned cols = (unsigned)s->groups * GROUP_COLS;
    lookahead ahead = s->ahead;
    NO_UNROLL for (unsigned col = 0; col < cols; col += (unsigned)KIND.period) {
        place p = place_at(KIND, s->blocks, s->tile, col);
        NO_UNROLL for (; p.first < PANEL_ROWS; p = rows_below(p, 1)) {
            uint8_t *to = s->tile->codes[col / 4][p.first];
            OPAQUE(p.words);
            OPAQUE(to);
            EACH (part, KIND.period / 8) {
                if (part % 8 == 0) prefetch_part(&ahead, PANEL_VECTORS);
                eight_codes codes = KIND.codes(p, 8 * part);
                EACH (word, 2) i_store(to + (2 * part + word) * WORD_BYTES, codes.words[word]);
            }
        }
    }
    s->ahead = ahead;
}

/* ---- Each type's functions ---- */

/* X(name, bits, span, centred): the ways in which a tile's codes are summed. */
/* clang-format off */
#define EACH_SUMMING(X) \
    X(centred_4_64, 4, 64, true) X(centred_8_64, 8, 64, true) X(centred_4, 4, 32, true) X(centred_5, 5, 32, true) \
    X(centred_8, 8, 32, true) X(centred_6_16, 6, 16, true) X(offset_4, 4, 32, false) X(offset_5, 5, 32, false) \
    X(offset_7, 7, 32, false) X(offset_4_16, 4, 16, false) X(offset_7_16, 7, 16, false)

/* X(type, its summing, its codes, its scales, scale_at, block_cols, block_bytes, period, the most tokens of a sweep
 * over its blocks, and the most tokens for which such sweeps are faster than a tile) */
#define EACH_INTEGER_TYPE(X) \
    X(Q4,      centred_4_64, codes_q4,      NULL,           32,      64,  34,  64,  WIDEST_Q4_SWEEP, 8) \
    X(Q8,      centred_8_64, codes_q8,      NULL,           64,      64,  66,  64,  WIDEST_SWEEP,    8) \
    X(Q4_0,    centred_4,    codes_q4_0,    NULL,           0,       32,  18,  64,  WIDEST_SWEEP,    8) \
    X(Q4_1,    offset_4,     codes_q4_1,    scales_q4_1,    IN_TILE, 32,  20,  64,  1,               1) \
    X(Q5_0,    centred_5,    codes_q5_0,    NULL,           0,       32,  22,  64,  1,               1) \
    X(Q5_1,    offset_5,     codes_q5_1,    scales_q4_1,    IN_TILE, 32,  24,  64,  1,               1) \
    X(Q8_0,    centred_8,    codes_q8_0,    NULL,           0,       32,  34,  64,  WIDEST_SWEEP,    8) \
    X(Q2_K,    offset_4_16,  codes_q2_k,    scales_q2_k,    IN_TILE, 256, 84,  128, 1,               1) \
    X(Q3_K,    centred_6_16, codes_q3_k,    scales_q3_k,    IN_TILE, 256, 110, 128, 1,               1) \
    X(Q4_K,    offset_4,     codes_q4_k,    scales_q4_k,    IN_TILE, 256, 144, 64,  WIDEST_SWEEP,    8) \
    X(Q5_K,    offset_5,     codes_q5_k,    scales_q4_k,    IN_TILE, 256, 176, 64,  4,               4) \
    X(Q6_K,    centred_6_16, codes_q6_k,    scales_q6_k,    IN_TILE, 256, 210, 128, 4,               4) \
    X(IQ4_NL,  centred_8,    codes_iq4_nl,  NULL,           0,       32,  18,  64,  4,               4) \
    X(IQ4_XS,  centred_8,    codes_iq4_xs,  scales_iq4_xs,  IN_TILE, 256, 136, 64,  WIDEST_SWEEP,    8) \
    X(MXFP4,   centred_5,    codes_mxfp4,   scales_mxfp4,   IN_TILE, 32,  17,  64,  4,               4) \
    X(FP4,     centred_5,    codes_fp4,     scales_fp4,     IN_TILE, 32,  17,  64,  1,               1) \
    X(IQ2_XXS, offset_7,     codes_iq2_xxs, scales_iq2_xxs, IN_TILE, 256, 66,  64,  1,               1) \
    X(IQ2_XS,  offset_7_16,  codes_iq2_xs,  scales_iq2_xs,  IN_TILE, 256, 74,  64,  1,               1) \
    X(IQ2_S,   offset_7_16,  codes_iq2_s,   scales_iq2_s,   IN_TILE, 256, 82,  128, 1,               1) \
    X(IQ3_XXS, offset_7,     codes_iq3_xxs, scales_iq3_xxs, IN_TILE, 256, 98,  64,  1,               1) \
    X(IQ3_S,   offset_5,     codes_iq3_s,   scales_iq3_s,   IN_TILE, 256, 110, 128, 1,               1) \
    X(IQ1_S,   offset_4,     codes_iq1_s,   scales_iq1_s,   IN_TILE, 256, 50,  64,  1,               1) \
    X(IQ1_M,   offset_4_16,  codes_iq1_m,   scales_iq1_m,   IN_TILE, 256, 56,  64,  1,               1)
/* clang-format on */

#define DEFINE_SUMMING(name, BITS, SPAN, CENTRED)                                                                      \
    INLINE weight_kind name(int scale_at, int block_cols, int block_bytes, int period, codes_reader *codes) {          \
        return (weight_kind){BITS, SPAN, CENTRED, block_cols, block_bytes, period, scale_at, codes};                   \
    }                                                                                                                  \
    static void sweep_##name(sweep *s, int tokens) {                                                                   \
        sweep_any(WIDEST_SWEEP, name(IN_TILE, GROUP_COLS, GROUP_COLS, GROUP_COLS, codes_tile), s, tokens);             \
    }
EACH_SUMMING(DEFINE_SUMMING)

#define DEFINE_TYPE(TYPE, summing, codes, scales, scale_at, cols, bytes, period, most, few)                            \
    INLINE weight_kind kind_##TYPE(void) { return summing(scale_at, cols, bytes, period, codes); }                     \
    static void sweep_##TYPE(sweep *s, int tokens) { sweep_any(most, kind_##TYPE(), s, tokens); }                      \
    static void unpack_scales_##TYPE(const sweep *s) { unpack_scales(kind_##TYPE(), scales, s); }                      \
    static void unpack_codes_##TYPE(sweep *s) { unpack_codes(kind_##TYPE(), s); }
EACH_INTEGER_TYPE(DEFINE_TYPE)

typedef struct {
    void (*sweep_blocks)(sweep *s, int tokens), (*sweep_tile)(sweep *s, int tokens);
    void (*unpack_scales)(const sweep *s), (*unpack_codes)(sweep *s);
    bool plain_scales;
    int most_tokens, few_tokens;
} type_functions;

#define LIST_TYPE(TYPE, summing, codes, scales, scale_at, cols, bytes, period, most, few)                              \
    [WEIGHT_##TYPE] = {                                                                                                \
        sweep_##TYPE, sweep_##summing, unpack_scales_##TYPE, unpack_codes_##TYPE, (scale_at) != IN_TILE, most, few},
static const type_functions functions_of[N_WEIGHT_TYPES] = {EACH_INTEGER_TYPE(LIST_TYPE)};

/* Sweeps of equal width are the fastest. None may straddle two tiles of the inputs. */
static int next_sweep(int done, int tokens, int most) {
    int left = MIN(tokens - done, TILE_TOKENS - done % TILE_TOKENS);
    return left <= most ? left : MIN(most, (left + 1) / 2);
}

static void matmul_integers(panel_sums *out, const integer_panel *w, const input_group *x, int tokens) {
    enum { TILE_GROUPS = TILE_COLS / GROUP_COLS };
    const type_functions *type = &functions_of[w->type];
    const bool direct = tokens <= type->few_tokens, needs_tile = !direct || !type->plain_scales;
    const int most = MIN(w->sweep_tokens, direct ? type->most_tokens : WIDEST_SWEEP);
    weight_tile tile;
    /* All the sweeps share the fetching, which keeps the bus busy throughout. */
    sweep s = {.tile = &tile, .ahead = w->ahead};
    if (tokens > most || !direct) s.ahead.step = CEIL_DIV(s.ahead.step, CEIL_DIV(tokens, most) + !direct);
    for (int g = 0; g < w->groups; g += s.groups) {
        s.blocks = w->blocks + g * w->ahead.step;
        s.groups = needs_tile || tokens > most ? MIN(TILE_GROUPS, w->groups - g) : w->groups;
        if (needs_tile) type->unpack_scales(&s);
        if (!direct) {
            type->unpack_codes(&s);
            s.blocks = **tile.codes;
        }
        for (int t = 0, count; t < tokens; t += count) {
            s.out = out + t;
            s.x = x + (t / TILE_TOKENS * w->all_groups + g) * TILE_TOKENS + t % TILE_TOKENS;
            count = next_sweep(t, tokens, most);
            (direct ? type->sweep_blocks : type->sweep_tile)(&s, count);
        }
    }
}
