/* A request: the engine's job, and the text that its tokens make. */
#include "api/api.h"
#include "text/reply.h"

#include <stdlib.h>

struct weft_request {
    constraint stop_rule;
    reply_reader stop_finder; /* the engine's, which may be on another thread and ahead of the caller */
    reply_reader output;
    job *job;
    token_list tokens;
};

static bool reaches_stop(constraint *self, int32_t token) {
    reply_reader *r = &((weft_request *)self)->stop_finder;
    reply_reader_empty(r);
    return reply_reader_push(r, token);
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
                       .snapshot_at = prompt_lasting_length(m->tokenizer, prompt, count),
                       .constraint = o.n_stop ? &r->stop_rule : NULL};
    r->stop_rule.advance = reaches_stop;
    if (reply_reader_init(&r->stop_finder, m->tokenizer, &o, prompt, count, err) &&
        reply_reader_init(&r->output, m->tokenizer, &o, prompt, count, err))
        r->job = engine_submit(m->engine, prompt, count, &how, err);
    if (r->job) return r;
    weft_request_free(r);
    return NULL;
}

bool weft_poll(weft_request *r, weft_update *update, weft_error *err) {
    weft_update news;
    r->tokens.count = 0;
    reply_reader_empty(&r->output);
    if (!job_poll(r->job, &r->tokens, &news, err)) return false;
    for (size_t i = 0; i < r->tokens.count; i++) reply_reader_push(&r->output, r->tokens.ids[i]);
    if (news.finish != WEFT_RUNNING) reply_reader_finish(&r->output);
    const bytes *answer = &r->output.text[ANSWER], *reasoning = &r->output.text[REASONING];
    if (answer->failed || reasoning->failed) return FAIL_MEMORY(err);
    news.text = bytes_text(answer), news.text_length = answer->length;
    news.reasoning = bytes_text(reasoning), news.reasoning_length = reasoning->length;
    news.tokens = r->tokens.ids;
    news.n_tokens = r->tokens.count;
    struct_export(update, &news, sizeof news);
    return true;
}

void weft_cancel(weft_request *r) { job_cancel(r->job); }

void weft_request_free(weft_request *r) {
    if (!r) return;
    job_free(r->job);
    reply_reader_free(&r->stop_finder);
    reply_reader_free(&r->output);
    token_list_free(&r->tokens);
    free(r);
}
