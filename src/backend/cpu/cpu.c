/* The CPU backend's memory, and the running of a list of operations. */
#include "backend/cpu/panels.h"

#include "os/system.h"

#include <stdio.h>
#include <stdlib.h>

/* Larger buffers are reserved and cost nothing until touched; smaller ones stay where sanitizers guard them. */
enum { RESERVE_FROM_BYTES = 1 << 20 };

static buffer *allocate(backend *b, uint64_t size) {
    (void)b;
    if (size >= RESERVE_FROM_BYTES) return system_reserve(size);
    size = ROUND_UP(MAX(size, 1), 64);
    void *memory = aligned_alloc(64, size);
    return memory ? memset(memory, 0, size) : NULL;
}

static void release(backend *b, buffer *memory, uint64_t size) {
    (void)b;
    if (size >= RESERVE_FROM_BYTES) system_release(memory, size);
    else free(memory);
}

static uint64_t thread_scratch_bytes(const backend *b) { return (uint64_t)b->threads * THREAD_SCRATCH_BYTES; }

static void destroy(backend *b) {
    cpu *c = (cpu *)b;
    thread_pool_free(c->pool);
    if (c->thread_scratch) release(b, (buffer *)c->thread_scratch, thread_scratch_bytes(b));
    if (c->shared_scratch) release(b, c->shared_scratch, SHARED_SCRATCH_BYTES);
    free(c);
}

typedef struct {
    const matrix *from;
    uint8_t *to;
} repacking;

static void repack_panel(const void *job, int panel, int thread) {
    (void)thread;
    const repacking *r = ((const cpu_job *)job)->op;
    const matrix *m = r->from;
    uint64_t at = weight_matrix_bytes(m->type, panel * PANEL_ROWS, m->cols);
    ((const cpu_job *)job)
        ->cpu->k.interleave(r->to + at, m->type, (const uint8_t *)m->data + at, weight_row_bytes(m->type, m->cols),
                            panel_height(m, panel), m->cols);
}

static uint64_t upload_bytes(const backend *b, const matrix *m, bool dense) {
    (void)b;
    return m->by_rows && dense ? weight_matrix_bytes(m->type, m->rows, m->cols) : 0;
}

static void upload(backend *b, matrix *m, const void *data, buffer *panels) {
    m->data = (buffer *)data;
    if (!panels) return;
    cpu_run(b, repack_panel, &(repacking){.from = m, .to = (uint8_t *)panels}, panel_count(m));
    m->data = panels;
    m->by_rows = false;
}

static void submit(backend *b, const operation *ops, size_t count) {
    for (const operation *op = ops; op < ops + count; op++) {
        switch (op->kind) {
#define RUN_OP(name, constant, span)                                                                                   \
    case constant: cpu_##name(b, &op->name); break;
            FOR_EACH_OP(RUN_OP)
        case N_OPS: break;
        }
    }
}

static void write_buffer(backend *b, buffer *to, const void *data, uint64_t size) {
    (void)b;
    if (size) memcpy(to, data, size);
}

static bool read_buffer(backend *b, void *data, buffer *from, uint64_t size, weft_error *err) {
    (void)b;
    (void)err;
    if (size) memcpy(data, from, size);
    return true;
}

static uint64_t available_memory(backend *b) {
    (void)b;
    return system_available_memory();
}

enum { PIECE_BYTES = 1 << 20 };

static void copy_piece(const void *job, int piece, int thread) {
    (void)thread;
    const op_copy *op = ((const cpu_job *)job)->op;
    uint64_t at = (uint64_t)piece * PIECE_BYTES;
    memcpy(buffer_at(op->to, at), buffer_at(op->from, at), MIN(op->size - at, PIECE_BYTES));
}

void cpu_copy(backend *b, const op_copy *op) { cpu_run(b, copy_piece, op, (int)CEIL_DIV(op->size, PIECE_BYTES)); }

typedef struct {
    const uint8_t *data;
    int streams;
} reading;

static void read_piece(const void *job, int piece, int thread) {
    const cpu *c = ((const cpu_job *)job)->cpu;
    const reading *r = ((const cpu_job *)job)->op;
    *(uint32_t *)cpu_scratch(c, thread) ^=
        c->k.read_memory(r->data + (size_t)piece * PIECE_BYTES, PIECE_BYTES, r->streams);
}

/* CPUs differ in how many streams it takes to fill the bus, so the best of three ways counts. */
static double time_reading(backend *b, buffer *from, uint64_t size) {
    double best = INFINITY;
    for (int streams = 1; streams <= 4; streams *= 2) {
        double start = clock_seconds();
        cpu_run(b, read_piece, &(reading){.data = (const uint8_t *)from, .streams = streams},
                (int)(size / PIECE_BYTES));
        best = fmin(best, clock_seconds() - start);
    }
    return best;
}

backend *cpu_open(int threads, weft_error *err) {
    instruction_set isa;
    if (!isa_choose(&isa, err)) return NULL;
    cpu *c = calloc(1, sizeof *c);
    if (!c) return NULL_MEMORY(err);
    backend *b = &c->base;
    *b = (backend){.tuning = cpu_default_tuning,
                   .lazy_memory = true,
                   .max_rows = CPU_PASS_ROWS,
                   .has_expert_cache = true,
                   .destroy = destroy,
                   .supports = supports_everything,
                   .allocate = allocate,
                   .release = release,
                   .available_memory = available_memory,
                   .upload_bytes = upload_bytes,
                   .upload = upload,
                   .write = write_buffer,
                   .submit = submit,
                   .read = read_buffer,
                   .time_reading = time_reading};
    snprintf(b->name, sizeof b->name, "cpu (%s)", isas[isa].name);
    c->k = kernels_for(isa);
    c->prefetch_window = best_prefetch_window();
    if (c->prefetch_window == SINGLE_STREAM_WINDOW) b->tuning.prefetch_kib = SINGLE_STREAM_KIB;
    c->pool = thread_pool_new(threads, err);
    if (c->pool) {
        b->threads = thread_pool_count(c->pool);
        b->free_rows = isas[isa].free_rows;
        c->thread_scratch = (uint8_t *)allocate(b, thread_scratch_bytes(b));
        c->shared_scratch = allocate(b, SHARED_SCRATCH_BYTES);
        if ((c->thread_scratch && c->shared_scratch) || FAIL_MEMORY(err)) return b;
    }
    destroy(b);
    return NULL;
}
