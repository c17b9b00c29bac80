/* Errors are worded once, where the facts are known, and returned. */
#pragma once

#include "weft.h"

void error_set(weft_error *err, weft_status code, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* Puts "context: " before the message that `err` already holds. */
void error_prefix(weft_error *err, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* For `return FAIL(...)`. Macros, so that static analysis sees the false. */
#define FAIL(...) (error_set(__VA_ARGS__), error_false())
#define FAIL_IN(...) (error_prefix(__VA_ARGS__), error_false())
#define FAIL_MEMORY(err) FAIL(err, WEFT_ERR_MEMORY, "out of memory; close other programs or use a smaller model")

/* The same for a function that returns a pointer. */
#define NULL_MEMORY(err) (FAIL_MEMORY(err), NULL)

static inline bool error_false(void) { return false; }
