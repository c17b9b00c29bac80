/* Puts a span around every entry of a backend's table. */
#include "backend/backend.h"

#include "base/trace.h"

#include <math.h>
#include <stdlib.h>

static bool peek(backend *b, void *data, buffer *from, uint64_t size) {
    return b->untraced->read(b, data, from, size, NULL);
}

static uint64_t multiply_bytes(backend *b, const op_multiply *op) {
    (void)b;
    uint64_t sum = 0;
    for (int i = 0; i < op->n_matrices; i++) sum += matrix_bytes(&op->matrices[i]);
    return sum;
}

static uint64_t gated_bytes(backend *b, const op_gated *op) {
    (void)b;
    return matrix_bytes(&op->gate) + matrix_bytes(&op->up);
}

static uint64_t attend_bytes(backend *b, const op_attend *op) {
    batch_tree trees[MAX_PASS_ROWS];
    uint64_t slots = 0;
    if (!op->q || !peek(b, trees, op->batch.trees, sizeof *trees * (uint64_t)op->batch.n_trees)) return 0;
    for (const batch_tree *t = trees; t < trees + op->batch.n_trees; t++)
        slots += (uint64_t)((op->window ? MIN(op->window, t->n_committed) : t->n_committed) + t->n_guesses);
    return slots * kv_layer_page_bytes(op->cache.n_heads, op->cache.head_dim, op->cache.q8) / PAGE_TOKENS;
}

static uint64_t delta_bytes(backend *b, const op_delta *op) {
    (void)b;
    return (uint64_t)op->batch.n_trees * delta_state_bytes(&op->layer);
}

/* As if the rows chose independently, and a shared expert were of the others' size. */
static uint64_t experts_bytes(backend *b, const op_experts *op) {
    expert e;
    if (!peek(b, &e, op->experts, sizeof e)) return 0;
    double used = op->n_experts * (1 - pow(1 - (double)op->n_chosen / op->n_experts, op->in.n_rows));
    used += op->shared;
    return (uint64_t)(used * (double)(matrix_bytes(&e.gate) + matrix_bytes(&e.up) + matrix_bytes(&e.down)));
}

static uint64_t few_bytes(backend *b, const void *op) {
    (void)b, (void)op;
    return 0;
}

/* clang-format off */
#define BYTES_OF(b, op) _Generic(*(op), op_multiply: multiply_bytes, op_gated: gated_bytes, op_attend: attend_bytes, \
                                 op_delta: delta_bytes, op_experts: experts_bytes, default: few_bytes)(b, op)
/* clang-format on */

/* A card only enqueues, so the span waits for it. A failure stays for the next read to report. */
#define DEFINE_OP(name)                                                                                                \
    static void traced_##name(backend *b, const op_##name *op) {                                                       \
        uint64_t n_bytes = BYTES_OF(b, op);                                                                            \
        span s = span_begin();                                                                                         \
        b->untraced->name(b, op);                                                                                      \
        peek(b, NULL, NULL, 0);                                                                                        \
        span_end(s, #name, n_bytes);                                                                                   \
    }
FOR_EACH_OP(DEFINE_OP)

static bool traced_read(backend *b, void *data, buffer *from, uint64_t size, weft_error *err) {
    span s = span_begin();
    bool ok = b->untraced->read(b, data, from, size, err);
    span_end(s, "read", 0);
    return ok;
}

static void traced_destroy(backend *b) {
    backend *untraced = b->untraced;
    untraced->destroy(b);
    free(untraced);
}

backend *backend_traced(backend *b, weft_error *err) {
    backend *untraced = malloc(sizeof *b);
    if (!untraced) return b->destroy(b), NULL_MEMORY(err);
    *untraced = *b;
    b->untraced = untraced, b->read = traced_read, b->destroy = traced_destroy;
#define WRAP_OP(name)                                                                                                  \
    if (b->name) b->name = traced_##name;
    FOR_EACH_OP(WRAP_OP)
    return b;
}
