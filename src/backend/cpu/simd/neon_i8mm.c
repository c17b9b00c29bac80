#include "backend/cpu/simd/neon.h"

#include "backend/cpu/simd/table.h"

void kernels_fill_neon_i8mm(kernels *k) { *k = ALL_KERNELS; }
