/* The vector kernels, written once. Include an instruction set's vocabulary first. */
#pragma once

#include "backend/cpu/simd/elementwise.h"
#include "backend/cpu/simd/float_products.h"
#include "backend/cpu/simd/integer_products.h"
#include "backend/cpu/simd/unpack.h"

static void fill_table(kernels *k) {
    k->normalize = normalize;
    k->round_inputs = round_inputs;
    k->multiply_q4 = multiply_q4;
    k->unpack = unpack;
    k->multiply_tile = multiply_tile;
    k->multiply_floats = multiply_floats;
    k->silu_multiply = silu_multiply;
    k->exponentiate = exponentiate;
    k->multiply_halves = multiply_halves;
    k->to_halves = to_halves;
    k->read_memory = read_memory;
}
