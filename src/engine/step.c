/* A pass: grow the trees, compute, and take what they give. On several devices, further passes start before the first
 * one finishes. */
#include "base/trace.h"
#include "engine/internal.h"
#include "os/system.h"

static const double DECODING_SHARE = 0.5; /* of a chunk's time, that those who waited through it get to themselves */
/* A job whose hooks or masks take longer than this in one pass takes no more tokens from it, and then rests for as
 * long as it took, so that it cannot hold up the other jobs. */
static const double SLOW_SAMPLING_SECONDS = 0.02;

/* Its caller may free the job as soon as the lock is dropped after this. */
static void retire(engine *e, job *j, weft_finish finish) {
    trace_interval("request", j->submitted);
    job_keep(e, j);
    j->totals.finish = finish;
    job_forget(e, j);
    job **link = &e->oldest;
    while (*link != j) link = &(*link)->younger;
    *link = j->younger;
}

static bool is_prefilled(const job *j) { return j->options.task && j->sequence.length == (int)j->tokens.count; }

static bool retire_finished(engine *e) {
    bool any = false;
    for (job *j = e->oldest; j; j = j->younger) {
        if (j->in_flight) continue;
        if (is_prefilled(j)) j->totals.prompt_done = j->n_prompt;
        else if (!j->cancelled) continue;
        retire(e, j, j->cancelled ? WEFT_FINISH_CANCELLED : WEFT_FINISH_LENGTH);
        any = true;
    }
    return any;
}

/* Each row of a prompt that is scored needs logits, and a pass has fewer of those than rows. */
static int rows_to_score(const plan *p, job *j) {
    int unscored = (int)j->n_prompt - 1 - j->sequence.length, room = MAX_TREE_ROWS - MAX_ACTIVE_JOBS - p->n_scored;
    if (!j->options.prompt_logprobs || unscored <= 0) return 0;
    if (unscored > room) j->rows = MIN(j->rows, room);
    return MIN(j->rows, unscored);
}

/* With more jobs than a pass has free rows, a small model seldom pays for reading their prompts. It can do so later. */
static bool should_put_off_drafter(const engine *e) {
    int count = 0;
    for (const job *j = e->oldest; j; j = j->younger) count += !j->options.task;
    return e->drafter && !e->drafter->taps.count && count > MAX(1, model_slowest_backend(e->model)->free_rows);
}

static void plan_pass(engine *e, plan *p) {
    *p = (plan){.planned_at = clock_seconds()};
    schedule_pass(e);
    bool put_off = should_put_off_drafter(e);
    for (job *j = e->oldest; j; j = j->younger) {
        int n_scored = rows_to_score(p, j);
        if (!j->rows) continue;
        p->n_scored += n_scored;
        sequence *s = &j->sequence;
        bool last = s->length + j->rows == (int)j->tokens.count && !j->options.task;
        bool decoding = last && j->rows == 1 && j->totals.prompt_done == j->n_prompt;
        int mark = job_next_mark(j);
        p->shares[p->n_jobs] = (share){.job = j,
                                       .has_logits = last,
                                       .speculating = decoding && e->planner && !j->in_flight,
                                       .puts_off_drafter = put_off,
                                       .length = s->length,
                                       .mark = mark,
                                       .n_scored = n_scored};
        int end = s->length + j->rows;
        j->in_flight++;
        j->awaited = n_scored || end == (int)j->tokens.count || end == mark;
        p->images[p->n_jobs] = job_tree_image(e, j);
        p->trees[p->n_jobs++] =
            (token_tree){.sequence = s, .tokens = j->tokens.ids + s->length, .n_committing = j->rows};
        p->n_rows += j->rows;
        if (!decoding) p->n_prompt_rows += j->rows;
    }
}

/* Each place in the pipeline has numbers of its own for draft tokens. */
static int most_drafts(const engine *e) { return MAX_TREE_ROWS / e->depth; }

/* Trees that have yet to grow are taken to be like their last. */
static tree_limits limits_for(const engine *e, const plan *p, int own) {
    int drafts = MIN(most_drafts(e), MAX_TREE_ROWS - p->n_jobs - p->n_scored) - p->n_drafts;
    tree_limits limits = {.most_nodes = 1 + MIN(e->executor->max_rows - p->n_rows, drafts)};
    for (int i = 0; i < p->n_jobs; i++) {
        const speculation *g = &p->shares[i].job->speculation;
        bool grown = p->shares[i].speculating && g->n_nodes;
        if (i == own) continue;
        limits.other_rows += grown ? g->n_nodes : p->trees[i].n_committing;
        limits.other_tokens += grown ? g->expected : p->trees[i].n_committing;
    }
    return limits;
}

static void ask_caller(const engine *e, const job *j, draft_chain *out) {
    size_t count = j->options.guess(j->options.guess_user, j->tokens.ids, j->tokens.count, out->tokens, MAX_CHAIN);
    out->count = 0;
    while (out->count < (int)MIN(count, MAX_CHAIN) && model_check_tokens(e->model, &out->tokens[out->count], 1, NULL))
        out->count++;
}

/* Draft tokens take only pages that are free, and go no deeper than the reply can. */
static void add_drafts(engine *e, share *s, token_tree *tree, tree_limits limits) {
    job *j = s->job;
    int count = (int)j->tokens.count, left = e->executor->kv.context - count;
    if (j->options.max_tokens) left = MIN(left, j->options.max_tokens - (count - (int)j->n_prompt));
    limits.most_depth = left - 1;
    while (!sequence_fits(&j->sequence, count + limits.most_nodes - 1)) limits.most_nodes = (limits.most_nodes + 1) / 2;
    speculation *g = &j->speculation;
    constraint *rule = j->options.constraint;
    double start = clock_seconds();
    g->forced.count = rule ? rule->forced(rule, g->forced.tokens, MAX_CHAIN) : 0;
    if (j->options.guess) ask_caller(e, j, &g->own);
    s->own_seconds += clock_seconds() - start;
    planner_grow(e->planner, g, j->tokens.ids, count, limits);
    if (!sequence_reserve(&j->sequence, count + g->n_nodes - 1, NULL)) g->n_nodes = 1;
    *tree = (token_tree){.sequence = &j->sequence,
                         .tokens = g->tokens,
                         .n_committing = 1,
                         .n_drafts = g->n_nodes - 1,
                         .parents = g->parents};
}

static void grow_trees(engine *e, plan *p) {
    for (int i = 0, row = 0; i < p->n_jobs; i++) {
        share *s = &p->shares[i];
        token_tree *tree = &p->trees[i];
        if (s->speculating) add_drafts(e, s, tree, limits_for(e, p, i));
        p->n_rows += tree->n_drafts;
        p->n_drafts += tree->n_drafts;
        s->first_row = row;
        for (int r = 0; r < s->n_scored; r++) {
            p->draws[p->n_outputs] =
                (planned_draw){&s->job->options.sampling, (size_t)(tree->sequence->length + r + 1)};
            p->outputs[p->n_outputs++] = row + r;
        }
        s->first_output = p->n_outputs;
        planned_draw *draws = p->draws + s->first_output;
        for (int node = 0; s->has_logits && node <= tree->n_drafts; node++) {
            size_t length = node ? draws[tree->parents[node - 1] + 1].length + 1 : s->job->tokens.count;
            draws[node] = (planned_draw){&s->job->options.sampling, length};
            p->outputs[p->n_outputs++] = row + tree->n_committing - 1 + node;
        }
        row += tree->n_committing + tree->n_drafts;
    }
}

static weft_finish take_token(engine *e, job *j, int output) {
    choice_rules rules = {.sampling = &j->options.sampling,
                          .history = &j->tokens,
                          .n_prompt = j->n_prompt,
                          .constraint = j->options.constraint,
                          .adjust = j->options.adjust,
                          .adjust_user = j->options.adjust_user,
                          .n_logprobs = j->options.n_logprobs,
                          .logprobs = &j->logprobs};
    int32_t token = choose_token(&e->chooser, output, &rules, &j->error);
    if (token < 0) return WEFT_FINISH_CANCELLED;
    token_list_append(&j->tokens, &token, 1);
    if (j->tokens.failed) {
        FAIL_MEMORY(&j->error);
        return WEFT_FINISH_CANCELLED;
    }
    /* An end token is no part of the reply, but stays in the list's memory for the drafter. */
    if (token_list_has(e->options.end_tokens, token)) {
        j->tokens.count--;
        return WEFT_FINISH_END;
    }
    constraint *rule = j->options.constraint;
    weft_finish finish = rule ? rule->advance(rule, token) : WEFT_RUNNING;
    if (finish != WEFT_RUNNING) return finish;
    if (j->tokens.count - j->n_prompt == (size_t)j->options.max_tokens) return WEFT_FINISH_LENGTH;
    return j->tokens.count == (size_t)e->executor->kv.context ? WEFT_FINISH_CONTEXT : WEFT_RUNNING;
}

static void score_prompt(engine *e, const share *s) {
    job *j = s->job;
    int width = j->options.n_logprobs;
    for (int r = 0, at = s->length; r < s->n_scored && !j->error.code; r++)
        chooser_score(&e->chooser, s->first_output - s->n_scored + r, j->tokens.ids[at + r + 1],
                      j->options.prompt_logprobs + (size_t)(at + r) * (size_t)width, width, &j->error);
}

/* Samples down the tree for as long as a draft token holds the sample, just as one pass for each token would, and
 * commits. */
static void walk_tree(engine *e, share *s, const token_tree *tree) {
    job *j = s->job;
    int32_t rows[MAX_PASS_ROWS];
    int n_rows = 0, node = 0;
    for (; n_rows < tree->n_committing; n_rows++) rows[n_rows] = s->first_row + n_rows;
    score_prompt(e, s);
    if (j->error.code) s->finish = WEFT_FINISH_CANCELLED;
    double start = clock_seconds();
    while (!j->error.code && s->has_logits && (s->finish = take_token(e, j, s->first_output + node)) == WEFT_RUNNING &&
           s->speculating) {
        bool may_be_slow = j->options.adjust || j->options.constraint;
        if (may_be_slow && clock_seconds() - start > SLOW_SAMPLING_SECONDS) break;
        int child = planner_follow(e->planner, &j->speculation, node, j->tokens.ids[j->tokens.count - 1]);
        if (!child) break;
        node = child;
        rows[n_rows++] = s->first_row + node;
    }
    s->own_seconds += clock_seconds() - start;
    s->n_sampled = s->has_logits + n_rows - tree->n_committing;
    executor_commit(e->executor, &j->sequence, node - 1);
    if (j->error.code) return;
    int length = s->length + n_rows; /* the sequence may have a later chunk too */
    drafter_accept(e->drafter, &j->draft, j->tokens.ids, length, rows, n_rows);
    if (s->speculating) planner_recycle(e->planner, &j->speculation, e->chooser.best + s->first_output);
    else if (!s->puts_off_drafter) drafter_catch_up(e->drafter, &j->draft, j->tokens.ids, length, n_rows);
    drafter_give_way(e->drafter, &j->draft, j->tokens.ids, length);
}

static void count_drafts(const engine *e, job *j) {
    weft_update *totals = &j->totals;
    totals->n_sources = 0;
    for (source s = 0; e->planner && s < N_SOURCES; s++) {
        const char *name = planner_source_name(e->planner, s);
        if (name && (s < SOURCE_FORCED || j->speculation.drafted[s]))
            totals->sources[totals->n_sources++] =
                (weft_source_totals){name, j->speculation.drafted[s], j->speculation.accepted[s]};
    }
}

static void publish(job *j) {
    token_list_append(&j->outbox.tokens, j->tokens.ids + j->n_published, j->tokens.count - j->n_published);
    j->n_published = j->tokens.count;
    bytes_append(&j->outbox.logprobs, bytes_text(&j->logprobs), j->logprobs.length);
    j->outbox.logprobs.failed |= j->logprobs.failed;
    bytes_truncate(&j->logprobs, 0);
}

/* Shows the job's caller what the pass gave it. */
static void harvest(engine *e, const share *s, const token_tree *tree, double start) {
    job *j = s->job;
    weft_update *totals = &j->totals;
    bool decoding = totals->prompt_done == j->n_prompt;
    int length = j->in_flight ? s->length + tree->n_committing : j->sequence.length;
    if (j->error.code) job_forget(e, j);
    j->resting_until = s->own_seconds > SLOW_SAMPLING_SECONDS ? clock_seconds() + s->own_seconds : 0;
    if (length == s->mark && !j->error.code) job_keep(e, j);
    totals->prompt_done = MAX(totals->prompt_done, MIN((size_t)length, j->n_prompt));
    *(decoding ? &totals->decode_seconds : &totals->prefill_seconds) += clock_seconds() - fmax(start, j->timed_until);
    j->timed_until = clock_seconds();
    if (decoding) {
        totals->decoded += (size_t)s->n_sampled;
        totals->decode_passes++;
        totals->decode_bytes += model_pass_bytes(e->model, 1 + tree->n_drafts, length);
    }
    count_drafts(e, j);
    if (s->finish != WEFT_RUNNING) retire(e, j, s->finish);
    publish(j);
}

static void learn_times(engine *e, const plan *p) {
    double seconds = p->seconds;
    int depths = 0, n_chunks = 0;
    for (int i = 0; i < p->n_jobs; i++) {
        depths += p->trees[i].sequence->length;
        n_chunks += !p->shares[i].has_logits;
    }
    if (!p->n_prompt_rows && e->planner) planner_time(e->planner, p->n_rows, depths / p->n_jobs, seconds);
    if (p->n_prompt_rows >= 16) e->row_seconds = seconds / p->n_rows;
    e->owed_seconds = n_chunks ? DECODING_SHARE * seconds : e->owed_seconds - seconds;
}

/* The job that wants a layer's activations, or NULL. */
static const share *watcher_in(const plan *p) {
    for (const share *s = p->shares; s < p->shares + p->n_jobs; s++)
        if (s->job->options.activations) return s;
    return NULL;
}

/* It lasts until the next call. */
static pass pass_of(engine *e, const plan *p) {
    const taps *drafters = e->drafter ? &e->drafter->taps : NULL;
    const share *watcher = watcher_in(p);
    if (watcher)
        e->watched =
            (taps){.more = drafters, .count = 1, .layers = {watcher->job->options.layer}, .out = e->watched.out};
    return (pass){.trees = p->trees,
                  .n_trees = p->n_jobs,
                  .outputs = p->outputs,
                  .n_outputs = p->n_outputs,
                  .images = p->images,
                  .first_draft = (int)(p - e->pipeline) * most_drafts(e),
                  .taps = watcher ? &e->watched : drafters};
}

static bool start_computing(engine *e, plan *p, weft_error *err) {
    span drafting = span_begin();
    grow_trees(e, p);
    span_end(drafting, "draft", 0);
    uint64_t watched_bytes = float_bytes(e->executor->max_rows, e->model->shape.hidden);
    if (watcher_in(p) && !e->watched.out && !(e->watched.out = buffer_set_allocate(&e->buffers, watched_bytes, err)))
        return false;
    double start = clock_seconds();
    pass work = pass_of(e, p);
    bool ok = executor_start(e->executor, &work, err);
    p->seconds = clock_seconds() - start;
    return ok;
}

static bool read_activations(engine *e, const plan *p, weft_error *err) {
    const share *s = watcher_in(p);
    int hidden = e->model->shape.hidden;
    return !s || device_read(e->executor->device, (char *)s->job->options.activations + float_bytes(s->length, hidden),
                             buffer_at(e->watched.out, float_bytes(s->first_row, hidden)),
                             float_bytes(p->trees[s - p->shares].n_committing, hidden), err);
}

static bool finish_computing(engine *e, plan *p, weft_error *err) {
    double start = clock_seconds();
    pass work = pass_of(e, p);
    if (!executor_finish(e->executor, &work, err) || !read_activations(e, p, err) ||
        !chooser_read_pass(&e->chooser, p->draws, p->n_outputs, err))
        return false;
    p->seconds += clock_seconds() - start;
    learn_times(e, p);
    return true;
}

/* Runs one half of a pass without the lock, unless the pass or the engine has failed. */
static void compute(engine *e, plan *p, bool (*half)(engine *, plan *, weft_error *)) {
    if (!p->failure.code) p->failure = e->failure;
    if (p->failure.code) return;
    pthread_mutex_unlock(&e->lock);
    bool device_failed = !half(e, p, &p->failure) && !executor_wait(e->executor, NULL);
    pthread_mutex_lock(&e->lock);
    if (device_failed) e->failure = p->failure;
}

/* A job whose pass has failed ends once it is in no other. */
static void finish_pass(engine *e, plan *p) {
    compute(e, p, finish_computing);
    engine_check(e, &p->failure);
    span sampling_all = span_begin();
    for (int i = 0; i < p->n_jobs; i++) {
        job *j = p->shares[i].job;
        j->in_flight--;
        if (p->failure.code && !j->error.code) j->error = p->failure;
        if (j->error.code) {
            j->cancelled = true;
            if (!j->in_flight) job_forget(e, j);
            continue;
        }
        pthread_mutex_unlock(&e->lock);
        walk_tree(e, &p->shares[i], &p->trees[i]);
        pthread_mutex_lock(&e->lock);
        harvest(e, &p->shares[i], &p->trees[i], p->planned_at);
    }
    span_end(sampling_all, "sample", 0);
}

void engine_step(engine *e) {
    if (retire_finished(e)) return;
    plan *p = &e->pipeline[(e->first_in_flight + e->n_in_flight) % e->depth];
    plan_pass(e, p);
    if (p->n_jobs) compute(e, p, start_computing);
    e->n_in_flight += p->n_jobs > 0;
    bool any = e->n_in_flight;
    if (any && (e->n_in_flight == e->depth || !p->n_jobs)) {
        finish_pass(e, &e->pipeline[e->first_in_flight]);
        e->first_in_flight = (e->first_in_flight + 1) % e->depth;
        e->n_in_flight--;
    }
    engine_look(e, any);
}
