/* Small models with random weights. The same config and type always give the same weights. */
#pragma once

#include "model/model.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

enum { VOCABULARY = 150 };

#define CONFIG(members) "{\"vocab_size\": 150, \"max_position_embeddings\": 16384, \"hidden_size\": 128, " members "}"

static const char *const configs[] = {
    CONFIG("\"model_type\": \"llama\", \"num_hidden_layers\": 2, \"num_attention_heads\": 2, "
           "\"intermediate_size\": 200, \"tie_word_embeddings\": true"),
    CONFIG("\"model_type\": \"qwen3\", \"num_hidden_layers\": 2, \"num_attention_heads\": 5, "
           "\"num_key_value_heads\": 1, \"head_dim\": 48, \"intermediate_size\": 320"),
};

typedef struct {
    checkpoint source;
    model *model;
} random_model;

/* Takes over the backend. */
static inline model *random_model_open(random_model *r, const char *config, const char *quant, backend *b,
                                       int context) {
    weft_error err = {0};
    *r = (random_model){.source.name = "random"};
    r->source.config = json_parse(&r->source.memory, config, strlen(config), &err);
    assert_non_null(b);
    if (r->source.config) r->model = model_load(&r->source, b, &(model_options){quant, context, false}, &err);
    if (!r->model) print_error("%s\n", err.message), abort();
    return r->model;
}

static inline void random_model_close(random_model *r) {
    assert_int_equal(r->model->pages.n_free, r->model->pages.n_pages);
    r->model->backend->destroy(r->model->backend);
    model_free(r->model);
    arena_free(&r->source.memory);
}

static inline int below(uint64_t *seed, int limit) { return (int)(random_next(seed) % (uint64_t)limit); }
