/* The operations around weight matrices: lookup, preparing inputs, and matmuls. */
#include "backend/cpu/panels.h"
#include "quant/quantize.h"

_Static_assert(2 * sizeof(float) * (MAX_HIDDEN + MAX_BLOCK_COLS) <= THREAD_SCRATCH_BYTES, "embed_row");

static void read_row(const matrix *m, int row, float *out) {
    weight_read_row(m->type, (const uint8_t *)m->data, m->by_rows, m->cols, row, out);
}

static void embed_row(const void *job, int row, int thread) {
    const op_embed *op = ((const cpu_job *)job)->op;
    int token = ((const batch_row *)op->batch.rows)[row].token, cols = op->table.cols;
    float *values = cpu_scratch(((const cpu_job *)job)->cpu, thread), *more = values + ROUND_UP(cols, MAX_BLOCK_COLS);
    read_row(&op->table, token, values);
    if (op->remainder.data) {
        read_row(&op->remainder, token, more);
        for (int i = 0; i < ROUND_UP(cols, GROUP_COLS); i++) values[i] += more[i];
    }
    if (op->channel_scales) {
        for (int i = 0; i < cols; i += GROUP_COLS) hadamard(values + i);
        for (int i = 0; i < cols; i++) values[i] *= floats_in(op->channel_scales)[i];
    }
    for (int i = 0; op->scale != 0 && i < cols; i++) values[i] *= op->scale;
    memcpy(row_in(op->out, row, cols), values, (size_t)cols * sizeof *values);
}

void cpu_embed(backend *b, const op_embed *op) { cpu_run(b, embed_row, op, op->batch.n_rows); }

/* Several running sums, which compilers vectorise. */
static void subtract_mean(float *restrict out, const float *restrict x, int n) {
    float sums[MAX_LANES] = {0}, sum = 0;
    int whole = n - n % MAX_LANES;
    for (int i = 0; i < whole; i += MAX_LANES)
        for (int lane = 0; lane < MAX_LANES; lane++) sums[lane] += x[i + lane];
    for (int i = whole; i < n; i++) sum += x[i];
    for (int lane = 0; lane < MAX_LANES; lane++) sum += sums[lane];
    for (int i = 0; i < n; i++) out[i] = x[i] - sum / (float)n;
}

static void prepare_row(const void *job, int row, int thread) {
    (void)thread;
    const kernels *k = &((const cpu_job *)job)->cpu->k;
    const op_prepare *op = ((const cpu_job *)job)->op;
    int cols = op->out.cols, source = op->chosen_rows ? ((const int32_t *)op->chosen_rows)[row] : row;
    float *x = row_in(op->out.floats, row, cols);
    const float *in = row_in(op->in, source, cols), *bias = floats_in(op->norm_bias);
    if (op->centered) subtract_mean(x, in, cols);
    if (op->norm) k->normalize(x, op->centered ? x : in, floats_in(op->norm), cols, op->epsilon);
    for (int i = 0; bias && i < cols; i++) x[i] += bias[i];
    if (op->out.quantized) quantize_token(k, &op->out, row, x, floats_in(op->out.channel_scales));
}

void cpu_prepare(backend *b, const op_prepare *op) { cpu_run(b, prepare_row, op, op->out.n_rows); }

static void normalize_row(const void *job, int row, int thread) {
    const cpu *c = ((const cpu_job *)job)->cpu;
    const op_normalize *op = ((const cpu_job *)job)->op;
    float *restrict normed = cpu_scratch(c, thread), *restrict to = row_in(op->to, row, op->cols), scale = op->scale;
    c->k.normalize(normed, row_in(op->from, row, op->cols), floats_in(op->weights), op->cols, op->epsilon);
    if (op->add)
        for (int i = 0; i < op->cols; i++) to[i] = (normed[i] + to[i]) * scale;
    else
        for (int i = 0; i < op->cols; i++) to[i] = normed[i] * scale;
}

void cpu_normalize(backend *b, const op_normalize *op) { cpu_run(b, normalize_row, op, op->n_rows); }

enum { ACTIVATED_COLS = 1 << 14 }; /* for each task, so that threads share a row of logits */

static void activate_piece(const void *job, int item, int thread) {
    (void)thread;
    const op_activate *op = ((const cpu_job *)job)->op;
    int row = item % op->n_rows, first = item / op->n_rows * ACTIVATED_COLS;
    const kernels *k = &((const cpu_job *)job)->cpu->k;
    k->activate_all(op->activation, row_in(op->gate, row, op->cols) + first,
                    op->up ? row_in(op->up, row, op->up_stride) + first : NULL, MIN(ACTIVATED_COLS, op->cols - first));
}

void cpu_activate(backend *b, const op_activate *op) {
    cpu_run(b, activate_piece, op, op->n_rows * CEIL_DIV(op->cols, ACTIVATED_COLS));
}

static void matmul_panel(const void *job, int panel, int thread) {
    const cpu *c = ((const cpu_job *)job)->cpu;
    const op_matmul *op = ((const cpu_job *)job)->op;
    int i = 0;
    while (panel >= panel_count(&op->matrices[i])) panel -= panel_count(&op->matrices[i++]);
    panel_sums *sums = cpu_scratch(c, thread);
    int count = matmul_rows(&op->in, op->n_bands), band = panel * op->n_bands / panel_count(&op->matrices[i]);
    panel_matmul(c, sums, &op->matrices[i], panel, &op->in, band * count, count);
    panel_store(op->out[i], &op->matrices[i], panel, sums, count, op->add);
}

void cpu_matmul(backend *b, const op_matmul *op) {
    int panels = 0;
    for (int i = 0; i < op->n_matrices; i++) panels += panel_count(&op->matrices[i]);
    cpu_run(b, matmul_panel, op, panels);
}

static void gated_panel(const void *job, int panel, int thread) {
    const cpu *c = ((const cpu_job *)job)->cpu;
    panel_gated(c, cpu_scratch(c, thread), ((const cpu_job *)job)->op, panel);
}

void cpu_gated(backend *b, const op_gated *op) { cpu_run(b, gated_panel, op, panel_count(&op->gate)); }

void cpu_sum_squares(backend *b, const op_sum_squares *op) {
    (void)b;
    for (int row = 0; row < op->in.n_rows; row++) {
        const float *x = row_in(op->in.floats, row, op->in.cols);
        for (int i = 0; i < op->in.cols; i++) floats_in(op->sums)[i] += x[i] * x[i];
        floats_in(op->sums)[op->in.cols]++;
    }
}
