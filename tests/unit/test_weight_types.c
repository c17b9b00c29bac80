/* Every GGUF weight type, through a panel, against the values that the gguf package reads. */
#include "format/safetensors.h"
#include "quant/weights.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

enum { COLS = 512 };

static const tensor *recorded(const checkpoint *c, const char *name) {
    for (size_t i = 0; i < c->n_tensors; i++)
        if (!strcmp(c->tensors[i].name, name)) return &c->tensors[i];
    fail_msg("%s is not recorded", name);
    abort();
}

static void check_type(const checkpoint *c, weight_type type) {
    static uint8_t panel[PANEL_ROWS * COLS * 2];
    const weight_format *format = &weight_formats[type];
    const tensor *blocks = recorded(c, format->name),
                 *values = recorded(c, path_format("%s.values", format->name).text);
    assert_int_equal(blocks->shape[1], weight_row_bytes(type, COLS));
    for (int row = 0; row < PANEL_ROWS; row++)
        for (int at = 0; at < blocks->shape[1]; at += format->block_bytes)
            panel_put_block(type, panel + at * PANEL_ROWS, row,
                            blocks->data + row % blocks->shape[0] * blocks->shape[1] + at);
    for (int row = 0; row < PANEL_ROWS; row++) {
        float ours[COLS], theirs[COLS];
        weight_read_row(type, panel, false, COLS, row, ours);
        weight_read_row(WEIGHT_F32, values->data, false, COLS, (int)(row % values->shape[0]), theirs);
        for (int i = 0; i < COLS; i++)
            if (ours[i] != theirs[i])
                fail_msg("%s, row %d, column %d: %a is not %a", format->name, row, i, ours[i], theirs[i]);
    }
}

static void values_are_exact(void **state) {
    (void)state;
    checkpoint *c = calloc(1, sizeof *c);
    mapping file = {0};
    assert_true(c && checkpoint_map(c, FIXTURES "/weight_types.safetensors", &file, NULL) &&
                safetensors_parse(c, file, NULL));
    for (weight_type type = WEIGHT_Q4_0; c && type < N_WEIGHT_TYPES; type++)
        if (type != WEIGHT_FP4) check_type(c, type); /* no GGUF has it */
    checkpoint_close(c);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(values_are_exact)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
