/* A device: one backend with its memory and its threads, which any number of models may share, one thread at a time.
 *
 * Operations are collected in a list, and the backend gets the list whole when it is submitted. Every write, read,
 * upload and release submits it first, so all of them take effect in the order of the calls. */
#pragma once

#include "backend/backend.h"
#include "base/bytes.h"

typedef struct {
    backend *backend;
    const backend_entry *kind; /* if it was chosen by name */
    backend *host;             /* the CPU, if matrices can be offloaded to it; else NULL */
    struct offload *offload;
    bytes pending;             /* the operations that have yet to be submitted */
    bytes owed_reads, arrived; /* for device_read_later: what has yet to be read, and what has been */
    bool sizing;               /* it runs nothing and holds nothing: see device_new_sizing */
    uint64_t allocated_bytes;
} device;

/* Takes over the backend, also on failure. `b` may be NULL, if opening it has failed and set `err`. */
device *device_new(backend *b, weft_error *err);

/* Lets the device offload matrices to `host`, the CPU. Takes over `host` as device_new does. */
bool device_add_host(device *d, backend *host, weft_error *err);

/* A device with the properties of `real` that only counts what is allocated on it. Loading a model on it checks the
 * model and measures it, without reading its matrices. */
device *device_new_sizing(const device *real, weft_error *err);

/* Free its buffer sets first. Accepts NULL. */
void device_free(device *d);

/* ---- Work ---- */

void device_enqueue(device *d, op_kind kind, const void *arguments, size_t size);

/* enqueue_matmul(d, &(op_matmul){...}), and so on for each operation. */
#define DEFINE_ENQUEUE(name, constant, span)                                                                           \
    static inline void enqueue_##name(device *d, const op_##name *op) { device_enqueue(d, constant, op, sizeof *op); }
FOR_EACH_OP(DEFINE_ENQUEUE)
#undef DEFINE_ENQUEUE

/* Hands the list to the backend. The CPU runs it before this returns, and a GPU only starts to. */
void device_submit(device *d);

/* `data` is free to change on return. */
void device_write(device *d, buffer *to, const void *data, uint64_t size);

/* Waits for all work, and reports any that failed. A failure is permanent. */
bool device_read(device *d, void *data, buffer *from, uint64_t size, weft_error *err);
static inline bool device_wait(device *d, weft_error *err) { return device_read(d, NULL, NULL, 0, err); }

/* ---- Memory ---- */

/* Buffers with one owner and one lifetime. Start from {.device = d}. */
typedef struct {
    device *device;
    bytes allocations;
    buffer *slab; /* what is left of the newest allocation that small buffers share */
    uint64_t slab_left, slab_bytes;
} buffer_set;

/* The memory is zeroed. Returns NULL on failure. */
buffer *buffer_set_allocate(buffer_set *set, uint64_t size, weft_error *err);

/* Gives the matrix its weights, on the host if it is `on_host`. `data` must outlive the set, since the backend may
 * read it where it lies. `dense` says that every pass reads all of the matrix. */
bool buffer_set_upload(buffer_set *set, matrix *m, const void *data, bool dense, weft_error *err);

/* Releases every buffer. The set is then empty and usable. Accepts a set of zeros. */
void buffer_set_free(buffer_set *set);
