/* Hyper-connections: mixing the residual's streams into a block's input, and its result back into them. */
#include "backend/cpu/panels.h"

_Static_assert((2 + MAX_STREAMS) * MAX_STREAMS <= PANEL_ROWS, "the weights are one panel");

static float sigmoid(float x) { return 1 / (1 + expf(-x)); }

static float inverse_rms(const float *x, int n, float epsilon) {
    float lanes[MAX_LANES] = {0}, sum = 0;
    for (int i = 0; i < n; i += MAX_LANES)
        for (int lane = 0; lane < MAX_LANES; lane++) lanes[lane] += x[i + lane] * x[i + lane];
    for (int lane = 0; lane < MAX_LANES; lane++) sum += lanes[lane];
    return 1 / sqrtf(sum / (float)n + epsilon);
}

/* Divides each line of an n by n matrix by its sum. With the strides (n, 1) lines are rows, and with (1, n) columns. */
static void divide_lines(float *c, int n, int between, int along, float least) {
    for (int line = 0; line < n; line++, c += between) {
        float sum = 0;
        for (int i = 0; i < n; i++) sum += c[i * along];
        for (int i = 0; i < n; i++) c[i * along] /= sum + least;
    }
}

/* From logits to a matrix whose rows and columns each sum to about one. */
static void sinkhorn(float *c, int n, int iterations, float least) {
    for (float *row = c; row < c + n * n; row += n) {
        float largest = row[0];
        for (int i = 1; i < n; i++) largest = MAX(largest, row[i]);
        for (int i = 0; i < n; i++) row[i] = expf(row[i] - largest);
    }
    divide_lines(c, n, n, 1, 0);
    for (int i = 0; i < n * n; i++) c[i] += least;
    for (int i = 0; i < iterations; i++) {
        if (i) divide_lines(c, n, n, 1, least);
        divide_lines(c, n, 1, n, least);
    }
}

static void mix_row(const op_mix_streams *op, int row, float *logits) {
    int n = op->n_streams, hidden = op->streams.cols / n;
    const float *restrict x = row_in(op->streams.floats, row, n * hidden);
    float factor = inverse_rms(x, n * hidden, op->epsilon), *restrict out = row_in(op->out, row, hidden);
    for (int i = 0; i < op->weights.rows; i++)
        logits[i] = logits[i] * factor * floats_in(op->scales)[MIN(i / n, 2)] + floats_in(op->base)[i];
    memset(out, 0, sizeof *out * (size_t)hidden);
    for (int stream = 0; stream < n; stream++, x += hidden) {
        float share = sigmoid(logits[stream]) + op->floor;
        for (int i = 0; i < hidden; i++) out[i] += share * x[i];
    }
    if (!op->mixing) return;
    float *mixing = row_in(op->mixing, row, PANEL_ROWS);
    for (int i = 0; i < n + n * n; i++) mixing[i] = i < n ? 2 * sigmoid(logits[n + i]) : logits[n + i];
    sinkhorn(mixing + n, n, op->iterations, op->floor);
    memset(row_in(op->update, row, hidden), 0, sizeof *out * (size_t)hidden);
}

static void mix_tile(const void *job, int tile, int thread) {
    const cpu *c = ((const cpu_job *)job)->cpu;
    const op_mix_streams *op = ((const cpu_job *)job)->op;
    int first = tile * TILE_TOKENS, count = MIN(TILE_TOKENS, op->streams.n_rows - first);
    panel_sums *logits = cpu_scratch(c, thread);
    panel_matmul(c, logits, &op->weights, 0, &op->streams, first, count);
    for (int i = 0; i < count; i++) mix_row(op, first + i, logits[i]);
}

void cpu_mix_streams(backend *b, const op_mix_streams *op) {
    cpu_run(b, mix_tile, op, CEIL_DIV(op->streams.n_rows, TILE_TOKENS));
}

static void update_row(const void *job, int row, int thread) {
    const op_update_streams *op = ((const cpu_job *)job)->op;
    int n = op->n_streams, hidden = op->hidden;
    const float *mixing = row_in(op->mixing, row, PANEL_ROWS), *restrict update = row_in(op->update, row, hidden);
    float *restrict x = row_in(op->streams, row, n * hidden);
    float *restrict old = cpu_scratch(((const cpu_job *)job)->cpu, thread);
    _Static_assert(sizeof *old * MAX_STREAMS * MAX_HIDDEN <= THREAD_SCRATCH_BYTES, "scratch");
    memcpy(old, x, sizeof *x * (size_t)(n * hidden));
    for (int to = 0; to < n; to++, x += hidden) {
        float gain = mixing[to];
        for (int i = 0; i < hidden; i++) x[i] = gain * update[i];
        for (int from = 0; from < n; from++) {
            float share = mixing[n + from * n + to];
            for (int i = 0; i < hidden; i++) x[i] += share * old[from * hidden + i];
        }
    }
}

void cpu_update_streams(backend *b, const op_update_streams *op) { cpu_run(b, update_row, op, op->n_rows); }
