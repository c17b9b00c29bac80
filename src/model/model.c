/* Loading a model, and dividing memory between its weights and its context. */
#include "base/progress.h"
#include "model/family.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const uint64_t WORKING_BYTES = 100e6; /* for a pass's activations, the tokenizer and the program */

static bool read_quant(loader *l, const model_options *options) {
    model *m = l->model;
    const char *version = json_string(json_get(m->source->metadata, FORMAT_KEY), NULL);
    if (version && strcmp(version, FORMAT_VERSION) != 0)
        return FAIL(l->err, WEFT_ERR_UNSUPPORTED, "it has format version %s, from a newer weft; upgrade weft", version);
    m->quant = m->random ? options->random_quant : json_string(json_get(m->source->metadata, QUANT_KEY), "none");
    if (!weight_type_named(m->quant, &l->random_type)) l->random_type = WEIGHT_BF16;
    return true;
}

static void find_tensors(loader *l) {
    model *m = l->model;
    const model_shape *s = &m->shape;
    l->layer = -1;
    if (!s->tied) load_matrix(l, &m->embedding, "model.embed_tokens", s->vocabulary, s->hidden, false);
    for (l->layer = 0; l->layer < s->n_layers && !l->failed; l->layer++) {
        snprintf(l->prefix, sizeof l->prefix, "model.layers.%d.", l->layer);
        m->family->load_layer(l, &m->layers[l->layer]);
    }
    l->prefix[0] = 0;
    m->head.norm = load_vector(l, "model.norm.weight", s->hidden);
    load_matrix(l, &m->head, s->tied ? "model.embed_tokens" : "lm_head", s->vocabulary, s->hidden, false);
    load_remainder(l, &m->head);
    load_check_leftovers(l);
}

/* Beyond the context's own: room for guesses at its end, and for one page that is copied. */
static int pages_for(int context) { return CEIL_DIV(context + MAX_GUESSES, PAGE_TOKENS) + 1; }

static bool choose_context(const loader *l, const model_options *options) {
    model *m = l->model;
    m->context = options->context ? MIN(options->context, m->shape.max_context) : m->shape.max_context;
    if (options->layer_by_layer) return true;
    if (options->context < 0 || options->context > m->shape.max_context)
        return FAIL(l->err, WEFT_ERR_CONTEXT, "a context of %d tokens is outside this model's range of 1 to %d",
                    options->context, m->shape.max_context);
    uint64_t available = m->backend->available_memory(m->backend), fixed = m->weight_bytes + WORKING_BYTES;
    if (available < fixed + l->page_bytes * 2)
        return FAIL(l->err, WEFT_ERR_MEMORY,
                    "it needs %s of memory and %s is available; close other programs, or use a smaller model%s",
                    human_bytes(fixed + l->page_bytes * 2).text, human_bytes(available).text,
                    strcmp(m->quant, "q4") != 0 ? " or q4" : "");
    int fits = (int)MIN((available - fixed) / l->page_bytes * PAGE_TOKENS, MAX_CONTEXT);
    if (options->context > fits)
        return FAIL(l->err, WEFT_ERR_MEMORY,
                    "the %s of available memory holds a context of %d tokens, not %d; ask for less",
                    human_bytes(available).text, fits, options->context);
    m->context = MIN(m->context, fits);
    return true;
}

static buffer *allocate_rows(loader *l, uint64_t row_bytes) { return load_allocate(l, MAX_PASS_ROWS * row_bytes); }

static void allocate_scratch(loader *l) {
    model *m = l->model;
    scratch *s = &m->scratch;
    uint64_t hidden = sizeof(float) * (uint64_t)m->shape.hidden, widest = sizeof(float) * (uint64_t)l->widest;
    s->batch.rows = allocate_rows(l, sizeof(batch_row));
    s->batch.trees = allocate_rows(l, sizeof(batch_tree));
    s->batch.pages = allocate_rows(l, sizeof(int32_t) * (uint64_t)pages_for(m->context));
    s->batch.parents = allocate_rows(l, sizeof(int32_t) * MAX_GUESSES);
    s->outputs = allocate_rows(l, sizeof(int32_t));
    s->moves = load_allocate(l, sizeof(int32_t) * (1 + 2 * MAX_GUESSES));
    s->residual = allocate_rows(l, hidden);
    s->normed = allocate_rows(l, hidden);
    s->rounded = load_allocate(l, rounded_bytes(MAX_PASS_ROWS, l->widest));
    s->angles = allocate_rows(l, sizeof(float) * MAX_HEAD_DIM);
    for (int i = 0; i < MAX_PRODUCTS; i++) s->products[i] = allocate_rows(l, widest);
    s->mixed = allocate_rows(l, widest);
    s->logits = allocate_rows(l, sizeof(float) * (uint64_t)m->shape.vocabulary);
    m->frequencies = load_allocate(l, sizeof m->shape.frequencies);
    if (!l->failed) m->backend->write(m->backend, m->frequencies, m->shape.frequencies, sizeof m->shape.frequencies);
}

static bool load(model *m, const model_options *options, weft_error *err) {
    loader l = {.model = m, .err = err, .used = arena_alloc(&m->memory, m->source->n_tensors, sizeof(bool))};
    m->layers = arena_alloc(&m->memory, (size_t)m->shape.n_layers, sizeof *m->layers);
    if (!l.used || !m->layers) return FAIL_MEMORY(err);
    if (!read_quant(&l, options)) return false;
    find_tensors(&l);
    if (l.failed || !choose_context(&l, options)) return false;
    load_place_matrices(&l);
    if (m->shape.tied) m->embedding = m->head;
    allocate_scratch(&l);
    return !l.failed && page_pool_init(&m->pages, m->backend, l.page_bytes, pages_for(m->context), err);
}

model *model_load(const checkpoint *source, backend *b, const model_options *options, weft_error *err) {
    model *m = calloc(1, sizeof *m);
    if (!m) return NULL_MEMORY(err);
    *m = (model){.source = source, .backend = b, .random = source->n_tensors == 0};
    if (family_read(source->config, source->name, &m->family, &m->shape, err) &&
        (load(m, options, err) || FAIL_IN(err, "%s", source->name)))
        return m;
    model_free(m);
    return NULL;
}

void model_free(model *m) {
    if (!m) return;
    page_pool_free(&m->pages);
    bytes_free(&m->projections);
    bytes_free(&m->matrices);
    bytes_free(&m->vectors);
    arena_free(&m->memory);
    free(m);
}
