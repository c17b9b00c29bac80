/* Who is in the next pass, with how many rows, and at whose cost in memory. */
#include "engine/internal.h"

#include "os/system.h"

#include <limits.h>

enum {
    MARK_INTERVAL = 4096, /* in a long prompt */
    LEAST_MARK_GAIN = 64, /* tokens, for all but the likeliest mark */
    BRANCH_MARGIN = 8,    /* the next prompt may part a little earlier, as when a date changes */
    SMALLEST_CHUNK = 16,
};
static const double CHUNK_SECONDS = 0.3; /* the longest that a new request should wait for a pass to end */

void job_keep(engine *e, job *j) {
    pthread_mutex_unlock(&e->lock);
    drafter_settle(e->drafter, &j->draft, j->tokens.ids, j->sequence.length);
    pthread_mutex_lock(&e->lock);
    prefix_cache_keep(&e->cache, &j->sequence, &j->draft.sequence, job_keys(j));
    j->kept = j->sequence.length;
    pthread_cond_broadcast(&e->work);
}

void job_forget(engine *e, job *j) {
    sequence_clear(&j->sequence);
    draft_state_clear(e->drafter, &j->draft);
    j->admitted = false;
    j->rows = 0;
}

static int sooner(const job *j, int next, int mark, int least_gain) {
    return mark > j->sequence.length && mark - j->kept >= least_gain ? MIN(next, mark) : next;
}

int job_next_mark(const job *j) {
    int next = INT_MAX;
    if (sequence_can_rewind(&j->sequence)) {
        next = sooner(j, next, (int)j->n_prompt, 4 * LEAST_MARK_GAIN); /* for others, while this one decodes */
    } else {
        for (int i = 0; i < MAX_MARKS; i++) next = sooner(j, next, j->options.marks[i], i ? LEAST_MARK_GAIN : 1);
        next = sooner(j, next, j->branch - BRANCH_MARGIN, LEAST_MARK_GAIN);
    }
    bool far = MIN(next, (int)j->n_prompt) - j->kept > MARK_INTERVAL * 3 / 2;
    return far ? sooner(j, next, j->kept + MARK_INTERVAL, 1) : next;
}

static bool is_idle_work(const job *j) { return j->options.task == WEFT_PREFILL_IDLE; }

bool engine_is_idle(const engine *e) {
    for (const job *j = e->oldest; j; j = j->younger)
        if (!is_idle_work(j)) return false;
    return true;
}

/* ---- Memory ---- */

static bool evict_for(engine *e, const sequence *s) {
    return prefix_cache_evict(&e->cache, !sequence_can_rewind(s) && !s->pools->states.n_free);
}

/* Finds pages for the job, at the cost of the cache and then of the youngest jobs. Those compute their tokens again
 * later, which gives the same bits. The oldest job always fits, once the others' passes have finished. */
static bool make_room(engine *e, job *j) {
    int count = (int)j->tokens.count, with_drafts = count + PAGE_TOKENS;
    const sequence *draft = &j->draft.sequence;
    bool drafting = !j->draft.lost && count < e->drafter->executor->kv.context;
    while (drafting && !sequence_fits(draft, with_drafts) && evict_for(e, draft)) continue;
    while (!sequence_fits(&j->sequence, with_drafts) && evict_for(e, &j->sequence)) continue;
    while (!sequence_fits(&j->sequence, count)) {
        job *victim = NULL;
        for (job *other = j->younger; other; other = other->younger)
            if (other->sequence.n_pages && !other->in_flight) victim = other;
        if (!victim) return false;
        job_forget(e, victim);
    }
    if (sequence_reserve(&j->sequence, count, &j->error)) return true;
    j->cancelled = true;
    return false;
}

/* The last token must be computed if it is to give logits. */
static int reusable(const job *j) {
    return j->options.activations || j->options.prompt_logprobs
               ? 0
               : (int)j->tokens.count - (j->options.task == WEFT_REPLY);
}

static cache_match find_cached(engine *e, job *j) {
    cache_match match = prefix_cache_find(&e->cache, job_keys(j), reusable(j));
    int trusted = job_trusted_length(j, match.length);
    return trusted < match.length ? prefix_cache_find(&e->cache, job_keys(j), trusted) : match;
}

static bool admit(engine *e, job *j) {
    sequence *s = &j->sequence;
    cache_match match = find_cached(e, j);
    if (match.length > s->length) prefix_cache_take(&e->cache, match, s, &j->draft.sequence);
    if (!make_room(e, j)) return false;
    j->admitted = true;
    j->kept = s->length;
    j->branch = match.parted_at;
    if (e->options.disk) disk_tier_load(e, j, reusable(j));
    if (!j->totals.prompt_done) {
        j->totals.prompt_cached = (size_t)s->length;
        j->totals.prompt_shared = match.parted_at >= s->length ? (size_t)match.parted_at : 0;
    }
    if (s->length == j->kept || s->length == (int)j->tokens.count) return true;
    job_keep(e, j);
    return make_room(e, j);
}

/* ---- Time ---- */

static bool must_wait(const job *j) { return j->in_flight && (j->awaited || j->cancelled); }

static bool is_decoding(const job *j) { return j->admitted && j->sequence.length == reusable(j) && !j->options.task; }

static int rows_left(engine *e, job *j) {
    int known = j->admitted ? j->sequence.length : find_cached(e, j).length;
    return (int)j->tokens.count - known;
}

/* As short as CHUNK_SECONDS asks, unless reading the weights would then take much of the time. */
static int chunk_rows(const engine *e) {
    const model *m = e->model;
    int most = executor_prefill_rows(e->executor), rows = e->options.serving ? SMALLEST_CHUNK : most;
    while (rows < most && ((rows + SMALLEST_CHUNK) * e->row_seconds <= CHUNK_SECONDS ||
                           rows < 4 * model_slowest_backend(m)->free_rows * (double)model_pass_bytes(m, rows, 0) /
                                      (double)model_pass_bytes(m, 1, 0)))
        rows += SMALLEST_CHUNK;
    return MIN(rows, most);
}

typedef struct {
    job *job;
    int left;
} reader;

static int urgency(reader r) { return SMALLEST_CHUNK * r.job->passed_over - r.left; }

/* The jobs that have a prompt to read and may begin it, the most urgent first. */
static int list_readers(engine *e, bool idle, reader list[MAX_ACTIVE_JOBS]) {
    int count = 0, vacancies = MAX_ACTIVE_JOBS;
    for (job *j = e->oldest; j; j = j->younger) vacancies -= j->admitted;
    for (job *j = e->oldest; j; j = j->younger) {
        if (must_wait(j) || is_decoding(j) || is_idle_work(j) != idle || (!j->admitted && vacancies-- <= 0)) continue;
        reader r = {j, rows_left(e, j)};
        int at = count++;
        for (; at > 0 && urgency(r) > urgency(list[at - 1]); at--) list[at] = list[at - 1];
        list[at] = r;
    }
    return count;
}

/* Short prompts go first, and together if they fit. A chunk of a long one never joins them, which would delay their
 * first tokens, and takes turns with passes that only decode. */
static void schedule_prompts(engine *e, bool idle, int n_decoding) {
    reader list[MAX_ACTIVE_JOBS];
    int count = list_readers(e, idle, list), chunk = chunk_rows(e), taken = 0;
    int room = MIN(MIN(3 * chunk, executor_prefill_rows(e->executor)), e->executor->max_rows - n_decoding);
    for (const reader *r = list; r < list + count; r++) {
        job *j = r->job;
        bool whole = !idle && r->left <= room - taken;
        if (!whole && (taken || (n_decoding && e->owed_seconds > 0))) {
            j->passed_over += taken > 0;
            continue;
        }
        if (!(j->admitted ? make_room(e, j) : admit(e, j))) continue;
        int end = MIN((int)j->tokens.count, job_next_mark(j));
        j->rows = MIN(end - j->sequence.length, whole ? room - taken : MIN(chunk, room));
        job_fit_rows_to_images(e, j);
        if (!j->rows) continue;
        if (j->sequence.length + j->rows == (int)j->tokens.count) j->rows = executor_last_chunk(e->executor, j->rows);
        j->passed_over = 0;
        taken += whole ? j->rows : room;
    }
}

static bool can_decode(const job *j, double now) { return !must_wait(j) && is_decoding(j) && j->resting_until <= now; }

/* The jobs that decode are spread evenly over the pipeline, so that every device has a pass to work on. */
static int most_decoding(const engine *e, double now) {
    int ready = 0, away = 0;
    for (const job *j = e->oldest; j; j = j->younger) {
        ready += can_decode(j, now);
        away += must_wait(j);
    }
    return MIN(CEIL_DIV(ready, e->depth - e->n_in_flight), CEIL_DIV(ready + away, e->depth));
}

/* Gives a row to jobs that decode and are not resting at this time. Returns their number. */
static int schedule_decoding(engine *e, double now) {
    int count = 0, most = most_decoding(e, now);
    for (job *j = e->oldest; j && count < most; j = j->younger) {
        if (!can_decode(j, now) || !make_room(e, j)) continue;
        j->rows = 1;
        count++;
    }
    return count;
}

void schedule_pass(engine *e) {
    bool idle = engine_is_idle(e);
    e->looking = e->alone = NULL;
    for (job *j = e->oldest; j; j = j->younger) {
        j->rows = 0;
        /* What idle work has done so far serves the request that interrupts it, and it resumes from the cache. */
        if (!idle && is_idle_work(j) && j->sequence.n_pages && !j->in_flight) {
            job_keep(e, j);
            job_forget(e, j);
        }
    }
    double now = clock_seconds();
    int n_decoding = schedule_decoding(e, now);
    schedule_prompts(e, idle, n_decoding);
    for (job *j = e->oldest; e->alone && j; j = j->younger)
        if (j != e->alone) j->rows = 0;
    if (e->alone || e->n_in_flight) return;
    /* Nobody rests while there is nothing else to do. */
    for (const job *j = e->oldest; j; j = j->younger)
        if (j->rows && !is_idle_work(j)) return;
    schedule_decoding(e, INFINITY);
}
