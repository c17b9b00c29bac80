/* Gemma 4's assistant: a few narrow layers that turn the target's final state at a position, and the token that came
 * next, into the state after that token. It has no keys of its own: every query attends to the target's, from the
 * root's position. So it keeps nothing between rounds. */
#include "draft/drafter.h"

typedef struct {
    projection join, widen;
    buffer *states,
        *parents; /* the output for each query, at the target's width, and the rows of it that a pass reads */
    buffer *embedded, *joined, *normed; /* for each row of a pass */
} assistant;

static void find_tensors(loader *l, void *user) {
    const drafter *d = user;
    assistant *w = d->own;
    model *m = l->model;
    int hidden = m->shape.hidden, wide = d->target->shape.hidden;
    load_rope_divisors(l);
    load_matrix(l, &w->join, "pre_projection", hidden, 2 * wide, 0);
    load_layers(l, l->names->layers);
    m->head.norm = load_norm(l, l->names->norm, hidden);
    load_matrix(l, &w->widen, "post_projection", wide, hidden, 0);
    bool own_head = has_matrix(l, l->names->head);
    load_matrix(l, &m->head, own_head ? l->names->head : l->names->embedding, m->shape.vocabulary, hidden, 0);
    load_skip(l, "model.embed_tokens.weight");
    /* The small ones choose which logits to compute, as the shortlist does here. */
    load_skip(l, "masked_embedding.centroids.weight");
    load_skip(l, "masked_embedding.token_ordering");
    load_skip(l, "masked_embd_centroids.weight");
    load_skip(l, "masked_embd_ordering");
    load_check_leftovers(l);
    w->states = load_allocate(l, float_bytes(MAX_QUERIES, wide));
    w->parents = load_allocate(l, sizeof(int32_t) * MAX_STEP_QUERIES);
    w->embedded = load_allocate(l, float_bytes(MAX_STEP_QUERIES, wide));
    w->joined = load_allocate(l, float_bytes(MAX_STEP_QUERIES, 2 * wide));
    w->normed = load_allocate(l, float_bytes(MAX_STEP_QUERIES, hidden));
}

/* A layer reads the target's last layer of its kind. Its own position counts in the window, though it has no key. */
static bool borrow_keys(const drafter *d, attention_spec *a, weft_error *err) {
    const model_shape *target = &d->target->shape;
    a->kv_source = target->n_layers - 1;
    while (a->kv_source > 0 && !target->layers[a->kv_source].attention.window != !a->window) a->kv_source--;
    const layer_spec *source = &target->layers[a->kv_source];
    const attention_spec *theirs = &source->attention;
    a->n_kv_heads = theirs->n_kv_heads;
    bool fits = source->blocks[0] == &attention_block && !theirs->window == !a->window && theirs->window != 1 &&
                theirs->head_dim == a->head_dim && a->n_heads % a->n_kv_heads == 0;
    a->window = MAX(theirs->window - 1, 0);
    return fits || FAIL(err, WEFT_ERR_FORMAT,
                        "this assistant has %d heads of width %d, but the target has keys for %d of width %d; use the "
                        "one that was made for it",
                        a->n_heads, a->head_dim, theirs->n_kv_heads, theirs->head_dim);
}

static bool read_config(drafter *d, const checkpoint *files, model_shape *s, weft_error *err) {
    *s = (model_shape){.kv_lender = d->target};
    if (!family_read_shape(&gemma4_family, files, &d->memory, s, err)) return false;
    config_reader r = {.object = files->config, .err = err};
    int wide = config_size(&r, "backbone_hidden_size", REQUIRED, MAX_HIDDEN);
    bool ok = !r.failed && drafter_check_fit(d, "assistant", wide, d->target->shape.n_layers, s->vocabulary, err);
    for (int i = 0; ok && i < s->n_layers; i++) ok = borrow_keys(d, &s->layers[i].attention, err);
    s->tied = false;
    s->logit_cap = 0;
    s->max_context = MAX_CONTEXT;
    return ok || FAIL_IN(err, "%s", files->name);
}

static bool load(drafter *d, const drafter_files *files, const model_options *options, weft_error *err) {
    model_shape shape;
    if (!(d->own = arena_alloc(&d->memory, 1, sizeof(assistant)))) return FAIL_MEMORY(err);
    if (!read_config(d, files->main, &shape, err)) return false;
    d->taps = (taps){.count = 1, .layers = {d->target->shape.n_layers}};
    model_recipe recipe = {.family = &gemma4_family, .shape = &shape, .find_tensors = find_tensors, .user = d};
    return (d->model = model_assemble(files->main, &recipe, d->device, options, err));
}

static void make_input(void *user, executor *x, const batch *b, buffer *residual) {
    const state_input *in = user;
    const assistant *w = in->drafter->own;
    int wide = in->drafter->target->shape.hidden;
    enqueue_embeddings(in->drafter->target, b, w->embedded);
    op_move_rows tokens = whole_rows(w->joined, w->embedded, b->n_rows, wide, false);
    op_move_rows states = whole_rows(buffer_at(w->joined, float_bytes(1, wide)), in->states, b->n_rows, wide, false);
    tokens.to_stride = states.to_stride = 2 * wide;
    states.rows = in->rows;
    enqueue_move_rows(x->device, &tokens);
    enqueue_move_rows(x->device, &states);
    project(x, &w->join, w->joined, NULL, b->n_rows, residual);
}

static bool step(drafter *d, const draft_state *s, state_input in, int first, int count, candidates *out) {
    const assistant *w = d->own;
    query_pass p;
    query_pass_init(&p, d, NULL, first, count, 0);
    p.pass.lent = s->target;
    p.pass.input = make_input;
    p.pass.input_user = &in;
    p.pass.states_out = w->normed;
    if (!drafter_predict(d, &p.pass, out)) return false;
    project(d->executor, &w->widen, w->normed, NULL, count,
            buffer_at(w->states, float_bytes(first, d->target->shape.hidden)));
    return true;
}

static bool begin(drafter *d, draft_state *s, const int32_t *tokens, int n, candidates *out) {
    (void)tokens;
    (void)n;
    return step(d, s, (state_input){.drafter = d, .states = waiting_rows(d, s)}, 0, 1, out);
}

static bool ask(drafter *d, draft_state *s, int first, int count, candidates *out) {
    const assistant *w = d->own;
    int32_t parents[MAX_STEP_QUERIES];
    for (int i = 0; i < count; i++) parents[i] = d->queries[first + i].parent;
    device_write(d->device, w->parents, parents, (uint64_t)count * sizeof *parents);
    return step(d, s, (state_input){.drafter = d, .states = w->states, .rows = w->parents}, first, count, out);
}

const drafter_kind assistant_drafter = {.name = "assistant", .load = load, .begin = begin, .ask = ask};
