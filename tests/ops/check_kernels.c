/* Compares every kernel of every instruction set that this CPU has with its plain C twin, and checks that no result
 * depends on how many tokens a call is given. With --time it also times them. It needs no library. */
#include "backend/cpu/panels.h"
#include "os/file.h"
#include "os/system.h"
#include "random_panels.h"

#include <stdio.h>
#include <stdlib.h>

enum { MAX_COLS = 2048, TOKENS = 19 };

static kernels plain, fast;
static instruction_set isa;
static const char *isa_name(instruction_set which) { return isas[which].name; }

static bool timing;
static int n_passed, n_failed;

static _Alignas(64) float x[TOKENS * MAX_COLS], y[TOKENS * MAX_COLS], expected[TOKENS * MAX_COLS],
    got[TOKENS * MAX_COLS];
static _Alignas(64) uint8_t weights[PANEL_ROWS * MAX_COLS * 4];
static input_group quantized[ROUND_UP(TOKENS, TILE_TOKENS) * MAX_COLS / GROUP_COLS];

static void fill(float *values, size_t n, float reach) {
    for (size_t i = 0; i < n; i++) values[i] = random_float(&seed) * reach;
}

/* Within `tolerance` of the largest expected value. NaN is near nothing. */
static bool near(const float *a, const float *b, int n, float tolerance) {
    float largest = 0;
    for (int i = 0; i < n; i++) largest = fmaxf(largest, fabsf(b[i]));
    for (int i = 0; i < n; i++)
        if (!(fabsf(a[i] - b[i]) <= tolerance * largest)) return false;
    return true;
}

static bool same_bits(const void *a, const void *b, size_t size) { return memcmp(a, b, size) == 0; }

static void verdict(const char *name, bool ok) {
    *(ok ? &n_passed : &n_failed) += 1;
    if (!ok) printf("FAILED: %s on %s\n", name, isa_name(isa));
}

/* Prints the best rate of `call`, which does `work` units, on data that stays in the cache. */
#define TIME(name, work, unit, call)                                                                                   \
    if (timing) {                                                                                                      \
        double best = INFINITY;                                                                                        \
        for (double begin = clock_seconds(), start; (start = clock_seconds()) < begin + 0.05;) {                       \
            for (int repeat = 0; repeat < 8; repeat++) (call);                                                         \
            best = fmin(best, (clock_seconds() - start) / 8);                                                          \
        }                                                                                                              \
        printf("%-12s %-24s %8.2f G%s/s\n", isa_name(isa), name, (double)(work) / best / 1e9, unit);                   \
    }

static void check_elementwise(void) {
    bool normalize = true, silu = true, sigmoid = true, exponentiate = true;
    for (int n = 1; n <= 200; n++) {
        fill(x, (size_t)n, 3);
        fill(y, (size_t)n, 2);
        plain.normalize(expected, x, y, n, 0.1f);
        fast.normalize(got, x, y, n, 0.1f);
        normalize &= near(got, expected, n, 1e-6f);
    }
    for (int n = MAX_LANES; n <= 256; n += MAX_LANES) {
        fill(expected, (size_t)n, n == 256 ? 200 : 6);
        fill(y, (size_t)n, 2);
        memcpy(got, expected, sizeof(float[256]));
        plain.activate_all((activation){0}, expected, y, n);
        fast.activate_all((activation){0}, got, y, n);
        silu &= near(got, expected, n, 1e-6f);
        fill(y, (size_t)n, 100);
        memcpy(got, expected, sizeof(float[256]));
        plain.sigmoid_multiply(expected, y, n);
        fast.sigmoid_multiply(got, y, n);
        sigmoid &= near(got, expected, n, 1e-6f);

        fill(x, (size_t)n, n == 256 ? 200 : 6);
        for (int i = n - 3; i < n + MAX_LANES; i++) x[i] = -INFINITY;
        memcpy(got, x, sizeof(float[512]));
        memcpy(expected, x, sizeof(float[512]));
        float tops[3], sums[] = {plain.exponentiate(expected, n, &tops[0]), fast.exponentiate(got, n, &tops[1]),
                                 fast.exponentiate(x, n + MAX_LANES, &tops[2])};
        exponentiate &= near(got, expected, n, 1e-6f) && near(&sums[1], &sums[0], 1, 2e-6f) && tops[0] == tops[1] &&
                        sums[1] == sums[2] && got[n - 1] == 0;
    }
    verdict("normalize", normalize);
    verdict("activate_all", silu);
    verdict("exponentiate", exponentiate);
    verdict("sigmoid_multiply", sigmoid);
    fill(x, MAX_COLS, 1);
    fill(y, MAX_COLS, 1);
    TIME("normalize", MAX_COLS, "value", fast.normalize(got, x, y, MAX_COLS, 0.1f))
    TIME("activate_all", MAX_COLS, "value",
         fast.activate_all((activation){0}, memcpy(got, x, sizeof(float[MAX_COLS])), y, MAX_COLS))
    TIME("sigmoid_multiply", MAX_COLS, "value",
         fast.sigmoid_multiply(memcpy(got, x, sizeof(float[MAX_COLS])), y, MAX_COLS))
    TIME("exponentiate", MAX_COLS, "value", fast.exponentiate(x, MAX_COLS, y))
}

static void check_to_halves(void) {
    enum { N = 4096 };
    static half ours[N], theirs[N];
    for (int i = 0; i < N; i++) x[i] = ldexpf(random_float(&seed), i % 48 - 28);
    for (int i = 0; i < 512; i++)
        x[i] = (half_to_float((half)(61 * i)) + half_to_float((half)(61 * i + 1))) / 2; /* ties */
    x[0] = INFINITY;
    x[1] = -INFINITY;
    plain.to_halves(theirs, x, N);
    fast.to_halves(ours, x, N);
    verdict("to_halves", same_bits(ours, theirs, sizeof ours));
    TIME("to_halves", N, "value", fast.to_halves(ours, x, N))
}

static void check_first_above(void) {
    bool ok = true;
    fill(x, MAX_COLS, 1);
    x[7] = NAN;
    for (int n = 0; n < 200; n++)
        for (int first = 0; first <= n; first += 3)
            ok &= fast.first_above(x, first, n, 0.95f) == plain.first_above(x, first, n, 0.95f);
    verdict("first_above", ok);
    TIME("first_above", MAX_COLS, "value", fast.first_above(x, 0, MAX_COLS, 2))
}

static void check_quantize_inputs(void) {
    enum { GROUPS = MAX_COLS / GROUP_COLS };
    bool ok = true;
    for (int rotate = 0; rotate < 2; rotate++) {
        fill(x, MAX_COLS, 5);
        fill(y, MAX_COLS, 2);
        memset(x, 0, sizeof(float[GROUP_COLS]));
        plain.quantize_inputs(quantized, x, rotate ? y : NULL, GROUPS);
        fast.quantize_inputs(quantized + 1, x, rotate ? y : NULL, GROUPS);
        int differing = 0;
        for (const input_group *a = quantized, *b = a + 1; a < quantized + GROUPS * TILE_TOKENS;
             a += TILE_TOKENS, b = a + 1) {
            float sums[4] = {0};
            for (int i = 0; i < GROUP_COLS; i++) {
                differing += abs(a->codes[i] - b->codes[i]);
                sums[i / 16] += (float)b->codes[i] * b->scale;
            }
            ok &= near(&b->scale, &a->scale, 1, 1e-6f) && near(b->sums16, sums, 4, 1e-5f) &&
                  b->sums32[0] == b->sums16[0] + b->sums16[1] && b->sums32[1] == b->sums16[2] + b->sums16[3];
        }
        ok &= differing <= 2; /* a value may fall on the other side of a half */
    }
    verdict("round_inputs", ok);
    TIME("round_inputs", MAX_COLS, "value", fast.quantize_inputs(quantized, x, y, GROUPS))
}

static bool product_agrees(weight_type type, int cols, bool extreme) {
    random_panel(weights, type, cols, extreme);
    fill(x, TOKENS * (size_t)cols, 1);
    for (int i = 0; extreme && i < TOKENS * cols; i++) x[i] = i / cols % 2 ? -1 : 1; /* the most that sums can reach */
    matrix m = {.type = type, .rows = weight_is_float(type) ? 29 : PANEL_ROWS, .cols = cols, .data = (buffer *)weights};
    if (type == WEIGHT_F8) m.block_scales = (buffer *)y;
    activations in = {TOKENS, cols, (buffer *)x, (buffer *)quantized};
    for (int t = 0; t < TOKENS; t++) quantize_token(&fast, &in, t, x + t * cols, NULL);
    panel_sums *theirs = (panel_sums *)expected, *ours = (panel_sums *)got, some[TOKENS];
    cpu twin = {.base.tuning = cpu_default_tuning, .k = plain, .prefetch_window = SPREAD_WINDOW},
        tested = {.base.tuning = cpu_default_tuning, .k = fast, .prefetch_window = best_prefetch_window()};
    panel_matmul(&twin, theirs, &m, 0, &in, 0, TOKENS);
    panel_matmul(&tested, ours, &m, 0, &in, 0, TOKENS);
    bool ok = true;
    for (int t = 0; t < TOKENS; t++) {
        if (t % 2) tested.base.tuning = (tuning){.tile_tokens = t / 2 % TILE_TOKENS + 1, .prefetch_kib = t};
        else tested.base.tuning = cpu_default_tuning;
        ok &= near(ours[t], theirs[t], m.rows, 2e-5f);
        panel_matmul(&tested, some, &m, 0, &in, t, 1);
        ok &= same_bits(some, ours[t], sizeof(float) * (size_t)m.rows);
        panel_matmul(&tested, some, &m, 0, &in, 0, t + 1);
        for (int u = 0; u <= t; u++) ok &= same_bits(some[u], ours[u], sizeof(float) * (size_t)m.rows);
    }
    return ok;
}

static bool interleaving_agrees(weight_type type) {
    enum { COLS = 512, ROWS = 27 };
    size_t row_bytes = weight_row_bytes(type, COLS);
    for (size_t i = 0; i < ROWS * row_bytes; i++) weights[i] = (uint8_t)random_next(&seed);
    plain.interleave((uint8_t *)expected, type, weights, row_bytes, ROWS, COLS);
    fast.interleave((uint8_t *)got, type, weights, row_bytes, ROWS, COLS);
    TIME(path_format("%s, interleave", weight_formats[type].name).text, PANEL_ROWS * row_bytes, "B",
         fast.interleave((uint8_t *)got, type, weights, row_bytes, ROWS, COLS))
    return same_bits(got, expected, PANEL_ROWS * row_bytes);
}

/* Covers matmul_integers, interleave and matmul_floats. */
static void check_product(weight_type type) {
    const weight_format *format = &weight_formats[type];
    int small = weight_is_float(type) ? 37 : format->block_cols;
    fill(y, MAX_COLS / FP8_BLOCK, 1);
    verdict(format->name, product_agrees(type, small, false) && product_agrees(type, 3 * small, true) &&
                              product_agrees(type, MIN(11 * small, MAX_COLS), false) &&
                              (weight_is_float(type) || interleaving_agrees(type)));
    if (timing) product_agrees(type, MAX_COLS, false);
    matrix m = {.type = type, .rows = PANEL_ROWS, .cols = MAX_COLS, .data = (buffer *)weights};
    if (type == WEIGHT_F8) m.block_scales = (buffer *)y;
    activations in = {TOKENS, MAX_COLS, (buffer *)x, (buffer *)quantized};
    cpu tested = {.base.tuning = cpu_default_tuning, .k = fast, .prefetch_window = best_prefetch_window()};
    for (int tokens = 1; tokens <= 16; tokens *= 2) {
        TIME(path_format("%s, %d tokens", format->name, tokens).text, PANEL_ROWS * MAX_COLS * tokens, "MAC",
             panel_matmul(&tested, (panel_sums *)got, &m, 0, &in, 0, tokens))
    }
}

static void check_matmul_halves(bool bytes) {
    enum { DEPTH = 64, STRIDE = 272 };
    static half b[DEPTH * 256];
    fill(x, COUNT_OF(b), 2);
    plain.to_halves(b, x, COUNT_OF(b));
    bool ok = true;
    for (int width = MAX_LANES; width <= 256; width += width < 96 ? MAX_LANES : 80) {
        for (int rows = 1; rows <= TOKENS; rows++) {
            half_matmul p = {expected, x,     b,  STRIDE,      STRIDE, rows, 1 + (rows * 7 + width) % DEPTH,
                             width,    bytes, 64, {b, b, b, b}};
            size_t size = sizeof(float[STRIDE]) * (size_t)rows;
            fill(y, STRIDE * (size_t)rows, 1);
            memcpy(expected, y, size);
            memcpy(got, y, size);
            plain.matmul_halves(&p);
            p.c = got;
            fast.matmul_halves(&p);
            for (int row = 0; row < rows; row++) /* one row and one step at a time */
                for (int k = 0; k < p.depth; k++)
                    fast.matmul_halves(&(half_matmul){y + row * STRIDE, x + row * STRIDE + k,
                                                      b + k * width / (1 + bytes), 0, 0, 1, 1, width, bytes});
            ok &= near(got, expected, rows * STRIDE, 2e-6f) && same_bits(got, y, size);
        }
    }
    const char *name = bytes ? "multiply_halves on bytes" : "multiply_halves";
    verdict(name, ok);
    half_matmul one = {got, x, b, STRIDE, STRIDE, 1, DEPTH, 64, bytes}, many = one;
    many.rows = 18;
    TIME(path_format("%s, 1 row", name).text, DEPTH * 64, "MAC", fast.matmul_halves(&one))
    TIME(path_format("%s, 18 rows", name).text, DEPTH * 64 * 18, "MAC", fast.matmul_halves(&many))
}

static void check_delta(void) {
    enum { N = MAX_DELTA_DIM, STATE = N * DELTA_STRIP };
    const float *const taps[CONV_TAPS] = {x, x + N, x + 2 * N, x + 3 * N};
    fill(x, CONV_TAPS * N, 1);
    fill(y, STATE, 1);
    plain.convolve(expected, taps, y, 200, N);
    fast.convolve(got, taps, y, 200, N);
    verdict("convolve", near(got, expected, N, 1e-6f));
    bool ok = true;
    delta_step step = {y, NULL, NULL, taps[0], taps[1], taps[2], 0.9f, 0.3f, 0};
    while ((step.key_dim += HEAD_DIM_STEP) <= N) {
        int size = step.key_dim * DELTA_STRIP;
        step.to = expected;
        step.out = expected + STATE;
        plain.delta_rule(&step);
        step.to = got;
        step.out = got + STATE;
        fast.delta_rule(&step);
        ok &= near(got, expected, size, 2e-6f) && near(got + STATE, expected + STATE, DELTA_STRIP, 4e-6f);
        delta_step in_place = step;
        in_place.from = in_place.to = memcpy(expected, y, sizeof(float[STATE]));
        fast.delta_rule(&in_place);
        ok &= same_bits(got, expected, sizeof(float) * (size_t)size);
    }
    verdict("delta_rule", ok);
    step.key_dim = N;
    TIME("convolve", N, "value", fast.convolve(got, taps, y, 200, N))
    TIME("delta_rule", STATE, "value", fast.delta_rule(&step))
}

static void check_read_memory(void) {
    enum { SIZE = 16 << 10 };
    fill(x, SIZE / 4, 1);
    bool ok = true;
    for (int streams = 1; streams <= 4; streams *= 2)
        ok &= fast.read_memory((uint8_t *)x, SIZE, streams) == plain.read_memory((uint8_t *)x, SIZE, 1);
    verdict("read_memory", ok);
    TIME("read_memory", SIZE, "B", fast.read_memory((uint8_t *)x, SIZE, 1))
}

int main(int argc, char **argv) {
    timing = argc == 2 && !strcmp(argv[1], "--time");
    if (argc > 1 && !timing) {
        fputs("usage: check_kernels [--time]\n", stderr);
        return 2;
    }
    instruction_set best;
    weft_error err;
    if (!isa_choose(&best, &err)) {
        fprintf(stderr, "%s\n", err.message);
        return 2;
    }
    plain = kernels_for(ISA_C);
    for (isa = ISA_C; isa <= best; isa++) {
        if (!isa_is_present(isa)) {
            printf("skipped: %s, which this CPU lacks\n", isa_name(isa));
            continue;
        }
        fast = kernels_for(isa);
        check_elementwise();
        check_to_halves();
        check_first_above();
        check_quantize_inputs();
        for (weight_type type = 0; type < N_WEIGHT_TYPES; type++) check_product(type);
        check_matmul_halves(false);
        check_matmul_halves(true);
        check_delta();
        check_read_memory();
    }
    int n_skipped = (n_passed + n_failed) / (int)(best + 1) * (int)(N_ISAS - 1 - best);
    for (; isa < N_ISAS; isa++) printf("skipped: %s, which this CPU lacks or WEFT_CPU rules out\n", isa_name(isa));
    printf("%d passed, %d failed, %d skipped\n", n_passed, n_failed, n_skipped);
    return n_failed > 0;
}
