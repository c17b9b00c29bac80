/* The part of the vocabulary that AVX2 and AVX-512 spell alike. `floats` also take + - * /, and `ints` & | ^. */
#pragma once

#define IN_REGISTER(vector) __asm__("" : "+v"(vector))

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
    IN_REGISTER(hidden); /* or GCC makes it shifts and sums */
    return X86(mullo_epi32)(x, hidden);
}
INLINE ints i_left(ints x, int bits) { return X86(slli_epi32)(x, bits); }
INLINE ints i_right(ints x, int bits) { return X86(srli_epi32)(x, bits); }

/* Each byte of `indices` picks one of the 16 bytes of `table` that lie beside it, or with its top bit zero. */
INLINE ints byte_look_up(ints table, ints indices) { return X86(shuffle_epi8)(table, indices); }

/* Two vectors' first or second halves, a lane or two of each in turn, within every 16 bytes. */
INLINE ints i_zip(ints a, ints b, int second) { return second ? X86(unpackhi_epi32)(a, b) : X86(unpacklo_epi32)(a, b); }
INLINE ints i_zip_pairs(ints a, ints b, int second) {
    return second ? X86(unpackhi_epi64)(a, b) : X86(unpacklo_epi64)(a, b);
}

#include "backend/cpu/simd/common.h"

#include "backend/cpu/simd/x86_dots.h"
