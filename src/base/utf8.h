#pragma once

#include "base/bytes.h"

enum {
    UTF8_REPLACEMENT = 0xFFFD,
    UTF8_INVALID = 0x110000,    /* no character begins with these bytes */
    UTF8_INCOMPLETE = 0x110001, /* the text ends inside a character */
};

/* Reads one character of text[0..length), length > 0, and returns its byte count, which is at least 1. For a fault,
 * the count is the run that one U+FFFD replaces. */
size_t utf8_decode(const char *text, size_t length, uint32_t *code);

/* The length of the longest valid start of `text`. */
size_t utf8_valid_length(const char *text, size_t length);

void utf8_append(bytes *out, uint32_t code);

/* Appends text as an editor may have saved it, as UTF-8: drops a byte-order mark and converts UTF-16 that has one.
 * With `unix_lines`, CRLF becomes LF. Does not validate. */
void utf8_append_saved(bytes *out, const char *data, size_t size, bool unix_lines);
