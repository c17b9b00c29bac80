#include "store/hub_cache.h"

#include "base/lock.h"
#include "store/hub.h"
#include "store/hub_settings.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MODEL_PREFIX "models--"

enum { MAX_FILE_NAME = 1000, MAX_NOTE_BYTES = 1 << 20, MAX_FOLDER_DEPTH = 16 };

const companion_file companion_files[COMPANION_COUNT] = {
    {"generation_config.json", false}, {"special_tokens_map.json", false}, {"chat_template.jinja", false},
    {"chat_template.json", false},     {"tokenizer_config.json", true},    {"tokenizer.json", true},
};

static path folder_under(const char *parent, const char *name) {
    int owner = (int)strcspn(name, "/");
    return path_format("%s/" MODEL_PREFIX "%.*s--%s", parent, owner, name, name + owner + 1);
}

path cache_model_folder(const char *name) { return folder_under(hub_cache_folder().text, name); }

path cache_lock_folder(const char *name) {
    return folder_under(path_format("%s/.locks", hub_cache_folder().text).text, name);
}

bool is_lowercase_hex(const char *text, size_t digits) {
    return strspn(text, "0123456789abcdef") == digits && !text[digits];
}

bool has_suffix(const char *text, const char *suffix) {
    return strlen(text) >= strlen(suffix) && !strcmp(text + strlen(text) - strlen(suffix), suffix);
}

bool cache_file_name_safe(const char *name) {
    if (strlen(name) > MAX_FILE_NAME) return false;
    for (const char *part = name;;) {
        size_t length = strcspn(part, "/");
        if (length <= 2 && strspn(part, ".") == length) return false; /* "", "." or ".." */
        if (!part[length]) return true;
        part += length + 1;
    }
}

int64_t cache_file_size(const char *name) {
    struct stat status;
    return stat(name, &status) == 0 && S_ISREG(status.st_mode) ? status.st_size : -1;
}

const json *shard_map(const json *index) {
    const json *map = json_get(index, "weight_map");
    if (!json_is(map, JSON_OBJECT) || map->length == 0) return NULL;
    for (size_t i = 0; i < map->length; i++)
        if (!cache_file_name_safe(json_string(&map->members[i].value, ""))) return NULL;
    return map;
}

/* ---- Finding ---- */

static bool holds(const char *folder, const char *file) { return is_file(path_format("%s/%s", folder, file).text); }

static bool holds_weights(const char *snapshot, arena *memory) {
    if (holds(snapshot, SINGLE_WEIGHTS_FILE)) return true;
    const json *map = shard_map(json_read_file(memory, path_format("%s/" SHARD_INDEX_FILE, snapshot).text, NULL));
    const char *checked = "";
    for (size_t i = 0; map && i < map->length; i++) {
        const char *shard = map->members[i].value.text;
        if (strcmp(shard, checked) != 0 && !holds(snapshot, shard)) return false;
        checked = shard;
    }
    return map != NULL;
}

static bool holds_companions(const char *folder, const char *commit, const char *snapshot, arena *memory) {
    path absent = path_format("%s/.no_exist/%s", folder, commit);
    const json *listed =
        json_get(json_read_file(memory, path_format("%s/trees/%s.json", folder, commit).text, NULL), "files");
    for (size_t i = 0; i < COMPANION_COUNT; i++) {
        companion_file file = companion_files[i];
        bool expected = listed ? json_get(listed, file.name) != NULL : file.usual;
        if (expected && !holds(snapshot, file.name) && !holds(absent.text, file.name)) return false;
    }
    return true;
}

bool hub_find(const char *name, path *snapshot) {
    if (!hub_name_valid(name)) return false;
    path folder = cache_model_folder(name);
    bytes reference = {0};
    arena memory = {0};
    bool found = file_read_text(path_format("%s/refs/main", folder.text).text, MAX_NOTE_BYTES, &reference, NULL);
    bytes_truncate(&reference, strcspn(bytes_text(&reference), "\n"));
    const char *commit = bytes_text(&reference);
    path files = path_format("%s/snapshots/%s", folder.text, commit);
    found = found && is_lowercase_hex(commit, COMMIT_DIGITS) && holds(files.text, CONFIG_FILE) &&
            holds_companions(folder.text, commit, files.text, &memory) && holds_weights(files.text, &memory);
    if (found) *snapshot = files;
    arena_free(&memory);
    bytes_free(&reference);
    return found;
}

/* ---- Listing ---- */

/* The next entry but "." and "..", or NULL. Accepts NULL. */
static const char *next_entry(DIR *folder) {
    for (const struct dirent *entry; folder && (entry = readdir(folder));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0) return entry->d_name;
    return NULL;
}

typedef struct {
    uint64_t bytes;
    bool has_weights, has_partial_file;
} survey;

/* A link among the blobs leads to the store that models share, and counts. One in a snapshot leads to a blob. */
static void survey_folder(const char *name, bool count_links, int depth, survey *out) {
    DIR *folder = depth < MAX_FOLDER_DEPTH ? opendir(name) : NULL;
    for (const char *entry; (entry = next_entry(folder));) {
        path child = path_format("%s/%s", name, entry);
        struct stat status;
        if (lstat(child.text, &status) != 0) continue;
        int64_t size = cache_file_size(child.text);
        if (S_ISDIR(status.st_mode)) survey_folder(child.text, count_links, depth + 1, out);
        if (size < 0) continue;
        if (count_links || !S_ISLNK(status.st_mode)) out->bytes += (uint64_t)size;
        out->has_weights |= has_suffix(entry, ".safetensors");
        out->has_partial_file |= has_suffix(entry, ".incomplete");
    }
    if (folder) closedir(folder);
}

static bool add_model(const char *entry, arena *memory, bytes *models) {
    if (strncmp(entry, MODEL_PREFIX, strlen(MODEL_PREFIX)) != 0) return true;
    const char *owner = entry + strlen(MODEL_PREFIX), *dashes = strstr(owner, "--");
    if (!dashes) return true;
    path name = path_format("%.*s/%s", (int)(dashes - owner), owner, dashes + 2), snapshot;
    if (!hub_name_valid(name.text)) return true;
    path folder = cache_model_folder(name.text);
    survey found = {0};
    survey_folder(path_format("%s/blobs", folder.text).text, true, 0, &found);
    survey_folder(path_format("%s/snapshots", folder.text).text, false, 0, &found);
    if (!found.has_weights && !found.has_partial_file) return true;
    hub_model model = {arena_copy(memory, name.text, strlen(name.text)), found.bytes, hub_find(name.text, &snapshot)};
    bytes_append(models, &model, sizeof model);
    return model.name && !models->failed;
}

static int compare_models(const void *a, const void *b) {
    return strcmp(((const hub_model *)a)->name, ((const hub_model *)b)->name);
}

bool hub_list(arena *memory, hub_model **models, size_t *count, weft_error *err) {
    *models = NULL, *count = 0;
    path cache = hub_cache_folder();
    DIR *folder = opendir(cache.text);
    if (!folder) return errno == ENOENT || file_fail(err, "read", cache.text);
    bytes found = {0};
    bool ok = true;
    for (const char *entry; ok && (entry = next_entry(folder));) ok = add_model(entry, memory, &found);
    closedir(folder);
    *models = ok ? (hub_model *)arena_copy(memory, bytes_text(&found), found.length) : NULL;
    if (*models) qsort(*models, *count = found.length / sizeof **models, sizeof **models, compare_models);
    bytes_free(&found);
    return *models || FAIL_MEMORY(err);
}

/* ---- Removing ---- */

/* huggingface_hub may keep a large file once for all models, in blobs/ at the top of the cache, beside a list of the
 * links that lead to it. Deletes the file if none of those is left; in any doubt it stays. */
static void remove_if_unused(const char *shared) {
    path list = path_format("%s.refs", shared), cache = hub_cache_folder();
    bytes links = {0};
    int lock = -1;
    bool unused = lock_acquire(&lock, path_format("%s.lock", shared).text, (progress){0}, NULL) &&
                  file_read_text(list.text, MAX_NOTE_BYTES, &links, NULL);
    char *rest = links.data;
    for (const char *link; unused && (link = strsep(&rest, "\n"));)
        unused = access(path_format("%s/%s", cache.text, link).text, F_OK) != 0 ? errno == ENOENT : !*link;
    if (unused && unlink(shared) == 0) unlink(list.text);
    lock_release(lock);
    bytes_free(&links);
}

static void release_shared_blobs(const char *model_folder) {
    path blobs = path_format("%s/blobs", model_folder);
    char *store = realpath(path_format("%s/blobs", hub_cache_folder().text).text, NULL);
    DIR *folder = store ? opendir(blobs.text) : NULL;
    for (const char *entry; (entry = next_entry(folder));) {
        path link = path_format("%s/%s", blobs.text, entry);
        char *target = realpath(link.text, NULL);
        bool shared = target && !strncmp(target, store, strlen(store)) && target[strlen(store)] == '/';
        if (shared && unlink(link.text) == 0) remove_if_unused(target);
        free(target);
    }
    if (folder) closedir(folder);
    free(store);
}

bool hub_remove(const char *name, weft_error *err) {
    if (!hub_name_valid(name) || !is_folder(cache_model_folder(name).text))
        return FAIL(err, WEFT_ERR_NOT_FOUND, "%.200s is not in %s; `weft list` shows what is", name,
                    hub_cache_folder().text);
    path folder = cache_model_folder(name);
    /* First, so that a half-removed model does not look whole. */
    if (!file_remove_tree(path_format("%s/refs", folder.text).text, err)) return false;
    release_shared_blobs(folder.text);
    return file_remove_tree(folder.text, err);
}
