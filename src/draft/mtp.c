/* A multi-token prediction head: one attention layer that turns the target's final state at a position, and the token
 * that came next, into the state after that token. Deeper draft tokens feed it its own states. For Qwen3.5 and 3.6 a
 * state is what the final norm gives; for DeepSeek V4 it is the last layer's streams. */
#include "draft/drafter.h"

typedef struct {
    layer_spec layer;
    projection token_norm, state_norm, join; /* without a join, the first two have a matrix each */
    buffer *states, *parents;                /* the output for each query, and the rows of it that a pass reads */
    buffer *embedded, *stream, *joined, *projected; /* for each row of a pass; the third is twice as wide */
} mtp;

static void find_qwen_tensors(loader *l, mtp *w) {
    int hidden = l->model->shape.hidden;
    w->token_norm.norm = load_norm(l, "mtp.pre_fc_norm_embedding.weight", hidden);
    w->state_norm.norm = load_norm(l, "mtp.pre_fc_norm_hidden.weight", hidden);
    load_matrix(l, &w->join, "mtp.fc", hidden, 2 * hidden, 0);
    load_layers(l, "mtp.layers.");
    l->model->head.norm = load_norm(l, "mtp.norm.weight", hidden);
}

static void find_deepseek_tensors(loader *l, mtp *w) {
    int hidden = l->model->shape.hidden;
    w->token_norm.norm = load_norm(l, "mtp.0.enorm.weight", hidden);
    w->state_norm.norm = load_norm(l, "mtp.0.hnorm.weight", hidden);
    if (has_tensor(l, "mtp.0.eh_proj.weight")) {
        load_matrix(l, &w->join, "mtp.0.eh_proj", hidden, 2 * hidden, 0);
    } else {
        load_matrix(l, &w->token_norm, "mtp.0.e_proj", hidden, hidden, 0);
        load_matrix(l, &w->state_norm, "mtp.0.h_proj", hidden, hidden, 0);
    }
    load_layers(l, "mtp.");
    mixer_load(l, &l->model->last_mixer, "mtp.0.hc_head", true);
    l->model->head.norm = load_norm(l, "mtp.0.norm.weight", hidden);
    w->stream = load_allocate(l, float_bytes(MAX_WAITING, hidden));
    w->projected = load_allocate(l, float_bytes(MAX_WAITING, hidden));
}

static void find_tensors(loader *l, void *own) {
    mtp *w = own;
    const model_shape *s = &l->model->shape;
    w->token_norm.cols = w->state_norm.cols = s->hidden;
    if (s->streams.count) find_deepseek_tensors(l, w);
    else find_qwen_tensors(l, w);
    w->states = load_allocate(l, float_bytes(MAX_QUERIES, residual_width(s)));
    w->parents = load_allocate(l, sizeof(int32_t) * MAX_QUERIES);
    w->embedded = load_allocate(l, float_bytes(MAX_WAITING, s->hidden));
    w->joined = load_allocate(l, float_bytes(MAX_WAITING, 2 * s->hidden));
}

/* The head's layer is like the target's last, but always with plain attention and a router that looks at the state. */
static layer_spec head_layer(const model_shape *target) {
    layer_spec spec = target->layers[target->n_layers - 1];
    if (spec.blocks[0] == &delta_block) spec.blocks[0] = &attention_block;
    spec.blocks[2] = NULL;
    spec.attention.values_are_keys = false;
    spec.latent.sizes.ratio = 0;
    spec.latent.rope = 0;
    spec.moe.by_token = false;
    return spec;
}

static bool load(drafter *d, const drafter_files *files, const model_options *options, weft_error *err) {
    model_shape shape = d->target->shape;
    if (!d->target->random && !has_mtp_head(files->main))
        return FAIL(err, WEFT_ERR_UNSUPPORTED, "%s has no MTP head; use --draft auto, or name a drafter",
                    files->main->name);
    mtp *w = d->own = arena_alloc(&d->memory, 1, sizeof *w);
    if (!w) return FAIL_MEMORY(err);
    d->taps = (taps){.count = MAX(shape.streams.count, 1)};
    for (int i = 0; i < d->taps.count; i++)
        d->taps.layers[i] = shape.streams.count ? shape.n_layers - 1 : shape.n_layers;
    w->layer = head_layer(&shape);
    shape.layers = &w->layer;
    shape.n_layers = 1;
    shape.first_kv_sharer = shape.layer_input_width = 0;
    shape.tied = false;
    model_recipe recipe = {.family = d->target->family, .shape = &shape, .find_tensors = find_tensors, .user = w};
    return (d->model = model_assemble(files->main, &recipe, d->device, options, err));
}

/* ---- The input of a pass: each row's token, joined with a state ---- */

/* One half of `joined` becomes the normed rows of `in`. */
static void join_half(executor *x, const mtp *w, const projection *norm, buffer *in, buffer *rows, int n_rows,
                      int half) {
    int hidden = norm->cols;
    op_move_rows op = whole_rows(buffer_at(w->joined, float_bytes(half, hidden)),
                                 prepare_inputs(x, norm, in, rows, n_rows).floats, n_rows, hidden, false);
    op.to_stride = 2 * hidden;
    enqueue_move_rows(x->device, &op);
}

/* Joins each stream of the states by itself with the token. */
static void join_each_stream(executor *x, const mtp *w, const state_input *in, int n_rows, buffer *streams) {
    const model_shape *shape = &x->model->shape;
    bool fused = w->join.n_matrices;
    if (fused) join_half(x, w, &w->token_norm, w->embedded, NULL, n_rows, 0);
    for (int i = 0; i < shape->streams.count; i++) {
        uint64_t at = float_bytes(i, shape->hidden);
        op_move_rows take = whole_rows(w->stream, buffer_at(in->states, at), n_rows, shape->hidden, false);
        op_move_rows put = whole_rows(buffer_at(streams, at), w->projected, n_rows, shape->hidden, false);
        take.rows = in->rows;
        take.from_stride = put.to_stride = residual_width(shape);
        enqueue_move_rows(x->device, &take);
        if (fused) join_half(x, w, &w->state_norm, w->stream, NULL, n_rows, 1);
        project(x, fused ? &w->join : &w->state_norm, fused ? w->joined : w->stream, NULL, n_rows, w->projected);
        enqueue_move_rows(x->device, &put);
    }
    if (fused) return;
    project(x, &w->token_norm, w->embedded, NULL, n_rows, w->projected);
    streams_spread(x, streams, w->projected, n_rows, true);
}

static void make_input(void *user, executor *x, const batch *b, buffer *residual) {
    const state_input *in = user;
    const mtp *w = in->drafter->own;
    enqueue_embeddings(in->drafter->target, b, w->embedded);
    if (x->model->shape.streams.count) {
        join_each_stream(x, w, in, b->n_rows, residual);
        return;
    }
    join_half(x, w, &w->token_norm, w->embedded, NULL, b->n_rows, 0);
    join_half(x, w, &w->state_norm, in->states, in->rows, b->n_rows, 1);
    project(x, &w->join, w->joined, NULL, b->n_rows, residual);
}

/* ---- Passes ---- */

static bool predict(drafter *d, pass *p, state_input in, int first_query, candidates *out) {
    const mtp *w = d->own;
    p->input = make_input;
    p->input_user = &in;
    p->states_out = buffer_at(w->states, float_bytes(first_query, residual_width(&d->model->shape)));
    return drafter_predict(d, p, out);
}

/* With one layer, a row that is not queried leaves only its key and value. */
static bool follow(drafter *d, draft_state *s, const int32_t *tokens, int n) {
    token_tree chain = {.sequence = &s->sequence, .tokens = tokens + 1, .n_committing = n};
    state_input in = {.drafter = d, .states = waiting_rows(d, s)};
    pass p = {.trees = &chain, .n_trees = 1, .input = make_input, .input_user = &in, .n_storing_layers = 1};
    return executor_forward(d->executor, &p, NULL);
}

static bool begin(drafter *d, draft_state *s, const int32_t *tokens, int n, candidates *out) {
    token_tree chain = {.sequence = &s->sequence, .tokens = tokens + 1, .n_committing = n};
    pass p = {.trees = &chain, .n_trees = 1, .outputs = &(int32_t){n - 1}, .n_outputs = 1};
    return predict(d, &p, (state_input){.drafter = d, .states = waiting_rows(d, s)}, 0, out);
}

static bool ask(drafter *d, draft_state *s, int first, int count, candidates *out) {
    const mtp *w = d->own;
    int32_t parents[MAX_STEP_QUERIES];
    for (int i = 0; i < count; i++) parents[i] = d->queries[first + i].parent;
    device_write(d->device, w->parents, parents, (uint64_t)count * sizeof *parents);
    query_pass p;
    query_pass_init(&p, d, &s->sequence, first, count, 1);
    return predict(d, &p.pass, (state_input){.drafter = d, .states = w->states, .rows = w->parents}, first, out);
}

const drafter_kind mtp_drafter = {.name = "mtp", .load = load, .follow = follow, .begin = begin, .ask = ask};
