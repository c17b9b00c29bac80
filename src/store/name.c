/* Model names. A valid one is safe in a URL and as part of a file name. */
#include "store/hub.h"

#include <string.h>

enum { MAX_PART = 96 };

/* The length of the owner or repository name that begins `text`, or 0 if the hub would not allow it. */
static size_t part_length(const char *text) {
    size_t length = strspn(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.");
    return length == 0 || length > MAX_PART || strchr("-.", text[0]) || strchr("-.", text[length - 1]) ? 0 : length;
}

bool hub_name_valid(const char *name) {
    size_t owner = part_length(name);
    if (owner == 0 || name[owner] != '/') return false;
    const char *repository = name + owner + 1;
    size_t length = part_length(repository);
    /* The cache writes the slash as "--". */
    return length > 0 && !repository[length] && !strstr(name, "--") && !strstr(name, "..");
}
