/* The innermost loops of integer matmuls on x86. */
#pragma once

/* A running dot product of unsigned weight bytes and signed input bytes, four to a lane. Without VNNI a lane is two
 * 16-bit sums, one for each pair of bytes, and dot_finish must come before they overflow. */
#if defined(__AVX512VNNI__) || defined(WITH_AVX_VNNI)
enum { WIDE_DOTS = 1, SIGNED_BYTES = 0 };
INLINE ints dot_add(ints sums, ints weights, ints inputs) {
    /* With the intrinsic, GCC copies the accumulator around every step. */
#ifdef WITH_AVX_VNNI
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
#else
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
#endif
    return sums;
}
INLINE ints dot_begin(ints weights, ints inputs) { return dot_add(i_all(0), weights, inputs); }
INLINE ints dot_finish(ints sums) { return sums; }
INLINE ints dot_left(ints sums, int bits) { return i_left(sums, bits); }
INLINE int32_t dot_start_from(int first_pair, int second_pair) { return first_pair + second_pair; }
#else
enum { WIDE_DOTS = 0, SIGNED_BYTES = 1 };
INLINE ints dot_begin(ints weights, ints inputs) { return X86(maddubs_epi16)(weights, inputs); }
INLINE ints dot_add(ints sums, ints weights, ints inputs) {
    /* With intrinsics, GCC reorders the sums, copies them around and runs out of registers. */
    ints products;
    __asm__ volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
                     : "+v"(sums), "=&v"(products)
                     : "v"(weights), "v"(inputs));
    return sums;
}
INLINE ints dot_finish(ints sums) { return X86(madd_epi16)(sums, i_all(0x10001)); }
INLINE ints dot_left(ints sums, int bits) { return X86(slli_epi16)(sums, bits); }
INLINE int32_t dot_start_from(int first_pair, int second_pair) {
    return (int32_t)((uint32_t)second_pair << 16 | (uint16_t)first_pair);
}
#endif

INLINE ints nibbles(ints packed, int high) { return byte_bits(packed, 4 * high, 4); }

/* The most tokens whose sums have room in the registers. q4 needs the fewest for itself. */
enum { WIDEST_SWEEP = MAX_DOTS / 2, WIDEST_Q4_SWEEP = MIN(WIDEST_SWEEP + 1, TILE_TOKENS) };

/* How many vectors of rows go with T tokens. */
INLINE int row_vectors(int T) { return T <= 2 ? PANEL_VECTORS : 2; }

INLINE ints broadcast_inputs(const input_group *x, int col) {
    return i_all((int32_t)load_u32(x->codes + col % GROUP_COLS));
}

/* Without VNNI, 8-bit weights would overflow a pair's sum if they were unsigned. So they give the inputs their signs,
 * and each step is widened at once. */
INLINE void signed_dots(int T, int V, weight_kind KIND, dot_sums dots, place p, int col, const input_group *x) {
    EACH (step, KIND.span / 4) {
        ints weights[PANEL_VECTORS], sizes[PANEL_VECTORS];
        EACH (v, V) {
            weights[v] = codes_of(KIND, p, v, col + step / 2 * 8).words[step % 2];
            sizes[v] = X86(abs_epi8)(weights[v]);
        }
        EACH (t, T) {
            ints inputs = broadcast_inputs(&x[t], col + 4 * step);
            EACH (v, V) {
                ints sum = dot_finish(dot_begin(sizes[v], byte_times_sign(inputs, weights[v])));
                dots[t][v] = step ? i_add(dots[t][v], sum) : sum;
                __asm__ volatile("" : "+v"(dots[t][v]));
            }
        }
    }
}

/* The sums over the span from `col` on. Narrow sums take as many columns at a time as cannot overflow them. Those of a
 * centred type fit its whole span, since what wraps on the way comes back. */
INLINE void span_dots(int T, int V, weight_kind KIND, dot_sums totals, place p, int col, const input_group *x) {
    if (SIGNED_BYTES && KIND.bits == 8) {
        signed_dots(T, V, KIND, totals, p, col, x);
        return;
    }
    const int run = WIDE_DOTS || KIND.centred ? KIND.span : MIN(KIND.span, 512 >> KIND.bits);
    dot_sums dots;
    EACH (t, T) {
        ints start = i_all(KIND.centred ? start_of(KIND, &x[t], col % GROUP_COLS) : 0);
        EACH (v, V) dots[t][v] = KIND.bits > 4 ? dot_left(start, KIND.bits - 4) : start;
    }
    EACH (part, KIND.span / 8) {
        eight_codes weights[PANEL_VECTORS];
        EACH (word, 2) {
            /* Asked twice, a type computes half of its answer each time, which needs fewer registers. */
            if (!word || T * V > 1)
                EACH (v, V) weights[v] = codes_of(KIND, p, v, col + 8 * part);
            const int done = 8 * part + 4 * word;
            EACH (t, T) {
                ints inputs = broadcast_inputs(&x[t], col + done);
                EACH (v, V) {
                    dots[t][v] = done % run || KIND.centred ? dot_add(dots[t][v], weights[v].words[word], inputs)
                                                            : dot_begin(weights[v].words[word], inputs);
                    if ((done + 4) % run) continue;
                    totals[t][v] = done < run ? dot_finish(dots[t][v]) : i_add(totals[t][v], dot_finish(dots[t][v]));
                    __asm__ volatile("" : "+v"(totals[t][v]));
                }
            }
        }
    }
}
