#include "quant/minifloat.h"

#include "base/half.h"
#include "quant/weights.h"

enum { EXPONENT_BITS = 0x7F800000, FRACTION_BITS = 0x007FFFFF };

typedef struct {
    int block, fraction_bits;
    float largest, least_normal;
    float least_reach; /* a block is scaled as if it held a value this large */
} minifloat;

static inline void round_blocks(minifloat type, float *x, int count) {
    for (float *end = x + count; x < end; x += type.block) {
        float reach = type.least_reach;
        for (int i = 0; i < type.block; i++) reach = MAX(reach, fabsf(x[i]));
        float scale = float_from_bits((float_bits(reach / type.largest) + FRACTION_BITS) & EXPONENT_BITS);
        for (int i = 0; i < type.block; i++) {
            /* In a sum with this, the last place of a float is the last place of the small type. */
            float power = MAX(float_from_bits(float_bits(x[i]) & EXPONENT_BITS), scale * type.least_normal);
            float shifter = power * (float)(3 << (22 - type.fraction_bits));
            x[i] = (x[i] + shifter) - shifter;
        }
    }
}

void round_to_e4m3(float *values, int count) {
    round_blocks((minifloat){FP8_CACHE_BLOCK, 3, 448, 0x1p-6f, 1e-4f}, values, count);
}

void round_to_e2m1(float *values, int count) {
    round_blocks((minifloat){FP4_BLOCK, 1, 6, 1, 6 * 0x1p-126f}, values, count);
}
