#include "backend/device.h"

#include "backend/offload.h"
#include "backend/tracing.h"

#include <stdlib.h>

device *device_new(backend *b, weft_error *err) {
    if (!b) return NULL;
    device *d = calloc(1, sizeof *d);
    if (!d) {
        b->destroy(b);
        return NULL_MEMORY(err);
    }
    d->backend = b;
    return d;
}

bool device_add_host(device *d, backend *host, weft_error *err) {
    d->host = host;
    return host && (d->offload = offload_new(d->backend, host, err));
}

void device_free(device *d) {
    if (!d) return;
    offload_free(d->offload);
    if (d->host) d->host->destroy(d->host);
    d->backend->destroy(d->backend);
    bytes_free(&d->pending);
    bytes_free(&d->owed_reads);
    bytes_free(&d->arrived);
    free(d);
}

void device_enqueue(device *d, op_kind kind, const void *arguments, size_t size) {
    operation *op = bytes_extend(&d->pending, sizeof *op);
    if (!op) return; /* the failure sticks in the list, and device_read reports it */
    op->kind = kind;
    memcpy(&op->copy, arguments, size); /* all members of the union begin at this address */
}

void device_submit(device *d) {
    const operation *ops = (const operation *)d->pending.data;
    size_t count = d->pending.length / sizeof *ops;
    if (!count || d->pending.failed) return;
    if (d->offload) offload_submit(d->offload, ops, count);
    else submit_traced(d->backend, ops, count);
    bytes_truncate(&d->pending, 0);
}

void device_write(device *d, buffer *to, const void *data, uint64_t size) {
    device_submit(d);
    d->backend->write(d->backend, to, data, size);
}

bool device_read(device *d, void *data, buffer *from, uint64_t size, weft_error *err) {
    device_submit(d);
    if (d->pending.failed) return FAIL_MEMORY(err);
    return (!d->offload || offload_check(d->offload, err)) && read_traced(d->backend, data, from, size, err);
}
