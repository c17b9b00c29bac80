/* The operations of ops_matmul.h, each alone, for every weight type. */
#include "twin_run.h"

#ifdef SMALL_TESTS
enum { MOST_COLS = 700, SHAPES = 1 };
#else
enum { MOST_COLS = 2400, SHAPES = 3 };
#endif

static weight_type type_of(int round) { return (weight_type)(round % N_WEIGHT_TYPES); }
static int random_width(side *s, weight_type type) {
    return width_for(type, between(s, 1, chance(s, 3) ? 300 : MOST_COLS));
}
static int random_row_count(side *s) { return between(s, 1, ONE_OF(s, 2, 8, 20, 70, MAX_TREE_ROWS)); }

/* A backend chooses its kernels by the number of rows, which must change no bit. */
static void check_fewer_rows(side *s, activations in, matrix m) {
    buffer *out = new_buffer(s, float_bytes(in.n_rows, m.rows));
    const float *all = NULL;
    for (; in.n_rows; in.n_rows = in.n_rows * 3 / 5) {
        op_matmul op = one_matmul(prepared(s, in.floats, in.n_rows, in.cols), m, out);
        enqueue_matmul(s->device, &op);
        const float *some = download(s, out, in.n_rows * m.rows);
        if (!all) all = some;
        if (memcmp(some, all, float_bytes(in.n_rows, m.rows)) != 0)
            fail_msg("%d rows differ, with %s", in.n_rows, s->about);
    }
}

static void multiply(side *s, int round) {
    weight_type type = type_of(round);
    int cols = random_width(s, type), n_rows = round < N_WEIGHT_TYPES ? between(s, 130, 180) : random_row_count(s);
    op_matmul op = {
        .in = exact_inputs(s, n_rows, cols, 1), .n_matrices = between(s, 1, MAX_MATMULS), .add = chance(s, 2)};
    for (int i = 0; i < op.n_matrices; i++) {
        weight_type own = i ? type_of(between(s, 0, N_WEIGHT_TYPES)) : type;
        matrix *m = &op.matrices[i];
        *m = random_matrix(s, width_for(own, cols) == cols ? own : type, between(s, 8, i ? 40 : 200), cols);
        if (chance(s, 3)) m->bias = random_floats(s, m->rows, 0, 1);
        op.out[i] = random_floats(s, n_rows * m->rows, 0, 1);
    }
    enqueue_matmul(s->device, &op);
    for (int i = op.n_matrices; i--;) {
        const matrix *m = &op.matrices[i];
        DESCRIBE(s, "%d rows by %s[%d][%d], matrix %d of %d", n_rows, weight_formats[m->type].name, m->rows, cols, i,
                 op.n_matrices);
        expect(s, op.out[i], n_rows * m->rows, 5e-5, "matmul");
    }
    if (!s->is_plain) check_fewer_rows(s, op.in, op.matrices[0]);
}

static void multiply_bands(side *s, int round) {
    weight_type type = type_of(round);
    int cols = width_for(type, between(s, 1, 600)), n_rows = between(s, 1, ONE_OF(s, 2, 40)),
        n_bands = between(s, 2, 3);
    DESCRIBE(s, "%d bands of %d rows by %d columns of %s", n_bands, n_rows, cols, weight_formats[type].name);
    matrix m = random_matrix(s, type, n_bands * FP8_BLOCK, cols);
    op_matmul op = one_matmul(exact_inputs(s, n_bands * n_rows, cols, 1), m, random_floats(s, n_rows * m.rows, 0, 1));
    op.n_bands = n_bands;
    enqueue_matmul(s->device, &op);
    expect(s, op.out[0], n_rows * m.rows, 5e-5, "bands");
}

static void gate(side *s, int round) {
    weight_type type = type_of(round), other = type_of(between(s, 0, N_WEIGHT_TYPES));
    int cols = random_width(s, type), rows = between(s, 8, 200), n_rows = random_row_count(s);
    if (!chance(s, 4) || width_for(other, cols) != cols) other = type;
    op_gated op = {.activation = {.kind = (activation_kind)between(s, 0, ACTIVATION_TANH_GELU)}};
    op.in = exact_inputs(s, n_rows, cols, 0.25f);
    op.gate = random_matrix(s, type, rows, cols);
    op.out = random_floats(s, n_rows * rows, 0, 1);
    if (chance(s, 3)) op.gate.bias = random_floats(s, rows, 0, 1);
    if (activation_has_up(op.activation)) {
        op.up = random_matrix(s, other, rows, cols);
        if (chance(s, 3)) op.up.bias = random_floats(s, rows, 0, 1);
        if (chance(s, 3)) op.activation.limit = 1;
    }
    DESCRIBE(s, "activation %d, %d rows by %s and %s[%d][%d]", op.activation.kind, n_rows, weight_formats[type].name,
             weight_formats[other].name, rows, cols);
    enqueue_gated(s->device, &op);
    expect(s, op.out, n_rows * rows, 1e-4, "gated");
}

/* The quantised inputs are the backend's secret, so a matmul shows them. Its bound is that of int8 itself. */
static void prepare(side *s, int round) {
    int cols = between(s, 40, MOST_COLS), n_rows = random_row_count(s), from_rows = n_rows + 3;
    DESCRIBE(s, "%d rows of %d", n_rows, cols);
    op_prepare op = {.in = random_floats(s, from_rows * cols, 0.2f, 3), .epsilon = 0.5f};
    op.out = (activations){
        .n_rows = n_rows, .cols = cols, .floats = op.in, .quantized = new_buffer(s, quantized_bytes(n_rows, cols))};
    if (round % 2) op.out.channel_scales = random_floats(s, ROUND_UP(cols, GROUP_COLS), 1, 0.5f);
    if (round % 3) {
        int32_t *chosen = host_array(s, (size_t)n_rows, sizeof *chosen);
        for (int i = 0; i < n_rows; i++) chosen[i] = between(s, 0, from_rows - 1);
        if (chance(s, 2)) op.chosen_rows = buffer_with(s, chosen, sizeof *chosen * (size_t)n_rows);
        op.norm = random_floats(s, cols, 1, 0.5f);
        op.centered = chance(s, 2);
        if (chance(s, 2)) op.norm_bias = random_floats(s, cols, 0, 0.5f);
        op.out.floats = random_floats(s, n_rows * cols, 0, 1);
    }
    matrix m = random_matrix(s, WEIGHT_Q8, 64, cols);
    op_matmul product = one_matmul(op.out, m, new_buffer(s, float_bytes(n_rows, m.rows)));
    buffer *sums = random_floats(s, cols + 1, 1, 1);
    enqueue_prepare(s->device, &op);
    enqueue_matmul(s->device, &product);
    enqueue_sum_squares(s->device, &(op_sum_squares){.in = op.out, .sums = sums});
    expect(s, op.out.floats, n_rows * cols, 1e-6, "the norm");
    expect(s, product.out[0], n_rows * m.rows, 0.015, "the quantised inputs");
    expect(s, sums, cols + 1, 1e-5, "the squares");
}

/* A backend may fuse the end of a block with the next one's norm, at some numbers of rows. */
static void multiply_and_prepare(side *s, int round) {
    int width = 128 * between(s, 1, round % 2 ? 4 : MOST_COLS / 64), cols = between(s, MOST_COLS / 2, MOST_COLS);
    matrix down = random_matrix(s, WEIGHT_Q4, width, cols), next = random_matrix(s, WEIGHT_Q8, 32, width);
    enum { ROWS = 40 };
    activations in = exact_inputs(s, ROWS, cols, 1);
    buffer *start = random_floats(s, ROWS * width, 0, 1), *residual = new_buffer(s, float_bytes(ROWS, width));
    buffer *out = new_buffer(s, float_bytes(ROWS, next.rows));
    op_prepare norm = {.in = residual, .norm = random_floats(s, width, 1, 0.5f), .epsilon = 0.5f};
    norm.out = (activations){.cols = width,
                             .floats = new_buffer(s, float_bytes(ROWS, width)),
                             .quantized = new_buffer(s, quantized_bytes(ROWS, width)),
                             .channel_scales = random_floats(s, width, 1, 0.5f)};
    const float *all = NULL;
    for (int n_rows = ROWS; n_rows && !(all && s->is_plain); n_rows /= 3) {
        DESCRIBE(s, "%d rows by [%d][%d]", n_rows, width, cols);
        op_matmul op = one_matmul(prepared(s, in.floats, n_rows, cols), down, residual);
        op.add = round % 3;
        norm.out.n_rows = n_rows;
        op_matmul shown = one_matmul(norm.out, next, out);
        enqueue_copy(s->device, &(op_copy){.to = residual, .from = start, .size = float_bytes(ROWS, width)});
        enqueue_matmul(s->device, &op);
        enqueue_prepare(s->device, &norm);
        enqueue_matmul(s->device, &shown);
        const float *some = download(s, out, n_rows * next.rows);
        if (!all) {
            all = some;
            expect(s, residual, n_rows * width, 5e-5, "the residual");
            expect(s, norm.out.floats, n_rows * width, 5e-5, "the norm");
        }
        if (memcmp(some, all, float_bytes(n_rows, next.rows)) != 0) fail_msg("the bits differ, with %s", s->about);
    }
}

static void normalize(side *s, int round) {
    op_normalize op = {.n_rows = random_row_count(s), .cols = between(s, 16, 6000), .epsilon = 0.5f, .add = round % 2};
    DESCRIBE(s, "%d rows of %d", op.n_rows, op.cols);
    op.scale = chance(s, 2) ? 1 : 0.3f;
    op.from = random_floats(s, op.n_rows * op.cols, 0.2f, 3);
    op.to = round % 3 ? random_floats(s, op.n_rows * op.cols, 0, 1) : op.from;
    if (chance(s, 2)) op.weights = random_floats(s, op.cols, 1, 0.5f);
    enqueue_normalize(s->device, &op);
    expect(s, op.to, op.n_rows * op.cols, 1e-6, "the norm");
}

static void activate_values(side *s, int round) {
    op_activate op = {.n_rows = between(s, 1, 9), .cols = between(s, 8, ONE_OF(s, 300, 40000))};
    op.activation.kind = (activation_kind)(round % (ACTIVATION_CLAMP + 1));
    op.activation.least = -2;
    if (op.activation.kind == ACTIVATION_SOFT_CAP || chance(s, 2)) op.activation.limit = 7;
    DESCRIBE(s, "activation %d, %d rows of %d", op.activation.kind, op.n_rows, op.cols);
    op.gate = random_floats(s, op.n_rows * op.cols, 0, chance(s, 3) ? 2000 : 10);
    op.up_stride = op.cols + between(s, 0, 9);
    if (activation_has_up(op.activation)) op.up = random_floats(s, op.n_rows * op.up_stride, 0, 10);
    enqueue_activate(s->device, &op);
    expect(s, op.gate, op.n_rows * op.cols, 2e-6, "the activation");
}

static void look_up(side *s, int round) {
    enum { ROWS = 150, CHOSEN = 40 };
    weight_type type = type_of(round) == WEIGHT_F8 ? WEIGHT_Q4 : type_of(round); /* no table is in F8 */
    int cols = random_width(s, type);
    DESCRIBE(s, "%d columns of %s", cols, weight_formats[type].name);
    int32_t chosen[CHOSEN];
    batch_row rows[CHOSEN];
    for (int i = 0; i < CHOSEN; i++) rows[i] = (batch_row){.token = chosen[i] = between(s, 0, ROWS - 1)};
    op_embed op = {.batch = {.n_rows = CHOSEN, .rows = buffer_with(s, rows, sizeof rows)}};
    op.table = random_matrix(s, type, ROWS, cols);
    op.out = random_floats(s, CHOSEN * cols, 0, 1);
    enqueue_embed(s->device, &op);
    expect(s, op.out, CHOSEN * cols, 1e-30, "a lookup");
    if (type == WEIGHT_Q4) {
        op.remainder = random_matrix(s, type, ROWS, cols);
        op.channel_scales = random_floats(s, ROUND_UP(cols, GROUP_COLS), 1, 0.5f);
        op.scale = 11.3f;
        enqueue_embed(s->device, &op);
        expect(s, op.out, CHOSEN * cols, 1e-6, "a rotated lookup");
    }

    matrix few = {.type = type, .rows = CHOSEN, .cols = cols};
    few.data = new_buffer(s, matrix_bytes(&few));
    buffer *numbers = buffer_with(s, chosen, sizeof chosen);
    enqueue_gather(s->device, &(op_gather){.to = few, .from = op.table, .rows = numbers, .count = 7});
    enqueue_gather(s->device, &(op_gather){.to = few,
                                           .from = op.table,
                                           .rows = buffer_at(numbers, 7 * sizeof *chosen),
                                           .first = 7,
                                           .count = CHOSEN - 7});
    op_matmul both = {.in = exact_inputs(s, 1, cols, 1), .n_matrices = 2, .matrices = {op.table, few}};
    both.out[0] = new_buffer(s, float_bytes(1, ROWS));
    both.out[1] = new_buffer(s, float_bytes(1, CHOSEN));
    enqueue_matmul(s->device, &both);
    const float *whole = download(s, both.out[0], ROWS), *gathered = download(s, both.out[1], CHOSEN);
    for (int i = 0; i < CHOSEN; i++) assert_true(gathered[i] == whole[chosen[i]]);
}

static void move_rows(side *s, int round) {
    enum { ROWS = 30 };
    int32_t chosen[ROWS];
    for (int i = 0; i < ROWS; i++) chosen[i] = between(s, 0, ROWS - 1);
    op_move_rows op = {.n_rows = between(s, 1, ROWS), .cols = between(s, 1, 700), .add = round % 2};
    op.to_stride = op.cols + between(s, 0, 9);
    op.from_stride = op.cols + between(s, 0, 9);
    op.to = random_floats(s, ROWS * op.to_stride, 0, 1);
    op.from = random_floats(s, ROWS * op.from_stride, 0, 1);
    if (round % 3) op.rows = buffer_with(s, chosen, sizeof chosen);
    enqueue_move_rows(s->device, &op);
    enqueue_copy(s->device, &(op_copy){.to = op.from, .from = op.to, .size = (uint64_t)between(s, 1, 4 * op.cols)});
    expect(s, op.to, ROWS * op.to_stride, 0, "moved rows");
    expect(s, op.from, ROWS * op.from_stride, 0, "a copy");
}

/* Against its definition, since the CPU has no second kernel for it. */
static void filters_are_convolutions(void **state) {
    (void)state;
    enum { ROWS = 5, COLS = 48, TAPS = 3, GROUP = 16, STRIDE = 2 * TAPS * COLS / GROUP };
    device *d = device_new(open_tested(2), NULL);
    buffer_set buffers = {.device = d};
    struct {
        float to[ROWS][COLS], from[ROWS][COLS], base[TAPS][COLS], changes[ROWS][STRIDE];
    } in;
    float out[ROWS][COLS];
    uint64_t seed = 1;
    for (size_t i = 0; i < sizeof in / sizeof(float); i++) ((float *)&in)[i] = random_float(&seed);
    buffer *all = buffer_set_allocate(&buffers, sizeof in, NULL);
    for (int add = 0; add < 2; add++) {
        device_write(d, all, &in, sizeof in);
        enqueue_filter_rows(d, &(op_filter_rows){.to = all,
                                                 .from = buffer_at(all, sizeof in.to),
                                                 .base = buffer_at(all, 2 * sizeof in.to),
                                                 .changes = buffer_at(all, sizeof in - sizeof in.changes),
                                                 .n_rows = ROWS,
                                                 .cols = COLS,
                                                 .n_taps = TAPS,
                                                 .group = GROUP,
                                                 .changes_stride = STRIDE,
                                                 .add = add});
        assert_true(device_read(d, out, all, sizeof out, NULL));
        for (int row = 0; row < ROWS; row++)
            for (int col = 0; col < COLS; col++) {
                float sum = add ? in.to[row][col] : 0;
                for (int tap = 0; tap < TAPS && tap <= row; tap++)
                    sum += (in.base[tap][col] + in.changes[row][(tap * COLS + col) / GROUP]) * in.from[row - tap][col];
                assert_true(fabsf(out[row][col] - sum) < 1e-5f);
            }
    }
    buffer_set_free(&buffers);
    device_free(d);
}

static void matmuls_agree(void **state) {
    (void)state;
    run_twins(multiply, SHAPES * N_WEIGHT_TYPES);
}

static void bands_agree(void **state) {
    (void)state;
    run_twins(multiply_bands, N_WEIGHT_TYPES);
}

static void gates_agree(void **state) {
    (void)state;
    run_twins(gate, SHAPES * N_WEIGHT_TYPES);
}

static void prepared_inputs_agree(void **state) {
    (void)state;
    run_twins(prepare, 12);
    run_twins(multiply_and_prepare, 6);
}

static void norms_and_activations_agree(void **state) {
    (void)state;
    run_twins(normalize, 12);
    run_twins(activate_values, 20);
}

static void lookups_agree(void **state) {
    (void)state;
    run_twins(look_up, N_WEIGHT_TYPES);
}

static void copies_agree(void **state) {
    (void)state;
    run_twins(move_rows, 12);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(matmuls_agree),
        cmocka_unit_test(bands_agree),
        cmocka_unit_test(gates_agree),
        cmocka_unit_test(prepared_inputs_agree),
        cmocka_unit_test(lookups_agree),
        cmocka_unit_test(copies_agree),
        cmocka_unit_test(filters_are_convolutions),
        cmocka_unit_test(norms_and_activations_agree),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
