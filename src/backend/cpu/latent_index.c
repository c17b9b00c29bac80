/* DeepSeek V4's indexer: it scores every pooled row that a token sees, and chooses the best for attention. */
#include "backend/cpu/latent.h"

enum { STRETCH_PAGES = 16 }; /* that one task scores */
_Static_assert(PAGE_KEYS % MAX_LANES == 0, "a page of keys is whole vectors");

/* As many rows as the scratch has room to score at once. */
typedef struct {
    const op_latent *op;
    int first_row, stride, stretches;
} scoring;

static int position_of(const op_latent *op, int row) { return ((const batch_row *)op->batch.rows)[row].position; }

static float *queries_of(const op_latent *op, int row) {
    return row_in(op->index_queries.out[0], row, op->layer.index_heads * INDEX_DIM);
}

static float *scores_of(const cpu *c, const scoring *s, int row) {
    return ((latent_work *)c->shared_scratch)->scores + (row - s->first_row) * s->stride;
}

static void finish_queries(const void *job, int row, int thread) {
    (void)thread;
    const op_latent *op = ((const cpu_job *)job)->op;
    lineage v;
    lineage_init(&v, ((const cpu_job *)job)->cpu, op, row);
    for (int head = 0; head < op->layer.index_heads; head++) {
        float *query = queries_of(op, row) + head * INDEX_DIM;
        latent_turn(query, INDEX_DIM, v.own->angles, 1);
        latent_round_index(&op->layer, query);
    }
}

static void score_stretch(const void *job, int item, int thread) {
    const cpu *c = ((const cpu_job *)job)->cpu;
    const scoring *s = ((const cpu_job *)job)->op;
    int row = s->first_row + item / s->stretches, first = item % s->stretches * STRETCH_PAGES;
    const latent_layer *l = &s->op->layer;
    lineage v;
    lineage_init(&v, c, s->op, row);
    if (!must_choose(l, v.position)) return;
    const float *weights = row_in(s->op->index_weights, row, l->index_heads);
    float(*dots)[PAGE_KEYS] = cpu_scratch(c, thread);
    int end = MIN(first + STRETCH_PAGES, CEIL_DIV(groups_seen(l, v.position), PAGE_KEYS));
    for (int page = first; page < end; page++) {
        half spare[INDEX_DIM * PAGE_KEYS];
        const half *keys = lineage_keys(&v, page, spare);
        memset(dots, 0, sizeof *dots * (size_t)l->index_heads);
        c->k.multiply_halves(&(half_product){*dots, queries_of(s->op, row), keys, PAGE_KEYS, INDEX_DIM, l->index_heads,
                                             INDEX_DIM, PAGE_KEYS, keys, false});
        float scores[PAGE_KEYS] = {0};
        for (int head = 0; head < l->index_heads; head++)
            for (int i = 0; i < PAGE_KEYS; i++)
                scores[i] += weights[head] * ((dots[head][i] + fabsf(dots[head][i])) / 2);
        memcpy(scores_of(c, s, row) + page * PAGE_KEYS, scores, sizeof scores);
    }
}

/* A whole number that sorts as the float does. */
static uint32_t rank_of(float score) {
    uint32_t bits = float_bits(score);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

/* Finds the lowest score that is chosen, a byte at a time. Of the scores that equal it, the earlier win. */
static void choose_row(const void *job, int item, int thread) {
    (void)thread;
    const cpu *c = ((const cpu_job *)job)->cpu;
    const scoring *s = ((const cpu_job *)job)->op;
    int row = s->first_row + item, position = position_of(s->op, row);
    const latent_layer *l = &s->op->layer;
    if (!must_choose(l, position)) return;
    const float *scores = scores_of(c, s, row);
    int n = groups_seen(l, position), ties = l->index_top;
    uint32_t lowest = 0, known = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        int counts[256] = {0}, byte = 255;
        for (int i = 0; i < n; i++) counts[rank_of(scores[i]) >> shift & 255] += (rank_of(scores[i]) & known) == lowest;
        while (counts[byte] < ties) ties -= counts[byte--];
        lowest |= (uint32_t)byte << shift, known |= 255u << shift;
    }
    int32_t *chosen = ((latent_work *)c->shared_scratch)->chosen[row];
    for (int i = 0; i < n; i++)
        if (rank_of(scores[i]) > lowest || (rank_of(scores[i]) == lowest && ties-- > 0)) *chosen++ = i;
}

void latent_choose_groups(backend *b, const op_latent *op) {
    int n_rows = op->batch.n_rows, furthest = 0;
    for (int row = 0; row < n_rows; row++) furthest = MAX(furthest, position_of(op, row));
    if (!must_choose(&op->layer, furthest)) return;
    cpu_multiply(b, &op->index_queries);
    cpu_run(b, finish_queries, op, n_rows);
    int pages = CEIL_DIV(groups_seen(&op->layer, furthest), PAGE_KEYS);
    scoring s = {op, 0, pages * PAGE_KEYS, CEIL_DIV(pages, STRETCH_PAGES)};
    for (int count; s.first_row < n_rows; s.first_row += count) {
        count = MIN(n_rows - s.first_row, MAX_LATENT_CONTEXT / INDEXED_RATIO / MAX(s.stride, 1));
        cpu_run(b, score_stretch, &s, count * s.stretches);
        cpu_run(b, choose_row, &s, count);
    }
}
