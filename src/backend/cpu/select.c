/* The operations that pick: the largest values, and chosen rows. */
#include "backend/cpu/panels.h"

void largest_values(const kernels *k, int32_t *best, int count, const float *values, int n) {
    for (int i = 0; i < n;) {
        int at = MIN(i, count - 1);
        for (; at > 0 && values[i] > values[best[at - 1]]; at--) best[at] = best[at - 1];
        best[at] = i++;
        if (i >= count) i = k->first_above(values, i, n, values[best[count - 1]]);
    }
}

static void top_row(const void *job, int row, int thread) {
    (void)thread;
    const op_top *op = ((const cpu_job *)job)->op;
    const float *values = row_in(op->in, row, op->cols);
    int32_t *indices = (int32_t *)op->indices + row * op->count;
    largest_values(&((const cpu_job *)job)->cpu->k, indices, op->count, values, op->cols);
    for (int i = 0; i < op->count; i++) row_in(op->values, row, op->count)[i] = values[indices[i]];
}

void cpu_top(backend *b, const op_top *op) { cpu_run(b, top_row, op, op->n_rows); }

static void tail_part(const void *job, int item, int thread) {
    (void)thread;
    const op_tail *op = ((const cpu_job *)job)->op;
    const op_top *largest = &op->largest;
    int row = item / TAIL_PARTS, part = item % TAIL_PARTS, each = CEIL_DIV(op->n_tokens, TAIL_PARTS);
    tail_request wanted = ((const tail_request *)op->requests)[row];
    if (wanted.temperature == 0) return;
    const float *logits = row_in(largest->in, row, largest->cols);
    float bar = row_in(largest->values, row, largest->count)[largest->count - 1];
    logit_tail all = empty_tail();
    double mass = 0;
    for (int token = part * each; token < MIN((part + 1) * each, op->n_tokens); token++) {
        float score = (logits[token] - bar) / wanted.temperature;
        if (!(score <= 0 && score > -2 * NOISE_RANGE)) continue;
        uint32_t bits = noise_bits(wanted.key, token);
        mass += expf(score);
        if (score + noise_ceiling(bits) > all.runner_up)
            all = join_tails(all, (logit_tail){.mass = 0,
                                               .noisy_best = score + rough_noise(bits),
                                               .runner_up = -NOISE_RANGE,
                                               .token = token,
                                               .logit = logits[token]});
    }
    all.mass = (float)mass;
    ((logit_tail *)op->out)[item] = all;
}

void cpu_tail(backend *b, const op_tail *op) { cpu_run(b, tail_part, op, op->largest.n_rows * TAIL_PARTS); }

static int32_t *shortlist_of(const cpu *c, int row) { return (int32_t *)c->shared_scratch + row * REFINED_LOGITS; }

static void shortlist_row(const void *job, int row, int thread) {
    (void)thread;
    const op_refine *op = ((const cpu_job *)job)->op;
    int n = op->remainder.rows;
    const cpu *c = ((const cpu_job *)job)->cpu;
    largest_values(&c->k, shortlist_of(c, row), REFINED_LOGITS, row_in(op->logits, row, n), n);
}

static void refine_logit(const void *job, int item, int thread) {
    const cpu *c = ((const cpu_job *)job)->cpu;
    const op_refine *op = ((const cpu_job *)job)->op;
    int each = MIN(REFINED_LOGITS, op->remainder.rows), row = item / each, token = shortlist_of(c, row)[item % each];
    panel_sums *sums = cpu_scratch(c, thread);
    panel_matmul(c, sums, &op->remainder, token / PANEL_ROWS, &op->in, row, 1);
    row_in(op->logits, row, op->remainder.rows)[token] += sums[0][token % PANEL_ROWS];
}

void cpu_refine(backend *b, const op_refine *op) {
    cpu_run(b, shortlist_row, op, op->in.n_rows);
    cpu_run(b, refine_logit, op, op->in.n_rows * MIN(REFINED_LOGITS, op->remainder.rows));
}

static uint8_t *panel_of(const matrix *m, int row) {
    return (uint8_t *)m->data + weight_matrix_bytes(m->type, row - row % PANEL_ROWS, m->cols);
}

/* One block's columns of all the rows: rows that are near each other then share the lines that are fetched. */
static void gather_block(const void *job, int block, int thread) {
    (void)thread;
    const op_gather *op = ((const cpu_job *)job)->op;
    weight_type type = op->to.type;
    size_t at = (size_t)block * PANEL_ROWS * (size_t)weight_formats[type].block_bytes;
    for (int i = 0; i < op->count; i++) {
        uint8_t bytes[MAX_BLOCK_BYTES];
        int from = ((const int32_t *)op->rows)[i], to = op->first + i;
        panel_get_block(type, panel_of(&op->from, from) + at, from % PANEL_ROWS, bytes);
        panel_put_block(type, panel_of(&op->to, to) + at, to % PANEL_ROWS, bytes);
    }
}

void cpu_gather(backend *b, const op_gather *op) {
    uint64_t size = weight_row_bytes(op->to.type, op->to.cols);
    if (!weight_is_float(op->to.type)) {
        cpu_run(b, gather_block, op, (int)size / weight_formats[op->to.type].block_bytes);
        return;
    }
    for (int i = 0; i < op->count; i++)
        memcpy(buffer_at(op->to.data, size * (uint64_t)(op->first + i)),
               buffer_at(op->from.data, size * (uint64_t)((const int32_t *)op->rows)[i]), size);
}

static void move_row(const void *job, int row, int thread) {
    (void)thread;
    const op_move_rows *op = ((const cpu_job *)job)->op;
    const float *from = row_in(op->from, op->rows ? ((const int32_t *)op->rows)[row] : row, op->from_stride);
    float *to = row_in(op->to, row, op->to_stride);
    for (int i = 0; i < op->cols; i++) to[i] = op->add ? to[i] + from[i] : from[i];
}

void cpu_move_rows(backend *b, const op_move_rows *op) { cpu_run(b, move_row, op, op->n_rows); }

static void filter_row(const void *job, int row, int thread) {
    const op_filter_rows *op = ((const cpu_job *)job)->op;
    float *restrict sums = cpu_scratch(((const cpu_job *)job)->cpu, thread), *to = row_in(op->to, row, op->cols);
    const float *changes = row_in(op->changes, row, op->changes_stride);
    memset(sums, 0, sizeof *sums * (size_t)op->cols);
    for (int tap = 0; tap < MIN(op->n_taps, row + 1); tap++) {
        const float *base = row_in(op->base, tap, op->cols), *from = row_in(op->from, row - tap, op->cols);
        for (int first = 0; first < op->cols; first += op->group, changes++)
            for (int i = first; i < first + op->group; i++) sums[i] += (base[i] + *changes) * from[i];
    }
    for (int i = 0; i < op->cols; i++) to[i] = op->add ? to[i] + sums[i] : sums[i];
}

void cpu_filter_rows(backend *b, const op_filter_rows *op) { cpu_run(b, filter_row, op, op->n_rows); }
