#include "store/tuning.h"

#include "base/system.h"
#include "base/threads.h"
#include "store/converted.h"

static path tuning_file(void) { return path_format("%s/tuning.json", home_folder().text); }

bool tuning_save(tuning t, weft_error *err) {
    path text = path_format("{\"cores\": %d, \"threads\": %d, \"prefill_rows\": %d}\n", system_cores(), t.threads,
                            t.prefill_rows);
    return folder_create(home_folder().text, err) && file_write(tuning_file().text, text.text, strlen(text.text), err);
}

static int saved_number(const json *saved, const char *key, int most) {
    int64_t number;
    return json_integer(json_get(saved, key), &number) && number > 0 && number <= most ? (int)number : 0;
}

backend *backend_open_tuned(const char *device, int threads, weft_error *err) {
    arena memory = {0};
    const json *saved =
        threads || strcmp(device, "cpu") != 0 ? NULL : json_read_file(&memory, tuning_file().text, NULL);
    tuning t = {threads, 0};
    if (saved && saved_number(saved, "cores", INT32_MAX) == system_cores())
        t = (tuning){saved_number(saved, "threads", MAX_THREADS), saved_number(saved, "prefill_rows", MAX_PASS_ROWS)};
    arena_free(&memory);
    backend *b = backend_open(device, t.threads, err);
    if (b && t.prefill_rows) b->prefill_rows = t.prefill_rows;
    return b;
}
