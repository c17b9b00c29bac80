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
    draft_state draft;
    guessing guessing;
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
    planner *planner; /* NULL if nothing is guessed */
    drafter *drafter;
    candidate (*best)[BEST_LOGITS]; /* for each output of a pass */
    prefix_cache cache;
    job *oldest;
    pthread_mutex_t lock;
    pthread_cond_t stepped;
    bool stepping;
    uint64_t steps;
};

typedef struct {
    job *job;
    bool has_logits, guessing;
    int first_row, first_output;
} share;

typedef struct {
    share shares[MAX_ACTIVE_JOBS];
    token_tree trees[MAX_ACTIVE_JOBS];
    int32_t outputs[MAX_PASS_ROWS];
    int n_jobs, n_rows, n_outputs;
} plan;

static void forget(engine *e, job *j) {
    sequence_clear(&j->sequence);
    draft_state_clear(e->drafter, &j->draft);
}

static void keep(engine *e, job *j, cache_entry entry) {
    drafter_settle(e->drafter, &j->draft, j->tokens.ids, j->sequence.length);
    prefix_cache_keep(&e->cache, entry, &j->sequence, &j->draft.sequence, j->tokens.ids);
}

static void retire(engine *e, job *j, weft_finish finish) {
    j->totals.finish = finish;
    keep(e, j, LATEST);
    forget(e, j);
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
        forget(e, victim);
    }
    return sequence_reserve(&j->sequence, n_slots, &j->error);
}

static void plan_pass(engine *e, plan *p) {
    int prefill_left = e->model->backend->prefill_rows;
    for (job *j = e->oldest; j && p->n_jobs < MAX_ACTIVE_JOBS && p->n_rows < MAX_PASS_ROWS; j = j->younger) {
        sequence *s = &j->sequence;
        int count = (int)j->tokens.count;
        if (!s->n_pages && prefill_left) {
            /* The last token must give logits. */
            prefix_cache_take(&e->cache, s, &j->draft.sequence, j->tokens.ids, count - 1);
            if (!j->totals.prompt_done) j->totals.prompt_cached = (size_t)s->length;
        }
        int n = count - s->length == 1 ? 1 : MIN(count - s->length, MIN(prefill_left, MAX_PASS_ROWS - p->n_rows));
        if (s->length < j->snapshot_at) n = MIN(n, j->snapshot_at - s->length);
        if (n == 0) continue;
        if (!make_room(e, j, count)) {
            if (j->error.code) j->cancelled = true;
            break;
        }
        if (count - s->length > 1) prefill_left -= n;
        bool decoding = count - s->length == 1 && j->totals.prompt_done == j->n_prompt;
        p->shares[p->n_jobs] =
            (share){.job = j, .has_logits = s->length + n == count, .guessing = decoding && e->planner};
        p->trees[p->n_jobs++] = (token_tree){.sequence = s, .tokens = j->tokens.ids + s->length, .n_sure = n};
        p->n_rows += n;
    }
}

/* Guesses take only pages that are free, and go no deeper than the reply can. */
static void add_guesses(engine *e, job *j, token_tree *tree, int other_rows) {
    int count = (int)j->tokens.count, left = e->model->context - count, most = MAX_PASS_ROWS - other_rows;
    if (j->options.max_tokens) left = MIN(left, j->options.max_tokens - (count - (int)j->n_prompt));
    while (!sequence_fits(&j->sequence, count + most - 1)) most = (most + 1) / 2;
    guessing *g = &j->guessing;
    planner_grow(e->planner, g, j->tokens.ids, count, (tree_limits){most, left - 1, other_rows});
    if (!sequence_reserve(&j->sequence, count + g->n_nodes - 1, NULL)) g->n_nodes = 1;
    *tree = (token_tree){&j->sequence, g->tokens, 1, g->n_nodes - 1, g->parents};
}

static void grow_trees(engine *e, plan *p) {
    for (int i = 0, row = 0; i < p->n_jobs; i++) {
        share *s = &p->shares[i];
        token_tree *tree = &p->trees[i];
        if (s->guessing) add_guesses(e, s->job, tree, p->n_rows - 1);
        p->n_rows += tree->n_guesses;
        s->first_row = row, s->first_output = p->n_outputs;
        for (int node = 0; s->has_logits && node <= tree->n_guesses; node++)
            p->outputs[p->n_outputs++] = row + tree->n_sure - 1 + node;
        row += tree->n_sure + tree->n_guesses;
    }
}

static weft_finish take_token(engine *e, job *j, int output) {
    int32_t token = model_sample(e->model, &e->sampler, &j->options.sampling, output, e->best[output], &j->tokens,
                                 j->n_prompt, &j->error);
    if (token < 0) return WEFT_FINISH_CANCELLED;
    token_list_append(&j->tokens, &token, 1);
    if (j->tokens.failed) return FAIL_MEMORY(&j->error), WEFT_FINISH_CANCELLED;
    /* An end token is no part of the reply, but stays in the list's memory for the drafter. */
    for (size_t i = 0; i < e->end_tokens->count; i++)
        if (token == e->end_tokens->ids[i]) return j->tokens.count--, WEFT_FINISH_END;
    constraint *rule = j->options.constraint;
    if (rule && rule->advance(rule, token)) return WEFT_FINISH_STOP;
    if (j->tokens.count - j->n_prompt == (size_t)j->options.max_tokens) return WEFT_FINISH_LENGTH;
    return j->tokens.count == (size_t)e->model->context ? WEFT_FINISH_CONTEXT : WEFT_RUNNING;
}

/* Samples down the tree for as long as a guess holds the sample, just as one pass for each token would, and commits. */
static weft_finish walk_tree(engine *e, const share *s, const token_tree *tree, int *n_sampled) {
    job *j = s->job;
    int32_t rows[MAX_PASS_ROWS];
    int n_rows = 0, node = 0;
    for (; n_rows < tree->n_sure; n_rows++) rows[n_rows] = s->first_row + n_rows;
    weft_finish finish = WEFT_RUNNING;
    while (s->has_logits && (finish = take_token(e, j, s->first_output + node)) == WEFT_RUNNING && s->guessing) {
        int child = planner_follow(e->planner, &j->guessing, node, j->tokens.ids[j->tokens.count - 1]);
        if (!child) break;
        rows[n_rows++] = s->first_row + (node = child);
    }
    *n_sampled = s->has_logits + n_rows - tree->n_sure;
    model_commit(e->model, &j->sequence, node - 1);
    if (j->error.code) return forget(e, j), finish;
    drafter_accept(e->drafter, &j->draft, j->tokens.ids, j->sequence.length, rows, n_rows);
    if (s->guessing) planner_recycle(e->planner, &j->guessing, e->best + s->first_output);
    else drafter_catch_up(e->drafter, &j->draft, j->tokens.ids, j->sequence.length);
    return finish;
}

static void count_guesses(const engine *e, job *j) {
    weft_update *totals = &j->totals;
    totals->n_sources = 0;
    for (source s = 0; e->planner && s < N_SOURCES; s++) {
        const char *name = planner_source_name(e->planner, s);
        if (name)
            totals->sources[totals->n_sources++] =
                (weft_source_totals){name, j->guessing.guessed[s], j->guessing.accepted[s]};
    }
}

static void harvest(engine *e, const share *s, const token_tree *tree, double start) {
    job *j = s->job;
    weft_update *totals = &j->totals;
    bool decoding = totals->prompt_done == j->n_prompt;
    int n_sampled, length = j->sequence.length;
    weft_finish finish = walk_tree(e, s, tree, &n_sampled);
    if (length == j->snapshot_at) keep(e, j, SNAPSHOT);
    totals->prompt_done = MAX(totals->prompt_done, MIN((size_t)length, j->n_prompt));
    *(decoding ? &totals->decode_seconds : &totals->prefill_seconds) += clock_seconds() - start;
    if (decoding) {
        totals->decoded += (size_t)n_sampled;
        totals->decode_passes++;
        totals->decode_bytes += model_pass_bytes(e->model, 1 + tree->n_guesses, length);
    }
    count_guesses(e, j);
    if (finish != WEFT_RUNNING) retire(e, j, finish);
}

/* Grows the trees and waits for their pass. */
static bool compute(engine *e, plan *p, weft_error *err) {
    grow_trees(e, p);
    double start = clock_seconds();
    pass work = {p->trees, p->n_jobs, p->outputs, p->n_outputs, .taps = e->drafter ? &e->drafter->taps : NULL};
    if (!model_forward(e->model, &work, err) ||
        !model_read_top(e->model, *e->best, p->n_outputs, e->model->shape.vocabulary, BEST_LOGITS, err))
        return false;
    int n_guessing = 0, depths = 0;
    for (int i = 0; i < p->n_jobs; i++) n_guessing += p->shares[i].guessing, depths += p->trees[i].sequence->length;
    if (n_guessing && n_guessing == p->n_jobs)
        planner_time(e->planner, p->n_rows, depths / n_guessing, clock_seconds() - start);
    return true;
}

/* Called with the lock held; drops it while the models compute. */
static void step(engine *e) {
    if (retire_cancelled(e)) return;
    double start = clock_seconds();
    plan p = {0};
    plan_pass(e, &p);
    if (!p.n_jobs) return;
    weft_error err;
    pthread_mutex_unlock(&e->lock);
    bool ok = compute(e, &p, &err);
    pthread_mutex_lock(&e->lock);
    for (int i = 0; ok && i < p.n_jobs; i++) harvest(e, &p.shares[i], &p.trees[i], start);
    for (int i = 0; !ok && i < p.n_jobs; i++) {
        job *j = p.shares[i].job;
        j->error = err;
        forget(e, j);
        retire(e, j, WEFT_FINISH_CANCELLED);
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
    guessing_free(&j->guessing);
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
    j->draft = draft_state_new(e->drafter);
    j->guessing = (guessing){.sampling = &j->options.sampling, .n_prompt = count, .draft = &j->draft};
    j->snapshot_at = sequence_can_rewind(&j->sequence) ? 0 : (int)MIN(options->snapshot_at, count);
    j->n_prompt = j->n_delivered = count;
    pthread_mutex_lock(&e->lock);
    job **link = &e->oldest;
    while (*link) link = &(*link)->younger;
    *link = j;
    pthread_mutex_unlock(&e->lock);
    return j;
}

engine *engine_new(model *m, int n_tokens, const token_list *end_tokens, const planner_options *guesses,
                   weft_error *err) {
    engine *e = calloc(1, sizeof *e);
    if (!e) return NULL_MEMORY(err);
    *e = (engine){.model = m, .end_tokens = end_tokens, .drafter = guesses ? guesses->drafter : NULL};
    e->cache = prefix_cache_new(&m->pools, e->drafter ? &e->drafter->model->pools : NULL);
    pthread_mutex_init(&e->lock, NULL);
    pthread_cond_init(&e->stepped, NULL);
    e->best = malloc(MAX_PASS_ROWS * sizeof *e->best);
    if ((e->best || FAIL_MEMORY(err)) && sampler_init(&e->sampler, MIN(n_tokens, m->shape.vocabulary), err) &&
        (!guesses || (e->planner = planner_new(m, &e->sampler, guesses, err))))
        return e;
    engine_free(e);
    return NULL;
}

void engine_free(engine *e) {
    if (!e) return;
    while (prefix_cache_evict(&e->cache)) continue;
    sampler_free(&e->sampler);
    pthread_mutex_destroy(&e->lock);
    pthread_cond_destroy(&e->stepped);
    planner_free(e->planner);
    free(e->best);
    free(e);
}
