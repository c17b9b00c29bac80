#include "backend/backend.h"

#include "backend/cpu/cpu.h"
#include "backend/cuda/cuda.h"
#include "base/trace.h"

#include <string.h>

#ifndef WEFT_CUDA
backend *cuda_open(weft_error *err) {
    error_set(err, WEFT_ERR_NOT_FOUND,
              "this build has no CUDA backend; build weft where nvcc is installed, or use the CPU");
    return NULL;
}
#endif

/* A device that has failed allocates nothing either, and knows better why. */
bool backend_fail_memory(backend *b, weft_error *err) {
    return b->read(b, NULL, NULL, 0, err) &&
           FAIL(err, WEFT_ERR_MEMORY, "out of %s; close other programs or use a smaller model", memory_name(b));
}

bool backend_check_name(const char *device, weft_error *err) {
    return !device || !strcmp(device, "auto") || !strcmp(device, "cpu") || !strcmp(device, "cuda") ||
           FAIL(err, WEFT_ERR_ARGUMENT, "unknown device '%s'; use auto, cpu or cuda", device);
}

backend *backend_open(const char *device, int threads, weft_error *err) {
    backend *b = strcmp(device, "cuda") == 0 ? cuda_open(err) : cpu_open(threads, err);
    return b && trace_is_on() ? backend_traced(b, err) : b;
}
