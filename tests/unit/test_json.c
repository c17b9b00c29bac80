#include "base/json.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

static arena memory;
static weft_error err;

static const json *parse(const char *text) { return json_parse(&memory, text, strlen(text), &err); }

static void nothing_is_altered(void **state) {
    (void)state;
    const json *object =
        parse(" {\"b\": [9007199254740993, 123456789012345678901234567890, 1.0, -0.1e+2],\r\n"
              "\"a\\u0000z\": \"x\\u0000y\", \"pair\": \"\\ud836\\udc00\", \"lone\": \"\\ud83d\\u0041\"}");
    const json *numbers = json_get(object, "b");
    int64_t whole;
    assert_true(json_integer(json_at(numbers, 0), &whole) && whole == 9007199254740993);
    assert_false(json_integer(json_at(numbers, 1), &whole));
    assert_string_equal(json_at(numbers, 1)->text, "123456789012345678901234567890");
    assert_string_equal(json_at(numbers, 2)->text, "1.0");
    assert_true(json_number(json_at(numbers, 3), 0) == -10);
    assert_null(json_get(object, "a"));
    assert_memory_equal(object->members[1].key.text, "a\0z", 4);
    assert_int_equal(object->members[1].value.length, 3);
    assert_string_equal(json_get(object, "pair")->text, "\xF0\x9D\xA0\x80");
    assert_string_equal(json_get(object, "lone")->text, "\xEF\xBF\xBD\x41");
}

static void only_json_is_accepted(void **state) {
    (void)state;
    static const char *const bad[] = {"",
                                      "NaN",
                                      "1.",
                                      "01",
                                      "-",
                                      "1e",
                                      "{'a':1}",
                                      "\"a\nb\"",
                                      "[1,]",
                                      "[,1]",
                                      "[1 2]",
                                      "{\"a\"}",
                                      "{\"a\":}",
                                      "{\"a\":1,}",
                                      "\"\\x\"",
                                      "\"\\",
                                      "\"\\u1\"",
                                      "\"\xFF\"",
                                      "\"\xED\xA0\x80\"",
                                      "tru",
                                      "[] []"};
    for (size_t i = 0; i < COUNT_OF(bad); i++) assert_null(parse(bad[i]));
    assert_null(parse("{\n  \"a\": ?}"));
    assert_non_null(strstr(err.message, "line 2, column 8"));
}

static void nesting_is_limited(void **state) {
    (void)state;
    char text[2 * JSON_MAX_DEPTH + 3] = {0};
    memset(text, '[', JSON_MAX_DEPTH + 1), memset(text + JSON_MAX_DEPTH + 1, ']', JSON_MAX_DEPTH + 1);
    assert_non_null(json_parse(&memory, text + 1, 2 * JSON_MAX_DEPTH, &err));
    assert_null(parse(text));
    assert_non_null(strstr(err.message, "nested"));
}

/* Exact-size copies, so that a sanitizer sees any read past the end. */
static void no_cut_of_a_document_is_accepted(void **state) {
    (void)state;
    static const char whole[] = "{\"k\": [true, null, -1.5e3, \"\\ud83d\\ude00 \xE2\x82\xAC\\n\"], \"\": {}}";
    for (size_t length = 1; length < sizeof whole; length++) {
        char *cut = memcpy(malloc(length), whole, length);
        assert_int_equal(json_parse(&memory, cut, length, NULL) != NULL, length == sizeof whole - 1);
        free(cut);
    }
}

static void strings_are_written_as_python_does(void **state) {
    (void)state;
    bytes out = {0};
    json_write_string(&out, "a\"\\/\n\0\x1F\x7F\xC3\xA9\xFF", 11);
    assert_string_equal(out.data, "\"a\\\"\\\\/\\n\\u0000\\u001f\x7F\xC3\xA9\xEF\xBF\xBD\"");
    bytes_free(&out);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(nothing_is_altered),
        cmocka_unit_test(only_json_is_accepted),
        cmocka_unit_test(nesting_is_limited),
        cmocka_unit_test(no_cut_of_a_document_is_accepted),
        cmocka_unit_test(strings_are_written_as_python_does),
    };
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    arena_free(&memory);
    return failed;
}
