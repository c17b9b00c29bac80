/* The vocabulary of the vector kernels, in NEON with the dot product. x86.h and avx2.h say what each word means. */
#pragma once

#include "backend/cpu/kernels.h"

#include <arm_neon.h>

#define INLINE static inline __attribute__((always_inline))
#define IN_REGISTER(vector) __asm__("" : "+w"(vector))

enum { LANES = 4, REGISTERS = 32 };
typedef float32x4_t floats;
typedef int32x4_t ints;

INLINE ints as_ints(floats x) { return (ints)x; }
INLINE floats as_floats(ints x) { return (floats)x; }
INLINE ints lane_numbers(void) { return (ints){0, 1, 2, 3}; }

INLINE ints i_all(int32_t x) { return vdupq_n_s32(x); }
INLINE ints i_load(const void *at) { return (ints)vld1q_u8(at); }
INLINE void i_store(void *at, ints x) { vst1q_u8(at, (uint8x16_t)x); }
INLINE ints i_add(ints a, ints b) { return vaddq_s32(a, b); }
INLINE ints i_times(ints x, int32_t factor) { return (ints)((uint32x4_t)x * (uint32_t)factor); }
INLINE ints i_left(ints x, int bits) { return (ints)((uint32x4_t)x << bits); }
INLINE ints i_right(ints x, int bits) { return (ints)((uint32x4_t)x >> bits); }
INLINE ints i_zip(ints a, ints b, int second) { return second ? vzip2q_s32(a, b) : vzip1q_s32(a, b); }
INLINE ints i_zip_pairs(ints a, ints b, int second) {
    return (ints)(second ? vzip2q_s64((int64x2_t)a, (int64x2_t)b) : vzip1q_s64((int64x2_t)a, (int64x2_t)b));
}

INLINE uint8x8_t four_bytes(const void *at) { return (uint8x8_t)vdup_n_u32(load_u32(at)); }
INLINE ints i_load_u8(const void *at) { return (ints)vmovl_u16(vget_low_u16(vmovl_u8(four_bytes(at)))); }
INLINE ints i_load_i8(const void *at) { return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)four_bytes(at)))); }
INLINE ints i_load_u16(const void *at) { return (ints)vmovl_u16((uint16x4_t)vld1_u8(at)); }
INLINE ints i_load_quarters(const uint8_t *const *row, size_t at) { return i_load(row[0] + at); }
INLINE ints i_repeat(const void *at) { return i_load(at); }
INLINE ints i_gather(const uint32_t *table, ints at) {
    return (ints)(uint32x4_t){table[at[0]], table[at[1]], table[at[2]], table[at[3]]};
}
INLINE ints i_gather_by_bytes(const uint32_t *table, int32_t used, const uint8_t *lanes, int byte) {
    (void)used;
    return (ints)(uint32x4_t){table[lanes[byte]], table[lanes[byte + 4]], table[lanes[byte + 8]],
                              table[lanes[byte + 12]]};
}
INLINE void i_store_bytes(void *at, ints x) {
    int16x4_t words = vqmovn_s32(x);
    int32_t packed = vget_lane_s32((int32x2_t)vqmovn_s16(vcombine_s16(words, words)), 0);
    memcpy(at, &packed, sizeof packed);
}

INLINE ints byte_look_up(ints table, ints indices) { return (ints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices); }
INLINE ints byte_add_where(ints x, int8_t amount, ints flags, ints mask) {
    return (ints)vaddq_u8((uint8x16_t)x, vtstq_u8((uint8x16_t)flags, (uint8x16_t)mask) & vdupq_n_u8((uint8_t)amount));
}

INLINE floats f_all(float x) { return vdupq_n_f32(x); }
INLINE floats f_load(const void *at) { return (floats)i_load(at); }
INLINE void f_store(void *at, floats x) { i_store(at, (ints)x); }
INLINE floats f_fma(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
INLINE floats f_negated_fma(floats a, floats b, floats c) { return vfmsq_f32(c, a, b); }
INLINE floats f_max(floats a, floats b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
INLINE floats f_min(floats a, floats b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
INLINE floats f_from_ints(ints x) { return vcvtq_f32_s32(x); }
INLINE ints f_round(floats x) { return vcvtnq_s32_f32(x); }
INLINE floats f_permute(floats x, ints from) { return (floats)byte_look_up((ints)x, from * 0x04040404 + 0x03020100); }
INLINE floats f_load_halves(const void *at) { return vcvt_f32_f16((float16x4_t)vld1_u8(at)); }
INLINE void f_store_halves(void *at, floats x) { vst1_u8(at, (uint8x8_t)vcvt_f16_f32(x)); }
INLINE floats f_load_e4m3_over_256(const void *at) {
    int16x4_t bits = vget_low_s16(vshll_n_s8((int8x8_t)four_bytes(at), 7));
    return vcvt_f32_f16((float16x4_t)(bits & vdup_n_s16(~0x4000)));
}
INLINE unsigned f_lanes_above(floats a, floats b) { return vaddvq_u32(vcgtq_f32(a, b) & (uint32x4_t){1, 2, 4, 8}); }
INLINE floats f_unless_below(floats x, floats a, floats b) { return (floats)vbicq_u32((uint32x4_t)x, vcltq_f32(a, b)); }

#include "backend/cpu/simd/common.h"

#include "backend/cpu/simd/neon_dots.h"
