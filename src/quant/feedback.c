#include "quant/feedback.h"

#include "base/prefetch.h"

#include <math.h>
#include <stdlib.h>

enum { N = GROUP_COLS };

/* A sequence's first token can outweigh all the others. */
static const float most_over_median = 20;

/* For vectors of WIDTH floats, ROWS by COLS of which hold the sums. The tiles after a and b are fetched meanwhile. */
#define DEFINE_ADD_PACKED(name, TARGET, WIDTH, ROWS, COLS)                                                             \
    static TARGET void name(tile out, const float *a, const float *b, size_t count) {                                  \
        typedef float lanes __attribute__((vector_size(4 * (WIDTH)), aligned(4), may_alias));                          \
        for (size_t i = 0, ahead = sizeof(tile); i < N; i += (ROWS))                                                   \
            for (int j = 0; j < N; j += (COLS) * (WIDTH)) {                                                            \
                lanes sums[ROWS][COLS] = {0};                                                                          \
                for (int line = 0; line < (ROWS) * (COLS) * (WIDTH) / 16; line++, ahead += 64)                         \
                    prefetch(a, ahead), prefetch(b, ahead);                                                            \
                for (size_t k = 0; k < count; k++)                                                                     \
                    for (int r = 0; r < (ROWS); r++)                                                                   \
                        for (int v = 0; v < (COLS); v++)                                                               \
                            sums[r][v] += a[k * N + i + r] * ((const lanes *)&b[k * N + j])[v];                        \
                for (int r = 0; r < (ROWS); r++)                                                                       \
                    for (int v = 0; v < (COLS); v++) ((lanes *)&out[i + r][j])[v] += sums[r][v];                       \
            }                                                                                                          \
    }

DEFINE_ADD_PACKED(add_packed, , 4, 4, 2)
#if defined(__x86_64__)
DEFINE_ADD_PACKED(add_packed_avx2, __attribute__((target("avx2,fma"))), 8, 4, 2)
DEFINE_ADD_PACKED(add_packed_avx512, __attribute__((target("avx512f"))), 16, 4, 4)
#endif

/* Long strides would share a few lines of the cache. */
static const float *packed(tile room, const float *from, size_t stride, size_t n) {
    if (stride == N) return from;
    for (size_t k = 0; k < n; k++) memcpy(room[k], from + k * stride, sizeof *room);
    return *room;
}

void tile_add_products(tile out, const float *a, size_t a_stride, const float *b, size_t b_stride, size_t count) {
    _Alignas(64) tile near_a, near_b;
    for (size_t first = 0; first < count; first += N) {
        size_t n = MIN(N, count - first);
        const float *x = packed(near_a, a + first * a_stride, a_stride, n),
                    *y = packed(near_b, b + first * b_stride, b_stride, n);
#if defined(__x86_64__)
        if (__builtin_cpu_supports("avx512f")) add_packed_avx512(out, x, y, n);
        else if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) add_packed_avx2(out, x, y, n);
        else
#endif
            add_packed(out, x, y, n);
    }
}

static int by_size(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

/* Caps the rows' lengths, and makes the covariance's mean variance 1, or leaves it 0. Writes [group][row][N]. */
static bool level_rows(float *out, const float *inputs, size_t n_rows, size_t cols) {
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
        for (size_t i = 0; i < cols; i++) out[(i / N * n_rows + r) * N + i % N] = inputs[r * cols + i] * scale;
    }
    free(lengths);
    return true;
}

/* Of the mean variance, added to each. With few tokens for each column, directions look weak that other text uses, and
 * the feedback would move the errors there. */
static float damping_for(size_t n_rows, size_t cols) { return 0.1f + 5 * (float)cols / (float)n_rows; }

/* Cholesky's R, with covariance = R' R, grows by one band of rows at a time above the diagonal. */
typedef struct {
    const float *inputs;
    float *r;
    size_t n_rows, cols, band; /* the band's first row */
} factoring;

static void factor_tile(const factoring *f, size_t col) {
    tile t = {0};
    float damping = damping_for(f->n_rows, f->cols);
    tile_add_products(t, f->r + f->band, f->cols, f->r + col, f->cols, f->band);
    for (int i = 0; i < N; i++)
        for (int j = 0; j < N; j++) t[i][j] = (col == f->band && i == j ? damping : 0) - t[i][j];
    tile_add_products(t, f->inputs + f->band * f->n_rows, N, f->inputs + col * f->n_rows, N, f->n_rows);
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

float *feedback_factor(thread_pool *pool, const float *inputs, size_t n_rows, int cols) {
    size_t n = (size_t)cols;
    float *levelled = aligned_alloc(sizeof(float) * N, sizeof(float) * n_rows * n);
    factoring f = {levelled, levelled && level_rows(levelled, inputs, n_rows, n) ? calloc(n * n, sizeof(float)) : NULL,
                   n_rows, n, 0};
    for (; f.r && f.band < n; f.band += N) {
        factor_tile(&f, f.band);
        thread_pool_run(pool, factor_beside_diagonal, &f, (int)((n - f.band) / N) - 1);
    }
    free(levelled);
    for (size_t k = 0; f.r && k < n; k++)
        for (size_t j = k + 1; j < n; j++) f.r[j * n + k] = f.r[k * n + j] / f.r[k * n + k];
    return f.r;
}
