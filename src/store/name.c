/* Model names. A valid one is safe in a URL and as part of a file name. */
#include "store/hub.h"

#include <string.h>

enum { MAX_PART = 96, MAX_TAG = 200 };

static const char LETTERS[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";

/* The length of the owner or repository name that begins `text`, or 0 if the hub would not allow it. */
static size_t part_length(const char *text) {
    size_t length = strspn(text, LETTERS);
    return length == 0 || length > MAX_PART || strchr("-.", text[0]) || strchr("-.", text[length - 1]) ? 0 : length;
}

path hub_repository(const char *name) { return path_format("%.*s", (int)strcspn(name, ":"), name); }

const char *hub_tag(const char *name) {
    const char *colon = strchr(name, ':');
    return colon ? colon + 1 : NULL;
}

bool hub_name_valid(const char *name) {
    const char *tag = hub_tag(name);
    if (tag && (!*tag || tag[strspn(tag, LETTERS)] || strlen(tag) > MAX_TAG)) return false;
    path repository = hub_repository(name);
    size_t owner = part_length(repository.text);
    if (owner == 0 || name[owner] != '/') return false;
    const char *rest = repository.text + owner + 1;
    size_t length = part_length(rest);
    /* The cache writes the slash as "--". */
    return length > 0 && !rest[length] && !strstr(repository.text, "--") && !strstr(repository.text, "..");
}
