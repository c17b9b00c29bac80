/* A mixture of experts. Rows are sorted by expert, so that each expert is one small dense matmul. */
#include "backend/cpu/panels.h"

#include "backend/expert_cache.h"
#include "os/system.h"

/* The rows that chose one expert. */
typedef struct {
    expert *weights;
    activations in, hidden;
    buffer *out;
    int end_panel; /* of its gate, counted over the wave */
} expert_group;

typedef struct {
    int expert, place; /* the second is the row's index within that expert's group */
    float weight;
} choice;

typedef struct {
    const op_experts *op;
    int n_choices, n_groups; /* choices for each row */
    choice choices[CPU_PASS_ROWS * MAX_CHOICES];
    int group_of[MAX_EXPERTS + 1];
    expert_group groups[MAX_EXPERTS + 1];
    expert_request requests[MAX_EXPERTS]; /* for each group but the shared expert's */
    int wave_size;
    expert_group *wave[MAX_EXPERTS + 1]; /* those that are computed together */
} routing;
_Static_assert(sizeof(routing) <= SHARED_SCRATCH_BYTES, "scratch");

static routing *routing_of(const void *job) { return ((const cpu_job *)job)->cpu->shared_scratch; }
static const kernels *kernels_of(const void *job) { return &((const cpu_job *)job)->cpu->k; }
static const expert_group *group_of(const routing *r, const choice *c) { return &r->groups[r->group_of[c->expert]]; }

static buffer *carve(buffer **work, uint64_t size) {
    buffer *piece = *work;
    *work = buffer_at(piece, size);
    return piece;
}

static activations carve_activations(buffer **work, int n_rows, int cols, bool quantized) {
    activations a = {.n_rows = n_rows, .cols = cols, .floats = carve(work, float_bytes(n_rows, cols))};
    if (quantized)
        a.quantized =
            carve(work, sizeof(input_group) * (uint64_t)(ROUND_UP(n_rows, TILE_TOKENS) * CEIL_DIV(cols, GROUP_COLS)));
    return a;
}

static void form_groups(routing *r) {
    const op_experts *op = r->op;
    int counts[MAX_EXPERTS + 1] = {0};
    for (choice *c = r->choices; c < r->choices + op->in.n_rows * r->n_choices; c++) c->place = counts[c->expert]++;
    buffer *work = op->work;
    r->n_groups = 0;
    for (int e = 0; e <= op->n_experts; e++) {
        if (!counts[e]) continue;
        expert *w = (expert *)op->experts + e;
        expert_group *g = &r->groups[r->group_of[e] = r->n_groups++];
        g->weights = w;
        g->in = carve_activations(&work, counts[e], op->in.cols, op->in.quantized);
        g->hidden = carve_activations(&work, counts[e], w->gate.rows, !weight_is_float(w->down.type));
        g->out = g->in.floats; /* free by then */
    }
}

static void gather_row(const void *job, int row, int thread) {
    (void)thread;
    const routing *r = routing_of(job);
    const activations *in = &r->op->in;
    for (const choice *c = r->choices + row * r->n_choices, *end = c + r->n_choices; c < end; c++) {
        const expert_group *g = group_of(r, c);
        if (weight_is_float(g->weights->gate.type) || weight_is_float(g->weights->up.type))
            memcpy(row_in(g->in.floats, c->place, in->cols), row_in(in->floats, row, in->cols),
                   sizeof(float) * (size_t)in->cols);
        if (!in->quantized) continue;
        input_group *to = groups_of(&g->in, c->place), *from = groups_of(in, row);
        for (int i = 0; i < CEIL_DIV(in->cols, GROUP_COLS); i++) to[i * TILE_TOKENS] = from[i * TILE_TOKENS];
    }
}

static void gate_panel(const void *job, int panel, int thread) {
    const routing *r = routing_of(job);
    expert_group *const *next = r->wave;
    while (panel >= (*next)->end_panel) next++;
    const expert_group *g = *next;
    const cpu *c = ((const cpu_job *)job)->cpu;
    panel_gated(c, cpu_scratch(c, thread),
                &(op_gated){.in = g->in,
                            .gate = g->weights->gate,
                            .up = g->weights->up,
                            .activation = r->op->activation,
                            .out = g->hidden.floats},
                panel - g->end_panel + panel_count(&g->weights->gate));
}

static void quantize_group_inputs(const void *job, int group, int thread) {
    (void)thread;
    const expert_group *g = routing_of(job)->wave[group];
    const activations *hidden = &g->hidden;
    if (g->weights->squares) cpu_sum_squares(NULL, &(op_sum_squares){.in = *hidden, .sums = g->weights->squares});
    for (int row = 0; hidden->quantized && row < hidden->n_rows; row++)
        quantize_token(kernels_of(job), hidden, row, row_in(hidden->floats, row, hidden->cols),
                       floats_in(g->weights->channel_scales));
}

static void down_panel(const void *job, int item, int thread) {
    const routing *r = routing_of(job);
    int panels = CEIL_DIV(r->op->in.cols, PANEL_ROWS);
    const expert_group *g = r->wave[item / panels];
    panel_sums *sums = cpu_scratch(((const cpu_job *)job)->cpu, thread);
    panel_matmul(((const cpu_job *)job)->cpu, sums, &g->weights->down, item % panels, &g->hidden, 0, g->hidden.n_rows);
    panel_store(g->out, &g->weights->down, item % panels, sums, g->hidden.n_rows, false);
}

static void combine_row(const void *job, int row, int thread) {
    (void)thread;
    const routing *r = routing_of(job);
    int cols = r->op->in.cols;
    float *restrict out = row_in(r->op->out, row, cols);
    for (const choice *c = r->choices + row * r->n_choices, *end = c + r->n_choices; c < end; c++) {
        const float *result = row_in(group_of(r, c)->out, c->place, cols);
        for (int i = 0; i < cols; i++) out[i] += c->weight * result[i];
    }
}

static void run_wave(backend *b, routing *r) {
    int panels = 0;
    for (int i = 0; i < r->wave_size; i++) r->wave[i]->end_panel = panels += panel_count(&r->wave[i]->weights->gate);
    cpu_run(b, gate_panel, r->op, panels);
    cpu_run(b, quantize_group_inputs, r->op, r->wave_size);
    cpu_run(b, down_panel, r->op, r->wave_size * CEIL_DIV(r->op->in.cols, PANEL_ROWS));
    r->wave_size = 0;
}

enum { TOUCHED = -1 }; /* the place of an expert that is used where it was mapped */

static void touch_expert(const void *job, int item, int thread) {
    (void)thread;
    expert *e = routing_of(job)->wave[item]->weights;
    const matrix *all[] = {&e->gate, &e->up, &e->down};
    for (size_t i = 0; i < COUNT_OF(all); i++) system_touch_mapped(all[i]->data, matrix_bytes(all[i]));
    e->place = TOUCHED;
}

static void run_in_place(backend *b, routing *r) {
    for (int i = 0; i < r->n_groups; i++)
        if (r->groups[i].weights->place != TOUCHED) r->wave[r->wave_size++] = &r->groups[i];
    cpu_run(b, touch_expert, r->op, r->wave_size);
    for (r->wave_size = 0; r->wave_size < r->n_groups; r->wave_size++) r->wave[r->wave_size] = &r->groups[r->wave_size];
    run_wave(b, r);
}

/* Computes whichever experts are in memory while the others are read. */
static void run_from_cache(backend *b, routing *r) {
    int n_routed = r->n_groups - (r->n_choices - r->op->n_chosen);
    for (int i = 0; i < n_routed; i++) r->requests[i] = (expert_request){.stored = r->groups[i].weights};
    if (n_routed < r->n_groups) r->wave[r->wave_size++] = &r->groups[n_routed];
    while (expert_cache_advance(r->op->cache, r->requests, n_routed, !r->wave_size)) {
        for (int i = 0; i < n_routed; i++) {
            if (r->requests[i].progress != READY) continue;
            r->groups[i].weights = &r->requests[i].loaded;
            r->wave[r->wave_size++] = &r->groups[i];
        }
        run_wave(b, r);
    }
}

void cpu_experts(backend *b, const op_experts *op) {
    routing *r = ((cpu *)b)->shared_scratch;
    r->op = op;
    r->n_choices = op->n_chosen + op->shared;
    for (int row = 0; row < op->in.n_rows; row++) {
        const expert_choice *chosen = (const expert_choice *)op->choices + row * op->choice_stride;
        for (int i = 0; i < r->n_choices; i++)
            r->choices[row * r->n_choices + i] = (choice){.expert = chosen[i].expert, .weight = chosen[i].weight};
    }
    form_groups(r);
    cpu_run(b, gather_row, op, op->in.n_rows);
    r->wave_size = 0;
    (op->cache ? run_from_cache : run_in_place)(b, r);
    cpu_run(b, combine_row, op, op->in.n_rows);
}
