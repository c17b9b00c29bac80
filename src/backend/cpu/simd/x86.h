/* The part of the vocabulary that AVX2 and AVX-512 spell alike. `floats` also take + - * /, and `ints` & | ^. */
#pragma once

#ifdef WEFT_SANITIZED /* unrolled, the checks take minutes to compile */
#define UNROLL
#define NO_UNROLL
#else
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")
#endif
#define EACH(i, n) UNROLL for (int i = 0; i < (n); i++) /* NOLINT(bugprone-macro-parentheses) */

/* Hides where a pointer leads. Or the compiler loads early what it will need again, and keeps it on the stack. */
#define OPAQUE(pointer) __asm__ volatile("" : "+r"(pointer))

enum { VECTOR_BYTES = 4 * LANES, PANEL_VECTORS = PANEL_ROWS / LANES };

INLINE floats f_all(float x) { return X86(set1_ps)(x); }
INLINE floats f_load(const void *at) { return X86(loadu_ps)(at); }
INLINE void f_store(void *at, floats x) { X86(storeu_ps)(at, x); }
INLINE floats f_fma(floats a, floats b, floats c) { return X86(fmadd_ps)(a, b, c); }
INLINE floats f_negated_fma(floats a, floats b, floats c) { return X86(fnmadd_ps)(a, b, c); }
/* Both give b if either is NaN. */
INLINE floats f_max(floats a, floats b) { return X86(max_ps)(a, b); }
INLINE floats f_min(floats a, floats b) { return X86(min_ps)(a, b); }
INLINE floats f_from_ints(ints x) { return X86(cvtepi32_ps)(x); }
INLINE ints f_round(floats x) { return X86(cvtps_epi32)(x); }

INLINE ints i_all(int32_t x) { return X86(set1_epi32)(x); }
INLINE ints i_load(const void *at) { return X86_BITS(loadu)(at); }
INLINE void i_store(void *at, ints x) { X86_BITS(storeu)(at, x); }
INLINE ints i_add(ints a, ints b) { return X86(add_epi32)(a, b); }
INLINE ints i_times(ints x, int32_t factor) {
    ints hidden = i_all(factor);
    __asm__("" : "+v"(hidden)); /* or GCC makes it shifts and sums */
    return X86(mullo_epi32)(x, hidden);
}
INLINE ints i_left(ints x, int bits) { return X86(slli_epi32)(x, bits); }
INLINE ints i_right(ints x, int bits) { return X86(srli_epi32)(x, bits); }

/* `count` bits of every byte, from bit `first` on. */
INLINE ints byte_bits(ints x, int first, int count) {
    return (first ? i_right(x, first) : x) & i_all(0x01010101 * ((1 << count) - 1));
}

/* Each byte of `indices` picks one of the 16 bytes of `table` that lie beside it, or with its top bit zero. */
INLINE ints byte_look_up(ints table, ints indices) { return X86(shuffle_epi8)(table, indices); }

/* Rearranges the bytes within every lane. Each byte of `order` is 0 to 3, or 0x80 for zero. */
INLINE ints lane_shuffle(ints x, uint32_t order) {
    return byte_look_up(x, i_repeat((uint32_t[]){order, order + 0x04040404, order + 0x08080808, order + 0x0C0C0C0C}));
}

/* A running dot product of unsigned weight bytes and signed input bytes, four to a lane. Without VNNI a lane is two
 * 16-bit sums, one for each pair of bytes, and dot_finish must come before they overflow. */
#ifdef __AVX512VNNI__
enum { WIDE_DOTS = 1 };
INLINE ints dot_add(ints sums, ints weights, ints inputs) {
    /* With the intrinsic, GCC copies the accumulator around every step. */
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
}
INLINE ints dot_begin(ints weights, ints inputs) { return dot_add(i_all(0), weights, inputs); }
INLINE ints dot_finish(ints sums, int shift) { return shift ? i_left(sums, shift) : sums; }
INLINE int32_t dot_start_from(int first_pair, int second_pair) { return first_pair + second_pair; }
#else
enum { WIDE_DOTS = 0 };
INLINE ints dot_begin(ints weights, ints inputs) { return X86(maddubs_epi16)(weights, inputs); }
INLINE ints dot_add(ints sums, ints weights, ints inputs) {
    /* With intrinsics, GCC reorders the sums, copies them around and runs out of registers. */
    ints products;
    __asm__ volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
                     : "+v"(sums), "=&v"(products)
                     : "v"(weights), "v"(inputs));
    return sums;
}
INLINE ints dot_finish(ints sums, int shift) { return X86(madd_epi16)(sums, i_all(0x10001 << shift)); }
INLINE int32_t dot_start_from(int first_pair, int second_pair) {
    return (int32_t)((uint32_t)second_pair << 16 | (uint16_t)first_pair);
}
#endif

/* sums += the finished product of one step. */
INLINE ints dot_add_widened(ints sums, ints weights, ints inputs, int shift) {
    sums = i_add(sums, dot_finish(dot_begin(weights, inputs), shift));
    __asm__ volatile("" : "+v"(sums));
    return sums;
}
