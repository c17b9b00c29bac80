/* The multi-token prediction head of Qwen3.5 and 3.6: one attention layer that turns the target's final state at a
 * position, and the token that came next, into the state after that token. Deeper guesses feed it its own states. */
#include "draft/drafter.h"

typedef struct {
    projection token_norm, state_norm, join;
    buffer *states, *parents; /* the normed output for each question; the rows of it that a pass reads */
} mtp;

static void find_tensors(loader *l, void *own) {
    mtp *w = own;
    int hidden = l->model->shape.hidden;
    w->token_norm = (projection){.norm = load_norm(l, "mtp.pre_fc_norm_embedding.weight", hidden), .cols = hidden};
    w->state_norm = (projection){.norm = load_norm(l, "mtp.pre_fc_norm_hidden.weight", hidden), .cols = hidden};
    load_matrix(l, &w->join, "mtp.fc", hidden, 2 * hidden, 0);
    load_layers(l, "mtp.");
    l->model->head.norm = load_norm(l, "mtp.norm.weight", hidden);
    w->states = load_allocate(l, sizeof(float) * MAX_QUESTIONS * (uint64_t)hidden);
    w->parents = load_allocate(l, sizeof(int32_t) * MAX_QUESTIONS);
}

static bool load(drafter *d, const drafter_files *files, const model_options *options, weft_error *err) {
    model_shape shape = d->target->shape;
    if (!d->target->random && !has_mtp_head(files->main))
        return FAIL(err, WEFT_ERR_UNSUPPORTED, "%s has no MTP head; use --draft auto, or name a drafter",
                    files->main->name);
    d->taps = (taps){.count = 1, .layers = {shape.n_layers}};
    shape.sparse[0] = shape.sparse[shape.n_layers - 1];
    shape.n_layers = 1;
    shape.recurrent[0] = shape.tied = false;
    if (!(d->own = arena_alloc(&d->memory, 1, sizeof(mtp)))) return FAIL_MEMORY(err);
    model_recipe recipe = {d->target->family, &shape, find_tensors, d->own};
    return (d->model = model_assemble(files->main, &recipe, d->target->backend, options, err));
}

static void join_half(model *m, const projection *norm, buffer *in, buffer *rows, int n_rows, int half) {
    int hidden = m->shape.hidden;
    buffer *to = buffer_at(m->scratch.mixed, sizeof(float) * (uint64_t)(half * hidden));
    buffer *normed = projection_prepare(m, norm, in, rows, n_rows).floats;
    m->backend->move_rows(m->backend, &(op_move_rows){to, normed, NULL, n_rows, hidden, 2 * hidden, hidden, false});
}

/* Starts a pass whose residual joins each row's token with states[rows[i]]. */
static bool enter(drafter *d, const pass *p, batch *b, buffer *states, buffer *rows) {
    const mtp *w = d->own;
    model *m = d->model;
    if (!model_begin(m, p, b, NULL)) return false;
    model_embed(d->target, b, m->scratch.residual);
    join_half(m, &w->token_norm, m->scratch.residual, NULL, b->n_rows, 0);
    join_half(m, &w->state_norm, states, rows, b->n_rows, 1);
    project(m, &w->join, m->scratch.mixed, NULL, b->n_rows, m->scratch.residual);
    return true;
}

static bool finish(drafter *d, const pass *p, const batch *b, int first_question, answer *out) {
    model *m = d->model;
    uint64_t row = sizeof(float) * (uint64_t)m->shape.hidden;
    model_run_layers(m, b, p);
    model_run_head(m, p->n_outputs);
    m->backend->copy(m->backend, &(op_copy){buffer_at(((mtp *)d->own)->states, (uint64_t)first_question * row),
                                            m->scratch.normed, (uint64_t)p->n_outputs * row});
    return shortlist_read_top(&d->shortlist, m, out, p->n_outputs);
}

/* With one layer, a row that is not asked about leaves only its key and value. */
static bool follow(drafter *d, draft_state *s, const int32_t *tokens, int n) {
    model *m = d->model;
    const attention_weights *w = &m->layers[0].attention;
    token_tree chain = {.sequence = &s->sequence, .tokens = tokens + 1, .n_sure = n};
    batch b;
    if (!enter(d, &(pass){.trees = &chain, .n_trees = 1}, &b, waiting_rows(d, s), NULL)) return false;
    attention_store(m, &b, w, w->qkv.norm);
    return true;
}

static bool begin(drafter *d, draft_state *s, const int32_t *tokens, int n, answer *out) {
    token_tree chain = {.sequence = &s->sequence, .tokens = tokens + 1, .n_sure = n};
    pass p = {.trees = &chain, .n_trees = 1, .outputs = &(int32_t){n - 1}, .n_outputs = 1};
    batch b;
    return enter(d, &p, &b, waiting_rows(d, s), NULL) && finish(d, &p, &b, 0, out);
}

static bool ask(drafter *d, draft_state *s, int first, int count, answer *out) {
    const mtp *w = d->own;
    int32_t parents[MAX_QUESTIONS];
    for (int i = 0; i < count; i++) parents[i] = d->questions[first + i].parent;
    d->model->backend->write(d->model->backend, w->parents, parents, (uint64_t)count * sizeof *parents);
    question_pass p;
    question_pass_init(&p, d, &s->sequence, first, count, 1);
    batch b;
    return enter(d, &p.pass, &b, w->states, w->parents) && finish(d, &p.pass, &b, first, out);
}

const drafter_kind mtp_drafter = {"mtp", load, follow, begin, ask};
