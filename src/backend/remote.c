#include "backend/remote.h"

#include "backend/tracing.h"
#include "base/arena.h"
#include "os/system.h"

#include <stdalign.h>
#include <stdlib.h>

enum { LARGEST_BACKLOG = 16 << 20, SMALLEST_GRANULE = 1 << 16, ALIGNMENT = 64 };

typedef enum { ALLOCATE, RELEASE, MEMORY, UPLOAD_BYTES, UPLOAD, WRITE, SUBMIT, READ, PASS_ON, TAKE_OVER, CLOSE } verb;

/* A message is a row of these, each followed by its payload. */
typedef struct {
    verb verb;
    int number; /* a rank, or whether a matrix is dense */
    buffer *at;
    uint64_t size, payload;
} order;

/* What was read follows it. */
typedef struct {
    weft_error failure;
    uint64_t number;
    matrix matrix; /* its `data` is also the result of ALLOCATE */
} answer;

/* In one of the shared files, or with a `file` of -1 in the payload. */
typedef struct {
    int64_t file;
    uint64_t offset, size;
} place;

typedef struct {
    matrix matrix;
    place data, scales;
} upload_order;

static bool has_host_scales(const matrix *m) { return m->type == WEIGHT_FP4 && m->by_rows; }

/* ---- The side that uses it ---- */

typedef struct {
    backend base;
    const courier *courier;
    int rank;
    shared_files files;
    bytes out, in;
    int n_unsent, n_owed; /* orders with an answer: in `out`, and sent */
    bytes arrived;        /* what the answers to device_read_later have brought */
    weft_error failure;
} remote;

static void flush(remote *r) {
    if (r->out.failed && !r->failure.code) (void)FAIL_MEMORY(&r->failure);
    if (r->out.length && !r->failure.code && r->courier->send(r->rank, &r->out, &r->failure)) r->n_owed += r->n_unsent;
    r->n_unsent = 0;
    bytes_free(&r->out);
}

/* Returns room for the payload, or NULL. */
static char *add_order(remote *r, order o) {
    if (r->out.length > LARGEST_BACKLOG) flush(r);
    bytes_append(&r->out, &o, sizeof o);
    return bytes_extend(&r->out, ROUND_UP(o.payload, alignof(order)));
}

static void tell(remote *r, order o, const void *payload) {
    char *room = add_order(r, o);
    if (room && payload) memcpy(room, payload, o.payload);
}

/* After a failure it is all zeros. */
static answer next_answer(remote *r) {
    answer a = {0};
    flush(r);
    if (!r->failure.code && r->courier->receive(r->rank, &r->in, &r->failure)) {
        memcpy(&a, r->in.data, sizeof a);
        r->n_owed--;
    }
    if (a.failure.code) r->failure = a.failure;
    return r->failure.code ? (answer){0} : a;
}

static void receive_owed(remote *r) {
    next_answer(r);
    if (!r->failure.code) bytes_append(&r->arrived, r->in.data + sizeof(answer), r->in.length - sizeof(answer));
}

static answer await_answer(remote *r) {
    r->n_unsent++;
    flush(r);
    while (r->n_owed > 1 && !r->failure.code) receive_owed(r);
    return next_answer(r);
}

static answer ask(remote *r, order o, const void *payload) {
    tell(r, o, payload);
    return await_answer(r);
}

/* A far side that has only failed to compute must still hear this, and be rid of its answers. */
static void destroy(backend *b) {
    remote *r = (remote *)b;
    flush(r);
    while (r->n_owed && r->courier->receive(r->rank, &r->in, NULL)) r->n_owed--;
    r->failure.code = WEFT_OK;
    tell(r, (order){.verb = CLOSE}, NULL);
    flush(r);
    bytes_free(&r->in);
    bytes_free(&r->arrived);
    free(r);
}

/* The far side checks what it is given, and fails. */
static bool supports(const backend *b, op_kind op, weight_type type) {
    (void)b;
    (void)op;
    (void)type;
    return true;
}

static buffer *allocate(backend *b, uint64_t size) {
    return ask((remote *)b, (order){.verb = ALLOCATE, .size = size}, NULL).matrix.data;
}

/* Only the far side knows whether an upload left anything to release, and does so itself. */
static void release(backend *b, buffer *memory, uint64_t size) {
    if (size) tell((remote *)b, (order){.verb = RELEASE, .at = memory, .size = size}, NULL);
}

static uint64_t available_memory(backend *b) { return ask((remote *)b, (order){.verb = MEMORY}, NULL).number; }

static uint64_t upload_bytes(const backend *b, const matrix *m, bool dense) {
    return ask((remote *)b, (order){.verb = UPLOAD_BYTES, .number = dense, .payload = sizeof *m}, m).number;
}

/* `end` is that of the payload so far. */
static place place_of(const remote *r, const void *data, uint64_t size, uint64_t *end) {
    for (size_t i = 0; i < r->files.count; i++) {
        uint64_t offset = (uintptr_t)data - (uintptr_t)r->files.list[i].data;
        if (offset < r->files.list[i].size) return (place){.file = (int64_t)i, .offset = offset, .size = size};
    }
    *end += size;
    return (place){.file = -1, .offset = *end - size, .size = size};
}

static void upload(backend *b, matrix *m, const void *data, buffer *to) {
    remote *r = (remote *)b;
    uint64_t size = weight_is_float(m->type) ? matrix_row_bytes(m) * (uint64_t)m->rows : matrix_bytes(m);
    uint64_t end = sizeof(upload_order);
    upload_order u = {.matrix = *m, .data = place_of(r, data, size, &end)};
    if (has_host_scales(m)) u.scales = place_of(r, m->block_scales, size / (FP4_BLOCK / 2), &end);
    char *room = add_order(r, (order){.verb = UPLOAD, .at = to, .payload = end});
    if (room) memcpy(room, &u, sizeof u);
    if (room && u.data.file < 0) memcpy(room + u.data.offset, data, size);
    if (room && u.scales.file < 0) memcpy(room + u.scales.offset, m->block_scales, u.scales.size);
    answer a = await_answer(r);
    if (!r->failure.code) *m = a.matrix;
}

static void write_buffer(backend *b, buffer *to, const void *data, uint64_t size) {
    tell((remote *)b, (order){.verb = WRITE, .at = to, .payload = size}, data);
}

static void submit(backend *b, const operation *ops, size_t count) {
    tell((remote *)b, (order){.verb = SUBMIT, .payload = count * sizeof *ops}, ops);
}

static bool read_buffer(backend *b, void *data, buffer *from, uint64_t size, weft_error *err) {
    remote *r = (remote *)b;
    ask(r, (order){.verb = READ, .at = from, .size = size}, NULL);
    if (r->failure.code) return FAIL(err, r->failure.code, "%s", r->failure.message);
    if (size) memcpy(data, r->in.data + sizeof(answer), size);
    return true;
}

backend *remote_open(const courier *c, int rank, const backend *far, shared_files files, weft_error *err) {
    remote *r = calloc(1, sizeof *r);
    if (!r) return NULL_MEMORY(err);
    *r = (remote){.base = {.threads = far->threads,
                           .tuning = far->tuning,
                           .max_rows = far->max_rows,
                           .free_rows = far->free_rows,
                           .slow_reads = true,
                           .separate_memory = far->separate_memory,
                           .lazy_memory = far->lazy_memory,
                           .granule = MAX(far->granule, SMALLEST_GRANULE),
                           .largest_buffer = far->largest_buffer,
                           .destroy = destroy,
                           .supports = supports,
                           .allocate = allocate,
                           .release = release,
                           .available_memory = available_memory,
                           .upload_bytes = upload_bytes,
                           .upload = upload,
                           .write = write_buffer,
                           .submit = submit,
                           .read = read_buffer},
                  .courier = c,
                  .rank = rank,
                  .files = files};
    memcpy(r->base.name, far->name, sizeof r->base.name);
    memcpy(r->base.driver, far->driver, sizeof r->base.driver);
    return &r->base;
}

/* ---- Between devices ---- */

static remote *remote_of(const device *d) { return d->backend->destroy == destroy ? (remote *)d->backend : NULL; }

void device_dispatch(device *d) {
    device_submit(d);
    if (remote_of(d)) flush(remote_of(d));
}

bool device_carry(device *to_device, buffer *to, device *from_device, buffer *from, uint64_t size, weft_error *err) {
    remote *sender = remote_of(from_device), *receiver = remote_of(to_device);
    if (sender && receiver) {
        device_submit(from_device);
        device_submit(to_device);
        tell(sender, (order){.verb = PASS_ON, .number = receiver->rank, .at = from, .size = size}, NULL);
        flush(sender);
        if (sender->failure.code) return FAIL(err, sender->failure.code, "%s", sender->failure.message);
        tell(receiver, (order){.verb = TAKE_OVER, .number = sender->rank, .at = to, .size = size}, NULL);
        return true;
    }
    void *between = malloc(size);
    bool ok = between ? device_read(from_device, between, from, size, err) : FAIL_MEMORY(err);
    if (ok) device_write(to_device, to, between, size);
    free(between);
    return ok;
}

void device_read_later(device *d, buffer *from, uint64_t size) {
    order reading = {.verb = READ, .at = from, .size = size};
    remote *r = remote_of(d);
    device_submit(d);
    if (!r) {
        bytes_append(&d->owed_reads, &reading, sizeof reading);
        return;
    }
    tell(r, reading, NULL);
    r->n_unsent++;
}

/* A remote device has none here: it reads in the order of its work, and sends each answer at once. */
bool device_secure_reads(device *d, weft_error *err) {
    for (size_t i = 0; i < d->owed_reads.length / sizeof(order); i++) {
        const order *reading = (const order *)d->owed_reads.data + i;
        char *room = bytes_extend(&d->arrived, reading->size);
        if (room && !device_read(d, room, reading->at, reading->size, err)) return false;
    }
    bytes_truncate(&d->owed_reads, 0);
    return (!d->owed_reads.failed && !d->arrived.failed) || FAIL_MEMORY(err);
}

bool device_deliver(device *to_device, buffer *to, device *from_device, uint64_t size, weft_error *err) {
    remote *r = remote_of(from_device);
    bytes *arrived = r ? &r->arrived : &from_device->arrived;
    if (r && !arrived->length) receive_owed(r);
    if (r && r->failure.code) return FAIL(err, r->failure.code, "%s", r->failure.message);
    if (!arrived->length && !device_secure_reads(from_device, err)) return false;
    if (arrived->failed) return FAIL_MEMORY(err);
    device_write(to_device, to, arrived->data, size);
    bytes_drop_front(arrived, size);
    return true;
}

/* ---- The side that serves it ---- */

typedef struct {
    const courier *courier;
    backend *backend;
    shared_files files;
    arena weights;      /* that came in messages */
    bytes borrowed;     /* buffers that uploads made */
    weft_error failure; /* after one, nothing is computed, and every answer reports it */
    bool closed;
} server;

static void fail_here(server *s, const weft_error *why) {
    if (!s->failure.code) error_set(&s->failure, why->code, "%s: %s", s->courier->name(-1), why->message);
}

static void check_support(server *s, op_kind op, weight_type type) {
    weft_error why;
    if (s->backend->supports(s->backend, op, type)) return;
    error_set(&why, WEFT_ERR_DEVICE, "the device %s has no '%s' operation for %s", s->backend->name, op_name(op),
              weight_formats[type].name);
    fail_here(s, &why);
}

static const void *find_place(server *s, place p, const char *payload) {
    if (p.file >= 0) return s->files.list[p.file].data + p.offset;
    char *copy = arena_alloc(&s->weights, p.size + ALIGNMENT, 1);
    return copy ? memcpy(copy + -(uintptr_t)copy % ALIGNMENT, payload + p.offset, p.size) : NULL;
}

static matrix upload_here(server *s, const order *o, const char *payload) {
    upload_order u;
    memcpy(&u, payload, sizeof u);
    const void *data = find_place(s, u.data, payload);
    if (has_host_scales(&u.matrix)) u.matrix.block_scales = (buffer *)find_place(s, u.scales, payload);
    if (!data || (has_host_scales(&u.matrix) && !u.matrix.block_scales))
        fail_here(s, &(weft_error){.code = WEFT_ERR_MEMORY, .message = "out of memory"});
    check_support(s, OP_MATMUL, u.matrix.type);
    if (s->failure.code) return u.matrix;
    s->backend->upload(s->backend, &u.matrix, data, o->at);
    if (!o->at && u.matrix.data && u.matrix.data != data) bytes_append(&s->borrowed, &u.matrix.data, sizeof(buffer *));
    if (u.matrix.data == data && !u.matrix.by_rows) mapping_prefer_large_pages(data, u.data.size);
    if (o->at && u.data.file >= 0) system_forget_mapped(data, u.data.size);
    return u.matrix;
}

/* Sends the answer, and what `reading` asks for unless that is NULL. */
static bool reply(server *s, int rank, answer a, const order *reading, weft_error *err) {
    bytes message = {0};
    weft_error why;
    char *room = bytes_extend(&message, sizeof a + (reading ? reading->size : 0));
    if (!room) return FAIL_MEMORY(err);
    if (reading && !s->backend->read(s->backend, room + sizeof a, reading->at, reading->size, &why)) fail_here(s, &why);
    for (size_t i = 0; reading && i < s->files.count; i++)
        if (!mapping_check(s->files.list[i], "its copy of the model", &why)) fail_here(s, &why);
    a.failure = s->failure;
    memcpy(room, &a, sizeof a);
    return s->courier->send(rank, &message, err);
}

static bool take_over(server *s, const order *o, weft_error *err) {
    bytes message = {0};
    bool ok = s->courier->receive(o->number, &message, err);
    if (ok && !s->failure.code) memcpy(&s->failure, message.data + offsetof(answer, failure), sizeof s->failure);
    if (ok) s->backend->write(s->backend, o->at, message.data + sizeof(answer), o->size);
    bytes_free(&message);
    return ok;
}

static void run_operations(server *s, const operation *ops, size_t count) {
    for (size_t i = 0; i < count; i++) check_support(s, ops[i].kind, WEIGHT_F32);
    if (!s->failure.code) s->backend->submit(s->backend, ops, count);
}

static bool obey(server *s, const order *o, const char *payload, weft_error *err) {
    backend *b = s->backend;
    switch (o->verb) {
    case ALLOCATE: return reply(s, 0, (answer){.matrix.data = b->allocate(b, o->size)}, NULL, err);
    case MEMORY: return reply(s, 0, (answer){.number = b->available_memory(b)}, NULL, err);
    case UPLOAD_BYTES:
        return reply(s, 0, (answer){.number = b->upload_bytes(b, (const matrix *)payload, o->number)}, NULL, err);
    case UPLOAD: return reply(s, 0, (answer){.matrix = upload_here(s, o, payload)}, NULL, err);
    case READ:
    case PASS_ON: return reply(s, o->number, (answer){0}, o, err);
    case TAKE_OVER: return take_over(s, o, err);
    case RELEASE: b->release(b, o->at, o->size); break;
    case WRITE: b->write(b, o->at, payload, o->payload); break;
    case SUBMIT: run_operations(s, (const operation *)payload, o->payload / sizeof(operation)); break;
    case CLOSE: s->closed = true; break;
    }
    return true;
}

bool remote_serve(const courier *c, backend *b, shared_files files, weft_error *err) {
    server s = {.courier = c, .backend = b, .files = files};
    bytes message = {0};
    bool ok = true;
    while (ok && !s.closed && (ok = c->receive(0, &message, err)))
        for (size_t at = 0; ok && at < message.length;) {
            const order *o = (const order *)(message.data + at);
            ok = obey(&s, o, (const char *)(o + 1), err);
            at += sizeof *o + ROUND_UP(o->payload, alignof(order));
        }
    bytes_free(&message);
    for (size_t i = 0; i < s.borrowed.length / sizeof(buffer *); i++) b->release(b, ((buffer **)s.borrowed.data)[i], 0);
    bytes_free(&s.borrowed);
    arena_free(&s.weights);
    return ok;
}
