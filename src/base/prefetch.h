#pragma once

#include <stddef.h>
#include <stdint.h>

/* Asks for the line at base + offset, which may lie past the end of anything. */
static inline void prefetch(const void *base, size_t offset) {
    __builtin_prefetch((const void *)((uintptr_t)base + offset), 0, 2); /* NOLINT(performance-no-int-to-ptr) */
}
