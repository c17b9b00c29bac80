/* Rounding to FP8 and FP4 and back, as DeepSeek V4 does to what it caches. */
#pragma once

#include "base/common.h"

enum { FP8_CACHE_BLOCK = 64 };

/* In place, to the nearest even, with a power of two as the scale of each block: of FP8_CACHE_BLOCK values for E4M3,
 * and of FP4_BLOCK for E2M1. */
void round_to_e4m3(float *values, int count);
void round_to_e2m1(float *values, int count);
