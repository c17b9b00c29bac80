/* Loading a model. */

#include "model/family.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool read_quant(loader *l, const model_options *options) {
    model *m = l->model;
    const char *version = json_string(json_get(m->source->metadata, FORMAT_KEY), NULL);
    if (version && strcmp(version, FORMAT_VERSION) != 0)
        return FAIL(l->err, WEFT_ERR_UNSUPPORTED, "it has format version %s, from a newer weft; upgrade weft", version);
    const char *stored = m->source->gguf ? "gguf" : checkpoint_is_rounded(m->source) ? "fp4" : "none";
    m->quant = m->random ? options->random_quant : json_string(json_get(m->source->metadata, QUANT_KEY), stored);
    if (!weight_type_named(m->quant, &l->random_type)) l->random_type = WEIGHT_BF16;
    return true;
}

/* GGUF has no keys for Llama 3's RoPE scaling, only a divisor for each frequency. */
static void read_rope_divisors(loader *l) {
    model_shape *s = &l->model->shape;
    float *divisors =
        has_tensor(l, "rope_freqs.weight") ? read_floats(l, "rope_freqs.weight", (int64_t[]){s->n_pairs}, 1, 1) : NULL;
    for (int i = 0; divisors && i < s->n_pairs; i++) s->frequencies[i] /= divisors[i];
    free(divisors);
}

void load_layers(loader *l, const char *stem) {
    model *m = l->model;
    for (l->layer = 0; l->layer < m->shape.n_layers && !l->failed; l->layer++) {
        snprintf(l->prefix, sizeof l->prefix, "%s%d.", stem, l->layer);
        m->layers[l->layer] = (layer){.recurrent = m->shape.recurrent[l->layer], .sparse = m->shape.sparse[l->layer]};
        m->family->load_layer(l, &m->layers[l->layer]);
    }
    l->prefix[0] = 0;
}

static void find_tensors(loader *l, void *unused) {
    (void)unused;
    model *m = l->model;
    const model_shape *s = &m->shape;
    bool nested = checkpoint_find(m->source, "model.language_model.norm.weight"); /* beside a vision tower */
    const char *root = nested ? "model.language_model." : "model.";
    path table = path_format("%sembed_tokens", root);
    read_rope_divisors(l);
    l->layer = -1;
    if (!s->tied) load_matrix(l, &m->embedding, table.text, s->vocabulary, s->hidden, SPARSE);
    load_layers(l, path_format("%slayers.", root).text);
    m->head.norm = load_norm(l, path_format("%snorm.weight", root).text, s->hidden);
    load_matrix(l, &m->head, s->tied ? table.text : "lm_head", s->vocabulary, s->hidden, 0);
    load_remainder(l, &m->head);
    load_check_leftovers(l);
}

static buffer *allocate_rows(loader *l, uint64_t row_bytes) { return load_allocate(l, MAX_PASS_ROWS * row_bytes); }

static void allocate_scratch(loader *l) {
    model *m = l->model;
    scratch *s = &m->scratch;
    const model_shape *shape = &m->shape;
    uint64_t hidden = sizeof(float) * (uint64_t)m->shape.hidden, widest = sizeof(float) * (uint64_t)l->widest;
    s->batch.rows = allocate_rows(l, sizeof(batch_row));
    s->batch.trees = allocate_rows(l, sizeof(batch_tree));

    s->batch.parents = allocate_rows(l, sizeof(int32_t) * MAX_GUESSES);
    s->outputs = allocate_rows(l, sizeof(int32_t));
    s->commit = load_allocate(l, sizeof(commit_plan));
    s->streams = s->update = s->residual = allocate_rows(l, hidden);
    if (shape->n_streams) {
        s->streams = allocate_rows(l, hidden * (uint64_t)shape->n_streams);
        s->update = allocate_rows(l, hidden);
        s->mixing = allocate_rows(l, sizeof(float) * PANEL_ROWS);
    }
    for (size_t i = 0; shape->latent.n_heads && i < COUNT_OF(s->pooling); i++)
        s->pooling[i] = allocate_rows(l, sizeof(float) * 2 * MAX_LATENT_DIM);
    s->normed = allocate_rows(l, MAX(hidden, widest));
    s->rounded = load_allocate(l, rounded_bytes(MAX_PASS_ROWS, l->widest));
    s->angles = allocate_rows(l, sizeof(float) * MAX_HEAD_DIM);
    for (int i = 0; i < MAX_PRODUCTS; i++) s->products[i] = allocate_rows(l, widest);
    s->mixed = allocate_rows(l, widest);
    if (shape->n_experts)
        s->expert_work = load_allocate(l, expert_work_bytes(shape->n_experts, shape->n_chosen, shape->hidden,
                                                            MAX(shape->expert_width, shape->shared_expert_width)));
    s->logits = allocate_rows(l, sizeof(float) * (uint64_t)m->shape.vocabulary);
    size_t top_bytes = sizeof(candidate) * BEST_LOGITS + sizeof(logit_tail) * TAIL_PARTS;
    s->top = allocate_rows(l, top_bytes);
    s->tail_requests = allocate_rows(l, sizeof(tail_request));
    if (!(m->outputs.top = arena_alloc(&m->memory, MAX_PASS_ROWS, top_bytes))) load_fail_memory(l);
    m->frequencies = load_values(l, shape->frequencies, sizeof shape->frequencies);
}

static bool load(model *m, const model_recipe *recipe, const model_options *options, weft_error *err) {
    loader l = {.model = m,
                .err = err,
                .observe = options->observe,
                .q8_cache = options->q8_cache,
                .used = arena_alloc(&m->memory, m->source->n_tensors, sizeof(bool))};
    m->layers = arena_alloc(&m->memory, (size_t)m->shape.n_layers, sizeof *m->layers);
    if (!l.used || !m->layers) return FAIL_MEMORY(err);
    if (!read_quant(&l, options)) return false;
    recipe->find_tensors(&l, recipe->user);
    m->pools.pages.page_bytes = l.page_bytes, m->pools.states.page_bytes = l.state_bytes;
    if (l.failed) return false;
    allocate_scratch(&l);
    if (l.failed || !load_check_memory(&l, options)) return false;
    if (!(m->random && options->layer_by_layer)) load_place_matrices(&l); /* made-up weights would have to fit */
    if (m->shape.tied) m->embedding = m->head;
    for (int i = 0; i < m->shape.n_layers; i++)
        if (m->layers[i].sparse) moe_write_table(&l, &m->layers[i].moe);
    return !l.failed && model_open_context(&m, 1, options, err);
}

model *model_assemble(const checkpoint *source, const model_recipe *recipe, backend *b, const model_options *options,
                      weft_error *err) {
    model *m = calloc(1, sizeof *m);
    if (!m) return NULL_MEMORY(err);
    *m = (model){.family = recipe->family,
                 .shape = *recipe->shape,
                 .backend = b,
                 .source = source,
                 .random = source->n_tensors == 0};
    m->memory_before = MIN(b->available_memory(b), options->memory ? options->memory : UINT64_MAX);
    m->memory_limited = options->memory && m->memory_before == options->memory;
    m->may_cache_experts = options->may_cache_experts && !m->random && b->cache_experts;
    if (load(m, recipe, options, err) || FAIL_IN(err, "%s", source->name)) return m;
    model_free(m);
    return NULL;
}

model *model_load(const checkpoint *source, backend *b, const model_options *options, weft_error *err) {
    model_shape shape;
    model_recipe recipe = {.shape = &shape, .find_tensors = find_tensors};
    if (!family_read(source, &recipe.family, &shape, err)) return NULL;
    if (recipe.family->find_tensors) recipe.find_tensors = recipe.family->find_tensors;
    return model_assemble(source, &recipe, b, options, err);
}

void model_free(model *m) {
    if (!m) return;
    page_pool_free(&m->pools.pages);
    page_pool_free(&m->pools.states);
    bytes_free(&m->matrices);
    bytes_free(&m->kept);
    arena_free(&m->memory);
    free(m);
}
