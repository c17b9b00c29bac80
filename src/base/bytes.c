#include "base/bytes.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Returns `items` with room for used + more + 1 of them, or NULL. */
static void *with_room(void *items, size_t *capacity, size_t used, size_t more, size_t item_size) {
    if (more < *capacity - used) return items;
    if (more > SIZE_MAX / 4 / item_size - used) return NULL;
    size_t wanted = MAX(used + more + 1, *capacity * 2 + 32);
    void *grown = realloc(items, wanted * item_size);
    if (grown) *capacity = wanted;
    return grown;
}

void *bytes_extend(bytes *b, size_t size) {
    char *data = b->failed ? NULL : with_room(b->data, &b->capacity, b->length, size, 1);
    if (!data) {
        b->failed = true;
        return NULL;
    }
    b->data = data;
    b->length += size;
    data[b->length] = 0;
    return data + b->length - size;
}

void bytes_append(bytes *b, const void *data, size_t size) {
    void *end = bytes_extend(b, size);
    if (end && size) memcpy(end, data, size);
}

void bytes_append_text(bytes *b, const char *text) { bytes_append(b, text, strlen(text)); }

void bytes_printf(bytes *b, const char *format, ...) {
    va_list args;
    va_start(args, format);
    int size = vsnprintf(NULL, 0, format, args);
    va_end(args);
    char *end = bytes_extend(b, (size_t)size);
    if (!end) return;
    va_start(args, format);
    vsnprintf(end, (size_t)size + 1, format, args);
    va_end(args);
}

void bytes_truncate(bytes *b, size_t length) {
    if (length < b->length) b->data[b->length = length] = 0;
}

void bytes_drop_front(bytes *b, size_t size) {
    if (!size) return;
    memmove(b->data, b->data + size, b->length - size);
    bytes_truncate(b, b->length - size);
}

void bytes_free(bytes *b) {
    free(b->data);
    *b = (bytes){0};
}

void token_list_append(token_list *list, const int32_t *ids, size_t count) {
    int32_t *grown = list->failed ? NULL : with_room(list->ids, &list->capacity, list->count, count, sizeof *ids);
    if (!grown) {
        list->failed = true;
        return;
    }
    list->ids = grown;
    if (count) memcpy(grown + list->count, ids, count * sizeof *ids);
    list->count += count;
}

void token_list_free(token_list *list) {
    free(list->ids);
    *list = (token_list){0};
}
