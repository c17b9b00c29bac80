/* Products in f32: matrices of float types, and attention over the f16 cache. Capitals are constants once inlined. */
#pragma once

enum { FLOAT_TOKENS = 6, FLOAT_ROWS = REGISTERS / 8, STRIP_VECTORS = 64 / LANES };

INLINE floats load_weights(weight_type TYPE, const uint8_t *row, int col) {
    if (TYPE == WEIGHT_F32) return f_load(row + 4 * col);
    return TYPE == WEIGHT_F16 ? f_load_halves(row + 2 * col) : as_floats(i_left(i_load_u16(row + 2 * col), 16));
}

/* Rows first..first + FLOAT_ROWS; those past the last repeat it. */
INLINE void float_tile(int T, weight_type TYPE, panel_sums *out, const uint8_t *weights, int first, int rows, int cols,
                       const float *x) {
    const size_t size = TYPE == WEIGHT_F32 ? 4 : 2, row_bytes = size * (size_t)cols;
    const uint8_t *row[FLOAT_ROWS];
    floats sums[FLOAT_TOKENS][FLOAT_ROWS];
    EACH (r, FLOAT_ROWS) row[r] = weights + (size_t)MIN(first + r, rows - 1) * row_bytes;
    EACH (t, T)
        EACH (r, FLOAT_ROWS) sums[t][r] = f_all(0);
    int whole = cols - cols % LANES;
    for (int col = 0; col < whole; col += LANES) {
        floats w[FLOAT_ROWS];
        EACH (r, FLOAT_ROWS) w[r] = load_weights(TYPE, row[r], col);
        if (T == 1)
            EACH (r, FLOAT_ROWS) prefetch(row[r], FLOAT_ROWS * row_bytes + size * (size_t)col);
        EACH (t, T) {
            floats in = f_load(x + t * cols + col);
            __asm__("" : "+v"(in)); /* load it once */
            EACH (r, FLOAT_ROWS) sums[t][r] = f_fma(w[r], in, sums[t][r]);
        }
    }
    EACH (t, T)
        EACH (r, FLOAT_ROWS) out[t][first + r] = f_sum(sums[t][r]);
}

INLINE void float_panel(weight_type TYPE, panel_sums *out, const uint8_t *weights, int rows, int cols, const float *x,
                        int tokens) {
    for (int t = 0; t < tokens;) {
        int n = tokens - t >= FLOAT_TOKENS ? FLOAT_TOKENS : MIN(tokens - t, 2);
        for (int first = 0; first < rows; first += FLOAT_ROWS) {
            if (n == FLOAT_TOKENS) float_tile(FLOAT_TOKENS, TYPE, out + t, weights, first, rows, cols, x + t * cols);
            else if (n == 2) float_tile(2, TYPE, out + t, weights, first, rows, cols, x + t * cols);
            else float_tile(1, TYPE, out + t, weights, first, rows, cols, x + t * cols);
        }
        t += n;
    }
}

static void multiply_floats(panel_sums *out, weight_type type, const uint8_t *weights, int rows, int cols,
                            const float *x, int tokens) {
    if (type == WEIGHT_F32) float_panel(WEIGHT_F32, out, weights, rows, cols, x, tokens);
    else if (type == WEIGHT_F16) float_panel(WEIGHT_F16, out, weights, rows, cols, x, tokens);
    else float_panel(WEIGHT_BF16, out, weights, rows, cols, x, tokens);
    for (int col = cols - cols % LANES; col < cols; col++) {
        for (int row = 0; row < rows; row++) {
            float weight;
            floats_read(type, weights + weight_row_bytes(type, row * cols + col), 1, &weight);
            for (int t = 0; t < tokens; t++) out[t][row] += weight * x[t * cols + col];
        }
    }
}

INLINE void half_tile(int T, int V, const half_product *p, int row, int col) {
    float *c = p->c + row * p->c_stride + col;
    const float *a = p->a + row * p->a_stride;
    floats sums[FLOAT_TOKENS][STRIP_VECTORS];
    EACH (t, T)
        EACH (v, V) sums[t][v] = f_load(c + t * p->c_stride + v * LANES);
    const half *b = p->b + col, *next = (row == 0 ? p->next : p->b) + col;
    for (int k = 0; k < p->depth; k++, b += p->width, next += p->width) {
        floats values[STRIP_VECTORS];
        EACH (line, CEIL_DIV(V * LANES, 32)) prefetch(next, 64 * (size_t)line);
        EACH (v, V) values[v] = f_load_halves(b + v * LANES);
        EACH (t, T) {
            floats factor = f_all(a[t * p->a_stride + k]);
            EACH (v, V) sums[t][v] = f_fma(factor, values[v], sums[t][v]);
        }
    }
    EACH (t, T)
        EACH (v, V) f_store(c + t * p->c_stride + v * LANES, sums[t][v]);
}

INLINE int half_rows(int T, const half_product *p, int row) {
    const int V = MIN(STRIP_VECTORS, T <= 2 ? REGISTERS / 2 / T : FLOAT_ROWS);
    for (; row + T <= p->rows; row += T) {
        int col = 0;
        for (; col + V * LANES <= p->width; col += V * LANES) half_tile(T, V, p, row, col);
        for (; col < p->width; col += MAX_LANES) half_tile(T, MAX_LANES / LANES, p, row, col);
    }
    return row;
}

static void multiply_halves(const half_product *p) {
    half_rows(1, p, half_rows(2, p, half_rows(4, p, half_rows(FLOAT_TOKENS, p, 0))));
}
