#include "quant/feedback.h"

#include <math.h>
#include <stdlib.h>

enum { N = GROUP_COLS };

/* Of the mean variance, added to each: a few thousand tokens show the weak directions badly. */
static const float damping = 0.05f;
/* A sequence's first token can outweigh all the others. */
static const float most_over_median = 20;

typedef float lanes __attribute__((vector_size(32), aligned(4), may_alias));

static inline __attribute__((always_inline)) void add_packed(tile out, tile a, tile b, size_t count) {
    for (int i = 0; i < N; i += 4)
        for (int j = 0; j < N; j += 16) {
            lanes sums[4][2] = {0};
            for (size_t k = 0; k < count; k++)
                for (int r = 0; r < 4; r++)
                    for (int v = 0; v < 2; v++) sums[r][v] += a[k][i + r] * *(const lanes *)&b[k][j + 8 * v];
            for (int r = 0; r < 4; r++)
                for (int v = 0; v < 2; v++) *(lanes *)&out[i + r][j + 8 * v] += sums[r][v];
        }
}

#if defined(__x86_64__)
__attribute__((target("avx2"))) static void add_packed_avx2(tile out, tile a, tile b, size_t count) {
    add_packed(out, a, b, count);
}
#endif

void tile_add_products(tile out, const float *a, size_t a_stride, const float *b, size_t b_stride, size_t count) {
    _Alignas(64) tile near_a, near_b; /* long strides would share a few lines of the cache */
    for (size_t first = 0; first < count; first += N) {
        size_t n = MIN(N, count - first);
        for (size_t k = 0; k < n; k++) {
            memcpy(near_a[k], a + (first + k) * a_stride, sizeof *near_a);
            memcpy(near_b[k], b + (first + k) * b_stride, sizeof *near_b);
        }
#if defined(__x86_64__)
        if (__builtin_cpu_supports("avx2")) add_packed_avx2(out, near_a, near_b, n);
        else
#endif
            add_packed(out, near_a, near_b, n);
    }
}

static int by_size(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

/* Caps the rows' lengths, and makes the covariance's mean variance 1, or leaves it 0. */
static bool level_rows(float *inputs, size_t n_rows, size_t cols) {
    float *lengths = malloc(2 * n_rows * sizeof *lengths);
    if (!lengths) return false;
    float *sorted = lengths + n_rows;
    for (size_t r = 0; r < n_rows; r++) {
        double sum = 0;
        for (const float *x = inputs + r * cols; x < inputs + (r + 1) * cols; x++) sum += (double)*x * *x;
        sorted[r] = lengths[r] = (float)sqrt(sum);
    }
    qsort(sorted, n_rows, sizeof *sorted, by_size);
    double cap = (double)most_over_median * sorted[n_rows / 2], total = 0;
    for (size_t r = 0; r < n_rows; r++) total += pow(fmin(lengths[r], cap), 2);
    for (size_t r = 0; r < n_rows; r++) {
        float scale = lengths[r] > 0 && total > 0 ? (float)(fmin(1, cap / lengths[r]) * sqrt((double)cols / total)) : 0;
        for (size_t i = 0; i < cols; i++) inputs[r * cols + i] *= scale;
    }
    free(lengths);
    return true;
}

/* Cholesky's R, with covariance = R' R, grows by one band of rows at a time above the diagonal. */
typedef struct {
    const float *inputs;
    float *r;
    size_t n_rows, cols, band; /* the band's first row */
} factoring;

static void factor_tile(const factoring *f, size_t col) {
    tile t = {0};
    tile_add_products(t, f->r + f->band, f->cols, f->r + col, f->cols, f->band);
    for (int i = 0; i < N; i++)
        for (int j = 0; j < N; j++) t[i][j] = (col == f->band && i == j ? damping : 0) - t[i][j];
    tile_add_products(t, f->inputs + f->band, f->cols, f->inputs + col, f->cols, f->n_rows);
    for (size_t i = 0; i < N; i++) {
        float *row = f->r + (f->band + i) * f->cols;
        /* In exact arithmetic no pivot is below the damping. */
        float pivot = col == f->band ? sqrtf(fmaxf(t[i][i], damping)) : row[f->band + i];
        for (size_t j = 0; j < N; j++) t[i][j] /= pivot;
        if (col == f->band) t[i][i] = pivot;
        memcpy(row + col, t[i], sizeof *t);
        for (size_t later = i + 1; later < N; later++)
            for (size_t j = 0; j < N; j++) t[later][j] -= row[f->band + later] * t[i][j];
    }
}

static void factor_beside_diagonal(const void *job, int item, int thread) {
    (void)thread;
    factor_tile(job, ((const factoring *)job)->band + N * ((size_t)item + 1));
}

float *feedback_factor(thread_pool *pool, float *inputs, size_t n_rows, int cols) {
    size_t n = (size_t)cols;
    factoring f = {inputs, level_rows(inputs, n_rows, n) ? calloc(n * n, sizeof(float)) : NULL, n_rows, n, 0};
    for (; f.r && f.band < n; f.band += N) {
        factor_tile(&f, f.band);
        thread_pool_run(pool, factor_beside_diagonal, &f, (int)((n - f.band) / N) - 1);
    }
    for (size_t k = 0; f.r && k < n; k++)
        for (size_t j = k + 1; j < n; j++) f.r[j * n + k] = f.r[k * n + j] / f.r[k * n + k];
    return f.r;
}
