/* Matmuls in f32: matrices of float types, and attention over the cache. Capitals are constants once inlined. */
#pragma once

enum { FLOAT_TOKENS = 6, FLOAT_ROWS = REGISTERS / 8, FLOAT_COLS = 512, STRIP_VECTORS = 64 / LANES };

INLINE floats load_weights(weight_type TYPE, const float_panel *w, const uint8_t *row, int col) {
    if (TYPE == WEIGHT_F32) return f_load(row + 4 * col);
    if (TYPE == WEIGHT_F8) return f_load_e4m3_over_256(row + col) * (256 * w->block_scales[col / FP8_BLOCK]);
    return TYPE == WEIGHT_F16 ? f_load_halves(row + 2 * col) : as_floats(i_left(i_load_u16(row + 2 * col), 16));
}

typedef floats lane_sums[FLOAT_TOKENS];

/* Adds columns begin..end of rows first..first + FLOAT_ROWS; those past the last repeat it. x is [T][FLOAT_COLS]. */
INLINE void float_tile(int T, weight_type TYPE, lane_sums *totals, const float_panel *w, int first, int begin, int end,
                       const float *x) {
    const size_t size = TYPE == WEIGHT_F32 ? 4 : TYPE == WEIGHT_F8 ? 1 : 2, row_bytes = size * (size_t)w->cols;
    const uint8_t *row[FLOAT_ROWS];
    floats sums[FLOAT_TOKENS][FLOAT_ROWS];
    ALWAYS_EACH (r, FLOAT_ROWS) row[r] = w->data + (size_t)MIN(first + r, w->rows - 1) * row_bytes;
    ALWAYS_EACH (t, T)
        ALWAYS_EACH (r, FLOAT_ROWS) sums[t][r] = begin ? totals[first + r][t] : f_all(0);
    for (int col = begin; col < end; col += LANES, x += LANES) {
        floats values[FLOAT_ROWS];
        ALWAYS_EACH (r, FLOAT_ROWS) values[r] = load_weights(TYPE, w, row[r], col);
        if (T == 1)
            ALWAYS_EACH (r, FLOAT_ROWS) prefetch(row[r], FLOAT_ROWS * row_bytes + size * (size_t)col);
        ALWAYS_EACH (t, T) {
            floats in = f_load(x + t * FLOAT_COLS);
            IN_REGISTER(in); /* load it once */
            ALWAYS_EACH (r, FLOAT_ROWS) sums[t][r] = f_fma(values[r], in, sums[t][r]);
        }
    }
    ALWAYS_EACH (t, T)
        ALWAYS_EACH (r, FLOAT_ROWS) totals[first + r][t] = sums[t][r];
}

/* Several tokens go a stretch of columns at a time, which keeps them in the first cache. */
INLINE void float_tokens(int T, weight_type TYPE, panel_sums *out, const float_panel *w, const float *x) {
    const int whole = w->cols - w->cols % LANES, stretch = T == 1 ? whole : FLOAT_COLS;
    _Alignas(64) float near[FLOAT_TOKENS][FLOAT_COLS];
    lane_sums totals[PANEL_ROWS];
    for (int begin = 0; begin < whole; begin += stretch) {
        int end = MIN(begin + stretch, whole);
        for (int t = 0; T > 1 && t < T; t++)
            memcpy(near[t], x + t * w->cols + begin, sizeof *x * (size_t)(end - begin));
        for (int first = 0; first < w->rows; first += FLOAT_ROWS)
            float_tile(T, TYPE, totals, w, first, begin, end, T == 1 ? x : *near);
    }
    for (int row = 0; whole && row < w->rows; row++)
        EACH (t, T) out[t][row] = f_sum(totals[row][t]);
}

INLINE void float_product(weight_type TYPE, panel_sums *out, const float_panel *w, const float *x, int tokens) {
    int t = 0;
    for (; t + FLOAT_TOKENS <= tokens; t += FLOAT_TOKENS) float_tokens(FLOAT_TOKENS, TYPE, out + t, w, x + t * w->cols);
    for (; t + 2 <= tokens; t += 2) float_tokens(2, TYPE, out + t, w, x + t * w->cols);
    if (t < tokens) float_tokens(1, TYPE, out + t, w, x + t * w->cols);
}

static void matmul_floats(panel_sums *out, const float_panel *w, const float *x, int tokens) {
    if (w->type == WEIGHT_F32) float_product(WEIGHT_F32, out, w, x, tokens);
    else if (w->type == WEIGHT_F16) float_product(WEIGHT_F16, out, w, x, tokens);
    else if (w->type == WEIGHT_F8) float_product(WEIGHT_F8, out, w, x, tokens);
    else float_product(WEIGHT_BF16, out, w, x, tokens);
    for (int col = w->cols - w->cols % LANES; col < w->cols; col++) {
        for (int row = 0; row < w->rows; row++) {
            float weight, scale = w->block_scales ? w->block_scales[col / FP8_BLOCK] : 1;
            floats_read(w->type, w->data + weight_row_bytes(w->type, row * w->cols + col), 1, &weight);
            for (int t = 0; t < tokens; t++) out[t][row] += weight * scale * x[t * w->cols + col];
        }
    }
}

/* SIZE is that of an element of b. */
INLINE void half_tile(int T, int V, int SIZE, const half_matmul *p, int row, int col) {
    float *c = p->c + row * p->c_stride + col;
    const float *a = p->a + row * p->a_stride;
    floats sums[FLOAT_TOKENS][STRIP_VECTORS];
    EACH (t, T)
        EACH (v, V) sums[t][v] = f_load(c + t * p->c_stride + v * LANES);
    const uint8_t *b = (const uint8_t *)p->b + SIZE * col;
    const size_t next_step = row ? 0 : (size_t)p->next_step;
    size_t read = (size_t)SIZE * (size_t)col * (size_t)p->depth;
    for (int k = 0; k < p->depth; k++, b += SIZE * p->width, read += (size_t)(V * LANES * SIZE)) {
        floats values[STRIP_VECTORS];
        if (next_step && read % (64 * PREFETCH_STREAMS) == 0)
            EACH (stream, PREFETCH_STREAMS) prefetch(p->next[stream], read / (64 * PREFETCH_STREAMS) * next_step);
        EACH (v, V) values[v] = SIZE == 1 ? f_from_ints(i_load_i8(b + v * LANES)) : f_load_halves(b + 2 * v * LANES);
        EACH (t, T) {
            floats factor = f_all(a[t * p->a_stride + k]);
            EACH (v, V) sums[t][v] = f_fma(factor, values[v], sums[t][v]);
        }
    }
    EACH (t, T)
        EACH (v, V) f_store(c + t * p->c_stride + v * LANES, sums[t][v]);
}

INLINE int half_rows(int T, int SIZE, const half_matmul *p, int row) {
    const int V = MIN(STRIP_VECTORS, T <= 2 ? REGISTERS / 2 / T : FLOAT_ROWS);
    for (; row + T <= p->rows; row += T) {
        int col = 0;
        for (; col + V * LANES <= p->width; col += V * LANES) half_tile(T, V, SIZE, p, row, col);
        for (; col < p->width; col += MAX_LANES) half_tile(T, MAX_LANES / LANES, SIZE, p, row, col);
    }
    return row;
}

INLINE void all_half_rows(int SIZE, const half_matmul *p) {
    half_rows(1, SIZE, p, half_rows(2, SIZE, p, half_rows(4, SIZE, p, half_rows(FLOAT_TOKENS, SIZE, p, 0))));
}

static void matmul_halves(const half_matmul *p) {
    if (p->bytes) all_half_rows(1, p);
    else all_half_rows(2, p);
}
