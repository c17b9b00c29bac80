/* Gated DeltaNet over token trees.
 *
 * A task is one value head of one tree. The head's state is cut into strips of value dims, which evolve independently
 * and fit the first cache. Sure nodes update a strip in place. Guesses are walked depth first from it into a few spare
 * strips, with the same kernel, so the committed state is only read and nothing is rolled back. A commit takes the
 * accepted guesses' saved inputs through the code of sure nodes. */
#include "backend/cpu/cpu.h"

enum {
    HISTORY = CONV_TAPS - 1,
    CHAIN_NODES = 32, /* sure nodes at a time */
    SPARE_STRIPS = 9, /* enough for MAX_GUESSES, since a node's largest subtree reuses its strip */
    STRIP_FLOATS = MAX_DELTA_DIM * DELTA_STRIP,
    COMMITTED = -1,
};

/* One token's inputs to one head, before the convolution. */
typedef struct {
    const float *parts[3]; /* q, k, v */
    float beta, step;
    int row; /* of the pass, or -1 if no output is wanted */
} token_input;

typedef struct {
    _Alignas(64) float parts[3][MAX_DELTA_DIM];
    float out[MAX_DELTA_DIM];
    float decay, beta;
} node;

typedef struct {
    int node, from, to; /* strips: a spare one, or COMMITTED */
} walk_step;

typedef struct {
    float spare[SPARE_STRIPS][STRIP_FLOATS];
    float q_scale[MAX_DELTA_DIM], k_scale[MAX_DELTA_DIM];
    node nodes[MAX_GUESSES];
    token_input inputs[HISTORY + MAX_PASS_ROWS]; /* the committed history, then the nodes */
    walk_step steps[MAX_GUESSES];
} delta_scratch;
_Static_assert(sizeof(delta_scratch) <= THREAD_SCRATCH_BYTES && MAX_GUESSES < 1 << (SPARE_STRIPS - 1), "scratch");

typedef struct {
    const kernels *k;
    const delta_layer *layer;
    const op_delta *op; /* NULL in a commit */
    delta_scratch *s;
    int head, dims[3], channels[3], n_channels; /* where q, k and v begin among a token's channels */
    float *state, *history;
} head_task;

/* ---- A token's inputs, kept as q, k, v, beta, step ---- */

static token_input kept_input(const head_task *t, const float *kept, int row) {
    const float *v = kept + 2 * t->dims[0], *gates = v + t->dims[2];
    return (token_input){{kept, kept + t->dims[0], v}, gates[0], gates[1], row};
}

static void keep_input(const head_task *t, float *kept, const token_input *in) {
    for (int part = 0; part < 3; kept += t->dims[part++])
        memcpy(kept, in->parts[part], sizeof(float) * (size_t)t->dims[part]);
    kept[0] = in->beta, kept[1] = in->step;
}

static float *kept_guess(const head_task *t, int guess) {
    return floats_in(t->layer->guesses) +
           (size_t)(guess * t->layer->n_value_heads + t->head) * delta_token_floats(t->layer);
}

static token_input row_input(const head_task *t, int row) {
    const float *x = row_in(t->op->channels, row, t->n_channels);
    int gate = row * t->layer->n_value_heads + t->head;
    return (token_input){{x + t->channels[0], x + t->channels[1], x + t->channels[2]},
                         floats_in(t->op->beta)[gate],
                         floats_in(t->op->step)[gate],
                         row};
}

static void load_history(const head_task *t) {
    for (size_t i = 0; i < HISTORY; i++)
        t->s->inputs[i] = kept_input(t, t->history + i * delta_token_floats(t->layer), -1);
}

static head_task task_for(const cpu *c, const delta_layer *d, int page, int head, int thread) {
    int keys = d->n_key_heads * d->key_dim;
    int key_head = d->tiled_heads ? head % d->n_key_heads : head / (d->n_value_heads / d->n_key_heads);
    uint64_t offset =
        (uint64_t)page * d->state_stride + delta_state_bytes(d) / (uint64_t)d->n_value_heads * (uint64_t)head;
    head_task t = {.k = &c->k,
                   .layer = d,
                   .s = cpu_scratch(c, thread),
                   .head = head,
                   .dims = {d->key_dim, d->key_dim, d->value_dim},
                   .channels = {key_head * d->key_dim, keys + key_head * d->key_dim, 2 * keys + head * d->value_dim},
                   .n_channels = 2 * keys + d->n_value_heads * d->value_dim,
                   .state = floats_in(buffer_at(d->first_state, offset))};
    t.history = t.state + d->key_dim * d->value_dim;
    /* These turn an RMS norm into unit length, and scale q by 1 / sqrt(dim) besides. */
    float unit = 1 / sqrtf((float)d->key_dim);
    for (int i = 0; i < d->key_dim; i++) t.s->k_scale[i] = unit, t.s->q_scale[i] = unit * unit;
    return t;
}

/* ---- Nodes ---- */

/* `taps` are the node's three forebears, oldest first, and then itself. */
static void prepare_node(const head_task *t, node *n, const token_input *const taps[CONV_TAPS]) {
    const delta_layer *d = t->layer;
    for (int part = 0; part < 3; part++) {
        const float *x[CONV_TAPS];
        for (int tap = 0; tap < CONV_TAPS; tap++) x[tap] = taps[tap]->parts[part];
        t->k->convolve(n->parts[part], x, floats_in(d->conv) + t->channels[part], t->n_channels, t->dims[part]);
    }
    float epsilon = 1e-6f / (float)d->key_dim, step = taps[HISTORY]->step + floats_in(d->step_bias)[t->head];
    t->k->normalize(n->parts[0], n->parts[0], t->s->q_scale, d->key_dim, epsilon);
    t->k->normalize(n->parts[1], n->parts[1], t->s->k_scale, d->key_dim, epsilon);
    float log_decay = floats_in(d->decay)[t->head] * (step > 20 ? step : log1pf(expf(step)));
    n->decay = log_decay < -40 ? 0 : expf(log_decay); /* rather than a state of subnormals, which are slow */
    n->beta = 1 / (1 + expf(-taps[HISTORY]->beta));
}

static void walk(const head_task *t, int n_steps) {
    int key_dim = t->layer->key_dim, size = key_dim * DELTA_STRIP;
    for (int dim = 0; dim < t->layer->value_dim; dim += DELTA_STRIP) {
        float *committed = t->state + dim * key_dim;
        for (int i = 0; i < size; i += 16) prefetch(committed + i, sizeof(float) * (size_t)size);
        for (const walk_step *step = t->s->steps; step < t->s->steps + n_steps; step++) {
            node *n = &t->s->nodes[step->node];
            t->k->delta_rule(&(delta_step){step->from == COMMITTED ? committed : t->s->spare[step->from],
                                           step->to == COMMITTED ? committed : t->s->spare[step->to], n->out + dim,
                                           n->parts[0], n->parts[1], n->parts[2] + dim, n->decay, n->beta, key_dim});
        }
    }
}

static void store_output(const head_task *t, node *n, int row) {
    if (!t->op || row < 0) return;
    int dim = t->layer->value_dim, index = row * t->layer->n_value_heads + t->head;
    float *out = memcpy(row_in(t->op->out, index, dim), row_in(t->op->z, index, dim), sizeof(float) * (size_t)dim);
    t->k->normalize(n->out, n->out, floats_in(t->op->norm), dim, t->op->epsilon);
    t->k->silu_multiply(out, n->out, dim);
}

/* Commits the `count` inputs that follow the history. */
static void run_chain(const head_task *t, int count) {
    delta_scratch *s = t->s;
    load_history(t);
    for (int first = 0; first < count; first += CHAIN_NODES) {
        int n = MIN(CHAIN_NODES, count - first);
        const token_input *in = s->inputs + first;
        for (int i = 0; i < n; i++) {
            prepare_node(t, &s->nodes[i], (const token_input *[]){in + i, in + i + 1, in + i + 2, in + i + 3});
            s->steps[i] = (walk_step){i, COMMITTED, COMMITTED};
        }
        walk(t, n);
        for (int i = 0; i < n; i++) store_output(t, &s->nodes[i], in[HISTORY + i].row);
    }
    for (size_t i = 0; count && i < HISTORY; i++)
        keep_input(t, t->history + i * delta_token_floats(t->layer), &s->inputs[(size_t)count + i]);
}

/* ---- Guesses ---- */

/* Indexed by guess + 1, so that entry 0 is the last committed token. A link of 0 means none. */
typedef struct {
    int16_t size, first_child, next_sibling, largest_child;
} family_links;

/* Schedules everything below `parent`, whose state is in strip `from`, using the strips from `spare` on. */
static walk_step *schedule(walk_step *step, const family_links *links, int parent, int from, int spare) {
    for (; links[parent].largest_child; parent = links[parent].largest_child, from = spare) {
        int other = spare + (from == spare); /* the parent's state must outlast its smaller subtrees */
        for (int child = links[parent].first_child; child; child = links[child].next_sibling) {
            if (child == links[parent].largest_child) continue;
            *step++ = (walk_step){child - 1, from, other};
            step = schedule(step, links, child, other, other);
        }
        *step++ = (walk_step){links[parent].largest_child - 1, from, spare};
    }
    return step;
}

static void run_guesses(const head_task *t, const batch_tree *tree) {
    delta_scratch *s = t->s;
    const int32_t *parents = (const int32_t *)t->op->batch.parents + tree->first_guess;
    int count = tree->n_guesses, earlier = count - (tree->n_rows - tree->n_sure);
    load_history(t);
    for (int guess = 0; guess < count; guess++) {
        float *kept = kept_guess(t, tree->first_guess + guess);
        int row = guess < earlier ? -1 : tree->first_row + tree->n_sure + guess - earlier;
        if (row >= 0) {
            token_input in = row_input(t, row);
            keep_input(t, kept, &in);
        }
        s->inputs[HISTORY + guess] = kept_input(t, kept, row);
        const token_input *taps[CONV_TAPS];
        for (int tap = HISTORY, at = guess; tap >= 0; tap--, at = at >= 0 ? parents[at] : at - 1)
            taps[tap] = &s->inputs[HISTORY + at];
        prepare_node(t, &s->nodes[guess], taps);
    }
    family_links links[1 + MAX_GUESSES] = {0};
    for (int child = count; child > 0; child--) {
        family_links *parent = &links[parents[child - 1] + 1];
        parent->size += ++links[child].size;
        links[child].next_sibling = parent->first_child;
        parent->first_child = (int16_t)child;
        if (!parent->largest_child || links[child].size > links[parent->largest_child].size)
            parent->largest_child = (int16_t)child;
    }
    schedule(s->steps, links, 0, COMMITTED, 0);
    walk(t, count);
    for (int guess = earlier; guess < count; guess++) store_output(t, &s->nodes[guess], s->inputs[HISTORY + guess].row);
}

static void delta_head(const void *job, int item, int thread) {
    const op_delta *op = ((const cpu_job *)job)->op;
    const batch_tree *tree = (const batch_tree *)op->batch.trees + item / op->layer.n_value_heads;
    head_task t =
        task_for(((const cpu_job *)job)->cpu, &op->layer, tree->state, item % op->layer.n_value_heads, thread);
    t.op = op;
    if (tree->n_committed == tree->n_sure)
        memset(t.state, 0, delta_state_bytes(&op->layer) / (uint64_t)op->layer.n_value_heads);
    for (int i = 0; i < tree->n_sure; i++) t.s->inputs[HISTORY + i] = row_input(&t, tree->first_row + i);
    run_chain(&t, tree->n_sure);
    if (tree->n_guesses) run_guesses(&t, tree);
}

void cpu_delta(backend *b, const op_delta *op) {
    cpu_run(b, delta_head, op, op->batch.n_trees * op->layer.n_value_heads);
}

static void commit_head(const void *job, int head, int thread) {
    const op_delta_commit *op = ((const cpu_job *)job)->op;
    const int32_t *path = (const int32_t *)op->path;
    head_task t = task_for(((const cpu_job *)job)->cpu, &op->layer, path[0], head, thread);
    for (int i = 0; i < path[1]; i++) t.s->inputs[HISTORY + i] = kept_input(&t, kept_guess(&t, path[2 + i]), -1);
    run_chain(&t, path[1]);
}

void cpu_delta_commit(backend *b, const op_delta_commit *op) {
    if (((const int32_t *)op->path)[1]) cpu_run(b, commit_head, op, op->layer.n_value_heads);
}
