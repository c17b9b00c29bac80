/* Attention over pages, for token trees.
 *
 * A page holds each head's keys as [dim][slot] and its values as [slot][dim], so that both matmuls are plain running
 * sums, over dims and over positions. The softmax works in spans of absolute positions: each span starts from zero, and
 * spans merge in order. A draft token's scores are gathered along its path into position order first. So a node gets
 * the very bits that it would get as a committed token.
 *
 * In q8, each of the two is followed by its slots' scales, which multiply the scores and the weights. Keys and queries
 * are rotated first, because a few channels of a key are often far larger than the rest. */
#include "backend/cpu/cpu.h"

#include "quant/quantize.h"

enum {
    SPAN = 4 * PAGE_TOKENS,
    TILE_QUERIES = 48,
    SCORE_STRIDE =
        SPAN + PAGE_TOKENS + MAX_LANES, /* holds a span or all draft tokens; odd in lines, to spread cache sets */
};
_Static_assert((int)MAX_DRAFTS <= SPAN && HEAD_DIM_STEP % MAX_LANES == 0, "a row of scores");

static int element_bytes(const kv_layer *cache) { return cache->q8 ? 1 : 2; }
static uint64_t head_bytes(const kv_layer *cache) { return kv_layer_page_bytes(1, cache->head_dim, cache->q8); }

static uint8_t *keys_in(const kv_layer *cache, int page, int head) {
    return (uint8_t *)cache->first_page + (uint64_t)page * cache->page_stride + (uint64_t)head * head_bytes(cache);
}

static uint8_t *values_in(const kv_layer *cache, int page, int head) {
    return keys_in(cache, page, head) + head_bytes(cache) / 2;
}

static uint8_t *value_at(const kv_layer *cache, int page, int head, int slot) {
    return values_in(cache, page, head) + slot * cache->head_dim * element_bytes(cache);
}

/* Of a page's keys, or of its values. */
static half *scales_of(const kv_layer *cache, uint8_t *codes) {
    return (half *)(codes + cache->head_dim * PAGE_TOKENS);
}

/* ---- Positions and the cache ---- */

static void angles_row(const void *job, int row, int thread) {
    (void)thread;
    const op_angles *op = ((const cpu_job *)job)->op;
    float *out = row_in(op->out, row, 2 * op->n_pairs);
    for (int i = 0; i < op->n_pairs; i++) {
        float angle =
            (float)(((const batch_row *)op->batch.rows)[row].position + op->shift) * floats_in(op->frequencies)[i];
        out[i] = cosf(angle) * op->magnitude;
        out[i + op->n_pairs] = sinf(angle) * op->magnitude;
    }
}

void cpu_angles(backend *b, const op_angles *op) { cpu_run(b, angles_row, op, op->batch.n_rows); }

static inline void rotate_pair(float *x, float *y, float cosine, float sine) {
    float a = *x, b = *y;
    *x = a * cosine - b * sine;
    *y = b * cosine + a * sine;
}

static void norm_and_rope(const kernels *k, const op_attend *op, float *restrict x, buffer *norm, int row) {
    int n = op->n_pairs;
    const float *cosine = row_in(op->angles, row, 2 * n), *sine = cosine + n;
    if (norm) k->normalize(x, x, floats_in(norm), op->cache.head_dim, op->epsilon);
    if (op->adjacent_pairs)
        for (int i = 0; i < n; i++) rotate_pair(&x[2 * i], &x[2 * i + 1], cosine[i], sine[i]);
    else
        for (int i = 0; i < n; i++) rotate_pair(&x[i], &x[i + n], cosine[i], sine[i]);
    for (int i = 0; op->cache.q8 && i + GROUP_COLS <= op->cache.head_dim; i += GROUP_COLS) hadamard(x + i);
}

/* Returns the scale. */
static half quantize_to_bytes(uint8_t *out, int stride, const float *x, int n) {
    float largest = 0;
    for (int i = 0; i < n; i++) largest = MAX(largest, fabsf(x[i]));
    half scale = MAX(half_from_float(largest / 127), 1);
    float factor = 1 / half_to_float(scale);
    for (int i = 0; i < n; i++) out[i * stride] = (uint8_t)lrintf(MIN(MAX(x[i] * factor, -127), 127));
    return scale;
}

static void store_slot(const kernels *k, const kv_layer *cache, int page, int head, int slot, const float *key,
                       const float *value) {
    int dim = cache->head_dim;
    uint8_t *keys = keys_in(cache, page, head), *to = value_at(cache, page, head, slot);
    if (cache->q8) {
        scales_of(cache, keys)[slot] = quantize_to_bytes(keys + slot, PAGE_TOKENS, key, dim);
        scales_of(cache, values_in(cache, page, head))[slot] = quantize_to_bytes(to, 1, value, dim);
        return;
    }
    half quantized[MAX_HEAD_DIM];
    k->to_halves(quantized, key, dim);
    for (int i = 0; i < dim; i++) ((half *)keys)[i * PAGE_TOKENS + slot] = quantized[i];
    k->to_halves((half *)to, value, dim);
}

static void store_head(const void *job, int head, int thread) {
    (void)thread;
    const kernels *k = &((const cpu_job *)job)->cpu->k;
    const op_attend *op = ((const cpu_job *)job)->op;
    int dim = op->cache.head_dim;
    for (int row = 0; row < op->batch.n_rows; row++) {
        const batch_row *r = (const batch_row *)op->batch.rows + row;
        int page = batch_pages(&op->batch, (const batch_tree *)op->batch.trees + r->tree)[r->slot / PAGE_TOKENS];
        int index = row * op->cache.n_heads + head;
        norm_and_rope(k, op, row_in(op->k, index, dim), op->k_norm, row);
        store_slot(k, &op->cache, page, head, r->slot % PAGE_TOKENS, row_in(op->k, index, dim),
                   row_in(op->v, index, dim));
    }
}

static void move_head(const void *job, int head, int thread) {
    (void)thread;
    const op_move_slots *op = ((const cpu_job *)job)->op;
    const kv_layer *cache = &op->cache;
    const int32_t *moves = (const int32_t *)op->moves;
    for (int m = 0; m < moves[0]; m++) {
        int page = moves[1 + 2 * m] / PAGE_TOKENS, from = moves[1 + 2 * m] % PAGE_TOKENS, dim = cache->head_dim;
        int new_page = moves[2 + 2 * m] / PAGE_TOKENS, to = moves[2 + 2 * m] % PAGE_TOKENS;
        uint8_t *keys = keys_in(cache, page, head), *new_keys = keys_in(cache, new_page, head);
        memcpy(value_at(cache, new_page, head, to), value_at(cache, page, head, from),
               (size_t)dim * (size_t)element_bytes(cache));
        if (!cache->q8) {
            for (int i = 0; i < dim; i++)
                ((half *)new_keys)[i * PAGE_TOKENS + to] = ((half *)keys)[i * PAGE_TOKENS + from];
            continue;
        }
        for (int i = 0; i < dim; i++) new_keys[i * PAGE_TOKENS + to] = keys[i * PAGE_TOKENS + from];
        scales_of(cache, new_keys)[to] = scales_of(cache, keys)[from];
        scales_of(cache, values_in(cache, new_page, head))[to] = scales_of(cache, values_in(cache, page, head))[from];
    }
}

void cpu_move_slots(backend *b, const op_move_slots *op) { cpu_run(b, move_head, op, op->cache.n_heads); }

/* ---- One span for one tile of queries ---- */

/* Queries of one tree that read the same cache head. They are numbered row by row, then head by head. */
typedef struct {
    const kernels *k;
    const op_attend *op;
    const batch_tree *tree;
    int head, first, count, group;
    int first_position, first_span, end_span; /* that any of them sees */
    int end_page;
    int window_pages; /* so many are fetched at once while those before them are read; 0 for a single stream */
} query_tile;

/* A softmax in progress is, for each query, a row of floats: the weighted values, then these. */
enum { LARGEST, WEIGHT, EXTRAS = MAX_LANES };

typedef struct {
    float queries[TILE_QUERIES * MAX_HEAD_DIM];
    float scores[TILE_QUERIES][SCORE_STRIDE];       /* by position within the span */
    float draft_scores[TILE_QUERIES][SCORE_STRIDE]; /* by slot, from the start of the first page with a draft token */
    float partial[TILE_QUERIES * (MAX_HEAD_DIM + EXTRAS)], total[TILE_QUERIES * (MAX_HEAD_DIM + EXTRAS)];
} attention_scratch;
_Static_assert(sizeof(attention_scratch) <= THREAD_SCRATCH_BYTES, "scratch");

static int row_of(const query_tile *t, int query) { return t->tree->first_row + (t->first + query) / t->group; }

static const batch_row *horizon_of(const query_tile *t, int query) {
    return attend_horizon(t->op, t->tree, row_of(t, query));
}

static int first_seen(const query_tile *t, int query) { return attend_first_position(t->op, row_of(t, query)); }

/* The query's index among all heads of all rows. */
static int index_of(const query_tile *t, int query) {
    return row_of(t, query) * t->op->n_query_heads + t->head * t->group + (t->first + query) % t->group;
}

static void load_queries(const query_tile *t, attention_scratch *s) {
    int dim = t->op->cache.head_dim;
    for (int q = 0; q < t->count; q++) {
        float *query = s->queries + q * dim;
        memcpy(query, row_in(t->op->q, index_of(t, q), t->op->gated ? 2 * dim : dim), (size_t)dim * sizeof *query);
        norm_and_rope(t->k, t->op, query, t->op->q_norm, row_of(t, q));
        float scale = attend_scale(t->op, row_of(t, q));
        for (int i = 0; i < dim; i++) query[i] *= scale;
    }
}

/* Multiplies `count` entries of each query's row by the scales of their slots. */
static void apply_scales(const query_tile *t, float *restrict rows, const half *scales, int count) {
    float factors[PAGE_TOKENS];
    for (int i = 0; i < count; i++) factors[i] = half_to_float(scales[i]);
    for (int q = 0; q < t->count; q++, rows += SCORE_STRIDE)
        for (int i = 0; i < count; i++) rows[i] *= factors[i];
}

/* Pages are read one after another, and then again for the next head. This is the one so many later, or the last. */
static uint8_t *keys_later(const query_tile *t, int page, int later) {
    int first = t->first_position / PAGE_TOKENS, head = t->head;
    for (page += later; page >= t->end_page && head + 1 < t->op->cache.n_heads; head++) page -= t->end_page - first;
    return keys_in(&t->op->cache, batch_pages(&t->op->batch, t->tree)[MIN(page, t->end_page - 1)], head);
}

/* Multiplies by a page's keys or values, and fetches as many of them for later. */
static void multiply_page(const query_tile *t, half_matmul p, int page, bool values) {
    size_t size = head_bytes(&t->op->cache) / 2;
    int together = t->window_pages;
    p.bytes = t->op->cache.q8;
    p.rows = t->count;
    p.next_step = together ? 64 : 64 * PREFETCH_STREAMS;
    for (int stream = 0, turn = together ? page % together : 0; stream < PREFETCH_STREAMS; stream++) {
        int later = together ? together - turn + stream % together : 1;
        size_t from =
            together ? (size_t)(stream / together * together + turn) * size / PREFETCH_STREAMS : 64 * (size_t)stream;
        p.next[stream] = keys_later(t, page, later) + values * size + from;
    }
    t->k->matmul_halves(&p);
}

/* Scores the whole pages that hold slots first..end; `first` begins a page. Queries lie SCORE_STRIDE apart. */
static void score_slots(const query_tile *t, const float *queries, float *scores, int first, int end) {
    const kv_layer *cache = &t->op->cache;
    const int32_t *pages = batch_pages(&t->op->batch, t->tree);
    for (int slot = first; slot < end; slot += PAGE_TOKENS) {
        for (int q = 0; q < t->count; q++)
            memset(&scores[q * SCORE_STRIDE + slot - first], 0, PAGE_TOKENS * sizeof(float));
        multiply_page(t,
                      (half_matmul){.c = &scores[slot - first],
                                    .a = queries,
                                    .b = keys_in(cache, pages[slot / PAGE_TOKENS], t->head),
                                    .c_stride = SCORE_STRIDE,
                                    .a_stride = cache->head_dim,
                                    .depth = cache->head_dim,
                                    .width = PAGE_TOKENS},
                      slot / PAGE_TOKENS, false);
        if (cache->q8)
            apply_scales(t, &scores[slot - first], scales_of(cache, keys_in(cache, pages[slot / PAGE_TOKENS], t->head)),
                         PAGE_TOKENS);
    }
}

/* Adds the values of slots first..end in order. Cached values are finite, so a weight of zero changes no bit. */
static void add_values(const query_tile *t, float *partial, float *weights, int first, int end) {
    const kv_layer *cache = &t->op->cache;
    const int32_t *pages = batch_pages(&t->op->batch, t->tree);
    int dim = cache->head_dim;
    for (int slot = first; slot < end;) {
        int page = slot / PAGE_TOKENS, next = (page + 1) * PAGE_TOKENS;
        float *page_weights = &weights[slot - (first - first % PAGE_TOKENS)];
        if (cache->q8)
            apply_scales(t, page_weights, scales_of(cache, values_in(cache, pages[page], t->head)) + slot % PAGE_TOKENS,
                         MIN(next, end) - slot);
        multiply_page(t,
                      (half_matmul){.c = partial,
                                    .a = page_weights,
                                    .b = value_at(cache, pages[page], t->head, slot % PAGE_TOKENS),
                                    .c_stride = dim + EXTRAS,
                                    .a_stride = SCORE_STRIDE,
                                    .depth = MIN(next, end) - slot,
                                    .width = dim},
                      page, true);
        slot = next;
    }
}

/* Swaps the entries of a draft token's path between position order and slot order, within the span at `start`. */
static void move_path(const query_tile *t, int query, int start, float *by_position, float *by_slot, bool gather) {
    const batch_row *node = horizon_of(t, query);
    const uint8_t *path = batch_path(&t->op->batch, node);
    int committed = t->tree->n_committed;
    by_slot += committed % PAGE_TOKENS;
    for (int position = MAX(committed, start); position <= MIN(node->position, start + SPAN - 1); position++) {
        int draft = path[position - committed];
        if (gather) by_position[position - start] = by_slot[draft];
        else by_slot[draft] = by_position[position - start];
    }
}

static void attend_span(const query_tile *t, attention_scratch *s, int span, float *partial) {
    int dim = t->op->cache.head_dim, start = span * SPAN, committed = t->tree->n_committed;
    int slots_end = horizon_of(t, t->count - 1)->slot + 1, end = MIN(MIN(committed, slots_end), start + SPAN);
    bool drafts = slots_end > committed && start + SPAN > committed;
    int skipped = MAX(0, t->first_position - start) / PAGE_TOKENS * PAGE_TOKENS; /* before every window */
    score_slots(t, s->queries, s->scores[0] + skipped, start + skipped, end);
    if (drafts) score_slots(t, s->queries, s->draft_scores[0], committed - committed % PAGE_TOKENS, slots_end);
    memset(partial, 0, (size_t)(t->count * (dim + EXTRAS)) * sizeof *partial);
    for (int q = 0; q < t->count; q++) {
        float *scores = s->scores[q], *extras = partial + q * (dim + EXTRAS) + dim;
        int seen = MAX(0, MIN(horizon_of(t, q)->position + 1 - start, SPAN)), before = first_seen(t, q) - start;
        if (before >= seen) seen = 0;
        int padded = ROUND_UP(seen, MAX_LANES);
        if (drafts) move_path(t, q, start, scores, s->draft_scores[q], true);
        for (int i = 0; t->op->soft_cap > 0 && i < seen; i++)
            scores[i] = t->op->soft_cap * tanhf(scores[i] / t->op->soft_cap);
        for (int i = 0; i < MIN(before, seen); i++) scores[i] = -INFINITY;
        for (int i = seen; i < padded; i++) scores[i] = -INFINITY;
        for (int i = padded; i < end - start; i++) scores[i] = 0;
        extras[LARGEST] = -INFINITY;
        if (seen) extras[WEIGHT] = t->k->exponentiate(scores, padded, &extras[LARGEST]);
        if (!drafts) continue;
        memset(&s->draft_scores[q][committed % PAGE_TOKENS], 0, (size_t)(slots_end - committed) * sizeof(float));
        move_path(t, q, start, scores, s->draft_scores[q], false);
    }
    add_values(t, partial, s->scores[0] + skipped, start + skipped, end);
    /* Parents come before their children, so along any path slot order is position order. */
    if (drafts) add_values(t, partial, s->draft_scores[0], committed, slots_end);
}

static void merge_span(const query_tile *t, float *restrict total, const float *restrict partial) {
    int dim = t->op->cache.head_dim;
    for (int q = 0; q < t->count; q++, total += dim + EXTRAS, partial += dim + EXTRAS) {
        if (partial[dim + WEIGHT] == 0) continue; /* out of this query's sight */
        float largest = MAX(total[dim + LARGEST], partial[dim + LARGEST]);
        float old = expf(total[dim + LARGEST] - largest), new = expf(partial[dim + LARGEST] - largest);
        for (int i = 0; i < dim; i++) total[i] = total[i] * old + partial[i] * new;
        total[dim + WEIGHT] = total[dim + WEIGHT] * old + partial[dim + WEIGHT] * new;
        total[dim + LARGEST] = largest;
    }
}

static void store_outputs(const query_tile *t, const float *total) {
    int dim = t->op->cache.head_dim;
    for (int q = 0; q < t->count; q++, total += dim + EXTRAS) {
        float *out = row_in(t->op->out, index_of(t, q), dim), weight = total[dim + WEIGHT];
        if (t->op->sinks)
            weight += expf(floats_in(t->op->sinks)[index_of(t, q) % t->op->n_query_heads] - total[dim + LARGEST]);
        float factor = 1 / weight;
        for (int i = 0; i < dim; i++) out[i] = total[i] * factor;
        if (t->op->gated) t->k->sigmoid_multiply(out, row_in(t->op->q, index_of(t, q), 2 * dim) + dim, dim);
    }
}

/* ---- Sharing out the work ---- */

static int tiles_in(const op_attend *op, const batch_tree *tree) {
    return CEIL_DIV(tree->n_rows * (op->n_query_heads / op->cache.n_heads), TILE_QUERIES) * op->cache.n_heads;
}

/* As with weights, several streams fill the bus better, but only over a few windows. */
static int window_pages(const cpu *c, const kv_layer *cache, int n_pages) {
    uint64_t size = head_bytes(cache), window = c->prefetch_window;
    if (window == SINGLE_STREAM_WINDOW || size * (uint64_t)(n_pages * cache->n_heads) < 8 * window) return 0;
    return 4 * size <= window ? 4 : 2 * size <= window ? 2 : 1;
}

static query_tile tile_numbered(const cpu *c, const op_attend *op, int number) {
    query_tile t = {.k = &c->k, .op = op, .tree = (const batch_tree *)op->batch.trees};
    while (number >= tiles_in(op, t.tree)) number -= tiles_in(op, t.tree++);
    int per_head = tiles_in(op, t.tree) / op->cache.n_heads;
    t.group = op->n_query_heads / op->cache.n_heads;
    t.head = number / per_head;
    t.first = number % per_head * TILE_QUERIES;
    t.count = MIN(TILE_QUERIES, t.tree->n_rows * t.group - t.first);
    t.first_position = INT32_MAX;
    for (int q = 0; q < t.count; q++) {
        t.first_position = MIN(t.first_position, first_seen(&t, q));
        t.end_span = MAX(t.end_span, horizon_of(&t, q)->position / SPAN + 1);
    }
    t.first_span = t.first_position / SPAN;
    t.end_page = horizon_of(&t, t.count - 1)->slot / PAGE_TOKENS + 1;
    t.window_pages = window_pages(c, &op->cache, t.end_page - t.first_position / PAGE_TOKENS);
    return t;
}

/* With too few tiles to go round, threads share each tile's spans, and leave them in the shared scratch to merge. */
typedef struct {
    const op_attend *op;
    int parts;            /* of each tile; 1 if the spans are not shared */
    int spans, span_size; /* the most in any tile; floats for each */
} attention_plan;

static float *stored_span(const cpu *c, const attention_plan *plan, int tile, int span) {
    return (float *)c->shared_scratch + (size_t)(tile * plan->spans + span) * (size_t)plan->span_size;
}

static void attend_part(const void *job, int item, int thread) {
    const cpu *c = ((const cpu_job *)job)->cpu;
    const attention_plan *plan = ((const cpu_job *)job)->op;
    int tile = item / plan->parts, part = item % plan->parts;
    query_tile t = tile_numbered(c, plan->op, tile);
    attention_scratch *s = cpu_scratch(c, thread);
    load_queries(&t, s);
    int n = t.end_span - t.first_span;
    for (int i = n * part / plan->parts; i < n * (part + 1) / plan->parts; i++)
        attend_span(&t, s, t.first_span + i, stored_span(c, plan, tile, t.first_span + i));
}

static void attend_tile(const void *job, int tile, int thread) {
    const cpu *c = ((const cpu_job *)job)->cpu;
    const attention_plan *plan = ((const cpu_job *)job)->op;
    query_tile t = tile_numbered(c, plan->op, tile);
    attention_scratch *s = cpu_scratch(c, thread);
    bool stored = plan->parts > 1;
    float *total = stored ? stored_span(c, plan, tile, t.first_span) : s->total;
    if (!stored) {
        load_queries(&t, s);
        attend_span(&t, s, t.first_span, total);
    }
    for (int span = t.first_span + 1; span < t.end_span; span++) {
        if (!stored) attend_span(&t, s, span, s->partial);
        merge_span(&t, total, stored ? stored_span(c, plan, tile, span) : s->partial);
    }
    store_outputs(&t, total);
}

void cpu_attend(backend *b, const op_attend *op) {
    if (op->k) cpu_run(b, store_head, op, op->cache.n_heads);
    if (!op->q) return;
    attention_plan plan = {.op = op, .parts = 1};
    int tiles = 0, wanted = b->threads > 1 ? 4 * b->threads : 1;
    for (int i = 0; i < op->batch.n_trees; i++) {
        const batch_tree *tree = (const batch_tree *)op->batch.trees + i;
        int queries = MIN(TILE_QUERIES, tree->n_rows * (op->n_query_heads / op->cache.n_heads));
        tiles += tiles_in(op, tree);
        plan.spans = MAX(plan.spans, CEIL_DIV(tree->n_committed + tree->n_drafts, SPAN));
        plan.span_size = MAX(plan.span_size, queries * (op->cache.head_dim + EXTRAS));
    }
    if (tiles && (size_t)tiles * (size_t)plan.spans * (size_t)plan.span_size * sizeof(float) <= SHARED_SCRATCH_BYTES)
        plan.parts = MIN(plan.spans, CEIL_DIV(wanted, tiles));

    if (plan.parts > 1) cpu_run(b, attend_part, &plan, tiles * plan.parts);
    cpu_run(b, attend_tile, &plan, tiles);
}
