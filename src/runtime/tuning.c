#include "runtime/tuning.h"

#include "convert/converted.h"
#include "os/system.h"
#include "os/threads.h"

enum { TUNING_VERSION = 1 };

static const struct {
    const char *name;
    size_t offset;
    int most;
} settings[N_TUNED] = {
    [TUNED_PREFILL_ROWS] = {"prefill_rows", offsetof(tuning, prefill_rows), MAX_TREE_ROWS},
    [TUNED_TILE_TOKENS] = {"tile_tokens", offsetof(tuning, tile_tokens), 64},
    [TUNED_PREFETCH_KIB] = {"prefetch_kib", offsetof(tuning, prefetch_kib), 1 << 10},
};

const char *tuned_name(tuned setting) { return settings[setting].name; }
int *tuned_value(tuning *t, tuned setting) { return (int *)((char *)t + settings[setting].offset); }

static path tuning_file(void) { return path_format("%s/tuning.json", home_folder().text); }

bool tuning_save(int threads, tuning t, weft_error *err) {
    path text =
        path_format("{\"version\": %d, \"cores\": %d, \"threads\": %d", TUNING_VERSION, system_cores(), threads);
    for (tuned i = 0; i < N_TUNED; i++)
        text = path_format("%s, \"%s\": %d%s", text.text, tuned_name(i), *tuned_value(&t, i),
                           i + 1 < N_TUNED ? "" : "}\n");
    return folder_create(home_folder().text, err) && file_write(tuning_file().text, text.text, strlen(text.text), err);
}

static int saved_number(const json *saved, const char *key, int most, int otherwise) {
    int64_t number;
    return json_integer(json_get(saved, key), &number) && number > 0 && number <= most ? (int)number : otherwise;
}

backend *backend_open_tuned(const char *device, int threads, weft_error *err) {
    arena memory = {0};
    const json *saved =
        threads || strcmp(device, "cpu") != 0 ? NULL : json_read_file(&memory, tuning_file().text, NULL);
    bool applies = saved && saved_number(saved, "version", TUNING_VERSION, 0) &&
                   saved_number(saved, "cores", INT32_MAX, 0) == system_cores();
    backend *b = backend_open(device, applies ? saved_number(saved, "threads", MAX_THREADS, 0) : threads, err);
    for (tuned i = 0; b && applies && i < N_TUNED; i++) {
        int *value = tuned_value(&b->tuning, i);
        *value = saved_number(saved, tuned_name(i), settings[i].most, *value);
    }
    arena_free(&memory);
    return b;
}
