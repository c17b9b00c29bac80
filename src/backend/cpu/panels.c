#include "backend/cpu/panels.h"

_Static_assert(sizeof(input_group) <= 2 * GROUP_COLS, "rounded_bytes() must hold it");

void round_token(const kernels *k, const activations *out, int token, const float *x, const float *channel_scales) {
    int whole = out->cols / GROUP_COLS, done = whole * GROUP_COLS;
    input_group *groups = groups_of(out, token);
    k->round_inputs(groups, x, channel_scales, whole);
    if (done == out->cols) return;
    float padded[GROUP_COLS] = {0};
    memcpy(padded, x + done, (size_t)(out->cols - done) * sizeof *x);
    k->round_inputs(groups + whole * TILE_TOKENS, padded, channel_scales ? channel_scales + done : NULL, 1);
}

/* A single sweep over `size` bytes fetches just ahead of itself. Several sweeps share the fetching of the next `size`
 * bytes, which keeps the bus busy through all of them. */
static lookahead look_ahead(const uint8_t *weights, size_t size, int groups, int sweep, int sweeps) {
    if (sweeps == 1) return (lookahead){weights, PREFETCH_DISTANCE, size / (size_t)groups};
    size_t step = ROUND_UP(size / (size_t)(groups * sweeps), 64);
    size_t offset = step * (size_t)(groups * sweep);
    return (lookahead){weights, size + offset, offset < size ? step : 0};
}

static void q4_product(const kernels *k, panel_sums *out, const uint8_t *panel, const activations *in, int first,
                       int count) {
    int groups = CEIL_DIV(in->cols, GROUP_COLS), sweeps = CEIL_DIV(count, TILE_TOKENS);
    for (int t = 0; t < count; t += TILE_TOKENS)
        k->multiply_q4(out + t, panel, groups_of(in, first + t), groups, MIN(TILE_TOKENS, count - t),
                       look_ahead(panel, (size_t)groups * Q4_PANEL_BLOCK, groups, t / TILE_TOKENS, sweeps));
}

static void tiled_product(const kernels *k, panel_sums *out, weight_type type, const uint8_t *panel,
                          const activations *in, int first, int count) {
    int sweeps = CEIL_DIV(count, TILE_TOKENS);
    for (int col = 0; col < in->cols; col += TILE_COLS) {
        int groups = CEIL_DIV(MIN(TILE_COLS, in->cols - col), GROUP_COLS);
        size_t size = weight_row_bytes(type, groups * GROUP_COLS) * PANEL_ROWS;
        weight_tile tile;
        k->unpack(&tile, type, panel, groups);
        for (int t = 0; t < count; t += TILE_TOKENS) {
            lookahead ahead = look_ahead(panel, size, groups, t / TILE_TOKENS, sweeps);
            if (sweeps == 1) ahead.offset += size; /* this tile has been read already */
            k->multiply_tile(out + t, type, &tile, groups_of(in, first + t) + col / GROUP_COLS * TILE_TOKENS, groups,
                             MIN(TILE_TOKENS, count - t), ahead);
        }
        panel += size;
    }
}

void panel_product(const kernels *k, panel_sums *out, const matrix *m, int panel, const activations *in, int first,
                   int count) {
    const uint8_t *weights = (const uint8_t *)m->data + weight_matrix_bytes(m->type, panel * PANEL_ROWS, m->cols);
    int rows = panel_height(m, panel);
    memset(out, 0, (size_t)count * sizeof *out);
    if (m->type == WEIGHT_Q4) q4_product(k, out, weights, in, first, count);
    else if (!weight_is_float(m->type)) tiled_product(k, out, m->type, weights, in, first, count);
    else k->multiply_floats(out, m->type, weights, rows, m->cols, row_in(in->floats, first, in->cols), count);
    if (!m->bias) return;
    for (int t = 0; t < count; t++)
        for (int row = 0; row < rows; row++) out[t][row] += floats_in(m->bias)[panel * PANEL_ROWS + row];
}
