/* Keeps the experts that were used last, and reads the others from their files when a pass asks for them. */
#pragma once

#include "backend/backend.h"

typedef struct expert_cache expert_cache;

expert_cache *expert_cache_new(const expert_cache_plan *plan, weft_error *err);
void expert_cache_free(expert_cache *c);

/* An expert that a pass needs. */
typedef struct {
    expert *stored;
    expert loaded; /* the same in memory, once it is ready */
    enum { WANTED, COMING, READY, DONE } progress;
} expert_request;

/* Starts reading as many of them as there is room for, and marks those in memory as READY; with `wait`, at
 * least one. Those that were READY become DONE, and may be dropped. False when all are done. */
bool expert_cache_advance(expert_cache *c, expert_request *requests, int count, bool wait);

/* Fails if a read ever has. The pass that waited for it went on with wrong weights. */
bool expert_cache_check(expert_cache *c, weft_error *err);
expert_totals expert_cache_totals(expert_cache *c);
