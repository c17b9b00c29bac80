/* The vocabulary of the vector kernels, in AVX2. */
#pragma once

#include "backend/cpu/kernels.h"

#include <immintrin.h>

#define INLINE static inline __attribute__((always_inline))
#define X86(name) _mm256_##name
#define X86_BITS(name) _mm256_##name##_si256

enum { LANES = 8, REGISTERS = 16 };
typedef __m256 floats;
typedef __m256i ints;

INLINE ints as_ints(floats x) { return _mm256_castps_si256(x); }
INLINE floats as_floats(ints x) { return _mm256_castsi256_ps(x); }
INLINE ints lane_numbers(void) { return _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7); }
INLINE floats f_permute(floats x, ints from) { return _mm256_permutevar8x32_ps(x, from); }
INLINE ints i_load_u8(const void *at) { return _mm256_cvtepu8_epi32(_mm_loadl_epi64(at)); }
INLINE ints i_load_i8(const void *at) { return _mm256_cvtepi8_epi32(_mm_loadl_epi64(at)); }
INLINE ints i_load_u16(const void *at) { return _mm256_cvtepu16_epi32(_mm_loadu_si128(at)); }
INLINE ints i_gather(const uint32_t *table, ints at) { return _mm256_i32gather_epi32((const int *)table, at, 4); }
INLINE floats f_load_halves(const void *at) { return _mm256_cvtph_ps(_mm_loadu_si128(at)); }
INLINE void f_store_halves(void *at, floats x) { _mm_storeu_si128(at, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

/* The table's entries, which have only `used` bits, for one byte of each lane in memory. On Zen 3, plain loads take
 * half the time of a gather. */
INLINE ints i_gather_by_bytes(const uint32_t *table, int32_t used, const uint8_t *lanes, int byte) {
    (void)used;
    const int *t = (const int *)table;
    const uint8_t *at = lanes + byte;
    return _mm256_setr_epi32(t[at[0]], t[at[4]], t[at[8]], t[at[12]], t[at[16]], t[at[20]], t[at[24]], t[at[28]]);
}

INLINE void i_store_bytes(void *at, ints x) {
    __m128i words = _mm_packs_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
    _mm_storel_epi64(at, _mm_packs_epi16(words, words));
}

/* Sixteen bytes at `at` of rows 0, 4, ... */
INLINE ints i_load_quarters(const uint8_t *const *row, size_t at) {
    return _mm256_loadu2_m128i((const __m128i *)(row[4] + at), (const __m128i *)(row[0] + at));
}

INLINE floats f_load_e4m3_over_256(const void *at) {
    return _mm256_cvtph_ps(_mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(at)), 7) & _mm_set1_epi16(~0x4000));
}

/* The same 16 bytes, again and again. */
INLINE ints i_repeat(const void *at) { return _mm256_broadcastsi128_si256(_mm_loadu_si128(at)); }

/* Adds `amount` to each byte of x where that byte of `flags` has the bit of `mask`, which is not the top one. */
INLINE ints byte_add_where(ints x, int8_t amount, ints flags, ints mask) {
    return _mm256_add_epi8(x, _mm256_sign_epi8(_mm256_set1_epi8(amount), flags & mask));
}

/* Each byte of x, negated where that of `signs` is negative. Where that is zero, it may be anything. */
INLINE ints byte_times_sign(ints x, ints signs) { return _mm256_sign_epi8(x, signs); }

/* One bit for each lane. */
INLINE unsigned f_lanes_above(floats a, floats b) {
    return (unsigned)_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ));
}

/* x where a is not below b, else zero. */
INLINE floats f_unless_below(floats x, floats a, floats b) {
    return _mm256_and_ps(x, _mm256_cmp_ps(a, b, _CMP_NLT_UQ));
}

#include "backend/cpu/simd/x86.h"
