/* Many allocations with one lifetime. Start from {0}. */
#pragma once

#include "base/common.h"

typedef struct {
    struct arena_block *newest;
    size_t total; /* bytes taken from malloc */
} arena;

/* Zeroed and aligned for any type; NULL when memory runs out. */
void *arena_alloc(arena *a, size_t count, size_t size);
/* A NUL-terminated copy. */
char *arena_copy(arena *a, const void *data, size_t size);
void arena_free(arena *a);
