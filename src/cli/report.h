/* A command's result as one JSON object on standard output. Start from {0}. */
#pragma once

#include "base/bytes.h"
#include "base/error.h"

/* Starts a member, whose value the caller appends. */
void report_key(bytes *report, const char *key);
/* NaN and infinity become null. */
void report_number(bytes *report, const char *key, double value);
void report_text(bytes *report, const char *key, const char *text);
void report_flag(bytes *report, const char *key, bool value);
void append_ids(bytes *out, const token_list *tokens);

/* Prints the object and frees it. */
bool report_print(bytes *report, weft_error *err);
