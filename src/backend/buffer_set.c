/* Who owns which of a device's memory. */
#include "backend/device.h"

#include "backend/offload.h"
#include "os/mapping.h"

enum { ALIGNMENT = 256, LARGEST_SLAB = 64 << 20, LARGEST_SHARING = LARGEST_SLAB / 8 };

typedef struct {
    backend *backend;
    buffer *memory;
    uint64_t size;
} allocation;

static buffer *allocate_on(buffer_set *set, backend *b, uint64_t size, weft_error *err) {
    allocation a = {.backend = b, .size = ROUND_UP(MAX(size, 1), MAX(b->granule, 1))};
    if (!(a.memory = b->allocate(b, a.size))) {
        backend_fail_memory(b, err);
        return NULL;
    }
    bytes_append(&set->allocations, &a, sizeof a);
    if (set->allocations.failed) {
        b->release(b, a.memory, a.size);
        return NULL_MEMORY(err);
    }
    if (b == set->device->backend) set->device->allocated_bytes += a.size;
    return a.memory;
}

/* A GPU hands out memory in steps of megabytes, and a mixture of experts has tens of thousands of small matrices. So
 * those share slabs, which double in size so that a small set wastes little. */
buffer *buffer_set_allocate(buffer_set *set, uint64_t size, weft_error *err) {
    backend *b = set->device->backend;
    if (!b->granule || size > LARGEST_SHARING) return allocate_on(set, b, size, err);
    size = ROUND_UP(MAX(size, 1), ALIGNMENT);
    if (size > set->slab_left) {
        set->slab_bytes = ROUND_UP(MAX(MIN(2 * set->slab_bytes, LARGEST_SLAB), size), b->granule);
        set->slab = allocate_on(set, b, set->slab_bytes, err);
        set->slab_left = set->slab ? set->slab_bytes : 0;
        if (!set->slab) return NULL;
    }
    set->slab_left -= size;
    return buffer_at(set->slab, set->slab_left);
}

bool buffer_set_upload(buffer_set *set, matrix *m, const void *data, bool dense, weft_error *err) {
    device *d = set->device;
    backend *b = m->on_host ? d->host : d->backend;
    uint64_t size = b->upload_bytes(b, m, dense);
    buffer *to = NULL;
    if (size && !(to = m->on_host ? allocate_on(set, b, size, err) : buffer_set_allocate(set, size, err))) return false;
    device_submit(d);
    b->upload(b, m, data, to);
    if (dense && m->data == data) mapping_prefer_large_pages(data, matrix_bytes(m));
    if (to || !m->data || m->data == data) return true;
    bytes_append(&set->allocations, &(allocation){.backend = b, .memory = m->data}, sizeof(allocation));
    return !set->allocations.failed || FAIL_MEMORY(err);
}

void buffer_set_free(buffer_set *set) {
    device *d = set->device;
    const allocation *all = (const allocation *)set->allocations.data;
    size_t count = set->allocations.length / sizeof *all;
    if (count) device_submit(d);
    if (count && d->offload) offload_forget_constants(d->offload);
    for (const allocation *a = all; count--; a++) {
        a->backend->release(a->backend, a->memory, a->size);
        if (a->backend == d->backend) d->allocated_bytes -= a->size;
    }
    bytes_free(&set->allocations);
    *set = (buffer_set){.device = d};
}
