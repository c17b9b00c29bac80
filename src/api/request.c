/* A request: the engine's job, and the text that its tokens make. */
#include "api/api.h"
#include "text/stream.h"

#include <stdlib.h>

/* A reply's tokens, read as text. */
typedef struct {
    constraint rule;
    const tokenizer *tokenizer;
    text_stream stream;
    bytes text;
} reader;

struct weft_request {
    job *job;
    reader stop_finder; /* the engine's, which may be on another thread and ahead of the caller */
    reader output;
    token_list tokens;
};

static bool read_token(reader *r, int32_t token) {
    size_t length = 0;
    const char *piece = tokenizer_is_special(r->tokenizer, token) ? "" : tokenizer_piece(r->tokenizer, token, &length);
    return text_stream_push(&r->stream, piece, length, &r->text);
}

static bool reaches_stop(constraint *self, int32_t token) {
    reader *r = (reader *)self;
    bytes_truncate(&r->text, 0);
    return read_token(r, token);
}

static bool reader_init(reader *r, const weft_model *m, const weft_generate_options *options, weft_error *err) {
    *r = (reader){.rule = {reaches_stop}, .tokenizer = m->tokenizer};
    return text_stream_init(&r->stream, options->stop, options->n_stop, err);
}

static void reader_free(reader *r) {
    text_stream_free(&r->stream);
    bytes_free(&r->text);
}

weft_request *weft_submit(weft_model *m, const int32_t *prompt, size_t count, const weft_generate_options *options,
                          weft_error *err) {
    weft_generate_options o = {.size = sizeof o};
    if (!options) weft_generate_defaults(m, &o);
    else if (!struct_import(&o, sizeof o, options, err)) return NULL;
    weft_request *r = calloc(1, sizeof *r);
    if (!r) return NULL_MEMORY(err);
    job_options how = {.sampling = {o.seed, o.temperature, o.top_p, o.min_p, o.top_k, o.repetition_penalty,
                                    o.presence_penalty, o.frequency_penalty},
                       .max_tokens = o.max_tokens,
                       .constraint = o.n_stop ? &r->stop_finder.rule : NULL};
    if (reader_init(&r->stop_finder, m, &o, err) && reader_init(&r->output, m, &o, err))
        r->job = engine_submit(m->engine, prompt, count, &how, err);
    if (r->job) return r;
    weft_request_free(r);
    return NULL;
}

bool weft_poll(weft_request *r, weft_update *update, weft_error *err) {
    weft_update news;
    r->tokens.count = 0;
    bytes_truncate(&r->output.text, 0);
    if (!job_poll(r->job, &r->tokens, &news, err)) return false;
    for (size_t i = 0; i < r->tokens.count; i++) read_token(&r->output, r->tokens.ids[i]);
    if (news.finish != WEFT_RUNNING) text_stream_finish(&r->output.stream, &r->output.text);
    if (r->output.text.failed) return FAIL_MEMORY(err);
    news.text = bytes_text(&r->output.text);
    news.text_length = r->output.text.length;
    news.tokens = r->tokens.ids;
    news.n_tokens = r->tokens.count;
    struct_export(update, &news, sizeof news);
    return true;
}

void weft_cancel(weft_request *r) { job_cancel(r->job); }

void weft_request_free(weft_request *r) {
    if (!r) return;
    job_free(r->job);
    reader_free(&r->stop_finder);
    reader_free(&r->output);
    token_list_free(&r->tokens);
    free(r);
}
