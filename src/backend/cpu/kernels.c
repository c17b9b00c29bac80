#include "backend/cpu/kernels.h"
#include "backend/cpu/interleave.h"

#include <stdlib.h>

const char *const isa_names[N_ISAS] = {"c", "avx2", "avx512", "avx512-vnni"};

static instruction_set isa_detect(void) {
#if defined(__x86_64__)
    /* Every CPU with AVX2 and FMA also has F16C. */
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return ISA_C;
    if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
        !__builtin_cpu_supports("avx512vl"))
        return ISA_AVX2;
    return __builtin_cpu_supports("avx512vnni") ? ISA_AVX512_VNNI : ISA_AVX512;
#else
    return ISA_C;
#endif
}

bool isa_choose(instruction_set *isa, weft_error *err) {
    const char *cap = getenv("WEFT_CPU");

    *isa = isa_detect();
    if (!cap || !*cap || !strcmp(cap, "avx512")) return true;
    if (!strcmp(cap, "avx2")) *isa = MIN(*isa, ISA_AVX2);
    else if (!strcmp(cap, "c") || !strcmp(cap, "neon")) *isa = ISA_C;
    else return FAIL(err, WEFT_ERR_ARGUMENT, "WEFT_CPU is '%s'; use c, avx2, avx512 or neon, or unset it", cap);
    return true;
}

kernels kernels_for(instruction_set isa) {
    kernels k;
    kernels_fill_c(&k);
#if defined(__x86_64__)
    if (isa == ISA_AVX2) kernels_fill_avx2(&k);
    if (isa == ISA_AVX512) kernels_fill_avx512(&k);
    if (isa == ISA_AVX512_VNNI) kernels_fill_avx512_vnni(&k);
#else
    (void)isa;
#endif
    return k;
}

void interleave_panel(uint8_t *panel, weight_type type, const uint8_t *plain, size_t row_bytes, int rows, int cols) {
    kernels_for(isa_detect()).interleave(panel, type, plain, row_bytes, rows, cols);
}
