#include "backend/cpu/panels.h"

_Static_assert(sizeof(input_group) <= 2 * GROUP_COLS, "rounded_bytes() must hold it");

void quantize_token(const kernels *k, const activations *out, int token, const float *x, const float *channel_scales) {
    int whole = out->cols / GROUP_COLS, done = whole * GROUP_COLS;
    input_group *groups = groups_of(out, token);
    k->quantize_inputs(groups, x, channel_scales, whole);
    if (done == out->cols) return;
    float padded[GROUP_COLS] = {0};
    memcpy(padded, x + done, (size_t)(out->cols - done) * sizeof *x);
    k->quantize_inputs(groups + whole * TILE_TOKENS, padded, channel_scales ? channel_scales + done : NULL, 1);
}

/* A thread fetches past the end of its part, which is much of a small matrix unless the window is narrower. */
static lookahead just_ahead(const cpu *c, size_t matrix_bytes, const uint8_t *weights, size_t offset, size_t step) {
    enum { SMALL_MATRIX = 1 << 20 };
    int halvings = c->prefetch_window > SINGLE_STREAM_WINDOW && matrix_bytes < SMALL_MATRIX;
    return lookahead_from(weights, offset + ((size_t)c->base.tuning.prefetch_kib << 10 >> halvings), step,
                          c->prefetch_window >> halvings);
}

/* Puts up to TILE_COLS columns of a matrix that lies row by row into panel order. */
static void interleave_tile(const kernels *k, uint8_t *out, const matrix *m, int panel, int col, int cols) {
    enum { CODE_BYTES = FP4_BLOCK / 2, BLOCKS = TILE_COLS / FP4_BLOCK };
    int first = panel * PANEL_ROWS, rows = panel_height(m, panel);
    const uint8_t *data = (const uint8_t *)m->data;
    if (m->type != WEIGHT_FP4) {
        size_t row_bytes = weight_row_bytes(m->type, m->cols);
        k->interleave(out, m->type, data + (size_t)first * row_bytes + weight_row_bytes(m->type, col), row_bytes, rows,
                      cols);
        return;
    }
    uint8_t joined[PANEL_ROWS][BLOCKS][CODE_BYTES + 1];
    for (int row = 0; row < rows; row++) {
        size_t at = ((size_t)(first + row) * (size_t)m->cols + (size_t)col) / FP4_BLOCK;
        for (int i = 0; i < cols / FP4_BLOCK; i++, at++) {
            memcpy(joined[row][i], data + at * CODE_BYTES, CODE_BYTES);
            joined[row][i][CODE_BYTES] = ((const uint8_t *)m->block_scales)[at];
        }
    }
    k->interleave(out, m->type, **joined, sizeof *joined, rows, cols);
}

static void integer_matmul(const cpu *c, panel_sums *out, const matrix *m, int number, const activations *in, int first,
                           int count) {
    int groups = CEIL_DIV(m->cols, GROUP_COLS);
    size_t panel_bytes = matrix_row_bytes(m) * PANEL_ROWS, group_bytes = (unsigned)panel_bytes / (unsigned)groups;
    size_t all_bytes = panel_bytes * (size_t)panel_count(m);
    const uint8_t *panel = (const uint8_t *)m->data + (size_t)number * panel_bytes;
    integer_panel w = {.type = m->type,
                       .blocks = panel,
                       .groups = groups,
                       .all_groups = groups,
                       .sweep_tokens = c->base.tuning.tile_tokens,
                       .ahead = just_ahead(c, all_bytes, panel, 0, group_bytes)};
    if (!m->by_rows) {
        c->k.matmul_integers(out, &w, groups_of(in, first), count);
        return;
    }
    for (int done = 0; done < groups; done += w.groups) {
        _Alignas(64) uint8_t interleaved[2 * TILE_COLS * PANEL_ROWS];
        w.blocks = interleaved;
        w.groups = MIN(TILE_COLS / GROUP_COLS, groups - done);
        /* Plain rows are read all at once, so it is the next panel that must be fetched. */
        w.ahead = just_ahead(c, all_bytes, panel, panel_bytes + group_bytes * (size_t)done, group_bytes);
        interleave_tile(&c->k, interleaved, m, number, done * GROUP_COLS, w.groups * GROUP_COLS);
        c->k.matmul_integers(out, &w, groups_of(in, first) + done * TILE_TOKENS, count);
    }
}

void panel_matmul(const cpu *c, panel_sums *out, const matrix *m, int panel, const activations *in, int first,
                  int count) {
    int rows = panel_height(m, panel);
    int odd = -first & (TILE_TOKENS - 1); /* tokens before the next whole tile */
    for (; odd && count > 1; odd--, count--) panel_matmul(c, out++, m, panel, in, first++, 1);
    memset(out, 0, (size_t)count * sizeof *out);
    if (!weight_is_float(m->type)) {
        integer_matmul(c, out, m, panel, in, first, count);
    } else {
        const uint8_t *weights = (const uint8_t *)m->data + matrix_row_bytes(m) * (uint64_t)(panel * PANEL_ROWS);
        float_panel w = {.type = m->type, .rows = rows, .cols = m->cols, .data = weights, .block_scales = NULL};
        if (m->block_scales)
            w.block_scales = row_in(m->block_scales, panel * PANEL_ROWS / FP8_BLOCK, CEIL_DIV(m->cols, FP8_BLOCK));
        c->k.matmul_floats(out, &w, row_in(in->floats, first, in->cols), count);
    }
    if (!m->bias) return;
    for (int t = 0; t < count; t++)
        for (int row = 0; row < rows; row++) out[t][row] += floats_in(m->bias)[panel * PANEL_ROWS + row];
}

void panel_store(buffer *out, const matrix *m, int panel, panel_sums *sums, int tokens, bool add) {
    int rows = panel_height(m, panel);
    for (int t = 0; t < tokens; t++) {
        float *to = row_in(out, t, m->rows) + panel * PANEL_ROWS;
        if (add)
            for (int row = 0; row < rows; row++) to[row] += sums[t][row];
        else memcpy(to, sums[t], (size_t)rows * sizeof *to);
    }
}

void panel_gated(const cpu *c, panel_sums *scratch, const op_gated *op, int panel) {
    int tokens = op->in.n_rows;
    panel_sums *gate = scratch, *up = gate + tokens;
    panel_matmul(c, gate, &op->gate, panel, &op->in, 0, tokens);
    bool has_up = activation_has_up(op->activation);
    if (has_up) panel_matmul(c, up, &op->up, panel, &op->in, 0, tokens);
    c->k.activate_all(op->activation, *gate, has_up ? *up : NULL, tokens * PANEL_ROWS);
    panel_store(op->out, &op->gate, panel, gate, tokens, false);
}
