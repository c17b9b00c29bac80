/* A backend that holds nothing and runs nothing, on which models are loaded to find out how much memory they need. */
#include "backend/device.h"

#include <stdlib.h>

static void destroy(backend *b) { free(b); }

/* Nobody looks behind a buffer but its backend, so any address will do. */
static buffer *allocate(backend *b, uint64_t size) {
    (void)size;
    return (buffer *)b;
}

static void release(backend *b, buffer *memory, uint64_t size) {
    (void)b;
    (void)memory;
    (void)size;
}

/* Weights take memory even where a backend reads them from their mapped file. */
static uint64_t upload_bytes(const backend *b, const matrix *m, bool dense) {
    (void)b;
    (void)dense;
    return weight_matrix_bytes(m->type, m->rows, m->cols);
}

static void upload(backend *b, matrix *m, const void *data, buffer *to) {
    (void)b;
    (void)data;
    m->data = to;
}

static void write_nothing(backend *b, buffer *to, const void *data, uint64_t size) {
    (void)b;
    (void)to;
    (void)data;
    (void)size;
}

static void run_nothing(backend *b, const operation *ops, size_t count) {
    (void)b;
    (void)ops;
    (void)count;
}

/* A trace waits for every operation. */
static bool read_nothing(backend *b, void *data, buffer *from, uint64_t size, weft_error *err) {
    (void)b;
    (void)data;
    (void)from;
    return !size || FAIL(err, WEFT_ERR_DEVICE, "a device that only counts bytes has none to read");
}

device *device_new_sizing(const device *real, weft_error *err) {
    backend *b = malloc(sizeof *b);
    if (!b) return NULL_MEMORY(err);
    *b = *real->backend;
    b->destroy = destroy;
    b->allocate = allocate;
    b->release = release;
    b->upload_bytes = upload_bytes;
    b->upload = upload;
    b->write = write_nothing;
    b->submit = run_nothing;
    b->available_memory = NULL;
    b->read = read_nothing;
    b->time_reading = NULL;
    device *d = device_new(b, err);
    if (d) d->sizing = true;
    return d;
}
