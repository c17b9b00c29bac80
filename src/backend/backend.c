#include "backend/backend.h"

#include "backend/cpu/cpu.h"
#include "backend/cuda/cuda.h"

#include <string.h>

#ifndef WEFT_CUDA
backend *cuda_open(weft_error *err) {
    error_set(err, WEFT_ERR_NOT_FOUND, "this build has no CUDA backend; build weft where nvcc is installed, or use the CPU");
    return NULL;
}
#endif

backend *backend_open(const char *device, int threads, weft_error *err) {
    if (!device || !strcmp(device, "auto")) {
        backend *card = cuda_open(NULL);
        return card ? card : cpu_open(threads, err);
    }
    if (!strcmp(device, "cpu")) return cpu_open(threads, err);
    if (!strcmp(device, "cuda")) return cuda_open(err);
    error_set(err, WEFT_ERR_ARGUMENT, "unknown device '%s'; use auto, cpu or cuda", device);
    return NULL;
}
