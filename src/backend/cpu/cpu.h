/* The CPU backend. Its buffers are plain pointers, and a list of operations is done when `submit` returns. */
#pragma once

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "os/threads.h"

backend *cpu_open(int threads, weft_error *err);

/* The rest is for the backend's own files. */

enum { CPU_PASS_ROWS = 320 }; /* an image of Gemma 4 needs 280; otherwise more than 256 are no faster */
enum { THREAD_SCRATCH_BYTES = 1 << 20, SHARED_SCRATCH_BYTES = 16 << 20 };

static const tuning cpu_default_tuning = {
    .prefill_rows = 128, .tile_tokens = TILE_TOKENS, .prefetch_kib = SPREAD_WINDOW >> 10};

typedef struct {
    backend base;
    kernels k;
    size_t prefetch_window;
    thread_pool *pool;
    uint8_t *thread_scratch; /* THREAD_SCRATCH_BYTES for each thread, the task's own */
    void *shared_scratch;    /* the operation's own */
} cpu;

static inline void *cpu_scratch(const cpu *c, int thread) {
    return c->thread_scratch + (size_t)thread * THREAD_SCRATCH_BYTES;
}

/* What a task gets: the backend and the operation's arguments. */
typedef struct {
    const cpu *cpu;
    const void *op;
} cpu_job;

static inline void cpu_run(backend *b, thread_task *task, const void *op, int n_items) {
    const cpu *c = (const cpu *)b;
    thread_pool_run(c->pool, task, &(cpu_job){c, op}, n_items);
}

static inline float *floats_in(buffer *b) { return (float *)b; }
static inline float *row_in(buffer *b, int row, int cols) { return floats_in(b) + (size_t)row * (size_t)cols; }

/* The indices of the `count` largest of n values, largest first; of equal values, the earlier. */
void largest_values(const kernels *k, int32_t *best, int count, const float *values, int n);

#define DECLARE_OP(name, ...) void cpu_##name(backend *b, const op_##name *op);
FOR_EACH_OP(DECLARE_OP)
#undef DECLARE_OP
