/* The innermost loops of integer matmuls on Arm. SDOT multiplies four rows by four inputs of one token. With i8mm,
 * SMMLA multiplies two rows by eight inputs of two tokens, and so does twice the work. The sums are the same integers.
 */
#pragma once

enum { SIGNED_BYTES = 1, WIDEST_SWEEP = TILE_TOKENS, WIDEST_Q4_SWEEP = TILE_TOKENS };

/* Sixteen inputs are loaded once, and each step names four of them. */
INLINE ints dot_add(ints sums, ints weights, ints sixteen, int word) {
    int8x16_t w = (int8x16_t)weights, x = (int8x16_t)sixteen;
    return word == 0   ? vdotq_laneq_s32(sums, w, x, 0)
           : word == 1 ? vdotq_laneq_s32(sums, w, x, 1)
           : word == 2 ? vdotq_laneq_s32(sums, w, x, 2)
                       : vdotq_laneq_s32(sums, w, x, 3);
}

INLINE int32_t dot_start_from(int first_pair, int second_pair) { return first_pair + second_pair; }

/* How many vectors of rows go with T tokens. */
INLINE int row_vectors(int T) { return T <= 4 ? 4 : 2; }

/* Tokens go in pairs where they can. A pair's two sums then each hold two rows of both tokens, until they are
 * untangled. */
#ifdef __ARM_FEATURE_MATMUL_INT8
INLINE int paired(int T) { return T - T % 2; }
INLINE ints pair_add(ints sums, ints inputs, ints weights) {
    return vmmlaq_s32(sums, (int8x16_t)inputs, (int8x16_t)weights);
}
#else
INLINE int paired(int T) {
    (void)T;
    return 0;
}
INLINE ints pair_add(ints sums, ints inputs, ints weights) {
    (void)inputs;
    (void)weights;
    return sums;
}
#endif

/* Also tangles, since it is its own inverse. */
INLINE void untangle(int T, int V, dot_sums dots) {
    EACH (pair, paired(T) / 2)
        EACH (v, V) {
            ints a = dots[2 * pair][v], b = dots[2 * pair + 1][v];
            EACH (i, 2) dots[2 * pair + i][v] = i_zip_pairs(a, b, i);
        }
}

INLINE ints nibbles(ints packed, int high) {
    return high ? (ints)vshrq_n_u8((uint8x16_t)packed, 4) : byte_bits(packed, 0, 4);
}

/* Keeps the compiler from loading for later steps, which would cost the sums their registers. */
INLINE void end_step(int T, int V, dot_sums dots) {
    EACH (t, T)
        EACH (v, V) __asm__ volatile("" : "+w"(dots[t][v]) : : "memory");
}

/* The sums over the span from `col` on. */
INLINE void span_dots(int T, int V, weight_kind KIND, dot_sums dots, place p, int col, const input_group *x) {
    EACH (t, T) {
        ints start = i_all(KIND.centred && KIND.bits < 8 ? start_of(KIND, &x[t], col % GROUP_COLS) : 0);
        dots[t][0] = i_left(start, KIND.bits - 4);
    }
    untangle(T, 1, dots);
    EACH (t, T)
        EACH (v, V) dots[t][v] = dots[t][0];
    EACH (step, KIND.span / 16) {
        ints inputs[TILE_TOKENS];
        EACH (t, T) inputs[t] = i_load(x[t].codes + col % GROUP_COLS + 16 * step);
        EACH (pair, paired(T) / 2) {
            ints a = inputs[2 * pair], b = inputs[2 * pair + 1];
            EACH (i, 2) inputs[2 * pair + i] = i_zip_pairs(a, b, i);
        }
        EACH (part, 2) {
            EACH (v, V) {
                eight_codes codes = codes_of(KIND, p, v, col + 16 * step + 8 * part);
                EACH (i, 2) {
                    ints two_rows = i_zip(codes.words[0], codes.words[1], i);
                    EACH (pair, paired(T) / 2)
                        dots[2 * pair + i][v] = pair_add(dots[2 * pair + i][v], inputs[2 * pair + part], two_rows);
                    UNROLL for (int t = paired(T); t < T; t++) dots[t][v] =
                        dot_add(dots[t][v], codes.words[i], inputs[t], 2 * part + i);
                }
            }
        }
        if (T > 1) end_step(T, V, dots);
    }
    untangle(T, V, dots);
}
