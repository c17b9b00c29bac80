#include "draft/dflash.h"

#include <math.h>
#include <string.h>

/* A key may be in dflash_config or beside it. */
static const json *setting(const json *config, const char *key) {
    const json *value = json_get(json_get(config, "dflash_config"), key);
    if (!json_present(value)) value = json_get(config, key);
    return json_present(value) ? value : NULL;
}

/* These load as DFlash but compute something else, which would show only as guesses that miss. */
static bool refuse_lookalikes(const json *config, weft_error *err) {
    static const char *const marks[][2] = {{"markov_rank", "DSpark"},
                                           {"conv_kernel_size", "DFlash2"},
                                           {"causal_head", "JetSpec"},
                                           {"aux_hidden_state_layer_ids", "a variant with auxiliary hidden states"},
                                           {"input_embedding_scale", "a variant with scaled embeddings"},
                                           {"output_multiplier", "a variant with scaled logits"},
                                           {"final_logit_softcapping", "a variant with capped logits"}};
    const char *architecture = json_string(json_at(json_get(config, "architectures"), 0), "");
    const char *name = strstr(architecture, "DFlash2") ? "DFlash2" : strstr(architecture, "DSpark") ? "DSpark" : NULL;
    for (size_t i = 0; i < COUNT_OF(marks) && !name; i++) {
        const json *mark = setting(config, marks[i][0]);
        if (mark && mark->type != JSON_FALSE) name = marks[i][1];
    }
    return !name ||
           FAIL(err, WEFT_ERR_UNSUPPORTED, "it is %s, which weft cannot run; use a plain DFlash drafter", name);
}

static int read_number(config_reader *r, const json *value, const char *name, int low, int high) {
    int64_t number;
    if (json_integer(value, &number) && number >= low && number <= high) return (int)number;
    CONFIG_FAIL(r, WEFT_ERR_FORMAT, "%s must be a whole number from %d to %d", name, low, high);
    return low;
}

static void read_taps(config_reader *r, taps *t, int n_layers, int target_layers) {
    const json *listed = setting(r->object, "target_layer_ids");
    size_t count = listed ? json_count(listed) : (size_t)n_layers;
    if (count < 1 || count >= MAX_TAPS) CONFIG_FAIL(r, WEFT_ERR_FORMAT, "there must be 1 to %d taps", MAX_TAPS - 1);
    for (; !r->failed && (size_t)t->count < count; t->count++) {
        int spread =
            n_layers == 1 ? target_layers / 2 : (int)rint(1 + t->count * (target_layers - 4.0) / (n_layers - 1));
        t->layers[t->count] = listed ? read_number(r, json_at(listed, (size_t)t->count), "a tap", 0, target_layers - 1)
                                     : MAX(0, MIN(spread, target_layers - 1));
    }
}

/* Unless the config says, sliding layers are causal and full ones are not. */
static void set_visibility(config_reader *r, model *m) {
    const json *causal = setting(r->object, "is_causal");
    for (int i = 0; i < m->shape.n_layers; i++) {
        const char *type = json_string(json_at(json_get(r->object, "layer_types"), (size_t)i), "full_attention");
        bool sliding = !strcmp(type, "sliding_attention");
        if (!sliding && strcmp(type, "full_attention") != 0)
            CONFIG_FAIL(r, WEFT_ERR_UNSUPPORTED, "the layer type '%s' is not supported", type);
        m->layers[i].attention.window = sliding ? config_size(r, "sliding_window", REQUIRED, MAX_CONTEXT) : 0;
        m->layers[i].attention.see_ahead = causal ? causal->type != JSON_TRUE : !sliding;
    }
}

static void find_tensors(loader *l, void *user) {
    const drafter *d = user;
    dflash *w = d->own;
    int hidden = l->model->shape.hidden;
    load_matrix(l, &w->context, "fc", hidden, d->taps.count * hidden, 0);
    w->context_norm = load_norm(l, "hidden_norm.weight", hidden);
    load_layers(l, "layers.");
    l->model->head.norm = load_norm(l, "norm.weight", hidden);
    load_check_leftovers(l);
}

static bool read_config(drafter *d, config_reader *r, model_shape *s) {
    dflash *w = d->own;
    if (!refuse_lookalikes(r->object, r->err)) return false;
    shape_read_common(r, s, 128);
    shape_read_rope(r, s, 1);
    s->mlp_width = config_size(r, "intermediate_size", REQUIRED, MAX_WIDTH);
    s->head_norms = true, s->tied = false, s->max_context = MAX_CONTEXT;
    int target_layers = config_size(r, "num_target_layers", d->target->shape.n_layers, MAX_LAYERS);
    if (r->failed || !drafter_check_fit(d, "drafter", s->hidden, target_layers, s->vocabulary, r->err)) return false;
    w->block_size = read_number(r, setting(r->object, "block_size"), "block_size", 2, MAX_BLOCK);
    w->mask_token = read_number(r, setting(r->object, "mask_token_id"), "mask_token_id", 0, s->vocabulary - 1);
    read_taps(r, &d->taps, s->n_layers, target_layers);
    if (d->taps.count * s->hidden > MAX_WIDTH)
        CONFIG_FAIL(r, WEFT_ERR_UNSUPPORTED, "the taps are over %d wide", MAX_WIDTH);
    return !r->failed;
}

bool dflash_load(drafter *d, const checkpoint *files, const model_options *options, weft_error *err) {
    config_reader r = {.object = files->config, .err = err};
    model_shape shape = {0};
    if (!read_config(d, &r, &shape)) return FAIL_IN(err, "%s", files->name);
    d->model = model_assemble(files, &(model_recipe){&qwen3_family, &shape, find_tensors, d}, d->target->backend,
                              options, err);
    if (d->model) set_visibility(&r, d->model);
    return d->model && (!r.failed || FAIL_IN(err, "%s", files->name));
}

bool dflash_follow(drafter *d, draft_state *s, const int32_t *tokens, int n) {
    const dflash *w = d->own;
    model *m = d->model;
    token_tree chain = {.sequence = &s->sequence, .tokens = tokens, .n_sure = n};
    batch b;
    if (!model_begin(m, &(pass){.trees = &chain, .n_trees = 1}, &b, NULL)) return false;
    buffer *joined = waiting_rows(d, s);
    int width = d->taps.count * m->shape.hidden;
    if (width != w->context.cols) { /* the last tap is Weaver's */
        m->backend->move_rows(m->backend, &(op_move_rows){m->scratch.mixed, joined, NULL, n, w->context.cols,
                                                          w->context.cols, width, false});
        joined = m->scratch.mixed;
    }
    project(m, &w->context, joined, NULL, n, m->scratch.residual);
    for (int i = 0; i < m->shape.n_layers; i++) attention_store(m, &b, &m->layers[i].attention, w->context_norm);
    return true;
}

bool dflash_run_block(drafter *d, draft_state *s, const int32_t *tokens, int n) {
    const dflash *w = d->own;
    int depth = d->depth_limit = MIN(d->depth_limit, w->block_size - 1);
    int32_t block[MAX_BLOCK], parents[MAX_BLOCK], outputs[MAX_BLOCK];
    for (int i = 0; i <= depth; i++) block[i] = i ? w->mask_token : tokens[n], parents[i] = i - 1, outputs[i] = i + 1;
    token_tree chain = {&s->sequence, block, 0, depth + 1, parents};
    pass p = {.trees = &chain, .n_trees = 1, .outputs = outputs, .n_outputs = depth};
    batch b;
    if (!dflash_follow(d, s, tokens, n) || !model_begin(d->model, &p, &b, NULL)) return false;
    model_embed(d->target, &b, d->model->scratch.residual);
    model_run_layers(d->model, &b, &p);
    model_run_head(d->model, depth);
    return true;
}

/* ---- On its own, it answers by depth alone ---- */

static bool load(drafter *d, const drafter_files *files, const model_options *options, weft_error *err) {
    d->own = arena_alloc(&d->memory, 1, sizeof(dflash));
    return d->own ? dflash_load(d, files->main, options, err) : FAIL_MEMORY(err);
}

static bool ask(drafter *d, draft_state *s, int first, int count, answer *out) {
    (void)s;
    for (int i = 0; i < count; i++)
        memcpy(out[i], ((dflash *)d->own)->marginals[d->questions[first + i].depth], sizeof *out);
    return true;
}

static bool begin(drafter *d, draft_state *s, const int32_t *tokens, int n, answer *out) {
    return dflash_run_block(d, s, tokens, n) &&
           shortlist_read_top(&d->shortlist, d->model, ((dflash *)d->own)->marginals, d->depth_limit) &&
           ask(d, s, 0, 1, out);
}

const drafter_kind dflash_drafter = {"dflash", load, dflash_follow, begin, ask};
