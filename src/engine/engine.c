#include "engine/engine.h"

#include "base/system.h"
#include "engine/prefix_cache.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { MAX_ACTIVE_JOBS = 32 }; /* others wait their turn */

struct job {
    engine *engine;
    job *younger;
    job_options options;
    atomic_bool cancelled;
    sequence sequence;
    token_list tokens; /* the prompt, then the reply */
    size_t n_prompt, n_delivered;
    int snapshot_at; /* 0 if the sequence can rewind and needs none */
    weft_update totals;
    weft_error error;
};

/* The lock guards the queue and each job's tokens and totals. The model, the cache and all sequences belong to the one
 * thread that is stepping. */
struct engine {
    model *model;
    const token_list *end_tokens;
    sampler sampler;
    float *logits;
    prefix_cache cache;
    job *oldest;
    pthread_mutex_t lock;
    pthread_cond_t stepped;
    bool stepping;
    uint64_t steps;
};

typedef struct {
    job *jobs[MAX_ACTIVE_JOBS];
    token_tree trees[MAX_ACTIVE_JOBS];
    int32_t outputs[MAX_ACTIVE_JOBS];
    int n_jobs, n_rows, n_outputs;
} plan;

static void retire(engine *e, job *j, weft_finish finish) {
    j->totals.finish = finish;
    prefix_cache_keep(&e->cache, LATEST, &j->sequence, j->tokens.ids);
    sequence_clear(&j->sequence);
    job **link = &e->oldest;
    while (*link != j) link = &(*link)->younger;
    *link = j->younger;
}

static bool retire_cancelled(engine *e) {
    bool any = false;
    for (job *j = e->oldest; j; j = j->younger)
        if (j->cancelled) retire(e, j, WEFT_FINISH_CANCELLED), any = true;
    return any;
}

/* Finds pages for the job, at the cost of the cache and then of the youngest jobs. Those compute their tokens again
 * later, which gives the same bits. The oldest job always fits. */
static bool make_room(engine *e, job *j, int n_slots) {
    while (!sequence_fits(&j->sequence, n_slots)) {
        if (prefix_cache_evict(&e->cache)) continue;
        job *victim = NULL;
        for (job *other = j->younger; other; other = other->younger)
            if (other->sequence.n_pages) victim = other;
        if (!victim) return false;
        sequence_clear(&victim->sequence);
    }
    return sequence_reserve(&j->sequence, n_slots, &j->error);
}

static void plan_pass(engine *e, plan *p) {
    int prefill_left = PREFILL_ROWS;
    for (job *j = e->oldest; j && p->n_jobs < MAX_ACTIVE_JOBS; j = j->younger) {
        sequence *s = &j->sequence;
        int count = (int)j->tokens.count;
        if (!s->n_pages && prefill_left) {
            prefix_cache_take(&e->cache, s, j->tokens.ids, count - 1); /* the last token must give logits */
            if (!j->totals.prompt_done) j->totals.prompt_cached = (size_t)s->length;
        }
        int n = count - s->length == 1 ? 1 : MIN(count - s->length, prefill_left);
        if (s->length < j->snapshot_at) n = MIN(n, j->snapshot_at - s->length);
        if (n == 0) continue;
        if (!make_room(e, j, count)) {
            if (j->error.code) j->cancelled = true;
            break;
        }
        if (count - s->length > 1) prefill_left -= n;
        p->jobs[p->n_jobs] = j;
        p->trees[p->n_jobs++] = (token_tree){.sequence = s, .tokens = j->tokens.ids + s->length, .n_sure = n};
        p->n_rows += n;
        if (s->length + n == count) p->outputs[p->n_outputs++] = p->n_rows - 1;
    }
}

static weft_finish take_token(engine *e, job *j, float *logits) {
    int32_t token =
        sampler_choose(&e->sampler, &j->options.sampling, logits, j->tokens.ids, j->tokens.count, j->n_prompt);
    for (size_t i = 0; i < e->end_tokens->count; i++)
        if (token == e->end_tokens->ids[i]) return WEFT_FINISH_END;
    token_list_append(&j->tokens, &token, 1);
    if (j->tokens.failed) return FAIL_MEMORY(&j->error), WEFT_FINISH_CANCELLED;
    constraint *rule = j->options.constraint;
    if (rule && rule->advance(rule, token)) return WEFT_FINISH_STOP;
    if (j->tokens.count - j->n_prompt == (size_t)j->options.max_tokens) return WEFT_FINISH_LENGTH;
    return j->tokens.count == (size_t)e->model->context ? WEFT_FINISH_CONTEXT : WEFT_RUNNING;
}

static void harvest(engine *e, const plan *p, double start) {
    float *logits = e->logits;
    for (int i = 0; i < p->n_jobs; i++) {
        job *j = p->jobs[i];
        weft_update *totals = &j->totals;
        bool decoding = totals->prompt_done == j->n_prompt, has_logits = (size_t)j->sequence.length == j->tokens.count;
        if (j->sequence.length == j->snapshot_at) prefix_cache_keep(&e->cache, SNAPSHOT, &j->sequence, j->tokens.ids);
        weft_finish finish = has_logits ? take_token(e, j, logits) : WEFT_RUNNING;
        if (has_logits) logits += e->model->shape.vocabulary;
        totals->prompt_done = MAX(totals->prompt_done, MIN((size_t)j->sequence.length, j->n_prompt));
        *(decoding ? &totals->decode_seconds : &totals->prefill_seconds) += clock_seconds() - start;
        if (decoding) {
            totals->decoded += has_logits;
            totals->decode_passes++;
            totals->decode_bytes += model_pass_bytes(e->model, 1, j->sequence.length);
        }
        if (finish != WEFT_RUNNING) retire(e, j, finish);
    }
}

/* Called with the lock held; drops it while the model computes. */
static void step(engine *e) {
    if (retire_cancelled(e)) return;
    double start = clock_seconds();
    plan p = {0};
    plan_pass(e, &p);
    if (!p.n_jobs) return;
    weft_error err;
    pass work = {.trees = p.trees, .n_trees = p.n_jobs, .outputs = p.outputs, .n_outputs = p.n_outputs};
    pthread_mutex_unlock(&e->lock);
    bool ok = model_forward(e->model, &work, &err) && model_read_logits(e->model, e->logits, 0, p.n_outputs, &err);
    pthread_mutex_lock(&e->lock);
    if (ok) harvest(e, &p, start);
    for (int i = 0; !ok && i < p.n_jobs; i++) {
        p.jobs[i]->error = err;
        sequence_clear(&p.jobs[i]->sequence);
        retire(e, p.jobs[i], WEFT_FINISH_CANCELLED);
    }
}

static void await_step(engine *e) {
    if (e->stepping) {
        for (uint64_t seen = e->steps; e->steps == seen;) pthread_cond_wait(&e->stepped, &e->lock);
        return;
    }
    e->stepping = true;
    step(e);
    e->stepping = false;
    e->steps++;
    pthread_cond_broadcast(&e->stepped);
}

bool job_poll(job *j, token_list *tokens, weft_update *update, weft_error *err) {
    engine *e = j->engine;
    pthread_mutex_lock(&e->lock);
    if (j->totals.finish == WEFT_RUNNING && j->n_delivered == j->tokens.count) await_step(e);
    token_list_append(tokens, j->tokens.ids + j->n_delivered, j->tokens.count - j->n_delivered);
    if (!tokens->failed) j->n_delivered = j->tokens.count;
    *update = j->totals;
    bool ok = j->error.code == WEFT_OK || FAIL(err, j->error.code, "%s", j->error.message);
    pthread_mutex_unlock(&e->lock);
    return ok && (!tokens->failed || FAIL_MEMORY(err));
}

void job_cancel(job *j) { j->cancelled = true; }

void job_free(job *j) {
    if (!j) return;
    job_cancel(j);
    pthread_mutex_lock(&j->engine->lock);
    while (j->totals.finish == WEFT_RUNNING) await_step(j->engine);
    pthread_mutex_unlock(&j->engine->lock);
    token_list_free(&j->tokens);
    free(j);
}

static bool check_request(const model *m, const int32_t *prompt, size_t count, const job_options *options,
                          weft_error *err) {
    if (count == 0) return FAIL(err, WEFT_ERR_ARGUMENT, "the prompt is empty");
    if (count >= (size_t)m->context)
        return FAIL(err, WEFT_ERR_CONTEXT,
                    "the prompt has %zu tokens, which leaves no room for a reply in a context of %d; shorten it%s",
                    count, m->context, m->context < m->shape.max_context ? " or ask for a longer context" : "");
    if (options->max_tokens < 0) return FAIL(err, WEFT_ERR_ARGUMENT, "the limit on tokens must not be negative");
    return model_check_tokens(m, prompt, count, err) && sampling_check(&options->sampling, err);
}

job *engine_submit(engine *e, const int32_t *prompt, size_t count, const job_options *options, weft_error *err) {
    if (!check_request(e->model, prompt, count, options, err)) return NULL;
    job *j = calloc(1, sizeof *j);
    if (j) token_list_append(&j->tokens, prompt, count);
    if (!j || j->tokens.failed) return free(j), NULL_MEMORY(err);
    j->engine = e;
    j->options = *options;
    j->sequence = sequence_new(&e->model->pools);
    j->snapshot_at = sequence_can_rewind(&j->sequence) ? 0 : (int)MIN(options->snapshot_at, count);
    j->n_prompt = j->n_delivered = count;
    pthread_mutex_lock(&e->lock);
    job **link = &e->oldest;
    while (*link) link = &(*link)->younger;
    *link = j;
    pthread_mutex_unlock(&e->lock);
    return j;
}

engine *engine_new(model *m, int n_tokens, const token_list *end_tokens, weft_error *err) {
    engine *e = calloc(1, sizeof *e);
    if (!e) return NULL_MEMORY(err);
    *e = (engine){.model = m, .end_tokens = end_tokens, .cache = prefix_cache_new(&m->pools)};
    pthread_mutex_init(&e->lock, NULL);
    pthread_cond_init(&e->stepped, NULL);
    e->logits = malloc(MAX_ACTIVE_JOBS * (size_t)m->shape.vocabulary * sizeof *e->logits);
    if (e->logits ? sampler_init(&e->sampler, MIN(n_tokens, m->shape.vocabulary), err) : FAIL_MEMORY(err)) return e;
    engine_free(e);
    return NULL;
}

void engine_free(engine *e) {
    if (!e) return;
    while (prefix_cache_evict(&e->cache)) continue;
    sampler_free(&e->sampler);
    pthread_mutex_destroy(&e->lock);
    pthread_cond_destroy(&e->stepped);
    free(e->logits);
    free(e);
}
