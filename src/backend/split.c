/* Lets a card leave matrices with its host. Only their products run there: the input comes down, and the result goes
 * back up. All else stays on the card, the cache included, so nothing above the table has two kinds of state. */
#include "backend/backend.h"

#include "base/bytes.h"

#include <stdlib.h>

typedef struct {
    buffer *memory;
    uint64_t size;
} room;

typedef struct {
    buffer *original, *copy;
} constant;

struct split {
    backend card; /* its table as it was */
    bytes constants;
    room floats, rounded, logits, rows, work, out[MAX_PRODUCTS]; /* on the host, where a buffer is plain memory */
    room addend;                                                 /* on the card */
    weft_error failure;                                          /* the first; every read from then on reports it */
};

static bool failed(const backend *b) { return b->split->failure.code != WEFT_OK; }

static buffer *make_room(backend *b, backend *where, room *r, uint64_t size) {
    if (size <= r->size || failed(b)) return r->memory;
    where->release(where, r->memory);
    r->memory = where->allocate(where, size);
    r->size = r->memory ? size : 0;
    if (!r->memory) backend_fail_memory(where, &b->split->failure);
    return r->memory;
}

static buffer *fetch(backend *b, room *r, buffer *from, uint64_t size) {
    buffer *to = from ? make_room(b, b->host, r, size) : NULL;
    if (to && !failed(b)) b->split->card.read(b, to, from, size, &b->split->failure);
    return to;
}

static buffer *known_copy(const backend *b, const buffer *original) {
    const constant *all = (const constant *)b->split->constants.data;
    for (size_t i = 0; i < b->split->constants.length / sizeof *all; i++)
        if (all[i].original == original) return all[i].copy;
    return NULL;
}

/* Of a model's vector, which never changes, and so comes down once. */
static buffer *copy_of(backend *b, buffer *original, uint64_t size) {
    constant c = {original, known_copy(b, original)};
    if (!original || c.copy) return c.copy;
    c.copy = fetch(b, &(room){0}, original, size);
    bytes_append(&b->split->constants, &c, sizeof c);
    return b->split->constants.failed ? NULL_MEMORY(&b->split->failure) : c.copy;
}

static uint64_t float_bytes(int rows, int cols) { return sizeof(float) * (uint64_t)rows * (uint64_t)cols; }
static uint64_t scales_bytes(int cols) { return float_bytes(1, ROUND_UP(cols, GROUP_COLS)); }

static uint64_t block_scales_bytes(const matrix *m) {
    return float_bytes(CEIL_DIV(m->rows, FP8_BLOCK), CEIL_DIV(m->cols, FP8_BLOCK));
}

static matrix host_matrix(backend *b, matrix m) {
    m.bias = copy_of(b, m.bias, float_bytes(1, m.rows));
    if (m.type == WEIGHT_F8) m.block_scales = copy_of(b, m.block_scales, block_scales_bytes(&m));
    return m;
}

static activations host_inputs(backend *b, activations in) {
    in.floats = fetch(b, &b->split->floats, in.floats, float_bytes(in.n_rows, in.cols));
    in.channel_scales = copy_of(b, in.channel_scales, scales_bytes(in.cols));
    if (in.rounded) in.rounded = make_room(b, b->host, &b->split->rounded, rounded_bytes(in.n_rows, in.cols));
    if (!failed(b)) b->host->prepare(b->host, &(op_prepare){.in = in.floats, .out = in});
    return in;
}

static void send_up(backend *b, buffer *to, buffer *from, int rows, int cols, bool add) {
    buffer *landing = add ? make_room(b, b, &b->split->addend, float_bytes(rows, cols)) : to;
    if (failed(b)) return;
    b->write(b, landing, from, float_bytes(rows, cols));
    if (add) b->move_rows(b, &(op_move_rows){to, landing, NULL, rows, cols, cols, cols, true});
}

static void multiply(backend *b, const op_multiply *op) {
    op_multiply here = *op, there = *op;
    buffer *targets[MAX_PRODUCTS] = {0};
    int rows = multiply_rows(&op->in, op->n_bands);
    here.n_matrices = there.n_matrices = 0, there.add = false;
    for (int i = 0; i < op->n_matrices; i++) {
        const matrix *m = &op->matrices[i];
        if (!m->on_host) {
            here.matrices[here.n_matrices] = *m, here.out[here.n_matrices++] = op->out[i];
            continue;
        }
        targets[there.n_matrices] = op->out[i], there.matrices[there.n_matrices] = host_matrix(b, *m);
        there.out[there.n_matrices++] = make_room(b, b->host, &b->split->out[i], float_bytes(rows, m->rows));
    }
    if (here.n_matrices) b->split->card.multiply(b, &here);
    if (!there.n_matrices) return;
    there.in = host_inputs(b, op->in);
    if (!failed(b)) b->host->multiply(b->host, &there);
    for (int i = 0; i < there.n_matrices; i++)
        send_up(b, targets[i], there.out[i], rows, there.matrices[i].rows, op->add);
}

static void gated(backend *b, const op_gated *op) {
    if (!op->gate.on_host) {
        b->split->card.gated(b, op);
        return;
    }
    op_gated there = {host_inputs(b, op->in), host_matrix(b, op->gate), host_matrix(b, op->up),
                      make_room(b, b->host, b->split->out, float_bytes(op->in.n_rows, op->gate.rows)), op->limit};
    if (!failed(b)) b->host->gated(b->host, &there);
    send_up(b, op->out, there.out, op->in.n_rows, op->gate.rows, false);
}

static buffer *host_table(backend *b, const op_experts *op) {
    bool known = known_copy(b, op->experts);
    expert *table = (expert *)copy_of(b, op->experts, sizeof *table * (uint64_t)op->n_experts);
    for (int i = 0; table && !known && !failed(b) && i < op->n_experts; i++) {
        expert *e = &table[i];
        matrix *all[] = {&e->gate, &e->up, &e->down};
        for (size_t k = 0; k < COUNT_OF(all); k++)
            if (all[k]->type == WEIGHT_F8)
                all[k]->block_scales = fetch(b, &(room){0}, all[k]->block_scales, block_scales_bytes(all[k]));
        e->channel_scales = fetch(b, &(room){0}, e->channel_scales, scales_bytes(e->down.cols));
    }
    return (buffer *)table;
}

/* The shared expert stays on the card. */
static void experts(backend *b, const op_experts *op) {
    struct split *s = b->split;
    op_experts here = *op, there = *op;
    if (op->on_host) here.n_chosen = 0;
    if (here.n_chosen || here.shared) s->card.experts(b, &here);
    if (!op->on_host) return;
    int rows = op->in.n_rows, cols = op->in.cols;
    there.in = host_inputs(b, op->in), there.experts = host_table(b, op);
    there.shared = false, there.shared_logits = NULL;
    there.router_logits = fetch(b, &s->logits, op->router_logits, float_bytes(rows, op->n_experts));
    there.choice_bias = copy_of(b, op->choice_bias, float_bytes(1, op->n_experts));
    there.token_choices = copy_of(b, op->token_choices, sizeof(int32_t) * (uint64_t)(op->n_tokens * op->n_chosen));
    there.rows = op->token_choices ? fetch(b, &s->rows, op->rows, sizeof(batch_row) * (uint64_t)rows) : NULL;
    there.work = make_room(b, b->host, &s->work, expert_work_bytes(op->n_experts, op->n_chosen, cols, op->widest));
    there.out = make_room(b, b->host, s->out, float_bytes(rows, cols));
    if (failed(b)) return;
    memset(there.out, 0, float_bytes(rows, cols));
    b->host->experts(b->host, &there);
    send_up(b, op->out, there.out, rows, cols, true);
}

static bool place(backend *b, matrix *m, const void *data, bool dense) {
    return m->on_host ? b->host->place(b->host, m, data, dense) : b->split->card.place(b, m, data, dense);
}

static bool read_buffer(backend *b, void *data, buffer *from, uint64_t size, weft_error *err) {
    const weft_error *failure = &b->split->failure;
    return failed(b) ? FAIL(err, failure->code, "%s", failure->message) : b->split->card.read(b, data, from, size, err);
}

static void destroy(backend *b) {
    struct split *s = b->split;
    backend *host = b->host;
    s->card.destroy(b);
    host->destroy(host);
    bytes_free(&s->constants);
    free(s);
}

backend *backend_with_host(backend *card, backend *host, weft_error *err) {
    struct split *s = host ? calloc(1, sizeof *s) : NULL;
    if (!s) {
        card->destroy(card);
        return host ? host->destroy(host), NULL_MEMORY(err) : NULL;
    }
    s->card = *card;
    card->split = s, card->host = host;
    card->destroy = destroy, card->place = place, card->read = read_buffer;
    card->multiply = multiply, card->gated = gated, card->experts = experts;
    return card;
}
