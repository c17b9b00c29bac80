/* Jobs as their callers see them, and the threads that take turns at the backend. */
#include "engine/internal.h"

#include "base/trace.h"
#include "os/system.h"

#include <stdlib.h>

static const double LONGEST_POLL_SECONDS = 0.1;

void engine_visit(engine *e) {
    for (e->visitor_waits = true; e->stepping;) pthread_cond_wait(&e->stepped, &e->lock);
    e->visitor_waits = false;
    e->stepping = true;
}

void engine_leave(engine *e) {
    e->stepping = false;
    e->steps++;
    pthread_cond_broadcast(&e->stepped);
}

static void step_or_wait(engine *e) {
    while (e->visitor_waits) pthread_cond_wait(&e->stepped, &e->lock);
    if (e->stepping) {
        for (uint64_t seen = e->steps; e->steps == seen;) pthread_cond_wait(&e->stepped, &e->lock);
        return;
    }
    e->stepping = true;
    span step = span_begin();
    engine_step(e);
    span_end(step, "step", 0);
    engine_leave(e);
}

static void *serve(void *owner) {
    engine *e = owner;
    pthread_mutex_lock(&e->lock);
    while (!e->closing)
        if (e->oldest) step_or_wait(e);
        else pthread_cond_wait(&e->work, &e->lock);
    pthread_mutex_unlock(&e->lock);
    return NULL;
}

static void await_step(engine *e) {
    if (e->options.serving) condition_wait_for(&e->stepped, &e->lock, LONGEST_POLL_SECONDS);
    else step_or_wait(e);
}

bool engine_check(engine *e, weft_error *err) {
    if (e->failure.code == WEFT_OK && e->options.check_files)
        e->options.check_files(e->options.check_user, &e->failure);
    return e->failure.code == WEFT_OK || FAIL(err, e->failure.code, "%s", e->failure.message);
}

bool engine_is_healthy(engine *e, weft_error *err) {
    pthread_mutex_lock(&e->lock);
    bool healthy = engine_check(e, err);
    pthread_mutex_unlock(&e->lock);
    return healthy;
}

bool job_poll(job *j, token_list *tokens, bytes *logprobs, weft_update *update, weft_error *err) {
    engine *e = j->engine;
    pthread_mutex_lock(&e->lock);
    if (j->totals.finish == WEFT_RUNNING && !j->outbox.tokens.count) await_step(e);
    token_list_append(tokens, j->outbox.tokens.ids, j->outbox.tokens.count);
    j->outbox.tokens.count = 0;
    bool whole = !tokens->failed && !j->outbox.tokens.failed;
    if (j->options.n_logprobs) {
        bytes_append(logprobs, bytes_text(&j->outbox.logprobs), j->outbox.logprobs.length);
        bytes_truncate(&j->outbox.logprobs, 0);
        whole &= !logprobs->failed && !j->outbox.logprobs.failed;
    }
    *update = j->totals;
    bool failed = j->totals.finish != WEFT_RUNNING && j->error.code != WEFT_OK;
    pthread_mutex_unlock(&e->lock);
    if (failed) return FAIL(err, j->error.code, "%s", j->error.message);
    return whole || FAIL_MEMORY(err);
}

void job_cancel(job *j) { j->cancelled = true; }

void job_free(job *j) {
    if (!j) return;
    job_cancel(j);
    pthread_mutex_lock(&j->engine->lock);
    while (j->totals.finish == WEFT_RUNNING) await_step(j->engine);
    pthread_mutex_unlock(&j->engine->lock);
    token_list_free(&j->tokens);
    free(j->keys);
    token_list_free(&j->outbox.tokens);
    bytes_free(&j->logprobs);
    bytes_free(&j->outbox.logprobs);
    speculation_free(&j->speculation);
    free(j);
}

static bool check_request(const executor *x, const int32_t *prompt, size_t count, const job_options *options,
                          weft_error *err) {
    const model *m = x->model;
    if (count == 0) return FAIL(err, WEFT_ERR_ARGUMENT, "the prompt is empty");
    if (count >= (size_t)x->kv.context)
        return FAIL(err, WEFT_ERR_CONTEXT,
                    "the prompt has %zu tokens, which leaves no room for a reply in a context of %d; shorten it%s",
                    count, x->kv.context, x->kv.context < m->shape.max_context ? " or ask for a longer context" : "");
    if (options->max_tokens < 0) return FAIL(err, WEFT_ERR_ARGUMENT, "the limit on tokens must not be negative");
    return model_check_tokens(m, prompt, count, err) && sampling_check(&options->sampling, err);
}

job *engine_submit(engine *e, const int32_t *prompt, size_t count, const job_options *options, weft_error *err) {
    if (!check_request(e->executor, prompt, count, options, err) || !engine_is_healthy(e, err)) return NULL;
    job *j = calloc(1, sizeof *j);
    /* A drafter reads one token past the end even where none is sampled, so the list's memory holds one. */
    if (j) {
        token_list_append(&j->tokens, prompt, count);
        token_list_append(&j->tokens, prompt + count - 1, 1);
    }
    if (j && options->images && (j->keys = malloc(sizeof *j->keys * (size_t)e->executor->kv.context))) {
        memcpy(j->keys, options->images->keys, sizeof *j->keys * count);
        j->n_keys = count;
    }
    if (!j || j->tokens.failed || (options->images && !j->keys)) {
        if (j) token_list_free(&j->tokens);
        if (j) free(j->keys);
        free(j);
        return NULL_MEMORY(err);
    }
    j->engine = e;
    j->submitted = clock_seconds();
    j->options = *options;
    j->sequence = sequence_new(&e->executor->kv);
    j->draft = draft_state_new(e->drafter, &j->sequence);
    j->speculation = (speculation){.sampling = &j->options.sampling, .n_prompt = count, .draft = &j->draft};
    j->n_prompt = j->n_published = j->tokens.count = count;
    pthread_mutex_lock(&e->lock);
    job **link = &e->oldest;
    while (*link) link = &(*link)->younger;
    *link = j;
    e->cache.now += options->task != WEFT_PREFILL_IDLE;
    pthread_cond_broadcast(&e->work);
    pthread_mutex_unlock(&e->lock);
    return j;
}

static bool start_thread(engine *e, void *(*run)(void *), weft_error *err) {
    if (!thread_start(&e->threads[e->n_threads], run, e)) return FAIL(err, WEFT_ERR_MEMORY, "cannot start a thread");
    e->n_threads++;
    return true;
}

engine *engine_new(executor *x, const engine_options *options, weft_error *err) {
    engine *e = calloc(1, sizeof *e);
    if (!e) return NULL_MEMORY(err);
    const planner_options *speculation = options->speculation;
    *e = (engine){.executor = x,
                  .model = x->model,
                  .options = *options,
                  .drafter = speculation ? speculation->drafter : NULL,
                  .buffers = {.device = x->device},
                  .depth = executor_pipeline_depth(x)};
    e->pipeline = calloc((size_t)e->depth, sizeof *e->pipeline);
    pthread_mutex_init(&e->lock, NULL);
    pthread_cond_init(&e->stepped, NULL);
    pthread_cond_init(&e->work, NULL);
    if ((e->pipeline || FAIL_MEMORY(err)) && chooser_init(&e->chooser, x, options->n_tokens, err) &&
        (!speculation || (e->planner = planner_new(x->model, &e->chooser.sampler, speculation, err))) &&
        (!options->serving || start_thread(e, serve, err)) && (!options->disk || start_thread(e, disk_tier_save, err)))
        return e;
    engine_free(e);
    return NULL;
}

void engine_free(engine *e) {
    if (!e) return;
    pthread_mutex_lock(&e->lock);
    e->closing = true;
    pthread_cond_broadcast(&e->work);
    pthread_mutex_unlock(&e->lock);
    for (int i = 0; i < e->n_threads; i++) pthread_join(e->threads[i], NULL);
    while (prefix_cache_evict(&e->cache, true)) continue;
    chooser_free(&e->chooser);
    buffer_set_free(&e->buffers);
    pthread_mutex_destroy(&e->lock);
    pthread_cond_destroy(&e->stepped);
    pthread_cond_destroy(&e->work);
    planner_free(e->planner);
    free(e->pipeline);
    free(e);
}
