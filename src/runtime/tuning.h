/* What `weft tune` found for this machine's CPU, in WEFT_HOME/tuning.json. None of it changes a bit of any result. */
#pragma once

#include "backend/backend.h"

typedef enum { TUNED_PREFILL_ROWS, TUNED_TILE_TOKENS, TUNED_PREFETCH_KIB, N_TUNED } tuned;

const char *tuned_name(tuned setting);
int *tuned_value(tuning *t, tuned setting);

bool tuning_save(int threads, tuning t, weft_error *err);

/* As backend_open, but a CPU whose threads are not given takes the saved tuning. That is ignored if it is damaged, of a
 * later version, or was made for another number of cores. */
backend *backend_open_tuned(const char *device, int threads, weft_error *err);
