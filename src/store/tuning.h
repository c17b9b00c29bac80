/* What `weft tune` found for this machine's CPU, in WEFT_HOME/tuning.json. None of it changes a bit of any result. */
#pragma once

#include "backend/backend.h"

typedef struct {
    int threads, prefill_rows;
} tuning;

bool tuning_save(tuning t, weft_error *err);

/* As backend_open, but a CPU whose threads are not given takes the saved tuning. That is ignored if it is damaged, or
 * was made for another number of cores. */
backend *backend_open_tuned(const char *device, int threads, weft_error *err);
