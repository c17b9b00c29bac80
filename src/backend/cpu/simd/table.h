/* The vector kernels, written once. Include an instruction set's vocabulary first. */
#pragma once

#include "backend/cpu/simd/elementwise.h"

#include "backend/cpu/simd/delta_rule.h"
#include "backend/cpu/simd/float_matmul.h"
#include "backend/cpu/simd/integer_matmul.h"
#include "backend/cpu/simd/interleave.h"
