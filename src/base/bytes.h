/* A growable run of bytes. Start from {0}. A failed allocation sticks, so a writer checks `failed` once, at the end. */
#pragma once

#include "base/common.h"

typedef struct {
    char *data; /* NUL-terminated after any append; from malloc */
    size_t length, capacity;
    bool failed;
} bytes;

/* Adds `size` uninitialised bytes and returns them, or NULL. */
void *bytes_extend(bytes *b, size_t size);
void bytes_append(bytes *b, const void *data, size_t size);
void bytes_append_text(bytes *b, const char *text);
void bytes_printf(bytes *b, const char *format, ...) __attribute__((format(printf, 2, 3)));
void bytes_truncate(bytes *b, size_t length);
void bytes_drop_front(bytes *b, size_t size);
void bytes_free(bytes *b);

/* The contents as a string, even before the first append. */
static inline const char *bytes_text(const bytes *b) { return b->data ? b->data : ""; }

/* Token ids, grown the same way. */
typedef struct {
    int32_t *ids; /* from malloc */
    size_t count, capacity;
    bool failed;
} token_list;

void token_list_append(token_list *list, const int32_t *ids, size_t count);
void token_list_free(token_list *list);

static inline bool token_list_has(const token_list *list, int32_t id) {
    for (size_t i = 0; i < list->count; i++)
        if (list->ids[i] == id) return true;
    return false;
}
