/* What every vocabulary gets on top of its own words. */
#pragma once

#ifdef __clang__ /* given a count, it unrolls before it knows the bounds, and the kernels take three times as long */
#define ALWAYS_UNROLL _Pragma("clang loop unroll(full)")
#else
#define ALWAYS_UNROLL _Pragma("GCC unroll 16")
#endif
#ifdef WEFT_SANITIZED /* unrolled, the checks take minutes to compile */
#define UNROLL
#define NO_UNROLL
#ifndef __clang__ /* GCC then cannot tell that a loop's first turn sets what the later ones read */
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#else
#define UNROLL ALWAYS_UNROLL
#define NO_UNROLL _Pragma("GCC unroll 1")
#endif
#define EACH(i, n) UNROLL for (int i = 0; i < (n); i++) /* NOLINT(bugprone-macro-parentheses) */
/* Unrolled even there, for the loop that takes most of the tests' time. */
#define ALWAYS_EACH(i, n) ALWAYS_UNROLL for (int i = 0; i < (n); i++) /* NOLINT(bugprone-macro-parentheses) */

/* Hides where a pointer leads. Or the compiler loads early what it will need again, and keeps it on the stack. */
#define OPAQUE(pointer) __asm__ volatile("" : "+r"(pointer))

enum {
    VECTOR_BYTES = 4 * LANES,
    PANEL_VECTORS = PANEL_ROWS / LANES,
    WORD_BYTES = 4 * PANEL_ROWS,
    MAX_DOTS = REGISTERS / 2
};

/* `count` bits of every byte, from bit `first` on. */
INLINE ints byte_bits(ints x, int first, int count) {
    return (first ? i_right(x, first) : x) & i_all(0x01010101 * ((1 << count) - 1));
}

/* Rearranges the bytes within every lane. Each byte of `order` is 0 to 3, or 0x80 for zero. */
INLINE ints lane_shuffle(ints x, uint32_t order) {
    return byte_look_up(x, i_repeat((uint32_t[]){order, order + 0x04040404, order + 0x08080808, order + 0x0C0C0C0C}));
}

#include "backend/cpu/simd/integer_types.h"
