/* Weaver: a small transformer that corrects DFlash's logits for the tokens on a path. It attends to a prefix made of
 * DFlash's states, scores only each depth's pool of DFlash's best tokens, and keeps nothing between rounds. */
#include "draft/dflash.h"

#include <math.h>
#include <stdlib.h>

typedef struct {
    dflash base;
    projection prefix_in, token_in, query;
    buffer *positions, *depths; /* the first generation's learned positions, and the rows of them that a pass adds */
    int max_depth, pool_size;

    buffer *pool_places, *pool_logits, *pool_weights; /* each by depth */
    int32_t places[MAX_BLOCK * MAX_TOP];
    int n_gathered; /* depths whose rows of the head are in pool_weights */
} weaver;

static uint64_t pool_bytes(const drafter *d) {
    const matrix *head = &d->target->head.matrices[0];
    return weight_matrix_bytes(head->type, ((weaver *)d->own)->pool_size, head->cols);
}

static void load_projection(loader *l, projection *p, const char *norm, const char *name, int rows, int cols,
                            unsigned flags) {
    load_input_norm(l, p, norm, cols);
    load_matrix(l, p, name, rows, cols, flags);
}

static void find_tensors(loader *l, void *user) {
    const drafter *d = user;
    weaver *w = d->own;
    int width = l->model->shape.hidden, hidden = d->target->shape.hidden;
    load_projection(l, &w->prefix_in, "output_norm", "proposal_in", width, hidden, WITH_BIAS);
    load_projection(l, &w->token_in, "embed_norm", "token_in", width, hidden, WITH_BIAS);
    load_projection(l, &w->query, "out_norm", "lm_head_query_in", hidden, width, 0);
    if (l->model->shape.gelu) {
        float *positions = read_floats(l, "pos_emb", (int64_t[]){w->max_depth, width}, 2, 0);
        w->positions = load_values(l, positions, sizeof(float) * (uint64_t)(w->max_depth * width));
        free(positions);
    }
    load_layers(l, "layers.");
    load_check_leftovers(l);
    w->depths = load_allocate(l, sizeof(int32_t) * MAX_QUESTIONS);
    w->pool_places = load_allocate(l, sizeof w->places);
    w->pool_logits = load_allocate(l, sizeof w->places);
    w->pool_weights = load_allocate(l, (uint64_t)w->max_depth * pool_bytes(d));
}

static bool read_config(drafter *d, const checkpoint *files, model_shape *s, weft_error *err) {
    weaver *w = d->own;
    const model_shape *target = &d->target->shape;
    config_reader r = {.object = files->config, .err = err};
    int hidden = config_size(&r, "d_model", REQUIRED, MAX_HIDDEN),
        embedding = config_size(&r, "d_embed", hidden, MAX_HIDDEN);
    *s = (model_shape){.n_layers = config_size(&r, "num_layers", REQUIRED, MAX_LAYERS),
                       .hidden = config_size(&r, "d_rank", REQUIRED, MAX_HIDDEN),
                       .vocabulary = target->vocabulary,
                       .max_context = MAX_BLOCK,
                       .epsilon = 1e-6f,
                       .mlp_bias = true,
                       .norm_bias = true,
                       .gelu = checkpoint_find(files, "pos_emb"),
                       .rope_magnitude = 1};
    s->n_heads = s->n_kv_heads = config_size(&r, "num_heads", REQUIRED, s->hidden);
    s->head_dim = s->hidden / s->n_heads;
    s->mlp_width = config_size(&r, "mlp_dim", REQUIRED, MAX_WIDTH);
    w->max_depth = config_size(&r, "K", REQUIRED, MAX_BLOCK - 1);
    w->pool_size = MIN(config_size(&r, "candidate_pool_size", REQUIRED, MAX_TOP), target->vocabulary);
    double base = config_real(&r, "rope_base", 10000);
    if (s->hidden % s->n_heads || s->head_dim % HEAD_DIM_STEP || s->head_dim > MAX_HEAD_DIM)
        CONFIG_FAIL(&r, WEFT_ERR_UNSUPPORTED, "a head's width must be a multiple of %d, up to %d", HEAD_DIM_STEP,
                    MAX_HEAD_DIM);
    if (r.failed) return false;
    for (; !s->gelu && s->n_pairs < s->head_dim / 2; s->n_pairs++)
        s->frequencies[s->n_pairs] = (float)pow(base, -2.0 * s->n_pairs / s->head_dim);
    return drafter_check_fit(d, "Weaver", hidden == target->hidden ? embedding : hidden, target->n_layers,
                             target->vocabulary, err);
}

static bool load(drafter *d, const drafter_files *files, const model_options *options, weft_error *err) {
    weaver *w = d->own = arena_alloc(&d->memory, 1, sizeof *w);
    if (!w) return FAIL_MEMORY(err);
    model_shape shape;
    model_options how = *options;
    how.context = MAX_BLOCK;
    if (!dflash_load(d, files->main, options, err)) return false;
    d->taps.layers[d->taps.count++] = d->target->shape.n_layers;
    if (!read_config(d, files->weaver, &shape, err)) return FAIL_IN(err, "%s", files->weaver->name);
    d->adapter = model_assemble(files->weaver, &(model_recipe){&llama_family, &shape, find_tensors, d},
                                d->target->backend, &how, err);
    if (d->adapter) d->adapter_sequence = sequence_new(&d->adapter->pools);
    return d->adapter;
}

static void add_positions(const drafter *d, buffer *to, buffer *rows, int n_rows) {
    const weaver *w = d->own;
    backend *device = d->adapter->backend;
    int width = d->adapter->shape.hidden;
    if (w->positions)
        device->move_rows(device, &(op_move_rows){to, w->positions, rows, n_rows, width, width, width, true});
}

/* Its first row is the target's last state, which ends the n rows that waited. The others are DFlash's. */
static bool run_prefix(drafter *d, const draft_state *s, int n) {
    static const int32_t no_tokens[MAX_BLOCK];
    weaver *w = d->own;
    model *m = d->adapter;
    backend *device = m->backend;
    uint64_t row = sizeof(float) * (uint64_t)d->target->shape.hidden;
    sequence_clear(&d->adapter_sequence);
    token_tree chain = {.sequence = &d->adapter_sequence, .tokens = no_tokens, .n_sure = 1 + d->depth_limit};
    batch b;
    if (!model_begin(m, &(pass){.trees = &chain, .n_trees = 1}, &b, NULL)) return false;
    device->copy(device, &(op_copy){m->scratch.mixed,
                                    buffer_at(waiting_rows(d, s), (uint64_t)(n * d->taps.count - 1) * row), row});
    device->copy(
        device, &(op_copy){buffer_at(m->scratch.mixed, row), d->model->scratch.normed, (uint64_t)d->depth_limit * row});
    project(m, &w->prefix_in, m->scratch.mixed, NULL, b.n_rows, m->scratch.residual);
    add_positions(d, buffer_at(m->scratch.residual, sizeof(float) * (uint64_t)m->shape.hidden), NULL, d->depth_limit);
    const layer *last = m->layers + m->shape.n_layers - 1;
    for (const layer *l = m->layers; l < last; l++) m->family->run_layer(m, &b, l);
    attention_store(m, &b, &last->attention, last->attention.qkv.norm);
    return true;
}

/* The head's rows for one depth's pool, with DFlash's logits as their bias. */
static projection pool_at(drafter *d, int depth) {
    weaver *w = d->own;
    uint64_t at = sizeof(float) * (uint64_t)(depth * w->pool_size);
    projection pool = d->model->head;
    matrix *rows = &pool.matrices[0];
    pool.norm = NULL;
    rows->rows = w->pool_size;
    rows->data = buffer_at(w->pool_weights, (uint64_t)depth * pool_bytes(d));
    rows->bias = buffer_at(w->pool_logits, at);
    if (depth == w->n_gathered) {
        d->model->backend->gather(
            d->model->backend, &(op_gather){*rows, *d->shortlist.list, buffer_at(w->pool_places, at), 0, w->pool_size});
        w->n_gathered++;
    }
    return pool;
}

static bool ask(drafter *d, draft_state *s, int first, int count, answer *out) {
    (void)s;
    weaver *w = d->own;
    model *m = d->adapter;
    const scratch *work = &m->scratch;
    int32_t depths[MAX_QUESTIONS];
    for (int i = 0; i < count; i++) depths[i] = d->questions[first + i].depth;
    m->backend->write(m->backend, w->depths, depths, (uint64_t)count * sizeof *depths);
    question_pass p;
    question_pass_init(&p, d, &d->adapter_sequence, first, count, 0);
    p.pass.position_shift =
        1 - d->adapter_sequence.length; /* a node shares its position with the row that it corrects */
    batch b;
    if (!model_begin(m, &p.pass, &b, NULL)) return false;
    model_embed(d->target, &b, work->mixed);
    project(m, &w->token_in, work->mixed, NULL, count, work->residual);
    add_positions(d, work->residual, w->depths, count);
    model_run_layers(m, &b, &p.pass);
    project(m, &w->query, work->residual, NULL, count, work->mixed);
    for (int i = 0; i < count; i++) {
        projection pool = pool_at(d, depths[i]);
        project(m, &pool, buffer_at(work->mixed, sizeof(float) * (uint64_t)(i * pool.cols)), NULL, 1,
                buffer_at(work->logits, sizeof(float) * (uint64_t)(i * w->pool_size)));
    }
    if (!model_read_top(m, *out, count, w->pool_size, TOP_CANDIDATES, NULL)) return false;
    for (int i = 0; i < count; i++)
        for (candidate *c = out[i]; c < out[i] + TOP_CANDIDATES; c++)
            c->token = shortlist_token(&d->shortlist, w->places[depths[i] * w->pool_size + c->token]);
    return true;
}

static bool begin(drafter *d, draft_state *s, const int32_t *tokens, int n, answer *out) {
    weaver *w = d->own;
    backend *device = d->model->backend;
    d->depth_limit = MIN(d->depth_limit, w->max_depth);
    if (!dflash_run_block(d, s, tokens, n)) return false;
    device->top(device, &(op_top){d->model->scratch.logits, d->depth_limit, d->shortlist.list->rows, w->pool_size,
                                  w->pool_places, w->pool_logits});
    w->n_gathered = 0;
    return run_prefix(d, s, n) &&
           device->read(device, w->places, w->pool_places, sizeof(int32_t) * (uint64_t)(d->depth_limit * w->pool_size),
                        NULL) &&
           ask(d, s, 0, 1, out);
}

const drafter_kind weaver_drafter = {"weaver", load, dflash_follow, begin, ask};
