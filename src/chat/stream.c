#include "chat/stream.h"

#include "base/utf8.h"

#include <string.h>

bool text_stream_init(text_stream *s, const char *const *stop, size_t n_stop, weft_error *err) {
    *s = (text_stream){0};
    return stop_matcher_init(&s->stops, stop, n_stop, err);
}

void text_stream_free(text_stream *s) {
    stop_matcher_free(&s->stops);
    bytes_free(&s->held);
}

/* Moves all but the last `keep` held bytes to `out`. Those begin a stop string, so they begin a character. */
static void release(text_stream *s, size_t keep, bool more_may_come, bytes *out) {
    bytes *held = &s->held;
    size_t done = 0;
    while (done + keep < held->length) {
        uint32_t code;
        size_t n = utf8_decode(held->data + done, held->length - done, &code);
        if (code == UTF8_INCOMPLETE && more_may_come) break;
        utf8_append(out, code);
        done += n;
    }
    bytes_drop_front(held, done);
    out->failed |= held->failed;
}

bool text_stream_push(text_stream *s, const char *data, size_t size, bytes *out) {
    if (s->stopped) return true;
    size_t taken = 0, matched = 0;
    while (taken < size && !matched) {
        s->state = stop_advance(&s->stops, s->state, (uint8_t)data[taken++]);
        matched = stop_matched(&s->stops, s->state);
    }
    bytes_append(&s->held, data, taken);
    s->stopped = matched > 0;
    release(s, s->stopped ? matched : stop_pending(&s->stops, s->state), true, out);
    return s->stopped;
}

void text_stream_finish(text_stream *s, bytes *out) {
    if (!s->stopped) release(s, 0, false, out);
    s->state = 0;
}
