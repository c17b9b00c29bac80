/* 16-bit floats, in plain C. */
#pragma once

#include "base/common.h"

#include <math.h>
#include <string.h>

typedef uint16_t half; /* IEEE binary16 */

#define HALF_MAX 65504.0f

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float half_to_float(half h) {
    uint32_t magnitude = h & 0x7FFFu, bits = (magnitude << 13) + (magnitude >= 0x7C00 ? 0x70000000u : 0x38000000u);
    uint32_t tiny = float_bits((float)(int32_t)magnitude * 0x1p-24f), is_tiny = -(uint32_t)(magnitude < 0x400);
    return float_from_bits((tiny & is_tiny) | (bits & ~is_tiny) | (uint32_t)(h & 0x8000) << 16);
}

/* Rounds to nearest even. Saturates, so the result is always finite. */
static inline half half_from_float(float value) {
    float magnitude = fabsf(value) < HALF_MAX ? fabsf(value) : HALF_MAX;
    uint32_t bits = float_bits(magnitude), sign = float_bits(value) >> 16 & 0x8000;
    /* Adding 0.5 leaves a subnormal's ten bits, rounded, at the bottom of the sum. */
    if (magnitude < 0x1p-14f) return (half)(sign | (float_bits(magnitude + 0.5f) - float_bits(0.5f)));
    return (half)(sign | (bits - 0x38000000u + 0xFFF + (bits >> 13 & 1)) >> 13);
}

/* Files promise no alignment. */
static inline uint16_t load_u16(const void *at) {
    uint16_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

static inline uint32_t load_u32(const void *at) {
    uint32_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

static inline float load_half(const void *at) { return half_to_float(load_u16(at)); }
