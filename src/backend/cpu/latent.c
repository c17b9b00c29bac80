/* DeepSeek V4's attention itself. The rows that a token sees are listed in one order, pooled ones first, and go through
 * a running softmax PANEL_ROWS at a time. */
#include "backend/cpu/latent.h"

enum { MOST_HEADS = 64, FEWEST_HEADS = 6, SCORE_STRIDE = PANEL_ROWS + MAX_LANES };

typedef struct {
    const op_latent_attend *op;
    int heads, tiles; /* in one task, and tasks for each row */
} head_plan;

typedef struct {
    half rows[PANEL_ROWS * MAX_LATENT_DIM];
    float queries[MOST_HEADS * MAX_LATENT_DIM], sums[MOST_HEADS * (MAX_LATENT_DIM + MAX_LANES)];
    panel_sums scores[MOST_HEADS];
    float weights[MOST_HEADS][SCORE_STRIDE];
    float largest[MOST_HEADS], total[MOST_HEADS];
} head_scratch;
_Static_assert(sizeof(head_scratch) <= THREAD_SCRATCH_BYTES, "scratch");

/* The padding spreads heads over cache sets. */
static float *sums_of(head_scratch *s, int head, int dim) { return s->sums + head * (dim + MAX_LANES); }

/* Each softmax starts with its sink, which has weight but no value. */
static void begin_heads(const kernels *k, const op_latent_attend *op, head_scratch *s, const lineage *v, int row,
                        int first, int heads) {
    const latent_layer *l = &op->pass.layer;
    int dim = l->head_dim;
    float scale[MAX_LATENT_DIM];
    for (int i = 0; i < dim; i++) scale[i] = 1 / sqrtf((float)dim);
    for (int h = 0; h < heads; h++) {
        k->normalize(s->queries + h * dim, row_in(op->q, row * l->n_heads + first + h, dim), scale, dim, l->epsilon);
        latent_rope(s->queries + h * dim, dim, v->own->angles, 1);
        memset(sums_of(s, h, dim), 0, sizeof(float) * (size_t)dim);
        s->largest[h] = floats_in(l->sinks)[first + h];
        s->total[h] = 1;
    }
}

static void add_rows(const kernels *k, head_scratch *s, int count, int heads, int dim) {
    k->matmul_floats(
        s->scores,
        &(float_panel){
            .type = WEIGHT_F16, .rows = count, .cols = dim, .data = (const uint8_t *)s->rows, .block_scales = NULL},
        s->queries, heads);
    for (int h = 0; h < heads; h++) {
        /* The largest score so far goes in as one more, and comes out as the factor for the sums so far. */
        float *weights = s->weights[h], *sums = sums_of(s, h, dim);
        memcpy(weights, s->scores[h], sizeof(panel_sums));
        for (int i = count; i < SCORE_STRIDE; i++) weights[i] = -INFINITY;
        weights[PANEL_ROWS] = s->largest[h];
        float sum = k->exponentiate(weights, SCORE_STRIDE, &s->largest[h]), old = weights[PANEL_ROWS];
        s->total[h] = (s->total[h] - 1) * old + sum;
        if (old != 1)
            for (int i = 0; i < dim; i++) sums[i] *= old;
    }
    k->matmul_halves(&(half_matmul){.c = s->sums,
                                    .a = *s->weights,
                                    .b = s->rows,
                                    .c_stride = dim + MAX_LANES,
                                    .a_stride = SCORE_STRIDE,
                                    .rows = heads,
                                    .depth = count,
                                    .width = dim,
                                    .bytes = false});
}

static void attend_heads(const void *job, int item, int thread) {
    const cpu *c = ((const cpu_job *)job)->cpu;
    const head_plan *plan = ((const cpu_job *)job)->op;
    const op_latent_attend *op = plan->op;
    const latent_layer *l = &op->pass.layer;
    int row = item / plan->tiles, first = item % plan->tiles * plan->heads, dim = l->head_dim;
    int heads = MIN(plan->heads, l->n_heads - first);
    head_scratch *s = cpu_scratch(c, thread);
    lineage v = lineage_of(&op->pass, row);
    begin_heads(&c->k, op, s, &v, row, first, heads);

    const int32_t *chosen = must_choose(l, v.position) ? chosen_groups(&op->pass, row) : NULL;
    lineage far = op->see_ahead ? lineage_of(&op->pass, v.tree->first_row + v.tree->n_rows - 1) : v;
    int n_pooled = chosen ? l->index_top : groups_seen(l, v.position),
        n = n_pooled + MIN(l->window, v.position + 1) + far.position - v.position;
    for (int i = 0; i < n; i++) {
        const half *seen =
            i < n_pooled ? lineage_pooled_row(&v, chosen ? chosen[i] : i) : lineage_row(&far, far.position + 1 - n + i);
        memcpy(s->rows + i % PANEL_ROWS * dim, seen, sizeof *seen * (size_t)dim);
        if ((i + 1) % PANEL_ROWS == 0 || i + 1 == n) add_rows(&c->k, s, i % PANEL_ROWS + 1, heads, dim);
    }

    for (int h = 0, each = l->n_heads / op->n_groups; h < heads; h++) {
        float *out =
            row_in(op->out, ((first + h) / each * op->pass.batch.n_rows + row) * each + (first + h) % each, dim);
        const float *sums = sums_of(s, h, dim), factor = 1 / s->total[h];
        for (int i = 0; i < dim; i++) out[i] = sums[i] * factor;
        latent_rope(out, dim, v.own->angles, -1);
    }
}

void cpu_latent_attend(backend *b, const op_latent_attend *op) {
    int n_rows = op->pass.batch.n_rows, n_heads = op->pass.layer.n_heads;
    int share = CEIL_DIV(n_heads, CEIL_DIV(b->threads, n_rows));
    head_plan plan = {.op = op, .heads = MIN(MAX(share, FEWEST_HEADS), MOST_HEADS)};
    plan.tiles = CEIL_DIV(n_heads, plan.heads);
    if (op->q) cpu_run(b, attend_heads, &plan, n_rows * plan.tiles);
    latent_keep_committing_nodes(b, &op->pass);
}
