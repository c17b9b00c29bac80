/* Where the time goes: spans for a trace file, and their totals. There is one trace for the whole process. */
#pragma once

#include "base/bytes.h"
#include "base/error.h"

/* Spans of one thread nest. While nothing is traced, one costs two tests of a flag. */
typedef struct {
    double start, outer_inner;
} span;

span span_begin(void);
/* `name` is a literal that needs no escapes in JSON. `n_bytes` is what the span read, or 0. */
void span_end(span s, const char *name, uint64_t n_bytes);

/* Something that began at that clock_seconds() and ends now, and may overlap others. It has no share of the totals. */
void trace_interval(const char *name, double start);

/* Call these two while no other thread has spans. Without a file there are only totals. */
bool trace_start(const char *file, weft_error *err);
/* Makes the file appear, in Chrome's trace format, and appends a table of the totals unless `table` is NULL. */
bool trace_finish(bytes *table, weft_error *err);

bool trace_is_on(void);
