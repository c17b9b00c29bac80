/* A multi-token prediction head: one attention layer that turns the target's final state at a position, and the token
 * that came next, into the state after that token. Deeper guesses feed it its own states. For Qwen3.5 and 3.6 a state
 * is what the final norm gives; for DeepSeek V4 it is the last layer's streams. */
#include "draft/drafter.h"

typedef struct {
    projection token_norm, state_norm, join; /* without a join, the first two have a matrix each */
    buffer *states, *parents;                /* the output for each question; the rows of it that a pass reads */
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
}

static void find_tensors(loader *l, void *own) {
    mtp *w = own;
    const model_shape *s = &l->model->shape;
    w->token_norm.cols = w->state_norm.cols = s->hidden;
    (s->n_streams ? find_deepseek_tensors : find_qwen_tensors)(l, w);
    w->states = load_allocate(l, sizeof(float) * MAX_QUESTIONS * (uint64_t)residual_width(s));
    w->parents = load_allocate(l, sizeof(int32_t) * MAX_QUESTIONS);
}

static bool load(drafter *d, const drafter_files *files, const model_options *options, weft_error *err) {
    model_shape shape = d->target->shape;
    if (!d->target->random && !has_mtp_head(files->main))
        return FAIL(err, WEFT_ERR_UNSUPPORTED, "%s has no MTP head; use --draft auto, or name a drafter",
                    files->main->name);
    d->taps = (taps){.count = MAX(shape.n_streams, 1)};
    for (int i = 0; i < d->taps.count; i++) d->taps.layers[i] = shape.n_streams ? shape.n_layers - 1 : shape.n_layers;
    shape.sparse[0] = shape.sparse[shape.n_layers - 1];
    shape.n_layers = 1;
    shape.recurrent[0] = shape.tied = false;
    shape.ratios[0] = 0, shape.n_hashed = 0;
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

/* Joins each stream of the states by itself with the token, which is in scratch.update. */
static void join_streams(model *m, const mtp *w, buffer *states, buffer *rows, int n_rows) {
    const scratch *s = &m->scratch;
    int hidden = m->shape.hidden, width = residual_width(&m->shape);
    bool fused = w->join.n_matrices;
    if (fused) join_half(m, &w->token_norm, s->update, NULL, n_rows, 0);
    for (uint64_t at = 0; at < sizeof(float) * (uint64_t)width; at += sizeof(float) * (uint64_t)hidden) {
        m->backend->move_rows(m->backend, &(op_move_rows){s->residual, buffer_at(states, at), rows, n_rows, hidden,
                                                          hidden, width, false});
        if (fused) join_half(m, &w->state_norm, s->residual, NULL, n_rows, 1);
        project(m, fused ? &w->join : &w->state_norm, fused ? s->mixed : s->residual, NULL, n_rows, s->products[0]);
        m->backend->move_rows(m->backend, &(op_move_rows){buffer_at(s->streams, at), s->products[0], NULL, n_rows,
                                                          hidden, width, hidden, false});
    }
    if (fused) return;
    project(m, &w->token_norm, s->update, NULL, n_rows, s->products[0]);
    streams_spread(m, s->products[0], n_rows, true);
}

/* Starts a pass whose residual joins each row's token with states[rows[i]]. */
static bool enter(drafter *d, const pass *p, batch *b, buffer *states, buffer *rows) {
    const mtp *w = d->own;
    model *m = d->model;
    if (!model_begin(m, p, b, NULL)) return false;
    model_embed(d->target, b, m->scratch.update);
    if (m->shape.n_streams) return join_streams(m, w, states, rows, b->n_rows), true;
    join_half(m, &w->token_norm, m->scratch.residual, NULL, b->n_rows, 0);
    join_half(m, &w->state_norm, states, rows, b->n_rows, 1);
    project(m, &w->join, m->scratch.mixed, NULL, b->n_rows, m->scratch.residual);
    return true;
}

static bool finish(drafter *d, const pass *p, const batch *b, int first_question, answer *out) {
    model *m = d->model;
    const scratch *s = &m->scratch;
    int width = residual_width(&m->shape);
    uint64_t row = sizeof(float) * (uint64_t)width;
    buffer *states = buffer_at(((mtp *)d->own)->states, (uint64_t)first_question * row);
    model_run_layers(m, b, p);
    model_run_head(m, p->n_outputs);
    if (m->shape.n_streams)
        m->backend->move_rows(
            m->backend, &(op_move_rows){states, s->streams, s->outputs, p->n_outputs, width, width, width, false});
    else m->backend->copy(m->backend, &(op_copy){states, s->normed, (uint64_t)p->n_outputs * row});
    return shortlist_read_top(&d->shortlist, m, out, p->n_outputs);
}

/* With one layer, a row that is not asked about leaves only its key and value. */
static bool follow(drafter *d, draft_state *s, const int32_t *tokens, int n) {
    model *m = d->model;
    const attention_weights *w = &m->layers[0].attention;
    token_tree chain = {.sequence = &s->sequence, .tokens = tokens + 1, .n_sure = n};
    pass p = {.trees = &chain, .n_trees = 1};
    batch b;
    if (!enter(d, &p, &b, waiting_rows(d, s), NULL)) return false;
    if (m->shape.latent.n_heads) {
        mixer_enter(m, &m->layers[0].mixers[0], m->scratch.streams, n);
        latent_store(m, &b, &m->layers[0].latent);
    } else {
        attention_store(m, &b, w, w->qkv.norm);
    }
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
