#include "base/utf8.h"

#include <string.h>

size_t utf8_decode(const char *text, size_t length, uint32_t *code) {
    const uint8_t *s = (const uint8_t *)text;
    *code = s[0];
    if (s[0] < 0x80) return 1;
    *code = UTF8_INVALID;
    if (s[0] < 0xC2 || s[0] > 0xF4) return 1;
    size_t n = s[0] < 0xE0 ? 2 : s[0] < 0xF0 ? 3 : 4;
    /* The second byte's range rules out overlong forms, surrogates and values past U+10FFFF. */
    int low = s[0] == 0xE0 ? 0xA0 : s[0] == 0xF0 ? 0x90 : 0x80;
    int high = s[0] == 0xED ? 0x9F : s[0] == 0xF4 ? 0x8F : 0xBF;
    uint32_t value = s[0] & (0x7Fu >> n);
    for (size_t i = 1; i < n; i++, low = 0x80, high = 0xBF) {
        if (i == length) *code = UTF8_INCOMPLETE;
        if (i == length || s[i] < low || s[i] > high) return i;
        value = value << 6 | (s[i] & 0x3Fu);
    }
    *code = value;
    return n;
}

size_t utf8_valid_length(const char *text, size_t length) {
    size_t i = 0;
    while (i < length) {
        uint32_t code;
        size_t n = utf8_decode(text + i, length - i, &code);
        if (code >= UTF8_INVALID) break;
        i += n;
    }
    return i;
}

void utf8_append(bytes *out, uint32_t code) {
    if (code >= UTF8_INVALID || (code >= 0xD800 && code < 0xE000)) code = UTF8_REPLACEMENT;
    static const uint8_t lead[] = {0, 0, 0xC0, 0xE0, 0xF0};
    size_t n = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    uint8_t s[4];
    for (size_t i = n - 1; i > 0; i--, code >>= 6) s[i] = (uint8_t)(0x80 | (code & 0x3F));
    s[0] = (uint8_t)(lead[n] | code);
    bytes_append(out, s, n);
}

static void append_utf16(bytes *out, const uint8_t *s, size_t size, bool big_endian) {
    for (size_t i = 0; i + 1 < size; i += 2) {
        uint32_t code = (uint32_t)s[i + !big_endian] << 8 | s[i + big_endian];
        if (code >> 10 == 0x36 && i + 3 < size && s[i + 2 + !big_endian] >> 2 == 0x37) {
            i += 2;
            code = 0x10000 + ((code & 0x3FF) << 10 | (s[i + !big_endian] & 3u) << 8 | s[i + big_endian]);
        }
        utf8_append(out, code);
    }
}

void utf8_append_saved(bytes *out, const char *data, size_t size, bool unix_lines) {
    size_t start = out->length;
    if (size >= 2 && (!memcmp(data, "\xFF\xFE", 2) || !memcmp(data, "\xFE\xFF", 2)))
        append_utf16(out, (const uint8_t *)data + 2, size - 2, data[0] == '\xFE');
    else if (size >= 3 && !memcmp(data, "\xEF\xBB\xBF", 3)) bytes_append(out, data + 3, size - 3);
    else bytes_append(out, data, size);
    if (!unix_lines || out->failed) return;
    size_t kept = start;
    for (size_t i = start; i < out->length; i++)
        if (out->data[i] != '\r' || out->data[i + 1] != '\n') out->data[kept++] = out->data[i];
    bytes_truncate(out, kept);
}
