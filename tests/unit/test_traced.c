/* Spans around the operations of a device that only enqueues them. */
#include "deferred.h"

static void an_operation_is_done_when_its_span_ends(void **state) {
    (void)state;
    for (int traced = 0; traced < 2; traced++) {
        backend *b = traced ? backend_traced(deferred_open(1), NULL) : deferred_open(1);
        float from = 7, to = 0;
        b->move_rows(b, &(op_move_rows){(buffer *)&to, (buffer *)&from, NULL, 1, 1, 1, 1});
        assert_true(to == (traced ? 7 : 0));
        b->destroy(b);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(an_operation_is_done_when_its_span_ends)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
