/* Every kernel in plain C: the explanation, the oracle for the checker, and the fallback for other CPUs. */
#include "backend/cpu/kernels.h"

#include "quant/quantize.h"

static float dot(const float *a, const float *b, int n) {
    float lanes[MAX_LANES] = {0}, sum = 0;
    int i = 0;
    for (; i + MAX_LANES <= n; i += MAX_LANES)
        for (int lane = 0; lane < MAX_LANES; lane++) lanes[lane] += a[i + lane] * b[i + lane];
    for (; i < n; i++) sum += a[i] * b[i];
    for (int lane = 0; lane < MAX_LANES; lane++) sum += lanes[lane];
    return sum;
}

static void normalize(float *out, const float *x, const float *weight, int n, float epsilon) {
    float factor = 1 / sqrtf(dot(x, x, n) / (float)n + epsilon);
    if (weight)
        for (int i = 0; i < n; i++) out[i] = x[i] * factor * weight[i];
    else
        for (int i = 0; i < n; i++) out[i] = x[i] * factor;
}

static void quantize_inputs(input_group *out, const float *x, const float *channel_scales, int groups) {
    for (int g = 0; g < groups; g++, out += TILE_TOKENS) {
        float values[GROUP_COLS], largest = 0x1p-60f;
        for (int i = 0, col = g * GROUP_COLS; i < GROUP_COLS; i++, col++)
            values[i] = channel_scales ? x[col] * channel_scales[col] : x[col];
        if (channel_scales) hadamard(values);
        for (int i = 0; i < GROUP_COLS; i++) largest = MAX(largest, fabsf(values[i]));
        int sums[4] = {0};
        for (int i = 0; i < GROUP_COLS; i++) {
            out->codes[i] = (int8_t)lrintf(values[i] * (127 / largest));
            sums[i / 16] += out->codes[i];
        }
        out->scale = largest / 127;
        for (int i = 0; i < 4; i++) out->sums16[i] = (float)sums[i] * out->scale;
        for (int i = 0; i < 2; i++) out->sums32[i] = out->sums16[2 * i] + out->sums16[2 * i + 1];
    }
}

/* Adds the span from `col` on, whose weights begin at column `first` of a decoded block. */
static void add_span(float *out, const decoded_block *w, int first, const input_group *x, int col, int tokens,
                     int all_groups) {
    for (int t = 0; t < tokens; t++) {
        const input_group *in = &x[(t / TILE_TOKENS * all_groups + col / GROUP_COLS) * TILE_TOKENS + t % TILE_TOKENS];
        int32_t sum = 0;
        for (int i = 0; i < SCALE_COLS; i++) sum += w->codes[first + i] * in->codes[col % GROUP_COLS + i];
        out[t * PANEL_ROWS] += (float)sum * (w->scale[first / SCALE_COLS] * in->scale) -
                               w->offset[first / SCALE_COLS] * in->sums16[col % GROUP_COLS / SCALE_COLS];
    }
}

static void matmul_integers(panel_sums *out, const integer_panel *w, const input_group *x, int tokens) {
    const weight_format *format = &weight_formats[w->type];
    const uint8_t *blocks = w->blocks;
    for (int col = 0; col < w->groups * GROUP_COLS; col += format->block_cols) {
        for (int row = 0; row < PANEL_ROWS; row++) {
            uint8_t block[MAX_BLOCK_BYTES];
            decoded_block decoded;
            panel_get_block(w->type, blocks, row, block);
            format->decode(block, &decoded);
            for (int i = 0; i < format->block_cols; i += SCALE_COLS)
                add_span(*out + row, &decoded, i, x, col + i, tokens, w->all_groups);
        }
        blocks += format->block_bytes * PANEL_ROWS;
    }
}

static void interleave(uint8_t *panel_blocks, weight_type type, const uint8_t *plain, size_t row_bytes, int rows,
                       int cols) {
    const weight_format *format = &weight_formats[type];
    for (int at = 0; at < cols / format->block_cols * format->block_bytes; at += format->block_bytes)
        for (int row = 0; row < PANEL_ROWS; row++)
            panel_put_block(type, panel_blocks + at * PANEL_ROWS, row,
                            plain + (size_t)MIN(row, rows - 1) * row_bytes + at);
}

static void matmul_floats(panel_sums *out, const float_panel *w, const float *x, int tokens) {
    for (int row = 0; row < w->rows; row++) {
        for (int t = 0; t < tokens; t++) out[t][row] = 0;
        for (int col = 0; col < w->cols; col += FP8_BLOCK) {
            float piece[FP8_BLOCK], scale = w->block_scales ? w->block_scales[col / FP8_BLOCK] : 1;
            int n = MIN(FP8_BLOCK, w->cols - col);
            floats_read(w->type, w->data + weight_row_bytes(w->type, row * w->cols + col), (size_t)n, piece);
            for (int t = 0; t < tokens; t++) out[t][row] += dot(piece, x + t * w->cols + col, n) * scale;
        }
    }
}

static void activate_all(activation a, float *gate, const float *up, int n) {
    for (int i = 0; i < n; i++) gate[i] = activate(a, gate[i], up ? up[i] : 0);
}

static void sigmoid_multiply(float *x, const float *gate, int n) {
    for (int i = 0; i < n; i++) x[i] /= 1 + expf(-gate[i]);
}

static float exponentiate(float *x, int n, float *largest) {
    float sum = 0;
    *largest = x[0];
    for (int i = 1; i < n; i++) *largest = MAX(*largest, x[i]);
    for (int i = 0; i < n; i++) sum += x[i] = expf(x[i] - *largest);
    return sum;
}

static void matmul_halves(const half_matmul *p) {
    for (int k = 0; k < p->depth; k++) {
        for (int col = 0; col < p->width; col += MAX_LANES) {
            float b[MAX_LANES];
            for (int i = 0, at = k * p->width + col; i < MAX_LANES; i++, at++)
                b[i] = p->bytes ? (float)((const int8_t *)p->b)[at] : half_to_float(((const half *)p->b)[at]);
            for (int row = 0; row < p->rows; row++) {
                float a = p->a[row * p->a_stride + k], *c = p->c + row * p->c_stride + col;
                for (int i = 0; i < MAX_LANES; i++) c[i] += a * b[i];
            }
        }
    }
}

static void to_halves(half *out, const float *x, int n) {
    for (int i = 0; i < n; i++) out[i] = half_from_float(x[i]);
}

static int first_above(const float *x, int first, int n, float bound) {
    while (first < n && !(x[first] > bound)) first++;
    return first;
}

static void convolve(float *out, const float *const x[CONV_TAPS], const float *weights, int stride, int n) {
    for (int i = 0; i < n; i++) {
        float sum = 0;
        for (int tap = 0; tap < CONV_TAPS; tap++) sum += weights[tap * stride + i] * x[tap][i];
        out[i] = sum / (1 + expf(-sum));
    }
}

static void delta_rule(const delta_step *s) {
    float change[DELTA_STRIP] = {0}, out[DELTA_STRIP] = {0}, row[DELTA_STRIP];
    for (int k = 0; k < s->key_dim; k++)
        for (int i = 0; i < DELTA_STRIP; i++) change[i] += s->from[k * DELTA_STRIP + i] * s->k[k];
    for (int i = 0; i < DELTA_STRIP; i++) change[i] = s->beta * (s->v[i] - s->decay * change[i]);
    for (int k = 0; k < s->key_dim; k++) {
        for (int i = 0; i < DELTA_STRIP; i++) row[i] = s->decay * s->from[k * DELTA_STRIP + i] + s->k[k] * change[i];
        for (int i = 0; i < DELTA_STRIP; i++) out[i] += row[i] * s->q[k];
        memcpy(s->to + k * DELTA_STRIP, row, sizeof row);
    }
    memcpy(s->out, out, sizeof out);
}

static uint32_t read_memory(const uint8_t *data, size_t size, int streams) {
    (void)streams;
    uint32_t all = 0;
    for (size_t i = 0; i < size; i += 4) all ^= load_u32(data + i);
    return all;
}

void kernels_fill_c(kernels *k) { *k = ALL_KERNELS; }
