/* DeepSeek V4's indexer: it scores every pooled row that a token sees, and chooses the best for attention. */
#include "backend/cpu/latent.h"

enum { STRETCH_PAGES = 16 }; /* that one task scores */
enum { MOST_SCORES = MAX_LATENT_CONTEXT / INDEXED_RATIO };
_Static_assert(sizeof(float) * MOST_SCORES <= SHARED_SCRATCH_BYTES, "scratch");
_Static_assert(PAGE_KEYS % MAX_LANES == 0, "a page of keys is whole vectors");

/* As many rows as the scratch has room to score at once. */
typedef struct {
    const op_latent_index *op;
    int first_row, stride, stretches;
} scoring;

static int position_of(const op_latent_index *op, int row) {
    return ((const batch_row *)op->pass.batch.rows)[row].position;
}

static float *queries_of(const op_latent_index *op, int row) {
    return row_in(op->queries, row, op->pass.layer.index_heads * INDEX_DIM);
}

static float *scores_of(const cpu *c, const scoring *s, int row) {
    return (float *)c->shared_scratch + (row - s->first_row) * s->stride;
}

static void finish_queries(const void *job, int row, int thread) {
    (void)thread;
    const op_latent_index *op = ((const cpu_job *)job)->op;
    lineage v = lineage_of(&op->pass, row);
    for (int head = 0; head < op->pass.layer.index_heads; head++) {
        float *query = queries_of(op, row) + head * INDEX_DIM;
        latent_rope(query, INDEX_DIM, v.own->angles, 1);
        latent_quantize_index(&op->pass.layer, query);
    }
}

static void score_stretch(const void *job, int item, int thread) {
    const cpu *c = ((const cpu_job *)job)->cpu;
    const scoring *s = ((const cpu_job *)job)->op;
    int row = s->first_row + item / s->stretches, first = item % s->stretches * STRETCH_PAGES;
    const latent_layer *l = &s->op->pass.layer;
    lineage v = lineage_of(&s->op->pass, row);
    if (!must_choose(l, v.position)) return;
    const float *weights = row_in(s->op->weights, row, l->index_heads);
    float(*dots)[PAGE_KEYS] = cpu_scratch(c, thread);
    int end = MIN(first + STRETCH_PAGES, CEIL_DIV(groups_seen(l, v.position), PAGE_KEYS));
    for (int page = first; page < end; page++) {
        half spare[INDEX_DIM * PAGE_KEYS];
        const half *keys = lineage_keys(&v, page, spare);
        memset(dots, 0, sizeof *dots * (size_t)l->index_heads);
        c->k.matmul_halves(&(half_matmul){.c = *dots,
                                          .a = queries_of(s->op, row),
                                          .b = keys,
                                          .c_stride = PAGE_KEYS,
                                          .a_stride = INDEX_DIM,
                                          .rows = l->index_heads,
                                          .depth = INDEX_DIM,
                                          .width = PAGE_KEYS,
                                          .bytes = false});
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
    const latent_layer *l = &s->op->pass.layer;
    if (!must_choose(l, position)) return;
    const float *scores = scores_of(c, s, row);
    int n = groups_seen(l, position), ties = l->index_top;
    uint32_t lowest = 0, known = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        int counts[256] = {0}, byte = 255;
        for (int i = 0; i < n; i++) counts[rank_of(scores[i]) >> shift & 255] += (rank_of(scores[i]) & known) == lowest;
        while (counts[byte] < ties) ties -= counts[byte--];
        lowest |= (uint32_t)byte << shift;
        known |= 255u << shift;
    }
    int32_t *chosen = chosen_groups(&s->op->pass, row);
    for (int i = 0; i < n; i++)
        if (rank_of(scores[i]) > lowest || (rank_of(scores[i]) == lowest && ties-- > 0)) *chosen++ = i;
}

void cpu_latent_index(backend *b, const op_latent_index *op) {
    int n_rows = op->pass.batch.n_rows, furthest = 0;
    for (int row = 0; row < n_rows; row++) furthest = MAX(furthest, position_of(op, row));
    cpu_run(b, finish_queries, op, n_rows);
    int pages = CEIL_DIV(groups_seen(&op->pass.layer, furthest), PAGE_KEYS);
    scoring s = {.op = op, .stride = pages * PAGE_KEYS, .stretches = CEIL_DIV(pages, STRETCH_PAGES)};
    for (int count; s.first_row < n_rows; s.first_row += count) {
        count = MIN(n_rows - s.first_row, MOST_SCORES / MAX(s.stride, 1));
        cpu_run(b, score_stretch, &s, count * s.stretches);
        cpu_run(b, choose_row, &s, count);
    }
}
