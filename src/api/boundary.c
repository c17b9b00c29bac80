/* Memory and structs that cross between the library and its caller. */
#include "api/api.h"

#include <stdlib.h>
#include <string.h>

const char *weft_version(void) { return WEFT_VERSION; }

void weft_free(void *memory) { free(memory); }

bool struct_check(const void *theirs, weft_error *err) {
    size_t their_size = *(const size_t *)theirs;
    return (their_size > sizeof(size_t) && their_size <= 4096) ||
           FAIL(err, WEFT_ERR_ARGUMENT, "set the `size` field to sizeof the struct");
}

bool struct_import(void *ours, size_t size, const void *theirs, weft_error *err) {
    if (!struct_check(theirs, err)) return false;
    size_t their_size = *(const size_t *)theirs;
    for (size_t i = size; i < their_size; i++)
        if (((const char *)theirs)[i])
            return FAIL(err, WEFT_ERR_UNSUPPORTED,
                        "an option is newer than weft " WEFT_VERSION "; upgrade the library");
    memset(ours, 0, size);
    memcpy(ours, theirs, MIN(size, their_size));
    return true;
}

void struct_export(void *theirs, const void *ours, size_t size) {
    if (!struct_check(theirs, NULL)) return;
    size_t their_size = *(const size_t *)theirs;
    memset(theirs, 0, their_size);
    memcpy(theirs, ours, MIN(size, their_size));
    *(size_t *)theirs = their_size;
}

bool tokens_export(bool ok, token_list *list, int32_t **tokens, size_t *count, weft_error *err) {
    ok = ok && (!list->failed || FAIL_MEMORY(err));
    if (!ok) token_list_free(list);
    *tokens = list->ids;
    *count = list->count;
    return ok;
}
