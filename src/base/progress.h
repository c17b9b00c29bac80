/* A caller's progress callback, carried through a long job. */
#pragma once

#include "base/error.h"

typedef struct {
    weft_progress_fn *report; /* may be NULL */
    void *user;
} progress;

/* Both fail with WEFT_ERR_CANCELLED when the callback asks to stop. */
bool progress_step(progress p, const char *step, uint64_t done, uint64_t total, weft_error *err);
bool progress_notice(progress p, weft_error *err, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* A size as people read it, such as "3.4 GB": printf("%s", human_bytes(n).text). */
typedef struct {
    char text[24];
} short_text;
short_text human_bytes(uint64_t bytes);
short_text human_seconds(double seconds);
