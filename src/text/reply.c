#include "text/reply.h"

enum { MOST_OPENING_TOKENS = 16 }; /* from a turn's marker to the end of the prompt */

bool reply_reader_init(reply_reader *r, const tokenizer *t, const weft_generate_options *options, const int32_t *prompt,
                       size_t count, weft_error *err) {
    *r = (reply_reader){.tokenizer = t, .open = tokenizer_find(t, "<think>"), .close = tokenizer_find(t, "</think>")};
    if (!options->separate_reasoning || r->open < 0 || r->close < 0) r->open = r->close = -1;
    for (size_t i = count - MIN(count, MOST_OPENING_TOKENS); r->open >= 0 && i < count; i++) {
        if (prompt[i] == r->open) r->part = REASONING;
        else if (prompt[i] == r->close || tokenizer_is_special(t, prompt[i])) r->part = ANSWER;
    }
    return text_stream_init(&r->streams[ANSWER], options->stop, options->n_stop, err) &&
           text_stream_init(&r->streams[REASONING], NULL, 0, err);
}

void reply_reader_free(reply_reader *r) {
    for (int part = 0; part < N_REPLY_PARTS; part++) text_stream_free(&r->streams[part]), bytes_free(&r->text[part]);
}

bool reply_reader_push(reply_reader *r, int32_t token) {
    /* Once the answer has begun, it may well quote the marker. */
    if (token == (r->part == REASONING ? r->close : r->answered ? -1 : r->open)) {
        r->part = r->part == REASONING ? ANSWER : REASONING;
        r->skip_newlines = true;
        return false;
    }
    size_t length = 0;
    const char *piece = tokenizer_is_special(r->tokenizer, token) ? "" : tokenizer_piece(r->tokenizer, token, &length);
    for (; r->skip_newlines && length && *piece == '\n'; length--) piece++;
    if (!length) return false;
    r->skip_newlines = false;
    r->answered |= r->part == ANSWER;
    return text_stream_push(&r->streams[r->part], piece, length, &r->text[r->part]);
}

void reply_reader_finish(reply_reader *r) {
    for (int part = 0; part < N_REPLY_PARTS; part++) text_stream_finish(&r->streams[part], &r->text[part]);
}

void reply_reader_empty(reply_reader *r) {
    for (int part = 0; part < N_REPLY_PARTS; part++) bytes_truncate(&r->text[part], 0);
}

size_t prompt_lasting_length(const tokenizer *t, const int32_t *prompt, size_t count) {
    int32_t open = tokenizer_find(t, "<think>"), close = tokenizer_find(t, "</think>");
    for (size_t n = count; n > count - MIN(count, MOST_OPENING_TOKENS); n--)
        if (prompt[n - 1] != open && prompt[n - 1] != close && tokenizer_is_special(t, prompt[n - 1])) return n;
    return 0;
}
