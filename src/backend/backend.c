#include "backend/backend.h"

#include "backend/cpu/cpu.h"

#include <string.h>

backend *backend_open(const char *device, int threads, weft_error *err) {
    if (!device || !strcmp(device, "auto") || !strcmp(device, "cpu")) return cpu_open(threads, err);
    if (!strcmp(device, "cuda")) error_set(err, WEFT_ERR_UNSUPPORTED, "this build has no CUDA backend; use the CPU");
    else error_set(err, WEFT_ERR_ARGUMENT, "unknown device '%s'; use auto, cpu or cuda", device);
    return NULL;
}
