/* A model family: how to read its config, which tensors it has, and what one layer does. */
#pragma once

#include "model/loader.h"

typedef struct family {
    const char *name;
    const char *model_types[5]; /* in config.json */
    void (*read_shape)(config_reader *r, model_shape *shape);
    void (*load_layer)(loader *l, layer *weights);
    void (*run_layer)(model *m, const batch *b, const layer *weights);
} family;

extern const family llama_family, qwen3_family;

/* Finds a config's family and reads its shape. `name` is for messages. */
bool family_read(const json *config, const char *name, const family **found, model_shape *shape, weft_error *err);
