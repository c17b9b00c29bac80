#include "backend/cpu/simd/avx512.h"

#include "backend/cpu/simd/table.h"

void kernels_fill_avx512_vnni(kernels *k) { *k = ALL_KERNELS; }
