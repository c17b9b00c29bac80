#include "backend/cpu/simd/avx2.h"

#include "backend/cpu/simd/table.h"

void kernels_fill_avx2(kernels *k) { *k = ALL_KERNELS; }
