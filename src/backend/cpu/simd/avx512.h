/* The vocabulary of the vector kernels, in AVX-512. */
#pragma once

#include "backend/cpu/kernels.h"

#include <immintrin.h>

#define INLINE static inline __attribute__((always_inline))
#define X86(name) _mm512_##name
#define X86_BITS(name) _mm512_##name##_si512

enum { LANES = 16, REGISTERS = 32 };
typedef __m512 floats;
typedef __m512i ints;

INLINE ints as_ints(floats x) { return _mm512_castps_si512(x); }
INLINE floats as_floats(ints x) { return _mm512_castsi512_ps(x); }
INLINE ints lane_numbers(void) { return _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15); }
INLINE floats f_permute(floats x, ints from) { return _mm512_permutexvar_ps(from, x); }
INLINE ints i_load_u8(const void *at) { return _mm512_cvtepu8_epi32(_mm_loadu_si128(at)); }
INLINE ints i_load_i8(const void *at) { return _mm512_cvtepi8_epi32(_mm_loadu_si128(at)); }
INLINE ints i_load_u16(const void *at) { return _mm512_cvtepu16_epi32(_mm256_loadu_si256(at)); }
INLINE ints i_gather(const uint32_t *table, ints at) { return _mm512_i32gather_epi32(at, table, 4); }
INLINE floats f_load_halves(const void *at) { return _mm512_cvtph_ps(_mm256_loadu_si256(at)); }
INLINE void f_store_halves(void *at, floats x) {
    _mm256_storeu_si256(at, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void i_store_bytes(void *at, ints x) { _mm_storeu_si128(at, _mm512_cvtsepi32_epi8(x)); }

/* Sixteen bytes at `at` of rows 0, 4, ... */
INLINE ints i_load_quarters(const uint8_t *const *row, size_t at) {
    ints x = _mm512_castsi128_si512(_mm_loadu_si128((const __m128i *)(row[0] + at)));
    x = _mm512_inserti32x4(x, _mm_loadu_si128((const __m128i *)(row[4] + at)), 1);
    x = _mm512_inserti32x4(x, _mm_loadu_si128((const __m128i *)(row[8] + at)), 2);
    return _mm512_inserti32x4(x, _mm_loadu_si128((const __m128i *)(row[12] + at)), 3);
}

INLINE floats f_load_e4m3_over_256(const void *at) {
    return _mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(at)), 7) &
                           _mm256_set1_epi16(~0x4000));
}

/* The same 16 bytes, again and again. */
INLINE ints i_repeat(const void *at) { return _mm512_broadcast_i32x4(_mm_loadu_si128(at)); }

/* Adds `amount` to each byte of x where that byte of `flags` has the bit of `mask`, which is not the top one. */
INLINE ints byte_add_where(ints x, int8_t amount, ints flags, ints mask) {
    return _mm512_mask_add_epi8(x, _mm512_test_epi8_mask(flags, mask), x, _mm512_set1_epi8(amount));
}

INLINE ints byte_times_sign(ints x, ints signs) {
    return _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(signs), _mm512_setzero_si512(), x);
}

/* One bit for each lane. */
INLINE unsigned f_lanes_above(floats a, floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }

/* x where a is not below b, else zero. */
INLINE floats f_unless_below(floats x, floats a, floats b) {
    return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(a, b, _CMP_NLT_UQ), x);
}

#include "backend/cpu/simd/x86.h"

/* On many CPUs a gather takes several times as long as this. The table's second half is turned into the bits that its
 * first leaves unused, so that it fits in eight registers. */
INLINE ints i_gather_by_bytes(const uint32_t *table, int32_t used, const uint8_t *lanes, int byte) {
    ints at = i_right(i_load(lanes), 8 * byte), turn = i_all(used & used >> 2 ? 4 : 2), folded[8], found[4];
    __mmask16 has[3];
    EACH (i, 8) folded[i] = i_load(table + LANES * i) | _mm512_rorv_epi32(i_load(table + 128 + LANES * i), turn);
    EACH (i, 3) has[i] = _mm512_test_epi32_mask(at, i_all(32 << i));
    EACH (i, 4) found[i] = _mm512_permutex2var_epi32(folded[2 * i], at, folded[2 * i + 1]);
    EACH (i, 2) found[i] = _mm512_mask_blend_epi32(has[1], found[i], found[i + 2]);
    ints both = _mm512_mask_blend_epi32(has[0], found[0], found[1]);
    return _mm512_mask_rolv_epi32(both, has[2], both, turn) & i_all(used);
}
